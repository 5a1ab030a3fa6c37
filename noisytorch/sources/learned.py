"""The parameter of a range that is trained.

Such a range keeps the value that it started from, and a parameter: the logarithm of a factor on it.
"""

import math

import torch
from torch import Tensor, nn

_LARGEST_LOG = 60.0


def log_factors(
    values: float | list[float], *shape: int, device: torch.device | str = "cpu"
) -> nn.Parameter:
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
