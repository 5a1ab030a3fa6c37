"""Where elements with a user's own functions rest, how far they stray, and how stiff they are.

The tanh element has closed forms for all of these. Any other is scanned, on a grid that is even in
log |y|, so that the state may have any scale.
"""

from typing import NamedTuple

import numpy as np
import torch

from noisytorch.dynamics.user_functions import Functions

_OUTWARD = 2 ** (np.arange(-60 * 8, 24 * 8) / 8)
_SIDES = np.array([[-1.0], [1.0]])
_CELLS = 256  # on each side of zero, in a scan of the slopes
_ACROSS = np.linspace(-1, 1, 2 * _CELLS + 1)


class Extent(NamedTuple):
    """Distances from zero, as (2, elements): below it, and above it. A side with no well has 0."""

    first_well: np.ndarray
    last_well: np.ndarray
    core: np.ndarray  # where the density has fallen by e^2
    tail: np.ndarray  # where it has fallen by e^30
    output: np.ndarray  # the largest |transfer(y)| in the core
    held: np.ndarray  # 0 where the drift does not confine the state, and the rest is a guess


class Slopes(NamedTuple):
    """The slopes of each element's own drift and of its transfer function, within a range."""

    restoring: np.ndarray  # (elements,) the largest of minus the drift's slope, or 0
    growing: np.ndarray  # (elements,) the largest of the drift's slope, or 0
    gain: np.ndarray  # (elements,) the transfer function's steepest slope, with its sign
    # Both (3, elements): at zero, where the transfer's slope is lowest, and where it is highest.
    drifts: np.ndarray
    gains: np.ndarray


class Scanner:
    """Scans the drift force(y) - decay y + own transfer(y) of a vector of elements."""

    def __init__(self, functions: Functions, decay: np.ndarray, own: np.ndarray) -> None:
        self._functions = functions
        self._terms = tuple(np.array(values, np.float64) for values in (decay, own))
        samples = functions.sample((_SIDES * _OUTWARD).ravel())
        # Seen from below zero, with y reversed, the drift has the same form.
        self._sides = [
            [sign * np.split(values, 2, 1)[k] for values in samples]
            for k, sign in enumerate((-1, 1))
        ]

    def extent(self, push: np.ndarray, variance: np.ndarray, coupling_noise: float) -> Extent:
        """The extent under an outward `push`, (2, elements), with additive noise of `variance`."""
        from noisytorch.dynamics.kernels.scans import scan_outward

        noise = (np.array(variance, np.float64), coupling_noise)
        sides = [
            scan_outward(_OUTWARD, *samples, *self._terms, np.array(outward, np.float64), *noise)
            for samples, outward in zip(self._sides, push, strict=True)
        ]
        return Extent(*np.stack(sides, 1))

    def slopes(self, reach: np.ndarray) -> Slopes:
        """The slopes within `reach`, (2, elements), of zero."""
        from noisytorch.dynamics.kernels.scans import steepest

        widths, grid = self._functions.grids(reach.max(0))
        samples = np.stack(self._functions.sample(widths[:, None] * _ACROSS))
        cell = widths / _CELLS
        with np.errstate(invalid="ignore"):
            rises = samples[..., 1:] - samples[..., :-1]
        # On a fine grid, one step in the last digit would pass for a steep slope.
        real = np.abs(rises) > 2 * torch.finfo(self._functions.dtype).eps * np.abs(samples[..., 1:])
        force, transfer = np.where(real & np.isfinite(rises), rises, 0) / cell[:, None]
        cells = np.minimum(reach / cell[grid] + 1, _CELLS).astype(np.int64)
        found = steepest(force, transfer, grid, cells, *self._terms)
        gain = np.where(-found[6] > found[7], found[6], found[7])
        return Slopes(found[0], found[1], gain, found[2:5], found[5:])
