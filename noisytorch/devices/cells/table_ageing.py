"""How well cells keep their rank among the others as they age.

A cell has a standard normal, its score, at each measured age, and its error is the table's quantile
at that score. We choose the scores' correlations so that the errors get the measured ones. The two
differ where tails are heavy, and it is the errors that a layer's output feels.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from noisytorch._display import duration
from noisytorch.devices.cells.table_readings import FEWEST_READINGS, Readings, by_level

_TRIED = np.linspace(-0.99, 0.99, 199)


def score_correlations(
    groups: Sequence[Readings], quantiles: Sequence[np.ndarray], scores: np.ndarray
) -> np.ndarray:
    """Return the correlations between all ages.

    Args:
        groups: The readings of each age, with their cells.
        quantiles: For each age, the errors at some typical levels and at `scores`.
        scores: Evenly spaced standard normals.
    """
    chances, scatters = _joint_chances(scores), [_scatter(group) for group in groups]
    found = np.where(np.eye(len(groups)), 1.0, np.nan)
    for a, b in itertools.combinations(range(len(groups)), 2):
        _, own, other = np.intersect1d(groups[a].cells, groups[b].cells, return_indices=True)
        if len(own) >= FEWEST_READINGS:
            pair = scatters[a][own], scatters[b][other]
            found[a, b] = found[b, a] = _matching(pair, quantiles[a], quantiles[b], chances)
    for by in range(len(groups)):  # Two ages that share no cells go by one that both share.
        found = np.where(np.isnan(found), np.outer(found[by], found[by]), found)
    if len(apart := np.argwhere(np.isnan(found))):
        first, second = (duration(np.median(groups[at].seconds)) for at in apart[0])
        raise ValueError(
            f"cell_ids has fewer than {FEWEST_READINGS} cells that link the ages of {first} and "
            f"{second}. A cell needs the same id and programmed value at each of its readings. If "
            "no cell was read twice, leave cell_ids out."
        )
    # Pairs are measured on different cells, so together they may be slightly impossible.
    values, vectors = np.linalg.eigh(found)
    found = vectors * values.clip(1e-4) @ vectors.T
    return found / np.sqrt(np.outer(found.diagonal(), found.diagonal()))


def _scatter(readings: Readings) -> np.ndarray:
    """Return each error, less the mean at its level."""
    found = np.empty_like(readings.errors)
    for rows in by_level(readings.levels):
        found[rows] = readings.rows(rows).scatter()
    return found


def _joint_chances(scores: np.ndarray) -> np.ndarray:
    """Return the chance of each pair of scores, at each of the correlations that are tried."""
    x, y, rho = scores[:, None], scores, _TRIED[:, None, None]
    density = np.exp(-(x**2 - 2 * rho * x * y + y**2) / (2 * (1 - rho**2)))
    return density / density.sum((1, 2), keepdims=True)


def _matching(
    pair: tuple[np.ndarray, np.ndarray], first: np.ndarray, second: np.ndarray, chances: np.ndarray
) -> float:
    """Return the correlation of scores that gives two tables' errors the correlation of `pair`."""
    alone = chances[len(_TRIED) // 2].sum(0)
    first, second = (table - (table @ alone)[:, None] for table in (first, second))
    spreads = [np.sqrt((table**2 @ alone).sum()) for table in (first, second)]
    if min(*spreads, pair[0].std(), pair[1].std()) < 1e-7:  # Such cells have no rank to keep.
        return 0.0
    reached = np.tensordot(chances, first.T @ second) / (spreads[0] * spreads[1])
    return float(np.interp(np.corrcoef(pair)[0, 1], [-1, *reached, 1], [-1, *_TRIED, 1]))
