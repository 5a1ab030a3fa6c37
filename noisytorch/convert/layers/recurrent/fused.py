"""One layer and direction of a recurrence as a single operation, on the CPU."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from noisytorch._compat import is_bare, sole_vmap
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.convert.layers.recurrent.launch import Job, as_array, layout, new_rows, pack
from noisytorch.convert.layers.recurrent.steps import Loop, State
from noisytorch.sources.learned import unit_factor
from noisytorch.sources.site.fused import plain_noise

Needs = Sequence[bool]  # Which of the operands need a gradient.


class Operands(NamedTuple):
    """The tensors of a job. With a `gain` and an `offset`, those stand in for the site's draws.

    `learned` is the parameter of the site's range, if that needs a gradient.
    """

    x: Tensor
    input_weight: Tensor
    weight: Tensor
    input_bias: Tensor | None
    bias: Tensor | None
    gain: Tensor | None
    offset: Tensor | None
    h: Tensor
    c: Tensor | None = None
    learned: Tensor | None = None

    @classmethod
    def of(
        cls,
        loop: Loop,
        rows: Tensor,
        initial: State,
        gain: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> "Operands":
        """Collect those of a loop."""
        weights = loop.input_matrix.weight, loop.matrix.weight
        return cls(rows, *weights, loop.input_bias, loop.bias, gain, offset, *initial)

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self[1:5]

    @property
    def initial(self) -> State:
        return (self.h,) if self.c is None else (self.h, self.c)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Operands":
        """Apply a function to the tensors that have a row for each step, or for each sequence."""
        rest: Any = (t if t is None else function(t) for t in self[5:])
        return Operands(function(self.x), *self.parameters, *rest)


def run_fused(job: Job, operands: Operands) -> State:
    """Return the output, and then the last state."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        return _Recurrence.apply(job, *operands)
    return _forward(job, operands, keep=False)[0]


def run_plain(job: Job, operands: Operands) -> State:
    """Do the same in plain torch."""
    x, input_weight, weight, input_bias, bias, gain, offset, *_ = operands
    order, response, outputs = -1 if job.reverse else 1, job.response, []
    keys = iter(() if job.keys is None else job.keys)
    given = zip(
        *(t.split(job.sizes)[::order] for t in (gain, offset) if t is not None), strict=True
    )
    limits = response.range
    factor = 1.0 if operands.learned is None else unit_factor(operands.learned)

    def site(h: Tensor) -> Tensor:
        if gain is None:
            outputs.append(plain_noise(h / factor, response, next(keys), 1) * factor)
            return outputs[-1]
        own_gain, own_offset = next(given)
        h = limits.clipped(h) if limits and response.clips else h
        outputs.append(torch.addcmul(own_offset, h, own_gain))
        return limits.rounded(outputs[-1]) if limits and response.rounds else outputs[-1]

    matrices = (Matrix(input_weight), input_bias, Matrix(weight), bias, None)
    _, final = Loop(job.mode, *matrices, site, job.reverse).run(x, job.sizes, operands.initial)
    return torch.cat(outputs[::order]), *final


def _padded(state: State, slot: int) -> tuple[Tensor, Tensor]:
    """Return copies of h and of the kernel's `memory`, for it to work on."""
    h = state[0].clone(memory_format=torch.contiguous_format)
    if len(state) == 1:
        return h, h.new_zeros(len(h), slot)
    return h, F.pad(state[1], (0, slot - h.shape[1])).contiguous()


def _forward(job: Job, tensors: Operands, keep: bool) -> tuple[State, list[Tensor]]:
    """Return the output with the last state, and what the backward pass needs if `keep` is set."""
    from noisytorch._kernels.product import PANEL
    from noisytorch._kernels.recurrent import run_forward

    x, input_weight, weight, input_bias, bias, gain, offset, *_ = tensors
    inputs, hidden = x.shape[1], weight.shape[1]
    slot, width, from_input, from_state = layout(job.mode, hidden)
    panels = x.new_zeros(width // PANEL, inputs + hidden + 1, PANEL)
    for part, first, places in (
        (input_weight, 0, from_input),
        (weight, inputs, from_state),
        (input_bias, inputs + hidden, from_input),
        (bias, inputs + hidden, from_state),
    ):
        if part is not None:
            pack(panels, part, first, places, True)
    h, memory = _padded(tensors.initial, slot)
    out, rows = new_rows(x, len(x), hidden), len(x) if keep else len(h)
    trace = [new_rows(x, rows, size) for size in (inputs + hidden + 1, width, slot, hidden)]
    state, arrays = (as_array(h), as_array(memory)), tuple(map(as_array, trace))
    given = tuple(as_array(out[:0] if t is None else t) for t in (gain, offset))
    arguments = (as_array(x), state, as_array(out), arrays, given)
    job.launch(run_forward, panels, arrays[1], arrays[0], *arguments)
    return (out, h, memory[:, :hidden])[: 1 + len(tensors.initial)], trace


def _backward(
    job: Job, tensors: Operands, trace: Sequence[Tensor], grads: State, needs: Needs
) -> Sequence[Tensor]:
    from noisytorch._kernels.product import PANEL
    from noisytorch._kernels.recurrent import run_backward

    x, input_weight, weight = tensors[:3]
    inputs, hidden = x.shape[1], weight.shape[1]
    slot, width, from_input, from_state = layout(job.mode, hidden)
    d_x, d_sums = x.new_empty(len(x), inputs * needs[0]), new_rows(x, len(x), width, zeros=True)
    panels = x.new_zeros(-(-(hidden + d_x.shape[1]) // PANEL), width, PANEL)
    pack(panels, weight, 0, from_state, False)
    if needs[0]:
        pack(panels, input_weight, hidden, from_input, False)
    d_h, d_memory = _padded(grads[1:], slot)
    d_state = (as_array(d_h), as_array(d_memory))
    d_joined, d_range = x.new_empty(len(d_h), len(panels) * PANEL), x.new_zeros(len(x) * needs[9])
    found = tuple(map(as_array, (d_sums, d_x, d_joined, d_range)))
    gain = trace[3][:0] if tensors.gain is None else tensors.gain
    d_offset = new_rows(x, *gain.shape)
    given = as_array(gain), as_array(d_offset)
    arguments = (as_array(grads[0]), d_state, found, tuple(map(as_array, trace)), given)
    job.launch(run_backward, panels, found[2], found[0], *arguments, backward=True)
    d_bias, limit = d_sums.sum(0) if needs[3] or needs[4] else d_sums[0], job.response.limit
    gradients: list[Any] = [  # One that is not needed may be False.
        d_x,
        needs[1] and _unpadded(d_sums.T @ x, from_input),
        needs[2] and _unpadded(d_sums.T @ trace[0][:, inputs:-1], from_state),
        _unpadded(d_bias.clone(), from_input),
        _unpadded(d_bias, from_state),
        needs[5] and trace[3].clamp(-limit, limit).mul_(d_offset),
        d_offset,
        d_h,
        d_memory[:, :hidden],
        needs[9] and d_range.sum(),
    ]
    return list(itertools.compress(gradients, needs))


def _unpadded(rows: Tensor, places: np.ndarray) -> Tensor:
    return rows if len(rows) == len(places) else rows.index_select(0, torch.from_numpy(places))


def _plain_backward(job: Job, tensors: Operands, grads: State, needs: Needs) -> Sequence[Tensor]:
    """Run the plain form on the same noise, for a gradient that is traced or differentiated."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart the gradients of a tensor that was passed twice, or that feeds another.
        views: Any = [t if t is None else t.view_as(t) for t in tensors]
        outputs = run_plain(job, Operands(*views))
    wanted = list(itertools.compress(views, needs))
    return torch.autograd.grad(outputs, wanted, grads, create_graph=again)


def _pull_back(
    job: Job, tensors: Operands, trace: Sequence[Tensor], grads: State, needs: Needs
) -> Sequence[Tensor]:
    """Return the gradients that are needed."""
    if torch.is_grad_enabled():
        return _plain_backward(job, tensors, grads, needs)
    if (passes := sole_vmap()) is not None:
        with passes.stepped_out():
            rows = zip(*(passes.unwrapped(grad, 0) for grad in grads), strict=True)
            each = [_pull_back(job, tensors, trace, own, needs) for own in rows]
            stacks = [torch.stack(parts) for parts in zip(*each, strict=True)]
        return [passes.wrapped(stack, 0) for stack in stacks]
    if all(map(is_bare, grads)):
        return _backward(job, tensors, trace, grads, needs)
    return _plain_backward(job, tensors, grads, needs)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Any) -> State:
        outputs, trace = _forward(job, Operands(*tensors), keep=True)
        ctx.job = job
        ctx.save_for_backward(*trace, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        found = iter(_pull_back(ctx.job, Operands(*saved[4:]), saved[:4], grads, needs))
        return None, *(next(found) if need else None for need in needs)
