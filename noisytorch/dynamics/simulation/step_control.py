"""Choose a run's step or check the user's, before the run and against its states as it goes."""

import math
from typing import NoReturn

import numpy as np
from torch import Tensor

from noisytorch.dynamics.checks import as_number
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.kernels.increments import ALIGNMENT, Grid
from noisytorch.dynamics.simulation import subclasses
from noisytorch.dynamics.simulation.scales import Scales
from noisytorch.dynamics.simulation.spectrum import stable_step

_MAX_STEPS = 10**12
# A step may be this much longer than a run's states ask for. A variance is then off by under 1%.
_SLACK = 1.5
_MOST_RESTARTS, _MOST_LATE_LOSSES = 30, 2
_EARLY = 64  # steps. Paths that are lost this soon cost little to take again.


class StepShortened(Exception):
    """Ends an attempt at a run, whose `StepControl` has laid shorter steps for the next."""


class StepControl:
    """The steps between the times `ts`: of at most `dt`, or else as the network needs them.

    Attributes:
        grid: The steps.
        steps: How many there are.
        own_terms: Those that a subclass has replaced.
        due: The counts of steps after which `inspect` wants the states.
    """

    def __init__(
        self, net: NetworkEquation, scales: Scales, ts: np.ndarray, dt: float | None, method: str
    ) -> None:
        self._net, self._scales, self._ts, self.own_terms = net, scales, ts, net.own_terms()
        self._dt = None if dt is None else as_number("dt", dt)
        self._run = (method, float(ts[-1] - ts[0]) or math.inf)
        self._restarts = self._late_losses = 0
        self.due: list[int] = []
        self._lay(self._dt or scales.step(*self._run))
        if self._dt and self.steps and not self.own_terms:
            self._require_stable(scales.stable_step(self._step, *self._run))

    def _lay(self, dt: float) -> None:
        gaps = self._ts[1:] - self._ts[:-1]
        # The margin keeps a gap that rounding has left just over n steps from taking n + 1.
        counts = np.maximum(np.ceil(gaps / dt * (1 - 1e-7) - 0.01), 1)
        if (total := counts.sum()) > _MAX_STEPS:
            raise ValueError(
                f"This run needs {total:.1e} steps of {dt:.3g}, and the limit is {_MAX_STEPS:.0e}. "
                "Check that ts is in the network's unit of time."
            )
        self.grid, self.steps = Grid(counts.astype(np.int64).cumsum(), gaps / counts), int(total)
        self._step = float(self.grid.sizes.max(initial=0))

    def _require_stable(self, stable: float) -> None:
        if stable < self._step:
            raise ValueError(
                f"dt = {self._dt:g} is unstable: this network needs a step below {stable:.3g}. "
                "Leave dt out for an accurate one."
            )

    def plan_checks(self) -> list[int]:
        """Return `due` for an attempt. It is empty where the step holds for every likely state."""
        if self._dt or not self.steps:  # The user's step is checked once, where that adds little.
            is_cheap = self._net.elements <= min(subclasses.MAX_ELEMENTS, self.steps)
            return [self.steps] if self.own_terms and is_cheap else []
        if not self.own_terms and (self._scales.functions is None or self._scales.region.is_bound):
            return []
        counts = [0, 4] if self.own_terms else [_EARLY]
        longest = max(256, self.steps // (8 * ALIGNMENT) * ALIGNMENT)
        while counts[-1] < self.steps:
            counts.append(min(4 * counts[-1], counts[-1] + longest))
        return [*counts[:-1], self.steps]

    def inspect(self, y: Tensor, done: int) -> None:
        """If a check is due after `done` steps, end the attempt unless the step suits `y`."""
        if done not in self.due:
            return
        y, step = y.detach(), self._step
        time = float(np.interp(done, np.append(0, self.grid.ends), self._ts))
        if self._dt:
            spectra = subclasses.own_modes(self._net, time, y, step)
            self._require_stable(max(stable_step(modes, *self._run, step) for modes in spectra))
            return
        if self.own_terms:
            needed = subclasses.own_step(self._net, time, y, step, *self._run)
        else:
            needed = self._scales.step_at(y, step, *self._run)
        if step > _SLACK * needed:
            # States that an unstable step has thrown far out would ask for far too much.
            self._shorten(max(needed, step / 8))

    def lose_paths(self, done: int) -> NoReturn:
        """End the attempt, since the paths have run away within `done` steps."""
        self._late_losses += done > _EARLY
        self._shorten(self._step / 4)

    def _shorten(self, step: float) -> NoReturn:
        self._restarts += 1
        is_spent = self._restarts > _MOST_RESTARTS or self._late_losses > _MOST_LATE_LOSSES
        if self._dt or not self.due or is_spent:
            raise ValueError(
                f"The paths of this {type(self._net).__name__} run away, or leave the range in "
                "which its functions have a value. Check that the drift confines them, or try a "
                "shorter dt."
            )
        self._lay(step)
        raise StepShortened
