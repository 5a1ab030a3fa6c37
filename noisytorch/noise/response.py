"""What a site does to its signal: a chain of named stages, in plain torch."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from noisytorch._checks import MOST_DRAWS
from noisytorch.noise.complex_signals import real_like
from noisytorch.noise.draws import fresh_normals
from noisytorch.noise.law import Ask, Draw, NoiseLaw
from noisytorch.noise.settings import Range, Redundancy

GAIN_FLOOR = 0.25  # Pilots never report a smaller gain, so they amplify at most fourfold.
# The power of the signal's unit in each of the kernel's levels.
_POWERS = np.array([1, 0, 1, 0, 0, 1, -1, 0, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 1], np.float64)
_ELEMENTS_AT_ONCE = 2**22  # Of the copies of a signal.

# `normals(ask, role, size, like)` returns standard normals with the dtype and device of `like`.
# The role is "layer" for a shared draw, and else "neuron", "ghost" or "pilot".
Normals = Callable[[Ask, str, Sequence[int], Tensor], Tensor]
# `knob(stage, before, after)` returns what goes on in place of `after`, such as a point between
# the two. The stages of a site are "clipping", "noise" and "rounding".
Knob = Callable[[str, Tensor, Tensor], Tensor]


def _fresh(ask: Ask, role: str, size: Sequence[int], like: Tensor) -> Tensor:
    return fresh_normals(size, like)


def _as_it_is(stage: str, before: Tensor, after: Tensor) -> Tensor:
    return after


def _rows(signal: Tensor, dims: Sequence[int]) -> list[int]:
    """Return the size of a draw that a layer's neurons share."""
    rows = list(signal.shape)
    for dim in dims if rows else ():
        rows[dim] = 1
    return rows


def is_proportional(law: NoiseLaw) -> bool:
    """Whether all of a law's noise is known to be a share of the signal or of the full scale."""
    if (one := law.gaussian_levels(1.0)) is None:
        return law.is_zero
    return law.gaussian_levels(2.0) == (2 * one[0], one[1], 2 * one[2], *one[3:])


class _Stretched(NamedTuple):
    range: Any
    factor: Tensor

    def clipped(self, signal: Tensor) -> Tensor:
        return self.range.clipped(signal / self.factor) * self.factor

    def rounded(self, signal: Tensor, *_: Any) -> Tensor:
        return self.range.rounded(signal / self.factor) * self.factor


class Response:
    """A law with a range and redundancy. It never changes.

    Attributes:
        limit: The full scale, or infinity.
        level: That of the pilots, which clip too, or 0.
        proportional: Whether k times the range and the signal give k times the output.
        gaussian: For a law of the form of `Noise`, the four levels that its copies and ghosts
            leave. Else None.
        kernel_levels: For such a law, the numbers that the fused kernel reads. Compiled code reads
            only these and the flags, so new levels cause no recompilation.
    """

    def __init__(self, law: NoiseLaw, signal_range: Range | None, redundancy: Redundancy) -> None:
        self.law, self.range, self.redundancy = law, signal_range, redundancy
        self.full_scale = signal_range and signal_range.full_scale
        self.limit = limit = self.full_scale or math.inf
        self.level = max(-limit, min(redundancy.pilot_level or 0.0, limit))
        self.clips, self.rounds = limit < math.inf, bool(signal_range and signal_range.bits)
        self.noisy, self._has_extras = not law.is_zero, redundancy != Redundancy()
        self.identity = not (self.noisy or self.clips)
        self.proportional = is_proportional(law)
        self.gaussian: tuple[float, ...] | None = None
        self.kernel_levels: Tensor | None = None
        if (levels := law.gaussian_levels(self.full_scale)) is not None:
            self._fold(*levels)
        self._is_gaussian = levels is not None

    def _fold(self, additive: float, multiplicative: float, offset: float, gain: float) -> None:
        more = self.redundancy
        copies, ghosts, pilots = more.copies, more.ghosts, more.pilots
        # Ghosts cancel the layer's offset, and leave the mean of their own noise in its place.
        left = additive / math.sqrt(ghosts) if ghosts else offset
        self.gaussian = (additive / copies**0.5, multiplicative / copies**0.5, left, gain)
        of_pilots = (multiplicative / pilots**0.5, additive / pilots**0.5) if pilots else (0, 0)
        per_level = 1 / self.level if pilots else 0
        step, origin = (self.range.step, self.range.origin) if self.range else (0, 0)
        numbers = (*self.gaussian, *of_pilots, per_level, GAIN_FLOOR, self.limit, step, origin)
        bits = (self.range and self.range.bits) or 0
        own = (additive, multiplicative, offset, gain, bits, copies, ghosts, pilots, self.level)
        self._numbers = numbers + own
        with torch.inference_mode(False):  # The second part is for the kernel's backward pass.
            self.kernel_levels = torch.tensor(self._numbers, dtype=torch.float64, device="cpu")
        self.unit_slope = not (multiplicative or gain or pilots or self.clips)

    def levels_at(self, factor: float) -> Tensor:
        """Return the `kernel_levels` of a proportional law, with the range times a factor."""
        return torch.from_numpy(self._numbers * factor**_POWERS)

    def has_closed_form(self, signal: Tensor) -> bool:
        """Whether `gaussian` says all that the noise does to this signal."""
        return self._is_gaussian and not signal.is_complex()

    def stretched(self, factor: Tensor) -> "Response":
        """Return it with the range and the pilots multiplied by a factor, which is not read."""
        twin: Any = copy.copy(self)
        twin.full_scale, twin.level = self.limit * factor, self.level * factor
        twin.range, twin.kernel_levels = _Stretched(self.range, factor), None
        return twin

    def __call__(
        self, signal: Tensor, dims: Sequence[int], normals: Normals = _fresh, knob: Knob = _as_it_is
    ) -> Tensor:
        """Clip, add noise and combine the extra neurons, and round. `dims` hold the neurons."""
        if self.range is not None:
            signal = knob("clipping", signal, self.range.clipped(signal))
        if self.noisy:
            signal = knob("noise", signal, self.with_noise(signal, dims, normals))
        if self.range is not None and self.rounds:
            is_clipped = not self.noisy and knob is _as_it_is
            signal = knob("rounding", signal, self.range.rounded(signal, is_clipped))
        return signal

    def _emitted(self, law: NoiseLaw, signal: Tensor, normals: Callable[[Ask], Tensor]) -> Tensor:
        return law.checked(law.apply(signal, Draw(normals, signal, self.full_scale)), signal)

    def with_noise(self, signal: Tensor, dims: Sequence[int], normals: Normals = _fresh) -> Tensor:
        """Run the second of those stages."""
        if self._has_extras:
            return self._mitigated(signal, dims, normals)

        def draw(ask: Ask) -> Tensor:
            size = _rows(signal, dims) if ask.shared else signal.shape
            return normals(ask, "layer" if ask.shared else "neuron", size, real_like(signal))

        return self._emitted(self.law, signal, draw)

    def _mitigated(self, signal: Tensor, dims: Sequence[int], normals: Normals) -> Tensor:
        more, rows, like = self.redundancy, _rows(signal, dims), real_like(signal)
        layer: dict[Any, Tensor] = {}

        def mean(count: int, values: Tensor, role: str) -> Tensor:
            def draw(ask: Ask, size: Sequence[int]) -> Tensor:
                if not ask.shared:
                    return normals(ask, role, size, like)
                if tuple(ask) not in layer:
                    layer[tuple(ask)] = normals(ask, "layer", rows, like)
                return layer[tuple(ask)]

            law = self.law if role == "neuron" else self.law.typical()
            return self._mean_of(law, count, values, draw)

        out = mean(more.copies, signal, "neuron")
        offset: Any = 0.0
        if more.ghosts:
            offset = mean(more.ghosts, signal.new_zeros(rows), "ghost")
            out = out - offset
        if more.pilots:
            seen = mean(more.pilots, signal.new_ones(rows) * self.level, "pilot") - offset
            if (gain := seen / self.level).is_complex():  # They undo a shared phase too.
                return out / (gain.sgn() * gain.abs().clamp(min=GAIN_FLOOR))
            out = out / gain.clamp(min=GAIN_FLOOR)
        return out

    def _mean_of(
        self, law: NoiseLaw, count: int, signal: Tensor, draw: Callable[..., Tensor]
    ) -> Tensor:
        """Return the mean of `count` neurons that carry one signal."""

        def emitted(values: Tensor, spread: float = 1.0) -> Tensor:
            def normals(ask: Ask) -> Tensor:
                made = draw(ask, values.shape)
                return made if ask.shared or spread == 1 else spread * made

            return self._emitted(law, values, normals)

        if count == 1 or self.gaussian is not None:  # The mean of Gaussians is a narrower one.
            return emitted(signal, count**-0.5)
        if count > MOST_DRAWS:
            raise ValueError(
                f"Each copy, ghost and pilot of {law!r} is drawn on its own, so there may be at "
                f"most {MOST_DRAWS:,}, but there are {count:,}. Call mitigate with fewer."
            )
        most = max(1, _ELEMENTS_AT_ONCE // max(signal.numel(), 1))
        sizes = [min(most, count - done) for done in range(0, count, most)]
        sums = (emitted(signal.expand(size, *signal.shape)).sum(0) for size in sizes)
        return sum(sums, signal.new_zeros(())) / count
