"""Share out the charge of a matrix's fixed errors, given the loss's slope against its weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from noisytorch.devices.array import CellArray
from noisytorch.devices.cells.model import CellModel
from noisytorch.devices.tiles.array import Placed
from noisytorch.devices.tiles.compensation import COMPENSATION
from noisytorch.devices.tiles.mapping import mapped_inputs, mapped_weights
from noisytorch.devices.tiles.programming import in_cells, targets
from noisytorch.noise.chip import Age, ChipDraws
from noisytorch.noise.complex_signals import as_pairs
from noisytorch.noise.precision import as_double
from noisytorch.task.blaming.errors import DISTORTION

# By cause, and by whether the error is random and so differs between copies.
Charges = dict[tuple[str, bool], float]


def _in_cells(
    cells: CellModel | None,
    age: float,
    draws: ChipDraws,
    charge: Callable[[float, ChipDraws], float],
) -> Charges:
    """Start with no draws at an age of 0, let the cells age, and turn each kind of draw on."""
    if cells is None or cells.is_zero:
        return {}

    def with_only(kinds: list[str], age: float) -> float:
        return charge(age, draws.where(lambda kind, _: kind in kinds))

    steps = {(DISTORTION, False): with_only([], 0.0)} if cells.may_distort else {}
    kinds = [COMPENSATION]  # What compensation misjudges is drift that remains.
    if age:
        steps["drift", False] = with_only(kinds, age)
    for kind in cells.fixed_kinds(age):
        kinds.append(kind)
        steps[kind, True] = with_only(kinds, age)
    earlier = [0.0, *steps.values()]
    return {cause: new - old for (cause, new), old in zip(steps.items(), earlier, strict=False)}


def of_cells(array: CellArray, weight: Tensor, name: str, slope: Tensor) -> Charges:
    """Return those of a boundless array."""

    def charge(age: float, draws: ChipDraws) -> float:
        error = array.stored(weight, name, draws, Age.of(age)).weight - weight
        return float((as_pairs(slope) * as_pairs(error)).sum())

    age, draws = array.chip.state.get().age.seconds, array.chip.draws(array.streams[name])
    return _in_cells(array.cells, age, draws, charge)


def of_tiles(placed: Placed, slope: Tensor) -> Charges:
    """Return those of a matrix on tiles. `slope` is shaped like it."""
    tiles, setup, age = placed.tiles(), placed.setup, placed.array.chip.state.get().age.seconds
    crossbar, grid = tiles.crossbar, tiles.grid
    laid = mapped_weights(placed.weight.detach(), tiles.mapping, grid).contiguous()
    # A slope maps like the inputs that it is made of.
    uncentred = tiles.mapping and replace(tiles.mapping, centre=0 * tiles.mapping.centre)
    slope = mapped_inputs(slope.transpose(0, 1), uncentred, grid)[:, 0].transpose(0, 1)
    slope = grid.cut_outputs(slope).contiguous()[:, None]

    def charge(values: Tensor, scales: Tensor) -> float:
        shape = (grid.bands, -1, *laid.shape[1:])
        felt = torch.linalg.vecdot(slope, values.view(shape), dim=-2).view_as(scales) * scales
        return float(as_double(felt).sum())

    found: Charges = {}
    ideal = last = float(as_double((slope[:, 0] * laid).sum(-2)).sum())
    unwired = replace(crossbar, wires=None)
    steps = [("weight clipping", replace(unwired, weight_bits=None, slices=1))] * bool(setup.clip)
    for cause, design in steps + [("weight rounding", unwired)] * bool(crossbar.weight_bits):
        found[cause, False], last = (now := charge(*targets(laid, design, setup))) - last, now
    aim = targets(laid, crossbar, setup)
    exact, start = replace(tiles, crossbar=unwired, **aim._asdict()), charge(*aim)

    def of_cells_alone(age: float, draws: ChipDraws) -> float:
        held = in_cells(exact, age, draws)
        return charge(held.values, held.scales) - start

    found |= _in_cells(crossbar.cells, age, placed.draws(), of_cells_alone)
    if crossbar.wires:
        found["wires", False] = charge(tiles.values, tiles.scales) - ideal - sum(found.values())
    return found
