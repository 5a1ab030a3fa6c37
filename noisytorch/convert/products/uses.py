"""How a model's own code uses a stored matrix, as far as its cells need to know."""

from collections.abc import Iterable

from torch import Tensor

from noisytorch._compat import tensor_tables
from noisytorch.convert.layers.array import WeightArray
from noisytorch.convert.layers.layout import Layout, Use
from noisytorch.convert.layers.matrices import stored_tensor
from noisytorch.convert.products.operations import Product, name_of
from noisytorch.convert.products.origins import CASTS, Stored, replay


def note_use(
    cells: WeightArray, product: Product, index: int, label: Stored, is_inside: bool
) -> None:
    """Add a product, whose factor `index` is the weight, to what its cells know of the matrix."""
    matrix, factor = label.matrix, product.factors[index]
    whole, tables = factor if label.whole is None else label.whole, tensor_tables(matrix.owner)
    use = known = cells.uses.get(matrix.name, Use())
    is_itself = stored_tensor(matrix.owner, matrix.name) is whole
    # Within a known layer, an array without tiles holds just the part that is multiplied.
    is_part = is_inside and not cells.is_tiled and factor.numel() != whole.numel()
    if is_part or not (is_itself or matrix.is_raw):
        use = use._replace(is_computed=True)
    if cells.is_tiled:
        is_biased = is_inside or product.offset is tables[0].get("bias")
        use = use if is_biased or not matrix.is_known else use._replace(skips_bias=True)
    elif matrix.is_known:
        cells.note_layer(matrix.owner)
    elif use.layout is None and cells.needs_layout:
        use = use._replace(layout=_layout(product, index, label, whole))
    if use != known:
        cells.uses[matrix.name] = use


def _layout(product: Product, index: int, label: Stored, whole: Tensor) -> Layout:
    """Return the roles of the dimensions of `whole`, of which the weight is a view."""
    view = replay([step for step in label.path if name_of(step[0]) not in CASTS], whole)
    if product.subscripts is None:
        assert product.convolve is not None
        outputs, inputs = Layout.of_layer(view.ndim, product.convolve.transposed)
    else:
        own, other, in_result = product.roles(index)
        outputs = tuple(dim for dim, c in enumerate(own) if c in in_result and c not in other)
        inputs = tuple(dim for dim, c in enumerate(own) if c in other and c not in in_result)
    inputs = _dims_behind(view, inputs, whole)
    return Layout(tuple(d for d in _dims_behind(view, outputs, whole) if d not in inputs), inputs)


def _dims_behind(view: Tensor, dims: Iterable[int], whole: Tensor) -> tuple[int, ...]:
    """A dimension of a view runs through those of the whole whose strides it spans."""

    def span(tensor: Tensor, dim: int) -> tuple[int, int]:
        return tensor.stride(dim), tensor.stride(dim) * tensor.shape[dim]

    spans = [span(view, dim) for dim in dims]
    own = [span(whole, dim) for dim in range(whole.ndim)]
    return tuple(
        dim
        for dim, (low, high) in enumerate(own)
        if any(max(low, start) < min(high, end) for start, end in spans)
    )
