"""A whole read of a matrix's tiles as one kernel call, on the CPU."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisytorch.devices.tiles.held import TINY, Tiles
from noisytorch.devices.tiles.reading import NEARLY
from noisytorch.noise.draws import draw_key
from noisytorch.noise.signal_range import Range
from noisytorch.sources.site.fused import gaussian_response

_NOTHING = np.empty(0, np.float32)
_NO_PATCHES = np.empty((0, 0, 0), np.float32), np.empty((0, 0), np.int64)


def fits_kernel(tiles: Tiles) -> bool:
    """Whether the kernel has the law of these tiles, which must be bare float32."""
    if tiles.packed is None:
        tiles.packed = _packed(tiles)
    return bool(tiles.packed)


def read_fused(
    tiles: Tiles,
    signal: Tensor,
    bias: Tensor | None = None,
    places: Tensor | None = None,
    key: Tensor | None = None,
    trace: Tensor | None = None,
    stages: Tensor | None = None,
) -> Tensor:
    """Do `read_tiles` and add the bias, with the arguments of `TiledMatrix.multiply`.

    `trace` takes what the kernel notes for a backward pass, and `stages` its errors.
    """
    (run_split, read_rows, block), grid, signal = _kernel(), tiles.grid, signal.contiguous()
    rows, patches = signal.shape[:-1], _NO_PATCHES
    if places is not None:
        rows = rows[:-1] + places.shape[:-1]
        pixels = signal.detach().view(-1, *signal.shape[-2:])
        patches = pixels.numpy(), places.view(-1, places.shape[-1]).numpy()
    out, count = signal.new_empty((*rows, grid.groups * grid.outputs)), rows.numel()
    blocks, work = -(-count // block), (count + 4) * tiles.values.numel() // 32
    parts = 1 if blocks > 8 or work < 400_000 else min(grid.across, torch.get_num_threads())
    addresses = (
        out.data_ptr(),
        signal.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if trace is None else trace.data_ptr(),
        0 if stages is None else stages.data_ptr(),
    )
    number = (draw_key() if key is None else key).item()
    run_split(
        read_rows, blocks * parts, work, addresses, count, parts, number, *patches, *tiles.packed
    )
    return out


@functools.cache
def _kernel() -> tuple[Any, Any, int]:
    from noisytorch._kernels.threads import run_split
    from noisytorch._kernels.tiles import ROWS, read_rows

    return run_split, read_rows, ROWS


def _packed(tiles: Tiles) -> tuple[np.ndarray, ...]:
    crossbar, grid, mapping = tiles.crossbar, tiles.grid, tiles.mapping
    noise = crossbar.gaussian_levels(tiles.output_range)
    if noise is None:
        return ()
    variances = _NO_PATCHES[0]
    if tiles.reads:
        of_tile = crossbar.read_noise**2 * tiles.values.abs()
        variances = _panels(sum((spread.square() for _, spread in tiles.reads), of_tile))
    halvings = crossbar.most_halvings if tiles.input_ranges is None and tiles.output_range else 0
    bits, read_noise = (
        (crossbar.input_bits, crossbar.output_bits),
        1.0 if tiles.reads else crossbar.read_noise,
    )
    vectors = (
        tiles.scales,
        tiles.input_ranges,
        tiles.bias,
        *((mapping.centre, mapping.factor) if mapping else [None] * 2),
    )
    return (
        np.array([*grid, mapping.block(grid) if mapping else 1, halvings]),
        *_levels(*bits, tiles.output_range, read_noise, noise),
        _panels(tiles.values),
        variances,
        *(_NOTHING if vector is None else vector.detach().numpy().ravel() for vector in vectors),
    )


@functools.lru_cache(maxsize=4096)
def _levels(
    input_bits: int | None,
    output_bits: int | None,
    limit: float | None,
    read_noise: float,
    noise: tuple[float, ...],
) -> tuple[np.ndarray, np.ndarray]:
    inputs, outputs = Range(1.0, input_bits), Range(limit or 1, output_bits)
    own = inputs.step, inputs.origin, outputs.step, outputs.origin, limit or math.inf
    law = gaussian_response(noise).kernel_levels
    return np.array([*own, TINY, read_noise, NEARLY], np.float32), law.numpy()[
        : None if any(noise) else 0
    ]


def _panels(cells: Tensor) -> np.ndarray:
    from noisytorch._kernels.tiles import pack

    return pack(cells.contiguous().view(-1, *cells.shape[2:]).numpy())
