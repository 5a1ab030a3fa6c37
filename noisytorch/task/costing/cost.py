"""The hardware and the energy that one pass takes."""

from dataclasses import astuple, dataclass, field
from typing import Any

import torch
from torch import nn

from noisytorch._display import Table, Tabular, with_prefix
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.scaling import active_sources
from noisytorch.convert.slots import slots
from noisytorch.convert.wrapper import wrapper_changes
from noisytorch.running.inputs import as_arguments
from noisytorch.running.reports import first_rows
from noisytorch.running.runner import evaluating
from noisytorch.sources.prices import Prices, check_prices
from noisytorch.sources.timeline import Block
from noisytorch.sources.work import Work
from noisytorch.task.costing.usage import Usage

_ROWS = 6


@dataclass(repr=False)
class Cost(Tabular, Work):
    """The `Work` of a whole model. It prints the layers that take the most energy.

    Attributes:
        layers: The `Work` of each layer, the costliest first.
    """

    layers: dict[str, Work] = field(default_factory=dict)

    def table(self) -> Table:
        layers = first_rows(self.layers, _ROWS, lambda rest: sum(rest, Work()))
        counts = ["cells", "conversions", "analog_macs", "digital_ops"]
        counts += [name for name in ("neurons", "photons") if getattr(self, name)]
        rows = [
            [
                "layer",
                "tiles",
                "full",
                *(n.replace("_", " ").replace("macs", "MACs") for n in counts),
                "energy",
            ]
        ]
        for name, work in [*layers, ("all", self)]:
            fill = "<1%" if work.fill < 0.01 else f"{work.fill:.0%}" if work.room else "-"
            figures = (with_prefix(getattr(work, count)) for count in counts)
            rows.append(
                [name or '""', f"{work.tiles:,}", fill, *figures, with_prefix(work.energy, "J")]
            )
        energy = with_prefix(self.energy, "J")
        title = f"One pass takes {energy}, with {self.analog_share:.0%} of its MACs analog"
        return Table(title, rows, ["The energies are rough: see Prices."])


@holding_interrupts()
def cost(model: nn.Module, inputs: Any, prices: Prices | None = None) -> Cost:
    """Count the tiles, conversions and operations of one call of a model, and price them.

    Second reads are counted on noise-free signals. A layer with noise but no tiles counts as one
    boundless array. Of the digital work, only matrix products count. The model is left as it was.

    Args:
        model: A torch model.
        inputs: A tensor, a tuple of arguments or a mapping of keywords. All of it counts.
        prices: The joules of each operation.
    """
    prices = check_prices(prices)
    if slots(model):
        active_sources(model)
    with torch.inference_mode(False), evaluating(model) as runner:
        usage = Usage(runner, as_arguments(model, inputs))
        with Block(wrapper_changes(model), shared=False):
            layers = usage.by_layer(prices)
    ranked = dict(sorted(layers.items(), key=lambda item: -item[1].energy))
    return Cost(*astuple(sum(layers.values(), Work())), layers=ranked)  # type: ignore[misc]
