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
from noisytorch.snr.given_draws import Term
from noisytorch.snr.gradient.estimator import stratified
from noisytorch.snr.gradient.pairs import PairedPasses
from noisytorch.snr.sample_groups import SampleGroups
from noisytorch.snr.sampler import Sampler

_FEWEST_ESTIMATES, _FEWEST_FOR_RANKING = 6, 2
_GRADIENTS_SHARE = 0.25  # Of the effort, where gradients are valid.
_SWITCHING_SHARE = 0.7
_MISMATCH = 0.05  # Of the gradients' total variance from the sampled one, beyond its scatter.


def sampled_budget(sampler: Sampler, variance: float, rtol: float, effort: float) -> Budget:
    """Find the shares to half of `rtol`, or as well as `effort` allows, in the unit of `Costs`."""
    if len(sampler.paths.terms) == 1 and not sampler.paths.steps:
        return Budget.of(dict.fromkeys(sampler.paths.terms, variance))
    if found := _from_pairs(sampler, rtol, effort, _FEWEST_ESTIMATES):
        totals = as_double(found[1]).sum(1)
        allowed = 3 * standard_error(totals) + (_MISMATCH + 4 * rtol) * variance
        if (totals.mean() - variance).abs() <= allowed:
            return Budget.estimated(*found)
    terms, estimates = _from_switching(sampler, rtol, effort)
    return Budget.estimated(terms, steadier(estimates))._replace(error=share_error(estimates[:, 0]))


def rough_variances(sampler: Sampler, rtol: float, effort: float) -> dict[Term, float]:
    """Return each term's variance, unchecked. Summed over many samples, that ranks them well."""
    if not sampler.paths.varies:
        return {}
    if not (found := _from_pairs(sampler, rtol, effort, _FEWEST_FOR_RANKING)):
        terms, estimates = _from_switching(sampler, rtol, effort)
        found = terms, steadier(estimates)
    return dict(zip(found[0], as_double(found[1]).mean(0).tolist(), strict=True))


def _from_pairs(
    sampler: Sampler, rtol: float, effort: float, fewest: int
) -> tuple[list[Term], Tensor] | None:
    """Return the terms and estimates of their variances, if gradients can give them."""
    if not sampler.paths.steps:
        with suppress(RuntimeError):  # Autograd cannot run this model.
            costs, passes = Costs(sampler), PairedPasses(sampler, SampleGroups())
            most = costs.affordable(
                _GRADIENTS_SHARE * effort, lambda n: costs.supplied(2 * n + 1, 2)
            )
            return passes.terms, _collect(
                lambda count: passes.run_summed(stratified(count)),
                max(most, fewest),
                costs.pairs_per_batch,
                rtol,
            )
    return None


def _from_switching(sampler: Sampler, rtol: float, effort: float) -> tuple[list[Term], Tensor]:
    costs, switching = Costs(sampler), Switching(sampler)
    most = costs.affordable(
        _SWITCHING_SHARE * effort, lambda count: costs.supplied(switching.passes * count, 1, 3)
    )
    batch = max(1, 2 * costs.pairs_per_batch // switching.passes)
    return switching.terms, _collect(switching.run, max(most, _FEWEST_ESTIMATES), batch, rtol)


def _collect(run: Callable[[int], Tensor], most: int, batch: int, rtol: float) -> Tensor:
    parts: list[Tensor] = []
    count = 0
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
