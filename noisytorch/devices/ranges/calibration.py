"""Give each site a full scale, and optional converters."""

import math
import warnings
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from torch import nn

from noisytorch._checks import check_bits
from noisytorch._display import listing
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.attach import Model
from noisytorch.convert.install import install, uninstall
from noisytorch.convert.layers.kinds import WEIGHT_LAYERS, walk
from noisytorch.convert.places import CONVERTER, WEIGHTS, place_at, split_place
from noisytorch.convert.select import Selector
from noisytorch.convert.sites import select_sites
from noisytorch.convert.slots import SiteSlot, Slot, of_kind, slots
from noisytorch.devices.ranges.peaks import pooled_peaks, robust_peak, signal_peaks
from noisytorch.noise.laws.gaussian import Noise
from noisytorch.running.auditing import audit
from noisytorch.running.batches import as_batches
from noisytorch.running.inputs import as_arguments
from noisytorch.running.ranks import await_ranks, gather
from noisytorch.sources.site.neuron_noise import NeuronNoise


class _Default(Enum):
    UNCHANGED = "unchanged"

    def __repr__(self) -> str:
        return self.value


@holding_interrupts()
def calibrate(
    model: Model,
    batches: Any,
    *,
    input_bits: int | _Default | None = _Default.UNCHANGED,
    output_bits: int | _Default | None = _Default.UNCHANGED,
    sites: "Selector | None" = None,
    shared: bool = True,
) -> Model:
    """Give each site a full scale, where its signal clips, and return the model.

    The full scale is the largest noise-free magnitude that the site sees. Only glitches are left
    out, with a warning: the top 2% of the samples, if they are over 30 times as large as all the
    rest. A site then clips, adds noise, averages its copies and rounds. Rounding has a
    straight-through gradient. Whatever the call does not name stays as it was.

    Args:
        model: A model with sites. It runs in eval mode.
        batches: A `DataLoader`, an iterable of inputs, or one input. Labels in `[input, label]`
            batches are dropped. A site that they never reach raises if it runs later.
        input_bits: Width of a converter, with a full scale of its own, at the input of each
            weight layer that has noise behind it. None takes those converters out.
        output_bits: Width of a converter at each site's output. None takes those converters out.
        sites: A selector for the sites to calibrate, with their layers. By default it is all,
            but a range that you have assigned, or that is learned, keeps its full scale.
        shared: In distributed training, pool the batches of all ranks into one calibration.
            Every rank must then make this call.
    """
    named = {
        is_input: check_bits(name, bits)
        for is_input, name, bits in (
            (True, "input_bits", input_bits),
            (False, "output_bits", output_bits),
        )
        if bits is not _Default.UNCHANGED
    }
    chosen = select_sites(model, sites)
    first, inputs = as_batches(model, batches)
    if shared:
        await_ranks("Call calibrate on every rank, or pass shared=False to use this rank alone.")
    among = None if sites is None else {_converter_of(slot) for slot in chosen}
    converters = [slot for slot in of_kind(NeuronNoise, slots(model)) if slot.kind == CONVERTER]
    old = [slot for slot in converters if not among or _converter_of(slot) in among]
    staying = old if named.get(True, 1) else []
    new: list[SiteSlot] = []
    if named.get(True):
        present = {_converter_of(slot) for slot in old}
        for (host, place), name in _converter_places(model, first).items():
            if (host, place) not in present and (not among or (host, place) in among):
                new.append(Slot(name, host, place, NeuronNoise(Noise())))
                new[-1].source.dormant = place != CONVERTER
    every = [*chosen, *staying, *new]
    free = [s for s in every if sites is not None or not s.source.state.own.is_range_chosen]
    install(model, new)
    try:
        scales = _full_scales(model, inputs, free, shared) if free else {}
    except BaseException:
        uninstall(new)
        raise
    uninstall([] if staying else old)
    for slot in every:
        bits = named.get(slot.kind == CONVERTER, slot.source.state.own.bits)
        slot.source.calibrated(scales.get(slot), bits)
    return model


def _converter_of(slot: Slot) -> tuple[nn.Module, str]:
    """Return the place of the input converter that belongs with a source."""
    return slot.host, place_at(CONVERTER, split_place(slot.place)[1])


def _full_scales(
    model: nn.Module, inputs: Iterable[Any], chosen: Sequence[SiteSlot], shared: bool = False
) -> dict[SiteSlot, float]:
    """Run the inputs on ideal hardware, and return a full scale for each chosen slot that ran."""
    copies = (as_arguments(model, batch).copy() for batch in inputs)
    peaks = signal_peaks(model, (partial(model, *args, **kwargs) for args, kwargs in copies))
    parts = gather(peaks) if shared else [peaks]
    pooled = pooled_peaks(parts, chosen)
    scales = {slot: robust_peak(own) for slot, own in pooled.items()}
    if not any(parts):
        raise ValueError("No site saw a signal. Give calibrate batches that hold some samples.")
    if broken := [slot.name for slot, scale in scales.items() if not math.isfinite(scale)]:
        raise ValueError(f"The signal is NaN or infinite at {listing(broken)}. Check the batches.")
    if dead := [slot.name for slot, scale in scales.items() if scale == 0]:
        raise ValueError(
            f"The signal is all zero at {listing(dead)}, so it gives no full scale. Use other "
            "batches, or choose the other sites with sites= and set site.range = nt.Range(...)."
        )
    if clipped := [slot for slot, scale in scales.items() if pooled[slot].max() > scale]:
        worst = max(clipped, key=lambda slot: pooled[slot].max() / scales[slot])
        seen, scale = pooled[worst], scales[worst]
        warnings.warn(
            f"Some samples were left out as glitches, and will clip at "
            f"{listing(slot.name for slot in clipped)}. At {listing([worst.name])}, "
            f"{int((seen > scale).sum())} of {len(seen)} reach up to {seen.max():.3g}, beyond the "
            f"full scale of {scale:.3g}. To keep them, set site.range = nt.Range(...).",
            stacklevel=4,
        )
    return scales


def _converter_places(model: nn.Module, inputs: Any) -> dict[tuple[nn.Module, str], str]:
    """Return those before the matrices that hold a source, or that have a site further on."""
    found = audit(model, inputs)
    noisy = {name.rpartition(".")[0] for name in set(found.used_weights) - set(found.clean_weights)}
    held = [slot for slot in slots(model) if slot.is_site or slot.kind == WEIGHTS]
    hosts = {slot.host for slot in held if slot.place == slot.kind}
    layers = {
        (module, CONVERTER): name
        for name, module in reversed(list(walk(model)))
        if WEIGHT_LAYERS(name, module) and (module in hosts or name in noisy)
    }
    return layers | {_converter_of(s): s.host_name for s in held if s.place != s.kind}
