"""Find where a batch holds its samples, so that it can be split and its results told apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noisytorch._compat import tree_map_only
from noisytorch.running.flow import tensors_in
from noisytorch.running.inputs import Arguments


class SampleAxes(NamedTuple):
    """The dimension of the inputs and of the output that runs over a batch's samples."""

    of_inputs: int
    of_output: int
    samples: int

    def of(self, arguments: Arguments) -> "SampleAxes":
        """Return those of another batch for the same model."""
        return self._replace(samples=tensors_in(tuple(arguments))[0].shape[self.of_inputs])

    def take(self, arguments: Arguments, chosen: Sequence[int]) -> Arguments:
        """Return a batch of some of the samples."""

        def picked(tensor: Tensor) -> Tensor:
            if tensor.shape[self.of_inputs : self.of_inputs + 1] != (self.samples,):
                return tensor
            return tensor.index_select(self.of_inputs, torch.tensor(chosen, device=tensor.device))

        return Arguments(*tree_map_only(Tensor, picked, tuple(arguments)))

    def dealt(self, parts: int) -> list[Sequence[int]]:
        """Deal the samples out like cards, so that a sorted batch gives parts that are alike."""
        return [range(first, self.samples, parts) for first in range(min(parts, self.samples))]


def batch_is_second(model: nn.Module) -> bool:
    """Whether the model's sequences are shaped (steps, batch, features)."""
    return any(getattr(module, "batch_first", True) is False for module in model.modules())


def find_sample_axes(
    run: Callable[[Arguments], Tensor], arguments: Arguments, whole: Tensor
) -> SampleAxes | None:
    """Return axes along which a few samples alone give what they gave in `whole`, or None.

    `run` must be free of noise. The samples are the last ones, which a sequence would betray.
    """
    tensors = tensors_in(tuple(arguments))
    for dim in range(min(2, tensors[0].ndim)) if tensors else ():
        count = tensors[0].shape[dim]
        chosen = [count - 1] if count <= 8 else [count // 2, count - 1]
        guesses = [
            SampleAxes(dim, d, count) for d in (dim, 1 - dim) if whole.shape[d : d + 1] == (count,)
        ]
        if count < 2 or not guesses:
            continue
        try:
            found = run(guesses[0].take(arguments, chosen))
        except Exception:  # That dimension held features.
            continue
        for axes in guesses:
            expected = whole.index_select(axes.of_output, torch.tensor(chosen, device=whole.device))
            if found.shape == expected.shape and _close(found, expected):
                return axes
    return None


def _close(found: Tensor, expected: Tensor) -> bool:
    found, expected = ((1.0 * x).nan_to_num(0, 0, 0) for x in (found, expected))
    return bool((found - expected).norm() <= 1e-3 * expected.norm())
