"""The current that reaches a column through three cells or more.

Current that enters a column raises its voltage, leaks back onto the other rows, and flows from
there into other columns. We follow it from each driven row until it settles.

The voltage along a wire is smooth, so each wire is cut into a few stretches with one node each.
Every wire and every cell keeps its own identity, which matters because real weights have structure.
A stretch of a small array is a single cell, and the result is then that of the whole circuit.

Arrays are shaped (arrays, rows, columns), and both kinds of wire start beyond their last cell. In
the subscripts, t is the array, s the driven row, b and i a stretch of rows and a row in it, and c
and j the same for columns.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from noisytorch._compat import largest

_FEWEST_STRETCHES, _MOST_STRETCHES, _STRETCHES_PER_LOAD = 16, 128, 16
_TOLERANCE, _MOST_ROUNDS = 1e-3, 60
_MOST_VALUES = 2**21  # Of the voltages that are worked on together.


class Wire(NamedTuple):
    """The resistance from cell to cell, and that of the driver, in units of a full-scale cell's."""

    segment: float
    driver: float


def sneak_currents(cells: Tensor, along: Tensor, down: Tensor, row: Wire, column: Wire) -> Tensor:
    """Return what those paths add to each weight, given the ladders' voltages at the cells."""
    rows, columns = cells.shape[-2:]
    if rows > columns:  # By reciprocity, the columns may be driven instead.
        return sneak_currents(cells.mT, down.mT, along.mT, column, row).mT
    loads = _load(cells, row), _load(cells.mT, column)
    wanted = math.ceil(_STRETCHES_PER_LOAD * math.sqrt(math.prod(loads)))
    stretches = min(max(wanted, _FEWEST_STRETCHES), _MOST_STRETCHES)
    sizes = -(-rows // stretches), -(-columns // stretches)
    returning = math.prod(load / (1 + load) for load in loads)
    padding = -columns % sizes[1], 0, -rows % sizes[0], 0  # Empty cells at the wires' far ends
    together = max(_MOST_VALUES // (rows * columns * min(stretches, rows)), 1)
    parts = (F.pad(x, padding).split(together) for x in (cells, along, down))
    solve = functools.partial(_solved, row=row, column=column, sizes=sizes, returning=returning)
    found = list(map(solve, *parts))
    return torch.cat(found)[:, -rows:, -columns:]


def _load(cells: Tensor, wire: Wire) -> float:
    """Return the largest share of its voltage that a row would lose, if no cell drew less."""
    distances = torch.arange(cells.shape[-1], 0, -1, dtype=cells.dtype, device=cells.device)
    return largest(cells.detach().abs() @ (wire.segment * distances + wire.driver))


def _solved(
    cells: Tensor,
    along: Tensor,
    down: Tensor,
    row: Wire,
    column: Wire,
    sizes: tuple[int, int],
    returning: float,
) -> Tensor:
    """`returning` is the most that comes back of a voltage, by way of a row and a column."""
    cells, along, down = (
        x.unflatten(2, (-1, sizes[1])).unflatten(1, (-1, sizes[0])) for x in (cells, along, down)
    )
    of_rows, row_drops = _impedances(cells.sum(4), row, sizes[1])
    of_columns, column_drops = _impedances(cells.sum(2).permute(0, 2, 3, 1), column, sizes[0])
    # The ladders know each cell's own place in its stretch, for the first and the last step.
    entering = cells * along * (1 - down) / column_drops.permute(0, 3, 1, 2)[:, :, None]
    leaving = cells * down * (1 - along) / row_drops[..., None]
    first = torch.einsum("tcjeb,tbscj->tcjebs", of_columns, entering).flatten(-2)

    def into_columns(by: Tensor, voltages: Tensor) -> Tensor:
        on_rows = of_rows @ torch.einsum("tbicj,tcjbs->tbics", cells, voltages)
        return torch.einsum("tbicj,tbics->tcjbs", by, on_rows)

    # Chebyshev's acceleration needs few rounds, and is linear, so gradients and vmap pass it.
    returning = min(max(returning, _TOLERANCE), 1 - _TOLERANCE)
    rounds = math.ceil(math.log(2 / _TOLERANCE) / math.acosh(2 / returning - 1))
    stride, spread, weight = 2 / (2 - returning), returning / (2 - returning), 2.0
    before, voltages = torch.zeros_like(first), stride * first
    for _ in range(min(rounds, _MOST_ROUNDS) - 1):
        weight = 1 / (1 - weight * spread**2 / 4)
        stepped = voltages.lerp(first + of_columns @ into_columns(cells, voltages), stride)
        before, voltages = voltages, before.lerp(stepped, weight)
    return into_columns(leaving, voltages).sum(3).flatten(1, 2).mT


def _impedances(leaks: Tensor, wire: Wire, size: int) -> tuple[Tensor, Tensor]:
    """Solve grounded wires whose stretches, of `size` cells each, leak this much to ground.

    Return the voltage that a current at each stretch raises at each other, and the share of its
    voltage that a driven wire has lost at each.
    """
    count = leaks.shape[-1]
    eye = torch.eye(count, dtype=leaks.dtype, device=leaks.device)
    starts = torch.arange(count - 1, -1, -1, dtype=leaks.dtype, device=leaks.device) * size
    # The mean length of wire that two cells share. In one stretch, the nearer one decides.
    shared = starts.minimum(starts[:, None]) + (size + 1) / 2 - eye * (size - 1 / size) / 6
    ohms = wire.segment * shared + wire.driver
    found = torch.linalg.inv_ex(eye + ohms * leaks[..., None, :]).inverse @ ohms
    drops = (found @ leaks[..., None])[..., 0]
    return found, drops.masked_fill(drops <= 0, 1)
