"""Where each source of noise sits in a model."""

from typing import Any, NamedTuple

from torch import nn

from noisytorch.convert.layers.kinds import join, walk
from noisytorch.convert.places import (
    AFTER,
    BEFORE,
    BUILT_IN,
    CONVERTER,
    STEP,
    WEIGHTS,
    attached,
    split_place,
)
from noisytorch.nn.linear import NoisyLinear
from noisytorch.nn.recurrent import NoisyRNNCell
from noisytorch.sources.site.neuron_noise import NeuronNoise
from noisytorch.sources.source import Source


class Slot(NamedTuple):
    """Where a source sits. `host` holds it, or is the site itself if that stands alone."""

    host_name: str
    host: nn.Module
    place: str
    source: Any

    @property
    def kind(self) -> str:
        """The place, without the name of any matrix."""
        return split_place(self.place)[0]

    @property
    def name(self) -> str:
        """The name that users see."""
        kind, matrix = split_place(self.place)
        name = join(self.host_name, matrix) if matrix else self.host_name
        if kind in (AFTER, STEP, WEIGHTS, BUILT_IN):
            return name
        return f"{name}:input" if kind in (BEFORE, CONVERTER) else join(name, kind)

    @property
    def layer(self) -> str:
        """The name in reports, where an input converter goes with its layer."""
        return self.name.removesuffix(":input") if self.kind == CONVERTER else self.name

    @property
    def is_site(self) -> bool:
        """Whether this is a site, rather than an input converter or a layer's weight errors."""
        return self.kind not in (CONVERTER, WEIGHTS)


def slots(model: nn.Module, *, update: bool = True) -> list[Slot]:
    """Return every source once, in the order of the modules. `update` covers new layers first."""
    found: dict[Source, Slot] = {}
    for name, module in walk(model):
        if update and "_coverage" in vars(module):
            vars(module)["_coverage"].update(module)
        places = dict(attached(module))
        if isinstance(module, NoisyLinear | NoisyRNNCell):
            places[BUILT_IN] = module.site
        elif isinstance(module, NeuronNoise):
            places[BUILT_IN] = module
        for place, source in places.items():
            found.setdefault(source, Slot(name, module, place, source))
    return list(found.values())
