"""Exchange values between the processes of a distributed run."""

import time
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from noisytorch._compat import default_store
from noisytorch._interrupts import stop_if_interrupted

T = TypeVar("T")

_PATIENCE = 5.0  # Seconds that a rank waits before it says so.


def ranks() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Return the value of every rank, in order. All ranks must call it."""
    values = [value] * ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Give all ranks the mean of their gradients, where a missing one counts as zero."""
    if ranks() == 1 or not parameters:
        return
    own = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    total = torch.cat([grad.flatten() for grad in own])
    dist.all_reduce(total)
    for parameter, mean in zip(
        parameters, total.div_(ranks()).split([g.numel() for g in own]), strict=True
    ):
        parameter.grad = mean.view_as(parameter).to(parameter.dtype)


def await_ranks(advice: str) -> None:
    """Wait until every rank has called this as often, and say which ranks have not.

    A collective would hang silently, or pair up with an unrelated one on another rank. This goes
    through the process group's store, and gives up after the group's timeout.
    """
    if ranks() == 1:
        return
    store: Any = default_store()
    keys = [f"noisytorch/arrivals/{rank}" for rank in range(ranks())]
    own = keys[dist.get_rank()]
    calls, start, warned = store.add(own, 1), time.monotonic(), False
    try:
        while late := [rank for rank, key in enumerate(keys) if store.add(key, 0) < calls]:
            waited = time.monotonic() - start
            message = f"Rank {dist.get_rank()} has waited {waited:.0f} s for ranks {late}. {advice}"
            if waited > store.timeout.total_seconds():
                raise TimeoutError(message)
            if waited > _PATIENCE and not warned:
                warnings.warn(message, RuntimeWarning, stacklevel=4)
                warned = True
            stop_if_interrupted()
            time.sleep(min(waited, 0.1))
    except BaseException:
        store.add(own, -1)
        raise
