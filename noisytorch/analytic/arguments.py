"""Checks on what users pass to the analytic functions."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.noise.laws.gaussian import Noise


def as_double(name: str, value: ArrayLike) -> Tensor:
    """Return real, finite numbers as a float64 tensor, keeping a tensor's device and graph."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, an array or a list of numbers.") from error
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, but is complex.")
    tensor = tensor.double()
    if not math.isfinite(tensor.sum().item()):  # One pass, where `isfinite` takes four.
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return tensor


def absolute_noise(noise: Noise | None) -> Noise:
    """Return a noise in the signal's units, with None read as no noise."""
    if noise is None:
        return Noise()
    if not isinstance(noise, Noise) or noise.gaussian_levels(1.0) is None:
        raise TypeError(f"noise must be a Noise with its own formula, or None, but is {noise!r}.")
    if noise.relative:
        raise ValueError(
            f"{noise} is relative to a full scale, and a linear network has none. Multiply the two "
            "additive levels by the full scale and pass them with relative=False."
        )
    return noise
