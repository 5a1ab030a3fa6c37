"""The gradient estimator of the variance.

For standard normal draws x, and y with correlation t to them, a continuous f has

    Var f = integral over t from 0 to 1 of E[grad f(x) . grad f(y)].

The dot product sums over every draw, so it scatters far less than a sample variance does.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from noisytorch.noise.draws import draw_key
from noisytorch.noise.tensors import as_double
from noisytorch.running.error_bars import student_factor
from noisytorch.snr.budget.shares import Budget
from noisytorch.snr.gradient.pairs import PairedPasses, Pairs
from noisytorch.snr.moments import Figures, difference
from noisytorch.snr.sample_groups import SampleGroups
from noisytorch.snr.sampler import Sampler

FEWEST_PAIRS = 6
_PAIRS_PER_REGRESSOR = 6
# What no pair has met may still happen, and moves the std by about this share over their number.
_UNSEEN = 0.03
_ROUNDING_ULPS = 8
_OUTLIER = 4  # Standard deviations, which chance seldom exceeds among this many values:
_FEW_VALUES = 1000
_OUTPUTS_PER_FIT = 2**20  # Times the number of pairs.


class GradientEstimator:
    """Collects independent estimates, and turns them into moments.

    An estimate is a pair of passes or, once `mirror` was called, that and the pair at -x and -y.
    Whatever is odd in the draws cancels between the two, and that is most of the scatter.

    Attributes:
        count: The number of estimates.
        sides: The number of pairs in each.
    """

    def __init__(
        self,
        sampler: Sampler,
        groups: SampleGroups,
        batch: int,
        report_passes: Callable[[int], object],
    ) -> None:
        self._passes = PairedPasses(sampler, groups)
        self._batch, self._report_passes = batch, report_passes
        self._draws: list[tuple[Tensor, Tensor]] = []  # The overlaps and the key of each batch.
        self._sides: list[list[tuple[Pairs, Tensor]]] = [[]]
        self.count, self.sides = 0, 1

    def add(self, count: int) -> None:
        """Make more estimates."""
        batches = stratified(count).tensor_split(-(-count // self._batch))
        self._draws += [(overlaps, draw_key()) for overlaps in batches]
        self.count += count
        self._catch_up()

    def mirror(self) -> None:
        """Give each estimate its second pair, from now on too."""
        self._sides.append([])
        self.sides = 2
        self._catch_up()

    def _catch_up(self) -> None:
        for side, done in enumerate(self._sides):
            for overlaps, key in self._draws[len(done) :]:
                done.append(self._passes.run(overlaps, key, bool(side)))
                self._report_passes(2 * len(overlaps))

    def budget(self) -> Budget:
        """Return the budget of the estimates so far."""
        by_term = torch.cat([terms for done in self._sides for _, terms in done])
        return Budget.estimated(self._passes.terms, by_term.unflatten(0, (self.sides, -1)).mean(0))

    def verdict(self) -> tuple[Figures, float]:
        """Return the moments of the estimates so far, and the largest kurtosis of an output."""
        batches = [pairs for done in self._sides for pairs, _ in done]
        columns = torch.stack([torch.cat(parts) for parts in zip(*batches, strict=True)])
        epsilon, columns = torch.finfo(columns.dtype).eps, as_double(columns)
        overlaps = torch.cat([own for own, _ in self._draws]).to(columns)
        far = _OUTLIER**2 + 2 * math.log(max(1, 2 * columns[0].numel() / _FEW_VALUES))
        chunks = columns.flatten(2).mT.split(max(1, _OUTPUTS_PER_FIT // columns.shape[1]), 1)
        rows = torch.cat([_moments(Pairs(*c), overlaps, epsilon, far) for c in chunks], 1)
        groups, shape = self._passes.groups, self._passes.sampler.clean.shape
        *figures, kurtosis = groups.join(rows.unflatten(1, (groups.number, -1)), shape)
        return Figures(*figures), float(kurtosis.max())


def stratified(count: int) -> Tensor:
    """Return one overlap from each of `count` equal parts of 0 to 1, in random order."""
    return (torch.randperm(count, device="cpu") + torch.rand(count, device="cpu")) / count


def _moments(pairs: Pairs, overlaps: Tensor, epsilon: float, far: float) -> Tensor:
    """Return the fields of `Figures`, then the kurtosis, from pairs shaped (outputs, pairs).

    An output is an outlier if its squared distance from the mean exceeds `far` variances.
    """
    count = len(overlaps)

    def estimates(values: Tensor) -> Tensor:
        return values.unflatten(1, (-1, count)).mean(1)

    # All regressors have mean zero. The linear part of the output cancels in mirrored pairs.
    slope = (2 * overlaps - 1).expand(len(pairs.linear), count)
    regressors = [slope, 3 * slope**2 - 1]
    if pairs.linear.shape[1] == count:
        size = pairs.linear.square().mean(1, keepdim=True).sqrt()
        regressors.insert(0, pairs.linear / torch.where(size > 0, size, 1.0))
    variance, variance_error = _intercept(
        estimates(pairs.product), regressors[: count // _PAIRS_PER_REGRESSOR]
    )

    origin = pairs.first[:, :1]
    first, second = (difference(f, origin) for f in pairs[:2])
    shift, mean_error = _intercept(estimates(first + second) / 2, regressors[:-2])
    rounding = epsilon * origin[:, 0].abs().nan_to_num(0, 0, 0)

    # The trapezoid rule misses a bend by less than the two slopes differ, but not a hidden step.
    missed = first - second - (pairs.first_slope + pairs.second_slope) / 2
    bend = (pairs.first_slope - pairs.second_slope) / 2
    hidden = ((missed**2 - bend**2).mean(1) - (_ROUNDING_ULPS * rounding) ** 2).clamp(min=0)

    # A rare event shows in a product only if both passes meet it, but in the outputs if one does.
    squares = (torch.cat([first, second], 1) - shift[:, None]).square()
    beyond = squares - (far * variance + (_ROUNDING_ULPS * rounding) ** 2)[:, None]
    tails = torch.linalg.vector_norm(beyond.clamp(min=0), dim=1) / squares.shape[1]
    variance_error = torch.hypot(variance_error, tails) + hidden
    variance = torch.where(variance > 0, variance, variance_error)

    std = variance.sqrt()
    unseen = _UNSEEN / count * std
    std_error = torch.hypot(_ratio(variance_error, 2 * std), unseen)
    mean_error = torch.hypot(mean_error, unseen + rounding * (std > 0))
    kurtosis = _ratio(squares.square().mean(1), squares.mean(1) ** 2)
    return torch.stack([origin[:, 0] + shift, std, mean_error, std_error, kurtosis])


def _intercept(values: Tensor, regressors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean of each row, with control variates, and its jackknife standard error."""
    design = torch.stack([torch.ones_like(values), *regressors], -1)
    gram = design.mT @ design
    gram.diagonal(dim1=1, dim2=2)[:, 1:].add_(1e-9)  # A regressor may be all zero.
    weights = torch.linalg.inv_ex(gram)[0] @ design.mT
    fit = weights @ values[..., None]
    left_out = (values - (design @ fit)[..., 0]) / (1 - (design * weights.mT).sum(-1))
    count = values.shape[1]
    student = student_factor(count - design.shape[-1]) * math.sqrt(1 - 1 / count)
    return fit[:, 0, 0], student * torch.linalg.vector_norm(weights[:, 0] * left_out, dim=1)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where(above == 0, 0.0, above / below)
