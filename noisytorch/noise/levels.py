"""Settings of a law that differ from neuron to neuron."""

from dataclasses import fields

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_level, is_several
from noisytorch.noise.tensors import constant_like, real_like


class ComparedByValue:
    """Mixed into a frozen dataclass whose fields may be tensors."""

    def _values(self) -> tuple[object, ...]:
        own = [getattr(self, field.name) for field in fields(self)]  # type: ignore[arg-type]
        return tuple((v.shape, *v.flatten().tolist()) if isinstance(v, Tensor) else v for v in own)

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is type(self)
        return isinstance(other, ComparedByValue) and is_alike and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())


def check_values(name: str, values: ArrayLike | Tensor) -> Tensor:
    """Return a float32 copy on the CPU, or raise unless all of the values are finite and real."""
    if isinstance(values, Tensor):
        if values.requires_grad:
            raise TypeError(f"{name} cannot be trained, as a law never changes. Pass it detached.")
        values = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32))
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or not array.size:
        raise TypeError(f"{name} must be a real number, or one for each neuron, not {values!r}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    with torch.inference_mode(False):
        return torch.tensor(array.copy(), dtype=torch.float32, device="cpu")


def check_levels(name: str, levels: ArrayLike | Tensor) -> float | Tensor:
    """Return one standard deviation as a float, and several as a tensor."""
    if not is_several(levels):
        return check_level(name, levels)
    values = check_values(name, levels)
    least = check_level(name, values.min())
    return values if values.numel() > 1 and values.any() else least


def fitted(values: Tensor, signal: Tensor) -> Tensor:
    """Return a value for each neuron, in the signal's precision and on its device."""
    return constant_like(values, real_like(signal))
