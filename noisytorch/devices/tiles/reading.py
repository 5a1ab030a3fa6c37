"""One read of a matrix's tiles, stage by stage, in plain torch. The kernel is tested against it."""

import functools
from typing import Any

import torch
from torch import Tensor

from noisytorch._compat import is_bare
from noisytorch.devices.tiles.held import TINY, Tiles
from noisytorch.devices.tiles.mapping import mapped_inputs
from noisytorch.noise.draws import White, draw_key, fresh, fresh_normals
from noisytorch.noise.draws import normals as keyed_normals
from noisytorch.noise.error_model import safe_root
from noisytorch.noise.law import Ask, Draw, NoiseLaw
from noisytorch.noise.laws.gaussian import KINDS, Noise
from noisytorch.noise.laws.gaussian_pass import apply_noise
from noisytorch.noise.response import Knob, Response, is_proportional
from noisytorch.noise.settings import Range, Redundancy

NEARLY = 1 - 1e-6  # Half of the top level is a tie, which float errors must not decide.
READ_NOISE = "read noise"
_READ_STREAM = 2  # Streams 0 and 1 are those of the law.
_NO_KEY = torch.tensor(0, device="cpu")


def read_tiles(
    tiles: Tiles,
    signal: Tensor,
    normals: White | None = None,
    knob: Knob | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """Take a signal shaped (count, groups, inputs) to (count, all outputs).

    The stages that a knob sees are "input clipping", "input rounding", "output clipping" and
    "output rounding", and "noise" for all that the law does. Without `normals`, the draws are
    those of the kernel, so that a checkpoint can replay one form with the other, and the gradient
    takes the read noise and each sample's range as constants.
    """
    driven, sums, ranges = drive(tiles, signal, knob, normals is not None)
    out = digital_sum(tiles, sensed(tiles, driven, sums, normals, knob, key, ranges), ranges)
    return out if tiles.bias is None else out + tiles.bias


def sensed(
    tiles: Tiles,
    driven: Tensor,
    sums: Tensor,
    normals: White | None,
    knob: Knob | None = None,
    key: Tensor | None = None,
    ranges: Tensor | None = None,
) -> Tensor:
    """Return what the output converters give for the noise-free sums of `drive`."""
    crossbar = tiles.crossbar
    if normals is None:
        key = draw_key() if key is None and sums.is_cpu else key
        if variances := read_variances(tiles, driven.detach()):
            spread = functools.reduce(torch.add, variances.values()).detach().sqrt()
            if ranges is not None and ranges.requires_grad:
                spread = spread * (ranges.detach() / ranges)
            draws = (
                fresh_normals
                if key is None
                else functools.partial(keyed_normals, key, _READ_STREAM)
            )
            sums = sums.addcmul(spread, draws(sums.shape, sums))
    else:
        for kind, variance in read_variances(tiles, driven).items():
            sums = sums.addcmul(safe_root(variance), normals(kind, sums.shape, sums))
    if crossbar.noise is not None and not crossbar.noise.is_zero:
        noisy = with_law(crossbar.noise, tiles, driven, sums, normals, key)
        sums = noisy if knob is None else knob("noise", sums, noisy)
    if tiles.output_range:
        design, factor = (tiles.output_range, crossbar.output_bits, knob), tiles.output_factor
        sums = converted("output", sums if factor is None else sums / factor, *design)
        sums = sums if factor is None else sums * factor
    return sums


def digital_sum(tiles: Tiles, results: Tensor, ranges: Tensor) -> Tensor:
    """Undo the scales, and add up the tiles."""
    if ranges.shape[2] == 1:
        return tiles.grid.summed(results * (ranges * tiles.scales))
    return tiles.grid.summed(results * ranges * tiles.scales)


def drive(
    tiles: Tiles, signal: Tensor, knob: Knob | None = None, is_exact: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs of the read that counts, its noise-free sums, and the inputs' ranges."""
    inputs, bits = mapped_inputs(signal, tiles.mapping, tiles.grid), tiles.crossbar.input_bits
    if tiles.input_ranges is not None:
        driven = converted("input", inputs / tiles.input_ranges, 1.0, bits, knob)
        return driven, driven @ tiles.values, tiles.input_ranges

    def read_at(ranges: Tensor, knob: Knob | None) -> tuple[Tensor, Tensor, Tensor]:
        driven = converted("input", inputs / ranges, 1.0, bits, knob) if bits else inputs / ranges
        return driven, driven @ tiles.values, ranges

    ranges = sample_ranges(inputs if is_exact else inputs.detach())
    if not tiles.output_range:
        return read_at(ranges, knob)
    first = _, sums, _ = read_at(ranges, None)
    excess = sums.detach().abs().amax(-1, keepdim=True) / tiles.output_range
    if (factor := tiles.output_factor) is not None:
        excess = excess / factor.detach()
    if knob is None and is_bare(excess) and not (excess > 1).any():
        return first
    halved = excess.log2().ceil().clamp(0, tiles.crossbar.most_halvings).exp2() * NEARLY
    if factor is not None:  # A narrower range halves more often, which its gradient must see.
        halved = halved * (factor.detach() / factor)
    return read_at(ranges * halved.clamp(min=1), knob)


def sample_ranges(inputs: Tensor) -> Tensor:
    """Return the largest magnitude of each vector."""
    peaks = inputs.abs().amax(-1, keepdim=True)
    return peaks.masked_fill(peaks == 0, TINY)


def converted(
    side: str, signal: Tensor, limit: float, bits: int | None, knob: Knob | None
) -> Tensor:
    """Clip and round at the "input" or the "output" side."""
    response = gaussian_response((0.0,) * 4, limit, bits)
    if knob is None:
        return apply_noise(signal, response, 1, key=_NO_KEY)
    return response(signal, (-1,), knob=lambda stage, *values: knob(f"{side} {stage}", *values))


@functools.lru_cache(maxsize=4096)
def gaussian_response(
    levels: tuple[float, ...], limit: float | None = None, bits: int | None = None
) -> Response:
    """Return a site's response, whose kernel serves a tile's law and its converters too."""
    law = Noise(**dict(zip(KINDS, levels, strict=True)))  # type: ignore[arg-type]
    return Response(law, Range(limit, bits) if limit else None, Redundancy())


def read_variances(tiles: Tiles, driven: Tensor) -> dict[str, Tensor]:
    """Return the variance of each kind of read noise, the cells' and the tile's."""
    level = tiles.crossbar.read_noise
    variances: dict[str, Tensor] = {}
    power = driven.square() if level or tiles.reads else driven
    for kind, spread in tiles.reads:
        own = power @ spread.square() if spread.ndim else power.sum(-1, keepdim=True) * spread**2
        variances[kind] = variances.get(kind, 0) + own
    if level:
        variances[READ_NOISE] = level**2 * (power @ tiles.values.detach().abs())
    return variances


def with_law(
    law: NoiseLaw,
    tiles: Tiles,
    driven: Tensor,
    sums: Tensor,
    normals: White | None,
    key: Any = None,
) -> Tensor:
    """Return the sums with the law's noise."""
    limit: Any = tiles.output_range
    factor = tiles.output_factor if law.needs_full_scale else None
    if normals is None and (levels := law.gaussian_levels(limit)) is not None:
        if factor is None:
            return apply_noise(sums, gaussian_response(levels), 1, key=key)
        if is_proportional(law):
            return apply_noise(sums / factor, gaussian_response(levels), 1, key=key) * factor

    def draw(ask: Ask) -> Tensor:
        size = (*sums.shape[:-1], 1) if ask.shared else sums.shape
        return (normals or fresh)(ask.name, size, sums)

    magnitude = functools.cache(lambda: driven.abs() @ tiles.values.abs())
    limit = limit if factor is None else limit * factor
    return law.checked(law.apply(sums, Draw(draw, sums, limit, magnitude)), sums)
