"""The one place that chooses between a fused kernel and its plain torch form.

Callers ask `kernels_for` their tensors, and run plain torch if it gives None. They pass tensors and
numbers. Addresses, blocks, threads and packed layouts are known only here and in `_kernels`.
"""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from noisytorch._compat import dispatch_mode_count, is_eager, is_plain_memory

if TYPE_CHECKING:
    from noisytorch._launcher.cpu import Kernels

FLOAT32, FLOAT32_OR_64 = (torch.float32,), (torch.float32, torch.float64)
LIBRARY = torch.library.Library("noisytorch", "DEF")


@functools.cache
def _load_cpu() -> "Kernels":
    from noisytorch._launcher.cpu import Kernels  # This imports Numba, which takes its time.

    return Kernels()


# The kernels of each type of device. Those of a GPU would be one more entry, with the same methods.
_TABLE = {"cpu": _load_cpu}


def kernels_for(
    first: Tensor,
    *others: Tensor | None,
    dtypes: Collection[torch.dtype] = FLOAT32,
    has_backward: bool = False,
) -> "Kernels | None":
    """Return the kernels that can work on these tensors now, or None if plain torch must.

    Args:
        first: A tensor.
        others: Any further ones, which must share its device and dtype.
        dtypes: Those that the wanted kernel takes.
        has_backward: Whether the caller gives the gradient, as autograd cannot see into a kernel.
    """
    if not is_eager() or dispatch_mode_count():  # A compiler, transform or mode must see each step.
        return None
    if (dtype := first.dtype) not in dtypes or not is_plain_memory(first):
        return None
    is_cpu = first.is_cpu  # `device` is slow to read.
    for other in others:
        if other is not None:
            is_beside = other.is_cpu if is_cpu else other.device == first.device
            if not (is_beside and other.dtype is dtype and is_plain_memory(other)):
                return None
    if not has_backward and needs_gradient(first, *others):
        return None
    load = _TABLE.get("cpu" if is_cpu else first.device.type)
    return None if load is None else load()


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def has_kernels(tensor: Tensor) -> bool:
    """Whether the tensor's device has kernels, whose draws plain torch must then make too."""
    return tensor.is_cpu or tensor.device.type in _TABLE


def kernels_on(tensor: Tensor) -> "Kernels":
    """Return the kernels of the tensor's device, on a route that has been chosen already."""
    return _TABLE["cpu" if tensor.is_cpu else tensor.device.type]()


def define_operator(
    schema: str,
    run: Callable[..., Tensor],
    empty: Callable[..., Tensor],
    batched: Callable[..., tuple[Tensor, int]],
) -> None:
    """Make a kernel an operator in `torch.ops.noisytorch`, for `torch.compile` and `vmap`.

    Args:
        schema: Its name and arguments, in torch's notation.
        run: Does its work, on each device that has kernels.
        empty: Returns a tensor that is shaped like the result.
        batched: Its rule for `vmap`.
    """
    name = LIBRARY.define(schema)
    for device in _TABLE:
        LIBRARY.impl(name, run, device.upper())
    torch.library.register_fake(f"noisytorch::{name}", empty, lib=LIBRARY)
    torch.library.register_vmap(f"noisytorch::{name}", batched, lib=LIBRARY)
