"""Error bars for outputs that moved in few passes or none, such as a ReLU far below its kink."""

import torch

from noisytorch.convert.scaling import Scaled
from noisytorch.convert.sites import changed
from noisytorch.noise.tensors import as_double
from noisytorch.snr.moments import Figures, difference, relative_error
from noisytorch.snr.sampler import Sampler

_LOUDER = 3.0  # An output that stays put even then is some eight stds from moving.
_PASSES = 256
_UNSEEN_MOVES = 3  # An event that n passes missed has a chance below 3 / n, at 95% confidence.


def with_rare_events(sampler: Sampler, figures: Figures, passes: int) -> Figures:
    """Widen the errors of such outputs by the moves that may have been missed.

    Louder noise shows how large a move would be.
    """
    is_rare = (figures.std == 0) | (relative_error(figures) > max(0.2, 3 / max(passes, 1) ** 0.5))
    if not (passes and sampler.paths.varies and is_rare.any()):
        return figures
    squares = moves = torch.zeros_like(figures.std)
    with changed((slot.source for slot in sampler.slots), Scaled(_LOUDER)):
        for batch in sampler.samples(_PASSES):
            jumps = difference(as_double(batch), figures.mean).nan_to_num(0, 0, 0)
            has_moved = jumps.abs() > 3 * figures.std
            squares, moves = squares + (jumps * has_moved).square().sum(0), moves + has_moved.sum(0)
    size, chance = (squares / moves.clamp(min=1)).sqrt() * is_rare, min(_UNSEEN_MOVES / passes, 1)
    return figures._replace(
        mean_error=figures.mean_error.maximum(size * chance),
        std_error=figures.std_error.maximum(size * chance**0.5),
    )
