"""The stationary law of a Markov chain whose rates span more than a float can."""

import math

import numpy as np

from noisytorch._kernels.jit import inline, kernel


@inline
def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high + math.log1p(math.exp(low - high)) if low > high - 37 else high


@kernel
def remove_state(rates: np.ndarray, fastest: np.ndarray, order: np.ndarray, count: int) -> float:
    """Remove the shortest-lived of the first `count` states, and reroute the flow through it.

    This is one step of Grassmann, Taksar and Heyman's elimination, in logs. `rates` is a matrix
    of log rates, `fastest` its row maxima (roughly), and `order` names its rows. The state moves
    to place `count - 1`, and its column is divided by its exit rate, whose log is returned.
    """
    last, pivot = count - 1, 0
    for i in range(count):
        pivot = i if fastest[i] > fastest[pivot] else pivot
    order[pivot], order[last] = order[last], order[pivot]
    fastest[pivot] = fastest[last]
    for i in range(len(rates)):
        rates[pivot, i], rates[last, i] = rates[last, i], rates[pivot, i]
    for i in range(count):
        rates[i, pivot], rates[i, last] = rates[i, last], rates[i, pivot]

    source, exits = rates[last], np.empty(last, np.uint32)
    used, total = 0, -np.inf
    for i in range(last):
        if source[i] > -np.inf:
            exits[used], used, total = i, used + 1, _log_add(total, source[i])
    for i in range(last):
        row, inflow = rates[i], rates[i, last]
        row[last] = share = inflow - total
        if share > -np.inf:
            for k in range(used):
                j = exits[k]
                if share + source[j] > row[j] - 37:
                    row[j] = _log_add(row[j], share + source[j])
            row[i] = -np.inf
            if inflow >= fastest[i]:
                fastest[i] = -np.inf
                for k in range(last):
                    fastest[i] = max(fastest[i], row[k])
    return total
