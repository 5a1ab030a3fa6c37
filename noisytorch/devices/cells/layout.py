"""The one layout in which a cell model sees any matrix: (..., outputs, inputs)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """The dimensions of a tensor that run over a matrix's outputs, and over its inputs.

    Any others tell separate matrices apart, such as tiles or experts.
    """

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    @classmethod
    def usual(cls, ndim: int) -> "Layout":
        """Return that of `nn.Linear`, or of a stack of such matrices."""
        dims = tuple(range(ndim))
        return cls(dims[-2:-1], dims[-1:])

    def _order(self, ndim: int) -> list[int]:
        own = [*self.outputs, *self.inputs]
        return [dim for dim in range(ndim) if dim not in own] + own

    def shown(self, values: Tensor) -> Tensor:
        """Return the tensor as (..., outputs, inputs)."""
        turned = values.permute(self._order(values.ndim))
        outputs = math.prod([values.shape[dim] for dim in self.outputs])
        inputs = math.prod([values.shape[dim] for dim in self.inputs])
        others = values.ndim - len(self.outputs) - len(self.inputs)
        return turned.reshape(*turned.shape[:others], outputs, inputs).contiguous()

    def restored(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `shown`, for a tensor that had this shape."""
        order = self._order(len(shape))
        turned = values.reshape([shape[dim] for dim in order])
        return turned.permute([order.index(dim) for dim in range(len(shape))]).contiguous()
