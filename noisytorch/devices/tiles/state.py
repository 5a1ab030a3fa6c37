"""The settings of a layer's tiles."""

from typing import NamedTuple

from noisytorch.convert.layers.pieces import Piece
from noisytorch.devices.tiles.crossbar import Crossbar
from noisytorch.devices.tiles.programming import Setup
from noisytorch.sources.source import Interceptor

Key = tuple[str, Piece]  # The name of a stored tensor, and a matrix within it.


class TileState(NamedTuple):
    """The settings of a layer's tiles.

    Attributes:
        setups: Those of each matrix that calibration saw. The table is replaced, and never edited.
        digital: Whether the layer has been taken off its tiles.
        scaled: `crossbar` with the scale applied.
    """

    crossbar: Crossbar
    setups: dict[Key, Setup]
    digital: bool = False
    scale: float = 1.0
    silent: bool = False
    interceptor: Interceptor | None = None
    scaled: Crossbar = Crossbar()

    def made_digital(self) -> "TileState":
        """Return the settings of an exact layer."""
        return self._replace(digital=True)

    def settled(self) -> "TileState":
        """Return the settings with learned ranges as plain numbers. This waits for a GPU."""
        return self._replace(setups={key: setup.settled() for key, setup in self.setups.items()})


def finish(state: TileState) -> TileState:
    """Fill in the scaled design."""
    crossbar = state.crossbar
    return state._replace(scaled=crossbar if state.scale == 1 else crossbar.scaled(state.scale))
