"""How a model uses a stored matrix, and the one layout in which a cell model sees it."""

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
    def of_layer(cls, ndim: int, is_transposed: bool = False) -> "Layout":
        """Return that of a linear or convolutional layer's weight."""
        outputs = (int(is_transposed),) if ndim > 1 else ()
        return cls(outputs, tuple(dim for dim in range(ndim) if dim not in outputs))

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


class Use(NamedTuple):
    """What a model's passes have shown of a stored matrix. The defaults are a plain layer's.

    Attributes:
        layout: That of its first product, if a model of cells needs to know.
        is_computed: Whether the chip holds something made from it, such as its product with a mask.
        skips_bias: Whether a product on tiles goes without the bias of the matrix's layer.
    """

    layout: Layout | None = None
    is_computed: bool = False
    skips_bias: bool = False
