"""Keep a few freak inputs from setting the ranges of a model's tiles.

Samples are judged as they enter the model. Further in, a tile sees only rows, and could not tell a
glitch from the huge activations that a language model has at each first token.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._compat import tree_map_only
from noisytorch.devices.ranges.peaks import FEWEST_SAMPLES, robust_peak
from noisytorch.running.batches import LABEL_KEYS
from noisytorch.running.flow import tensors_in
from noisytorch.running.inputs import Arguments, as_arguments
from noisytorch.running.sample_axes import batch_is_second

_READ_AHEAD, _MOST_VALUES = 1024, 2**24  # Samples that are judged together, unless they are large.
_REMEMBERED = 2**14  # The latest samples, beside which they are judged.


def without_glitches(model: nn.Module, batches: Iterable[Any]) -> Iterator[Arguments]:
    """Yield the batches, with each sample that is a glitch scaled down to the typical size."""
    judge = _Judge(batch_is_second(model))
    for batch in batches:
        judge.add(as_arguments(model, batch))
        if judge.has_enough:
            yield from judge.release()
    yield from judge.release()
    if judge.glitches:
        warnings.warn(
            f"{len(judge.glitches)} of {judge.samples} samples were taken for glitches, and may "
            f"clip: they reach up to {max(judge.glitches):.3g}, over 30 times as far as the rest. "
            "To keep them in range, give batches in which over 2% of the samples are like them.",
            stacklevel=2,
        )


class _Judge:
    """Holds batches back until there are enough samples to compare.

    Attributes:
        glitches: The peaks of those that it has found.
        samples: How many it has read.
    """

    def __init__(self, batch_second: bool) -> None:
        self.glitches: list[float] = []
        self.samples = self._judged = self._values = 0
        self._batch_second = batch_second
        self._waiting: list[Arguments] = []
        self._peaks: dict[int, list[Tensor]] = defaultdict(list)  # For each of the inputs.

    @property
    def has_enough(self) -> bool:
        """Whether to read no further. Tokens have no peaks, and need not wait."""
        is_full = self._values > _MOST_VALUES and self.samples >= FEWEST_SAMPLES
        return is_full or self.samples >= self._judged + _READ_AHEAD or not self._values

    def add(self, batch: Arguments) -> None:
        """Take in one more batch."""
        self._waiting.append(batch)
        for place, signal in enumerate(signals := _signals(batch)):
            self._peaks[place].append(self._sample_peaks(signal).flatten().cpu().double())
            self._values += signal.numel()
        self.samples += len(self._peaks[0][-1]) if signals else 0

    def release(self) -> Iterator[Arguments]:
        """Yield the batches that have waited."""
        waiting, self._waiting = self._waiting, []
        self._judged, self._values = self.samples, 0
        seen = [torch.cat(peaks) for peaks in self._peaks.values()]
        self._peaks.update({place: [peaks[-_REMEMBERED:]] for place, peaks in enumerate(seen)})
        limits = [robust_peak(peaks) for peaks in seen]
        typical = [float(peaks[peaks > 0].median()) for peaks in seen]
        is_clear = not any(own.max() > limit for own, limit in zip(seen, limits, strict=True))
        for batch in waiting:
            yield batch if is_clear else self._tamed(batch, limits, typical)

    def _tamed(self, batch: Arguments, limits: list[float], typical: list[float]) -> Arguments:
        tamed = {}
        for signal, limit, size in zip(_signals(batch), limits, typical, strict=False):
            peaks = self._sample_peaks(signal)
            self.glitches += peaks[peaks > limit].tolist()
            tamed[signal] = signal * torch.where(peaks > limit, size / peaks, 1)
        return Arguments(*tree_map_only(Tensor, lambda x: tamed.get(x, x), tuple(batch)))

    def _sample_peaks(self, signal: Tensor) -> Tensor:
        """Return each sample's largest magnitude, shaped to multiply the signal."""
        samples = 1 if self._batch_second and signal.ndim == 3 else 0
        others = [dim for dim in range(signal.ndim) if dim != samples or signal.ndim == 1]
        return signal.detach().abs().amax(others, keepdim=True)


def _signals(batch: Arguments) -> list[Tensor]:
    inputs = batch.args, [value for name, value in batch.kwargs.items() if name not in LABEL_KEYS]
    dense = (x for x in tensors_in(inputs) if x.layout == torch.strided and not x.is_nested)
    return [x for x in dense if x.numel() and (x.is_floating_point() or x.is_complex())]
