"""The source that holds a layer's weights, as the layer sees it."""

from typing import Self

from torch import Tensor, nn

from noisytorch._compat import Convolution
from noisytorch.convert.layers.kinds import neuron_rank
from noisytorch.convert.layers.layout import Layout, Use
from noisytorch.convert.layers.tiled import LoadedMatrix
from noisytorch.convert.places import WEIGHTS, attached
from noisytorch.sources.chip import Chip
from noisytorch.sources.source import Source


class WeightArray(Source):
    """Holds the matrices of one layer on a chip, in boundless arrays of cells or on tiles.

    Attributes:
        chip: The chip, which the layers of a model share.
        streams: For each matrix by name, its place on the chip. Tied weights share one.
        uses: For a matrix by name, how its use differs from that in a plain layer.
        needs_layout: Whether its errors depend on which dimensions of a matrix are the inputs.
    """

    is_tiled = False

    def __init__(self, chip: Chip, streams: dict[str, int]) -> None:
        super().__init__()
        self._chip, self.streams = chip, streams
        self.uses: dict[str, Use] = {}

    @property
    def chip(self) -> Chip:
        return self._chip

    @property
    def needs_layout(self) -> bool:
        return False

    def load(self, weight: Tensor, name: str, training: bool) -> LoadedMatrix:
        """Return a matrix as the chip holds it. The gradient passes straight to `weight`."""
        raise NotImplementedError

    def forget(self) -> None:
        """Drop whatever was calibrated for the matrices."""

    def fork(self) -> Self:
        twin = super().fork()
        twin.uses = {}
        return twin

    def note_layer(self, layer: nn.Module) -> None:
        """Take note if the weight of its known layer has the inputs first."""
        is_transposed = isinstance(layer, Convolution) and layer.transposed and not self.is_tiled
        if is_transposed and "weight" not in self.uses:
            self.uses["weight"] = Use(Layout.of_layer(neuron_rank(layer) + 1, True))


def array_at(module: nn.Module, place: str = WEIGHTS) -> WeightArray | None:
    """Return the array in one of a module's places, if there is one."""
    source = attached(module).get(place)
    return source if isinstance(source, WeightArray) else None
