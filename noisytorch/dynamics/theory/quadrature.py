"""Integrals over one element's potential, taken in logs so that they hold at any noise.

With Phi the integral of -drift / D, the density is in proportion to exp(-Phi) / sqrt(D).
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from noisytorch.dynamics.wells import TERMS, Wells

_BLOCK = 2**21  # Grid points held at a time.


def log_weight(wells: Wells, y: Tensor, exponent: Tensor) -> Tensor:
    """The log of exp(-exponent) / sqrt(D(y))."""
    return -exponent - wells.intensity(y).log() / 2


def _cells(span: Tensor, sharpness: Tensor, fineness: float) -> int:
    """Enough cells to put `fineness` of them across the narrowest peak of exp(+-Phi)."""
    return int((fineness * span * sharpness).detach().max().clamp(16, 128 * fineness))


def _log_cells(exponent: Tensor, y: Tensor) -> Tensor:
    """The log of each cell's integral of exp(exponent), taking the exponent as linear within it.

    Unlike the trapezoid rule this stays right however steep the exponent is.
    """
    rise = exponent.diff().abs() + 1e-12
    top = torch.maximum(exponent[..., 1:], exponent[..., :-1])
    return top + (-torch.expm1(-rise) / rise).log() + y.diff().log()


def _grid(start: Tensor, end: Tensor, cells: int) -> Tensor:
    return start + (end - start) * torch.linspace(0, 1, cells + 1, dtype=torch.float64)


def _in_blocks(
    function: Callable[..., Tensor], cells: int, wells: Wells, *places: Tensor
) -> Tensor:
    """Call `function` on columns, (block, 1), of the wells and places, to bound the memory."""
    values = torch.broadcast_tensors(*(getattr(wells, name) for name in TERMS), *places)
    results = []
    for block in zip(*(v.reshape(-1, 1).split(_BLOCK // cells) for v in values), strict=True):
        part = replace(wells, **dict(zip(TERMS, block, strict=False)))
        results.append(function(part, *block[len(TERMS) :]))
    return torch.cat(results).reshape(values[0].shape + results[0].shape[1:])


def positive_side(wells: Wells, start: Tensor, fineness: float = 20) -> tuple[Tensor, Tensor]:
    """Over y > start >= 0: the log of the integral of the weight, and the mean of transfer(y)."""
    with torch.no_grad():  # At low noise the peak is narrower than a cell, and gets its own.
        end, peak = wells.likely_range()[1], wells.root(1)
        width = (7 * (wells.intensity(peak) / wells.slope(peak).abs()).sqrt()).minimum(end)
    cells, extra = _cells(end, wells.sharpness()[1], fineness), int(10 * fineness)

    def integrate(part: Wells, start: Tensor, end: Tensor, low: Tensor, high: Tensor) -> Tensor:
        with torch.no_grad():
            near = _grid(low, high, extra).clamp(start, end)
            y = torch.cat([_grid(start, end, cells), near], -1).sort().values
        masses = _log_cells(log_weight(part, y, part.exponents(y)), y)
        mean = (masses.softmax(-1) * part.transfer((y[:, 1:] + y[:, :-1]) / 2)).sum(-1)
        return torch.stack([masses.logsumexp(-1), mean], -1)

    result = _in_blocks(integrate, cells + extra, wells, start, end, peak - width, peak + width)
    return result[..., 0], result[..., 1]


def log_passage_time(wells: Wells, start: Tensor, end: Tensor, fineness: float = 30) -> Tensor:
    """The log of the mean first-passage time from `start` up to `end`.

    The time is the integral from start to end of exp(Phi(y)) / sqrt(D(y)) times the integral of
    exp(-Phi(z)) / sqrt(D(z)) over z < y.
    """
    lowest, (outer, inner) = wells.likely_range()[0].detach(), wells.sharpness()
    tail_cells, cells = (
        _cells(start - lowest, outer, fineness),
        _cells(end - start, inner, fineness),
    )

    def integrate(part: Wells, lowest: Tensor, start: Tensor, end: Tensor) -> Tensor:
        z, y = _grid(lowest, start, tail_cells), _grid(start, end, cells)
        tail = _log_cells(log_weight(part, z, part.exponents(z)), z).logsumexp(-1, keepdim=True)
        height = part.exponents(y)
        below = torch.cat([tail, _log_cells(log_weight(part, y, height), y)], -1).logcumsumexp(-1)
        return _log_cells(log_weight(part, y, -height) + below, y).logsumexp(-1)

    return _in_blocks(integrate, cells + tail_cells, wells, lowest, start, end)
