"""Split a product with several joined matrices into one product for each."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from noisytorch.convert.products.operations import Product, einsum_product
from noisytorch.convert.products.origins import Join, cut


def multiply_parts(
    product: Product, index: int, join: Join, multiply: Callable[[Product], Tensor]
) -> Tensor | None:
    """Return the product whose factor `index` is the join, or None if it cannot be split.

    The results of parts that lie side by side are joined in turn, and the others are added.
    """
    dims = _joined_dims(product, index, join.dim) if join.parts else None
    if dims is None:
        return None
    (in_signal, in_result), results, start = dims, [], 0
    for part in join.parts:
        size = part.shape[join.dim]
        signal = cut(product.factors[1 - index], in_signal, start, size)
        offset = product.offset if in_result or not start else None
        if offset is not None and in_result:  # A convolution's bias has only the channels.
            offset = cut(offset, -1 if product.convolve else in_result, start, size)
        factors = (signal, part) if index else (part, signal)
        run = functools.partial(_run, product, offset)
        results.append(multiply(product._replace(factors=factors, run=run, offset=offset)))
        start += size
    return torch.cat(results, in_result) if in_result else functools.reduce(torch.add, results)


def _joined_dims(product: Product, index: int, dim: int) -> tuple[int, int] | None:
    """Return where the join's dimension lies in the signal and in the result, or 0 for nowhere."""
    rank = product.factors[index].ndim
    if product.convolve is not None:
        if product.convolve.groups > 1 or dim > 1 - rank:
            return None
        return (0, 1 - rank) if dim + rank == product.convolve.transposed else (1 - rank, 0)
    if product.subscripts is None or product.ends is not None:
        return None
    own, *others = product.roles(index)
    other, out = (s.find(own[dim]) - len(s) if own[dim] in s else 0 for s in others)
    return other, out


def _run(product: Product, offset: Tensor | None, *factors: Tensor) -> Tensor:
    if product.convolve is not None:
        return product.convolve.run(*factors, offset)
    assert product.subscripts is not None
    out = einsum_product(factors, product.subscripts).run(*factors) * product.gain
    return out if offset is None else out + offset.to(out.dtype)
