"""The ladders of a tile's wires. `devices.tiles.wires.plain_estimate` is the plain form."""

import numpy as np
from numpy import float32

from noisytorch._kernels.jit import Real, inline, kernel

_WIRES = 16  # Row wires that are solved side by side.


@inline
def _voltages(
    out: np.ndarray, cells: np.ndarray, segment: Real, driver: Real, state: np.ndarray
) -> None:
    """Solve wires that run along dimension 0, and are driven beyond its end."""
    state[:] = 0
    for k in range(len(cells)):
        leaks, ratios = cells[k], out[k]
        resistance = segment if k < len(cells) - 1 else segment + driver
        for i in range(len(state)):
            admittance = state[i] + leaks[i]
            ratios[i] = float32(1) / (float32(1) + resistance * admittance)
            state[i] = admittance * ratios[i]
    for k in range(len(cells) - 2, -1, -1):
        nearer, voltages = out[k + 1], out[k]
        for i in range(len(state)):
            voltages[i] *= nearer[i]


@kernel
def solve_wires(
    start: int,
    stop: int,
    out: np.ndarray,
    plus: np.ndarray,
    minus: np.ndarray,
    loss: np.ndarray,
    row: float,
    driver: float,
    column: float,
    damping: float,
) -> None:
    """Write the weights that tiles `start` to `stop` apply. Arrays are (tiles, rows, columns).

    `loss`, shaped (2, tiles), takes the share of current that each of the two arrays loses.
    """
    _, rows, columns = out.shape
    shares, state = np.empty((rows, columns), float32), np.empty(columns, float32)
    resisting = rows if row or driver else 0
    across = np.ones((resisting, columns), float32)
    turned, along = np.zeros((columns, _WIRES), float32), np.empty((columns, _WIRES), float32)
    for tile in range(start, stop):
        for side in range(2):
            cells = minus[tile] if side else plus[tile]
            _voltages(shares, cells, float32(column), float32(0), state)
            for top in range(0, resisting, _WIRES):
                count = min(_WIRES, rows - top)
                for i in range(count):
                    leaks = cells[top + i]
                    for k in range(columns):
                        turned[np.uint64(columns - 1 - k), i] = leaks[k]
                _voltages(along, turned, float32(row), float32(driver), np.empty(_WIRES, float32))
                for i in range(count):
                    kept = across[top + i]
                    for k in range(columns):
                        kept[k] = along[np.uint64(columns - 1 - k), i]
            weights, leaks, down, left = (
                out[tile].ravel(),
                cells.ravel(),
                shares.ravel(),
                across.ravel(),
            )
            sign = float32(1 - 2 * side)
            if not side:
                weights[:] = 0
            if not resisting:
                for i in range(len(weights)):
                    weights[i] += sign * leaks[i] * down[i]
                continue
            load = voltage = current = float32(0)
            for i in range(len(weights)):
                share = left[i] * down[i]
                load, voltage, current = (
                    load + leaks[i],
                    voltage + share,
                    current + leaks[i] * share,
                )
            loss[side, tile] = 1 - current / load if column and load > 0 else 0
            middle = float32(load / len(weights) * (voltage / len(weights)) ** damping)
            for i in range(len(weights)):
                sneaking = middle * (float32(1) - left[i]) * (float32(1) - down[i])
                weights[i] += sign * (leaks[i] * left[i] * down[i] + sneaking)
