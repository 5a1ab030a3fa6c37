"""The phase-change memory of IBM's HERMES chip."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from noisytorch._checks import check_count
from noisytorch.devices.cells.pairs import polynomial
from noisytorch.devices.cells.pcm import PhaseChange, bounded_line


class _Fit(NamedTuple):
    """A function of r: a `bounded_line` in ln r below a knee, and a `polynomial` from there on."""

    knee: float
    line: tuple[float, ...]
    terms: tuple[float, ...]

    def __call__(self, level: Tensor) -> Tensor:
        low = bounded_line(self.line, level.clamp(min=1e-7).log())
        return torch.where(level < self.knee, low, polynomial(self.terms, level))


# For one device and for two.
_SPAN, _FIRST_READ = (10.35, 20.7), (200.0, 300.0)  # Microsiemens, and seconds.
_PROGRAMMING = (  # The std in microsiemens.
    (0.15781817, 2.32443916, -2.16310839, 0.68841818),
    (0.16603222, 4.71806468, -8.48101252, 4.68961419),
)
_DRIFT_MEAN = _Fit(0.0945, (-0.0387, -0.0182, 0.072, 0.13), (0.0736, -0.0126, -0.0436))
_DRIFT_STD = (
    _Fit(0.3039, (-0.0120, -0.0023, 0.0124, 0.04), (0.0104, 0.0116, -0.0165)),
    _Fit(0.3055, (-0.0117, -0.0057, 0.0091, 0.04), (0.0073, 0.0093, -0.0118)),
)
_FLICKER = (
    _Fit(0.1591, (-0.0078, 0.0038, 0.0179, 0.04), (0.0088, 0.0768, -0.1352, 0.0664)),
    _Fit(0.16, (-0.0117, -0.0069, 0.015, 0.04), (0.0123, 0.0211, -0.0280, 0.0069)),
)


@dataclass(frozen=True, kw_only=True, repr=False)
class HermesPCM(PhaseChange):
    """The cells of `Crossbar.hermes()`. They have the same kinds of error as `PCM`.

    The chip is that of Le Gallo et al., "A 64-core mixed-signal in-memory compute chip based on
    phase-change memory for deep neural network inference". The constants are IBM's fit to it, from
    aihwkit's `HermesNoiseModel`. An age of 0 is the first read, which comes 200 seconds after
    programming with one device, and 300 seconds after with two.

    Attributes:
        drift_compensation: As for `PCM`.
        scale: Multiplies the programming error, the drift exponents and the 1/f noise.
        devices_per_sign: How many devices hold a weight together: 1 or 2. Two span 20.7
            microsiemens in place of 10.35, and have smaller errors.
    """

    devices_per_sign: int = 1

    read_time = 512e-9

    def __post_init__(self) -> None:
        super().__post_init__()
        own = vars(self)
        own["devices_per_sign"] = count = check_count("devices", self.devices_per_sign, 1, 2)
        own |= {"first_read": _FIRST_READ[count - 1], "span_siemens": _SPAN[count - 1] / 1e6}

    def _programming_std(self, target: Tensor) -> Tensor:
        at = self.devices_per_sign - 1
        return polynomial(_PROGRAMMING[at], target) / _SPAN[at]

    def _drift_exponent(self, target: Tensor) -> tuple[Tensor, Tensor]:
        return _DRIFT_MEAN(target), _DRIFT_STD[self.devices_per_sign - 1](target)

    def _flicker(self, programmed: Tensor) -> Tensor:
        return _FLICKER[self.devices_per_sign - 1](programmed)
