"""Cells whose errors come from measurements."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisytorch._checks import check_positive
from noisytorch._display import duration
from noisytorch.devices.cells.model import CellDraw, CellModel
from noisytorch.noise.constants import constant_like
from noisytorch.running.reports import (
    Figure,
    new_figure,
)

_SCORES = np.linspace(-4, 4, 65)  # The standard normals at whose quantiles errors are kept.
_FEWEST_READINGS, _READINGS_PER_LEVEL = 20, 200
_MOST_LEVELS = _MOST_AGES = 16
_SAME_AGE = 1.25  # Readings within this factor of each other count as one age.


@dataclass(frozen=True, repr=False)
class CellTable(CellModel):
    """The quantiles of a cell's error at several levels and ages. Make one with `fit`.

    It acts on |w| and keeps the sign. Each cell stays at its own quantile, the kind `spread`.
    Between entries the table is a straight line in the level and in the logarithm of the age.
    Before its first age it is as at that age, and after its last it raises.

    Attributes:
        ages: In seconds, ascending.
        oldest: The latest age that was measured.
        levels: For each age, the programmed levels as fractions of the full scale, ascending.
        errors: For each age and level, the quantiles in that unit.
    """

    ages: tuple[float, ...]
    oldest: float
    levels: tuple[tuple[float, ...], ...]
    errors: tuple[tuple[tuple[float, ...], ...], ...]

    is_elementwise = True

    @classmethod
    def fit(cls, programmed: Any, read: Any, ages: Any = None, *, full_scale: float) -> "CellTable":
        """Make a table from measurements, with one row for each reading.

        Args:
            programmed: What each cell was meant to hold: a list, array or data frame's column.
            read: What it was found to hold, in the same unit.
            ages: Seconds from programming to the reading. Without them the table is for age 0.
            full_scale: The value, in that unit, that holds the largest weight.
        """
        full_scale = check_positive("full_scale", full_scale)
        aim, found = _column("programmed", programmed), _column("read", read)
        times = np.zeros_like(aim) if ages is None else _column("ages", ages)
        if not len(aim) == len(found) == len(times):
            sizes = f"{len(aim)}, {len(found)} and {len(times)}"
            raise ValueError(
                f"programmed, read and ages must be equally long, but have {sizes} rows."
            )
        if len(aim) < _FEWEST_READINGS or (times < 0).any():
            raise ValueError(f"A table needs {_FEWEST_READINGS} readings, at ages of 0 or more.")
        level, error = abs(aim) / full_scale, np.where(aim < 0, -1, 1) * (found - aim) / full_scale
        if not 0.05 < level.max() < 3:
            raise ValueError(
                f"The largest programmed value is {abs(aim).max():.3g}, which is far from "
                f"full_scale={full_scale:.3g}. Give both in the same unit."
            )
        groups = _by_age(times)
        tables = [_by_level(level[rows], error[rows]) for rows in groups]
        typical = tuple(float(np.median(times[rows])) for rows in groups)
        return cls(typical, float(times.max()), *zip(*tables, strict=True))

    def apply(self, weight: Tensor, age: float, draw: CellDraw) -> Tensor:
        if age > self.oldest * (1 + 1e-9):
            raise ValueError(
                f"This CellTable was measured up to an age of {duration(self.oldest)}, so it "
                f"cannot tell what cells hold at {duration(age)}. Ask for an earlier age, or "
                "fit it to later readings with ages=."
            )
        place = np.interp(_clock(age), _clock(np.array(self.ages)), np.arange(len(self.ages)))
        level, score = weight.abs(), draw("spread")
        error = self._error(int(place), level, score)
        if share := place % 1:
            error = error.lerp(self._error(int(place) + 1, level, score), share)
        return weight.sign() * (level + error).clamp(min=0)

    def _error(self, index: int, level: Tensor, score: Tensor) -> Tensor:
        table = constant_like(self._on_even_levels[index], level)
        rows, columns = table.shape
        across = (score - _SCORES[0]) / (_SCORES[1] - _SCORES[0])
        across, down = across.clamp(0, columns - 1), level.clamp(max=1) * (rows - 1)
        row, column = (
            x.detach().nan_to_num(0).floor().clamp(max=n - 2)
            for x, n in ((down, rows), (across, columns))
        )
        first, flat = (row * columns + column).long(), table.flatten()
        low, high = (
            flat[at].lerp(flat[at + 1], across - column) for at in (first, first + columns)
        )
        return low.lerp(high, down - row)

    @functools.cached_property
    def _on_even_levels(self) -> list[Tensor]:
        even = np.linspace(0, 1, 129)
        tables = (
            np.stack([np.interp(even, levels, column) for column in np.array(errors).T], 1)
            for levels, errors in zip(self.levels, self.errors, strict=True)
        )
        with torch.inference_mode(False):
            return [torch.from_numpy(table) for table in tables]

    def plot(self) -> Figure:
        """Draw the error against the level, and its tails, at each age. Return the figure."""
        from matplotlib import pyplot as plt

        figure, (by_level, tails) = new_figure((9, 3.5), panels=2)
        colours = plt.get_cmap("viridis")(np.linspace(0, 0.9, len(self.ages)))
        marks = np.searchsorted(_SCORES, [-1, 0, 1])
        for age, levels, own, colour in zip(
            self.ages, self.levels, self.errors, colours, strict=True
        ):
            errors = 100 * np.array(own)
            low, median, high = errors[:, marks].T
            by_level.plot(levels, median, "o-", color=colour, markersize=3, label=duration(age))
            by_level.fill_between(levels, low, high, color=colour, alpha=0.15, linewidth=0)
            tails.plot(_SCORES, errors.mean(0), color=colour)
        by_level.set(xlabel="Programmed level / full scale", title="Median, and the middle 68%")
        tails.set(xlabel="Quantile, as a standard normal", title="Tails: a Gaussian is straight")
        by_level.set_ylabel("Error (% of full scale)")
        tails.legend(*by_level.get_legend_handles_labels(), title="Age", fontsize="small")
        return figure

    def __repr__(self) -> str:
        return f"CellTable(ages={len(self.ages)}, up to {duration(self.oldest)})"


def _column(name: str, values: Any) -> np.ndarray:
    values = values.detach().cpu().double() if isinstance(values, Tensor) else values
    values = np.asarray(values)
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    try:
        column = np.squeeze(values.astype(float))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers alone ({error}).") from None
    if column.ndim != 1:
        raise ValueError(f"{name} must be one flat column, but has the shape {values.shape}.")
    if missing := int((~np.isfinite(column)).sum()):
        raise ValueError(f"{name} has {missing} missing or infinite values. Drop those rows.")
    return column


def _clock(seconds: Any) -> Any:
    return np.log(seconds + 1e-3)


def _by_age(times: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each age. Readings that are spread over time share even stretches."""
    order = np.argsort(times, kind="stable")
    clock = _clock(times[order])
    width = max(math.log(_SAME_AGE), (clock[-1] - clock[0]) / _MOST_AGES)
    starts = np.flatnonzero(np.diff(clock) > 0) + 1
    if len(starts) >= _MOST_AGES:
        starts = np.flatnonzero(np.diff((clock - clock[0]) // width)) + 1
    cuts = [0]
    for start in starts:
        if min(start - cuts[-1], len(times) - start) >= _FEWEST_READINGS:
            cuts.append(int(start))
    return np.split(order, cuts[1:])


def _by_level(level: np.ndarray, error: np.ndarray) -> tuple[Any, Any]:
    count = min(max(len(level) // _READINGS_PER_LEVEL, 1), _MOST_LEVELS)
    edges = np.unique(np.quantile(level, np.arange(1, count) / count, method="higher"))
    if len(distinct := np.unique(level)) <= min(len(level) // _FEWEST_READINGS, 2 * _MOST_LEVELS):
        edges = distinct
    bins = np.searchsorted(edges, level, side="right")
    chances = [(1 + math.erf(score / math.sqrt(2))) / 2 for score in _SCORES]
    parts = [bins == number for number in np.unique(bins)]
    errors = (np.quantile(error[rows], chances, method="hazen").round(7) for rows in parts)
    return tuple(float(level[rows].mean()) for rows in parts), tuple(
        tuple(e.tolist()) for e in errors
    )
