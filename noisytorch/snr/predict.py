"""Predict the signal-to-noise ratio, by the cheapest method that is valid."""

import warnings
from typing import Any

from torch import nn

from noisytorch._checks import check_count, check_flag, check_level
from noisytorch._interrupts import holding_interrupts
from noisytorch.running.inputs import TakeOutput
from noisytorch.snr.methods import Goal, estimate
from noisytorch.snr.prediction import Prediction
from noisytorch.snr.rare import with_rare_events
from noisytorch.snr.sampler import open_sampler

_FEWEST_PASSES = 12


def check_rtol(rtol: object) -> float:
    """Return a relative standard error as a float, or raise unless it is between 0 and 1."""
    if not 0 < (rtol := check_level("rtol", rtol)) < 1:
        raise ValueError(f"rtol is a fraction between 0 and 1, such as 0.02, but is {rtol}.")
    return rtol


@holding_interrupts()
def predict_snr(
    model: nn.Module,
    inputs: Any,
    *,
    rtol: float = 0.02,
    method: str = "auto",
    output: TakeOutput | None = None,
    baseline: Any = None,
    chips: str = "auto",
    max_passes: int = 100_000,
    budget: bool = True,
) -> Prediction:
    """Predict each output's mean, std and SNR, and which sites and kinds of noise cause them.

    The model runs in eval mode, and keeps its modes, buffers and gradients.

    Args:
        model: A model with sites or weight noise.
        inputs: A tensor, a tuple of arguments or a mapping of keywords.
        rtol: Work goes on until `std_error <= rtol * std` on every output. `mean_error` is
            reported, not bounded.
        method: "exact" needs a linear model, "gradient" a continuous one, and "sampled" nothing.
            "auto" takes the first of these that fits and costs less than sampling.
        output: Takes a tensor from what the model returns. By default it is the tensor itself,
            its `logits`, or a tuple's first item. Fewer outputs are faster.
        baseline: An input whose noise-free output is subtracted from the signal: the constant C
            of Semenova et al.
        chips: With weight noise, "one" keeps the present chip and "many" describes new chips of
            the same age. "auto" is "one" while `program` holds a chip.
        max_passes: The cap on noisy passes. If it comes before `rtol` is met, there is a
            warning, and the report says so and has `converged=False`.
        budget: False skips the noise budget.

    Raises:
        ValueError: If the model has no noise, or does not fit the method that was asked for.
    """
    if method not in ("auto", "exact", "gradient", "sampled"):
        raise ValueError(
            f'method must be "auto", "exact", "gradient" or "sampled", but is {method!r}.'
        )
    rtol = check_rtol(rtol)
    max_passes = check_count("max_passes", max_passes, _FEWEST_PASSES)
    budget = check_flag("budget", budget)
    with open_sampler(model, inputs, output, baseline, chips) as sampler:
        result = estimate(sampler, Goal(rtol, max_passes, method))
        figures = with_rare_events(sampler, result.figures, result.passes)
        shares, share_error = result.budget() if budget else (None, None)
    report = Prediction.of(
        sampler,
        figures,
        method=result.method,
        passes=result.passes,
        rtol=rtol,
        converged=bool((figures.std_error <= rtol * figures.std).all()),
        budget=shares,
        budget_error=share_error,
    )
    if not report.converged:
        warnings.warn(report.shortfall(), RuntimeWarning, stacklevel=3)
    return report
