"""The extra neurons that are built around a site."""

import math
from dataclasses import dataclass

from noisytorch._checks import as_float, check_count


@dataclass(frozen=True, kw_only=True)
class Redundancy:
    """The extra neurons that mitigate a site's noise.

    Attributes:
        copies: Neurons that carry each signal, and are averaged.
        ghosts: Neurons with no input, whose mean is subtracted from the layer.
        pilots: Neurons held at `pilot_level`, whose measured gain divides the layer.
        pilot_level: In the signal's units.
    """

    copies: int = 1
    ghosts: int = 0
    pilots: int = 0
    pilot_level: float | None = None

    def __post_init__(self) -> None:
        for name, least in (("copies", 1), ("ghosts", 0), ("pilots", 0)):
            object.__setattr__(self, name, check_count(name, getattr(self, name), least))
        level = None if self.pilot_level is None else as_float("pilot_level", self.pilot_level)
        if self.pilots and not (level and math.isfinite(level)):
            raise ValueError(f"Pilots need a finite pilot_level other than 0, but it is {level}.")
        object.__setattr__(self, "pilot_level", level if self.pilots else None)
