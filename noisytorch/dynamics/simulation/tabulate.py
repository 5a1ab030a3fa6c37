"""Fit the kernel's tables to a network's force and transfer function."""

import math

import numpy as np

from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.kernels.function_tables import Tables
from noisytorch.dynamics.user_functions import Functions

TOLERANCE = 1e-5
"""The relative error of a table, as a mean over its cells. A mean is what bounds the error of the
potential, and it lets a function have kinks and jumps."""

_MOST_CELLS = 2**18
# A cell's cubic passes through these shares of it, and its error is largest in the middle.
_NODES = np.array([0, 1, 3, 4])
_FIT = np.linalg.inv(np.vander(_NODES / 4, increasing=True)).T


def tabulate(
    net: NetworkEquation,
    functions: Functions,
    core: np.ndarray,
    limits: np.ndarray,
    variances: np.ndarray,
    correction: np.ndarray,
) -> Tables | None:
    """Return tables for |y| up to each element's limit, or None if none of a fair size is accurate.

    They must be accurate within `core` too, which may be a small part of that range.
    """
    widths, grid = functions.grids(2 ** np.ceil(np.log2(1.02 * limits)))
    columns, half = len(widths), 512
    needed = (net.force is not None, net.transfer is not None or net.coupling_noise > 0)
    most = _MOST_CELLS * (columns if functions.shared else 1)
    while 2 * half * columns <= max(most, min(1024 * columns, 16 * _MOST_CELLS)):
        samples = functions.sample(widths[:, None] * np.linspace(-1, 1, 8 * half + 1))
        inner = min(half, math.ceil((core / widths[grid]).min() * half))
        with np.errstate(invalid="ignore", over="ignore"):
            fits = [
                _fit(values[: columns * wanted], inner)
                for values, wanted in zip(samples, needed, strict=True)
            ]
            force, transfer = (cubics.astype(variances.dtype).ravel() for cubics, _ in fits)
        if max(error for _, error in fits) <= TOLERANCE:
            scales = (half / widths[grid])[None].astype(variances.dtype)
            origins = ((2 * grid + 1) * half)[None].astype(variances.dtype)
            return Tables(force, transfer, scales, half, origins, variances, correction)
        half *= 2
    return None


def _fit(values: np.ndarray, inner: int) -> tuple[np.ndarray, float]:
    """Return the cubics for samples a quarter of a cell apart, and their error."""
    cells = np.lib.stride_tricks.sliding_window_view(values, 5, axis=1)[:, ::4]
    cubics, exact = cells[..., _NODES] @ _FIT, np.nan_to_num(cells[..., 2], posinf=0, neginf=0)
    core = slice(cells.shape[1] // 2 - inner, cells.shape[1] // 2 + inner)
    size = np.abs(exact) + np.abs(exact[:, core]).mean(1, keepdims=True) + 1e-300
    # Where the function has no value, the table has none either, and that is no error.
    errors = np.nan_to_num(np.abs(cubics @ 0.5 ** np.arange(4) - exact) / size, posinf=0)
    cubics[:, [0, -1]] = np.nan
    return cubics, max(part.mean(1).max(initial=0) for part in (errors, errors[:, core]))
