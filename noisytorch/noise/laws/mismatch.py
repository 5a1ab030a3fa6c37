"""Errors of gain and offset that are fixed for a chip."""

from dataclasses import dataclass, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_flag, check_level
from noisytorch._display import without_defaults
from noisytorch.noise.law import Draw, NoiseLaw
from noisytorch.noise.levels import ComparedByValue, check_values, fitted


@dataclass(frozen=True, kw_only=True, repr=False)
class Mismatch(NoiseLaw):
    """A neuron emits v (1 + gain g) + offset o, where its normals g and o belong to the chip.

    Like weight errors, they are the same for every input, and new for each chip and each training
    step. `program`, `evaluate` and `chips=` act on them.

    Attributes:
        gain: The std of the gains, as a fraction of the signal.
        offset: The std of the offsets, in the signal's units.
        relative: Read `offset` as a fraction of the site's full scale.
    """

    gain: float = 0.0
    offset: float = 0.0
    relative: bool = False

    def __post_init__(self) -> None:
        own = vars(self)
        own |= {name: check_level(name, own[name]) for name in ("gain", "offset")}
        own["relative"] = check_flag("relative", self.relative)

    @staticmethod
    def measured(
        gains: ArrayLike | Tensor, offsets: ArrayLike | Tensor, *, relative: bool = False
    ) -> NoiseLaw:
        """Return the law v gains + offsets of one chip, with a value of each for each neuron."""
        return MeasuredMismatch(
            check_values("gains", gains), check_values("offsets", offsets), relative
        )

    def apply(self, signal: Tensor, draw: Draw) -> Tensor:
        gain = 1 + self.gain * draw("gain mismatch", per="chip") if self.gain else None
        if not self.offset:
            return signal if gain is None else signal * gain
        level = self.offset * (draw.full_scale if self.relative else 1.0)
        offset = level * draw("offset mismatch", per="chip", circular=True)
        return signal + offset if gain is None else torch.addcmul(offset, signal, gain)

    @property
    def is_zero(self) -> bool:
        return not (self.gain or self.offset)

    @property
    def is_affine(self) -> bool:
        return True

    @property
    def is_fixed_curve(self) -> bool:
        return True

    def scaled(self, factor: float) -> "Mismatch":
        """Return this law with both stds multiplied by `factor`."""
        factor = check_level("factor", factor)
        return replace(self, gain=factor * self.gain, offset=factor * self.offset)

    def __repr__(self) -> str:
        return without_defaults(self)


@dataclass(frozen=True, eq=False, repr=False)
class MeasuredMismatch(ComparedByValue, NoiseLaw):
    """The gains and offsets of one chip, from `Mismatch.measured`."""

    gains: Tensor
    offsets: Tensor
    relative: bool = False

    def __post_init__(self) -> None:
        own = vars(self)
        own |= {name: check_values(name, own[name]) for name in ("gains", "offsets")}
        own["relative"] = check_flag("relative", self.relative)

    def apply(self, signal: Tensor, draw: Draw) -> Tensor:
        gains, offsets = (fitted(values, signal) for values in (self.gains, self.offsets))
        offsets = offsets * draw.full_scale if self.relative else offsets
        return torch.addcmul(offsets, signal, gains)

    @property
    def is_affine(self) -> bool:
        return True

    @property
    def neuron_values(self) -> list[Tensor]:
        return [self.gains, self.offsets]

    def typical(self) -> NoiseLaw:
        return replace(self, gains=self.gains.mean(), offsets=self.offsets.mean())

    def __repr__(self) -> str:
        return f"Mismatch.measured({max(self.gains.numel(), self.offsets.numel())} neurons)"
