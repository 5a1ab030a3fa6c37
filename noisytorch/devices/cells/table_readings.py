"""Check a bench's readings of cells, and sort them by age and by level."""

import math
from datetime import timedelta
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._display import duration

FEWEST_READINGS = 20
_READINGS_PER_LEVEL = 200
_MOST_LEVELS = _MOST_AGES = 16
_SAME_AGE = 1.25  # Readings within this factor of each other count as one age.
_FEWEST_LEVELS, _FARTHEST = 3, 0.3  # The latter is from a weight to the nearest level.
_LEAST_KEPT, _MOST_KEPT = 0.2, 2.0  # Of its target, that a typical cell holds at its first reading.
_LEAST_CORRELATION = 0.3  # Between the targets and those readings.

Column = ArrayLike | Tensor


class Readings(NamedTuple):
    """One row for each reading. Levels and errors are fractions of the full scale.

    Attributes:
        cells: A number for each programming of a cell. Without ids, each reading has its own.
    """

    levels: np.ndarray
    errors: np.ndarray
    seconds: np.ndarray
    cells: np.ndarray

    def rows(self, chosen: np.ndarray) -> "Readings":
        """Return some of them."""
        return Readings(*(column[chosen] for column in self))

    def line(self, levels: np.ndarray | float) -> np.ndarray:
        """Return the straight line that fits the errors best, at some levels."""
        offsets = self.levels - self.levels.mean()
        slope = offsets @ self.errors / (offsets @ offsets) if np.ptp(self.levels) else 0.0
        return self.errors.mean() + slope * (levels - self.levels.mean())

    def scatter(self) -> np.ndarray:
        """Return what that line leaves of the errors."""
        return self.errors - self.line(self.levels)

    def cross_zero(self) -> bool:
        """Whether the lowest levels read below 0 more often than a meter's noise would explain."""
        lowest = self.rows(self.levels <= np.quantile(self.levels, 0.02))
        return bool((lowest.levels + lowest.errors < 0).mean() > 0.1)


def readings_by_age(
    programmed: Column,
    read: Column,
    ages: Column | None,
    cell_ids: Column | None,
    full_scale: float,
) -> list[Readings]:
    """Return the readings of each age, or raise unless a table can be made of them."""
    aim, found = _numbers("programmed", programmed), _numbers("read", read)
    seconds = _numbers("ages", 0.0 if ages is None else ages)
    seconds = np.full_like(aim, seconds[0]) if len(seconds) == 1 else seconds
    ids = None if cell_ids is None else _column("cell_ids", cell_ids)
    columns = {"programmed": aim, "read": found, "ages": seconds, "cell_ids": ids}
    sizes = {name: len(column) for name, column in columns.items() if column is not None}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The columns must be equally long, but their lengths are {sizes}.")
    if len(aim) < FEWEST_READINGS or (seconds < 0).any():
        raise ValueError(f"A table needs {FEWEST_READINGS} readings, at ages of 0 or more.")
    if not 0.05 < abs(aim).max() / full_scale < 3:
        raise ValueError(
            f"The largest programmed value is {abs(aim).max():.3g}, which is far from "
            f"full_scale={full_scale:.3g}. Give both in the same unit."
        )
    cells = np.arange(len(aim)) if ids is None else _programmings(ids, aim)
    has_both_signs = min(aim.max(), -aim.min()) >= (1 - _FARTHEST) * full_scale
    if not has_both_signs:
        aim, found = abs(aim), np.where(aim < 0, -found, found)
    readings = Readings(aim / full_scale, (found - aim) / full_scale, seconds, cells)
    groups = [readings.rows(rows) for rows in _by_age(seconds)]
    for group in groups:
        _check_levels(group, -1.0 if has_both_signs else 0.0)
    _check_units(groups[0])
    return groups


def clock(seconds: ArrayLike) -> np.ndarray:
    """Return the scale of time on which cells change evenly."""
    return np.log(np.add(seconds, 1e-3))


def by_level(levels: np.ndarray) -> list[np.ndarray]:
    """Return a mask for the rows of each level. Levels that are spread out share stretches."""
    signs = 2 if levels.min() < 0 else 1
    most = _MOST_LEVELS * signs
    count = min(max(len(levels) // _READINGS_PER_LEVEL, signs), most)
    edges = np.unique(np.quantile(levels, np.arange(1, count) / count, method="higher"))
    if len(distinct := np.unique(levels)) <= min(len(levels) // FEWEST_READINGS, 2 * most):
        edges = distinct
    bins = np.searchsorted(edges, levels, side="right")
    return [bins == number for number in np.unique(bins)]


def _column(name: str, values: Column) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    column = np.atleast_1d(np.squeeze(np.asarray(values)))
    if column.ndim != 1:
        raise ValueError(f"{name} must be one flat column, but has the shape {column.shape}.")
    return column


def _numbers(name: str, values: Column) -> np.ndarray:
    column = _column(name, values.total_seconds() if isinstance(values, timedelta) else values)
    column = column / np.timedelta64(1, "s") if column.dtype.kind == "m" else column
    try:
        column = column.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers alone ({error}).") from None
    if missing := int((~np.isfinite(column)).sum()):
        raise ValueError(f"{name} has {missing} missing or infinite values. Drop those rows.")
    return column


def _programmings(ids: np.ndarray, aim: np.ndarray) -> np.ndarray:
    """A cell that is programmed again, to another level, starts afresh."""
    if missing := int((ids != ids).sum()):
        raise ValueError(f"cell_ids has {missing} missing values. Drop those rows.")
    columns = ids.astype(str) if ids.dtype == object else ids, aim
    cells, levels = (np.unique(column, return_inverse=True)[1] for column in columns)
    return cells * len(aim) + levels


def _by_age(seconds: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each age. Readings that are spread over time share even stretches."""
    order = np.argsort(seconds, kind="stable")
    times = clock(seconds[order])
    width = max(math.log(_SAME_AGE), (times[-1] - times[0]) / _MOST_AGES)
    starts = np.flatnonzero(np.diff(times) > 0) + 1
    if len(starts) >= _MOST_AGES:
        starts = np.flatnonzero(np.diff((times - times[0]) // width)) + 1
    cuts = [0]
    for start in starts:
        if min(start - cuts[-1], len(seconds) - start) >= FEWEST_READINGS:
            cuts.append(int(start))
    return np.split(order, cuts[1:])


def _check_levels(readings: Readings, lowest: float) -> None:
    levels, weights = np.unique(readings.levels), np.linspace(lowest, 1, 41)
    after = np.searchsorted(levels, weights).clip(max=len(levels) - 1)
    distances = abs(levels[[after, (after - 1).clip(0)]] - weights).min(0)
    when = f" at an age of {duration(age)}" if (age := np.median(readings.seconds)) else ""
    if len(levels) < _FEWEST_LEVELS or distances.max() > _FARTHEST + 1e-6:
        raise ValueError(
            f"The readings{when} have {len(levels)} programmed levels, and none near "
            f"{weights[distances.argmax()]:.0%} of full_scale, so they cannot tell what cells hold "
            f"there. Measure at least {_FEWEST_LEVELS} levels, with one within {_FARTHEST:.0%} of "
            "full_scale of every weight. For a cell with only two states, write a CellModel."
        )


def _check_units(first: Readings) -> None:
    aim, found = first.levels, first.levels + first.errors
    large = abs(aim) >= np.median(abs(aim[aim != 0]))
    kept = np.median(abs(found[large] / aim[large]))
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in (aim, found)])
    if not _LEAST_KEPT < kept < _MOST_KEPT:
        problem = f"is typically {kept:.3g} times programmed"
    elif not (ranks[1].any() and np.corrcoef(ranks).min() > _LEAST_CORRELATION):
        problem = "does not rise with programmed"
    else:
        return
    raise ValueError(
        f"read {problem}. Give both in the same unit of conductance, in the same order and with "
        "the same signs. For readings in ohms, pass their reciprocal."
    )
