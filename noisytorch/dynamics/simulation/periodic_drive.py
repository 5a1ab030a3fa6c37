"""Run a network under a periodic drive, and find its spectrum and residence times."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_count, check_flag
from noisytorch._display import Table, Tabular
from noisytorch.dynamics import checks
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.printing import short_table, with_progress
from noisytorch.dynamics.simulation.gate_sampling import random_wells
from noisytorch.dynamics.simulation.statistics import read_threshold

if TYPE_CHECKING:
    from noisytorch.dynamics.simulation.run import Run

_POINTS = 64  # in a period: of the spectrum's signal, and of the histogram of stays
_LONGEST_STAY = 8  # periods
_STEPS = 8  # default steps between two samples, which is less than any passage takes


@dataclass(frozen=True, repr=False)
class Response(Tabular):
    """One element's response to a periodic drive. The first axis has an entry for each noise.

    Attributes:
        diffusion: Each element's sigma, (noises, elements).
        snr: The power of the line at the drive's frequency over the one-sided density of the
            background there, (noises,). It is per unit time, and does not depend on the length of
            the run. It is 0 where the output never changed.
        error: The standard error of `snr`.
        amplitude: The amplitude of the mean output at the drive's frequency, (noises,).
        frequencies: In cycles per unit time, (frequencies,).
        spectrum: The one-sided power spectral density, (noises, frequencies).
        residence_times: The centres of bins of the time between switches, up to 8 periods: (bins,).
        residence_density: That time's probability density, (noises, bins). Longer stays are
            missing from its integral.
        switches: How many stays were seen, (noises,).
    """

    diffusion: Tensor
    snr: Tensor
    error: Tensor
    amplitude: Tensor
    frequencies: Tensor
    spectrum: Tensor
    residence_times: Tensor
    residence_density: Tensor
    switches: Tensor

    def table(self) -> Table:
        columns = (self.diffusion, self.snr, self.error, self.amplitude, self.switches)
        rows = [
            (
                " ".join(
                    f"{value:.4g}" for value in (sigma[:6] if len(set(sigma)) > 1 else sigma[:1])
                ),
                f"{snr:.3g} +- {error:.1g}",
                f"{amplitude:.3f}",
                str(switches),
            )
            for sigma, snr, error, amplitude, switches in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
        return short_table(("diffusion", "SNR", "amplitude", "switches"), rows)


class _Measurement(NamedTuple):
    """The part of a `Response` for one noise."""

    snr: float
    error: float
    amplitude: float
    spectrum: np.ndarray
    residence_density: np.ndarray
    switches: int


class Drive:
    """The checked arguments of `BistableNetwork.response`."""

    def __init__(
        self,
        net: NetworkEquation,
        amplitude: ArrayLike,
        frequency: float,
        output: int | None,
        paths: int,
        periods: int,
        two_state: bool,
        threshold: float | None,
    ) -> None:
        from noisytorch.dynamics.simulation.scales import Scales

        net.require_parameters()
        net.check()
        self.net, self.period = net, 1 / checks.as_number("frequency", frequency)
        self.paths = check_count("paths", paths, 2)
        self.periods = check_count("periods", periods, 4)
        self.two_state = check_flag("two_state", two_state)
        self.output = net.outputs[0] if output is None else check_count("output", output, 0)
        if self.output >= net.elements:
            raise ValueError(f"output is {output}, but the elements are 0 to {net.elements - 1}.")
        like = (net.elements, torch.float64, "cpu")
        self.amplitude = checks.per_element("amplitude", amplitude, *like).numpy()
        if net.ports and not checks.as_array("amplitude", amplitude).ndim:
            self.amplitude *= np.isin(np.arange(net.elements), net.ports.inputs)
        scales = Scales(net)
        self.threshold = float(read_threshold(net, scales, threshold)[self.output])
        # A start that is further out than the state usually is would shorten the step.
        self._core = None if scales.functions is None else scales.region.core
        if two_state and threshold is None and not scales.wells()[self.output]:
            raise ValueError(
                f"Element {self.output} has no well on each side of zero. Pass two_state=False to "
                "read its state, or a threshold."
            )

    def measure(self, diffusion: ArrayLike | None, dt: float | None, progress: bool) -> Response:
        """Run each noise in turn."""
        net, size = self.net, self.net.elements
        diffusion = net.diffusion.abs()[None] if diffusion is None else diffusion
        noises = checks.as_double("diffusion", diffusion).detach()
        noises = noises if noises.dim() > 1 else noises.reshape(-1, 1).repeat(1, size)
        if noises.shape[1:] != (size,) or not len(noises):
            raise ValueError(
                f"diffusion must have shape (noises,) or (noises, {size}), but has "
                f"{tuple(noises.shape)}."
            )
        checks.check_sign("diffusion", noises, zero=True)
        rows = [
            self._measure_one(net.with_values(diffusion=noises[k]), dt, progress)
            for k in with_progress(range(len(noises)), "Driving", "noise", progress)
        ]
        snr, error, amplitude, spectrum, density, switches = (
            torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)
        )
        frequencies = torch.arange(spectrum.shape[1]).double() / (self.periods * self.period)
        times = (torch.arange(density.shape[1]).double() + 0.5) * self.period / _POINTS
        return Response(
            noises, snr, error, amplitude, frequencies, spectrum, times, density, switches
        )

    def _measure_one(self, net: NetworkEquation, dt: float | None, progress: bool) -> _Measurement:
        signal, stays = self._record(net, dt, progress)
        duration, line = self.periods * self.period, self.periods
        waves = np.fft.rfft(signal - signal.mean(), axis=0) / len(signal)
        # Averaging the samples into points has damped each frequency as a sinc does.
        waves /= np.sinc(np.arange(len(waves)) / len(signal))[:, None]
        spectrum = 2 * duration * np.mean(np.abs(waves) ** 2, 1)
        # The line has the same phase in all paths. What is left of it is background too.
        mean, scatter = waves[line].mean(), 2 * duration * waves[line].var(ddof=1)
        near = np.delete(spectrum[line - line // 8 : line + line // 8 + 1], line // 8)
        background = np.append(near, scatter).mean()
        snr = error = 0.0
        if np.ptp(signal, axis=0).any():
            floor = scatter / (duration * self.paths)  # The power that noise leaves in the mean.
            power = max(2 * abs(mean) ** 2 - floor, 0)
            with np.errstate(divide="ignore", invalid="ignore"):
                snr = power / background
                spread = floor * (2 * power + floor) + power**2 / ((len(near) + 1) * self.paths)
                error = math.sqrt(spread) / background
        counts = stays[1:-1].reshape(_LONGEST_STAY * _POINTS, -1).sum(1)
        density = counts / max(1, stays.sum()) * _POINTS / self.period
        return _Measurement(snr, error, 2 * abs(mean), spectrum, density, stays.sum())

    def _record(
        self, net: NetworkEquation, dt: float | None, progress: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the output, (points, paths), and the count of stays of each length in samples."""
        from noisytorch.dynamics.simulation.run import Run

        merged = max(1, math.ceil(self.period / (_POINTS * _STEPS * (dt or net.default_step()))))
        samples, skipped = _POINTS * merged, self.periods // 4
        count = samples * (skipped + self.periods)
        size = 64 * count + 8 * count * net.elements + 48 * _POINTS * self.periods * self.paths
        checks.check_memory("This drive", size, "Use a higher frequency, or fewer periods.")
        wave = np.sin(2 * np.pi * (np.arange(count + 1) + 0.5) / samples)[:, None] * self.amplitude
        y0 = random_wells(net, net.bias.new_zeros(1, net.elements), self.paths)[1][0]
        ts = np.arange(count + 1) * (self.period / samples)
        if self._core is not None:
            core = checks.as_tensor("core", self._core, y0.dtype, y0.device)
            y0 = y0.clamp(-core[0], core[1])
        run = Run(net, ts, y0, None, wave, 1, dt, "heun")
        points, stays = run.complete(lambda run: self._follow(run, merged, progress))
        return points[skipped * _POINTS :], stays

    def _follow(self, run: "Run", merged: int, progress: bool) -> tuple[np.ndarray, np.ndarray]:
        from noisytorch.dynamics.kernels.step import follow_wells
        from noisytorch.dynamics.simulation.paths import stream_states

        samples = _POINTS * merged
        wells = np.where(checks.to_numpy(run.terms.y0[:, self.output]) < 0, -1.0, 1.0)
        ages, stays = np.full(self.paths, -(2**62)), np.zeros(_LONGEST_STAY * samples + 2, np.int64)
        points, left = [], np.empty((0, self.paths), np.float32)
        for states in stream_states(run, progress):
            y = checks.to_numpy(states[..., self.output])
            read = y if self.two_state else y.copy()
            follow_wells(read, self.threshold, wells, ages, stays)
            y = np.concatenate([left, y])
            whole, left = np.split(y, [len(y) // merged * merged])
            points.append(whole.reshape(-1, merged, self.paths).mean(1, dtype=np.float64))
        return np.concatenate(points), stays
