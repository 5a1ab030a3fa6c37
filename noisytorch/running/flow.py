"""Follow labels from tensor to tensor through the operations of one pass."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from noisytorch._compat import DispatchMode, Operation, has_storage, tree_leaves

Labels = frozenset[Hashable]
_NONE: Labels = frozenset()


class DataFlow(DispatchMode):
    """While active, gives the results of each operation the labels that `combine` returns.

    Labels belong to memory, so a view shares them, and so does a tensor written through a view.
    """

    def __init__(self) -> None:
        super().__init__()
        self._of_storage: Any = weakref.WeakKeyDictionary()
        self._of_tensor = WeakIdKeyDictionary()  # Slower, but a tensor's `==` is no identity.

    def _place(self, tensor: Tensor) -> tuple[Any, Any]:
        if tensor.layout == torch.strided and has_storage(tensor):
            return self._of_storage, tensor.untyped_storage()
        return self._of_tensor, tensor

    def labels(self, tensor: Tensor) -> Labels:
        """Return the labels of a tensor."""
        table, key = self._place(tensor)
        return table.get(key, _NONE)

    def label(self, tensor: Tensor, labels: Labels) -> None:
        """Add labels to a tensor."""
        self.relabel(tensor, self.labels(tensor) | labels)

    def relabel(self, tensor: Tensor, labels: Labels) -> Tensor:
        """Replace the labels of a tensor, and return it."""
        table, key = self._place(tensor)
        table[key] = labels
        return tensor

    def labelled_bytes(self) -> int:
        """Return the size of the labelled memory that is still in use."""
        return sum(storage.nbytes() for storage in self._of_storage)

    def combine(self, operation: Operation, inputs: list[Tensor]) -> Labels:
        """Return the labels of the result of an aten operation."""
        return frozenset().union(*map(self.labels, inputs))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if labels := self.combine(func, tensors_in((args, kwargs))):
            for tensor in tensors_in(result):
                self.label(tensor, labels)
        return result


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors inside nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
