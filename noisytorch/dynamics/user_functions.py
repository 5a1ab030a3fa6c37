"""A user's force and transfer function: checked, differentiated and sampled."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from noisytorch.dynamics.checks import to_numpy

Function = Callable[[Tensor], Tensor]

_SIZES = np.append(np.geomspace(0.013, 97, 14), [1.3e-15, 1.3e5])
_PROBES = np.append(-_SIZES, _SIZES)


def with_slope(function: Function, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return an elementwise function of `y` and its derivative. Both take gradients."""
    value, pull_back, *_ = torch.func.vjp(function, y)
    return value, pull_back(torch.ones_like(value))[0]


def in_double(function: Function | None) -> Function | None:
    """Return the function for float64 states on the CPU. Only a module needs a copy for that."""
    if isinstance(function, nn.Module):
        return copy.deepcopy(function).cpu().double().requires_grad_(False)
    return function


class Functions:
    """Samples of the force and of the transfer function, for states like the (elements,) `like`.

    Attributes:
        shared: Whether every element has the same two functions.
        trainable: Whether they depend on a tensor that takes gradients.
        dtype: That in which they are called.
    """

    def __init__(self, force: Function | None, transfer: Function | None, like: Tensor) -> None:
        self._given = {"force": force, "transfer": transfer}
        self._like, self.shared, self.trainable = like, True, False
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        for name, function in self._given.items():
            if function is not None:
                self.shared &= self._probe(name)

    def _probe(self, name: str) -> bool:
        """Raise unless the function is elementwise. Return whether all elements share it."""
        size = len(self._like)
        values = self._call(name, _PROBES[:, None].repeat(size, 1))
        mixed = (np.arange(len(_PROBES))[:, None] ** 3 + np.arange(1, size + 1)) % len(_PROBES)
        if not _close(self._call(name, _PROBES[mixed]), np.take_along_axis(values, mixed, 0)):
            raise ValueError(
                f"{name} must be elementwise, but an entry of its result depends on other "
                "entries of y, or on chance. Let the elements interact through coupling."
            )
        return _close(values, values[:, :1])

    def _call(self, name: str, y: np.ndarray) -> np.ndarray:
        dtype, function = self.dtype, self._given[name]
        assert function is not None
        state = torch.from_numpy(y.astype("f8" if dtype == torch.float64 else "f4"))
        try:
            result = function(state.to(self._like.device))
        except Exception as error:
            raise TypeError(
                f"{name} must be a torch function of one tensor, such as lambda y: y - y**3. On a "
                f"{dtype} tensor of shape {y.shape} it gave: {error}"
            ) from error
        if not isinstance(result, Tensor) or result.shape != y.shape or result.dtype != dtype:
            kind = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, Tensor) else None
            raise TypeError(
                f"{name} must return a tensor like its argument, {dtype} {y.shape}, but returned "
                f"{kind or type(result).__name__}."
            )
        self.trainable |= result.requires_grad
        return to_numpy(result).astype(np.float64)

    def sample(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return both at the points `y`, as (rows, points). They default to 0 and tanh.

        Functions that differ between elements give a row for each, and take one row of `y` or as
        many.
        """
        size, results, y = len(self._like), [], np.atleast_2d(y)
        y = y if self.shared else np.broadcast_to(y, (size, y.shape[1]))
        for name, default in (("force", np.zeros_like), ("transfer", np.tanh)):
            if self._given[name] is None:
                values = default(y)
            elif self.shared:  # The function may count on a column for each element.
                padded = np.append(y, np.zeros(-y.size % size)).reshape(-1, size)
                values = self._call(name, padded).ravel()[: y.size].reshape(y.shape)
            else:
                values = self._call(name, np.ascontiguousarray(y.T)).T
            results.append(np.ascontiguousarray(values))
        return results[0], results[1]

    def grids(self, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return half-widths of grids that cover each element's limit, and each element's grid.

        A position and a velocity can differ by many decades, so only elements of about the same
        size share a grid.
        """
        top = limits.max()
        if self.shared and 16 * limits.min() > top:
            return top[None], np.zeros(len(limits), np.intp)
        widths = top / 16 ** np.floor(np.log2(top / limits) / 4)
        if self.shared:
            return np.unique(widths, return_inverse=True)
        return widths, np.arange(len(widths))


def _close(values: np.ndarray, expected: np.ndarray) -> bool:
    """Vector and scalar code may differ in the last digit."""
    return (values == expected).all() or np.allclose(values, expected, 1e-5, 0, equal_nan=True)
