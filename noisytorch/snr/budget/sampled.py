"""The budget of a variance that was sampled."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from noisytorch._display import progress_bar
from noisytorch.noise.tensors import as_double
from noisytorch.running.error_bars import standard_error
from noisytorch.snr.budget.shares import Budget, share_error
from noisytorch.snr.budget.switching import Switching, steadier
from noisytorch.snr.costs import Costs
from noisytorch.snr.gradient.estimator import stratified
from noisytorch.snr.gradient.pairs import PairedPasses
from noisytorch.snr.sample_groups import SampleGroups
from noisytorch.snr.sampler import Sampler

_FEWEST_ESTIMATES = 6
_GRADIENTS_SHARE = 0.25  # Of the effort, where gradients are valid.
_SWITCHING_SHARE = 0.7
_MISMATCH = 0.05  # Of the gradients' total variance from the sampled one, beyond its scatter.


def sampled_budget(sampler: Sampler, variance: float, rtol: float, effort: float) -> Budget:
    """Find the shares to half of `rtol`, or as well as `effort` allows, in the unit of `Costs`."""
    if len(sampler.paths.terms) == 1 and not sampler.paths.steps:
        return Budget.of(dict.fromkeys(sampler.paths.terms, variance))
    costs = Costs(sampler)
    if not sampler.paths.steps:
        with suppress(RuntimeError):  # Autograd cannot run this model.
            passes = PairedPasses(sampler, SampleGroups())
            samples = _collect(
                lambda count: passes.run_summed(stratified(count)),
                costs.affordable(_GRADIENTS_SHARE * effort, lambda n: costs.supplied(2 * n + 1, 2)),
                costs.pairs_per_batch,
                rtol,
            )
            totals = as_double(samples).sum(1)
            allowed = 3 * standard_error(totals) + (_MISMATCH + 4 * rtol) * variance
            if (totals.mean() - variance).abs() <= allowed:
                return Budget.estimated(passes.terms, samples)
    switching = Switching(sampler)
    most = costs.affordable(
        _SWITCHING_SHARE * effort, lambda count: costs.supplied(switching.passes * count, 1, 3)
    )
    batch = max(1, 2 * costs.pairs_per_batch // switching.passes)
    estimates = _collect(switching.run, most, batch, rtol)
    budget = Budget.estimated(switching.terms, steadier(estimates))
    return budget._replace(error=share_error(estimates[:, 0]))


def _collect(run: Callable[[int], Tensor], most: int, batch: int, rtol: float) -> Tensor:
    parts: list[Tensor] = []
    count, most = 0, max(most, _FEWEST_ESTIMATES)
    with progress_bar("Budget", most, "estimate") as progress:
        while count < most:
            parts.append(run(min(batch, most - count, max(1024, count))))
            count += len(parts[-1])
            progress.update(len(parts[-1]))
            samples = torch.cat(parts)
            if (
                count >= 32
                and share_error(samples[:, 0] if samples.ndim == 3 else samples) <= rtol / 2
            ):
                break
    return samples
