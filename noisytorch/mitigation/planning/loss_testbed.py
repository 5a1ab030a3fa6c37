"""One model, on which designs are tried by the loss that they leave."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from noisytorch.convert.scaling import active_sources
from noisytorch.convert.shapes import weight_shapes
from noisytorch.convert.slots import Slot
from noisytorch.convert.wrapper import wrapper_changes
from noisytorch.devices.tiles.limits import check_size
from noisytorch.devices.weights import ages_of, which_chips
from noisytorch.mitigation.neuron_counts import count_neurons
from noisytorch.mitigation.planning.held_out import Split, ratio_bar
from noisytorch.mitigation.planning.options import SiteOptions
from noisytorch.mitigation.planning.plan import MitigationPlan, SitePlan, TilePlan
from noisytorch.mitigation.planning.sensitivity import from_budget
from noisytorch.mitigation.planning.tile_options import TileOptions
from noisytorch.noise.settings import Redundancy
from noisytorch.noise.timeline import Block, Setting
from noisytorch.running.losses import Loss
from noisytorch.running.runner import evaluating
from noisytorch.task.blaming.knobs import Cause
from noisytorch.task.blaming.measuring import Precision, measure
from noisytorch.task.costing.prices import Prices
from noisytorch.task.costing.work import Usage, Work

Design = Mapping[Slot, Any]  # A `Redundancy` for a site, or a `TileChoice`.

_CHARGES, _LOSS = Precision(error=0.01, effort=1.5), Precision(error=0.02, effort=0.4)
_COARSE = 6  # Bits, at which rounding stands out from the other errors.
_STANDS_OUT = 0.15
_LEAST_SHARE = 0.05  # Of the mean layer's loss. A smaller estimate may be luck.
_NOT_NOISE = ("output clipping", "output rounding", "distortion")


class Judged(NamedTuple):
    """A design with its measured loss, and the half-width of that loss's error bar."""

    design: Design
    loss: float
    bar: float


class LossTestbed:
    """The sites and the tiles of a model, and its loss as it is.

    Attributes:
        sites: The options at each site that is noisy and runs.
        tiles: Those of each layer on tiles that runs.
        fixed: The loss from all else.
        present: The model with no change.
    """

    def __init__(
        self, model: nn.Module, split: Split, loss: Loss, chips: str, prices: Prices
    ) -> None:
        active_sources(model)
        self.model, self.split, self.loss, self.chips, self.prices = (
            model,
            split,
            loss,
            chips,
            prices,
        )
        with torch.inference_mode(False), evaluating(model, precise=True) as runner:
            self.usage, seen = Usage(runner, split.first), count_neurons(runner, split.first)
        with Block(wrapper_changes(model), shared=False):
            self.slots = [
                s for s in runner.slots if s.is_site and s.source in seen and s.source.noisy
            ]
            self._work = sum(self.usage.by_layer(prices).values(), Work())
        # Ghosts and pilots would hide the correlated kinds.
        charges = self.charges(
            {s: Redundancy(copies=s.source.redundancy.copies) for s in self.slots}
        )
        kinds: dict[Slot, dict[str, float]] = {slot: {} for slot in self.slots}
        for cause, charge in charges.items():
            if cause.slot in kinds and cause.name not in _NOT_NOISE:
                kinds[cause.slot][cause.name] = max(charge, 0.0)
        with Block(wrapper_changes(model), shared=False):
            self.sites = [
                SiteOptions(s, seen[s.source], from_budget(s.source, kinds[s])) for s in self.slots
            ]
        self.tiles = [
            TileOptions(slot, use, prices, charges) for slot, use in self.usage.tiles.items()
        ]
        least = _LEAST_SHARE * max(sum(t.averaged for t in self.tiles), 0) / max(len(self.tiles), 1)
        for options in self.tiles:
            options.averaged = max(options.averaged, least * options.crossbar.is_noisy)
        others = (
            v
            for c, v in charges.items()
            if c.slot not in self.usage.tiles and c.name not in kinds.get(c.slot, ())
        )
        self.fixed, self._charged = max(sum(others), 0.0), sum(charges.values())
        self.present = self.judged({})

    def _built(self, design: Design) -> AbstractContextManager[None]:
        changes = (
            (slot.source.state, Setting("redundancy", new) if slot.is_site else new)
            for slot, new in design.items()
        )
        return Block(changes, shared=False)

    def charges(self, design: Design) -> dict[Cause, float]:
        """Return each cause's loss under a design, on the inputs that choose."""
        with self._built(design):
            batches = self.split.choosing
            return measure(
                self.model, batches, self.loss, self.chips, _CHARGES, wants_charges=True
            ).charges()

    def measure_rounding(self) -> None:
        """Learn what fewer bits would cost by trying them, unless rounding stands out already."""
        known = sum(loss for options in self.tiles for _, loss in options.rounding.values())
        if known > _STANDS_OUT * self._charged or not any(
            options.rounding for options in self.tiles
        ):
            return
        coarse = {}
        for options in self.tiles:
            bits = {
                f"{side}_bits": min(max(n - 2, min(n, 2)), _COARSE)
                for side, (n, _) in options.rounding.items()
            }
            coarse[options.slot] = replace(options.present, **bits)  # type: ignore[arg-type]
        charges = self.charges(coarse)
        for options in self.tiles:
            options.note_rounding(coarse[options.slot], charges)

    def judged(self, design: Design) -> Judged:
        """Measure a design on the inputs that judge. All designs get the same chips and draws."""
        matrices = (
            (grid[:3], design.get(tiles.slot, tiles.present).design(tiles.crossbar))
            for tiles in self.tiles
            for grid in tiles.use.grids.values()
        )
        check_size(matrices, self.model)
        with self._built(design):
            batches = self.split.judging
            tally = measure(self.model, batches, self.loss, self.chips, _LOSS, wants_charges=False)
        of_chips = 2 * tally.chip_error() if len(tally.rounds) > 1 else 0.0
        of_inputs = 0.0
        if self.split.held_out and tally.loss > 0:
            of_inputs = tally.loss * math.expm1(
                min(ratio_bar(*tally.by_sample(), self.split.rows), 5)
            )
        bar = math.hypot(of_chips, of_inputs) if tally.has_repeats else max(of_chips, of_inputs)
        return Judged(design, tally.loss, bar)

    def work(self, design: Design) -> Work:
        """Return that of the first batch under a design."""
        total = self._work
        for options in self.tiles:
            if (new := design.get(options.slot, options.present)) != options.present:
                total += options.work(new) - options.work(options.present)
        for slot, site in zip(self.slots, self.sites, strict=True):
            more = self.neuron_calls(slot) * site.added(design.get(slot, site.present))
            total += Work(neurons=round(more), energy=more * self.neuron_price(slot))
        return total

    def neuron_calls(self, slot: Slot) -> float:
        """Return how often each neuron of a site runs for the first batch."""
        return self.usage.sites[slot].values / self.sites[self.slots.index(slot)].count.neurons

    def neuron_price(self, slot: Slot) -> float:
        """Return the joules of one output of a neuron, with its light."""
        use = self.usage.sites[slot]
        return (
            self.prices.neuron
            + self.prices.photon * slot.source.noise.light * use.light / use.values
        )

    def causes(self, design: Design) -> tuple[dict[str, float], str]:
        """Return the share of each cause under a design, and the guiltiest layer."""
        by_cause: Counter[str] = Counter()
        by_layer: Counter[str] = Counter()
        for cause, charge in self.charges(design).items():
            by_cause.update({cause.name: charge})
            by_layer.update({cause.slot.layer: charge})
        shares = {name: charge / (by_cause.total() or 1) for name, charge in by_cause.most_common()}
        return shares, max(by_layer, key=by_layer.__getitem__, default="")

    def plan(
        self, judged: Judged, goal: str, curve: tuple[tuple[float, float], ...]
    ) -> MitigationPlan:
        """Return a design that was judged as a plan."""
        design, before, work = judged.design, self.present, self.work(judged.design)
        sites = {
            slot.name: SitePlan(
                site.count.neurons, site.count.layers, site.present, design.get(slot, site.present)
            )
            for slot, site in zip(self.slots, self.sites, strict=True)
        }
        tiles = {}
        for options in self.tiles:
            ends = options.present, design.get(options.slot, options.present)
            cells = [options.work(choice).cells for choice in ends]
            photons = options.work(ends[0]).photons, options.work(ends[1]).photons
            tiles[options.slot.name] = TilePlan(cells[0], cells[1] - cells[0], *ends, photons)
        gain, error = 1.0, 0.0
        if judged is not before:
            gain = math.sqrt(max(before.loss, 0) / judged.loss) if judged.loss > 0 else math.inf
            error = (
                gain * max(j.bar / j.loss for j in (before, judged)) / 2
                if 0 < gain < math.inf
                else 0.0
            )
        return MitigationPlan(
            sites,
            gain,
            error,
            which_chips(self.model, self.chips),
            ages_of(self.model),
            weight_shapes(self.model),
            held_out=self.split.held_out,
            goal=goal,
            curve=curve,
            tiles=tiles,
            loss=self.loss.name,
            present_loss=before.loss,
            predicted_loss=judged.loss,
            loss_error=judged.bar,
            present_energy=self._work.energy,
            energy=work.energy,
            analog_share=work.analog_share,
        )
