"""The scale of the noise over training. Time is absolute, so a run can resume with a later end."""

import math
from collections.abc import Mapping

import numpy as np
from lightning.pytorch import Trainer

from noisytorch._checks import check_level

_LONGEST_DEFAULT_RAMP = 1000  # Batches.

Points = dict[float, float] | None  # Scales by rising time, or None for the default ramp.


def check_schedule(points: Mapping[float, float] | None, unit: str) -> Points:
    """Check a schedule as users give it, and sort its points."""
    if unit not in ("epoch", "step"):
        raise ValueError(f'unit must be "epoch" or "step", but is {unit!r}.')
    if points is None:
        return None
    if not isinstance(points, Mapping) or not points:
        raise TypeError(
            "schedule must map times to scales of the noise, such as {0: 0.0, 5: 1.0}, but is "
            f"{points!r}."
        )
    checked = (
        (check_level("A time in schedule", time), check_level("A scale in schedule", scale))
        for time, scale in points.items()
    )
    return dict(sorted(checked))


def scheduled_scale(points: Points, unit: str, trainer: Trainer, batch_index: int) -> float:
    """Return a batch's scale, on straight lines between the points and level beyond them."""
    batches = trainer.num_training_batches
    if points is None:
        ramp = min(batches, _LONGEST_DEFAULT_RAMP)
        return 1.0 if trainer.current_epoch else min((batch_index + 1) / ramp, 1.0)
    if unit == "epoch" and math.isinf(batches):
        raise ValueError('The training loader has no length, so give the schedule in unit="step".')
    time = trainer.current_epoch + batch_index / batches if unit == "epoch" else trainer.global_step
    return float(np.interp(time, list(points), list(points.values())))
