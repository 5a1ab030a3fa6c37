"""Take a run's steps on the kernel, or in plain torch for gradients, other devices and subclasses.

Both see the same noise. So a forward pass on the CPU can use the kernel, and plain torch repeats
it only if `backward` is called.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisytorch._display import listing
from noisytorch.dynamics.checks import check_memory
from noisytorch.dynamics.equation import drift, noise_level
from noisytorch.dynamics.kernels.increments import NoiseStream, draw
from noisytorch.dynamics.simulation.run import Run, Terms


def integrate(run: Run, progress: bool) -> Tensor:
    """Return the state at every time, (times, paths, elements)."""
    check_memory(
        f"A path of shape ({len(run.ts)}, {run.paths}, {run.size})",
        len(run.ts) * run.paths * run.size * run.dtype.itemsize,
        "Ask for fewer times or paths, or use statistics(), which stores no path.",
    )
    functions = run.scales.functions
    trains_functions = torch.is_grad_enabled() and functions is not None and functions.trainable
    if _on_kernel(run) and not trains_functions:
        return _KernelPath.apply(run, progress, *run.terms)
    _check_own_terms(run)
    if trains_functions or (torch.is_grad_enabled() and any(t.requires_grad for t in run.terms)):
        check_memory("The graph of this run", _graph_size(run), "Run it under torch.no_grad().")
    return record_in_torch(run, progress)


def _on_kernel(run: Run) -> bool:
    return run.fits_kernel and run.terms.y0.is_cpu and run.steps > 0


def stream_states(run: Run, progress: bool = False, values: int = 2**21) -> Iterator[Tensor]:
    """Yield the states at the times after the first, about `values` at once, with no gradient."""
    if not _on_kernel(run):
        yield from torch.no_grad()(_stream_in_torch)(run, progress)
        return
    state, source = run.begin()
    shortest = int(np.diff(run.grid.ends, prepend=0).min())
    for span in run.pieces(max(1, values * shortest // state.size), progress):
        rows = np.empty((len(run.ts[run.reached(span)]), *state.shape), state.dtype)
        run.advance(state, source, span, rows)
        yield torch.from_numpy(rows)


def record_in_torch(run: Run, progress: bool = False) -> Tensor:
    """The plain torch form of `Run.record`."""
    return torch.cat([run.terms.y0[None], *_stream_in_torch(run, progress)])


def _stream_in_torch(run: Run, progress: bool) -> Iterator[Tensor]:
    _, source = run.begin()
    y = run.terms.y0
    run.control.inspect(y, 0)
    for span in run.pieces(_piece_length(run), progress):
        recorded, y = _take_steps(run, run.terms._replace(y0=y), source, *span)
        if (run.own_terms or run.scales.functions) and not y.isfinite().all():
            run.control.lose_paths(span[1])
        run.control.inspect(y, span[1])
        yield recorded


def _check_own_terms(run: Run) -> None:
    net, name, own = run.net, type(run.net).__name__, run.own_terms
    if own and (not set(own) <= {"f", "g"} or net.correlation_time is not None):
        raise TypeError(
            f"{name} has its own {listing(own)}, and simulate can follow only f and g, "
            "with no correlation_time. Use torchsde.sdeint."
        )
    varies = "g" in own or (own and net.coupling_noise)
    if varies and net.sde_type == "stratonovich" and run.method == "euler":
        raise ValueError(f'{name} has a Stratonovich g, which needs method="heun".')


def _graph_size(run: Run) -> int:
    """Return roughly the bytes that autograd holds for all of a run's steps."""
    return run.steps * (30 * run.paths * run.size * run.dtype.itemsize + 30_000)


def _piece_length(run: Run) -> int:
    """Return how many steps' noise and graph to hold at a time."""
    return int(np.clip(2**22 // (run.paths * run.size), 1, 512))


def _take_steps(
    run: Run, terms: Terms, source: NoiseStream, first: int, last: int
) -> tuple[Tensor, Tensor]:
    """Return the states at the output times that a range of steps reaches, and its last state."""
    net, ends = run.net, run.grid.ends
    intervals = np.searchsorted(ends, np.arange(first, last), side="right")
    times = np.interp(np.arange(first, last + 1), np.append(0, ends), run.ts)
    waveform = terms.waveform[intervals[0] : intervals[-1] + 1].unbind()
    noise = draw_noise(run, source, first, last, np.sqrt(run.grid.sizes[intervals])).to(terms.y0)
    stratonovich = run.own_terms and net.sde_type == "stratonovich"

    def f(t: float, y: Tensor, bias: Tensor) -> Tensor:
        if run.own_terms:  # It has the network's own bias, and lacks only the inputs.
            return net.f(y.new_tensor(t), y).expand_as(y) + (bias - net.bias)
        return drift(net, y, terms.coupling, terms.decay, bias)

    def g(t: float, y: Tensor) -> Tensor:
        if run.own_terms:
            return net.g(y.new_tensor(t), y).expand_as(y)
        return noise_level(net, y, terms.coupling, terms.diffusion)

    y, rows = terms.y0, []
    for k, interval in enumerate(intervals):
        h = float(run.grid.sizes[interval])
        bias = terms.bias + waveform[interval - intervals[0]] if waveform else terms.bias
        slope, kick = f(times[k], y, bias), g(times[k], y) * noise[k]
        if run.method == "heun":
            guess = y + h * slope + kick
            slope = (slope + f(times[k + 1], guess, bias)) / 2
            if stratonovich:  # Ito's integral takes g at the start alone.
                kick = (kick + g(times[k + 1], guess) * noise[k]) / 2
        y = y + h * slope + kick
        if first + k + 1 == ends[interval]:
            rows.append(y)
    return torch.stack([*rows, y])[:-1], y


def draw_noise(run: Run, source: NoiseStream, first: int, last: int, scale: np.ndarray) -> Tensor:
    """Return the kernel's noise times each step's `scale`, as (steps, paths, elements)."""
    noise = np.empty((last - first, run.paths, run.size))
    buffer = np.empty(len(noise) * run.size * run.lanes + 64, np.float32)
    for tile in range(run.tiles):
        target = noise[:, tile * run.lanes : (tile + 1) * run.lanes].swapaxes(1, 2)
        draw(buffer, source, run.grid, tile, target.shape[2], first, last)
        target[:] = buffer[: target.size].reshape(target.shape)
    noise *= scale[:, None, None]
    return torch.from_numpy(noise if run.dtype == torch.float64 else noise.astype(np.float32))


class _KernelPath(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, progress: bool, *terms: Tensor) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(*terms)
        return run.record(progress)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        run, higher_order = ctx.run, torch.is_grad_enabled()
        # The kernel finds where each piece starts, so only one piece's graph is held at a time.
        # A gradient that will itself be differentiated needs the whole graph.
        spans = [(0, run.steps)] if higher_order else list(run.pieces(_piece_length(run)))
        starts, (state, source) = [], run.begin()
        held = len(spans) * (state.nbytes + source.colour.nbytes)
        held += higher_order * _graph_size(run)
        check_memory("This gradient", held, "Use fewer paths or a shorter run.")
        for span in spans:
            starts.append((state.copy(), source._replace(colour=source.colour.copy())))
            run.advance(state, source, span)

        wanted = [k for k in range(1, len(Terms._fields)) if ctx.needs_input_grad[2 + k]]
        carried = torch.zeros_like(gradient[0])  # The gradient of the state between two pieces.
        totals: dict[int, Tensor] = {}
        with torch.enable_grad():
            # Clones keep one term's gradient from including another's that depends on it.
            terms = Terms(*(tensor.clone() for tensor in ctx.saved_tensors))
            for span, (state, source) in zip(spans[::-1], starts[::-1], strict=True):
                y0 = torch.from_numpy(state) if span[0] else terms.y0
                piece = terms._replace(y0=y0.requires_grad_())
                carried, *parts = torch.autograd.grad(
                    _take_steps(run, piece, source, *span),
                    [piece[k] for k in (0, *wanted)],
                    (gradient[run.reached(span)], carried),
                    create_graph=higher_order,
                )
                for k, part in zip(wanted, parts, strict=True):
                    totals[k] = totals[k] + part if k in totals else part
        return None, None, carried + gradient[0], *map(totals.get, range(1, len(terms)))
