"""The decorators that compile our kernels."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numba
import numpy as np
from llvmlite import ir
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.typing import Signature

from noisytorch._interrupts import holding_interrupts

Real = float | np.floating
Arrays = tuple[np.ndarray, ...]
Values = Sequence[ir.Value]  # The arguments of an intrinsic, in LLVM's form.
Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]  # Its types, and what writes its code.

# Leaving out the "no NaN" and "no infinity" flags keeps both meaningful inside kernels.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "arcp", "reassoc"},
}
# The cache is keyed by the same features, so a kernel may branch on them.
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile `function` on first use, and keep the result on disk where a folder is writable."""
    # Numba's cache watches only the function's own file, and so misses edits to a callee. It
    # names its files after the function, so a digest in the name covers the callees too.
    function.__qualname__ += f"_{_digest(function):08x}"
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Numba found no writable folder.
        compiled = numba.njit(**_OPTIONS)(function)
    # Ctrl-C inside the compiler can be swallowed, or free LLVM's memory twice and crash Python.
    compiled.compile = holding_interrupts(firmly=True)(compiled.compile)
    return compiled


def _digest(function: Callable[..., object]) -> int:
    """Hash this file, the function's, and those of the kernels that it can call."""
    files, pending = {__file__}, [function]
    while pending:
        scope = pending.pop().__globals__
        if scope["__file__"] not in files:
            files.add(scope["__file__"])
            # Kernels and intrinsics both wrap the function that they were made from.
            ours = (v for v in scope.values() if type(v).__module__.startswith("numba."))
            pending += [v.__wrapped__ for v in ours if hasattr(v, "__wrapped__")]
    return zlib.crc32(b"".join(Path(file).read_bytes() for file in sorted(files)))


def inline(function: Callable[..., object]) -> Dispatcher:
    """Compile a scalar helper into its callers, so that their loops vectorise."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)
