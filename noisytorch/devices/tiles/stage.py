"""A further stage of a tile's read, which the built-in settings do not describe."""

import re
from dataclasses import dataclass
from typing import ClassVar

from noisytorch.noise.law import NoiseLaw, ScaledLaw, check_noise
from noisytorch.sources.prices import Prices

INPUTS, SUMS = "inputs", "sums"


@dataclass(frozen=True)
class TileStage(NoiseLaw):
    """The base of a stage for `Crossbar(stages=...)`. It is a noise law with a place in the read.

    Yours is a frozen dataclass that defines `apply(signal, draw)`. Reports show each kind of draw
    under its own name, and the error that is left with all draws at zero under the class's name.

    Attributes:
        acts_on: "sums" are the columns' results before the output converter, and `draw.tile` then
            has the inputs and the weights that made them. "inputs" are what drives the rows, after
            the input converter. A draw with `per="chip"` belongs to an output converter, or to a
            row.
    """

    acts_on: ClassVar[str] = SUMS

    def energy(self, prices: Prices) -> float:
        """Return the joules that the stage takes for each value that passes it."""
        return 0.0


def unscaled(law: NoiseLaw) -> TileStage:
    """Return the stage that a law is, or is a multiple of."""
    if isinstance(law, ScaledLaw):
        return unscaled(law.law)
    if not isinstance(law, TileStage):
        raise TypeError(f"Each of stages must be a TileStage, but one is {law!r}.")
    return law


def stage_name(law: NoiseLaw) -> str:
    """Return the name of a stage's class as words, such as "supply sag"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(unscaled(law)).__name__).lower()


def check_stages(stages: object) -> tuple[NoiseLaw, ...]:
    """Return one stage or several as a tuple, or raise unless each works."""
    found = tuple(map(check_noise, stages if isinstance(stages, list | tuple) else [stages]))
    for stage in map(unscaled, found):
        if stage.acts_on not in (INPUTS, SUMS):
            raise ValueError(
                f'{type(stage).__name__}.acts_on must be "inputs" or "sums", but is '
                f"{stage.acts_on!r}."
            )
    return found
