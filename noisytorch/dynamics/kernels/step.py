"""The fused step of a network's equation, for tiles of paths, and the counts of their switches."""

import functools
import math
from typing import NamedTuple

import numpy as np

from noisytorch._kernels.jit import inline, kernel
from noisytorch._kernels.threads import run_split
from noisytorch._kernels.vector import LANES, load, store, tanh
from noisytorch.dynamics.kernels.coupling import WIDE_ROWS, Blocks, multiply
from noisytorch.dynamics.kernels.function_tables import Tables, evaluate, sqrt
from noisytorch.dynamics.kernels.increments import ALIGNMENT, Grid, NoiseStream, draw, interval_of

_NOISE_BLOCK = 2048  # Normals drawn at a time: they stay in the first-level cache.


class Equation(NamedTuple):
    """The terms of the SDE, in the state's dtype. A paths axis of length 1 is shared."""

    coupling: Blocks
    decay: np.ndarray  # (elements,)
    diffusion: np.ndarray  # (elements,)
    bias: np.ndarray  # (paths, elements)
    waveform: np.ndarray  # (intervals or 0, paths, elements)
    heun: bool  # Euler-Maruyama if false


class Tally(NamedTuple):
    """Running statistics of each path and element. With no paths, none are kept.

    A state's slot is `y * scale + offset`, clipped to 0 and bins + 1, plus 1 if y > 0. That splits
    the bin around zero in two, so that the histogram also gives the time above zero.
    """

    first: int  # the first step that counts
    scales: np.ndarray  # (3, elements) in the state's dtype: scale, offset, switching threshold
    wells: np.ndarray  # (paths, elements) in that dtype too: the last well reached, or 0
    switches: np.ndarray  # (paths, elements) int64
    histogram: np.ndarray  # (paths, elements, bins + 3) float64 time in each slot


@inline
def _tile(vectors: int, like: np.ndarray) -> np.ndarray:
    """Return zeros that start on a cache line, as a vector that straddles two loads slowly."""
    room = np.zeros((vectors + 1) * LANES, like.dtype)
    return room[(-np.int64(room.ctypes.data) % 64) // room.itemsize :]


@kernel
def _gather(tile: np.ndarray, rows: np.ndarray, path: int, live: int, lanes: int) -> None:
    """Copy rows `path` onwards into a tile's lanes. A single row stands for every path."""
    for lane in range(live):
        for i in range(rows.shape[1]):
            tile[i * lanes + lane] = rows[min(path + lane, len(rows) - 1), i]


@inline
def _scatter(rows: np.ndarray, tile: np.ndarray, path: int, live: int, lanes: int) -> None:
    for lane in range(live):
        for i in range(rows.shape[1]):
            rows[np.uint64(path + lane), np.uint64(i)] = tile[np.uint64(i * lanes + lane)]


@kernel
def advance(
    start: int,
    stop: int,
    equation: Equation,
    tables: Tables | None,
    grid: Grid,
    source: NoiseStream,
    first: int,
    last: int,
    state: np.ndarray,
    out: np.ndarray,
    tally: Tally,
) -> None:
    """Take steps `first` to `last` for tiles `start` to `stop` of `state`, (paths, elements).

    Unless `out` is empty, the state at the end of each interval goes into its next row, from row 0.
    With no `tables`, Numba compiles the tanh equation alone.
    """
    (starts, columns, values), ends, lanes = equation.coupling, grid.ends, source.lanes
    paths, size = state.shape
    vectors = (size * lanes + LANES - 1) // LANES
    room = vectors + 2 * WIDE_ROWS
    y, squashed, pull = _tile(room, state), _tile(room, state), _tile(room, state)
    decay, diffusion = _tile(room, state), _tile(room, state)
    bias, constant, wave = _tile(room, state), _tile(room, state), _tile(room, state)
    _gather(decay, equation.decay.reshape(1, size), 0, lanes, lanes)
    _gather(diffusion, equation.diffusion.reshape(1, size), 0, lanes, lanes)
    noise = _tile(max(_NOISE_BLOCK // LANES, ALIGNMENT * vectors) + 8, np.empty(0, np.float32))
    places = np.empty(vectors, np.int64)  # Where each vector finds its noise.
    heun, waveform, length = equation.heun, equation.waveform, vectors * LANES
    if tables is not None:
        scales, origins, correction = _tile(room, state), _tile(room, state), _tile(room, state)
        guesses, forces, additive = _tile(room, state), _tile(room, state), diffusion * diffusion
        _gather(scales, tables.scales, 0, lanes, lanes)
        _gather(origins, tables.origins, 0, lanes, lanes)
        _gather(correction, tables.correction, 0, lanes, lanes)
        origins[size * lanes :] = tables.half
        tiled = (scales, origins, correction)
    skipped = interval_of(ends, first)

    counted, width = tally.first if len(tally.wells) else last, np.uint64(tally.histogram.shape[2])
    scale, offset, threshold = _tile(room, state), _tile(room, state), _tile(room, state)
    top, entries = width - 2.0, np.empty(lanes * size, np.uint32)
    if counted < last:
        for row, target in enumerate((scale, offset, threshold)):
            _gather(target, tally.scales[row : row + 1], 0, lanes, lanes)
        for index in range(lanes * size):  # From (path, element) order to the tile's.
            entries[index] = index % size * lanes + index // size

    for tile in range(start, stop):
        path = tile * lanes
        live = min(lanes, paths - path)
        # Spare lanes read their neighbours' noise and are thrown away, so none is drawn for them.
        for v in range(vectors):
            places[v] = v * LANES // lanes * live + v * LANES % lanes
        block = max(1, _NOISE_BLOCK // (size * live * ALIGNMENT)) * ALIGNMENT
        _gather(y, state, path, live, lanes)
        _gather(constant if len(waveform) else bias, equation.bias, path, live, lanes)
        if tables is not None:
            evaluate(squashed, forces, tables, tiled, y, length)
        else:
            for at in range(0, length, LANES):
                store(squashed, at, tanh(load(y, at)))

        wells, switches = tally.wells[path:].ravel(), tally.switches[path:].ravel()
        histogram = tally.histogram[path:].ravel()

        step = drawn = first
        interval, kicks = skipped, 0
        while step < last:
            if step == drawn:
                drawn, kicks = min(step + block, last), 0
                draw(noise, source, grid, tile, live, step, drawn)
            if len(waveform):
                _gather(wave, waveform[interval], path, live, lanes)
                for at in range(0, length, LANES):
                    store(bias, at, load(constant, at) + load(wave, at))
            h = grid.sizes[interval]
            root, until = math.sqrt(h), min(drawn, ends[interval])
            while step < until:
                multiply(pull, starts, columns, values, squashed, lanes)
                if tables is not None:  # noqa: SIM102 (Numba prunes only the bare test)
                    if len(tables.variances):
                        for at in range(0, length, LANES):
                            store(squashed, at, load(squashed, at) * load(squashed, at))
                        multiply(diffusion, starts, columns, tables.variances, squashed, lanes)
                        for at in range(0, length, LANES):
                            store(diffusion, at, sqrt(load(diffusion, at) + load(additive, at)))
                for v in range(vectors):
                    at = v * LANES
                    now, a, eps = load(y, at), load(decay, at), load(bias, at)
                    kicked = now + load(diffusion, at) * root * load(noise, kicks + places[v])
                    slope = load(pull, at) + (eps - a * now)
                    if tables is not None:
                        slope = slope + load(forces, at)
                    guess = kicked + h * slope
                    store(y, at, kicked + h / 2 * (slope + (eps - a * guess)) if heun else guess)
                    if tables is not None:
                        store(guesses, at, guess)
                    else:
                        store(squashed, at, tanh(guess))
                if tables is not None:
                    evaluate(squashed, forces, tables, tiled, guesses, length)
                if heun:
                    multiply(pull, starts, columns, values, squashed, lanes)
                    for at in range(0, length, LANES):
                        after = load(y, at) + h / 2 * load(pull, at)
                        if tables is not None:
                            after = after + h / 2 * load(forces, at)
                        else:
                            store(squashed, at, tanh(after))
                        store(y, at, after)
                    if tables is not None:
                        evaluate(squashed, forces, tables, tiled, y, length)
                if step >= counted:
                    for at in range(0, length, LANES):
                        now = load(y, at)
                        slot = min(max(now * load(scale, at) + load(offset, at), 0), top)
                        store(pull, at, slot + min(max(now * 1e30, 0), 1))
                    for k in range(np.uint64(live * size)):
                        entry = entries[k]
                        histogram[k * width + np.uint32(pull[entry])] += h
                        if y[entry] * wells[k] <= 0 and abs(y[entry]) >= threshold[entry]:
                            switches[k] += wells[k] != 0
                            wells[k] = 1 if y[entry] > 0 else -1
                kicks += size * live
                step += 1
            if step == ends[interval]:
                if len(out):
                    _scatter(out[interval - skipped], y, path, live, lanes)
                interval += 1
        _scatter(state, y, path, live, lanes)


@kernel
def follow_wells(
    y: np.ndarray, threshold: float, wells: np.ndarray, ages: np.ndarray, stays: np.ndarray
) -> None:
    """Replace `y`, (samples, paths), by the well that each path last reached: -1 or +1.

    `wells` and `ages`, (paths,), carry that well and the samples since the last switch from one
    call to the next. An age is negative until a first switch. Each whole stay adds one to `stays`
    at its length in samples, or in the last place if it is longer.
    """
    for k in range(len(y)):
        for path in range(y.shape[1]):
            ages[path] += 1
            if y[k, path] * wells[path] <= -threshold:
                if ages[path] > 0:
                    stays[min(ages[path], len(stays) - 1)] += 1
                wells[path], ages[path] = -wells[path], 0
            y[k, path] = wells[path]


# `advance_tiles(tiles, work, ...)` spreads `advance` over threads, as `run_split` describes.
advance_tiles = functools.partial(run_split, advance)
