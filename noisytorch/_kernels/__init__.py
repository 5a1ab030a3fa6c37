"""Numba kernels. They know arrays, not modules, and importing one imports Numba."""

from noisytorch._interrupts import holding_interrupts

# A Numba that is half imported can never be imported again.
with holding_interrupts(firmly=True):
    import numba  # noqa: F401
