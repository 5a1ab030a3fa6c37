"""An optimiser for ranges alone, which works beside the user's."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from noisytorch.devices.ranges.learning import start_learning
from noisytorch.running.ranks import average_gradients

RANGE_RATE = 0.05  # A step changes a range by about this share.

Moments = dict[str, dict[str, Tensor]]  # Adam's state, by the label of a range.


def adam(groups: list[dict[str, Any]]) -> Optimizer:
    """Return Adam, fused where torch can."""
    tensors = [tensor for group in groups for tensor in group["params"]]
    fits = all(t.device.type in ("cpu", "cuda") and t.is_floating_point() for t in tensors)
    return torch.optim.Adam(groups, fused=fits or None)


def drop_overflow(parameters: Iterable[nn.Parameter]) -> None:
    """Zero the gradients that are not finite, as loss scaling makes some, without waiting."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.nan_to_num_(0.0, 0.0, 0.0)


class RangeOptimizer:
    """Trains the ranges that no other optimiser holds.

    Args:
        moments: An earlier result of `moments`.
    """

    def __init__(self, rate: float, moments: Moments | None = None) -> None:
        self._rate, self._loaded = rate, moments or {}
        self._parameters: dict[str, nn.Parameter] = {}
        self._adam: Optimizer | None = None

    def adopt(self, model: nn.Module, others: Sequence[Optimizer]) -> None:
        """Take on the ranges that the model has now."""
        taken = {id(p) for other in others for group in other.param_groups for p in group["params"]}
        found, moments = start_learning(model, uncalibrated=False), self.moments()
        self._parameters = {label: p for label, p in found.items() if id(p) not in taken}
        if self._parameters:
            self._adam = adam([{"params": list(self._parameters.values())}])
            state = {n: moments[k] for n, k in enumerate(self._parameters) if moments.get(k)}
            self._adam.load_state_dict(self._adam.state_dict() | {"state": state})

    def step(self, others: Sequence[Optimizer]) -> None:
        """Take one step on all ranks. The rate falls as that of the first other optimiser does."""
        if self._adam is None:
            return
        group = others[0].param_groups[0] if others else {}
        share = float(group["lr"] / group["initial_lr"]) if group.get("initial_lr") else 1.0
        self._adam.param_groups[0]["lr"] = self._rate * min(share, 1.0)
        average_gradients(list(self._parameters.values()))
        drop_overflow(self._parameters.values())
        self._adam.step()
        self._adam.zero_grad()

    def moments(self) -> Moments:
        """Return Adam's state for each range."""
        if self._adam is None:
            return self._loaded
        return {label: dict(self._adam.state[p]) for label, p in self._parameters.items()}

    def release(self) -> None:
        """Have the ranges ask for no more gradients."""
        for parameter in self._parameters.values():
            parameter.requires_grad_(False).grad = None
