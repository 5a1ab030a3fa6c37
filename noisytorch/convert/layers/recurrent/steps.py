"""One layer and direction of a recurrence in plain torch. The fused form is tested against it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from noisytorch._compat import sole_vmap
from noisytorch.convert.layers.tiled import LoadedMatrix
from noisytorch.sources.site.neuron_noise import NeuronNoise

State = tuple[Tensor, ...]  # (h,), or (h, c) for an LSTM.


def advance(mode: str, from_input: Tensor, from_state: Tensor, state: State) -> State:
    """Return the next state, given the two weighted sums of one step."""
    if mode == "LSTM":
        write, keep, candidate, read = (from_input + from_state).chunk(4, -1)
        c = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * c.tanh(), c
    if mode == "GRU":
        (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        candidate = (xn + (xr + hr).sigmoid() * hn).tanh()
        return (candidate + (xz + hz).sigmoid() * (state[0] - candidate),)
    drive = from_input + from_state
    return (drive.tanh() if mode == "RNN_TANH" else drive.relu(),)


def step_cell(
    mode: str,
    signal: Tensor,
    state: Tensor | Sequence[Tensor],
    input_weight: Tensor,
    weight: Tensor,
    input_bias: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor | State:
    """Do what `torch.lstm_cell` and its kin do, with each product as an operation of its own."""
    old = (state,) if isinstance(state, Tensor) else tuple(state)
    sums = F.linear(signal, input_weight, input_bias), F.linear(old[0], weight, bias)
    new = advance(mode, *sums, old)
    return new if mode == "LSTM" else new[0]


class Loop(NamedTuple):
    """One layer in one direction."""

    mode: str
    input_matrix: LoadedMatrix
    input_bias: Tensor | None
    matrix: LoadedMatrix
    bias: Tensor | None
    projection: LoadedMatrix | None
    site: NeuronNoise | None
    reverse: bool

    def run(
        self,
        inputs: Tensor,
        sizes: list[int],
        initial: State,
        noise: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, State]:
        """Run over packed rows, of which step t has `sizes[t]`. Return outputs and last state.

        `noise` stands in for the site.
        """
        outputs, site = [], noise or self.site
        state = initial
        for drive in self._drives(inputs, sizes):
            rows = len(drive)  # The sequences that are still running come first.
            live = state if rows == len(state[0]) else tuple(part[:rows] for part in state)
            h, *rest = advance(self.mode, drive, self.matrix.times(live[0], self.bias), live)
            h = h if self.projection is None else self.projection.times(h)
            h = h if site is None else site(h)
            outputs.append(h)
            state = tuple(
                new if rows == len(old) else torch.cat([new, old[rows:]])
                for new, old in zip((h, *rest), state, strict=True)
            )
        return torch.cat(outputs[::-1] if self.reverse else outputs), state

    def _drives(self, inputs: Tensor, sizes: list[int]) -> Iterable[Tensor]:
        """Return each step's sums from its input, in the order that the steps run."""
        order, times = -1 if self.reverse else 1, self.input_matrix.times
        if torch.is_grad_enabled() or sole_vmap() is None:
            return times(inputs, self.input_bias).split(sizes)[::order]
        # Those of all steps and all passes at once would be far too large for the cache.
        return (times(rows, self.input_bias) for rows in inputs.split(sizes)[::order])
