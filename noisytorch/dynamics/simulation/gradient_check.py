"""Keep the gradient of sample paths from passing for that of their mean.

A path's gradient says how it moves within its well. A change of the parameters also sends a few
paths to another well, and no gradient sees that. So the run is repeated with the same noise and
the bias nudged both ways, to find how much of the response comes as such jumps.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.simulation.paths import stream_states
from noisytorch.dynamics.simulation.run import Run

_MOST_MISSED = 0.25
_LONG = 10  # relaxation times


def check_gradient(run: Run, path: Tensor, gradients: tuple[Tensor, ...]) -> None:
    """Raise or warn if the gradient that reaches `path` would lead to a misleading one."""
    if gradients[0] is None:
        return
    missed = missed_share(run, path[-1], gradients[0])
    if missed <= _MOST_MISSED:
        return
    message = (
        f"The gradient of these paths cannot see them change wells, and that is about {missed:.0%} "
        "of how their mean responds. Train through dynamics.BistableLayer or JumpModel, whose "
        "gradients see switching. If you want the derivative of these very paths, pass "
        "check_gradient=False to simulate."
    )
    # In a short run it is the first choice of a well that is missed, which many losses ignore.
    if run.ts[-1] - run.ts[0] < _LONG * run.scales.relaxation:
        warnings.warn(message, stacklevel=2)
    else:
        raise RuntimeError(message)


@torch.no_grad()
def missed_share(run: Run, last: Tensor, gradient: Tensor) -> float:
    """The share of the response to a nudge that is not linear in it, where the loss looks."""
    net, terms, weights = run.net, run.terms, gradient[1:].abs().mean(1, keepdim=True)
    level = terms.diffusion
    if net.coupling_noise or "g" in run.own_terms:
        level = net.g(last.new_tensor(run.ts[-1]), last).expand_as(last).abs().mean(0)
    if not level.any() or not weights.any():
        return 0.0
    copies = max(1, min(1024, 8192 // run.size) // run.paths)
    if terms.waveform.shape[1] > 1:
        copies = max(1, min(copies, 2**24 // terms.waveform.numel()))
        terms = terms._replace(waveform=terms.waveform.repeat(1, copies, 1))
    y0, bias = (rows.expand(run.paths, -1).repeat(copies, 1) for rows in (terms.y0, terms.bias))
    # This changes the odds of a well by a few per cent, or by less if many paths can resolve it.
    time = min(run.ts[-1] - run.ts[0], _LONG * run.scales.relaxation)
    sides = np.random.default_rng(run.key).choice(np.array([-1, 1], np.float32), tuple(y0.shape))
    nudge = torch.from_numpy(sides).to(y0) * level * 64 / max(len(y0), 1024) / time**0.5
    runs = [run.with_terms(terms._replace(y0=y0, bias=bias + k * nudge)) for k in (-1, 0, 1)]
    whole, jumps, done = 0.0, 0.0, 0
    for below, middle, above in zip(*map(stream_states, runs), strict=True):
        weight, done = weights[done : done + len(middle)], done + len(middle)
        move, bend = (above - below).abs(), (above + below - 2 * middle).abs()
        jumped = bend > torch.maximum(move / 2, 1e-3 * middle.abs())
        whole += float((weight * move).sum())
        jumps += float((weight * move * jumped).sum())
    return jumps / whole if whole else 0.0
