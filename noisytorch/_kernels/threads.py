"""Serial kernels on a thread pool. Numba's own `prange` kills forked DataLoader workers."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# Below this many elements for each thread, waking one costs more than it saves.
_WORK_PER_THREAD = 200_000


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="noisytorch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_split(function: Callable[..., object], items: int, work: int, *args: Any) -> None:
    """Call `function(start, stop, *args)` on ranges that cover `range(items)`.

    `work` is the whole job's size in element steps of about a nanosecond. It decides how many
    of torch's threads are worth using. The result must not depend on where the ranges end.
    """
    if work < 2 * _WORK_PER_THREAD:
        function(0, items, *args)
        return
    parts = max(1, min(torch.get_num_threads(), items, work // _WORK_PER_THREAD))
    first, *rest = [(items * i // parts, items * (i + 1) // parts) for i in range(parts)]
    futures = [_pool().submit(function, *span, *args) for span in rest]
    try:
        function(*first, *args)
    finally:  # The caller owns the memory, so no thread may outlive this call.
        for span, future in zip(rest, futures, strict=True):
            if future.cancel():  # No core was free to start it.
                function(*span, *args)
            else:
                future.result()
