"""What the wires of a tile leave of each cell's conductance.

With linear cells the circuit is one fixed matrix. Each wire is a ladder, whose voltage at each cell
follows from the admittance that lies beyond it. By reciprocity, a column passes on the share of a
cell's current that it would pass on of a voltage. The ladders give the path through one cell. A
row's driver adds its resistance to the first rung.

Current also sneaks through three cells: into a column, back onto another row, and into a second
column. That is 2.5% of the output at a loss of 35%, if weights and inputs are positive. A large
array with a light load averages over the middle cell, so its mean conductance serves. In any other,
`sneak` follows that current.
"""

import math

import torch
from torch import Tensor

from noisytorch._compat import largest
from noisytorch._launcher import (
    kernels_for,
)
from noisytorch.devices.tiles.crossbar import Wires
from noisytorch.devices.tiles.sneak import Wire, sneak_currents

DAMPING = 0.7  # Fitted to nodal solves: how the sneak current falls with the cells' mean voltage.
_SMALL = 48  # Rows or columns.
_NEGLIGIBLE = 0.004  # The product of the two kinds of wire's `losses`.
_HEAVY = 0.3  # The share of the cells' current that the wires lose.


def losses(wires: Wires, rows: int, columns: int, floor: float = 0.0) -> tuple[float, float]:
    """Guess the share that rows and columns lose, where an idle device conducts `floor`."""
    load = wires.conductance * (0.15 + floor) / 3
    return (wires.row * columns + 3 * wires.driver) * columns * load, wires.column * rows**2 * load


def through_wires(plus: Tensor, minus: Tensor, wires: Wires) -> Tensor:
    """Return the weights that two arrays apply, from conductances shaped (..., rows, columns)."""
    shape = plus.shape[-2:]
    is_small = min(shape) <= _SMALL and math.prod(losses(wires, *shape)) > _NEGLIGIBLE
    if not is_small:
        weights, loss = estimated(plus, minus, wires)
        if not (_can_sneak(wires) and largest(loss) > _HEAVY):
            return weights
    cells, along, down = (x.flatten(0, -3) for x in _ladders(plus, minus, wires))
    effective = cells * along * down + sneak_currents(cells, along, down, *_resistances(wires))
    return _difference(effective.view(2, *plus.shape))


def estimated(plus: Tensor, minus: Tensor, wires: Wires) -> tuple[Tensor, Tensor]:
    """Do that as for a light load, and also return the share of current that each array loses.

    That share is left at 0 if one kind of wire is perfect, since no current can sneak then.
    """
    if kernels := kernels_for(plus, minus):
        row, column = _resistances(wires)
        return kernels.solve_wires(plus, minus, *row, column.segment, DAMPING)
    return plain_estimate(plus, minus, wires)


def plain_estimate(plus: Tensor, minus: Tensor, wires: Wires) -> tuple[Tensor, Tensor]:
    """Do `estimated` in torch."""
    cells, along, down = _ladders(plus, minus, wires)
    effective, load = cells * along * down, cells.mean((-2, -1), True)
    if not _can_sneak(wires):
        return _difference(effective), torch.zeros_like(load[..., 0, 0])
    loss = (load - effective.mean((-2, -1), True)) / load.clamp(min=1e-30)
    middle = load * (along * down).mean((-2, -1), True) ** DAMPING
    return _difference(effective + middle * (1 - along) * (1 - down)), loss[..., 0, 0]


def _can_sneak(wires: Wires) -> bool:
    return bool((wires.row or wires.driver) and wires.column)


def _resistances(wires: Wires) -> tuple[Wire, Wire]:
    """Return those of a row and of a column."""
    unit = wires.conductance
    return Wire(wires.row * unit, wires.driver * unit), Wire(wires.column * unit, 0.0)


def _ladders(plus: Tensor, minus: Tensor, wires: Wires) -> tuple[Tensor, Tensor, Tensor]:
    """Return both arrays, and the voltage at each cell along its row and down its column."""
    cells = torch.stack([plus, minus]).flip(-1)  # Both kinds of wire now start beyond their end.
    row, column = _resistances(wires)
    along = _voltages(cells, row, -1) if any(row) else cells.new_ones(())
    down = _voltages(cells, column, -2) if any(column) else cells.new_ones(())
    return cells, along, down


def _difference(effective: Tensor) -> Tensor:
    return (effective[0] - effective[1]).flip(-1)


def _voltages(cells: Tensor, wire: Wire, dim: int) -> Tensor:
    """Return the voltage at each cell of wires along `dim`, for 1 beyond their last cell."""
    admittance, ratios = cells.new_zeros(()), []
    for left, leak in enumerate(cells.unbind(dim), 1 - cells.shape[dim]):
        admittance = admittance + leak
        resistance = wire.segment if left else wire.segment + wire.driver
        ratios.append(1 / (1 + resistance * admittance))
        admittance = admittance * ratios[-1]
    return torch.stack(ratios[::-1], dim).log().cumsum(dim).exp().flip(dim)
