"""Charge-trapping flash memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from noisytorch._checks import check_flag, check_positive
from noisytorch._display import duration, without_defaults
from noisytorch.devices.cells.model import CellDraw, CellModel
from noisytorch.devices.cells.pairs import polynomial
from noisytorch.noise.error_model import safe_root

_DAY, _MOST_CURRENT, _READ_VOLTAGE = 86_400.0, 1750.0, 0.1
# A row for each day from 0 to 5, with currents I in nanoamperes. The first two numbers are a and b
# of the std, a (1 - exp(-I / b)). The rest are the mean shift's terms in sqrt(I / 1000), from the
# first power to the fourth.
_BY_DAY = np.array(
    [
        [19.88665, 176.3115, 0.0, 0.0, 0.0, 0.0],
        [25.59102, 186.85544, 11.34, -21.14, 7.31, -2.79],
        [28.72753, 193.56834, 14.11, -16.87, -14.94, 6.5],
        [31.04318, 198.90332, 15.65, 0.09, -52.74, 23.34],
        [33.76214, 204.77023, 23.38, -35.18, -15.26, 7.38],
        [34.57909, 207.34309, 23.24, -23.05, -41.29, 19.5],
    ]
)
_READ = 12.58037, 215.36557  # The same a and b, for the noise of each read.


@dataclass(frozen=True, kw_only=True, repr=False)
class SONOS(CellModel):
    """SONOS flash memory: each weight is a pair of transistors, of which one is switched off.

    The model is that of CrossSim 3.2, which its authors fitted to measured 40 nm cells below their
    threshold. It has programming error, noise that is new at each read, and a mean shift and a
    spread that grow for five days. All of them vanish with the current, so small weights are
    accurate. The measurements end at five days, and a greater age raises an error.

    Two things are our own. The mean shift is a shorter fit, which is within 1 nA of CrossSim's.
    What the spread gains with age is independent of the programming error, and counts as the kind
    `retention`.

    Attributes:
        drift_compensation: As for `PCM`.
        full_current: Nanoamperes through a cell that holds the largest weight, at 0.1 V. The
            default is the 16 microsiemens that CrossSim suggests, and the most is 1,750.
    """

    drift_compensation: bool = False
    full_current: float = 1600.0

    is_elementwise = True

    def __post_init__(self) -> None:
        own = vars(self)
        own["drift_compensation"] = check_flag("drift_compensation", self.drift_compensation)
        own["full_current"] = check_positive("full_current", self.full_current)
        if not 1 <= self.full_current <= _MOST_CURRENT:
            raise ValueError(
                f"full_current must be from 1 to {_MOST_CURRENT:,.0f} nanoamperes, where the model "
                f"holds, but is {self.full_current:g}."
            )
        own["span_siemens"] = self.full_current * 1e-9 / _READ_VOLTAGE

    def apply(self, weight: Tensor, age: float, draw: CellDraw) -> Tensor:
        aim = self.full_current * weight.abs()  # The transistor that is off has no errors.
        std = _saturating(aim, *_on_day(0)[:2])
        current = aim.addcmul(std, draw("programming"))
        if age:
            size, knee, *terms = _on_day(age / _DAY)
            shift = polynomial((0.0, *terms), safe_root(aim / 1000))
            gained = safe_root(_saturating(aim + shift, size, knee).square() - std.square())
            current = (current + shift).addcmul(gained, draw("retention"))
        current = current.clamp(min=0)
        current = current.addcmul(_saturating(current, *_READ), draw("read", per="read"))
        return current * weight.sign() / self.full_current

    def __repr__(self) -> str:
        return without_defaults(self)


def _on_day(day: float) -> list[float]:
    """Return a row of the table, or one on the straight line between two."""
    if day > (last := len(_BY_DAY) - 1):
        raise ValueError(
            f"SONOS was measured for {last} days, so it does not hold at an age of "
            f"{duration(day * _DAY)}. Choose an age of at most {last * _DAY:,.0f} seconds."
        )
    return [float(np.interp(day, range(last + 1), column)) for column in _BY_DAY.T]


def _saturating(current: Tensor, size: float, knee: float) -> Tensor:
    return -size * torch.expm1(current / -knee)
