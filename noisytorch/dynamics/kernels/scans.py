"""Scans of a sampled drift, one element at a time: where it holds the state, and how steeply.

`force` and `transfer` are samples shaped (columns, points), with one column for all elements or
one for each.
"""

import numpy as np

from noisytorch._kernels.jit import kernel

# The depths, in nats of density, at which the core and the whole of the likely range end.
CORE, TAIL = 2.0, 30.0
# A periodic force has wells without end. Its range is a guess, which a run widens as it needs.
_MAX_WELLS, _GUESS = 12, 16.0


@kernel
def scan_outward(
    y: np.ndarray,
    force: np.ndarray,
    transfer: np.ndarray,
    decay: np.ndarray,
    own: np.ndarray,
    push: np.ndarray,
    variance: np.ndarray,
    noise: float,
) -> np.ndarray:
    """Follow each element's drift, plus its `push`, along increasing `y` from just above zero.

    The noise has a variance of `variance + (noise * own * transfer)^2`. The result is
    (6, elements): the first and the last well, the ends of the core and of the tail, the largest
    |transfer| in the core, and 1 if the drift holds the state within the tail.
    """
    out, drift = np.zeros((6, len(decay))), np.empty(len(y))
    for i in range(len(decay)):
        f, t = force[i % len(force)], transfer[i % len(transfer)]
        for k in range(len(y)):
            drift[k] = f[k] + own[i] * t[k] - decay[i] * y[k] + push[i]
        first = last = 0.0
        wells, start = 0, 0 if drift[0] <= 0 else len(y)
        for k in range(1, len(y)):
            if drift[k - 1] > 0 and not drift[k] > 0:
                share = drift[k - 1] / (drift[k - 1] - drift[k])
                last = y[k - 1] + (y[k] - y[k - 1]) * (share if share > 0 else 0)
                first, wells, start = first or last, wells + 1, k
        core = tail = max(_GUESS, 4 * first)
        if wells > _MAX_WELLS:
            last, start = first, len(y)
        depth, before, held = 0.0, last, False
        for k in range(start, len(y) - 1):
            if not drift[k] <= 0:  # A barrier with nothing beyond it, or the function's last value.
                tail, core = y[k], core if depth >= CORE else y[k]
                break
            spread = variance[i] + (noise * own[i] * t[k]) ** 2 + 1e-300
            earlier = drift[k - 1] if k > start else 0.0
            deeper = depth - (earlier + drift[k]) * (y[k] - before) / spread
            core = y[k] if depth < CORE <= deeper else core
            depth, before = deeper, y[k]
            if depth >= TAIL:
                tail, held = y[k + 1], True
                break
        largest = 0.0
        for k in range(len(y)):
            if y[k] <= core and abs(t[k]) > largest:
                largest = abs(t[k])
        for row, value in enumerate((first, last, core, max(core, tail), largest, 1.0 * held)):
            out[row, i] = value
    return out


@kernel
def steepest(
    force: np.ndarray,
    transfer: np.ndarray,
    column: np.ndarray,
    cells: np.ndarray,
    decay: np.ndarray,
    own: np.ndarray,
) -> np.ndarray:
    """Search each element's `column` of slopes, over so many `cells` below and above the middle.

    The result is (8, elements): the largest -drift' and drift'; then drift' at zero, where
    transfer' is lowest and where it is highest; then transfer' at those three places.
    """
    out, middle = np.zeros((8, len(decay))), force.shape[1] // 2
    for i in range(len(decay)):
        f, t = force[column[i]], transfer[column[i]]
        lowest = highest = centre = (t[middle - 1] + t[middle]) / 2
        out[2:5, i] = (f[middle - 1] + f[middle]) / 2 + own[i] * centre - decay[i]
        restoring = growing = 0.0
        for k in range(middle - cells[0, i], middle + cells[1, i]):
            slope = f[k] + own[i] * t[k] - decay[i]
            restoring, growing = max(restoring, -slope), max(growing, slope)
            # The margin keeps rounding from picking a place on a straight line.
            if t[k] < lowest - 1e-3 * abs(lowest):
                lowest, out[3, i] = t[k], slope
            if t[k] > highest + 1e-3 * abs(highest):
                highest, out[4, i] = t[k], slope
        out[0, i], out[1, i] = restoring, growing
        out[5, i], out[6, i], out[7, i] = centre, lowest, highest
    return out
