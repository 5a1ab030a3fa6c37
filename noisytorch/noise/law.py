"""How a neuron's output differs from its signal."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from noisytorch._checks import check_level
from noisytorch.noise import tensors
from noisytorch.noise.error_model import (
    ANY_SHAPE,
    ErrorModel,
    Rule,
    cheapest_rule,
    mean_and_spread,
    probe_values,
)
from noisytorch.noise.memory import check_times

NEEDS_FULL_SCALE = (
    "This site has relative noise but no full scale yet. "
    "Call calibrate(model, batches), with batches that reach it."
)
FullScale = float | Tensor | None  # A tensor while the range has a gradient.
_PART = "\0"  # Between the number of a part of a sum and the name of its kind.


class Ask(NamedTuple):
    """The arguments of one draw. `times` are its correlation times."""

    kind: str
    device: int = 0
    shared: bool = False
    times: tuple[float, ...] = ()
    per: str = "call"

    @property
    def name(self) -> str:
        """The name that the law gave to the kind."""
        return self.kind.rpartition(_PART)[2]

    def renamed(self, prefix: str) -> "Ask":
        """Return the same draw, with some words before its name."""
        return Ask(f"{self.kind}{_PART}{prefix}{self.name}", *self[1:]) if prefix else self


class TileView(NamedTuple):
    """What made the sums of some tiles: `inputs @ weights`. A full input or weight is 1.

    Attributes:
        inputs: Those that drive the rows, shaped (..., vectors, rows).
        weights: Those that the cells apply, shaped (..., rows, columns).
    """

    inputs: Tensor
    weights: Tensor

    def magnitude(self) -> Tensor:
        """Return the sum of |w||u| over each column's weights and inputs."""
        return self.inputs.abs() @ self.weights.abs()


class Draw:
    """The randomness of one call of `NoiseLaw.apply`, and what the law may know of its site."""

    def __init__(
        self,
        normals: Callable[[Ask], Tensor],
        signal: Tensor,
        full_scale: FullScale,
        tile: TileView | None = None,
    ) -> None:
        self._normals, self._signal, self._full_scale = normals, signal, full_scale
        self._tile, self._prefix = tile, ""
        self._made: dict[tuple[object, ...], Tensor] = {}

    def __call__(
        self,
        kind: str,
        device: int = 0,
        *,
        shared: bool = False,
        correlation_time: float | Sequence[float] = 0.0,
        per: str = "call",
        circular: bool = False,
    ) -> Tensor:
        """Return standard normals shaped like the signal. Equal arguments give equal numbers.

        Args:
            kind: The name under which budgets show this noise.
            device: 1 for a second, independent draw of that kind.
            shared: One draw for all of a layer's neurons, whose dimensions then have size 1.
            correlation_time: In steps: the autocorrelation is exp(-steps / correlation_time).
                Several times give an equal mixture.
            per: The draw is new for each "call", or each neuron keeps its own for a "chip". All
                dimensions but the neurons' then have size 1. On a tile, each output converter or
                each row keeps its own.
            circular: On a complex signal, complex normals with E|z|^2 = 1.
        """
        if per not in ("call", "chip"):
            raise ValueError(f'per must be "call" or "chip", but is {per!r}.')
        times = check_times(correlation_time) if correlation_time else ()
        ask = Ask(self._prefix + kind, device, shared, times, per)
        if circular and self._signal.is_complex():
            other = Ask(ask.kind, -1 - device, shared, times, per)
            return tensors.circular(self._once(ask), self._once(other))
        return self._once(ask)

    def _once(self, ask: Ask) -> Tensor:
        key = tuple(ask)  # Compiled code cannot hash a named tuple.
        if key not in self._made:
            self._made[key] = self._normals(ask)
        return self._made[key]

    @property
    def full_scale(self) -> float | Tensor:
        """The site's range, in the signal's units. A law that reads it needs calibration."""
        if self._full_scale is None:
            raise RuntimeError(NEEDS_FULL_SCALE)
        return self._full_scale

    @property
    def on_tile(self) -> bool:
        """Whether the signal is the output of a tile."""
        return self._tile is not None

    @property
    def tile(self) -> TileView:
        """The inputs and weights that made the signal. Off a tile, each value is its own input."""
        if self._tile is not None:
            return self._tile
        return TileView(self._signal, torch.diag(self._signal.new_ones(self._signal.shape[-1])))

    @property
    def magnitude(self) -> Tensor:
        """The size of the signal: |signal|, or on a tile the sum of |w||u|."""
        return self._signal.abs() if self._tile is None else self._tile.magnitude()


class Spread(NamedTuple):
    """The error that one kind of draw makes, as `level * shape` times a standard normal."""

    kind: str
    shared: bool
    level: float | Tensor
    shape: Tensor | None


@dataclass(frozen=True)
class NoiseLaw(ErrorModel):
    """The base of all noise laws. Yours is a frozen dataclass with one method, `apply`.

    `first + second` is the law that applies one after the other.
    """

    _SHORT_CUTS = (
        *("scaled", "is_zero", "needs_full_scale", "gaussian_levels", "spreads"),
        *("asks", "neuron_values", "is_affine", "is_fixed_curve", "typical"),
        *("light", "with_light"),
        "light_within",
    )

    def apply(self, signal: Tensor, draw: Draw) -> Tensor:
        """Return what neurons emit for `signal`, with torch operations and `draw`'s normals."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, signal, draw).")

    def scaled(self, factor: float) -> "NoiseLaw":
        """Return a law whose error is `factor` times that of this one."""
        return ScaledLaw(self, check_level("factor", factor))

    def __add__(self, other: "NoiseLaw") -> "NoiseLaw":
        return LawSum(self, other) if isinstance(other, NoiseLaw) else NotImplemented

    @property
    def is_zero(self) -> bool:
        """Whether the law is known to change nothing."""
        return False

    @property
    def needs_full_scale(self) -> bool:
        """Whether the law reads `draw.full_scale`."""
        return self._traits[0]

    @property
    def asks(self) -> tuple[Ask, ...]:
        """The draws that the law makes."""
        return self._traits[2]

    @property
    def neuron_values(self) -> list[Tensor]:
        """The settings that are known to have a value for each neuron."""
        return []

    @property
    def is_white(self) -> bool:
        """Whether all of its draws are new for each sample and step."""
        return not any(ask.times or ask.per == "chip" for ask in self.asks)

    @property
    def is_affine(self) -> bool:
        """Whether, given its draws, the law is known to be a gain and an offset."""
        return False

    @property
    def is_fixed_curve(self) -> bool:
        """Whether it is known to be a gain, an offset and a curve like `INL`'s, all of the chip.

        The fused read of a tile then serves it.
        """
        return False

    @property
    def light(self) -> float:
        """The photons that the law counts at a signal of 1."""
        return 0.0

    def light_within(self, full_scale: float | None) -> float:
        """Return `light` at a site with this full scale, on which a relative count depends."""
        return self.light

    def with_light(self, factor: float) -> "NoiseLaw":
        """Return the law with `factor` times the photons."""
        return self

    def typical(self) -> "NoiseLaw":
        """Return the law of a ghost or a pilot, where each neuron has its own settings."""
        return self

    def gaussian_levels(self, full_scale: float | None) -> tuple[float, ...] | None:
        """Return the four levels of `Noise`, in the signal's units, if the law has that form.

        The fused kernel and the exact method then serve it.
        """
        return None

    def spreads(
        self, signal: Tensor, full_scale: FullScale, tile: TileView | None = None
    ) -> list[Spread]:
        """Return the error that each kind of draw makes while the others are at zero."""
        kinds: dict[Ask, None] = {}
        at = functools.partial(self._with_draw, signal, full_scale, kinds, tile=tile)
        centre, found = at(None, 0.0), []
        for key in list(kinds):
            spread = mean_and_spread(functools.partial(at, key), self._rules.get(key, ANY_SHAPE))[1]
            found.append(Spread(key.name, key.shared, 1.0, spread))
        if self.has_own_randomness:  # One sample has the right square on average.
            found.append(Spread("other", False, 0.5**0.5, at(None, 0.0) - centre))
        return found

    def _with_draw(
        self,
        signal: Tensor,
        full_scale: FullScale,
        seen: dict[Ask, None],
        key: Ask | None,
        value: float,
        tile: TileView | None = None,
    ) -> Tensor:
        """Run the law with the draw `key` at a value and the rest at 0, or all at it for None."""

        def normals(asked: Ask) -> Tensor:
            seen[asked] = None
            return signal.new_full((), value * (key in (None, asked))).expand(signal.shape)

        return self.apply(signal, Draw(normals, signal, full_scale, tile))

    def probe(self, values: Tensor) -> Tensor:
        return self._with_draw(values, 1.0, {}, None, 1.0)

    @property
    def has_own_randomness(self) -> bool:
        """Whether the law draws from a generator itself, and not only from `draw`."""
        return self._traits[1]

    @functools.cached_property
    def _traits(self) -> tuple[bool, bool, tuple[Ask, ...]]:
        """Whether the law needs a full scale and has randomness of its own, and its draws."""
        seen: dict[Ask, None] = {}

        def tried(full_scale: float | None) -> tuple[bool, bool, tuple[Ask, ...]]:
            is_random = self.try_out(lambda x: self._with_draw(x, full_scale, seen, None, 1.0))
            return bool(full_scale), is_random, tuple(seen)

        try:
            return tried(None)
        except RuntimeError as error:
            if error.args != (NEEDS_FULL_SCALE,):
                raise
        return tried(1.0)

    @functools.cached_property
    def _rules(self) -> dict[Ask, Rule]:
        kinds: dict[Ask, None] = {}
        at = functools.partial(self._with_draw, probe_values(), 1.0, kinds)
        at(None, 0.0)
        return {key: cheapest_rule(functools.partial(at, key)) for key in list(kinds)}


@dataclass(frozen=True)
class ScaledLaw(NoiseLaw):
    """A law with its error multiplied by a factor."""

    law: NoiseLaw
    factor: float

    def apply(self, signal: Tensor, draw: Draw) -> Tensor:
        return signal + self.factor * (self.law.apply(signal, draw) - signal)

    @property
    def is_zero(self) -> bool:
        return self.factor == 0 or self.law.is_zero

    @property
    def needs_full_scale(self) -> bool:
        return self.law.needs_full_scale

    @property
    def asks(self) -> tuple[Ask, ...]:
        return self.law.asks

    @property
    def neuron_values(self) -> list[Tensor]:
        return self.law.neuron_values

    def typical(self) -> NoiseLaw:
        return replace(self, law=self.law.typical())


@dataclass(frozen=True)
class LawSum(NoiseLaw):
    """One law and then another, with independent draws."""

    first: NoiseLaw
    second: NoiseLaw

    def apply(self, signal: Tensor, draw: Draw) -> Tensor:
        for number, law in enumerate((self.first, self.second)):
            own = Draw(draw._normals, signal, draw._full_scale, draw._tile)
            own._prefix = f"{draw._prefix}{number}{_PART}"
            signal = law.apply(signal, own)
        return signal

    def scaled(self, factor: float) -> NoiseLaw:
        return self.first.scaled(factor) + self.second.scaled(factor)

    @property
    def is_zero(self) -> bool:
        return self.first.is_zero and self.second.is_zero

    @property
    def needs_full_scale(self) -> bool:
        return self.first.needs_full_scale or self.second.needs_full_scale

    @property
    def asks(self) -> tuple[Ask, ...]:
        return self.first.asks + self.second.asks

    @property
    def neuron_values(self) -> list[Tensor]:
        return self.first.neuron_values + self.second.neuron_values

    @property
    def is_affine(self) -> bool:
        return self.first.is_affine and self.second.is_affine

    @property
    def light(self) -> float:
        return self.first.light + self.second.light

    def light_within(self, full_scale: float | None) -> float:
        return self.first.light_within(full_scale) + self.second.light_within(full_scale)

    def with_light(self, factor: float) -> NoiseLaw:
        return self.first.with_light(factor) + self.second.with_light(factor)

    def typical(self) -> NoiseLaw:
        return self.first.typical() + self.second.typical()

    def spreads(
        self, signal: Tensor, full_scale: FullScale, tile: TileView | None = None
    ) -> list[Spread]:
        parts = self.first, self.second
        if not all(law.is_affine or law.light for law in parts):
            return super().spreads(signal, full_scale, tile)  # One may bend what the other does.
        return [spread for law in parts for spread in law.spreads(signal, full_scale, tile)]

    def __repr__(self) -> str:
        return f"{self.first!r} + {self.second!r}"


def parts_of(law: NoiseLaw | None) -> list[NoiseLaw]:
    """Return the laws that a sum applies in turn, or the law itself if it is no sum."""
    if isinstance(law, LawSum):
        return parts_of(law.first) + parts_of(law.second)
    return [] if law is None else [law]


def check_noise(noise: object, name: str = "noise") -> NoiseLaw:
    """Return `noise`, or raise unless it is a law that works."""
    if not isinstance(noise, NoiseLaw):
        raise TypeError(
            f"{name} must be a Noise, such as Noise(additive=0.01), or another NoiseLaw, but is "
            f"{noise!r}."
        )
    noise.check_class()
    _ = noise.needs_full_scale  # This tries the formula out.
    return noise
