"""The first moments of a run, which the jump model does not describe, by simulation.

An element takes a set time to slide into a well or out of one that has vanished. A jump at a
constant rate has no such delay.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics import checks
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.printing import with_progress
from noisytorch.dynamics.simulation import gate_sampling

PATHS = 2048


@contextlib.contextmanager
def _repeatably() -> Iterator[None]:
    """A theory gives the same answer twice, and leaves the user's random numbers alone."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def corrected(shares: Tensor, first: int, seen: Tensor) -> Tensor:
    """Return `shares` with what was `seen` for rows `first` onwards, wherever that is far off.

    The rest stays smooth and exact, and the gradient is that of `shares` throughout.
    """
    values, seen = shares.detach().clone(), seen.detach()
    part = values[first : first + len(seen)]
    part.copy_(
        torch.where((part - seen).abs() > 3 * gate_sampling.standard_error(seen, PATHS), seen, part)
    )
    return values + (shares - shares.detach())


class EarlyTimes:
    """Simulates a copy of a network under rows of `inputs`, from wells at +-`place`."""

    def __init__(self, net: NetworkEquation, inputs: Tensor, place: Tensor) -> None:
        self._net, self._place = net.with_values(), place.detach()
        self._inputs = checks.as_tensor("inputs", inputs.detach(), net.bias.dtype, net.bias.device)

    @_repeatably()
    def occupation(self, y0: Tensor, ts: np.ndarray) -> Tensor:
        """The share of paths in each of the 2^N states, (len(ts), rows, states).

        An element that is not well inside a well starts at its bottom, or at zero in either one.
        """
        size, shares = len(self._place), []
        y0 = torch.where(y0.abs() >= 0.75 * self._place, y0, y0.sign() * self._place)
        bits = 1 << torch.arange(size)
        for row in with_progress(range(len(self._inputs)), "Simulating", "row", True):
            inputs, start = self._inputs[row], y0[row % len(y0)]
            either = (2 * torch.randint(2, (PATHS, size)) - 1) * self._place
            starts = torch.where(start == 0, either, start).to(inputs)
            states = gate_sampling.states_at(self._net, inputs[None], starts[None], ts)[:, 0]
            index = ((states > 0).cpu() * bits).sum(-1)
            counts = torch.zeros(len(ts), 2**size, dtype=torch.int64)
            shares.append(counts.scatter_add_(1, index, torch.ones_like(index)).double() / PATHS)
        return torch.stack(shares, 1)

    @_repeatably()
    def worst_case(self, wanted: Tensor, ts: np.ndarray, outputs: tuple[int, ...]) -> Tensor:
        """As `JumpModel.worst_case`."""
        return gate_sampling.worst_case(
            self._net, self._inputs, wanted, ts, PATHS, outputs, self._place
        )

    def time_to(
        self, wanted: Tensor, probability: float, outputs: tuple[int, ...], end: float
    ) -> Tensor:
        """As `JumpModel.time_to`, but infinite for a row that is not there by `end`."""
        worst = partial(self.worst_case, wanted, outputs=outputs)
        return gate_sampling.first_times(worst, probability, end / 64, end)
