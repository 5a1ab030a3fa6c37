"""Find the steps to which a converter, or a short number format, has rounded the readings."""

import numpy as np

from noisytorch.fitting.terms import Array

_MOST_REPEATS = 256
# In steps. Readings that were scaled and written with few digits lie only near the lattice.
_TOLERANCE = 0.1


def rounding_steps(samples: Array) -> Array:
    """Return the step of each level and neuron, or 0 where the readings lie on no lattice.

    Each has its own, so that gains and offsets applied after the converter do not hide it.
    """
    gaps = np.diff(np.sort(samples[:_MOST_REPEATS], 0), axis=0)
    steps = gaps.min(0, where=gaps > 0, initial=np.inf)
    multiples = gaps / steps
    steps[abs(multiples - multiples.round()).max(0) > _TOLERANCE] = 0
    # A reading that never changes shows no step, but went through the same converter as the rest.
    constant = np.isinf(steps)
    steps[constant] = 0 if constant.all() else np.median(steps[~constant])
    return steps


def are_photons(steps: Array, shot: float, within: float) -> bool:
    """Say whether the steps are single photons, whose counts are whole without any rounding.

    `shot` is the variance of shot noise at a signal of 1, which is also the signal of one photon.
    It must lie `within` a factor of the steps.
    """
    return bool(shot / within < np.median(steps) < shot * within)
