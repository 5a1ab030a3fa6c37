"""Count what each layer does in one pass."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from noisytorch._compat import DispatchMode, without_dispatch_modes
from noisytorch._display import listing
from noisytorch.convert.layers.kinds import WEIGHT_LAYERS, walk
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.convert.places import CONVERTER
from noisytorch.convert.sites import intercepting
from noisytorch.convert.slots import Slot
from noisytorch.devices.tiles.array import Placed
from noisytorch.devices.tiles.crossbar import Crossbar
from noisytorch.devices.tiles.grid import Grid
from noisytorch.devices.tiles.mapping import mapped_inputs
from noisytorch.devices.tiles.reading import drive, sample_ranges
from noisytorch.noise.site import NeuronNoise
from noisytorch.running.inputs import Arguments
from noisytorch.running.runner import Runner
from noisytorch.snr.continuity import multiplications, name_of
from noisytorch.task.costing.prices import Prices


@dataclass
class Work:
    """The hardware of a layer or a model, and what it does in one pass.

    Attributes:
        tiles: With their copies and slices.
        cells: Those that hold a weight. A pair of devices is one cell.
        room: The cells that the tiles have.
        conversions: At the inputs and outputs of tiles, second reads included, and at sites.
        analog_macs: Reads of a cell.
        digital_ops: Additions and multiplications: scales, sums and rotations around the tiles,
            and all matrix products that are digital, attention's among them.
        neurons: Outputs of noisy neurons at sites, with their copies, ghosts and pilots.
        photons: Those that a law counts.
        energy: In joules.
        macs: The multiply-accumulates that the model asks for.
        digital_macs: Those of them that are digital.
    """

    tiles: int = 0
    cells: int = 0
    room: int = 0
    conversions: int = 0
    analog_macs: int = 0
    digital_ops: int = 0
    neurons: int = 0
    photons: float = 0.0
    energy: float = 0.0
    macs: int = 0
    digital_macs: int = 0

    @property
    def fill(self) -> float:
        """How full the tiles are, or NaN without any."""
        return self.cells / self.room if self.room else math.nan

    @property
    def analog_share(self) -> float:
        """The share of the model's multiply-accumulates that are analog."""
        return 1 - self.digital_macs / self.macs if self.macs else 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(Work)))

    def __sub__(self, other: "Work") -> "Work":
        return Work(*(getattr(self, f.name) - getattr(other, f.name) for f in fields(Work)))


def digital_work(macs: int, prices: Prices) -> Work:
    """Return that of a digital product."""
    energy = macs * (prices.digital_add + prices.digital_multiply)
    return Work(digital_ops=2 * macs, energy=energy, macs=macs, digital_macs=macs)


@dataclass
class TileUse:
    """How the matrices of one array were used. It holds for any copies and converters."""

    grids: dict[Any, Grid] = field(default_factory=dict)
    macs: int = 0
    driven: float = 0  # The next three are for one cell of each weight, with second reads.
    sensed: float = 0
    cell_reads: float = 0
    results: int = 0
    adds: int = 0
    multiplies: int = 0
    light: float = 0  # The sum of |w||u| over the reads of one copy.

    def note(self, placed: Placed, signal: Tensor) -> None:
        """Count one product."""
        tiles = placed.tiles()
        grid, count, reads = tiles.grid, len(signal), 1.0
        self.grids[placed.key] = grid
        reads_again = tiles.input_ranges is None and tiles.output_range
        if count and (reads_again or tiles.crossbar.light):
            driven, _, ranges = drive(tiles, signal)
            halved = torch.ones_like(ranges)
            if reads_again:
                halved = ranges / sample_ranges(mapped_inputs(signal, tiles.mapping, grid))
                reads += float(halved.log2().round().mean())
            light = driven.abs() @ tiles.values.abs().sum(-1, keepdim=True)
            self.light += float((light * (2 * halved - 1)).sum()) / tiles.crossbar.copies
        inputs, results = count * grid.groups * grid.inputs, count * grid.bands * grid.outputs
        self.macs, self.results = self.macs + inputs * grid.outputs, self.results + results
        self.driven += reads * inputs * grid.across
        self.sensed += reads * results
        self.cell_reads += reads * inputs * grid.outputs
        self.multiplies += inputs
        if tiles.mapping is not None:
            self.adds += inputs * tiles.mapping.block(grid).bit_length()  # Centring, then log2(n).
            self.multiplies += inputs

    def work(self, crossbar: Crossbar, prices: Prices, choice: Any = None) -> Work:
        """Return it for a design, or for that with the copies and converters of `choice`."""
        choice = choice or crossbar
        depth, grids = choice.copies * len(crossbar.slice_bits), self.grids.values()
        tiles = depth * sum(grid.bands * grid.across for grid in grids)
        driven, sensed, reads = (
            round(depth * n) for n in (self.driven, self.sensed, self.cell_reads)
        )
        adds, multiplies = (n + depth * self.results for n in (self.adds, self.multiplies))
        energy = driven * prices.dac(choice.input_bits) + sensed * prices.adc(choice.output_bits)
        photons = self.light * choice.copies * choice.light
        energy += (
            photons * prices.photon
            + reads * prices.analog_mac
            + adds * prices.digital_add
            + multiplies * prices.digital_multiply
        )
        return Work(
            tiles=tiles,
            cells=depth * sum(grid.groups * grid.outputs * grid.inputs for grid in grids),
            room=tiles * crossbar.rows * crossbar.columns,
            conversions=driven + sensed,
            analog_macs=reads,
            digital_ops=adds + multiplies,
            photons=photons,
            energy=energy,
            macs=self.macs,
        )


@dataclass
class SiteUse:
    """The values that passed a site, the layers' worth that they made, and their sum."""

    values: int = 0
    rows: int = 0
    light: float = 0

    def work(self, slot: Slot, prices: Prices) -> Work:
        """Return that of the site as it is."""
        state, is_input = slot.source.state.get(), slot.kind == CONVERTER
        more, conversions = state.redundancy, self.values * bool(state.bits)
        neurons = (
            self.values * more.copies + self.rows * (more.ghosts + more.pilots)
        ) * slot.source.noisy
        of_pilots = self.rows * more.pilots * abs(more.pilot_level or 0)
        photons = (self.light * more.copies + of_pilots) * slot.source.noise.light
        energy = photons * prices.photon + conversions * (prices.dac if is_input else prices.adc)(
            state.bits
        )
        return Work(
            conversions=conversions,
            neurons=neurons,
            photons=photons,
            energy=energy + neurons * prices.neuron,
        )


class Usage(DispatchMode):
    """One pass on ideal hardware, counted.

    Attributes:
        tiles: For each array that ran.
        sites: For each site and converter that ran.
        products: The multiply-accumulates outside tiles, by the module whose own code made them.
        cells: The weights of each boundless array.
    """

    def __init__(self, runner: Runner, arguments: Arguments) -> None:
        super().__init__()
        self.slots = {slot.source: slot for slot in runner.slots}
        self.tiles: dict[Slot, TileUse] = defaultdict(TileUse)
        self.sites: dict[Slot, SiteUse] = defaultdict(SiteUse)
        self.products: dict[str, int] = defaultdict(int)
        self.cells: dict[Slot, dict[str, int]] = defaultdict(dict)
        self._running = [""]
        with ExitStack() as stack:
            for module, name in {m: n for n, m in reversed(list(walk(runner.model)))}.items():
                if not isinstance(module, torch.jit.ScriptModule | NeuronNoise):
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda *_, n=name: self._running.append(n))
                    )
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            # Fused attention and fused recurrences would hide their products.
            with (
                torch.no_grad(),
                sdpa_kernel(SDPBackend.MATH),
                _disabled(torch.backends.mkldnn),
                _disabled(torch.backends.cudnn),
                intercepting(self.slots, self._pass),
                self,
            ):
                arguments.call(runner.model)
        runner.rewind()

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and (count := multiplications(name_of(func), args, result)):
            self.products[self._running[-1]] += count
        return result

    def _pass(self, source: Any, tensor: Tensor, matrix: Any = None) -> Any:
        slot = self.slots[source]
        if isinstance(source, NeuronNoise):
            use, width = (
                self.sites[slot],
                math.prod(tensor.shape[d] for d in source.dims(tensor.shape) if tensor.ndim),
            )
            use.values, use.rows = (
                use.values + tensor.numel(),
                use.rows + tensor.numel() // max(width, 1),
            )
            if source.noise.light:
                use.light += float(tensor.abs().clamp(max=source.response.limit).sum())
                _check_finite(slot, use.light)
            return tensor
        if not source.is_tiled:
            self.cells[slot][matrix] = tensor.numel()
            return Matrix(tensor)
        with without_dispatch_modes():
            _check_finite(slot, float(tensor.sum()))
            self.tiles[slot].note(matrix, tensor)
            return matrix.ideal(tensor)

    def by_layer(self, prices: Prices) -> dict[str, Work]:
        """Return the work of each layer."""
        found: dict[str, Work] = defaultdict(Work)
        for slot, use in self.tiles.items():
            found[slot.name] += use.work(slot.source.crossbar, prices)
        for slot, passed in self.sites.items():
            found[slot.layer] += passed.work(slot, prices)
        for slot, sizes in self.cells.items():
            found[slot.name] += Work(len(sizes), sum(sizes.values()), sum(sizes.values()))
        analog = {s.host_name for s in (*self.sites, *self.cells) if _makes_analog(s)}
        analog -= {
            slot.host_name
            for slot in self.slots.values()
            if getattr(slot.source, "is_tiled", False)
        }
        for name, macs in self.products.items():
            in_cells = Work(analog_macs=macs, energy=macs * prices.analog_mac, macs=macs)
            found[name] += in_cells if name in analog else digital_work(macs, prices)
        return {name: work for name, work in found.items() if work != Work()}


def _check_finite(slot: Slot, total: float) -> None:
    """Second reads and photons are counted from the signal's values."""
    if not math.isfinite(total):
        raise ValueError(
            f"The signal is NaN or infinite at {listing([slot.name])}. Check the inputs."
        )


@contextmanager
def _disabled(backend: Any) -> Iterator[None]:
    """Its own `flags()` reads `allow_tf32`, which raises once `fp32_precision` has been set."""
    was_enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was_enabled


def _makes_analog(slot: Slot) -> bool:
    """Without tiles, a layer's products are analog if it has cells or a site of its own."""
    is_own = WEIGHT_LAYERS("", slot.host) or slot.place != slot.kind
    return is_own and slot.kind != CONVERTER and slot.source.noisy
