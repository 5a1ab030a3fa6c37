"""P(true) from sample paths, with the likelihood-ratio gradient, which sees switching.

The gradient of a probability is the mean of (outcome - its mean) times the gradient of the path's
log likelihood. Euler's steps are Gaussian, so that likelihood is exact for the paths as simulated.
"""

from typing import Any

import torch
from torch import Tensor

from noisytorch.dynamics.equation import NetworkEquation, drift, noise_level
from noisytorch.dynamics.simulation.gate_sampling import read_outputs
from noisytorch.dynamics.simulation.paths import stream_states
from noisytorch.dynamics.simulation.run import Run


def sampled_probability(net: NetworkEquation, inputs: Tensor, y0: Tensor, time: float) -> Tensor:
    """P(true) at `time`, (rows, outputs), for `inputs` and starts `y0`, (rows, paths, elements)."""
    drive = inputs.repeat_interleave(y0.shape[1], 0)
    run = Run(net, [0, time], y0.flatten(0, 1), drive, None, 1, None, "euler")
    terms = run.terms
    trained = (terms.coupling, terms.decay, terms.diffusion, terms.bias)
    return run.complete(lambda run: _Probability.apply(run, len(y0), *trained))


class _Probability(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, rows: int, *terms: Tensor) -> Tensor:
        last = torch.cat(list(stream_states(run)))[-1]
        true = read_outputs(last, run.net.outputs).to(last.dtype).unflatten(0, (rows, -1))
        ctx.run = run
        ctx.save_for_backward(true, *terms)
        return true.mean(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        run, (true, *saved) = ctx.run.at_every_step(), ctx.saved_tensors
        # The mean includes the path itself, and dividing by one path fewer makes up for that.
        weight = ((true - true.mean(1, True)) * gradient[:, None]).sum(2) / (true.shape[1] - 1)
        needs = zip(saved, ctx.needs_input_grad[2:], strict=True)
        coupling, decay, diffusion, bias = terms = [t.detach().requires_grad_(n) for t, n in needs]
        h, y, weight = float(run.grid.sizes[0]), run.terms.y0.detach(), weight.view(-1, 1)
        # The same noise gives the same paths again, so that none had to be stored.
        for after in stream_states(run, values=2**17):
            before, y = torch.cat([y[None], after[:-1]]), after[-1]
            with torch.enable_grad():
                flat = before.flatten(0, 1)
                mean = drift(run.net, flat, coupling, decay, bias.new_zeros(()))
                mean = mean.view_as(after) + bias
                level = noise_level(run.net, flat, coupling, diffusion)
                level = level.view_as(after) if level.dim() > 1 else level
                residual = (after - before).sub_(mean.detach(), alpha=h).div_(level.detach())
                # These have the gradient of -residual^2 / 2h - log(level), in fewer operations.
                score = (mean * (residual * (weight / level.detach()))).sum()
                if level.requires_grad:
                    score += (level.abs().log() * (weight * (residual.square() / h - 1))).sum()
                score.backward(inputs=[term for term in terms if term.requires_grad])
        return None, None, *(term.grad for term in terms)
