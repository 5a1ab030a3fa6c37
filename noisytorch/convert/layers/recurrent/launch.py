"""Lay out a recurrent layer's weights for the fused kernel, and spread its work over threads."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from noisytorch.sources.site.response import Response

# The slots of the kernel's sums that the gates fill, from the input and from the state.
SLOTS = {
    "LSTM": ([0, 1, 2, 3], [0, 1, 2, 3]),
    "GRU": ([0, 1, 2], [0, 1, 3]),
    "RNN_TANH": ([0], [0]),
    "RNN_RELU": ([0], [0]),
}
_CACHED_BYTES = 2**23  # Larger weights come from main memory at every step.
_HUGE = 2**21


class Job(NamedTuple):
    """One layer and direction, with a key for each step."""

    mode: str
    reverse: bool
    sizes: list[int]
    keys: Tensor | None
    response: Response  # With kernel levels.

    def launch(
        self,
        kernel: Callable[..., None],
        panels: Tensor,
        out: np.ndarray,
        left: np.ndarray,
        *arrays: object,
        backward: bool = False,
    ) -> None:
        """Run a kernel, each step of which multiplies rows of `left` into rows of `out`.

        Threads take sequences of their own, and need never wait for each other. If the weights
        are too large for that, they take a part of each step's product instead.
        """
        from noisytorch._kernels.product import multiply
        from noisytorch._kernels.recurrent import AFTER, BEFORE, GROUP, MODES, WHOLE
        from noisytorch._kernels.threads import run_split

        assert self.keys is not None
        assert self.response.kernel_levels is not None
        starts = np.array([0, *itertools.accumulate(self.sizes)])
        levels, weights = self.response.kernel_levels.numpy(), panels.numpy()
        plan = (MODES.index(self.mode), self.reverse, starts, self.keys.numpy(), levels)
        steps, groups = len(self.sizes), -(-self.sizes[0] // GROUP)
        if weights.nbytes < _CACHED_BYTES:
            work = int(starts[-1]) * weights.size // 64
            run_split(kernel, groups, work, (*plan, 0, steps, WHOLE), weights, *arrays)
            return
        for turn in range(steps)[:: -1 if backward else 1]:
            t = steps - 1 - turn if self.reverse else turn
            # An array has a row for each step of each sequence, or one for each sequence.
            operands = (
                a[starts[t] * (len(a) == starts[-1]) :][: self.sizes[t]] for a in (out, left)
            )
            kernel(0, groups, (*plan, turn, turn + 1, BEFORE), weights, *arrays)
            run_split(multiply, len(weights), weights.size, *operands, weights)
            kernel(0, groups, (*plan, turn, turn + 1, AFTER), weights, *arrays)


class _Layout(NamedTuple):
    """Where the rows of the input's and the state's matrix lie in a row of the kernel's sums."""

    slot: int
    width: int
    from_input: np.ndarray
    from_state: np.ndarray


@functools.lru_cache(maxsize=64)
def layout(mode: str, hidden: int) -> _Layout:
    """Return the layout for a hidden size."""
    from noisytorch._kernels.product import LANES, PANEL

    slot = -(-hidden // LANES) * LANES
    slots = SLOTS[mode]
    places = ((slot * np.array(own)[:, None] + np.arange(hidden)).ravel() for own in slots)
    return _Layout(slot, -(-(slots[1][-1] + 1) * slot // PANEL) * PANEL, *places)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array, which shares the memory of a contiguous tensor."""
    return tensor.detach().contiguous().numpy()


def new_rows(like: Tensor, rows: int, columns: int, zeros: bool = False) -> Tensor:
    """Return a new matrix. NumPy asks for huge pages, which a long sequence fills far faster."""
    if rows * columns < _HUGE:
        return (like.new_zeros if zeros else like.new_empty)(rows, columns)
    return torch.from_numpy((np.zeros if zeros else np.empty)((rows, columns), f"f{like.itemsize}"))


def pack(panels: Tensor, part: Tensor, first: int, places: np.ndarray, transpose: bool) -> None:
    """Add a matrix or a bias to the panels, as `add_packed` describes."""
    from noisytorch._kernels.product import LANES, add_packed
    from noisytorch._kernels.threads import run_split

    # `numpy()` would pin the size of a parameter's storage, which FSDP frees between steps.
    matrix = np.from_dlpack(part.detach().contiguous()).reshape(len(places), -1)
    arguments = (panels.numpy(), matrix, first, places, transpose)
    run_split(add_packed, -(-len(places) // LANES), matrix.size, *arguments)
