"""Measure the signal-to-noise ratio by sampling."""

from typing import Any

from torch import nn

from noisytorch._checks import check_count
from noisytorch._display import progress_bar
from noisytorch._interrupts import holding_interrupts
from noisytorch.running.inputs import TakeOutput
from noisytorch.snr.moments import Moments
from noisytorch.snr.rare import with_rare_events
from noisytorch.snr.report import SNRReport
from noisytorch.snr.sampler import open_sampler


@holding_interrupts()
def measure_snr(
    model: nn.Module,
    inputs: Any,
    *,
    repeats: int = 1000,
    output: TakeOutput | None = None,
    baseline: Any = None,
    chips: str = "auto",
) -> SNRReport:
    """Run a noisy model many times on the same inputs, and report each output's SNR.

    The model runs in eval mode, and keeps its modes, buffers and gradients. Memory does not grow
    with `repeats`.

    Args:
        model: A model with sites or weight noise.
        inputs: A tensor, a tuple of arguments or a mapping of keywords.
        repeats: The number of noisy passes. The std is known to about 1 / sqrt(2 repeats).
        output: Takes a tensor from what the model returns. By default it is the tensor itself,
            its `logits`, or a tuple's first item.
        baseline: An input whose noise-free output is subtracted from the signal: the constant C
            of Semenova et al.
        chips: With weight noise, "one" keeps the present chip and "many" draws a new one of the
            same age for each pass. "auto" is "one" while `program` holds a chip.
    """
    repeats = check_count("repeats", repeats, 2)
    moments = Moments()
    with (
        open_sampler(model, inputs, output, baseline, chips) as sampler,
        progress_bar("Sampling", repeats) as progress,
    ):
        for batch in sampler.samples(repeats):
            moments.add(batch)
            progress.update(len(batch))
        figures = with_rare_events(sampler, moments.figures(), repeats)
    return SNRReport.of(sampler, figures, method="sampled", passes=repeats)
