"""The tables of bits that a gate should compute."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.dynamics.checks import as_double
from noisytorch.dynamics.ports import as_bits

MAX_INPUTS = 16
# Input bits to output bits, as a dict or as pairs. A key is a tuple, or one bit.
BitTable = (
    Mapping[tuple[int, ...], ArrayLike] | Mapping[int, ArrayLike] | Iterable[Sequence[ArrayLike]]
)


def all_bits(count: int) -> Tensor:
    """Return every row of `count` bits, (2^count, count), counting up in binary."""
    if count > MAX_INPUTS:
        raise ValueError(f"{count} inputs are too many to list; the limit is {MAX_INPUTS}.")
    return torch.tensor(list(itertools.product((False, True), repeat=count)))


def read_table(table: BitTable) -> tuple[Tensor, Tensor]:
    """Return a table's distinct rows as bits: (rows, inputs) and (rows, outputs).

    `table` maps input bits to output bits, as a dict or as a list of pairs.
    """
    try:
        rows = table.items() if isinstance(table, Mapping) else table
        pairs = [(np.atleast_1d(left), np.atleast_1d(right)) for left, right in rows]
        sides = np.stack([pair[0] for pair in pairs]), np.stack([pair[1] for pair in pairs])
        if any(side.ndim != 2 or not side.size for side in sides):
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(
            "table must map input bits to output bits, with as many in every row: a dict such as "
            "{(0, 1): 1, (1, 1): 0}, or a list of such pairs."
        ) from None
    given = as_bits("The table's inputs", sides[0]).int().tolist()
    wanted = as_bits("The table's outputs", sides[1]).int().tolist()
    first: dict[tuple[int, ...], int] = {}
    for row, bits in enumerate(given):
        if wanted[earlier := first.setdefault(tuple(bits), row)] != wanted[row]:
            raise ValueError(
                f"Rows {earlier} and {row} of the table contradict each other: the inputs {bits} "
                f"give both {wanted[earlier]} and {wanted[row]}. Remove one of them."
            )
    kept = list(first.values())
    return torch.tensor(given)[kept].bool(), torch.tensor(wanted)[kept].bool()


def static_xor(x: ArrayLike, y: ArrayLike, beta: float = 5.0) -> Tensor:
    """The static XOR: near +1 for inputs (+1, -1) or (-1, +1), and near -1 for equal ones.

    This is Eq. 15 of de la Houssaye et al. with its missing offset of -1. `x` and `y` broadcast,
    and `beta` sets the sharpness.
    """
    total = as_double("x", x) + as_double("y", y)
    return torch.tanh(beta * (1 + total)) + torch.tanh(beta * (1 - total)) - 1
