"""The step for a subclass's own `f` and `g`, from their Jacobians at the states of a run."""

import math

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.checks import to_numpy
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.simulation.spectrum import GROWING, RELAXING, Couplings, ringing_step

MAX_ELEMENTS = 512  # A Jacobian costs two calls of `f` for each element.


@torch.no_grad()
def own_modes(net: NetworkEquation, time: float, y: Tensor, step: float) -> list[np.ndarray]:
    """The eigenvalues of the Jacobian of `f`, for a few of the paths `y`, (paths, elements).

    Differences serve a function that autograd cannot follow, and see a jump as a step would. All
    paths are passed to `f`, since it may have a parameter for each.
    """
    t, (paths, size) = y.new_tensor(time), y.shape
    slope, nudges = net.f(t, y).expand_as(y), _nudges(net, t, y, step)
    chosen = {0, paths // 2, paths - 1}
    chosen |= {int((values.abs() / nudges).amax(1).argmax()) for values in (y, slope)}
    rows = torch.tensor(sorted(chosen)).to(y.device)
    above, below = (
        torch.stack([net.f(t, y + nudge).expand_as(y)[rows] for nudge in side.diag()], 2)
        for side in (nudges, -nudges)
    )
    # An overflow is as steep as can be. No value on one side is only the edge of a domain.
    overflows = above.isinf() | below.isinf() | (above.isnan() & below.isnan())
    jacobians = ((above - below) / (2 * nudges)).nan_to_num(0.0).masked_fill(overflows, -1e30)
    return [
        Couplings(jacobian).modes(to_numpy(jacobian.diagonal()).astype("f8"), np.ones(size))
        for jacobian in jacobians
    ]


def _nudges(net: NetworkEquation, t: Tensor, y: Tensor, step: float) -> Tensor:
    """About how far each element moves in a step, which is well clear of its rounding."""
    moves = step * net.f(t, y).abs() + math.sqrt(step) * net.g(t, y).abs()
    nudges = (moves + 0.01 * y.abs()).nan_to_num(0.0, 0.0).mean(0)
    return torch.where(nudges > 0, nudges, 1e-6)


@torch.no_grad()
def own_step(
    net: NetworkEquation, time: float, y: Tensor, step: float, method: str, duration: float
) -> float:
    """Shorten `step` as far as the states `y` need it."""
    if net.elements > MAX_ELEMENTS:
        raise ValueError(
            f"{type(net).__name__} has its own equation, whose step can be chosen for up to "
            f"{MAX_ELEMENTS} elements. Pass dt, or use force= and transfer= instead."
        )
    t = y.new_tensor(time)
    nudges = _nudges(net, t, y, step)
    # Noise that depends on the state is integrated only to first order.
    flutter = ((net.g(t, y + nudges) - net.g(t, y - nudges)) / (2 * nudges)).expand_as(y)
    rate = max(1 / step, float(flutter.nan_to_num().square().median(0).values.max()) / 0.02)
    for modes in own_modes(net, time, y, step):
        relaxing = np.hypot(modes.real.clip(max=0), modes.imag).max(initial=0)
        ringing = ringing_step(modes, method, duration)
        rate = max(rate, relaxing / RELAXING, modes.real.max(initial=0) / GROWING, 1 / ringing)
    return float(1 / rate)


def step_at_zero(net: NetworkEquation, step: float) -> float:
    """Shorten `step` as far as a state of zero needs it, if the network is small enough to tell."""
    if net.elements > MAX_ELEMENTS or math.isinf(step):
        return step
    width = net.elements * (1 if net.correlation_time is None else 2)
    return own_step(net, 0, net.decay.new_zeros(1, width), step, "heun", math.inf)
