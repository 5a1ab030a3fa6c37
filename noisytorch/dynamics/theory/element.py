"""The exact theory of one element. Equation numbers are those of de la Houssaye et al."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_level
from noisytorch.dynamics.checks import as_double, check_sign, overrides
from noisytorch.dynamics.theory.custom_wells import wells_of
from noisytorch.dynamics.theory.quadrature import log_passage_time, log_weight, positive_side
from noisytorch.dynamics.user_functions import Function, Functions, in_double
from noisytorch.dynamics.wells import TERMS, Wells


@dataclass(frozen=True)
class Element:
    """One element, dy = (force(y) - a y + J transfer(y) + eps) dt + sigma dW, or a batch of them.

    The four values broadcast to one shape, which is the shape of every result. Results are
    float64, and stay finite at any noise above zero where their name starts with `log`.

    Attributes:
        decay: a, per unit time.
        coupling: The self-coupling J, per unit time.
        bias: eps, per unit time.
        diffusion: sigma, per root unit time.
        force: As in `BistableNetwork`, like the next two. It is called in float64 on the CPU.
        transfer: Replaces tanh.
        coupling_noise: The relative white fluctuation of J.
    """

    decay: Any
    coupling: Any
    bias: Any = 0.0
    diffusion: Any = 0.0
    _: KW_ONLY
    force: Function | None = None
    transfer: Function | None = None
    coupling_noise: float = 0.0

    def __post_init__(self) -> None:
        if overrides(self, Element, "potential") or overrides(self, Element, "drift"):
            raise TypeError(
                f"{type(self).__name__} has its own potential or drift, which Element's theory "
                "would ignore. Pass the drift as force= instead."
            )
        values = [as_double(name, getattr(self, name)) for name in TERMS]
        for name, value in zip(TERMS, torch.broadcast_tensors(*values), strict=True):
            object.__setattr__(self, name, value)
        noise = check_level("coupling_noise", self.coupling_noise)
        object.__setattr__(self, "coupling_noise", noise)
        check_sign("decay", self.decay, zero=self.force is not None)
        check_sign("diffusion", self.diffusion, zero=True)
        Functions(in_double(self.force), in_double(self.transfer), self.decay.new_zeros(1))

    @cached_property
    def _wells(self) -> Wells:
        terms = tuple(getattr(self, name) for name in TERMS)
        return wells_of(terms, self.force, self.transfer, self.coupling_noise)

    @property
    def _noisy_wells(self) -> Wells:
        if not (self.diffusion > 0).all():
            raise ValueError("Densities and switching times need a diffusion above 0.")
        return self._wells

    def potential(self, y: ArrayLike) -> Tensor:
        """U(y), Eq. 7. It is 0 at y = 0."""
        return self._wells.potential(as_double("y", y))

    def drift(self, y: ArrayLike) -> Tensor:
        """-U'(y): the switching curve of Eq. 8 and Fig 2."""
        return self._wells.drift(as_double("y", y))

    def critical_bias(self) -> Tensor:
        """The least |eps| at which a well vanishes, Eq. 46 and 47. It is 0 if there is only one."""
        return self._wells.critical_bias()

    def fixed_points(self) -> Tensor:
        """The left well, the barrier and the right well, (..., 3). One that is missing is NaN.

        A lone well is in the place that matches its sign.
        """
        return _fixed_points(self._wells).movedim(0, -1)

    def log_density(self, y: ArrayLike) -> Tensor:
        """The logarithm of `density`."""
        y, wells = as_double("y", y), self._noisy_wells
        return log_weight(wells, y, wells.exponent(y)) - torch.logaddexp(*self._sides())

    def density(self, y: ArrayLike) -> Tensor:
        """The stationary density, Eq. 10. Reaching it takes about `settling_time()`."""
        return self.log_density(y).exp()

    def log_odds(self) -> Tensor:
        """The stationary log of P(y > 0) / P(y < 0)."""
        return torch.sub(*self._sides())

    def probability(self) -> Tensor:
        """The stationary P(y > 0)."""
        return self.log_odds().sigmoid()

    def log_switching_time(self, *, upward: bool = True) -> Tensor:
        """The logarithm of `switching_time`."""
        wells = self._noisy_wells if upward else self._noisy_wells.mirrored()
        ends = _fixed_points(wells)[::2]
        if ends.isnan().any():
            ends = torch.where(ends.isnan(), _fixed_points(wells.unbiased())[::2], ends)
        if ends.isnan().any():
            raise ValueError(
                "An element switches only if it has two wells. With tanh, it has them when its "
                "self-coupling exceeds its decay."
            )
        return log_passage_time(wells, ends[0], ends[1])

    def switching_time(self, *, upward: bool = True) -> Tensor:
        """The mean first-passage time from the left well to the right one, or back.

        Where the bias has removed a well, its place at zero bias stands in.
        """
        return self.log_switching_time(upward=upward).exp()

    def log_settling_time(self) -> Tensor:
        """The logarithm of `settling_time`."""
        rates = torch.logaddexp(-self.log_switching_time(), -self.log_switching_time(upward=False))
        return math.log(math.log(100)) - rates

    def settling_time(self) -> Tensor:
        """The time after which P(y > 0) is within 0.01 of its stationary value, from any start."""
        return self.log_settling_time().exp()

    def _sides(self) -> tuple[Tensor, Tensor]:
        """The logs of the weight above zero and below it."""
        wells, zero = self._noisy_wells, torch.zeros_like(self.bias)
        return positive_side(wells, zero)[0], positive_side(wells.mirrored(), zero)[0]


def _fixed_points(wells: Wells) -> Tensor:
    """As `Element.fixed_points`, with the three on the first axis."""
    if wells.has_more_wells():
        raise ValueError(
            "This element has more than two wells, so it has a density but no one barrier or "
            "switching time. Use statistics() with a threshold."
        )
    low, high = (wells.drift(fold) for fold in wells.folds())
    left, right = low < 0, (high > 0) | (low >= 0)
    branches = torch.tensor([-1, 0, 1]).view(3, *[1] * left.dim())
    return torch.where(torch.stack([left, left & right, right]), wells.root(branches), math.nan)
