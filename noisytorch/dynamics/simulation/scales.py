"""A network's scales: the step that it needs, and the time in which it relaxes."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.checks import as_array, to_numpy
from noisytorch.dynamics.equation import NetworkEquation, diagonal
from noisytorch.dynamics.scanner import Scanner, Slopes
from noisytorch.dynamics.simulation.region import Region, outward
from noisytorch.dynamics.simulation.spectrum import (
    GROWING,
    RELAXING,
    Couplings,
    ringing_step,
    stable_step,
)
from noisytorch.dynamics.user_functions import Functions
from noisytorch.dynamics.wells import Wells

_RARE = 0.5  # The step times the fastest rate of relaxation, in a state that is seldom reached.
_KICK = 0.09  # A step's noise, as a share of a well's distance from zero.
_FLUTTER = 0.02  # The variance of a coupling's fluctuation over a step.


class Scales:
    """The scales of a network that starts at `y0`, under `bias` plus `waveform`.

    Each of the three is (..., elements), and only its range matters. With tanh, the step depends
    on none of them.

    Attributes:
        functions: The network's own functions, or None for the tanh equation.
    """

    def __init__(
        self,
        net: NetworkEquation,
        bias: Tensor | None = None,
        waveform: Tensor | None = None,
        y0: Tensor | None = None,
    ) -> None:
        self._net, self.couplings = net, Couplings(net.coupling)
        self._drives, self._y0 = (net.bias if bias is None else bias, waveform), y0
        self._decay = to_numpy(net.decay).astype("f8")
        self._own = to_numpy(diagonal(net.coupling.detach())).astype("f8")
        self.functions = None
        if net.custom_terms():
            self.functions = Functions(net.force, net.transfer, net.decay)

    @cached_property
    def _scanner(self) -> Scanner:
        assert self.functions is not None
        return Scanner(self.functions, self._decay, self._own)

    @cached_property
    def region(self) -> Region:
        """Where the state goes. Only a network with its own functions has one."""
        return Region(self._net, self._scanner, self.couplings, self._drives, self._y0)

    @cached_property
    def _slopes(self) -> list[Slopes]:
        """The slopes where the state usually is, and on its way there from the start."""
        if self.functions is None:  # tanh has a slope of 1 at zero, and of 0 far out.
            decay, own, gains = self._decay, self._own, np.ones((3, len(self._own)))
            return [Slopes(decay - np.minimum(own, 0), own, gains[0], gains * (own - decay), gains)]
        core, start = self.region.core, self.region.start
        if (start <= core).all():
            return [self.region.usual_slopes]
        # A start far out would leave too few points in the wells, so they keep their own scan.
        return [self.region.usual_slopes, self._scanner.slopes(np.maximum(core, start))]

    def step(self, method: str = "heun", duration: float = math.inf) -> float:
        """The default step."""
        rate = max(self._rate(slopes) for slopes in self._slopes)
        if self.functions is not None:
            net, wells, usual = self._net, self._lone_wells(), self._slopes[0]
            noise = as_array("diffusion", net.diffusion)
            kicks = ((noise / np.where(wells, _KICK * wells, np.inf)) ** 2).max()
            flutter = ((usual.gain * self._own) ** 2).max()
            flutter += self.couplings.radii(usual.gain)[1] ** 2
            rare = self._scanner.slopes(np.maximum(self.region.tail, self.region.core))
            rate = max(
                rate,
                self._stiffness(rare) / _RARE,
                min(kicks, 40 * self._stiffness(usual)),  # Wells lost in the noise do not count.
                net.coupling_noise**2 * flutter / _FLUTTER,
            )
        step = 1 / rate if rate else math.inf
        for slopes in self._slopes:
            step = self._without_heating(step, slopes, method, duration)
        return float(step)

    def step_at(self, y: Tensor, step: float, method: str, duration: float) -> float:
        """Shorten `step` as far as the states `y`, (paths, elements), need it."""
        core, seen = self.region.core, outward(y, y.shape[1])
        if (seen <= core).all():
            return step
        some = to_numpy(y[:: -(-len(y) // 64)])
        typical = np.quantile(some, [0.1, 0.9], axis=0) * [[-1], [1]]
        usual, rare = (self._scanner.slopes(np.maximum(core, side)) for side in (typical, seen))
        rate = max(1 / step, self._rate(usual), self._stiffness(rare) / _RARE)
        return self._without_heating(1 / rate, rare, method, duration, with_zero=False)

    def stable_step(self, dt: float, method: str, duration: float) -> float:
        """Return `dt` if the integration is stable, or else the step from which it is not."""
        for slopes in self._slopes:
            loops = self._loops(slopes)
            if dt * (slopes.restoring.max() + loops) > 1:
                stiffest = self.couplings.modes(-slopes.restoring, slopes.gain)
                dt = stable_step(np.append(stiffest, -slopes.restoring.max()), method, 0, dt)
            if loops and stable_step(np.array([1j * loops]), method, duration, dt) < dt:
                for state in _states(slopes, with_zero=True):
                    dt = stable_step(self.couplings.modes(*state), method, duration, dt)
        return dt

    def _loops(self, slopes: Slopes) -> float:
        """About the most that the couplings between elements add to any eigenvalue."""
        couplings = self.couplings
        return max(couplings.radii(slopes.gain) if self.functions else couplings.unit_radii)

    def _stiffness(self, slopes: Slopes) -> float:
        """About the most that any eigenvalue can reach, other than by growing."""
        return slopes.restoring.max() + self._loops(slopes)

    def _rate(self, slopes: Slopes) -> float:
        return max(self._stiffness(slopes) / RELAXING, slopes.growing.max() / GROWING)

    def _without_heating(
        self, step: float, slopes: Slopes, method: str, duration: float, with_zero: bool = True
    ) -> float:
        """Shorten `step` for weakly damped modes. Bounds spare most networks the eigenvalues."""
        if loops := self._loops(slopes):
            for drifts, gains in _states(slopes, with_zero):
                worst = -max(np.abs(drifts).min() - loops, 0) + 1j * loops
                if ringing_step(np.array([worst]), method, duration) < step:
                    modes = self.couplings.modes(drifts, gains)
                    step = min(step, ringing_step(modes, method, duration))
        return step

    @property
    def relaxation(self) -> float:
        """About the longest time that an element takes to find a well."""
        rates = self._decay
        if self.functions is not None:
            rates = np.max([slopes.restoring for slopes in self._slopes], 0)
        return float(1 / rates[rates > 0].min()) if rates.any() else 1.0

    def wells(self) -> Tensor:
        """How far from zero each element's nearer well is at zero bias, or 0 if it lacks a pair."""
        if self.functions is None:
            return Wells(torch.from_numpy(self._decay), torch.from_numpy(self._own)).place()
        return torch.from_numpy(self._lone_wells())

    def _lone_wells(self) -> np.ndarray:
        nothing = np.zeros((2, self._net.elements))
        return self._scanner.extent(nothing, nothing[0], 0.0).first_well.min(0)


def _states(slopes: Slopes, with_zero: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the Jacobian's diagonal and the gains, at the states where modes may ring.

    These are zero; the lowest, the highest and the steepest gains; and the steepest again, with
    the bistable elements out of the loops, as they are in their wells.
    """
    steepest = np.where(slopes.gain == slopes.gains[2], slopes.drifts[2], slopes.drifts[1])
    bistable = slopes.drifts[0] > 0
    in_wells = np.where(bistable, -slopes.restoring, steepest), slopes.gain * ~bistable
    states = [*zip(slopes.drifts, slopes.gains, strict=True), (steepest, slopes.gain), in_wells]
    done = set() if with_zero else {np.array(states[0]).tobytes()}
    for state in states:
        if (key := np.array(state).tobytes()) not in done and state[1].any():
            done.add(key)
            yield state
