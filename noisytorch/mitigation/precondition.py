"""Change how each matrix lies on its tiles, so that the same hardware makes smaller errors."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._checks import check_flag
from noisytorch._display import progress_bar
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.attach import Model
from noisytorch.convert.sites import noiseless
from noisytorch.convert.slots import Slot
from noisytorch.devices.deploy import tiled_slots
from noisytorch.devices.ranges.glitches import without_glitches
from noisytorch.devices.tiles.array import TileArray
from noisytorch.devices.tiles.crossbar import Crossbar
from noisytorch.devices.tiles.mapping import Mapping
from noisytorch.devices.tiles.programming import Setup
from noisytorch.devices.tiles.ranges import WORTHWHILE, Trial, peak_setup
from noisytorch.devices.tiles.samples import (
    InputSample,
    agreed,
    check_samples,
    in_parts,
    sample_inputs,
)
from noisytorch.devices.tiles.state import Key
from noisytorch.running.batches import as_batches
from noisytorch.running.inputs import TakeOutput, as_arguments
from noisytorch.running.losses import Loss, LossChoice
from noisytorch.running.ranks import await_ranks, gather
from noisytorch.running.runner import evaluating
from noisytorch.sources.timeline import Block, Setting
from noisytorch.task.scoring import numbered_draw

_PRIOR_ROWS = 4  # Each input's variance is drawn towards the typical one, as by this many rows.
_CHECKED_CELLS, _MOST_CHIPS = 2**22, 16  # A small model is checked on several chips.

Setups = dict[Slot[TileArray], dict[Key, Setup]]


@holding_interrupts()
def precondition(
    model: Model,
    batches: Any,
    *,
    rotate: bool = True,
    loss: LossChoice = None,
    output: TakeOutput | None = None,
    shared: bool = True,
) -> Model:
    """Find a better way for each matrix to lie on its tiles, and return the model.

    It centres the inputs, balances them against their weights, rotates them, and programs the
    cells higher by what the wires lose. Then it searches for the ranges, and for a level at which
    to clip the weights. Inputs and outputs count by how much the loss feels them. Each step stays
    only where it lowers the error, and the whole only if it does so on the first batch. No weight
    of the model changes, and nothing is trained.

    Args:
        model: A model that `deploy` has put on tiles.
        batches: Typical inputs, as for `deploy`. A thousand tokens or a few images are enough.
        rotate: Whether a Hadamard transform may mix the inputs of a tile. It costs n log2(n)
            digital additions for n rows.
        loss: As in `blame`.
        output: As in `blame`.
        shared: As in `deploy`.
    """
    rotate, chosen, measure = check_flag("rotate", rotate), tiled_slots(model), Loss(loss, output)
    first, inputs = as_batches(model, without_glitches(model, as_batches(model, batches)[1]))
    if check_flag("shared", shared):
        await_ranks("Call precondition on every rank, or pass shared=False to use this rank alone.")
    samples = sample_inputs(model, inputs, chosen, lambda _: True, shared, measure)
    check_samples(samples, needs_ranges=False)
    plain: Setups = {slot: dict(slot.source.state.own.setups) for slot in chosen}
    better: Setups = {slot: dict(setups) for slot, setups in plain.items()}
    with progress_bar("Preconditioning", sum(map(len, samples.values())), "matrix") as progress:
        for slot in chosen:
            for sample in samples.pop(slot):
                crossbar, key = slot.source.state.own.crossbar, sample.matrix.key
                plain[slot][key] = peak_setup(sample, crossbar)
                better[slot][key] = _best_setup(sample, crossbar, rotate)
                progress.update()
    gain = _gain(model, first, measure, plain, better)
    for slot, setups in (plain if sum(gather(gain) if shared else [gain]) < 0 else better).items():
        slot.source.state.assign(setups=agreed(setups) if shared else setups)
    return model


def _best_setup(sample: InputSample, crossbar: Crossbar, rotate: bool) -> Setup:
    centre, factor = _centred_and_balanced(sample)
    balanced = [Mapping(centre, factor, turns, True) for turns in dict.fromkeys([rotate, False])]
    mappings = [*balanced, Mapping(0 * centre, torch.ones_like(factor), False, True), None]
    best = Trial(sample, crossbar, mappings[0])
    for mapping in mappings[1:]:
        if (trial := Trial(sample, crossbar, mapping)).error < WORTHWHILE * best.error:
            best = trial
    return best.best()


def _centred_and_balanced(sample: InputSample) -> tuple[Tensor, Tensor]:
    """Return each input's mean, and a factor that gives it the same size as its weights.

    The errors of a tile grow with the product of its inputs' and its weights' sizes, and equal
    sizes make that least. Random signs keep a rotation from lining the inputs up.
    """
    rows, importance = (part.cpu().double() for part in sample.rows())
    importance = importance / importance.sum()
    centre = torch.tensordot(importance, rows, 1)
    variance = torch.tensordot(importance, (rows - centre).square(), 1)
    typical = variance.mean(1, keepdim=True).minimum(variance.median(1, keepdim=True)[0] * 4)
    variance = variance + typical * _PRIOR_ROWS * importance.square().sum()
    weight, felt = sample.matrix.weight.detach(), sample.felt
    power = torch.einsum("go,goi->gi", felt.to(weight), weight.square()).cpu().double()
    ratio = _floored(power) / _floored(variance)
    signs = torch.randint(2, centre.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return centre.float(), (ratio**0.25 * (2 * signs - 1)).float()


def _floored(powers: Tensor) -> Tensor:
    """Return powers over their mean, none of which is 0."""
    return (powers / powers.mean(1, keepdim=True)).nan_to_num(1.0).clamp(min=1e-6)


def _gain(model: nn.Module, batch: Any, loss: Loss, before: Setups, after: Setups) -> float:
    """Return by how much the loss on a batch falls."""
    if not any(slot.source.noisy for slot in before):
        return 0.0
    cells = sum(
        piece.shape[0] * piece.shape[1] * piece.shape[2] for s in before.values() for _, piece in s
    )
    gains, arrays = torch.zeros((), device="cpu"), [slot.source for slot in before]
    with torch.no_grad(), evaluating(model, precise=True) as runner:
        with noiseless(model):
            parts = list(in_parts(runner, [as_arguments(model, batch)], arrays, loss))

        def run(part: int) -> Tensor:
            runner.rewind()
            return loss.run(model, parts[part]).values

        @functools.lru_cache(maxsize=1)
        def clean(part: int) -> Tensor:
            with noiseless(model):
                return run(part)

        try:
            clean(0)
        except TypeError:  # The model returns nothing to compare.
            return 0.0
        for number in range(_MOST_CHIPS):
            for sign, setups in ((1, before), (-1, after)):
                changes = ((s.source.state, Setting("setups", own)) for s, own in setups.items())
                with Block(changes, shared=False), numbered_draw(model, number, "many"):
                    losses = [loss.items(run(part), clean(part)) for part in range(len(parts))]
                gains = gains + sign * torch.cat(losses).cpu()
            # A few inputs near a decision can outweigh the rest on one chip, by luck alone.
            is_in_doubt = gains.sum() < 0 < gains.median()
            if number + 1 >= _CHECKED_CELLS // cells and not is_in_doubt:
                break
    return float(gains.sum())
