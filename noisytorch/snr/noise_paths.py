"""Watch one pass, to learn how the output depends on the noise and what a pass costs."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noisytorch._compat import Operation, without_dispatch_modes, without_function_modes
from noisytorch.convert.layers.recurrent.fused import Operands
from noisytorch.convert.layers.recurrent.steps import Loop, State
from noisytorch.convert.sites import intercepting
from noisytorch.convert.slots import Slot
from noisytorch.noise.law import Ask
from noisytorch.noise.stage import Context, Normals, Stage
from noisytorch.running.flow import DataFlow, Labels
from noisytorch.running.generators import foreign_states
from noisytorch.running.inputs import Arguments
from noisytorch.running.runner import Runner
from noisytorch.snr.continuity import Shape, is_random, multiplications, name_of, shape_of
from noisytorch.snr.fast_steps import NATIVE_RECURRENCES
from noisytorch.snr.given_draws import GivenDraws, Term
from noisytorch.sources.source import Call, HeldMatrix, Source

# A label is NOISY, or a pair of a `Shape` and the cause that an error would name.
NOISY = "noisy"
CONVERTER = (Shape.ROUNDING, "a converter's rounding")
_RANDOM = (Shape.RANDOM, "randomness of its own")
_NO_GRAD = (Shape.STEP, "a no_grad block or a custom autograd.Function")
_TILE_OPERATIONS = 20
_CALLS_OF_A_LOOP = 4  # For each term.
_LOOK_SPACING = 1.25
_RECURRENCE_OPERATIONS = 30
_REARRANGING = ("select", "slice", "squeeze", "t", "transpose", "unsqueeze", "view")
_NOTHING: Labels = frozenset()
# These take values out of torch, or bend the gradient, and run no aten operation that shows it.
_ESCAPES = frozenset(
    "__array__ __dlpack__ as_tensor new_tensor numpy register_hook tensor tolist".split()  # noqa: SIM905
)


class Request(NamedTuple):
    """One tensor of draws that a pass asks for."""

    term: Term
    shape: torch.Size
    dtype: torch.dtype


@dataclass
class NoisePaths:
    """What one pass showed.

    Attributes:
        output: The output of that pass.
        requests: The draws that it asked for, in order.
        terms: Those of the draws and of the converters.
        ran: Whether any source ran.
        varies: Whether anything random reaches the output.
        curves: What makes the output other than linear in the sites' noise.
        steps: What makes it discontinuous, or hides its slope from autograd.
        untracked_randomness: Whether the model draws from a generator other than torch's.
        largest: The number of elements in the largest tensor that differs between passes.
        held: The most such elements that were seen in memory at a time.
        operations: The number of operations on such tensors.
        elements: The number of elements that they write.
        multiplications: The number of multiplications in their matrix products.
        noisy_elements: The number of signals and cells that get noise of their own.
        draws: The number of normals in the requests.
        calls: The number of times that a source adds noise.
        steps_in_turn: The number of steps in the recurrent layers that count as one operation.
        recurs_natively: Whether the model calls one of torch's own recurrent operations.
    """

    output: Tensor = field(init=False)
    requests: list[Request] = field(default_factory=list)
    terms: dict[Term, None] = field(default_factory=dict)
    ran: bool = False
    varies: bool = False
    curves: set[tuple[Shape, str]] = field(default_factory=set)
    steps: set[tuple[Shape, str]] = field(default_factory=set)
    untracked_randomness: bool = False
    largest: int = 1
    held: int = 1
    operations: int = 0
    elements: int = 0
    multiplications: int = 0
    noisy_elements: int = 0
    draws: int = 0
    calls: int = 0
    steps_in_turn: int = 0
    recurs_natively: bool = False

    @property
    def is_random(self) -> bool:
        """Whether the output has randomness that our sources do not draw."""
        return _RANDOM in self.steps

    @property
    def is_stepped(self) -> bool:
        """Whether the model has a recurrence that is not one operation of ours."""
        return self.recurs_natively or self.calls > _CALLS_OF_A_LOOP * len(self.terms) > 0


def trace_noise(
    runner: Runner, arguments: Arguments, many_chips: bool, is_seeded: Callable[[Tensor], bool]
) -> NoisePaths:
    """Run the model once with all draws at zero, and follow the noise through its operations.

    `is_seeded` says whether the global generators fix the model's own randomness.
    """
    flow = _NoiseFlow(runner.slots, many_chips)
    paths, generators = flow.paths, foreign_states()
    # Gradients are on so that a `no_grad` block shows. The runner's weights ask for none.
    with (
        torch.enable_grad(),
        intercepting(flow.given.names, flow.pass_source, flow.recur),
        flow,
        _Escapes(flow),
    ):
        output = runner(arguments)
    if any(flow.labels(value) for value in runner.state):
        flow.escaped.add((Shape.STEP, "a buffer that stores a noisy value"))
    paths.output = output.detach().clone()
    runner.rewind()
    if generators != foreign_states() or not is_seeded(paths.output):
        paths.untracked_randomness = True
        flow.escaped.add(_RANDOM)
    labels: Any = flow.labels(output) | flow.escaped
    paths.varies = bool(labels)
    paths.draws = sum(request.shape.numel() for request in paths.requests)
    paths.largest = max(paths.largest, output.numel())
    paths.held += paths.largest  # It may have been made from all the rest, as by `stack`.
    for cause in labels - {NOISY}:
        (paths.curves if cause[0] is Shape.CURVED else paths.steps).add(cause)
    return paths


class _ZeroDraws(GivenDraws):
    """Gives zeros, notes what is asked for, and keeps the stages of the last call for a look."""

    def __init__(self, slots: Iterable[Slot], many_chips: bool, paths: NoisePaths) -> None:
        super().__init__(slots, many_chips, self._request, self._note_rounding)
        self.ran: list[tuple[Stage, Tensor, Context]] = []
        self._paths = paths
        self._asked: dict[Hashable, list[Request]] = {}

    def _request(self, term: Term, size: Sequence[int], like: Tensor) -> Tensor:
        self._paths.requests.append(Request(term, torch.Size(size), like.dtype))
        self._paths.terms[term] = None
        return like.new_zeros(size)

    def _note_rounding(self, term: Term, before: Tensor, after: Tensor) -> Tensor:
        self._paths.terms[term] = None
        return after

    def stage(
        self, source: Source, stage: Stage, values: Tensor, context: Context, normals: Normals
    ) -> Tensor:
        self.ran.append((stage, values, context))
        requests, call = self._paths.requests, (source, stage, values.shape, values.dtype)
        if call in self._asked:  # In a loop, plain noise need not run on its zeros again.
            requests += self._asked[call]
            return values
        first, out = len(requests), super().stage(source, stage, values, context, normals)
        if stage.gaussian(values) is not None:
            self._asked[call] = requests[first:]
        return out


class _NoiseFlow(DataFlow):
    def __init__(self, slots: Iterable[Slot], many_chips: bool) -> None:
        super().__init__()
        self.paths = NoisePaths()
        self.given = _ZeroDraws(slots, many_chips, self.paths)
        self.escaped: set[Hashable] = set()  # Labels of values that we can no longer follow.
        self._next_look = 0.0

    def look_at_memory(self) -> None:
        """A look takes time in proportion to the tensors held, so a long pass spaces them out."""
        self.paths.held = max(self.paths.held, self.paths.largest, self.labelled_bytes() // 4)
        self._next_look = _LOOK_SPACING * self.paths.operations

    def is_noisy(self, value: object) -> bool:
        return isinstance(value, Tensor) and bool(self.labels(value))

    def gather(self, values: Iterable[object]) -> Labels:
        """Return the labels of all tensors among arguments, which may be nested in lists."""
        labels = _NOTHING
        for value in values:
            if isinstance(value, Tensor):
                labels |= self.labels(value)
            elif isinstance(value, list | tuple):
                labels |= self.gather(value)
        return labels

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with without_function_modes():
            is_plain = type(result) is Tensor and result.layout == torch.strided
            if is_plain and _only_rearranges(func) and torch.is_grad_enabled():
                self.paths.operations += bool(self.labels(result))  # They belong to the memory.
                return result
            labels = self.gather((*args, *kwargs.values()))
            if labels:
                labels = self._through(name_of(func), args, kwargs, labels)
            if is_random(func, args, kwargs):
                labels |= {NOISY, _RANDOM}
            if labels:
                self._record(func, args, result, labels)
        return result

    def _through(self, name: str, args: Any, kwargs: dict[str, Any], labels: Labels) -> Labels:
        shape = shape_of(name, args, kwargs, self.is_noisy)
        if shape is Shape.CONSTANT:
            return _NOTHING
        if not torch.is_grad_enabled():
            return labels | {_NO_GRAD}
        return labels if shape is Shape.LINEAR else labels | {(shape, name)}

    def _record(
        self, func: Operation, args: Sequence[object], result: object, labels: Labels
    ) -> None:
        paths, name = self.paths, name_of(func)
        paths.operations += 1
        if paths.operations >= self._next_look:
            self.look_at_memory()
        for part in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(part, Tensor):
                if part is not None or result is None:
                    self.escaped |= labels | {(Shape.STEP, "a noisy value read into Python")}
                continue
            own = labels
            if not (part.is_floating_point() or part.is_complex()):
                own |= {(Shape.STEP, name if part.dtype == torch.bool else f"{name} to integers")}
            elif part.itemsize < 4:
                own |= {(Shape.ROUNDING, f"rounding to {part.dtype}")}
            self.label(part, own)
            if not (func.is_view or part.dtype == torch.uint8):  # A workspace is only for autograd.
                paths.largest = max(paths.largest, part.numel())
                paths.elements += part.numel()
                paths.multiplications += multiplications(name, args, part)

    def pass_source(self, call: Call) -> Tensor:
        """Run a call unseen, and label its result by what the call declares."""
        paths, self.paths.ran = self.paths, True
        if call.is_exact:
            return call.ideal()
        self.given.ran.clear()
        with without_dispatch_modes(), without_function_modes():
            out = call.run(self.given)
            out = out.clone() if out is call.signal or call.matrix is not None else out
        labels = self.labels(call.signal)
        if call.matrix is not None:
            labels |= self._causes_in_cells(call.matrix)
        if not (labels := self._through_stages(self.given.ran, labels)):
            return out
        labels |= {(Shape.CURVED, call.bends)} if call.bends else _NOTHING
        labels |= {CONVERTER} if call.jumps else _NOTHING
        if call.matrix is not None and call.multiplications:
            cells = call.matrix.cell_count * self.given.many_chips
            paths.multiplications += call.multiplications
            paths.operations += _TILE_OPERATIONS
            paths.noisy_elements += cells
            paths.largest = max(paths.largest, cells, *(v.numel() for _, v, _ in self.given.ran))
        with without_dispatch_modes(), without_function_modes():
            return self._add_noise(out, labels)

    def _through_stages(
        self, stages: Sequence[tuple[Stage, Tensor, Context]], labels: Labels
    ) -> Labels:
        """Return the labels behind some stages, which are none if no noise is there."""
        for stage, values, context in stages:
            if stage.is_opaque(values):  # Its own operations show what it is.
                with without_dispatch_modes():
                    values = self.relabel(values.detach().clone(), labels)
                labels |= self.labels(stage(values, context, self._labelled_zeros))
                labels |= {NOISY, _RANDOM} if stage.has_own_randomness else _NOTHING
            elif stage.draws:
                labels |= {NOISY}
            if labels and stage.bends:
                labels |= {(Shape.CURVED, stage.bends)}
        return labels | {CONVERTER} if labels and any(s.rounds for s, _, _ in stages) else labels

    def recur(
        self, loop: Loop, rows: Tensor, sizes: list[int], initial: State
    ) -> tuple[Tensor, State]:
        """Run a recurrent layer as one operation."""
        paths, operands = self.paths, Operands.of(loop, rows, initial)
        paths.ran = True
        response = loop.site and loop.site.response
        stages = (
            [(stage, initial[0], Context((-1,), response.full_scale)) for stage in response.stages]
            if response
            else []
        )
        of_site = self._through_stages(stages, _NOTHING)
        with without_dispatch_modes(), without_function_modes():
            out, final = self.given.recur(loop, rows, sizes, initial)
            labels = self.gather(operands)
            if not (labels := labels | of_site):
                return out, final
            labels |= {(Shape.CURVED, "a recurrent layer")}
            labels |= {CONVERTER} if response and response.rounds else _NOTHING
            for part in (out, *final):
                self._add_noise(part, labels)
        paths.operations += _RECURRENCE_OPERATIONS
        paths.elements += out.numel()
        paths.multiplications += len(rows) * sum(w.numel() for w in operands.parameters[:2])
        paths.steps_in_turn += len(sizes)
        return out, final

    def _noisy_zeros(self, like: Tensor) -> Tensor:
        return self.relabel(torch.zeros_like(like), frozenset([NOISY]))

    def _labelled_zeros(self, ask: Ask, role: str, size: Sequence[int], like: Tensor) -> Tensor:
        with without_dispatch_modes():
            zeros = like.new_zeros(size)
        is_held = ask.per == "chip" and not self.given.many_chips
        return zeros if is_held else self._noisy_zeros(zeros)

    def _causes_in_cells(self, matrix: HeldMatrix) -> Labels:
        if self.is_noisy(matrix.whole):
            self.escaped.add((Shape.STEP, "weights that depend on noise"))
        held = matrix.try_cells(self._noisy_zeros) if self.given.many_chips else None
        if held is None or not (labels := self.labels(held)):
            return _NOTHING
        causes = {NOISY, (Shape.CURVED, "weight noise")}
        pairs = (label for label in labels - {_NO_GRAD} if isinstance(label, tuple))
        if any(shape is not Shape.CURVED for shape, _ in pairs):
            causes.add((Shape.CELL_STEP, "a step in the cells, such as stuck ones"))
        return frozenset(causes)

    def _add_noise(self, tensor: Tensor, causes: Iterable[Hashable]) -> Tensor:
        paths, labels = self.paths, {NOISY, *causes}
        paths.calls += 1
        paths.noisy_elements += tensor.numel()
        paths.largest = max(paths.largest, tensor.numel())
        if not torch.is_grad_enabled():
            labels.add(_NO_GRAD)
        if tensor.itemsize < 4:
            labels.add((Shape.ROUNDING, f"rounding to {tensor.dtype}"))
        return self.relabel(tensor, frozenset(labels))


@functools.cache
def _only_rearranges(operation: Operation) -> bool:
    return name_of(operation) in _REARRANGING and str(operation) != "aten.view.dtype"


class _Escapes(TorchFunctionMode):
    def __init__(self, flow: _NoiseFlow) -> None:
        super().__init__()
        self.flow = flow

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        self.flow.paths.recurs_natively |= name in NATIVE_RECURRENCES
        harmless = name == "as_tensor" and args and isinstance(args[0], Tensor)
        escapes = name in _ESCAPES and not harmless
        if escapes and (labels := self.flow.gather(args[name == "new_tensor" :])):
            self.flow.escaped |= labels | {(Shape.STEP, name)}
        return func(*args, **(kwargs or {}))
