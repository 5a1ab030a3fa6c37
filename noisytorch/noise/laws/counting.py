"""Poisson counts as a function of standard normals: the count at the same quantile.

So photons follow from a key like any other noise, and an analysis can hold or switch their draws.
A draw of exactly 0 stands for no noise, and gives the mean.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from noisytorch._compat import VmapInfo, takes_custom_operators
from noisytorch._launcher import (
    FLOAT32_OR_64,
    define_operator,
    has_kernels,
    kernels_for,
    kernels_on,
)

BRIGHT = 10.0  # From this mean on, the expansion is as good as float32.


def counted(signal: Tensor, normals: Tensor, photons: float) -> Tensor:
    """Return the count for a mean of `photons * |signal|`, over `photons` and with its sign."""
    if signal.dtype not in FLOAT32_OR_64:
        return counted(signal.float(), normals.float(), photons).to(signal.dtype)
    if kernels := kernels_for(signal, normals, dtypes=FLOAT32_OR_64):
        return kernels.count_photons(signal, normals, photons, BRIGHT)
    if has_kernels(signal) and takes_custom_operators():
        return torch.ops.noisytorch.counted(signal, normals, photons)
    return plain_counted(signal, normals, photons)


def plain_counted(signal: Tensor, normals: Tensor, photons: float) -> Tensor:
    """Do the same in plain torch.

    The expansion is that of Giles, "Algorithm 955: Approximation of the inverse Poisson cumulative
    distribution function". Small means take a bisection of the distribution itself.
    """
    mean = signal.abs() * photons
    root, square = mean.sqrt(), normals.square()
    bright = root * normals + (1 / 3 + square / 6) - normals * (1 / 36 + square / 72) / root
    bright = (mean + (bright + (square * (7 / 810 + square / 270) - 8 / 405) / mean)).floor()
    dim, chance = torch.zeros_like(bright), torch.special.erfc(normals * 0.5**0.5) / 2
    for step in (32, 16, 8, 4, 2, 1):
        dim = dim + step * (torch.special.gammainc(dim + step, mean) > chance)
    count = torch.where(mean < BRIGHT, dim, bright.clamp(min=0))
    return torch.where(normals == 0, signal, (count / photons).copysign(signal))


def _run_kernel(signal: Tensor, normals: Tensor, photons: float) -> Tensor:
    return kernels_on(signal).count_photons(signal, normals, photons, BRIGHT)


def _empty(signal: Tensor, normals: Tensor, photons: float) -> Tensor:
    return signal.new_empty(torch.broadcast_shapes(signal.shape, normals.shape))


def _batched(
    info: VmapInfo, dims: Sequence[int | None], signal: Tensor, normals: Tensor, photons: float
) -> tuple[Tensor, int]:
    pairs = zip((signal, normals), dims, strict=False)
    moved = [t[None] if at is None else t.movedim(at, 0) for t, at in pairs]
    return torch.ops.noisytorch.counted(*moved, photons), 0


_SCHEMA = "counted(Tensor signal, Tensor normals, float photons) -> Tensor"
define_operator(_SCHEMA, _run_kernel, _empty, _batched)
