"""The two strategies of Semenova et al. (section VII), as wrappers around any model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from noisytorch._checks import check_count, check_flag
from noisytorch._display import listing
from noisytorch.convert.layers.kinds import WEIGHT_LAYERS, walk
from noisytorch.convert.places import BUILT_IN, CONVERTER, WEIGHTS, attached, place_at, split_place
from noisytorch.convert.select import Selector
from noisytorch.convert.sites import select_sites
from noisytorch.convert.slots import Slot, slots
from noisytorch.convert.wrapper import Wrapper
from noisytorch.devices.boundless import CellState
from noisytorch.devices.tiles.state import TileState
from noisytorch.mitigation.ends import Ends, ends_by_running, ends_by_structure
from noisytorch.noise.law_stage import Redundancy
from noisytorch.noise.laws.gaussian import Noise
from noisytorch.running.inputs import Arguments, as_arguments
from noisytorch.sources.site.state import SiteState
from noisytorch.sources.timeline import Block, Change, Edit


class _SiteWrapper(Wrapper):
    """Changes the settings of some sources, for the length of each call."""

    def __init__(self, model: nn.Module, site: "Selector | None", inputs: Any) -> None:
        chosen = select_sites(model, site)
        super().__init__(model)
        self._slots: Sequence[Slot] = []
        self._edits: list[tuple[Slot, Change]] = []
        if site is not None:
            chosen = [slot for slot in chosen if not slot.source.dormant] or chosen
            if len(chosen) > 1:
                names = listing(slot.name for slot in chosen)
                raise ValueError(f"site must choose one site, but matches {names}. Name one.")
            self._settle(chosen)
        elif ends := ends_by_structure(model):
            self._settle(self._choose(ends))
        elif inputs is not None:
            self._settle_by_running(as_arguments(model, inputs))

    def _choose(self, ends: Ends) -> list[Slot]:
        raise NotImplementedError

    def _edit(self, slot: Slot) -> list[tuple[Slot, Change]]:
        raise NotImplementedError

    def _settle(self, chosen: Sequence[Slot]) -> None:
        self._slots, self._edits = chosen, [edit for slot in chosen for edit in self._edit(slot)]

    def _settle_by_running(self, arguments: Arguments) -> None:
        self._settle(self._choose(ends_by_running(self.wrapped, arguments)))

    @property
    def sites(self) -> list[str]:
        """The names of the chosen sites, or none while that waits for the first call."""
        return [slot.name for slot in self._slots]

    @property
    def site(self) -> str | None:
        """The last of `sites`, or None."""
        return self._slots[-1].name if self._slots else None

    def changes(self) -> list[Edit]:
        found: list[Edit] = []
        for (_, host, place, built_in), change in self._edits:
            # An attached source is looked up afresh, as a config replaces those.
            source = built_in if place == BUILT_IN else attached(host).get(place)
            if source is not None:
                found.append((source.state, change))
        return found

    def check_settled(self) -> None:
        if not self._slots:
            raise RuntimeError(
                f"{type(self).__name__} chooses its site when the model first runs. Call it once, "
                "or build it with site= or inputs=."
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, with the same arguments and result."""
        if not self._slots:
            settle = self._settle_by_running
            if torch.compiler.is_compiling():
                settle = torch.compiler.disable(settle)
            settle(Arguments(args, kwargs))
        with Block(self.changes(), False):
            return self.wrapped(*args, **kwargs)

    def __repr__(self) -> str:
        sites = ", ".join(f'site="{name}"' for name in self.sites) or "site=<at the first call>"
        lines = [f"{self.extra_repr()}{sites},", *repr(self.wrapped).splitlines()]
        return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"


@dataclass(frozen=True)  # torch 2.10 cannot compile the call of a named tuple.
class _AtLeast:
    copies: int

    def __call__(self, state: SiteState) -> SiteState:
        copies = max(self.copies, state.redundancy.copies)
        return state._replace(redundancy=replace(state.redundancy, copies=copies))


def _without_noise(state: SiteState) -> SiteState:
    return state._replace(noise=Noise(), redundancy=Redundancy())


def _without_range(state: SiteState) -> SiteState:
    return _without_noise(state)._replace(range=None, missed_calibration=False)


class InputDuplication(_SiteWrapper):
    """Give each input neuron `copies` copies, which are averaged (Fig. 12 of Semenova et al.).

    The wrapper shares the model's parameters and checkpoints, and leaves the model as it was.

    Args:
        model: A model with sites.
        copies: Neurons for each input. A site that has more already keeps them.
        site: A selector for one site. By default it is the first that runs.
        inputs: An example input, to find that site now. Otherwise any model but a `Sequential`
            of simple layers finds it at the first call.

    Raises:
        ValueError: If, without `site`, a layer that mixes several inputs comes before the site.
    """

    def __init__(
        self, model: nn.Module, copies: int, *, site: "Selector | None" = None, inputs: Any = None
    ) -> None:
        self._copies = check_count("copies", copies, 1)
        super().__init__(model, site, inputs)

    @property
    def copies(self) -> int:
        """Neurons for each input."""
        return self._copies

    def _choose(self, ends: Ends) -> list[Slot]:
        if ends.mixed:
            layers = (name for name, m in walk(self.wrapped) if WEIGHT_LAYERS(name, m))
            raise ValueError(
                f'The first site that runs, "{ends.first.name}", is not on input neurons: a layer '
                "that mixes several inputs comes before it. Put a site before the first layer, as "
                f'in add_noise(model, noise, before="{next(layers, "")}"), or pass '
                f'site="{ends.first.name}" to copy that layer.'
            )
        return [ends.first, *ends.other_inputs]

    def _edit(self, slot: Slot) -> list[tuple[Slot, Change]]:
        return [(slot, _AtLeast(self.copies))]

    def extra_repr(self) -> str:
        return f"copies={self.copies}, "


class NoiselessReadout(_SiteWrapper):
    """Switch off the noise of the output neurons (Fig. 13 of Semenova et al.).

    The wrapper shares the model's parameters and checkpoints, and leaves the model as it was.

    Args:
        model: A model with sites.
        site: A selector for one site. By default it is the last site of each head.
        digital: The paper's other readout: read the last hidden layer, and form its weighted
            average in software. The readout layer then also has exact weights, no clipping and
            no converters, all of which it otherwise keeps.
        inputs: An example input, to find the site now. Otherwise any model but a `Sequential`
            of simple layers finds it at the first call.

    Raises:
        ValueError: If, without `site`, a weight layer follows the site or it feeds a recurrence.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        site: "Selector | None" = None,
        digital: bool = False,
        inputs: Any = None,
    ) -> None:
        self._digital = check_flag("digital", digital)
        super().__init__(model, site, inputs)

    @property
    def digital(self) -> bool:
        """Whether the whole readout layer runs in software."""
        return self._digital

    def _choose(self, ends: Ends) -> list[Slot]:
        if ends.fed_back or ends.weighted:
            why = "it feeds a recurrence" if ends.fed_back else "a weight layer follows it"
            raise ValueError(
                f'The last site that runs, "{ends.last.name}", is not on output neurons: {why}. '
                "If the readout has no site, it is noiseless already; to compare, give it one "
                f'with add_noise(model, noise, after=its name). Or pass site="{ends.last.name}" '
                "to silence that layer."
            )
        return [*ends.other_heads, ends.last]

    def _edit(self, slot: Slot) -> list[tuple[Slot, Change]]:
        if not self.digital:
            return [(slot, _without_noise)]
        matrix = split_place(slot.place)[1]
        elsewhere = not (matrix or WEIGHT_LAYERS(slot.name, slot.host))
        if elsewhere and not all(other.is_site for other in slots(self.wrapped)):
            raise ValueError(
                f'The site "{slot.name}" is not on a weight layer, so digital=True cannot tell '
                "whose weight errors and converters to drop. Put the site after the readout "
                "layer, or exclude that layer from add_weight_noise and calibrate."
            )
        return [
            (slot, _without_range),
            (slot._replace(place=place_at(CONVERTER, matrix)), _without_range),
            (slot._replace(place=place_at(WEIGHTS, matrix)), _made_digital),
        ]

    def extra_repr(self) -> str:
        return "digital=True, " * self.digital


def _made_digital(state: CellState | TileState) -> CellState | TileState:
    return state.made_digital()
