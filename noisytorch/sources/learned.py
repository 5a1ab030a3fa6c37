"""The pass of a site whose full scale is trained.

Such a site keeps the range that it started from, and a parameter: the logarithm of a factor on it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._compat import eager_apply
from noisytorch._launcher import FLOAT32_OR_64, kernels_for, kernels_on
from noisytorch.noise.draws import draw_key
from noisytorch.sources.site.fused import plain_noise
from noisytorch.sources.site.response import Response

_LARGEST_LOG = 60.0


def log_factors(values: Any, *shape: int, device: Any = "cpu") -> nn.Parameter:
    """Return the parameter of some ranges. It asks for no gradient yet."""
    with torch.inference_mode(False):
        data = torch.tensor(values, dtype=torch.float32, device=device).expand(shape).clone()
        return nn.Parameter(data, requires_grad=False)


def factor_of(log_factor: float) -> float:
    """Return the factor for a value of the parameter, or raise if training has run away."""
    if not abs(log_factor) < _LARGEST_LOG:
        raise FloatingPointError(
            f"Training has multiplied a range by exp({log_factor:.3g}). Go back to a checkpoint, "
            "and lower the learning rate; Adam at 0.05 suits range_parameters."
        )
    return math.exp(log_factor)


def unit_factor(log_factor: Tensor) -> Tensor:
    """Return 1, with the gradient of a factor that is already part of the range."""
    return (log_factor - log_factor.detach()).exp()


def peak_log(signal: Tensor) -> Tensor:
    """Return 0, with the gradient of the logarithm of the signal's largest magnitude."""
    values = signal.detach()
    peak = (sizes := values.abs()).amax()
    # One product with a constant. The backward passes of `abs` and `amax` take far longer.
    slope = values.sgn().mul_(sizes == peak)
    size = torch.vdot(slope.flatten(), signal.flatten()).real
    return (size - size.detach()) / size.detach().clamp(torch.finfo(peak.dtype).tiny ** 0.5)


def apply_proportional(
    log_factor: Tensor, signal: Tensor, response: Response, trailing: int
) -> Tensor:
    """Do `apply_noise` with the range times a factor, on the kernel, for a proportional law."""
    return _learn_fused(signal.contiguous(), log_factor, response, draw_key(), trailing)


class _Learn(torch.autograd.Function):
    """The fused noise pass, with the gradient of k site(signal / k) for the logarithm of k."""

    @staticmethod
    def forward(ctx: Any, signal: Tensor, log_factor: Tensor, *settings: Any) -> Tensor:
        response, key, trailing = ctx.settings = settings
        ctx.levels = response.levels_at(factor_of(log_factor.item()))
        out = kernels_on(signal).noise(signal, ctx.levels, key, trailing)
        ctx.save_for_backward(signal, log_factor, out.clone())  # The model may edit `out`.
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (signal, log_factor, out), (response, key, trailing) = ctx.saved_tensors, ctx.settings
        kernels = kernels_for(grad, dtypes=FLOAT32_OR_64)
        if (again := torch.is_grad_enabled()) or kernels is None:
            with torch.enable_grad():
                signal = signal if signal.requires_grad else signal.detach().requires_grad_()
                # A view keeps the two slopes apart where the factor follows the signal's peak.
                signal, factor = signal.view_as(signal), log_factor.exp()
                out = plain_noise(signal, response, key, trailing, factor)
            slopes = torch.autograd.grad(out, (signal, factor), grad, create_graph=again)
            return slopes[0], slopes[1] * factor, None, None, None
        grad = grad.contiguous()
        pulled = kernels.noise(signal, ctx.levels, key, trailing, grad)
        slope = kernels.range_slope(signal, pulled, out, grad)
        d_log = torch.scalar_tensor(slope, dtype=log_factor.dtype, device="cpu")
        return pulled, d_log, None, None, None


_learn_fused = eager_apply(_Learn)
