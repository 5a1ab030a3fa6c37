"""Count what each layer does in one pass."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from noisytorch._compat import without_dispatch_modes
from noisytorch._display import listing
from noisytorch.convert.layers.kinds import WEIGHT_LAYERS, walk
from noisytorch.convert.places import CONVERTER
from noisytorch.convert.sites import intercepting
from noisytorch.convert.slots import Slot
from noisytorch.running.flow import DataFlow, Labels, tensors_in
from noisytorch.running.inputs import Arguments
from noisytorch.running.runner import Runner
from noisytorch.snr.continuity import multiplications, name_of
from noisytorch.sources.prices import Prices
from noisytorch.sources.source import Activity, Call, Source
from noisytorch.sources.work import Work, digital_work


@dataclass(eq=False)
class _Product:
    """A matrix product outside any tiles.

    Attributes:
        layer: The module whose own code made it, until a source claims it.
        source: The cells that gave it a factor, or the layer's own site that its result reached.
    """

    macs: int
    layer: str
    source: Source | None = None


class Usage(DataFlow):
    """One pass on ideal hardware, counted.

    A tensor's labels are the cells that it came from, or the products that have led to it since
    the last site or other product. So a product is analog by its matrix, wherever it runs.

    Attributes:
        uses: What each source that ran has done.
    """

    def __init__(self, runner: Runner, arguments: Arguments) -> None:
        super().__init__()
        self._slots = {slot.source: slot for slot in runner.slots}
        self.uses: dict[Slot, Activity] = {}
        self._products: list[_Product] = []
        self._running, self._has_labels = [""], any(map(_claims_products, runner.slots))
        self._last_calls: dict[Source, int] = {}
        with ExitStack() as stack:
            for module, name in {m: n for n, m in reversed(list(walk(runner.model)))}.items():
                if not isinstance(module, torch.jit.ScriptModule | Source):
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda *_, n=name: self._running.append(n))
                    )
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            # Fused attention and fused recurrences would hide their products.
            with (
                torch.no_grad(),
                sdpa_kernel(SDPBackend.MATH),
                _disabled(torch.backends.mkldnn),
                _disabled(torch.backends.cudnn),
                intercepting(self._slots, self._count),
                self,
            ):
                arguments.call(runner.model)
        runner.rewind()

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        labels = self.combine(func, tensors_in((args, kwargs))) if self._has_labels else frozenset()
        if isinstance(result, Tensor) and (macs := multiplications(name_of(func), args, result)):
            cells = next((label for label in labels if isinstance(label, Source)), None)
            self._products.append(product := _Product(macs, self._running[-1], cells))
            labels = frozenset([product] * self._has_labels)
        for tensor in tensors_in(result) if labels else ():
            self.label(tensor, labels)
        return result

    def _count(self, call: Call) -> Tensor:
        slot = self._slots[call.source]
        with without_dispatch_modes():
            # Second reads and photons are counted from the signal's values.
            if call.counts_values and not call.signal.isfinite().all():
                name = listing([slot.name])
                raise ValueError(f"The signal is NaN or infinite at {name}. Check the inputs.")
            if (use := call.count(self.uses.get(slot))) is not None:
                self.uses[slot] = use
            out = call.ideal()
            if not _claims_products(slot):
                return out
            if call.matrix is not None:
                return self.relabel(out.clone(), frozenset([call.source]))
            self._claim(slot, self.labels(out))
            return out.clone()

    def _claim(self, slot: Slot, labels: Labels) -> None:
        """An LSTM's gates reach its site even through a projection."""
        products = [label for label in labels if isinstance(label, _Product)]
        if isinstance(slot.host, nn.RNNBase):
            since = self._products[self._last_calls.get(slot.source, 0) :]
            products += [product for product in since if product.layer == slot.host_name]
            self._last_calls[slot.source] = len(self._products)
        for product in products:
            product.source = product.source or slot.source

    def by_layer(self, prices: Prices) -> dict[str, Work]:
        """Return the work of each layer, with the sources' settings as they are now."""
        found: dict[str, Work] = defaultdict(Work)
        for slot, use in self.uses.items():
            found[slot.layer] += use.work(prices)
        macs: dict[tuple[str, bool], int] = defaultdict(int)
        for product in self._products:
            if (source := product.source) is None:
                macs[product.layer, False] += product.macs
            else:
                macs[_layer_of(self._slots[source]), source.noisy] += product.macs
        for (layer, is_analog), count in macs.items():
            in_cells = Work(analog_macs=count, energy=count * prices.analog_mac, macs=count)
            found[layer] += in_cells if is_analog else digital_work(count, prices)
        return {name: work for name, work in found.items() if work != Work()}


def _layer_of(slot: Slot) -> str:
    """Attention's products go by its own name, and not by those of its sites."""
    return slot.host_name if slot.place == slot.kind else slot.name


def _claims_products(slot: Slot) -> bool:
    """Without tiles, a product is analog if its matrix has cells or a site of its own."""
    is_own = WEIGHT_LAYERS("", slot.host) or slot.place != slot.kind
    return is_own and slot.kind != CONVERTER and not getattr(slot.source, "is_tiled", False)


@contextmanager
def _disabled(backend: Any) -> Iterator[None]:
    """Its own `flags()` reads `allow_tf32`, which raises once `fp32_precision` has been set."""
    was_enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was_enabled
