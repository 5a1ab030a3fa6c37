"""Which sites run first and last, and whether they belong to the input and the readout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._compat import child_table, without_dispatch_modes
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.layers.kinds import WEIGHT_LAYERS, walk
from noisytorch.convert.marker import plain_class
from noisytorch.convert.places import AFTER, BEFORE, BUILT_IN, STEP
from noisytorch.convert.products.operations import ATEN_PRODUCTS
from noisytorch.convert.sites import changed, watching
from noisytorch.convert.slots import Slot, slots
from noisytorch.nn.linear import NoisyLinear
from noisytorch.running.flow import DataFlow, Labels, tensors_in
from noisytorch.running.inputs import Arguments
from noisytorch.running.runner import evaluating
from noisytorch.sources.site.neuron_noise import NeuronNoise
from noisytorch.sources.source import Source
from noisytorch.sources.timeline import Setting


@dataclass(frozen=True)
class Ends:
    """The first and the last site that run.

    Attributes:
        mixed: Whether a layer that mixes several inputs comes before `first`.
        weighted: Whether a weight layer follows `last`.
        fed_back: Whether `last` feeds a recurrence.
        other_inputs: The other sites on the model's inputs, which no site or weight comes before.
        other_heads: The other sites that reach the output with no site or weight after them.
    """

    first: Slot
    last: Slot
    mixed: bool
    weighted: bool
    fed_back: bool
    other_inputs: tuple[Slot, ...] = ()
    other_heads: tuple[Slot, ...] = ()


def ends_by_structure(model: nn.Module) -> Ends | None:
    """Read the ends from a `Sequential` of simple layers. Any other model has to run."""
    sites = {(slot.host, slot.place): slot for slot in slots(model) if slot.is_site}
    steps = _steps(model, sites)
    if steps is None:
        return None
    first, last = (next(s for s in order if isinstance(s, Slot)) for order in (steps, steps[::-1]))
    mixed = any(isinstance(step, int) and step > 1 for step in steps[: steps.index(first)])
    # A shared layer may have run earlier too, as a hidden one.
    weighted = any(isinstance(step, int) for step in steps[steps.index(last) :])
    return Ends(first, last, mixed, weighted, fed_back=False)


def _steps(model: nn.Module, sites: dict[tuple[nn.Module, str], Slot]) -> list[Slot | int] | None:
    """Return the sites, and the fan-in of each weight layer, in the order of their calls."""
    steps: list[Slot | int] = []
    open_modules: list[tuple[str, nn.Module]] = []  # The modules around the present one.

    def own(module: nn.Module, *places: str) -> list[Slot]:
        return [sites[module, place] for place in places if (module, place) in sites]

    for name, module in walk(model):
        while open_modules and not name.startswith(open_modules[-1][0]):
            steps += own(open_modules.pop()[1], BUILT_IN, AFTER)
        if not _is_simple(name, module):
            return None
        steps += own(module, BEFORE)
        if WEIGHT_LAYERS(name, module):
            steps.append(module.weight[0].numel())  # type: ignore[index]
        open_modules.append((name and f"{name}.", module))
    return steps + [s for _, module in open_modules[::-1] for s in own(module, BUILT_IN, AFTER)]


def _is_simple(name: str, module: nn.Module) -> bool:
    cls = plain_class(module)
    if cls in (nn.Sequential, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, NoisyLinear, NeuronNoise):
        return True
    has_weights = WEIGHT_LAYERS(name, module) or isinstance(module, nn.Bilinear)
    return cls.__module__.startswith("torch.nn.modules.") and not (
        has_weights or child_table(module)
    )


@holding_interrupts()
def ends_by_running(model: nn.Module, arguments: Arguments) -> Ends:
    """Run the model once on ideal hardware, and leave it and the random stream as they were."""
    every = {slot.source: slot for slot in slots(model)}
    trace = _Trace(every)
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),  # It would hide matrix products inside larger operations.
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        evaluating(model),
        changed(every, Setting("silent", False)),
        watching(every, trace.pass_site),
        trace,
    ):
        result = arguments.call(model)
    if not trace.calls:
        raise ValueError("None of the model's noise sites ran. See audit(model, inputs).")
    (first, upstream), (last, _) = trace.calls[0], trace.calls[-1]
    followed = trace.weighted.union(*(labels for _, labels in trace.calls))
    outputs = tensors_in([result, getattr(result, "__dict__", None)])
    reaching = frozenset().union(*map(trace.labels, outputs))
    ran = dict.fromkeys(slot for slot, _ in trace.calls)
    fed = {slot for slot, labels in trace.calls if labels}
    inputs = [s for s in ran if s is not first and s not in fed and s.kind in (BEFORE, BUILT_IN)]
    heads = [s for s in ran if s is not last and s.source not in followed and not _is_state(s)]
    heads = [s for s in heads if s.source in reaching or not reaching]  # `vmap` hides the labels.
    fed_back = _is_state(last) or any(s is last and s.source in up for s, up in trace.calls)
    weighted = last.source in trace.weighted
    return Ends(first, last, _MIXED in upstream, weighted, fed_back, tuple(inputs), tuple(heads))


def _is_state(slot: Slot) -> bool:
    return slot.place == STEP or (isinstance(slot.host, nn.RNNCellBase) and slot.place != BEFORE)


_MIXED = "mixed"


class _Trace(DataFlow):
    """Labels each tensor with the sites upstream of it, and with whether weights have mixed it."""

    def __init__(self, every: dict[Source, Slot]) -> None:
        super().__init__()
        self.every = every
        self.calls: list[tuple[Slot, Labels]] = []
        self.weighted: Labels = frozenset()
        self._passing: Slot | None = None

    def pass_site(self, site: NeuronNoise, signal: Tensor) -> Tensor:
        # Under `vmap` only operations see a tensor's memory, so `combine` labels the copy.
        self._passing = self.every[site] if self.every[site].is_site else None
        return signal.clone()

    def combine(self, operation: Any, inputs: list[Tensor]) -> Labels:
        labels = super().combine(operation, inputs)
        name = operation.overloadpacket.__name__
        if name == "clone" and (slot := self._passing) is not None:
            self._passing = None
            self.calls.append((slot, labels))
            return labels | {slot.source}
        if not ATEN_PRODUCTS.fullmatch(name):
            return labels
        if any(x.ndim and not self.labels(x) - {_MIXED} for x in inputs):
            self.weighted |= labels
        return labels if _fan_in_is_one(name, inputs) else labels | {_MIXED}


def _fan_in_is_one(operation: str, inputs: list[Tensor]) -> bool:
    if operation == "convolution":
        return inputs[1].shape[1:].numel() == 1
    return operation in ("mm", "addmm", "bmm") and inputs[-1].shape[-2] == 1
