"""A gate's answers by simulation, for when the jump model does not hold."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.wells import signs

# A search for the long run gives up after this many element steps, some ten seconds.
_BUDGET = 1e10
_MAX_STARTS = 1024


def standard_error(share: Tensor, count: int) -> Tensor:
    """The error of a share of `count` trials. It stays above 0 when all trials agree."""
    centre = (share * count + 1) / (count + 2)
    return (centre * (1 - centre) / count).sqrt()


def shortest_run(net: NetworkEquation) -> float:
    """A time in which the slowest element finds a well, and the noise forgets itself."""
    colour = 0.0 if net.correlation_time is None else float(net.correlation_time.max())
    return 10 * max(net.relaxation_time(), colour)


def longest_run(net: NetworkEquation, paths: int) -> float:
    """The time after which a search for the long run gives up, with this many paths in all."""
    cost = net.elements * (3 if net.custom_terms() else 1)
    return max(4 * shortest_run(net), _BUDGET / (paths * cost) * net.default_step())


def _far_corners(net: NetworkEquation, inputs: Tensor, wells: Tensor) -> Tensor:
    """Starts in the given wells, as far out as the network can ever rest."""
    return wells.float().to(inputs) * net.reach(net.bias.abs() + inputs.abs())


def random_wells(net: NetworkEquation, inputs: Tensor, paths: int) -> tuple[Tensor, Tensor]:
    """Random wells as -1 and +1, and starts far out in them: both (rows, paths, elements)."""
    wells = (torch.randint(2, (len(inputs), paths, net.elements)) * 2 - 1).to(inputs)
    return wells, _far_corners(net, inputs[:, None], wells)


def states_at(net: NetworkEquation, inputs: Tensor, y0: Tensor, ts: np.ndarray) -> Tensor:
    """Run each row of `inputs` from its starts, (rows, paths, elements), to each time after 0."""
    drive = inputs.repeat_interleave(y0.shape[1], 0)
    return net.simulate(np.append(0, ts), y0=y0.flatten(0, 1), inputs=drive)[1:].view(-1, *y0.shape)


def read_outputs(states: Tensor, outputs: tuple[int, ...]) -> Tensor:
    """Whether each output is TRUE in states shaped (..., elements)."""
    return states[..., torch.tensor(outputs)] > 0


def share_true(net: NetworkEquation, states: Tensor) -> Tensor:
    """P(true), (rows, outputs), from states shaped (rows, paths, elements)."""
    return read_outputs(states, net.outputs).cpu().double().mean(1)


class Settling(NamedTuple):
    """A run from random wells."""

    shares: dict[float, Tensor]  # P(true), (rows, outputs), at each time that was read
    end: float
    settled: Tensor  # when each row had forgotten its start, or infinity
    frozen: bool  # whether every path had stopped moving


def settle(net: NetworkEquation, inputs: Tensor, paths: int, time: float | None) -> Settling:
    """Run from random wells for `time`, or else until they are forgotten, doubling the time."""
    (rows, size), outputs = inputs.shape, torch.tensor(net.outputs)
    (start, y), now, stop = random_wells(net, inputs, paths), 0.0, shortest_run(net)
    limit = time or longest_run(net, rows * paths)
    chance = math.sqrt(2 * math.log(200 * rows * size * (2 + len(outputs))) / paths)
    settled = torch.full((rows,), math.inf, dtype=torch.float64)
    forgot, means = torch.zeros_like(inputs[:, 0], dtype=torch.bool), torch.zeros_like(inputs)
    shares, frozen, noiseless = {}, False, not (net.diffusion.any() or net.coupling_noise)
    while now < limit and (time or (settled.isinf().any() and not frozen)):
        stop, last = min(stop, limit), y
        y, now, stop = states_at(net, inputs, y, np.array([stop - now]))[0], stop, 2 * stop
        shares[now], frozen = share_true(net, y), noiseless and torch.allclose(y, last)
        before, means = means, y.sign().mean(1)
        wells = y.sign() - means[:, None]
        own, passed_on = (wells * start).mean(1), wells[..., outputs].mT @ start / paths
        # A memory too faint to detect at half this time has by now faded to its square.
        still = forgot & ((means - before).abs().amax(1) < math.sqrt(2) * chance)
        forgot = torch.maximum(own.abs().amax(1), passed_on.abs().amax((1, 2))) < chance
        settled = torch.where((still & forgot).cpu(), settled.clamp(max=now), settled)
    return Settling(shares, now, settled, frozen)


def worst_case(
    net: NetworkEquation,
    inputs: Tensor,
    wanted: Tensor,
    ts: np.ndarray,
    paths: int,
    outputs: tuple[int, ...],
    place: Tensor | None = None,
) -> Tensor:
    """P(all outputs right) from the worst start, (len(ts), rows).

    Heats among all corners (or 1024 random ones) find the two slowest. Fresh paths then
    measure those, because the least of many noisy shares would be biased. The corners are as far
    out as the network can rest, or else at `place`.
    """
    rows, size = inputs.shape
    if (early := ts < ts[-1] / 2.01).any():  # Which start is worst changes with time.
        rest = (paths, outputs, place)
        return torch.cat([worst_case(net, inputs, wanted, ts[k], *rest) for k in (early, ~early)])
    many = 2**size > _MAX_STARTS
    wells = torch.randint(2, (_MAX_STARTS, size)) * 2 - 1 if many else signs(size)
    if place is None:
        starts = _far_corners(net, inputs[:, None], wells)
    else:
        starts = (wells * place).to(inputs).expand(rows, -1, -1)

    def share_right(y0: Tensor, times: np.ndarray, repeats: int) -> Tensor:
        shares = []
        for block in torch.arange(rows).split(max(1, 4096 // (y0.shape[1] * repeats))):
            states = states_at(net, inputs[block], y0[block].repeat_interleave(repeats, 1), times)
            bits = read_outputs(states, outputs).cpu().unflatten(2, (-1, repeats))
            shares.append((bits == wanted[block, None, None]).all(-1).double().mean(-1))
        return torch.cat(shares, 1)

    watched = np.linspace(ts[0] / 1.3, ts[-1], 12)
    while (count := starts.shape[1]) > 2:
        order = share_right(starts, watched, max(1, paths // count)).mean(0).argsort(1)
        starts = starts.take_along_dim(order[:, : max(2, count // 3), None].to(starts.device), 1)
    return share_right(starts, ts, paths).amin(-1)


def first_times(
    worst: Callable[[np.ndarray], Tensor], probability: float, start: float, end: float
) -> Tensor:
    """When each row of `worst(ts)` first reaches `probability`, searched an octave at a time.

    A row that has not by `end` gets infinity.
    """
    ts = np.zeros(1)
    parts: list[Tensor] = []
    while True:
        octave = start * 2 ** (np.arange(len(parts) > 0, 13) / 12)
        ts, start = np.append(ts, octave), 2 * start
        parts.append(worst(octave))
        curves = torch.cat([0 * parts[0][:1], *parts]).numpy().T
        if start >= end or (curves.max(1) >= probability).all():
            break
    times = np.full(len(curves), math.inf)
    for row, curve in enumerate(curves):
        for k in np.flatnonzero(curve >= probability)[:1]:
            times[row] = np.interp(probability, curve[k - 1 : k + 1], ts[k - 1 : k + 1])
    return torch.from_numpy(times)


def answer_time(
    net: NetworkEquation, inputs: Tensor, wanted: Tensor, probability: float, paths: int
) -> tuple[float, float]:
    """When `worst_case` reaches `probability` on every row, and how long the search ran.

    The first is infinite if the gate never gets there, and NaN if the search could not tell.
    """
    run = settle(net, inputs, paths, None)
    unseen = math.inf if run.frozen or run.settled.isfinite().all() else math.nan
    start = shortest_run(net) / 8
    for time, shares in run.shares.items():  # The worst start does no better than random ones.
        right = torch.where(wanted, shares, 1 - shares)
        if (right + 5 * standard_error(right, paths) < probability).any():
            start = time

    def worst(ts: np.ndarray) -> Tensor:
        return worst_case(net, inputs, wanted, ts, paths, net.outputs).amin(1, keepdim=True)

    time = float(first_times(worst, probability, start, run.end)) if start < run.end else math.inf
    return time if time < math.inf else unseen, run.end
