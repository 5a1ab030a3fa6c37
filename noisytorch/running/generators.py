"""The global random generators that a model may draw from by itself."""

import random
from collections.abc import Callable

import numpy as np
import torch


def foreign_states() -> tuple[object, ...]:
    """Return the states of Python's and NumPy's generators, in a form that compares."""
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def bookmark() -> Callable[[], None]:
    """Return a function that puts Python's, NumPy's and torch's CPU generators back to here."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def go_back() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)

    return go_back
