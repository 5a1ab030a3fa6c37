"""A user's force and transfer function as tables, and the pass of a step that reads them.

A table holds a cubic for each of its equal cells. The cell at either end holds NaN, so a path that
leaves the range is lost at once, and the caller can repeat the steps on a wider table.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from noisytorch._kernels.jit import Intrinsic, inline
from noisytorch._kernels.vector import LANES, Vector, load, store, tanh, zeros

_INDEX = ir.IntType(32)


class Tables(NamedTuple):
    """All that sets a network apart from the tanh one. An empty array is a term that it lacks."""

    force: np.ndarray  # (columns * cells * 4,) the cubics' coefficients, lowest power first
    transfer: np.ndarray
    scales: np.ndarray  # (1, elements) cells for each unit of y: powers of two, which are exact
    half: int  # cells on each side of zero
    origins: np.ndarray  # (1, elements) the cell that starts at zero, in each element's column
    variances: np.ndarray  # of the couplings' fluctuations, laid out as `Blocks.values`
    correction: np.ndarray  # (1, elements) half of that variance for the self-coupling


def _llvm(name: str) -> Callable[..., Vector]:
    """Return one of LLVM's functions of a vector."""

    @intrinsic
    def apply(_: TypingContext, vector: Vector) -> Intrinsic:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
        ) -> ir.Value:
            kind, symbol = args[0].type, f"llvm.{name}.v{LANES}f{vector.dtype.bitwidth}"
            shape = ir.FunctionType(kind, [kind])
            return builder.call(cgutils.get_or_insert_function(builder.module, shape, symbol), args)

        return vector(vector), generate

    return apply


floor, sqrt = _llvm("floor"), _llvm("sqrt")


def _join(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """Concatenate vectors."""
    if len(parts) == 1:
        return parts[0]
    halves = [_join(builder, half) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])]
    count = 2 * halves[0].type.count
    return builder.shuffle_vector(*halves, ir.VectorType(_INDEX, count)(list(range(count))))


def _mix(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, picks: tuple[int, ...]
) -> ir.Value:
    """Pick within each group of four lanes: 0 to 3 from `left`, and 4 to 7 from `right`."""
    mask = [group + k % 4 + k // 4 * LANES for group in range(0, LANES, 4) for k in picks]
    return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, LANES)(mask))


@intrinsic
def _coefficients(_: TypingContext, table: types.Array, cells: Vector) -> Intrinsic:
    """Return the four coefficients of each lane's cell, as four vectors."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        data = context.make_array(table)(context, builder, args[0]).data
        rows = builder.bitcast(data, ir.VectorType(args[1].type.element, 4).as_pointer())
        index = builder.fptosi(args[1], ir.VectorType(_INDEX, LANES))
        places = (builder.extract_element(index, _INDEX(lane)) for lane in range(LANES))
        cubics = [builder.load(builder.gep(rows, [place]), align=4) for place in places]
        # One load for each lane, then a 4 x 4 transposition within each group of four lanes. A
        # shuffle that stays within its group is the cheap kind.
        a, b, c, d = (_join(builder, cubics[k::4]) for k in range(4))
        columns = []
        for half in ((0, 4, 1, 5), (2, 6, 3, 7)):
            pairs = _mix(builder, a, b, half), _mix(builder, c, d, half)
            columns += [_mix(builder, *pairs, picks) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(cells, 4)(table, cells), generate


@inline
def _look_up(
    table: np.ndarray, scale: Vector, half: int, origin: Vector, y: Vector
) -> tuple[Vector, Vector]:
    """Return the function and its slope. NaN lands in the first cell."""
    x = min(max(y * scale, -half), half - 0.5)
    cell = floor(x)
    a, b, c, d = _coefficients(table, cell + origin)
    u = x - cell
    return a + u * (b + u * (c + u * d)), (b + u * (c * 2 + u * d * 3)) * scale


@inline
def evaluate(
    outputs: np.ndarray,
    forces: np.ndarray,
    tables: Tables,
    tiled: tuple[np.ndarray, np.ndarray, np.ndarray],
    y: np.ndarray,
    length: int,
) -> None:
    """Write a tile's transfer function, and its force with the drift of Ito's reading.

    `tiled` holds the tables' scales, origins and correction, each laid out as a tile.
    """
    force, transfer, half = tables.force, tables.transfer, tables.half
    scales, origins, correction = tiled
    for at in range(0, length, LANES):
        now, scale, origin, total = load(y, at), load(scales, at), load(origins, at), zeros(y)
        if len(force):
            total = _look_up(force, scale, half, origin, now)[0]
        if len(transfer):
            output, slope = _look_up(transfer, scale, half, origin, now)
            if len(tables.variances):
                total = total + load(correction, at) * output * slope
        else:
            output = tanh(now)
        store(outputs, at, output)
        store(forces, at, total)
