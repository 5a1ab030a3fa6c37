"""Numba kernels. They know arrays and not tensors, and `_launcher` runs them."""

from noisytorch._interrupts import holding_interrupts

# A Numba that is half imported can never be imported again.
with holding_interrupts(firmly=True):
    import numba  # noqa: F401
