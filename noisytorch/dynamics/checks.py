"""Turn what users bring into tensors and numbers, or say what is wrong with it."""

import math

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.types import Device

from noisytorch._checks import check_count

_NOT_FINITE = "{} holds NaN or infinity. Every value must be finite."


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values. Half precision becomes float32."""
    tensor = tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
    return tensor.detach().cpu().contiguous().numpy()


def as_array(name: str, value: ArrayLike) -> np.ndarray:
    """Return `value` as a new, finite float64 array. No float64 tensor is made on the way."""
    try:
        array = np.array(to_numpy(value) if isinstance(value, Tensor) else value, order="C")
        if array.dtype.kind not in "biufc":
            raise TypeError(f"it holds {array.dtype.name}")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or an array of numbers: {error}.") from None
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, but is {array.dtype.name}.")
    if not np.isfinite(array).all():
        raise ValueError(_NOT_FINITE.format(name))
    return array.astype(np.float64, copy=False)


def as_tensor(name: str, value: ArrayLike, dtype: torch.dtype, device: Device = None) -> Tensor:
    """Return `value` as a finite real tensor. A tensor keeps its gradient."""
    if not isinstance(value, Tensor) or value.is_complex():
        with np.errstate(over="ignore"):
            array = as_array(name, value).astype(
                "f8" if dtype == torch.float64 else "f4", copy=False
            )
        value = torch.from_numpy(array)
    # Only the CPU is sure to have float64, so the dtype changes there.
    value = value.to(dtype).to(device) if value.is_cpu else value.to(device).to(dtype)
    check_finite(name, value)
    return value


def as_double(name: str, value: ArrayLike) -> Tensor:
    """Return `value` as the theory takes it: in float64, on the CPU."""
    return as_tensor(name, value, torch.float64, "cpu")


def check_finite(name: str, value: Tensor) -> None:
    values = value.detach() if value.requires_grad else value
    values = values.coalesce().values() if values.is_sparse else values
    # A sum is far quicker than a test of each entry, which is needed only if it overflows.
    if not math.isfinite(values.sum().item()) and not values.isfinite().all():
        raise ValueError(_NOT_FINITE.format(name))


def check_sign(name: str, value: Tensor | np.ndarray, *, zero: bool) -> None:
    """Raise unless every entry is positive, or also zero if `zero`."""
    value = value.detach() if isinstance(value, Tensor) else value
    lowest = 1.0 if 0 in value.shape else value.min().item()
    if lowest < 0 or (lowest == 0 and not zero):
        bound = "at least 0" if zero else "positive"
        raise ValueError(f"{name} must be {bound}, but holds {lowest:g}.")


def per_element(
    name: str, value: ArrayLike, size: int, dtype: torch.dtype, device: Device = None
) -> Tensor:
    """Return a new (size,) tensor from one number or from `size` of them."""
    tensor = as_tensor(name, value, dtype, device).detach()
    if tensor.shape not in ((), (size,)):
        raise ValueError(
            f"{name} must be one number or one for each of the {size} elements, "
            f"but has shape {tuple(tensor.shape)}."
        )
    return tensor.expand(size).clone()


def as_square(name: str, value: ArrayLike, dtype: torch.dtype, device: Device = None) -> Tensor:
    """Return a new (elements, elements) tensor, dense or sparse COO."""
    if isinstance(value, Tensor) and value.layout != torch.strided:
        value = value.to_sparse().coalesce()
    matrix = as_tensor(name, value, dtype, device).detach().clone()
    if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1] or not len(matrix):
        raise ValueError(
            f"{name} must have shape (elements, elements), but has {tuple(matrix.shape)}."
        )
    return matrix


def as_rows(
    name: str, value: ArrayLike | None, size: int, dtype: torch.dtype, device: Device = None
) -> Tensor:
    """Return ([rows,] size) values as (rows, size). None is one row of zeros."""
    if value is None:
        return torch.zeros(1, size, dtype=dtype, device=device)
    rows = as_tensor(name, value, dtype, device)
    if rows.dim() not in (1, 2) or rows.shape[-1] != size or not len(rows):
        raise ValueError(
            f"{name} must have shape ({size},) or (paths, {size}), with a value for every "
            f"element, but has {tuple(rows.shape)}."
        )
    return rows.reshape(-1, size)


def as_times(name: str, value: ArrayLike) -> np.ndarray:
    """Return strictly increasing times as a float64 vector."""
    times = as_array(name, value)
    if times.ndim != 1 or not len(times):
        raise ValueError(f"{name} must be a vector of times, but has shape {tuple(times.shape)}.")
    for k in (times[1:] <= times[:-1]).nonzero()[0][:1]:
        raise ValueError(
            f"{name} must be strictly increasing, but {name}[{k}] = {times[k]:g} is followed by "
            f"{times[k + 1]:g}. Sort them, or use float64 if rounding has made them equal."
        )
    return times


def as_number(name: str, value: ArrayLike) -> float:
    """Return one positive number."""
    if type(value) is float and 0 < value < math.inf:  # A short run is mostly such checks.
        return value
    array = as_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be a single number, but has shape {array.shape}.")
    check_sign(name, array, zero=False)
    return array.item()


def as_probability(name: str, value: ArrayLike) -> float:
    if (number := as_number(name, value)) >= 1:
        raise ValueError(f"{name} must be below 1, but is {number:g}.")
    return number


def count_paths(paths: int, **counts: int) -> int:
    """Return the number of paths that the arguments agree on. A count of 1 is shared."""
    counts = {"paths": check_count("paths", paths, 1), **counts}
    counts = {name: count for name, count in counts.items() if count != 1}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        found = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise ValueError(
            f"The numbers of paths must agree, but there are {found}. To run each row several "
            "times, repeat it with repeat_interleave."
        )
    return max(counts.values(), default=1)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        *first, last = (f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {', '.join(first)} or {last}, but is {value!r}.")


def overrides(instance: object, base: type, name: str) -> bool:
    """Whether a subclass, or the instance itself, has put its own `name` over that of `base`."""
    return name in vars(instance) or getattr(type(instance), name, 0) != getattr(base, name, 0)


def check_memory(what: str, size: float, mend: str) -> None:
    """Raise if `size` bytes is over half of the machine's memory."""
    if size > 1e9 and size > (memory := psutil.virtual_memory().total) / 2:
        raise ValueError(
            f"{what} would need {size / 1e9:,.1f} GB of memory, and the limit here is "
            f"{memory / 2e9:.1f} GB. {mend}"
        )
