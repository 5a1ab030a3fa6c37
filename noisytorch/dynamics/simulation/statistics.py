"""Histograms, occupancy and switching counts of a long run, gathered as it goes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_count, check_level
from noisytorch._display import Table, Tabular
from noisytorch.dynamics.checks import as_double, check_memory, check_sign, per_element
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.printing import short_table

if TYPE_CHECKING:
    from noisytorch.dynamics.simulation.run import Run
    from noisytorch.dynamics.simulation.scales import Scales


@dataclass(frozen=True, repr=False)
class Statistics(Tabular):
    """Time averages over a run, for each path and element.

    Attributes:
        duration: The time that was counted, after the burn-in.
        edges: Bin edges, (elements, bins + 1).
        density: Probability density in each bin, (paths, elements, bins). Time spent outside
            the edges is missing from its integral.
        occupancy: Share of the time above zero, (paths, elements).
        switches: Passages from one well to the other, (paths, elements).
        final: The last state, (paths, elements), to pass as the `y0` of a further run.
    """

    duration: float
    edges: Tensor
    density: Tensor
    occupancy: Tensor
    switches: Tensor
    final: Tensor

    @property
    def centres(self) -> Tensor:
        """Bin centres, (elements, bins)."""
        return (self.edges[:, 1:] + self.edges[:, :-1]) / 2

    @property
    def switching_time(self) -> Tensor:
        """Mean time between switches, either way, over all paths: (elements,)."""
        return self.duration / self.switches.double().mean(0)

    def table(self) -> Table:
        counts = self.switches.sum(0)
        columns = (self.occupancy.mean(0).tolist(), counts.tolist(), self.switching_time.tolist())
        rows = [
            (str(i), f"{share:.4f}", str(count), f"{time:.4g}")
            for i, (share, count, time) in enumerate(zip(*columns, strict=True))
        ]
        title = f"{len(self.final)} paths, each counted for a time of {self.duration:g}"
        stuck = int((counts < 10 * len(self.final)).sum())
        note = (
            f"{stuck} elements switched under 10 times a path, so their averages may still "
            "depend on the start."
        )
        header = ("element", "time above 0", "switches", "time between")
        return short_table(header, rows, note * bool(stuck), title=title)


def gather(
    run: "Run",
    burn_in: float,
    bins: int,
    limits: ArrayLike | None,
    threshold: ArrayLike | None,
    progress: bool,
) -> Statistics:
    """Take a run's steps on the kernel, and keep only its statistics."""
    from noisytorch.dynamics.kernels.step import Tally

    bins, begin = check_count("bins", bins, 1), run.ts[0] + check_level("burn_in", burn_in)
    if begin >= run.ts[-1]:
        raise ValueError(f"burn_in must be shorter than the run, {run.ts[-1] - run.ts[0]:g}.")
    if not run.fits_kernel:
        raise ValueError(
            "statistics needs a table of the force and the transfer function, and these vary too "
            "finely for one over the range of this run. Use simulate(), which calls them directly."
        )
    shape = (run.paths, run.size)
    size = 16 * (bins + 5) * run.paths * run.size
    check_memory("The histograms", size, "Use fewer bins or paths.")
    low, high = _read_limits(run, limits)
    threshold = read_threshold(run.net, run.scales, threshold)
    may_widen = limits is None and run.scales.functions and run.scales.region.is_scouted

    interval = np.searchsorted(run.ts, begin, side="right") - 1
    left = max(1, round((run.ts[interval + 1] - begin) / run.grid.sizes[interval]))
    duration = float(run.ts[-1] - run.ts[interval + 1] + left * run.grid.sizes[interval])
    first = int(run.grid.ends[interval] - left)
    while True:
        state, source = run.begin()
        scale = bins / (high - low)
        scales = torch.stack([scale, 1 - low * scale, threshold]).to(run.dtype)
        counts = np.zeros_like(state), np.zeros(shape, np.int64), np.zeros((*shape, bins + 3))
        tally = Tally(first, scales.numpy(), *counts)
        for span in run.pieces(progress=progress):
            run.advance(state, source, span, tally=tally)
            if may_widen and (narrow := _are_too_narrow(tally.histogram)).any():
                break
        else:
            break
        wider = torch.maximum(2 * high.maximum(-low), torch.from_numpy(2 * abs(state).max(0)))
        low, high = torch.where(narrow, -wider, low), torch.where(narrow, wider, high)

    shares, slots = torch.from_numpy(tally.histogram).div_(duration), torch.arange(bins + 3)
    above = slots > scales[1, :, None].clamp(0, bins + 1).floor()
    merged = torch.zeros_like(shares).scatter_add_(2, (slots - 1 * above).expand_as(shares), shares)
    return Statistics(
        duration=duration,
        edges=low[:, None] + torch.arange(bins + 1) / scale[:, None],
        density=merged[..., 1:-2].mul_(scale[:, None]),
        occupancy=shares.mul_(above).sum(-1).clamp(max=1),
        switches=torch.from_numpy(tally.switches),
        final=torch.from_numpy(state),
    )


def _are_too_narrow(histogram: np.ndarray) -> Tensor:
    """Whether each element has spent more than a trace of its time outside its bins."""
    times = histogram.sum(0)
    return torch.from_numpy(times[:, 0] + times[:, -1] > 1e-5 * times.sum(1))


def _read_limits(run: "Run", limits: ArrayLike | None) -> tuple[Tensor, Tensor]:
    if limits is None and run.scales.functions:
        below, above = torch.from_numpy(run.scales.region.histogram_range())
        return -below, above
    if limits is None:
        net, push = run.net, run.terms.bias.abs().amax(0)
        if len(run.terms.waveform):
            push = push + run.terms.waveform.abs().amax((0, 1))
        spread = 6 * net.diffusion.abs() / (2 * net.decay).sqrt()
        reach = (net.reach(push) + spread).clamp(min=1e-6).cpu().double()
        return -reach, reach
    pair = as_double("limits", limits)
    if pair.shape not in ((2,), (2, run.size)) or (pair[0] >= pair[1]).any():
        raise ValueError(
            "limits must be (low, high) with low < high, each one number or one for each element."
        )
    return pair[0].expand(run.size), pair[1].expand(run.size)


def read_threshold(net: NetworkEquation, scales: "Scales", threshold: ArrayLike | None) -> Tensor:
    """Return how far from zero a passage to the other well ends, (elements,)."""
    if threshold is None:
        wells = scales.wells()
        return torch.where(wells > 0, wells, 1.0)
    values = per_element("threshold", threshold, net.elements, torch.float64, "cpu")
    check_sign("threshold", values, zero=False)
    return values
