"""Choose how one layer and direction of a recurrence runs: fused if it can be, else by steps."""

from typing import Any

import torch
from torch import Tensor

from noisytorch._compat import Vmap, can_read, has_hooks, sole_vmap
from noisytorch._launcher import (
    FLOAT32_OR_64,
    has_kernels,
    kernels_for,
)
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.convert.layers.recurrent.ahead import gain_and_offset
from noisytorch.convert.layers.recurrent.fused import Job, Operands, run_fused, run_plain
from noisytorch.convert.layers.recurrent.steps import Loop, State
from noisytorch.noise.draws import draw_key
from noisytorch.noise.law_stage import Redundancy
from noisytorch.noise.laws.gaussian import Noise
from noisytorch.noise.signal_range import Range
from noisytorch.sources.chip import end_step
from noisytorch.sources.site.response import Response
from noisytorch.sources.source import Interceptor

_GATES = {"LSTM": 4, "GRU": 3}
_NO_NOISE = Response(Noise(), None, Redundancy())
# Packing costs about as much per weight as this share of the overhead of one plain step.
_WEIGHTS_PER_STEP = 30_000


def run(
    loop: Loop, rows: Tensor, sizes: list[int], initial: State, interceptor: Interceptor | None
) -> tuple[Tensor, State]:
    """Do what `loop.run` does. `interceptor` is that of the layer's sources, if they have one."""
    if loop.site is not None and loop.site.idle and not loop.site.watched:
        loop = loop._replace(site=None)
    if not _is_regular(loop, rows, sizes, initial):
        return loop.run(rows, sizes, initial)
    learned = None if loop.site is None else loop.site.state.get().learned
    if learned is not None and not (can_read(rows) and learned.is_cpu):  # It must not be read.
        return loop.run(rows, sizes, initial)
    is_affine = loop.site is None or loop.site.response.law.is_affine
    if interceptor is not None and interceptor.recur is not None and is_affine:
        return interceptor.recur(loop, rows, sizes, initial)
    if loop.site is not None and loop.site.watched:
        return loop.run(rows, sizes, initial)
    response = _NO_NOISE if loop.site is None else loop.site.response
    if not response.is_gaussian:
        if is_affine and not (learned is not None and learned.requires_grad):
            return _run_ahead(loop, rows, sizes, initial)
        return loop.run(rows, sizes, initial)
    job = Job(loop.mode, loop.reverse, sizes, None, response)
    operands = Operands.of(loop, rows, initial)
    if learned is not None and learned.requires_grad and torch.is_grad_enabled() and response.clips:
        if not response.proportional:
            return loop.run(rows, sizes, initial)
        operands = operands._replace(learned=learned.to(rows.dtype))
    found = _fused(job, operands)
    return loop.run(rows, sizes, initial) if found is None else (found[0], found[1:])


def _run_ahead(loop: Loop, rows: Tensor, sizes: list[int], initial: State) -> tuple[Tensor, State]:
    site, response = loop.site, loop.site.response
    noise = gain_and_offset(site, sizes, initial[0], site.drawing)
    out, final = run_given(loop, rows, sizes, initial, noise, response.range)
    if site.chip is not None:
        end_step(site.chip, (out, *final))
    return response.range.rounded(out) if response.rounds else out, final


def run_given(
    loop: Loop,
    rows: Tensor,
    sizes: list[int],
    initial: State,
    noise: tuple[Tensor, Tensor],
    signal_range: Range | None,
) -> tuple[Tensor, State]:
    """Run a regular loop with given noise in place of its site.

    `noise` is a gain and an offset for each row's state, after clipping. If the range has a
    converter, the state that is fed back is rounded, and the output shows it before that.
    """
    job = Job(loop.mode, loop.reverse, sizes, None, Response(Noise(), signal_range, Redundancy()))
    operands = Operands.of(loop, rows, initial, *noise)
    found = _fused(job, operands) or run_plain(job, operands)
    return found[0], found[1:]


def _is_regular(loop: Loop, rows: Tensor, sizes: list[int], initial: State) -> bool:
    """Whether the loop has dense weights with no read noise, and a site that fits the kernel."""
    matrices, site = (loop.input_matrix, loop.matrix), loop.site
    if loop.projection or not all(isinstance(m, Matrix) and not m.reads for m in matrices):
        return False
    hidden = initial[0].shape[1]
    if site is not None and (has_hooks(site) or site.dims((sizes[0], hidden)) != (-1,)):
        return False
    if site is not None and (site.state.get().response is None or site.memory.spans_calls):
        return False
    gates = _GATES.get(loop.mode, 1) * hidden
    return (
        [m.weight.shape for m in matrices] == [(gates, rows.shape[1]), (gates, hidden)]
        and all(bias is None or bias.shape == (gates,) for bias in (loop.input_bias, loop.bias))
        and sizes[0] > 0
        and sum(sizes) == len(rows)
    )


def _fused(job: Job, operands: Operands) -> State | None:
    """Return the output and then the last state, or None if the kernel cannot run."""
    x, sizes = operands.x, job.sizes
    if not has_kernels(x) or torch.is_autocast_enabled(x.device.type):
        return None
    if (passes := sole_vmap()) is not None:
        return _for_each_pass(job, operands, passes) if passes.is_independent else None
    weights = operands.input_weight.numel() + operands.weight.numel()
    kernels = kernels_for(*operands, dtypes=FLOAT32_OR_64, has_backward=True)
    if kernels is None or weights >= _WEIGHTS_PER_STEP * len(sizes) * sizes[0]:
        return None
    steps = len(sizes)
    keys = draw_key(steps) if job.response.noisy else x.new_zeros(steps, dtype=torch.int64)
    return run_fused(job._replace(keys=keys), operands)


def _for_each_pass(job: Job, operands: Operands, passes: Vmap) -> State | None:
    """Under `vmap`, all passes become sequences of one batch, unless each has its own weights."""
    found: Any
    own_weights = any(t is not None and passes.is_batched(t) for t in operands.parameters)
    if own_weights and passes.size > 2 * len(job.sizes):  # A call costs more than a plain step.
        return None
    with passes.stepped_out():
        if own_weights:
            columns = [
                [None] * passes.size if t is None else passes.unwrapped(t, 0).unbind()
                for t in operands
            ]
            each = [_fused(job, Operands(*own)) for own in zip(*columns, strict=True)]
            found = each[0] and [torch.stack(parts, 1) for parts in zip(*each, strict=True)]
            found = found and [t.flatten(0, 1) for t in found]
        else:
            joined = operands.map_rows(lambda t: passes.folded(t, 0))
            found = _fused(job._replace(sizes=[n * passes.size for n in job.sizes]), joined)
    return found and tuple(passes.unfolded(t, 0) for t in found)
