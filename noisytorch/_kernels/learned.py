"""The gradient for a learned range. `sources.learned` has its plain form."""

from typing import Any

from noisytorch._kernels.jit import kernel
from noisytorch._kernels.memory import vector_at


@kernel
def range_share(grad: int, out: int, pulled: int, signal: int, count: int, like: Any) -> float:
    """Return the sum of grad * out - pulled * signal, for the addresses of vectors like `like`."""
    grads, outs = vector_at(grad, count, like.dtype), vector_at(out, count, like.dtype)
    pulls, signals = vector_at(pulled, count, like.dtype), vector_at(signal, count, like.dtype)
    total = like.dtype.type(0)
    for i in range(count):
        total += grads[i] * outs[i] - pulls[i] * signals[i]
    return total
