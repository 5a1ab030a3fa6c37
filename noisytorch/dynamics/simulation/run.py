"""One run of a network: its checked arguments, its steps, and the calls to the kernel."""

import copy
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.dynamics import checks
from noisytorch.dynamics.checks import to_numpy
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.kernels.coupling import LANES, WIDE_ROWS, Blocks, pack
from noisytorch.dynamics.kernels.function_tables import Tables
from noisytorch.dynamics.kernels.increments import ALIGNMENT, Grid, NoiseStream
from noisytorch.dynamics.kernels.step import Equation, Tally, advance_tiles
from noisytorch.dynamics.printing import with_progress
from noisytorch.dynamics.simulation.scales import Scales
from noisytorch.dynamics.simulation.step_control import StepControl, StepShortened
from noisytorch.dynamics.simulation.tabulate import tabulate

# About this many nanoseconds pass between two returns to Python, where Ctrl-C is seen.
_PIECE_WORK = 10**8
_MOST_WIDENINGS = 10
_NO_BINS = np.empty((0, 0, 3))

Result = TypeVar("Result")


class Terms(NamedTuple):
    """Everything that a gradient can reach. A paths axis of length 1 is shared."""

    y0: Tensor  # (paths, elements)
    coupling: Tensor
    decay: Tensor
    diffusion: Tensor
    bias: Tensor  # (paths, elements), with the constant inputs
    waveform: Tensor  # (times or 0, paths, elements)


class Run:
    """The arguments of `simulate` or `statistics`, checked and laid out for the kernel."""

    def __init__(
        self,
        net: NetworkEquation,
        ts: ArrayLike,
        y0: ArrayLike | None,
        inputs: ArrayLike | None,
        waveform: ArrayLike | None,
        paths: int,
        dt: float | None,
        method: str,
    ) -> None:
        net.check()
        checks.check_choice("method", method, ("heun", "euler"))
        self.net, self.method, self.size = net, method, net.elements
        self.ts = checks.as_times("ts", ts)
        self.dtype = torch.promote_types(net.decay.dtype, torch.float32)
        like = (self.dtype, net.decay.device)
        y0 = checks.as_rows("y0", y0, self.size, *like)
        inputs = checks.as_rows("inputs", inputs, self.size, *like)
        waveform = self._read_waveform(waveform, *like)
        paths = checks.count_paths(
            paths, y0=y0.shape[0], inputs=inputs.shape[0], waveform=waveform.shape[1]
        )
        checks.check_memory("The state", 16 * paths * self.size, "Use fewer paths.")
        own = [tensor.to(self.dtype) for tensor in (net.coupling, net.decay, net.diffusion)]
        terms = Terms._make([y0.expand(paths, -1), *own, net.bias + inputs, waveform])

        self.scales = Scales(net, terms.bias, waveform, y0)
        self.control = StepControl(net, self.scales, self.ts, dt, method)
        self.own_terms = self.control.own_terms
        self.key = int(torch.randint(2**62, (), device="cpu"))
        self._lay_out(terms)

    def complete(self, job: Callable[[Self], Result]) -> Result:
        """Return `job(self)`, which takes the run's steps once.

        Where the default step rests on an estimate of where the paths go, it is checked against
        where they do go. If it is too long there, the job starts again with a shorter one.
        """
        while True:
            self.control.due = self.control.plan_checks()
            try:
                return job(self)
            except StepShortened:
                self._lay_out(self.terms)
            finally:
                self.control.due = []

    def _lay_out(self, terms: Terms) -> None:
        net, self.terms, self.paths = self.net, terms, terms.y0.shape[0]
        self.grid, self.steps = self.control.grid, self.control.steps
        self.lanes = _choose_lanes(self.paths, self.size)
        self.tiles = -(-self.paths // self.lanes)
        blocks = Blocks(*pack(*self.scales.couplings.rows, LANES if self.lanes == 1 else WIDE_ROWS))
        decay, diffusion, bias, held = map(to_numpy, terms[2:])
        self._equation = Equation(blocks, decay, diffusion, bias, held, self.method == "heun")
        self._step_work = self.tiles * (30 + self.size * self.lanes + 2 * len(blocks.columns))
        self._widenings, self._tables = 0, self._tabulate(0)

        self._correlation_time, self._colour = np.zeros(self.size), np.zeros((0, self.size))
        if net.correlation_time is not None:
            self._correlation_time = checks.as_array("correlation_time", net.correlation_time)
            self._colour = np.random.default_rng(self.key).standard_normal((self.paths, self.size))

    def _tabulate(self, widenings: int) -> Tables | None:
        net, scales, values = self.net, self.scales, self._equation.coupling.values
        if scales.functions is None or self.own_terms:
            return None
        variances = (net.coupling_noise * values[: None if net.coupling_noise else 0]) ** 2
        correction = (net.coupling_noise * to_numpy(net.self_coupling)[None]) ** 2 / 2
        ranges = (scales.region.core.max(0), scales.region.room.max(0) * 4**widenings)
        return tabulate(net, scales.functions, *ranges, variances, correction)

    @property
    def fits_kernel(self) -> bool:
        """Whether the kernel can follow the equation."""
        return not self.own_terms and (self.scales.functions is None or self._tables is not None)

    def with_terms(self, terms: Terms) -> Self:
        """The same steps and seed, for other starts and inputs of about the same range."""
        twin = copy.copy(self)
        twin._lay_out(terms)
        return twin

    def at_every_step(self) -> Self:
        """The same paths of a run that has one interval and no waveform, with every step kept."""
        twin = copy.copy(self)
        twin.ts = np.linspace(self.ts[0], self.ts[1], self.steps + 1)
        twin.grid = Grid(np.arange(1, self.steps + 1), self.grid.sizes.repeat(self.steps))
        return twin

    def _read_waveform(
        self, waveform: ArrayLike | None, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if waveform is None:
            return torch.zeros(0, 1, self.size, dtype=dtype, device=device)
        values, times = checks.as_tensor("waveform", waveform, dtype, device), len(self.ts)
        if values.dim() not in (2, 3) or (len(values), values.shape[-1]) != (times, self.size):
            raise ValueError(
                f"waveform must have shape ({times}, {self.size}) or ({times}, paths, {self.size}),"
                f" with a row for each of ts, but has {tuple(values.shape)}."
            )
        return values if values.dim() == 3 else values[:, None]

    def begin(self) -> tuple[np.ndarray, NoiseStream]:
        """Return the state and the noise at the first step. `advance` changes both in place."""
        source = NoiseStream(self.key, self.lanes, self._correlation_time, self._colour.copy())
        return to_numpy(self.terms.y0).copy(), source

    def pieces(
        self, length: int | None = None, progress: bool = False
    ) -> Iterator[tuple[int, int]]:
        """Yield (first, last) ranges of up to `length` steps that cover the run."""
        most = _PIECE_WORK // self._step_work
        length = max(1, min(length or most, most) // ALIGNMENT) * ALIGNMENT
        shown = progress and self.steps > 4 * length
        for first in with_progress(range(0, self.steps, length), "Simulating", "step", shown):
            last = min(first + length, self.steps)
            yield from pairwise([first, *(k for k in self.control.due if first < k < last), last])

    def advance(
        self,
        state: np.ndarray,
        source: NoiseStream,
        span: tuple[int, int],
        out: np.ndarray | None = None,
        tally: Tally | None = None,
    ) -> None:
        """Take a range of steps on the kernel. `out` gets the output times that they reach."""
        out = state[None][:0] if out is None else out
        tally = tally or Tally(0, state[:0], state[:0], np.empty((0, 0), np.int64), _NO_BINS)
        work = self._step_work * (span[1] - span[0])
        changing = () if self._tables is None else (state, source.colour, *tally[2:])
        before = [array.copy() for array in changing]
        while True:
            arguments = (self._equation, self._tables, self.grid, source, *span, state, out, tally)
            advance_tiles(self.tiles, work, *arguments)
            if not changing or np.isfinite(state).all():
                break
            # A path has left the tables, so the steps are taken again on wider ones.
            self._widenings += 1
            if self._widenings > _MOST_WIDENINGS or not (wider := self._tabulate(self._widenings)):
                self.control.lose_paths(span[1])
            self._tables = wider
            for array, values in zip(changing, before, strict=True):
                array[...] = values
        if self.control.due:
            self.control.inspect(torch.from_numpy(state), span[1])

    def reached(self, span: tuple[int, int]) -> slice:
        """The rows of `ts` that a range of steps reaches."""
        low, high = self.grid.ends.searchsorted(span, side="right").tolist()
        return slice(low + 1, high + 1)

    def record(self, progress: bool) -> Tensor:
        """Return the state at every time, (times, paths, elements), from the kernel."""
        state, source = self.begin()
        out = torch.empty(len(self.ts), *state.shape, dtype=self.dtype, device="cpu")
        rows = out.numpy()
        rows[0] = state
        for span in self.pieces(progress=progress):
            self.advance(state, source, span, rows[self.reached(span)])
        return out


def _choose_lanes(paths: int, size: int) -> int:
    """Return the paths in a tile."""
    if size > LANES:  # A few paths would leave most lanes idle.
        return 1 if paths <= 4 else LANES
    # A small network's step waits on its own results, and two vectors can wait together.
    return 1 if paths == 1 else 2 * LANES if paths >= 128 else LANES
