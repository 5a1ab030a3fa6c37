"""Run a model on draws that the caller gives, so that they can be reused or differentiated."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noisytorch.convert.layers.matrix import Matrix
from noisytorch.convert.layers.recurrent import routes
from noisytorch.convert.layers.recurrent.ahead import gain_and_offset
from noisytorch.convert.layers.recurrent.steps import Loop, State
from noisytorch.convert.slots import Slot
from noisytorch.devices.array import CellArray, ChipArray
from noisytorch.devices.tiles.array import Placed, TileArray
from noisytorch.devices.tiles.held import Tiles
from noisytorch.devices.tiles.reading import read_tiles
from noisytorch.noise.chip import ChipDraws
from noisytorch.noise.drawing import Drawing
from noisytorch.noise.draws import White, fresh
from noisytorch.noise.response import Knob, Response
from noisytorch.noise.settings import Range
from noisytorch.noise.site import NeuronNoise


class Term(NamedTuple):
    """One entry of a noise budget."""

    site: str
    kind: str

    @property
    def is_rounding(self) -> bool:
        """Whether it is the error of a converter, at a site or at either end of a tile."""
        return self.kind in ("rounding", "input rounding", "output rounding")


# `draw(term, size, like)` returns standard normals with the dtype and device of `like`.
TermDraw = Callable[[Term, Sequence[int], Tensor], Tensor]
# `knob(term, before, after)` returns what goes on in place of the result of the stage `term.kind`.
TermKnob = Callable[[Term, Tensor, Tensor], Tensor]


class GivenDraws:
    """Intercepts the sources for one pass, and takes all their random numbers from `draw`."""

    def __init__(
        self,
        slots: Iterable[Slot],
        many_chips: bool,
        draw: TermDraw = fresh,
        knob: TermKnob | None = None,
    ) -> None:
        self.names = {slot.source: slot.name for slot in slots}
        self.many_chips, self.draw, self.knob = many_chips, draw, knob
        self._cells: dict[Any, Tensor] = {}  # Tied weights, and repeated calls, share their cells.
        self._matrices: dict[Any, tuple[Tensor, Any]] = {}

    def __call__(self, source: Any, tensor: Tensor, matrix: Any = None) -> Any:
        if isinstance(source, TileArray):
            return self.multiply(matrix, tensor)
        if isinstance(source, CellArray):
            return self.load(source, tensor, matrix)
        return tensor if source.response.identity else self.respond(source, tensor)

    def _knob(self, source: Any) -> Knob:
        name, knob = self.names[source], self.knob
        return lambda stage, before, after: (
            knob(Term(name, stage), before, after) if knob else after
        )

    def _normals(self, source: Any) -> White:
        return lambda kind, size, like: self.draw(Term(self.names[source], kind), size, like)

    def respond(self, site: NeuronNoise, signal: Tensor) -> Tensor:
        """Run a site."""
        return self.run(site, site.response, signal)

    def run(self, site: NeuronNoise, response: Response, signal: Tensor) -> Tensor:
        """Do so with any response."""
        return response(
            signal.to(torch.promote_types(signal.dtype, torch.float32)),
            site.dims(signal.shape or (1,)),
            self.drawing(site, signal, self._normals(site)),
            self._knob(site),
        ).to(signal.dtype)

    def drawing(self, site: NeuronNoise, signal: Tensor, white: White) -> Drawing:
        """Return the draws of one call of a site. Those of a new chip last for the pass."""

        def fixed(kind: str, label: str, size: Sequence[int], like: Tensor) -> Tensor:
            if (place := (site, label, tuple(size))) not in self._cells:
                self._cells[place] = white(kind, size, like)
            return self._cells[place]

        return site.drawing(signal, white, fixed if self.has_new_chip(site) else None)

    def has_new_chip(self, site: NeuronNoise) -> bool:
        """Whether the site's fixed errors come from `draw` too."""
        return self.many_chips

    def recur(
        self, loop: Loop, rows: Tensor, sizes: list[int], initial: State
    ) -> tuple[Tensor, State]:
        """Run a recurrent layer, with the draws of all its steps taken at once."""
        site = loop.site
        if site is None or site.response.identity:
            return routes.run(loop._replace(site=None), rows, sizes, initial, None)
        response, drawing = site.response, lambda x: self.drawing(site, x, self._normals(site))
        gain, offset = gain_and_offset(site, sizes, initial[0], drawing)
        run = functools.partial(routes.run_given, loop, rows, sizes, initial)
        if response.rounds:  # The errors join the offset, once a first run has found them.
            with torch.no_grad():
                before, _ = run((gain, offset), response.range)
            after = self._knob(site)("rounding", before, response.range.rounded(before))
            offset = offset + (after - before)
        return run((gain, offset), response.range and Range(response.limit))

    def load(self, array: CellArray, weight: Tensor, name: str) -> Matrix:
        """Take a matrix from its cells."""
        matrix = self._once((array, name), weight, lambda: self._held(array, weight, name))
        return matrix._replace(draw=self._normals(array))

    def multiply(self, placed: Placed, signal: Tensor) -> Tensor:
        """Read a matrix's tiles."""
        array = placed.array
        return read_tiles(self.tiles(placed), signal, self._normals(array), self._knob(array))

    def tiles(self, placed: Placed) -> Tiles:
        """Return the tiles that hold a matrix in this pass."""
        return self._once((placed.array, placed.key), placed.whole, lambda: self._tiles(placed))

    def _once(self, key: Any, weight: Tensor, make: Callable[[], Any]) -> Any:
        if self._matrices.get(key, (None,))[0] is not weight:
            self._matrices[key] = weight, make()
        return self._matrices[key][1]

    def _held(self, array: CellArray, weight: Tensor, name: str) -> Matrix:
        if self.many_chips:
            return array.stored(weight, name, self.new_chip(array, name))
        return array.on_chip(weight, name)

    def _tiles(self, placed: Placed) -> Tiles:
        if self.many_chips:
            return placed.programmed(self.new_chip(placed.array, *placed.key))
        return placed.tiles()

    def new_chip(self, array: ChipArray, name: str, piece: Any = None) -> ChipDraws:
        """Return the draws of a new chip for one matrix."""

        def normals(weight: Tensor, kind: str, *which: Any) -> Tensor:
            place = array.chip, array.streams[name], piece, weight.numel(), kind, *which
            if place not in self._cells:
                like = weight.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32))
                self._cells[place] = self._normals(array)(kind, weight.shape, like)
            return self._cells[place].reshape(weight.shape)

        return ChipDraws(lambda weight: functools.partial(normals, weight))
