"""What the tiles of one layer do in a pass."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from noisytorch.devices.array import ChipArray
from noisytorch.devices.tiles.grid import Grid
from noisytorch.devices.tiles.held import Tiles
from noisytorch.devices.tiles.mapping import mapped_inputs, side_macs
from noisytorch.devices.tiles.reading import drive, sample_ranges
from noisytorch.devices.tiles.slices import slice_widths
from noisytorch.devices.tiles.stage import INPUTS, unscaled
from noisytorch.devices.tiles.state import TileState
from noisytorch.sources.prices import Prices
from noisytorch.sources.work import Work


class Variant(Protocol):
    """What may differ between designs that one count serves."""

    @property
    def copies(self) -> int: ...
    @property
    def input_bits(self) -> int | None: ...
    @property
    def input_slices(self) -> int: ...
    @property
    def output_bits(self) -> int | None: ...
    @property
    def light(self) -> float: ...


@dataclass
class TileActivity:
    """How the matrices of one array were used. It holds for any copies and converters."""

    array: ChipArray
    grids: dict[Hashable, Grid] = field(default_factory=dict)
    macs: int = 0
    side_macs: int = 0
    driven: float = 0  # The next three are for one slice of one copy, with second reads.
    sensed: float = 0
    cell_reads: float = 0
    results: int = 0
    adds: int = 0
    multiplies: int = 0
    light: float = 0  # The sum of |w||u| over the reads of one copy, for one slice of an input.

    def note(self, key: Hashable, tiles: Tiles, signal: Tensor, asked: float) -> None:
        """Count one product, of which the model asks for a share."""
        crossbar, grid, count, reads = tiles.crossbar, tiles.grid, len(signal), 1.0
        self.grids[key] = grid
        reads_again = tiles.input_ranges is None and tiles.output_range and crossbar.most_halvings
        if count and (reads_again or crossbar.light):
            driven, _, ranges, _ = drive(tiles, signal)
            halved = ranges.new_ones(())
            if reads_again:
                halved = ranges / sample_ranges(mapped_inputs(signal, tiles.mapping, grid))
                reads += float(halved.log2().round().mean())
            light = driven.abs() @ tiles.values.abs().sum(-1, keepdim=True)
            light = light * (2 * halved - 1) / (crossbar.copies * len(crossbar.input_slice_bits))
            self.light += float(light.sum())
        inputs, results = count * grid.groups * grid.inputs, count * grid.bands * grid.outputs
        self.macs += round(inputs * grid.outputs * asked)
        self.results += results
        self.driven += reads * inputs * grid.across
        self.sensed += reads * results
        self.cell_reads += reads * inputs * grid.outputs
        self.multiplies += inputs
        if tiles.offsets is not None:  # The sum of the inputs, and its product with the offsets.
            self.adds += inputs + results
            self.multiplies += results
        if tiles.mapping is not None:
            self.adds += inputs * tiles.mapping.block(grid).bit_length()  # Centring, then log2(n).
            self.multiplies += inputs
            self.side_macs += count * tiles.mapping.rank * side_macs(grid[:3])

    def work(self, prices: Prices, variant: Variant | None = None) -> Work:
        """Return it for the present design, or for one with other copies, converters or light."""
        state = self.array.state.get()
        assert isinstance(state, TileState)
        crossbar = state.scaled
        variant = variant or crossbar
        depth, grids = variant.copies * len(crossbar.slice_bits), self.grids.values()
        tiles = depth * sum(grid.bands * grid.across for grid in grids)
        widths = slice_widths(variant.input_bits, variant.input_slices)
        driven, sensed, reads = (
            round(depth * len(widths) * n) for n in (self.driven, self.sensed, self.cell_reads)
        )
        both = depth * self.results + self.side_macs
        joins = depth * self.results * (len(widths) - 1)  # A shift and an addition for each slice.
        adds, multiplies = self.adds + both + joins, self.multiplies + both
        # The driver of a slice has that slice's bits and the sign.
        bits = [width + 1 for width in widths] if len(widths) > 1 else [variant.input_bits]
        energy = driven * sum(map(prices.dac, bits)) / len(bits)
        energy += sensed * prices.adc(variant.output_bits)
        photons = self.light * len(widths) * variant.copies * variant.light
        energy += (
            photons * prices.photon
            + reads * prices.analog_mac
            + adds * prices.digital_add
            + multiplies * prices.digital_multiply
        )
        for stage in map(unscaled, crossbar.stages):
            energy += (driven if stage.acts_on == INPUTS else sensed) * stage.energy(prices)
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
            digital_macs=self.side_macs,
        )
