"""The wells of an element with a user's own force or transfer function, or with coupling noise."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.checks import to_numpy
from noisytorch.dynamics.scanner import Extent, Scanner
from noisytorch.dynamics.user_functions import Function, Functions, in_double
from noisytorch.dynamics.wells import TERMS, Wells

_PANELS, _POINTS = 32, 1025


def wells_of(
    terms: tuple[Tensor, ...], force: Function | None, transfer: Function | None, noise: float
) -> Wells:
    """Return the wells of elements with a decay, self-coupling, bias and diffusion."""
    if force is None and transfer is None and not noise:
        return Wells(*terms)
    decay, coupling, bias, diffusion = terms
    return CustomWells(
        decay, coupling, bias, diffusion, in_double(force), in_double(transfer), noise
    )


def _gauss(function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, order: int) -> Tensor:
    middle, half = (low + high) / 2, (high - low) / 2
    rule = zip(*(part.tolist() for part in np.polynomial.legendre.leggauss(order)), strict=True)
    return half * sum(weight * function(middle + node * half) for node, weight in rule)


@dataclass(frozen=True)
class CustomWells(Wells):
    """Finds by quadrature and by scanning what `Wells` has in closed form."""

    force: Function | None = None
    own_transfer: Function | None = None
    coupling_noise: float = 0.0

    def transfer(self, y: Tensor) -> Tensor:
        return _apply(self.own_transfer or torch.tanh, y)

    def drift(self, y: Tensor) -> Tensor:
        return super().drift(y) + (0 if self.force is None else _apply(self.force, y))

    def slope(self, y: Tensor) -> Tensor:
        nudge = 1e-6 * (y.abs() + self._size).detach()
        return (self.drift(y + nudge) - self.drift(y - nudge)) / (2 * nudge)

    def _from_zero(self, function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
        y = y + torch.zeros_like(self._terms[0])
        edges = torch.linspace(0, 1, _PANELS + 1, dtype=y.dtype).view(-1, *[1] * y.dim()) * y
        return _gauss(function, edges[:-1], edges[1:], 4).sum(0)

    def _rise(self, y: Tensor) -> Tensor:
        return -self.drift(y) / self.intensity(y)

    def potential(self, y: Tensor) -> Tensor:
        return -self._from_zero(self.drift, y)

    def intensity(self, y: Tensor) -> Tensor:
        if not self.coupling_noise:
            return super().intensity(y)
        fluctuation = self.coupling_noise * self.coupling * self.transfer(y)
        return super().intensity(y) + fluctuation.square() / 2

    def exponent(self, y: Tensor) -> Tensor:
        return self._from_zero(self._rise, y)

    def exponents(self, grid: Tensor) -> Tensor:
        cells = _gauss(self._rise, grid[..., :-1], grid[..., 1:], 2)
        return torch.cat([self.exponent(grid[..., :1]), cells], -1).cumsum(-1)

    def mirrored(self) -> Self:
        force, transfer = _mirror(self.force), _mirror(self.own_transfer)
        return replace(self, bias=-self.bias, force=force, own_transfer=transfer)

    @cached_property
    def _terms(self) -> list[Tensor]:
        return torch.broadcast_tensors(*(getattr(self, name).detach() for name in TERMS))

    @cached_property
    def _scanner(self) -> Scanner:
        functions = Functions(self.force, self.own_transfer, self.decay.new_zeros(1))
        return Scanner(functions, *(to_numpy(term).ravel() for term in self._terms[:2]))

    @cached_property
    def _extent(self) -> Extent:
        bias, diffusion = (to_numpy(term).ravel() for term in self._terms[2:])
        push = np.stack([-bias, bias]).clip(min=0)
        extent = self._scanner.extent(push, diffusion**2, self.coupling_noise)
        if not extent.held.all():
            raise ValueError(
                "The theory needs a drift that confines the element on both sides, and this one "
                "lets it wander off. Simulate it instead."
            )
        return extent

    def _shaped(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).view(self._terms[0].shape)

    @property
    def _size(self) -> Tensor:
        return self._shaped(self._extent.core.max(0))

    def resting_range(self) -> tuple[Tensor, Tensor]:
        below, above = 1.1 * self._extent.last_well
        return -self._shaped(below), self._shaped(above)

    def likely_range(self) -> tuple[Tensor, Tensor]:
        return -self._shaped(self._extent.tail[0]), self._shaped(self._extent.tail[1])

    def sharpness(self) -> tuple[Tensor, Tensor]:
        slopes = self._scanner.slopes(self._extent.core)
        curvature = self._shaped(np.maximum(slopes.restoring, slopes.growing))
        sharpness = ((2 * curvature).sqrt() / self.diffusion.abs()).maximum(4 / self._size)
        return sharpness, sharpness

    @cached_property
    @torch.no_grad()
    def _profile(self) -> tuple[Tensor, Tensor]:
        """A grid over all the wells and the drift on it, with the grid's axis first."""
        low, high = self.resting_range()
        shares = torch.linspace(-0.02, 1.02, _POINTS, dtype=low.dtype).view(-1, *[1] * low.dim())
        y = low + shares * (high - low)
        return y, self.drift(y)

    def folds(self) -> tuple[Tensor, Tensor]:
        """The ends of the rising stretch that is nearest to zero."""
        y, drift = self._profile
        rising = drift.diff(dim=0) > 0
        index = torch.arange(_POINTS - 1).view(-1, *[1] * (y.dim() - 1))
        nearest = torch.where(rising, y[1:].abs(), torch.inf).argmin(0, keepdim=True)
        first = torch.where(~rising & (index < nearest), index + 1, 0).amax(0, keepdim=True)
        last = torch.where(~rising & (index > nearest), index, _POINTS - 1).amin(0, keepdim=True)
        left, right = (torch.where(rising.any(0), y.gather(0, k)[0], 0) for k in (first, last))
        return left, right

    def has_more_wells(self) -> bool:
        (y, drift), (left, right) = self._profile, self.folds()
        # Outside the middle branch, the drift must not rise through zero.
        barriers = (drift[:-1] < 0) & (drift[1:] >= 0)
        return bool((barriers & ((y[1:] <= left) | (y[:-1] >= right))).any())


def _apply(function: Function, y: Tensor) -> Tensor:
    """Call a function as a network of one element would."""
    return function(y.reshape(-1, 1)).reshape(y.shape)


def _mirror(function: Function | None) -> Function | None:
    return None if function is None else lambda y: -function(-y)
