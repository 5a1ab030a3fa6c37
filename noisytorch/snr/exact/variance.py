"""The exact variance of a linear network, and its budget.

A site turns the second moments Q of its signal into Q + N(Q) + a constant, with N linear. So the
output's variance can be found forward, by carrying the covariance of the elements that are still
to be read, or backward, by carrying the quadratic form that maps that covariance to the variance.
Forward costs one matrix for each group, and backward one for each output of a group.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from noisytorch.snr.exact.network import Node
from noisytorch.snr.given_draws import Term

_ENTRIES_PER_CHUNK = 2**19
_MOST_POINTS = 8
_Variances = Sequence[float] | Sequence[Tensor]  # Of the four kinds, at one node.
_gauss_points = functools.cache(np.polynomial.legendre.leggauss)


class _Step(NamedTuple):
    """A node, and where it finds things among the `size` elements that are live before it."""

    node: Node
    size: int
    reads: Tensor
    keeps: Tensor


class LinearNetwork:
    """The nodes of `read_network`, of which the last is the output."""

    def __init__(self, nodes: list[Node]) -> None:
        widths = [node.mean.shape[1] for node in nodes]
        last_read = torch.full((sum(widths),), -1, device="cpu")
        for index, node in enumerate(nodes):
            last_read[node.reads] = index
        self._steps = []
        live = torch.arange(0, device="cpu")
        for index, own in enumerate(torch.arange(sum(widths), device="cpu").split(widths)):
            node, keeps = nodes[index], (last_read[live] > index).nonzero()[:, 0]
            reads = torch.searchsorted(live, node.reads)
            device = node.mean.device
            self._steps.append(_Step(node, len(live), reads.to(device), keeps.to(device)))
            live = torch.cat([live[keeps], own])
        self._output = nodes[-1]
        self._chunk = max(1, _ENTRIES_PER_CHUNK // max(1, *(s.size**2 for s in self._steps)))

    def work(self) -> tuple[int, int]:
        """Count the multiplications of `variance`, and the matrix entries that it moves."""
        groups, outputs = self._output.mean.shape
        multiplications = entries = 0
        for node, size, reads, _ in self._steps:
            width = len(node.matrix)
            if node is not self._output:
                multiplications += width * len(reads) * (width + size) + width**2 * groups
            elif groups < outputs:
                multiplications += width * len(reads) ** 2
            entries += size**2
        return min(groups, outputs) * multiplications, min(groups, outputs) * entries

    def variance(self) -> Tensor:
        """Return the variance of each output, shaped (groups, outputs)."""
        groups, outputs = self._output.mean.shape
        if groups < outputs:
            chunks = range(0, groups, self._chunk)
            return torch.cat([self._forward(slice(i, i + self._chunk)) for i in chunks])
        rows = self._output.matrix.split(self._chunk)
        variances = [step.node.variances for step in self._steps]
        return torch.cat([self._backward(r[:, :, None] * r[:, None], variances) for r in rows]).T

    @torch.inference_mode(False)
    @torch.enable_grad()
    def variances_by_term(self) -> dict[Term, float]:
        """Split the variance, summed over outputs, among the terms.

        The total V is a sum of products of variances v. Integrating v dV/dv while all noise grows
        from zero gives each factor of a product an even share.
        """
        form = (self._output.matrix.T @ self._output.matrix)[None]
        full = form.new_tensor([step.node.variances for step in self._steps])
        parts = torch.zeros_like(full)
        # Each further factor of a product is smaller by this, and n points integrate 2 n of them.
        ratio = float(full[:, 1::2].sum())
        count = next(
            (n for n in range(1, _MOST_POINTS) if (ratio / 4) ** (2 * n) < 1e-7), _MOST_POINTS
        )
        points, weights = _gauss_points(count)
        for point, weight in zip(points, weights, strict=True):
            grown = (full * (point + 1) / 2).requires_grad_()
            total = self._backward(form, [row.unbind() for row in grown]).sum()
            if total.requires_grad:
                parts += weight / 2 * full * torch.autograd.grad(total, grown)[0]
        totals: dict[Term, float] = defaultdict(float)
        for step, row in zip(self._steps, parts.tolist(), strict=True):
            for term, part in zip(step.node.terms, row, strict=False):
                if part:
                    totals[term] += part
        return totals

    def _forward(self, groups: slice) -> Tensor:
        covariance = self._output.mean.new_zeros(len(self._output.mean[groups]), 0, 0)
        for node, _, reads, keeps in self._steps[:-1]:
            rows = node.matrix @ covariance.index_select(1, reads)
            own, cross = rows.index_select(2, reads) @ node.matrix.T, rows.index_select(2, keeps)
            mean = node.mean[groups]
            power = torch.baddbmm(own, mean[:, :, None], mean[:, None])
            additive, _, offset, _ = node.variances
            own = own + _multiplicative(power, node.neurons, node.variances)
            _blocks(own, node.neurons).add_(offset)
            own.diagonal(dim1=1, dim2=2).add_(additive)
            covariance = _bordered(_square(covariance, keeps), cross, own)
        matrix = self._output.matrix
        return (matrix @ _square(covariance, self._steps[-1].reads) * matrix).sum(-1)

    def _backward(self, read_form: Tensor, variances: Sequence[_Variances]) -> Tensor:
        """Return the mean of each form over the elements that the output reads: (forms, groups)."""
        last = self._steps[-1]
        form = _placed([(last.reads, last.reads, read_form)], last.size)
        total = form.new_zeros(len(form), len(last.node.mean))
        for index in reversed(range(len(self._steps) - 1)):
            node, size, reads, keeps = self._steps[index]
            kept, (additive, _, offset, _) = len(keeps), variances[index]
            own = form[:, kept:, kept:]
            added = _multiplicative(own, node.neurons, variances[index])
            constant = additive * own.diagonal(dim1=1, dim2=2).sum(1)
            constant = constant + offset * _blocks(own, node.neurons).sum((1, 2, 3))
            total = total + (node.mean @ added * node.mean).sum(-1) + constant[:, None]
            cross = form[:, :kept, kept:] @ node.matrix
            blocks = [
                (reads, reads, node.matrix.T @ ((own + added) @ node.matrix)),
                (keeps, keeps, form[:, :kept, :kept]),
                (keeps, reads, cross),
                (reads, keeps, cross.mT),
            ]
            form = _placed(blocks, size)
        return total


def _multiplicative(moments: Tensor, neurons: int, variances: _Variances) -> Tensor:
    """Return N: what multiplicative noise adds to second moments (Semenova et al., Eq. 4)."""
    _, own, _, shared = variances
    if neurons == moments.shape[1]:
        added = shared * moments
    else:
        added = torch.zeros_like(moments)
        _blocks(added, neurons).copy_(shared * _blocks(moments, neurons))
    added.diagonal(dim1=1, dim2=2).add_(own * (1 + shared) * moments.diagonal(dim1=1, dim2=2))
    return added


def _blocks(matrices: Tensor, neurons: int) -> Tensor:
    """View the diagonal blocks, within which neurons share their correlated noise."""
    return matrices.unflatten(2, (-1, neurons)).unflatten(1, (-1, neurons)).diagonal(0, 1, 3)


def _square(matrices: Tensor, index: Tensor) -> Tensor:
    return matrices.index_select(1, index).index_select(2, index)


def _bordered(corner: Tensor, cross: Tensor, own: Tensor) -> Tensor:
    if not corner.numel():
        return own
    return torch.cat([torch.cat([corner, cross.mT], 2), torch.cat([cross, own], 2)], 1)


def _placed(blocks: list[tuple[Tensor, Tensor, Tensor]], size: int) -> Tensor:
    """Return the sum of blocks, each at its rows and columns of a square of zeros."""
    out = blocks[0][2].new_zeros(len(blocks[0][2]), size, size)
    for rows, columns, block in blocks:
        if block.numel():
            wide = block.new_zeros(*block.shape[:2], size).index_add_(2, columns, block)
            out.index_add_(1, rows, wide)
    return out
