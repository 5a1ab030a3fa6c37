"""Check which dimensions of a signal hold a layer's neurons, and which one is time."""

import operator
from collections.abc import Iterable, Sequence

from noisytorch.noise.memory import CALLS


def check_neuron_dims(dims: int | Iterable[int] | None) -> tuple[int, ...] | None:
    """Return `neuron_dims` as a tuple, or None for the default."""
    if dims is None:
        return None
    try:
        items = list(dims) if isinstance(dims, Iterable) else [dims]
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        checked = tuple(operator.index(item) for item in items)
    except TypeError:
        raise TypeError(
            f"neuron_dims must be an integer or a tuple of integers, but is {dims!r}."
        ) from None
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"neuron_dims must name one or more distinct dimensions, but is {dims!r}.")
    return checked


def check_dims_fit(
    dims: tuple[int, ...], rank: int, signal: str, name: str = "neuron_dims"
) -> tuple[int, ...]:
    """Return `dims` negative and ascending, or raise unless a tensor of this rank has them."""
    negative = sorted(dim - rank if dim >= 0 else dim for dim in dims)
    if negative[0] < -rank or negative[-1] >= 0 or len(set(negative)) < len(negative):
        raise ValueError(
            f"{name}={dims} does not name distinct dimensions of {signal}, which has {rank}. "
            f"Choose from {-rank} to {rank - 1}."
        )
    return tuple(negative)


def check_time_dim(dim: int | str | None) -> int | str | None:
    """Return `time_dim`, or raise unless it is a dimension, "calls" or None."""
    if dim is None or (isinstance(dim, str) and dim == CALLS):
        return dim
    if isinstance(dim, bool | str) or not hasattr(dim, "__index__"):
        raise TypeError(f'time_dim must be an integer or "{CALLS}", but is {dim!r}.')
    return operator.index(dim)


def check_fit(values: Sequence[int], signal: Sequence[int], dims: Sequence[int]) -> None:
    """Raise unless values of this shape go with a signal's neurons, in a way that is plain."""
    long = [at for at in range(-len(values), 0) if values[at] > 1]
    fits = len(values) <= len(signal) and all(
        at in dims and values[at] == signal[at] for at in long
    )
    if long and not (fits and len(values) >= -dims[0]):
        raise ValueError(
            f"A law has values shaped {tuple(values)}, but its signal is {tuple(signal)}, with the "
            f"neurons in {tuple(dims)}. Give each site its own with set_noise, shaped (neurons,) "
            "or, after a 2-D convolution, (channels, 1, 1)."
        )
