"""One read of a matrix's tiles, stage by stage, in plain torch. The kernel is tested against it.

The inputs are scaled, clipped and rounded, and then drive the rows. Each column's sum gets read
noise and the law, and is clipped and rounded in turn. A design's own stages come after the input
converter, or before the output converter.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from noisytorch._compat import can_read
from noisytorch._launcher import (
    has_kernels,
)
from noisytorch.devices.tiles.held import TINY, Tiles
from noisytorch.devices.tiles.mapping import mapped_inputs, side_product
from noisytorch.devices.tiles.stage import INPUTS, SUMS, stage_name
from noisytorch.noise.draws import White, draw_key, normals
from noisytorch.noise.error_model import safe_root
from noisytorch.noise.law import Ask, TileView
from noisytorch.noise.law_stage import LawStage
from noisytorch.noise.signal_range import Clipping, Range, Rounding
from noisytorch.noise.stage import (
    Context,
    Normals,
    ReadNoise,
    RunStage,
    Stage,
    as_normals,
    new_normals,
    run_stages,
)
from noisytorch.sources.site.fused import kernel_normals

NEARLY = 1 - 1e-6  # Half of the top level is a tie, which float errors must not decide.
READ_NOISE = "read noise"
_READ_STREAM = 2  # Streams 0 and 1 are those of the law.


class Watched(NamedTuple):
    """How an analysis takes part in a read: it gives the draws, and may run each stage itself."""

    white: White
    run: RunStage | None = None


class Drive(NamedTuple):
    """The read that counts, before any noise on its sums.

    Attributes:
        inputs: What drives the rows, shaped (bands, 1 or tiles, count, rows).
        sums: Shaped (bands, tiles, count, columns).
        ranges: What the inputs were divided by.
    """

    inputs: Tensor
    sums: Tensor
    ranges: Tensor


def read_tiles(
    tiles: Tiles, signal: Tensor, watched: Watched | None = None, key: Tensor | None = None
) -> Tensor:
    """Take a signal shaped (count, groups, inputs) to (count, all outputs).

    Unless it is watched, the draws are those that the kernel makes from `key`, so that a checkpoint
    can replay one form with the other. The gradient then takes the read noise and each sample's
    range as constants.
    """
    driven = drive(tiles, signal, watched)
    out = digital_sum(tiles, sensed(tiles, driven, watched, key), driven.ranges)
    if tiles.mapping is not None and tiles.side_weights is not None:
        out = out + side_product(signal, tiles.mapping, tiles.side_weights)
    return out if tiles.bias is None else out + tiles.bias


def digital_sum(tiles: Tiles, results: Tensor, ranges: Tensor) -> Tensor:
    """Undo the scales, and add up the tiles."""
    if ranges.shape[2] == 1:
        return tiles.grid.summed(results * (ranges * tiles.scales))
    return tiles.grid.summed(results * ranges * tiles.scales)


def input_converter(tiles: Tiles) -> list[Stage]:
    """Return its stages. A sample's own range never clips."""
    limits = Range(1.0, tiles.crossbar.input_bits)
    stages: list[Stage] = [] if tiles.input_ranges is None else [Clipping("input clipping", limits)]
    return [*stages, Rounding("input rounding", limits, True)] if limits.bits else stages


def drive(tiles: Tiles, signal: Tensor, watched: Watched | None = None) -> Drive:
    """Scale the inputs, and pass them through their stages and through the cells."""
    inputs, converter = mapped_inputs(signal, tiles.mapping, tiles.grid), input_converter(tiles)
    own = [LawStage(law, 1.0, name=stage_name(law)) for law in tiles.crossbar.stages_on(INPUTS)]

    def read_at(ranges: Tensor, is_trial: bool = False) -> Drive:
        context = Context(
            (-1,), 1.0, to_result=lambda e: digital_sum(tiles, e @ tiles.values, ranges)
        )
        draws, run = (
            (as_normals(watched.white), watched.run)
            if watched and not is_trial
            else (new_normals, None)
        )
        driven = run_stages(converter, inputs / ranges, context, draws, run)
        if own and not is_trial:  # Each tile has drivers of its own.
            driven = driven.expand(-1, tiles.values.shape[1], -1, -1)
            driven = run_stages(own, driven, context, draws, run)
        return Drive(driven, driven @ tiles.values, ranges)

    if tiles.input_ranges is not None:
        return read_at(tiles.input_ranges)
    ranges = sample_ranges(inputs if watched else inputs.detach())
    if not tiles.output_range:
        return read_at(ranges)
    first = read_at(ranges, is_trial=True)
    excess = first.sums.detach().abs().amax(-1, keepdim=True) / tiles.output_range
    if (factor := tiles.output_factor) is not None:
        excess = excess / factor.detach()
    if not (watched or own) and can_read(excess) and not (excess > 1).any():
        return first
    halved = excess.log2().ceil().clamp(0, tiles.crossbar.most_halvings).exp2() * NEARLY
    if factor is not None:  # A narrower range halves more often, which its gradient must see.
        halved = halved * (factor.detach() / factor)
    return read_at(ranges * halved.clamp(min=1))


def sample_ranges(inputs: Tensor) -> Tensor:
    """Return the largest magnitude of each vector."""
    peaks = inputs.abs().amax(-1, keepdim=True)
    return peaks.masked_fill(peaks == 0, TINY)


def sensed(
    tiles: Tiles, driven: Drive, watched: Watched | None = None, key: Tensor | None = None
) -> Tensor:
    """Pass the sums through their stages, and return what the output converters give."""
    crossbar, limit = tiles.crossbar, tiles.output_range or None
    to_result = functools.partial(digital_sum, tiles, ranges=driven.ranges)
    context = Context(
        (-1,), limit, tiles.output_factor, TileView(driven.inputs, tiles.values), to_result
    )
    stages = _read_noise(tiles, driven, apart=watched is not None)
    law = LawStage(crossbar.noise, limit) if crossbar.noise and not crossbar.noise.is_zero else None
    stages += [law] if law else []
    stages += [LawStage(own, limit, name=stage_name(own)) for own in crossbar.stages_on(SUMS)]
    if limit:
        limits = Range(limit, crossbar.output_bits)
        stages.append(Clipping("output clipping", limits))
        stages += [Rounding("output rounding", limits, True)] if limits.bits else []
    if watched:
        return run_stages(stages, driven.sums, context, as_normals(watched.white), watched.run)
    if not has_kernels(driven.sums) or crossbar.gaussian_levels(limit) is None:
        return run_stages(stages, driven.sums, context)
    draws = _kernel_draws(law, draw_key() if key is None else key, context)
    return run_stages(stages, driven.sums, context, draws)


def _read_noise(tiles: Tiles, driven: Drive, apart: bool) -> list[Stage]:
    """Return a stage for each kind, the cells' and the tile's, or else one for them all."""
    if not ((level := tiles.crossbar.read_noise) or tiles.reads):
        return []
    power = (driven.inputs if apart else driven.inputs.detach()).square()
    variances = [
        (kind, power @ std.square() if std.ndim else power.sum(-1, keepdim=True) * std**2)
        for kind, std in tiles.reads
    ]
    variances += [(READ_NOISE, level**2 * (power @ tiles.values.detach().abs()))] if level else []
    if apart:
        return [ReadNoise(kind, safe_root(variance)) for kind, variance in variances]
    std = functools.reduce(torch.add, [variance for _, variance in variances]).detach().sqrt()
    ranges = driven.ranges
    return [
        ReadNoise(READ_NOISE, std * (ranges.detach() / ranges) if ranges.requires_grad else std)
    ]


def _kernel_draws(law: LawStage | None, key: Tensor, context: Context) -> Normals:
    of_law = new_normals if law is None else kernel_normals(law, key, context)

    def draw(ask: Ask, role: str, size: Sequence[int], like: Tensor) -> Tensor:
        if role == "read":
            return normals(key, _READ_STREAM, size, like)
        return of_law(ask, role, size, like)

    return draw
