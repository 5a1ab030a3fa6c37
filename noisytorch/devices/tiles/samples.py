"""A bounded sample of the inputs that each matrix on tiles sees on ideal hardware."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._display import listing
from noisytorch.convert.sites import intercepting, watching
from noisytorch.convert.slots import Slot, slots
from noisytorch.devices.tiles.array import TileArray
from noisytorch.devices.tiles.call import TileCall
from noisytorch.devices.tiles.limits import check_size
from noisytorch.devices.tiles.matrix import MatrixOnTiles
from noisytorch.devices.tiles.programming import Setup
from noisytorch.devices.tiles.state import Key
from noisytorch.noise.draws import rank
from noisytorch.running.inputs import Arguments, NoTensorError, as_arguments
from noisytorch.running.losses import Loss
from noisytorch.running.ranks import gather, ranks
from noisytorch.running.runner import Runner, evaluating, frozen
from noisytorch.running.sample_axes import find_sample_axes
from noisytorch.sources.source import Call, Source

_ROWS = 1024
_MOST_VALUES = 2**25  # Into and out of the tiles, in one backward pass.
_UNFELT = 0.02


class InputSample:
    """Keeps each input vector with a chance that grows with its power and its importance.

    So no rare, large one is lost. The method is from Duffield et al., "Priority sampling for
    estimation of arbitrary subset sums".

    Attributes:
        matrix: The matrix.
        peaks: The largest magnitude of each input over all vectors, shaped (groups, inputs).
    """

    def __init__(self, matrix: MatrixOnTiles, keeps_rows: bool) -> None:
        self.matrix, self._most = matrix, _ROWS + 1 if keeps_rows else 0
        self.peaks = torch.zeros(matrix.shape[::2], device=matrix.whole.device)
        self._felt = self.peaks.new_zeros(matrix.shape[:2])
        self._rows, self._ranks = self.peaks[None][:0], self.peaks.new_zeros(0, 2)

    def add(self, signal: Tensor, slope: Tensor | None, generator: torch.Generator) -> None:
        """Take in vectors shaped (count, groups, inputs), and the loss's slope at their outputs."""
        importance, felt = signal.new_ones(len(signal)), torch.ones_like(self._felt)
        if slope is not None and 0 < (power := slope.square()).sum() < math.inf:
            # An input that the loss does not feel on this draw may still matter a little.
            importance, felt = power.sum(1), power.sum(0).view_as(felt)
            importance = importance + _UNFELT * importance.mean() * (importance > 0)
        chances = 1 - torch.rand(len(signal), generator=generator, device="cpu").to(signal.device)
        priorities = _norms(signal) * (importance / chances).sqrt() if self._most else chances
        self.merge(signal.abs().amax(0), felt, signal, torch.stack([priorities, importance], 1))

    def merge(self, peaks: Tensor, felt: Tensor, rows: Tensor, ranks: Tensor) -> None:
        """Take in the `parts` of another sample. `ranks` has priorities and importances."""
        self.peaks, self._felt = (
            self.peaks.maximum(peaks.to(self.peaks)),
            self._felt + felt.to(self.peaks),
        )
        if self._most:
            own = ranks[:, 0].topk(min(self._most, len(rows))).indices
            ranks = torch.cat([self._ranks, ranks[own].to(self.peaks)])
            kept = ranks[:, 0].topk(min(self._most, len(ranks))).indices
            self._rows, self._ranks = (
                torch.cat([self._rows, rows[own].to(self.peaks)])[kept],
                ranks[kept],
            )

    def parts(self) -> list[Tensor]:
        """Return all that it holds."""
        return [part.cpu() for part in (self.peaks, self._felt, self._rows, self._ranks)]

    @property
    def felt(self) -> Tensor:
        """How strongly the loss feels each output, shaped (groups, outputs), with a mean near 1."""
        return self._felt / self._felt.mean() + _UNFELT

    def rows(self, most: int = _ROWS) -> tuple[Tensor, Tensor]:
        """Return at most this many vectors, and the importance of all that each stands for."""
        rows, bar = self._rows[:most], self._ranks[most, 0] if len(self._rows) > most else 0
        return rows, (bar / _norms(rows)).nan_to_num(0, 0).square().maximum(self._ranks[:most, 1])


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=(1, 2))


def sample_inputs(
    model: nn.Module,
    inputs: Iterable[Any],
    chosen: list[Slot[TileArray]],
    keeps_rows: Callable[[MatrixOnTiles], bool],
    shared: bool,
    loss: Loss | None = None,
) -> dict[Slot[TileArray], list[InputSample]]:
    """Run the inputs on ideal hardware, and return a sample for each matrix of the chosen tiles.

    With a loss, a backward pass shows how much each vector matters, where the model allows one.
    """
    samples: dict[Source, dict[Key, InputSample]] = {slot.source: {} for slot in chosen}
    generator, waiting = torch.Generator().manual_seed(0), []

    def watch(call: Call) -> Tensor:
        assert isinstance(call, TileCall)
        array, signal, matrix, out = call.source, call.signal, call.matrix, call.ideal()
        if len(signal) and matrix.key not in samples[array]:
            samples[array][matrix.key] = InputSample(matrix, keeps_rows(matrix))
        if len(signal) and torch.is_grad_enabled():
            probe = out.new_zeros(()).expand_as(out).requires_grad_()
            waiting.append((samples[array][matrix.key], signal.detach().clone(), probe))
            return out + probe
        if len(signal):
            samples[array][matrix.key].add(signal, None, generator)
        return out

    every = [slot.source for slot in slots(model)]
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(loss is not None),
        evaluating(model) as runner,
        watching(every, lambda _, signal: signal),
        intercepting(samples, watch),
        frozen(model),
    ):
        batches = (as_arguments(model, batch) for batch in inputs)
        for arguments in batches if loss is None else in_parts(runner, batches, samples, loss):
            known = sum(map(len, samples.values()))
            if loss is None:
                arguments.call(model)
            else:
                slopes = _slopes(model, arguments, loss, waiting, generator)
                while waiting:
                    sample, signal, _ = waiting.pop()
                    sample.add(signal, slopes.pop() if slopes else None, generator)
            runner.rewind()
            if sum(map(len, samples.values())) > known:
                _check_size(runner, samples)
    found = {slot: list(samples[slot.source].values()) for slot in chosen}
    if shared:
        _pool(found)
    return found


def _check_size(runner: Runner, samples: dict[Source, dict[Key, InputSample]]) -> None:
    """Count the matrices that have run so far, with those of the tiles that stay as they are."""
    arrays = [source for source in runner.sources if isinstance(source, TileArray)]
    matrices = [(piece.shape, a.crossbar) for a in arrays for _, piece in samples.get(a, a.used)]
    check_size(matrices, runner.model)


def in_parts(
    runner: Runner, batches: Iterable[Arguments], arrays: Iterable[Source], loss: Loss
) -> Iterator[Arguments]:
    """Split batches that are as large as the first, if a pass on that would keep too much."""
    values, axes, each = 0, None, 0

    def count(call: Call) -> Tensor:
        nonlocal values
        out = call.ideal()
        values += call.signal.numel() + out.numel()
        return out

    def run(arguments: Arguments) -> Tensor:
        try:
            with torch.no_grad(), intercepting(arrays, count):
                return loss.read(runner.model, arguments).values
        finally:
            runner.rewind()

    for number, batch in enumerate(batches):
        if not number:
            with suppress(NoTensorError):
                whole = run(batch)
                if (parts := (values + whole.numel()) / _MOST_VALUES) > 1:
                    axes = find_sample_axes(run, batch, whole)
                    each = max(1, int(axes.samples / parts)) if axes else 0
                del whole
        if axes is None:
            yield batch
        else:
            own = axes.of(batch)
            yield from (own.take(batch, part) for part in own.dealt(-(-own.samples // each)))


def _slopes(
    model: nn.Module,
    arguments: Arguments,
    loss: Loss,
    waiting: list[Any],
    generator: torch.Generator,
) -> list[Tensor | None]:
    """Run a batch, and return the slope at each product, or none if autograd cannot find them."""
    try:
        out = loss.run(model, arguments).values
    except NoTensorError:
        return []
    try:
        probes = [probe for *_, probe in waiting]
        return list(torch.autograd.grad(out, probes, loss.probe(out, generator), allow_unused=True))
    except RuntimeError:
        return []


def check_samples(found: dict[Slot[TileArray], list[InputSample]], needs_ranges: bool) -> None:
    """Raise unless the samples can serve a calibration."""
    peaks = [(slot.name, float(s.peaks.max())) for slot, own in found.items() for s in own]
    if not peaks:
        raise ValueError("No matrix on tiles saw a signal. Give batches that hold some samples.")
    if broken := {name: None for name, peak in peaks if not math.isfinite(peak)}:
        raise ValueError(f"The signal is NaN or infinite at {listing(broken)}. Check the batches.")
    if needs_ranges and (dead := {name: None for name, peak in peaks if peak == 0}):
        raise ValueError(
            f"The signal is all zero at {listing(dead)}, so it gives no range. Use other batches, "
            'or input_scaling="sample" with an output_range.'
        )


def agreed(setups: dict[Key, Setup]) -> dict[Key, Setup]:
    """Return the setups that all ranks are to use: those of the first that has each."""
    if ranks() == 1:
        return setups
    return {key: setup for own in reversed(gather(setups)) for key, setup in own.items()}


def _pool(found: dict[Slot[TileArray], list[InputSample]]) -> None:
    """Merge in the samples of the other ranks, one layer at a time."""
    for samples in found.values() if ranks() > 1 else ():
        own = {sample.matrix.key: sample for sample in samples}
        for number, parts in enumerate(gather({key: s.parts() for key, s in own.items()})):
            for key in own.keys() & parts.keys() if number != rank() else ():
                own[key].merge(*parts[key])
