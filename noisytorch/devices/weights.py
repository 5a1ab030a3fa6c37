"""Put a model's weights on an imperfect chip, program it and age it."""

from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy as np
from torch import nn

from noisytorch._checks import check_flag, check_level
from noisytorch._compat import pre_hooks, tensor_tables
from noisytorch.convert.attach import Model, attach, every_matrix
from noisytorch.convert.layers.kinds import walk
from noisytorch.convert.layers.matrices import layer_weights
from noisytorch.convert.places import LATE, WEIGHTS, split_place
from noisytorch.convert.select import Selector, chosen_parts
from noisytorch.convert.slots import Slot, slots
from noisytorch.devices.array import ChipArray
from noisytorch.devices.boundless import CellArray
from noisytorch.devices.cells.model import CellModel, check_cells
from noisytorch.noise.chip import Age, Chip, common_key
from noisytorch.noise.redrawing import NewChipEachStep, redraw_in_training

NO_CHIP = "The model has no weight noise. Call deploy or add_weight_noise first."


def add_weight_noise(
    model: Model, device_model: CellModel, *, exclude: "Selector | None" = None
) -> Model:
    """Store every matrix that multiplies a signal in imperfect cells, and return the model.

    Each matrix is one boundless array with one scale; `deploy` models the tiles of a real chip.
    The model's own weights and `state_dict()` never change: the chip's errors follow whatever
    weights it has at the time of a call, and gradients reach those. Biases are digital. Each
    training step draws a new chip unless `program` holds one, and eval mode keeps the last.

    Args:
        model: Any torch model, with or without sites.
        device_model: `WeightNoise(...)`, `PCM()` or another `CellModel`.
        exclude: Modules that keep exact weights, with everything inside them, or the names of
            matrices that belong to no known layer.
    """
    check_cells("device_model", device_model)
    chip, excluded = Chip(), chosen_parts(model, exclude, "exclude")
    new = array_slots(model, excluded, chip, lambda own: CellArray(device_model, chip, own))
    attach(model, new, excluded)
    redraw_in_training(model, [slot.source for slot in new])
    return model


def array_slots(
    model: nn.Module,
    excluded: set[nn.Module | str],
    chip: Chip,
    make: Callable[[dict[str, int]], ChipArray],
    is_chosen: Callable[[nn.Module, str], bool] = lambda *_: True,
) -> list[Slot]:
    """Return a new array for each chosen layer and matrix, made from their places on the chip."""
    layers, loose = every_matrix(model, WEIGHTS, excluded, set())
    streams: dict[object, int] = {}
    new = []
    for (module, place), name in ({(m, WEIGHTS): n for m, n in layers.items()} | loose).items():
        matrix, own = split_place(place)[1], {}
        if not is_chosen(module, Slot(name, module, place, None).name):
            continue
        for weight in [] if matrix == LATE else [matrix] if matrix else layer_weights(module):
            owner = tensor_tables(module)[0].get(weight, (module, weight))
            own[weight] = streams[owner] = streams[owner] if owner in streams else chip.new_stream()
        new.append(Slot(name, module, place, make(own)))
        new[-1].source.dormant = bool(matrix)
    return new


def redrawing_module(model: nn.Module, chip: Chip) -> str:
    """Return the name of the module whose training calls draw `chip` anew."""
    for name, module in walk(model):
        hooks = pre_hooks(module).values()
        if any(isinstance(hook, NewChipEachStep) and hook.chip is chip for hook in hooks):
            return name
    return ""


def cell_arrays(model: nn.Module) -> list[ChipArray]:
    """Return the weight errors of each layer that has them."""
    return [slot.source for slot in slots(model) if slot.kind == WEIGHTS]


def chips_of(model: nn.Module) -> list[Chip]:
    """Return the model's chips. `add_weight_noise` makes one, and so does a site's `Mismatch`."""
    return list(dict.fromkeys(s.source.chip for s in slots(model) if s.source.chip is not None))


def program(model: Model, *, hold: bool = True) -> Model:
    """Draw a new chip, and return the model.

    Args:
        model: A model with weight noise or `Mismatch`.
        hold: Keep this chip, which has just been programmed and so has an age of 0. With False
            the age stays, and each training step and each pass of an analysis draws another chip.
    """
    hold = check_flag("hold", hold)
    for chip in required_chips(model):
        chip.replace(common_key())
        age = Age.of(0.0) if hold else chip.state.own.age
        chip.state.assign(age=age, held=hold, chosen=hold, passing=False)
    return model


def age(model: Model, seconds: float) -> Model:
    """Hold the present chip, as it is `seconds` after programming, and return the model.

    The age is absolute, so the same age always gives the same weights, in any order of calls.
    Analyses are for many chips of this age, unless `program` has chosen this one.
    """
    new = Age.of(check_level("seconds", seconds))
    check_age(model, new.seconds)
    for chip in required_chips(model):
        chip.state.assign(age=new, held=True, passing=False)
    return model


def check_age(model: nn.Module, seconds: float) -> None:
    """Raise if the model of any of the cells does not hold at this age."""
    for cells in {id(array.cells): array.cells for array in cell_arrays(model)}.values():
        if cells is not None:
            cells.fixed_kinds(seconds)


def checked_ages(model: nn.Module, ages: Any) -> tuple[float, ...] | None:
    """Return one age or several as a tuple, or raise unless the model's cells hold at each."""
    if ages is None:
        return None
    given = ages if np.ndim(ages) or isinstance(ages, Iterator | Set) else [ages]
    if not (times := tuple(check_level("Each of ages", age) for age in given)):
        raise ValueError("ages is empty. Give at least one, in seconds, or leave it out.")
    required_chips(model)
    check_age(model, max(times))
    return times


def which_chips(model: nn.Module, chips: str) -> str | None:
    """Return "one" or "many", or None with no weight noise. "auto" is one only after `program`."""
    if chips not in ("auto", "one", "many"):
        raise ValueError(f'chips must be "auto", "one" or "many", but is {chips!r}.')
    if not (states := [chip.state.get() for chip in chips_of(model)]):
        return None
    if chips == "auto":
        return "one" if all(state.chosen for state in states) else "many"
    return chips


def ages_of(model: nn.Module) -> tuple[float, ...]:
    """Return the distinct ages of the model's chips, in seconds."""
    return tuple(sorted({chip.state.get().age.seconds for chip in chips_of(model)}))


def required_chips(model: nn.Module) -> list[Chip]:
    """Return `chips_of`. It is an error if there is none."""
    if chips := chips_of(model):
        return chips
    raise ValueError(NO_CHIP)
