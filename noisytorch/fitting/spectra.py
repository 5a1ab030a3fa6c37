"""The power that was measured in each band of each channel, and the power that a fit expects."""

from collections.abc import Sequence

import numpy as np

from noisytorch.fitting.terms import DARK, SIZE, TIMES, Array, bands_of
from noisytorch.fitting.variances import Variances, in_time

_GROUPS = 16  # Of a level's neurons. More would slow a camera's fit, and tell it nothing.
# For slopes. The power is linear in each variance, so a step of any size gives that slope exactly.
_STEPS = np.where(np.isin(range(SIZE), TIMES), 1e-5, 1.0)


class Spectra:
    """The channels in bands. Each is a row, but many neurons of about one signal share a row.

    Attributes:
        power: That of each channel, (levels, channels, bands).
        observed: That of each row and band, as one vector.
        freedom: The degrees of freedom of each entry of `observed`.
    """

    def __init__(self, variances: Variances, has_memory: bool) -> None:
        self.variances, self.bands = variances, bands_of(variances.repeats, has_memory)
        neurons, channels = variances.neurons, variances.share.shape[1]
        axes = np.tile(np.arange(neurons, channels), (variances.levels, 1))
        order = np.hstack([variances.signal.argsort(1, kind="stable"), axes])
        self._order = np.arange(variances.levels)[:, None], order
        self._starts = np.append(np.unique(np.arange(_GROUPS) * neurons // _GROUPS), axes[0])
        self._share = variances.share[self._order]
        self._row_share = np.add.reduceat(self._share, self._starts, 1).reshape(-1, 1)

        self.power = self.bands.means(variances.transform**2)
        self.observed = self.in_rows(self.power).ravel()
        self.freedom = (self._row_share * self.bands.counts).ravel()
        self._rounding = self.in_rows(variances.rounding[..., None])
        # The design is a parabola in the dark level, so three points give it exactly.
        step = float(np.ptp(variances.signal)) or 1.0
        below, self._design, above = (self.in_rows(variances.design(d)) for d in (-step, 0, step))
        self._slope = (above - below) / (2 * step)
        self._curvature = (above + below - 2 * self._design) / (2 * step**2)

    def in_rows(self, values: Array) -> Array:
        """Map (levels, channels, count) to the mean of each row, (rows, count)."""
        sums = np.add.reduceat(values[self._order] * self._share[..., None], self._starts, 1)
        return sums.reshape(len(self._row_share), -1) / self._row_share

    def design(self, dark: float) -> Array:
        """Return the variance that each kind gives to each row, (rows, kinds)."""
        if not dark:
            return self._design
        # Round-off can take a channel with next to no variance below zero.
        return np.maximum(self._design + dark * (self._slope + dark * self._curvature), 0)

    def expected(self, parameters: Array) -> Array:
        """Return what `observed` is on average."""
        spectra = self.bands.spectra(parameters)
        return (self.design(parameters[DARK]) @ spectra + self._rounding).ravel()

    def expected_power(self, parameters: Array) -> Array:
        """Return what `power` is on average."""
        design = self.variances.design(parameters[DARK])
        return design @ self.bands.spectra(parameters) + self.variances.rounding[..., None]

    def slopes(self, parameters: Array, free: Sequence[int]) -> Array:
        """Return those of `expected` against some parameters, in rising order, one in each row."""
        moved = np.tile(parameters, (len(free) + 1, 1))
        moved[range(len(free)), free] += _STEPS[free]
        spectra, dark = self.bands.spectra(moved), parameters[DARK]
        found = self.design(dark) @ ((spectra[:-1] - spectra[-1]) / _STEPS[free, None, None])
        if DARK in free:
            found[-1] = (self._slope + 2 * dark * self._curvature) @ spectra[-1]
        return found.reshape(len(free), len(self.observed))

    def residuals_without_blocks(self, parameters: Array) -> Array:
        """Return `observed` less `expected` without each block of repeats, (blocks, entries)."""
        variances, bands = self.variances, self.bands
        expected = self.expected_power(parameters) + variances.floor
        white = variances.transform / np.sqrt(np.moveaxis(expected, -1, 0)).repeat(bands.counts, 0)
        # A band's power is a sum over repeats, of the whitened series times its part in that band.
        series, squares = in_time(white), np.empty((len(variances.blocks), *expected.shape))
        for band, (start, count) in enumerate(zip(bands.starts, bands.counts, strict=True)):
            part = np.zeros_like(white)
            part[start : start + count] = white[start : start + count]
            squares[..., band] = np.add.reduceat(series * in_time(part), variances.blocks) / count
        spectra, found = bands.spectra(parameters), []
        signals = variances.signals_without_blocks()
        for block, size, signal in zip(squares, variances.block_sizes, signals, strict=True):
            power = (self.power - expected * block) / (1 - size / variances.repeats)
            residual = power - variances.design(parameters[DARK], signal) @ spectra
            found.append((self.in_rows(residual) - self._rounding).ravel())
        return np.array(found)
