"""Repeat an evaluation on ideal hardware and under several draws of noise."""

import torch
from lightning.pytorch import LightningModule, Trainer

from noisytorch.convert.sites import noiseless
from noisytorch.running.error_bars import standard_error
from noisytorch.running.ranks import gather
from noisytorch.task.scoring import numbered_draw
from noisytorch.training.lightning_internals import repeating_evaluation

SUFFIXES = ("_clean", "_noisy", "_noisy_error")


def log_error_bars(trainer: Trainer, model: LightningModule, draws: int) -> None:
    """Log `<name>_clean`, `<name>_noisy` and `<name>_noisy_error` for each of the model's metrics.

    Each pass is a whole epoch, so metrics that are reduced at its end, such as those of
    torchmetrics, come out right. Values are averaged over ranks.
    """
    with repeating_evaluation(trainer) as evaluate:
        with numbered_draw(model, 0), noiseless(model):
            passes = [evaluate()]
        for number in range(draws):
            with numbered_draw(model, number):
                passes.append(evaluate())
    if passes[0] and not passes[1]:
        raise ValueError(
            "The loader gave no batches when it was read again. Pass a DataLoader or a list, or "
            "use NoiseAwareTraining(draws=0)."
        )
    ranks = gather(passes)
    metrics: dict[str, torch.Tensor] = {}
    for name in passes[0]:
        rows = [[one[name] for one in own] for own in ranks if all(name in one for one in own)]
        if rows:
            scores = torch.tensor(rows, device="cpu").mean(0)
            values = scores[0], scores[1:].mean(), standard_error(scores[1:])
            metrics |= {name + end: value for end, value in zip(SUFFIXES, values, strict=True)}
    model.log_dict(metrics, sync_dist=True, add_dataloader_idx=False)  # A name holds its index.
