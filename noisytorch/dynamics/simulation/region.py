"""Where a network with a user's own functions will go, as estimated before it runs."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.checks import as_array, to_numpy
from noisytorch.dynamics.equation import NetworkEquation, drift
from noisytorch.dynamics.kernels.coupling import pulls
from noisytorch.dynamics.scanner import Extent, Scanner
from noisytorch.dynamics.simulation.spectrum import Couplings

_SCOUT_STEPS = 64
# A network whose loops are this much faster than an element's own relaxation has inertia.
_INERTIAL = 10


class Region:
    """How far below and above zero each element goes. Every range is (2, elements).

    Mostly an element's own drift holds it, against its bias and the push of its neighbours. But a
    position is held only through its velocity, and then a short run without noise finds the range.

    Attributes:
        start: The range of the starts.
        core: Where the state usually is.
        tail: Where it may be, the start included.
        room: `tail`, with a guess for each element that has none.
        usual_slopes: The slopes within `core`.
        is_bound: Whether the ranges hold whatever the neighbours do. If not, they are estimates.
    """

    def __init__(
        self,
        net: NetworkEquation,
        scanner: Scanner,
        couplings: Couplings,
        drives: tuple[Tensor | None, ...],
        y0: Tensor | None,
    ) -> None:
        self._net, self._scanner, self._couplings = net, scanner, couplings
        self._bias = np.sum([outward(drive, net.elements) for drive in drives], 0)
        self._variance = as_array("diffusion", net.diffusion) ** 2
        self.start = outward(y0, net.elements).clip(min=0)
        self._extent, self.is_bound = self._pushed(aligned=False)
        if self._extent is not None:
            self._set(self._extent.core, self._extent.tail)
            slopes = self.usual_slopes
            if max(couplings.radii(slopes.gain)) > _INERTIAL * slopes.restoring.min():
                self._extent, self.is_bound = None, False
        if self._extent is None:
            self._set(*self._scout())

    def _set(self, core: np.ndarray, tail: np.ndarray) -> None:
        self.tail = np.maximum(tail, self.start)
        largest = self.tail.max() if self.tail.max() > 1e-17 else 1.0  # At rest, any will do.
        self.room = np.where(self.tail.max(0) > 1e-17, self.tail, largest)
        self.core = np.maximum(core, self.room / 1024)
        self.usual_slopes = self._scanner.slopes(self.core)

    @property
    def is_scouted(self) -> bool:
        """Whether nothing bounds the ranges, so that a run may go far beyond them."""
        return self._widest is None

    def resting_range(self) -> np.ndarray:
        """The furthest that each element can rest, or else where it usually is."""
        return self.core if self._widest is None else self._widest.last_well

    def histogram_range(self) -> np.ndarray:
        """A range that holds all likely states."""
        if self._widest is None:
            return np.stack([self.room.max(0)] * 2)
        core, room = np.maximum(self.core, self._widest.core), self.room
        # Coupling noise can give a tail so long that covering it would leave the wells one bin.
        return np.minimum(np.maximum(room, self._widest.tail), 6 * core.max(0))

    @cached_property
    def _widest(self) -> Extent | None:
        """The extent while all of each element's neighbours push it outward, if there is one."""
        if self.is_bound or self._extent is None:
            return self._extent
        return self._pushed(aligned=True)[0]

    def _pushed(self, aligned: bool) -> tuple[Extent | None, bool]:
        """The extent under the neighbours' push, or None; and whether that is all they can give."""
        noise, outputs = self._net.coupling_noise, np.zeros(self._net.elements)
        extent = alone = self._scanner.extent(self._bias, self._variance, noise)
        before = outputs
        for _ in range(12):
            total, squares, largest = pulls(*self._couplings.rows, extent.output.max(0))
            if not np.isfinite(squares).all():
                break
            # Many pulls of either sign mostly cancel.
            push = total if aligned else np.minimum(total, np.sqrt(squares) + 2 * largest)
            if (push <= 1.02 * before).all():
                return extent, bool((total <= 1.02 * push).all())
            before, variance = push, self._variance + noise**2 * squares
            extent = self._scanner.extent(self._bias + push, variance, noise)
            if (extent.held < alone.held).any():
                break
        return None, False

    def _scout(self) -> tuple[np.ndarray, np.ndarray]:
        """Let the network go from the core and from the tail that its own noise would give it.

        That takes a few periods, where the noise would take Q of them to warm a resonator.
        """
        from scipy.integrate import RK23

        net, size = self._net, self._net.elements
        alone = self._scanner.extent(np.zeros((2, size)), self._variance, net.coupling_noise)
        ranges = np.where(alone.held > 0, [alone.core, alone.tail], alone.first_well)
        mixed = np.random.default_rng(0).integers(2, size=size)
        # A large network samples enough starts among its own elements.
        sides = np.stack([mixed, 1 - mixed, 0 * mixed, 0 * mixed + 1][: 4 if size < 1000 else 2])
        signs, elements = 2 * sides - 1, np.arange(size)
        starts = signs * np.maximum(ranges * (ranges > 1e-17), self.start)[:, sides, elements]

        dtype = torch.promote_types(net.decay.dtype, torch.float32)

        def tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(dtype).to(net.decay.device).view(-1, size)

        bias = tensor(np.tile(signs * self._bias[sides, elements], (2, 1)))
        terms = (net.coupling.detach().to(dtype), net.decay.detach().to(dtype), bias)

        @torch.no_grad()
        def slope(_: float, y: np.ndarray) -> np.ndarray:
            return np.nan_to_num(to_numpy(drift(net, tensor(y), *terms))).ravel()

        solver = RK23(slope, 0, starts.ravel(), 1e30, rtol=0.01, atol=1e-30, first_step=1e-15)
        early = reached = first = _ranges(starts)
        for step in range(_SCOUT_STEPS):
            if solver.status == "running":
                solver.step()
            reached = np.maximum(reached, _ranges(solver.y.reshape(starts.shape)))
            early = reached if step < _SCOUT_STEPS * 2 // 3 else early
        # An element that is still on its way has shown nothing about where it ends.
        core, tail = np.where((reached <= 3 * early).all(1, keepdims=True), reached, first)
        return core, np.maximum(core, tail)


def _ranges(states: np.ndarray) -> np.ndarray:
    """The range of each group of states, (groups, paths, elements), as (groups, 2, elements)."""
    return np.stack([-states.min(1), states.max(1)], 1).clip(min=0)


def outward(values: Tensor | None, size: int) -> np.ndarray:
    """How far the values, (..., elements), go below zero and above it."""
    if values is None or not values.numel():
        return np.zeros((2, size))
    low, high = values.detach().reshape(-1, size).aminmax(dim=0)
    return np.stack([-to_numpy(low), to_numpy(high)]).astype("f8")
