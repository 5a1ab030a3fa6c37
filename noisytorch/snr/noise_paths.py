"""Watch one pass, to learn how the output depends on the noise and what a pass costs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noisytorch._compat import without_dispatch_modes, without_function_modes
from noisytorch.convert.layers.recurrent.fused import Operands
from noisytorch.convert.layers.recurrent.steps import Loop, State
from noisytorch.convert.sites import intercepting
from noisytorch.convert.slots import Slot
from noisytorch.devices.array import CellArray
from noisytorch.devices.cells.model import CellModel
from noisytorch.devices.tiles.array import Placed, TileArray
from noisytorch.noise.complex_signals import as_pairs, real_like
from noisytorch.noise.law import Ask, Draw, NoiseLaw
from noisytorch.noise.laws.gaussian import Noise
from noisytorch.noise.response import Response
from noisytorch.noise.site import NeuronNoise
from noisytorch.running.flow import DataFlow, Labels
from noisytorch.running.generators import foreign_states
from noisytorch.running.inputs import Arguments
from noisytorch.running.runner import Runner
from noisytorch.snr.continuity import Shape, is_random, multiplications, name_of, shape_of
from noisytorch.snr.fast_steps import NATIVE_RECURRENCES
from noisytorch.snr.given_draws import GivenDraws, Term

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


class _NoiseFlow(DataFlow):
    def __init__(self, slots: Iterable[Slot], many_chips: bool) -> None:
        super().__init__()
        self.given = GivenDraws(slots, many_chips, self._request, self._note_stage)
        self.paths = NoisePaths()
        self.escaped: set[Any] = set()  # Labels of values that we can no longer follow.
        self._next_look = 0.0
        self._asked: dict[Any, list[Request]] = {}

    def look_at_memory(self) -> None:
        """A look takes time in proportion to the tensors held, so a long pass spaces them out."""
        self.paths.held = max(self.paths.held, self.paths.largest, self.labelled_bytes() // 4)
        self._next_look = _LOOK_SPACING * self.paths.operations

    def _request(self, term: Term, size: Sequence[int], like: Tensor) -> Tensor:
        self.paths.requests.append(Request(term, torch.Size(size), like.dtype))
        self.paths.terms[term] = None
        return like.new_zeros(size)

    def _note_stage(self, term: Term, before: Tensor, after: Tensor) -> Tensor:
        if term.is_rounding:
            self.paths.terms[term] = None
        return after

    def is_noisy(self, value: Any) -> bool:
        return isinstance(value, Tensor) and bool(self.labels(value))

    def gather(self, values: Iterable[Any]) -> Labels:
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

    def _record(self, func: Any, args: Any, result: Any, labels: Labels) -> None:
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

    def pass_source(self, source: Any, tensor: Tensor, matrix: Any = None) -> Any:
        self.paths.ran = True
        if isinstance(source, TileArray):
            return self._pass_tiles(matrix, tensor)
        if isinstance(source, CellArray):
            return self._pass_array(source, tensor, matrix)
        response, labels = source.response, self.labels(tensor)
        if response.identity:
            return tensor
        found = labels | self._causes_in_site(response, tensor)
        is_reached, found = bool(found), found | _causes_in_stages(response, bool(labels))
        with without_dispatch_modes(), without_function_modes():
            out = self._respond(source, tensor)
            out = out.clone() if out is tensor else out
            return self._add_noise(out, found) if is_reached else out

    def _respond(self, site: NeuronNoise, signal: Tensor) -> Tensor:
        """In a loop, a site that only adds noise need not run on its zeros again."""
        response, requests = site.response, self.paths.requests
        if (
            type(response.law) is not Noise
            or response.clips
            or not response.has_closed_form(signal)
        ):
            return self.given(site, signal)
        if (call := (site, response, signal.shape, signal.dtype)) in self._asked:
            requests += self._asked[call]
            return signal
        first, out = len(requests), self.given(site, signal)
        self._asked[call] = requests[first:]
        return out

    def recur(
        self, loop: Loop, rows: Tensor, sizes: list[int], initial: State
    ) -> tuple[Tensor, State]:
        """Run a recurrent layer as one operation."""
        paths, operands = self.paths, Operands.of(loop, rows, initial)
        paths.ran = True
        response = loop.site and loop.site.response
        is_noisy = response and self._causes_in_site(response, initial[0])
        with without_dispatch_modes(), without_function_modes():
            out, final = self.given.recur(loop, rows, sizes, initial)
            labels = self.gather(operands)
            if not (labels or is_noisy):
                return out, final
            labels |= {(Shape.CURVED, "a recurrent layer")}
            labels |= _causes_in_stages(response, True) if response else _NOTHING
            for part in (out, *final):
                self._add_noise(part, labels)
        paths.operations += _RECURRENCE_OPERATIONS
        paths.elements += out.numel()
        paths.multiplications += len(rows) * sum(w.numel() for w in operands.parameters[:2])
        paths.steps_in_turn += len(sizes)
        return out, final

    def _noisy_zeros(self, like: Tensor) -> Tensor:
        return self.relabel(torch.zeros_like(like), frozenset([NOISY]))

    def _causes_in_site(self, response: Response, signal: Tensor) -> Labels:
        if not response.noisy or response.has_closed_form(signal):
            return frozenset([NOISY] * response.noisy)
        return self._causes_in_law(response.law, signal, response.full_scale)

    def _causes_in_law(self, law: NoiseLaw, signal: Tensor, full_scale: Any) -> Labels:
        """Its own operations show what it is."""

        def normals(ask: Ask) -> Tensor:
            zeros = torch.zeros_like(real_like(signal))
            is_held = ask.per == "chip" and not self.given.many_chips
            return zeros if is_held else self._noisy_zeros(zeros)

        labels = self.labels(law.apply(signal, Draw(normals, signal, full_scale)))
        return labels | {NOISY, _RANDOM} if law.has_own_randomness else labels

    def _causes_in_cells(self, cells: CellModel | None, array: Any, weight: Tensor) -> set[Any]:
        if self.is_noisy(weight):
            self.escaped.add((Shape.STEP, "weights that depend on noise"))
        if cells is None or not self.given.many_chips:
            return set()
        some, age = (
            as_pairs(weight.detach())[(slice(2),) * weight.ndim].float(),
            array.chip.state.get().age,
        )
        held = cells.matrix(
            some, some.new_ones(()), age.seconds, lambda *_: self._noisy_zeros(some)
        )
        labels: Any = self.labels(held.weight)
        causes = {(Shape.CURVED, "weight noise")} if labels else set()
        if any(shape is not Shape.CURVED for shape, _ in labels - {NOISY, _NO_GRAD}):
            causes.add((Shape.CELL_STEP, "a step in the cells, such as stuck ones"))
        return causes

    def _pass_tiles(self, placed: Placed, signal: Tensor) -> Tensor:
        crossbar, law = placed.state.scaled, placed.state.scaled.noise
        found = self.labels(signal) | self._causes_in_cells(
            crossbar.cells, placed.array, placed.whole
        )
        with without_dispatch_modes(), without_function_modes():
            tiles = self.given.tiles(placed)
            out = self.given.multiply(placed, signal).clone()
        if law is not None and not law.is_zero:
            found |= {NOISY, *self._causes_in_law(law, signal, tiles.output_range)}
        if not (found or crossbar.read_noise or tiles.reads):
            return out
        found |= {(Shape.CURVED, "a tile")}
        # A second read changes the noise's size in one step.
        reads_again = tiles.output_range and tiles.input_ranges is None
        found |= (
            {CONVERTER} if crossbar.input_bits or crossbar.output_bits or reads_again else set()
        )
        self.paths.multiplications += (
            len(signal) * tiles.values.numel() * (1 + bool(crossbar.read_noise))
        )
        self.paths.operations += _TILE_OPERATIONS
        cells = tiles.values.numel() * self.given.many_chips
        self.paths.noisy_elements += cells
        self.paths.largest = max(self.paths.largest, cells, len(signal) * tiles.scales.numel())
        return self._add_noise(out, found)

    def _pass_array(self, array: CellArray, weight: Tensor, name: str) -> Any:
        causes = self._causes_in_cells(array.cells, array, weight)
        with without_dispatch_modes(), without_function_modes():
            matrix = self.given(array, weight, name)
            if causes:
                matrix = matrix._replace(weight=self._add_noise(matrix.weight.clone(), causes))

        def draw(*request: Any) -> Tensor:
            with without_dispatch_modes():
                return self._add_noise(matrix.draw(*request), {(Shape.CURVED, "read noise")})

        return matrix._replace(draw=draw)

    def _add_noise(self, tensor: Tensor, causes: Iterable[Any]) -> Tensor:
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
def _only_rearranges(operation: Any) -> bool:
    return name_of(operation) in _REARRANGING and str(operation) != "aten.view.dtype"


def _causes_in_stages(response: Response, is_noisy: bool) -> Labels:
    causes = {
        (Shape.CURVED, "clipping"): response.clips and is_noisy,
        (Shape.CURVED, "pilots"): response.redundancy.pilots,
        CONVERTER: response.rounds,
    }
    return frozenset(cause for cause, holds in causes.items() if holds)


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
