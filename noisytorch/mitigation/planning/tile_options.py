"""What each choice of copies, converters and light for a layer's tiles costs, and its loss."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from noisytorch.convert.slots import Slot
from noisytorch.devices.tiles.activity import TileActivity
from noisytorch.devices.tiles.array import TileArray
from noisytorch.devices.tiles.crossbar import MOST_COPIES
from noisytorch.mitigation.planning import knapsack
from noisytorch.mitigation.planning.knapsack import Menu
from noisytorch.mitigation.planning.meters import Charge
from noisytorch.mitigation.planning.options import Design, Options, as_design
from noisytorch.mitigation.planning.plan import TileChoice, TilePlan
from noisytorch.mitigation.planning.resources import Resource, whole_part
from noisytorch.sources.prices import Prices
from noisytorch.sources.work import Work, digital_work

_SIDES = ("input", "output")
_COPIES = (*range(1, 13), 14, 16, 20, 24, 32, 48, 64)
_MOST_CELLS = 2**30  # A design is built to be measured, so it must fit in memory.
_ALWAYS_COPIES = 4  # Times the present ones, however large the layer.
_MORE_BITS, _FEWER_BITS, _WIDEST = 4, 2, 16
_COARSE = 6  # Bits, at which rounding stands out from the other errors.
_LEAST_SHARE = 0.05  # Of the mean layer's loss. A smaller estimate may be luck.


class TileOptions(Options[TileChoice]):
    """The loss due to one layer, as its tiles change.

    Attributes:
        averaged: The part that copies divide, apart from rounding.
        shot: The part of that which light divides too.
        fixed: The part that only a digital layer is free of.
        rounding: For each side, a width of its converter and the loss that this causes.
    """

    def __init__(
        self, slot: Slot[TileArray], use: TileActivity, prices: Prices, charges: list[Charge]
    ) -> None:
        self.slot, self.use, self._prices = slot, use, prices
        state = slot.source.state.own
        self.crossbar, self.present = state.crossbar, TileChoice.of(state)
        self.rounding: dict[str, tuple[int, float]] = {}
        self.note_rounding(self.present, charges)
        own = [c for c in charges if c.cause not in ("input rounding", "output rounding")]
        # The level at which weights clip rises with the copies.
        self.averaged = sum(c.loss for c in own if c.is_random or c.cause == "weight clipping")
        self.shot = max(sum(c.loss for c in own if c.cause == "shot"), 0.0)
        self.fixed = max(sum(c.loss for c in own) - self.averaged, 0.0)

    def coarser(self) -> TileChoice:
        """Return the present choice with so few bits that their rounding can be measured."""
        now = self.present
        inputs, outputs = (
            bits and min(max(bits - _FEWER_BITS, min(bits, 2)), _COARSE)
            for bits in (now.input_bits, now.output_bits)
        )
        slices = self.crossbar.input_slices_for(inputs)
        return replace(now, input_bits=inputs, input_slices=slices, output_bits=outputs)

    def note_rounding(self, tried: TileChoice, charges: list[Charge]) -> None:
        """Take the loss from rounding from the layer's charges under a choice."""
        for side in _SIDES:
            if bits := getattr(tried, f"{side}_bits"):
                loss = sum(c.loss for c in charges if c.cause == f"{side} rounding")
                self.rounding[side] = bits, max(loss, 0.0)

    def planned(self, choice: TileChoice) -> TilePlan:
        """Return the layer's entry in a plan."""
        old, new = self.work(self.present), self.work(choice)
        photons = old.photons, new.photons
        return TilePlan(old.cells, new.cells - old.cells, self.present, choice, photons)

    def loss(self, choice: TileChoice) -> float:
        rounding = dict.fromkeys(_SIDES, 0.0)
        for side, (bits, loss) in self.rounding.items():
            rounding[side] = loss * 4.0 ** (bits - getattr(choice, f"{side}_bits"))
        shot = min(self.shot, self.averaged)
        dimmed = shot * (self.present.light / choice.light - 1) if choice.light else 0.0
        averaged = (
            (self.averaged + dimmed + rounding["output"]) * self.present.copies / choice.copies
        )
        return 0.0 if choice.digital else averaged + rounding["input"] + self.fixed

    def work(self, choice: TileChoice) -> Work:
        if choice.digital:
            return digital_work(self.use.macs, self._prices)
        return self.use.work(self._prices, choice)

    def with_more(self, resource: Resource, fraction: float) -> TileChoice:
        now = self.present
        if resource.bought == "light":
            return replace(now, light=(1 + fraction) * now.light)
        return replace(now, copies=min(now.copies + whole_part(fraction, now.copies), MOST_COPIES))

    def menus(
        self, resource: Resource, extra: float, layers: int
    ) -> tuple[list[Menu], Callable[..., TileChoice]]:
        now, used = self.present, self.amount(self.present, resource)
        if resource.bought == "copies":
            counts = (replace(now, copies=n) for n in range(now.copies, MOST_COPIES + 1))
            choices = [
                *itertools.takewhile(lambda c: self.amount(c, resource) <= used + extra, counts)
            ]
        elif resource.bought == "light":
            choices = [replace(now, light=light) for light in self._lights(8, 10)]
        else:
            choices = self.every_choice(layers)
        costs = np.array([self.amount(choice, resource) - used for choice in choices], float)
        menu, kept = knapsack.menu_of(costs, np.array([self.loss(choice) for choice in choices]))
        return [menu], lambda index: choices[kept[index]]

    def _lights(self, per_octave: int, octaves: int) -> set[float]:
        steps = range(-octaves * per_octave, octaves * per_octave + 1)
        return {self.present.light * 2 ** (step / per_octave) for step in steps}

    def every_choice(self, layers: int) -> list[TileChoice]:
        """Return all widths and light, the copies that so many layers can have, and digital."""
        now = self.present.copies
        room = _MOST_CELLS / layers / (self.work(self.present).cells or 1)
        copies = {now, *(count for count in _COPIES if count <= now * max(room, _ALWAYS_COPIES))}
        widths: list[Iterable[int | None]] = [[None], [None]]
        for side, (tried, _) in self.rounding.items():
            bits = getattr(self.present, f"{side}_bits")
            lowest = min(max(tried - _FEWER_BITS, 2), bits)
            highest = max(min(bits + _MORE_BITS, _WIDEST), bits)
            widths[_SIDES.index(side)] = range(lowest, highest + 1)
        slices = {bits: self.crossbar.input_slices_for(bits) for bits in widths[0]}
        found = itertools.product(copies, widths[0], widths[1], self._lights(1, 7))
        choices = [
            TileChoice(count, inputs, outputs, light, input_slices=slices[inputs])
            for count, inputs, outputs, light in found
        ]
        return [*choices, replace(self.present, digital=True)]


def raise_small_losses(layers: list[TileOptions]) -> None:
    """Give each noisy layer a little loss, since one that was charged none may have been lucky."""
    mean = max(sum(layer.averaged for layer in layers), 0) / max(len(layers), 1)
    for layer in layers:
        layer.averaged = max(layer.averaged, _LEAST_SHARE * mean * layer.crossbar.is_noisy)


def pool_rounding(layers: list[TileOptions]) -> None:
    """Raise each layer's loss from rounding towards what the others suggest.

    A small one is lost in the scatter of the larger errors, and fewer bits would then look free.
    """
    for side in _SIDES:
        own = [layer for layer in layers if side in layer.rounding]
        guesses = [layer.averaged * 4.0 ** -layer.rounding[side][0] for layer in own]
        factor = sum(layer.rounding[side][1] for layer in own) / (sum(guesses) or 1)
        for layer, guess in zip(own, guesses, strict=True):
            bits, loss = layer.rounding[side]
            layer.rounding[side] = bits, max(loss, (loss + factor * guess) / 2)


def best_uniform(layers: list[TileOptions], rival: Design) -> Design | None:
    """Return the best design with one choice for all tiles, and less energy than a rival."""
    if not layers:
        return None
    shared = set.intersection(*(set(layer.every_choice(len(layers))) for layer in layers))
    energy = math.fsum(layer.work(layer.under(rival)).energy for layer in layers)
    for choice in sorted(shared, key=lambda c: (sum(layer.loss(c) for layer in layers), repr(c))):
        if math.fsum(layer.work(choice).energy for layer in layers) < energy:
            return as_design({**rival, **dict.fromkeys(layers, choice)})
    return None
