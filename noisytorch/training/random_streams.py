"""The random streams of training, as data that loads with `weights_only=True`."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

State = dict[str, Any]


def stream_state(trainer: Trainer) -> State:
    """Return the state of the generators of torch, NumPy, Python and the training loaders."""
    kind, keys, *rest = np.random.get_state()
    device = trainer.strategy.root_device
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "loaders": [generator.get_state() for generator in _loader_generators(trainer)],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_stream_state(trainer: Trainer, state: State) -> None:
    """Go back to a result of `stream_state`."""
    torch.set_rng_state(state["torch"].cpu())
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for generator, saved in zip(_loader_generators(trainer), state["loaders"], strict=False):
        generator.set_state(saved.cpu())
    if (device := trainer.strategy.root_device).type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)


def loaders(trainer: Trainer) -> list[Iterable[object]]:
    """Return the training loaders, however they are nested."""
    return CombinedLoader(trainer.train_dataloader).flattened


def _loader_generators(trainer: Trainer) -> list[torch.Generator]:
    owners = [part for one in loaders(trainer) for part in (one, getattr(one, "sampler", None))]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]
