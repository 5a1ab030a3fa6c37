"""Run a model on draws that the caller gives, so that they can be reused or differentiated."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from noisytorch.convert.layers.recurrent import routes
from noisytorch.convert.layers.recurrent.ahead import gain_and_offset
from noisytorch.convert.layers.recurrent.steps import Loop, State
from noisytorch.convert.slots import Slot
from noisytorch.noise.signal_range import Range
from noisytorch.noise.stage import Context, Normals, Stage, new_normals
from noisytorch.sources.source import Observer, Source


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
# `rounding(term, before, after)` returns what goes on in place of a converter's result.
TermRounding = Callable[[Term, Tensor, Tensor], Tensor]


class GivenDraws(Observer):
    """Runs the sources for one pass, and takes all their random numbers from `draw`."""

    def __init__(
        self,
        slots: Iterable[Slot],
        many_chips: bool,
        draw: TermDraw,
        rounding: TermRounding | None = None,
    ) -> None:
        super().__init__()
        self.names = {slot.source: slot.name for slot in slots}
        self.many_chips, self._draw, self._rounding = many_chips, draw, rounding

    def white(self, source: Source, kind: str, size: Sequence[int], like: Tensor) -> Tensor:
        return self._draw(Term(self.names[source], kind), size, like)

    def has_new_chip(self, source: Source) -> bool:
        return self.many_chips

    def stage(
        self, source: Source, stage: Stage, values: Tensor, context: Context, normals: Normals
    ) -> Tensor:
        after = stage(values, context, normals)
        if stage.rounds and self._rounding is not None:
            return self._rounding(Term(self.names[source], stage.name), values, after)
        return after

    def recur(
        self, loop: Loop, rows: Tensor, sizes: list[int], initial: State
    ) -> tuple[Tensor, State]:
        """Run a recurrent layer, with the draws of all its steps taken at once."""
        site = loop.site
        if site is None or site.response.identity:
            return routes.run(loop._replace(site=None), rows, sizes, initial, None)
        response = site.response
        gain, offset = gain_and_offset(site, sizes, initial[0], lambda x: site.drawing(x, self))
        run = functools.partial(routes.run_with_noise, loop, rows, sizes, initial)
        if response.rounds:  # The errors join the offset, once a first run has found them.
            with torch.no_grad():
                before, _ = run((gain, offset), response.range)
            after = self.stage(site, response.stages[-1], before, Context(), new_normals)
            offset = offset + (after - before)
        return run((gain, offset), response.range and Range(response.limit))
