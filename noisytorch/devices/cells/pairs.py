"""Cells that hold each weight as the difference of two devices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from noisytorch._checks import check_flag, check_level
from noisytorch._display import without_defaults
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.devices.cells.model import CellDraw, CellModel, Devices, by_sign
from noisytorch.sources.chip import Streams


@dataclass(frozen=True, kw_only=True, repr=False)
class DevicePairs(CellModel):
    """The base of the phase-change cells and `ReRAM`, which each say what one device does."""

    drift_compensation: bool = False
    scale: float = 1.0

    is_elementwise = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", check_level("scale", self.scale))
        compensates = check_flag("drift_compensation", self.drift_compensation)
        object.__setattr__(self, "drift_compensation", compensates)

    @property
    def is_zero(self) -> bool:
        return self.scale == 0

    def scaled(self, factor: float) -> Self:
        """Return this model with every error multiplied by `factor`."""
        return replace(self, scale=self.scale * check_level("factor", factor))

    def _device(
        self, target: Tensor, age: float, draw: CellDraw, side: int
    ) -> tuple[Tensor, Tensor]:
        """Return one side's conductances after programming and now. A full weight is 1."""
        raise NotImplementedError

    def apply(self, weight: Tensor, age: float, draw: CellDraw) -> Tensor:
        plus, minus = self._both(weight, age, draw).now
        return plus - minus

    def _both(self, weight: Tensor, age: float, draw: CellDraw) -> Devices:
        sides = (self._device(target, age, draw, at) for at, target in enumerate(by_sign(weight)))
        programmed, now = zip(*sides, strict=True)
        return Devices(now, programmed)

    devices = _both

    def fused_matrix(
        self, weight: Tensor, peak: float, age: float, streams: Streams
    ) -> Matrix | None:
        devices = self.fused_devices(weight / (peak or 1), age, streams)
        return devices and Matrix((devices.now[0] - devices.now[1]).mul_(peak))

    def __repr__(self) -> str:
        return without_defaults(self)


def polynomial(terms: Sequence[float], values: Tensor) -> Tensor:
    """Return terms[0] + terms[1] x + terms[2] x^2 + ..., of two terms or more."""
    total = terms[-1] * values + terms[-2]
    for term in reversed(terms[:-2]):
        total = total * values + term
    return total
