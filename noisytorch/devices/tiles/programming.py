"""From a matrix to the tiles that hold it on one chip, at one age."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noisytorch._compat import without_transforms
from noisytorch._launcher import (
    kernels_for,
)
from noisytorch.convert.layers.layout import Layout
from noisytorch.devices.cells.holding import Held, hold
from noisytorch.devices.cells.model import CellModel, by_sign
from noisytorch.devices.tiles.compensation import drift_factors
from noisytorch.devices.tiles.crossbar import Crossbar, Wires
from noisytorch.devices.tiles.grid import Grid
from noisytorch.devices.tiles.held import TINY, Tiles
from noisytorch.devices.tiles.mapping import Mapping, centre_bias, mapped_weights, side_weights
from noisytorch.devices.tiles.wires import estimated, losses, through_wires
from noisytorch.noise.signal_range import Range
from noisytorch.noise.tensors import constant_like
from noisytorch.sources.chip import ChipDraws
from noisytorch.sources.learned import factor_of

_LEFT_BY_WIRES, _MOST_ROUNDS = 1e-3, 12
_LARGE = 2**16
_ON_TILES = Layout(outputs=(3,), inputs=(2,))


@dataclass(frozen=True, eq=False)
class Setup:
    """What calibration and preconditioning chose for one matrix.

    Attributes:
        input_ranges: The fixed range of each band of tiles.
        output_range: That of all its tiles, where the design gives none.
        clip: A column's weights clip at this many times their RMS. Copies lower the noise that
            clipping is traded against, so they raise it, as suits Gaussian weights.
        learned: From `range_parameters`: the logarithm of a factor on each of the input ranges,
            and then on the output range.
    """

    mapping: Mapping | None = None
    input_ranges: Tensor | None = None
    output_range: float | None = None
    clip: float | None = None
    learned: nn.Parameter | None = None

    @property
    def range_count(self) -> int:
        """The number of ranges that calibration chose."""
        return (0 if self.input_ranges is None else len(self.input_ranges)) + bool(
            self.output_range
        )

    def settled(self) -> "Setup":
        """Return it with learned ranges as plain numbers. This waits for a GPU.

        The result is the same object until they change, since a chip's tiles are cached by it.
        """
        if self.learned is None:
            return self
        logs, (seen, now) = self.learned.tolist(), vars(self).get("_settled", (None, None))
        if logs != seen:
            factors, inputs = [factor_of(log) for log in logs], self.input_ranges
            with torch.inference_mode(False), without_transforms():
                inputs = (
                    None if inputs is None else inputs * inputs.new_tensor(factors[: len(inputs)])
                )
            limit = self.output_range and self.output_range * factors[-1]
            now = replace(self, input_ranges=inputs, output_range=limit, learned=None)
            vars(self)["_settled"] = logs, now
        return now


class Targets(NamedTuple):
    """What exact cells would be given, and its scales, as in `Tiles`."""

    values: Tensor
    scales: Tensor


def program_tiles(
    weight: Tensor, crossbar: Crossbar, setup: Setup, age: float, draws: ChipDraws
) -> Tiles:
    """Put a matrix shaped (groups, outputs, inputs) on tiles."""
    grid, mapping = Grid.of(weight.shape, crossbar), setup.mapping and setup.mapping.like(weight)
    aim = targets(mapped_weights(weight, mapping, grid), crossbar, setup)
    ranges = setup.input_ranges if crossbar.input_scaling == "fixed" else None
    ranges = None if ranges is None else constant_like(ranges, weight).view(-1, 1, 1, 1)
    limit, bias = crossbar.output_range or setup.output_range, centre_bias(weight, mapping)
    side = side_weights(weight, mapping)
    return in_cells(Tiles(crossbar, grid, mapping, *aim, (), bias, ranges, limit, side), age, draws)


def targets(laid: Tensor, crossbar: Crossbar, setup: Setup) -> Targets:
    """Scale, round and slice weights that are shaped (bands, across, rows, columns)."""
    peaks = laid.abs().amax(-2, keepdim=True)
    if setup.clip:
        norms = torch.linalg.vector_norm(laid / (peaks + TINY), dim=-2, keepdim=True)
        clip = math.sqrt(setup.clip**2 + 1.6 * math.log(crossbar.copies))
        peaks = peaks * (norms * (clip / math.sqrt(laid.shape[-2]))).clamp(max=1)
    scales = peaks.masked_fill(peaks == 0, TINY)
    values = _contiguous((laid / scales).clamp(-1, 1) if setup.clip else laid / scales)
    if setup.mapping and setup.mapping.undoes_wires and crossbar.wires:
        values, scales = _raised(values, scales, crossbar.wires, _floor(crossbar.cells))
    if crossbar.weight_bits:
        values, scales = _sliced(Range(1.0, crossbar.weight_bits).rounded(values), scales, crossbar)
    if (copies := crossbar.copies) > 1:
        values, scales = values.repeat(1, copies, 1, 1), scales.repeat(1, copies, 1, 1) / copies
    return Targets(values, scales)


def _contiguous(values: Tensor) -> Tensor:
    """Weights lie transposed on tiles, and torch takes six times as long to copy large ones."""
    is_slow = values.numel() >= _LARGE and not values.is_contiguous()
    kernels = kernels_for(values) if is_slow else None
    return values.contiguous() if kernels is None else kernels.contiguous_tiles(values)


def _floor(cells: CellModel | None) -> float:
    """Return the conductance of a device that holds no weight."""
    nothing = torch.zeros(1, 1, device="cpu")
    devices = cells and cells.chip_devices(nothing, 0.0, lambda *_: nothing)
    return float(devices.now[0].mean()) if devices else 0.0


def _raised(aim: Tensor, scales: Tensor, wires: Wires, floor: float) -> Targets:
    """Find the targets of which the wires leave `aim`, in as many rounds as their loss needs."""
    loss = sum(losses(wires, aim.shape[-2], aim.shape[-1], floor))
    rounds = math.ceil(math.log(_LEFT_BY_WIRES) / math.log(min(max(loss, 1e-3), 0.6))) - 1
    values, share = aim, aim.new_ones(())
    for _ in range(min(rounds, _MOST_ROUNDS)):
        if rounds > 2:  # Both arrays carry about the same load.
            load = values.abs() / 2 + (floor + 1e-6)
            share = (estimated(load, 0 * load, wires)[0] / load).clamp(min=1e-3)
        plus, minus = (side + floor if floor else side for side in by_sign(values))
        values = values + (aim - through_wires(plus, minus, wires)) / share
        peaks = values.abs().amax(-2, keepdim=True).clamp(min=1)
        values, aim, scales = values / peaks, aim / peaks, scales * peaks
    return Targets(values, scales)


def _sliced(values: Tensor, scales: Tensor, crossbar: Crossbar) -> Targets:
    if len(widths := crossbar.slice_bits) == 1:
        return Targets(values, scales)
    top = 2 ** sum(widths) - 1
    left, parts, worth = (values.abs() * top).round(), [], []
    for at, width in enumerate(widths):
        left, digit = left.div(2**width, rounding_mode="floor"), left % 2**width
        parts.append(values.sign() * digit / (2**width - 1))
        worth.append(scales * (2 ** sum(widths[:at]) * (2**width - 1) / top))
    return Targets(torch.cat(parts, 1), torch.cat(worth, 1))


def in_cells(exact: Tiles, age: float, draws: ChipDraws) -> Tiles:
    """Return what the cells and the wires make of tiles that hold their targets."""
    cells, wires = exact.crossbar.cells, exact.crossbar.wires

    def wired(held: Held) -> Tiles:
        values = through_wires(*held.conductances(), wires) if wires else held.weights()
        return replace(exact, values=values, reads=held.reads)

    if cells is None or cells.is_zero:
        return wired(Held([exact.values]))
    now, at_first = hold(cells, exact.values, age, draws, _ON_TILES)
    tiles = wired(now)
    if cells.drift_compensation and age:  # At an age of 0, the reference is the only reading.
        tiles.scales = tiles.scales * drift_factors(wired(at_first()), tiles, draws)
    return tiles
