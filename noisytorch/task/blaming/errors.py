"""What each stage of a site or a tile adds to its result. The errors sum to the whole."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from noisytorch._compat import is_bare
from noisytorch.convert.places import CONVERTER
from noisytorch.convert.slots import Slot
from noisytorch.devices.tiles import reading
from noisytorch.devices.tiles.fused import fits_kernel, read_fused
from noisytorch.devices.tiles.held import Tiles
from noisytorch.devices.tiles.mapping import mapped_inputs, unmapped_inputs
from noisytorch.noise.draws import fresh, fresh_normals

Errors = dict[str, Tensor]
DISTORTION = "distortion"


def _by_kind(
    run: Callable[[Any], Tensor], before: Tensor, normals: Callable[..., Tensor]
) -> tuple[Tensor, Errors]:
    """Return `run(normals)`, and what each kind of draw adds as they are turned on in turn."""
    made: list[tuple[str, Tensor]] = []

    def noted(kind: Any, *rest: Any) -> Tensor:
        made.append((kind if isinstance(kind, str) else kind.name, normals(kind, *rest)))
        return made[-1][1]

    def with_only(kinds: list[str]) -> Tensor:
        draws = (x if kind in kinds else x.new_zeros(()).expand_as(x) for kind, x in made)
        return run(lambda *_: next(draws))

    after = run(noted)
    kinds = list(dict.fromkeys(kind for kind, _ in made))
    steps = [before, *(with_only(kinds[:count]) for count in range(len(kinds))), after]
    pairs = zip([DISTORTION, *kinds], steps, steps[1:], strict=False)
    return after, {name: new - old for name, old, new in pairs}


def at_site(slot: Slot, signal: Tensor, in_parts: bool) -> tuple[Tensor, Errors]:
    """Return a site's result and, if asked, its errors. The draws are the same either way."""
    response, errors = slot.source.response, {}
    dims, side = (
        slot.source.dims(signal.shape or (1,)),
        "input" if slot.kind == CONVERTER else "output",
    )

    def noisy(normals: Any) -> Tensor:
        return response.with_noise(signal, dims, normals)

    if response.range is not None:
        before, signal = signal, response.range.clipped(signal)
        errors[f"{side} clipping"] = signal - before
    if response.noisy and in_parts:
        signal, kinds = _by_kind(noisy, signal, slot.source.drawing(signal))
        errors |= {k: e for k, e in kinds.items() if k != DISTORTION or e.any()}
    elif response.noisy:
        signal = noisy(slot.source.drawing(signal))
    if response.rounds:
        before, signal = signal, response.range.rounded(signal)
        errors[f"{side} rounding"] = signal - before
    return signal, errors


def at_tiles(tiles: Tiles, signal: Tensor, in_parts: bool) -> tuple[Tensor, Errors]:
    """The same for tiles, from their noise-free sums onward. The errors have the result's shape."""
    crossbar = tiles.crossbar
    kinds = (
        [s.kind for s in crossbar.noise.spreads(signal.new_ones(1, 1), 1.0)]
        if crossbar.noise
        else []
    )
    is_plain = is_bare(signal) and signal.dtype == torch.float32
    if is_plain and len(kinds) < 2 and not tiles.reads and fits_kernel(tiles):
        stages = (
            signal.new_zeros(4, len(signal), tiles.grid.groups * tiles.grid.outputs)
            if in_parts
            else None
        )
        out = read_fused(tiles, signal.flatten(1), stages=stages)
        if stages is None:
            return out, {}
        names = reading.READ_NOISE, "".join(kinds), "output clipping", "output rounding"
        present = crossbar.read_noise, kinds, tiles.output_range, crossbar.output_bits
        return out, dict(itertools.compress(zip(names, stages, strict=True), present))
    driven, sums, ranges = reading.drive(tiles, signal)
    errors: Errors = {}

    def note(stage: str, before: Tensor, after: Tensor) -> Tensor:
        errors[stage] = after - before
        return after

    for kind, variance in reading.read_variances(tiles, driven).items():
        sums = note(kind, sums, sums.addcmul(variance.sqrt(), fresh_normals(sums.shape, sums)))
    if crossbar.noise is not None and not crossbar.noise.is_zero:
        law, before = crossbar.noise, sums
        sums, found = _by_kind(
            lambda draw: reading.with_law(law, tiles, driven, before, draw), sums, fresh
        )
        errors |= {k: errors.get(k, 0) + e for k, e in found.items() if k != DISTORTION or e.any()}
    if tiles.output_range:
        sums = reading.converted("output", sums, tiles.output_range, crossbar.output_bits, note)
    out = reading.digital_sum(tiles, sums, ranges)
    errors = {name: reading.digital_sum(tiles, e, ranges) for name, e in errors.items() if in_parts}
    return out if tiles.bias is None else out + tiles.bias, errors


def clipped_off(tiles: Tiles, signal: Tensor) -> Tensor:
    """Return what fixed input ranges change in a signal."""
    inputs, ranges, mapping = (
        mapped_inputs(signal, tiles.mapping, tiles.grid),
        tiles.input_ranges,
        tiles.mapping,
    )
    assert ranges is not None
    error = (inputs.clamp(-ranges, ranges) - inputs)[:, 0].transpose(0, 1)
    error = unmapped_inputs(error, mapping, tiles.grid)
    return error if mapping is None else error / mapping.factor
