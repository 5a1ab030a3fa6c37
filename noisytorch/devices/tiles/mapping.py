"""How a matrix lies on its tiles. None of this changes the ideal product."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from noisytorch._compat import without_transforms
from noisytorch.devices.tiles.grid import Grid
from noisytorch.noise.tensors import constant_like

_DENSE = 64  # Up to this size, one matrix product simulates a Hadamard transform soonest.


@dataclass(frozen=True, eq=False)
class Mapping:
    """What `precondition` chose. It holds nothing about tiles, so it serves any design.

    Attributes:
        centre: Is taken from the inputs, shaped (groups, inputs). Its product joins the bias.
        factor: Then multiplies the inputs and divides their weights, in the same shape.
        rotates: Whether a Hadamard transform then mixes the rows of each tile.
        undoes_wires: Whether cells are programmed higher by what the wires will lose.
    """

    centre: Tensor
    factor: Tensor
    rotates: bool = False
    undoes_wires: bool = False

    def like(self, other: Tensor) -> "Mapping":
        """Return it with the dtype and device of a tensor."""
        centre, factor = (constant_like(part, other) for part in (self.centre, self.factor))
        return replace(self, centre=centre, factor=factor)

    def block(self, grid: Grid) -> int:
        """Return the number of rows that are mixed together: a power of two."""
        return grid.rows & -grid.rows if self.rotates else 1

    def _turned(self, values: Tensor, grid: Grid) -> Tensor:
        return hadamard(grid.cut_inputs(values), self.block(grid))


def mapped_inputs(signal: Tensor, mapping: Mapping | None, grid: Grid) -> Tensor:
    """Take (count, groups, inputs) to what drives the tiles, (bands, 1, count, rows)."""
    if mapping is None:
        return grid.cut_inputs(signal).transpose(0, 1)[:, None]
    return mapping._turned((signal - mapping.centre) * mapping.factor, grid).transpose(0, 1)[
        :, None
    ]


def mapped_weights(weight: Tensor, mapping: Mapping | None, grid: Grid) -> Tensor:
    """Take (groups, outputs, inputs) to what the tiles hold, (bands, across, rows, columns)."""
    weight = weight.transpose(0, 1)
    if mapping is None:
        return grid.cut_outputs(grid.cut_inputs(weight))
    return grid.cut_outputs(mapping._turned(weight / mapping.factor, grid))


def unmapped_inputs(values: Tensor, mapping: Mapping | None, grid: Grid) -> Tensor:
    """Undo the rotation and the cut, from (count, bands, rows) to (count, groups, inputs)."""
    values = hadamard(values, mapping.block(grid) if mapping else 1)
    return values.reshape(len(values), grid.groups, grid.down * grid.rows)[..., : grid.inputs]


def unmapped_weights(cells: Tensor, mapping: Mapping | None, grid: Grid) -> Tensor:
    """Take the cells of all tiles, in the weights' units, back to (groups, outputs, inputs)."""
    weight = unmapped_inputs(grid.joined(cells), mapping, grid)
    return (weight if mapping is None else weight * mapping.factor).transpose(0, 1)


def centre_bias(weight: Tensor, mapping: Mapping | None) -> Tensor | None:
    """Return the digital bias that makes up for centring, shaped (groups * outputs,)."""
    return None if mapping is None else (weight @ mapping.centre[..., None]).flatten()


def hadamard(values: Tensor, block: int) -> Tensor:
    """Mix each block of the last dimension. The transform is orthogonal, and its own inverse."""
    if block == 1:
        return values
    span = min(block, _DENSE)
    mixed = values.reshape(-1, span) @ _sylvester(span, block, values.dtype, values.device)
    while span < block:
        first, second = mixed.reshape(-1, 2, span).unbind(1)
        mixed, span = torch.stack([first + second, first - second], 1), 2 * span
    return mixed.reshape(values.shape)


@functools.lru_cache(maxsize=256)
def _sylvester(size: int, block: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() * block**-0.5 for j in range(size)] for i in range(size)]
    with torch.inference_mode(False), without_transforms():
        return torch.tensor(signs, dtype=dtype, device=device)
