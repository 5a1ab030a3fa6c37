"""The wells of the tanh element. Equation numbers are those of de la Houssaye et al."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

TERMS = ("decay", "coupling", "bias", "diffusion")
_zero = partial(torch.zeros, (), dtype=torch.float64)


def signs(size: int) -> Tensor:
    """Each choice of wells as -1 and +1, (2^size, size). Element i is bit i of a row's index."""
    return (torch.arange(2**size)[:, None] >> torch.arange(size) & 1).double() * 2 - 1


@dataclass(frozen=True)
class Wells:
    """A batch of lone elements, as float64 tensors that broadcast. All theory stands on this.

    The drift falls, rises between two folds, and falls again, so it has three monotonic branches.
    """

    decay: Tensor
    coupling: Tensor
    bias: Tensor = field(default_factory=_zero)
    diffusion: Tensor = field(default_factory=_zero)

    def transfer(self, y: Tensor) -> Tensor:
        return y.tanh()

    def drift(self, y: Tensor) -> Tensor:
        """-U'(y), Eq. 8."""
        pulled = torch.addcmul(self.bias, self.coupling, self.transfer(y))
        return torch.addcmul(pulled, self.decay, y, value=-1)

    def slope(self, y: Tensor) -> Tensor:
        """The derivative of the drift."""
        return self.coupling * (1 - y.tanh().square()) - self.decay

    def potential(self, y: Tensor) -> Tensor:
        """U(y), Eq. 7."""
        log_cosh = torch.logaddexp(y, -y) - math.log(2)
        return (self.decay / 2 * y - self.bias) * y - self.coupling * log_cosh

    def intensity(self, y: Tensor) -> Tensor:
        """D(y): half of the noise's variance. Here it is a constant."""
        return self.diffusion.square() / 2

    def exponent(self, y: Tensor) -> Tensor:
        """The integral of -drift / D from 0 to y."""
        return self.potential(y) / self.intensity(y)

    def exponents(self, grid: Tensor) -> Tensor:
        """`exponent` on a grid that increases along its last axis."""
        return self.exponent(grid)

    def mirrored(self) -> Self:
        """The elements whose state is -y."""
        return replace(self, bias=-self.bias)

    def unbiased(self) -> Self:
        return replace(self, bias=_zero())

    def folds(self) -> tuple[Tensor, Tensor]:
        """Where the left and the right well vanish under a bias. Both are 0 with no barrier."""
        fold = (self.coupling / self.decay).clamp(min=1).sqrt().acosh()
        return -fold, fold

    def resting_range(self) -> tuple[Tensor, Tensor]:
        """A range that holds zero and every well, at this bias and at none."""
        pull, down, up = self.coupling.abs(), self.bias.clamp(max=0), self.bias.clamp(min=0)
        return (down - pull) / self.decay, (up + pull) / self.decay

    def likely_range(self) -> tuple[Tensor, Tensor]:
        """`resting_range`, with all the room that the noise needs."""
        (low, high), room = self.resting_range(), 5 * self.diffusion.abs() / self.decay.sqrt()
        return low - room, high + room

    def sharpness(self) -> tuple[Tensor, Tensor]:
        """1 / (the width of the finest feature of the density): beyond the wells, and anywhere."""
        outer = (2 * self.decay).sqrt() / self.diffusion.abs()
        inner = outer * (1 + self.coupling.abs() / self.decay).sqrt()
        return outer.clamp(min=1), inner.clamp(min=1)

    def has_more_wells(self) -> bool:
        """Whether some element has a well that its three branches miss."""
        return False

    def root(self, branch: ArrayLike) -> Tensor:
        """The zero of the drift on its left (-1), middle (0) or right (1) branch.

        Where that branch has none, this is the end of it that comes closest.
        """
        branch = torch.as_tensor(branch)
        with torch.no_grad():
            (left, right), (low, high) = self.folds(), self.resting_range()
            low = torch.where(branch < 0, left + low, torch.where(branch == 0, left, right))
            high = torch.where(branch < 0, left, torch.where(branch == 0, right, right + high))
            y, move = (low + high) / 2, torch.where(branch == 0, low - high, high - low) / 2
            for halvings in range(1, 37):
                y = torch.addcmul(y, move, self.drift(y).sign(), value=0.5**halvings)
            move, slope = move * 0.5**halvings, self.slope(y)
        # One Newton step gives the last digits, and the gradient.
        residual = self.drift(y)
        near = residual.abs() < 4 * (move * slope).abs()
        return y - torch.where(near, residual / torch.where(near, slope, 1), 0)

    def critical_bias(self) -> Tensor:
        """The least |eps| at which a well vanishes (Eq. 46, 47), or 0 if there is only one."""
        left, right = (alone := self.unbiased()).folds()
        return torch.minimum(alone.drift(right), -alone.drift(left)).clamp(min=0)

    def place(self) -> Tensor:
        """The right well at zero bias (the exact Eq. 11), or 0 if there is no barrier."""
        alone = self.unbiased()
        return torch.where(alone.critical_bias() > 0, alone.root(1), 0)
