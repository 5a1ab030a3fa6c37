"""Program and age a model's chips, and say which chips and ages a result is for."""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
from torch import nn

from noisytorch._checks import check_flag, check_level
from noisytorch._compat import pre_hooks
from noisytorch.convert.attach import Model
from noisytorch.convert.layers.kinds import walk
from noisytorch.convert.slots import of_kind, slots
from noisytorch.devices.array import ChipArray
from noisytorch.sources.chip import Age, Chip, common_key
from noisytorch.sources.hooks import NewChipEachStep

NO_CHIP = "The model has no weight noise. Call deploy or add_weight_noise first."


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
        chip.state.assign(age=age, held=hold, chosen=hold, short_lived=False)
    return model


def age(model: Model, seconds: float) -> Model:
    """Hold the present chip, as it is `seconds` after programming, and return the model.

    The age is absolute, so the same age always gives the same weights, in any order of calls.
    Analyses are for many chips of this age, unless `program` has chosen this one.
    """
    new = Age.of(check_level("seconds", seconds))
    check_age(model, new.seconds)
    for chip in required_chips(model):
        chip.state.assign(age=new, held=True, short_lived=False)
    return model


def cell_arrays(model: nn.Module) -> list[ChipArray]:
    """Return the weight errors of each layer that has them."""
    return [slot.source for slot in of_kind(ChipArray, slots(model))]


def chips_of(model: nn.Module) -> list[Chip]:
    """Return the model's chips. `add_weight_noise` makes one, and so does a site's `Mismatch`."""
    return list(dict.fromkeys(s.source.chip for s in slots(model) if s.source.chip is not None))


def required_chips(model: nn.Module) -> list[Chip]:
    """Return `chips_of`. It is an error if there is none."""
    if chips := chips_of(model):
        return chips
    raise ValueError(NO_CHIP)


def redrawing_module(model: nn.Module, chip: Chip) -> str:
    """Return the name of the module whose training calls draw `chip` anew."""
    for name, module in walk(model):
        hooks = pre_hooks(module).values()
        if any(isinstance(hook, NewChipEachStep) and hook.chip is chip for hook in hooks):
            return name
    return ""


def ages_of(model: nn.Module) -> tuple[float, ...]:
    """Return the distinct ages of the model's chips, in seconds."""
    return tuple(sorted({chip.state.get().age.seconds for chip in chips_of(model)}))


def check_age(model: nn.Module, seconds: float) -> None:
    """Raise if the model of any of the cells does not hold at this age."""
    for cells in {id(array.cells): array.cells for array in cell_arrays(model)}.values():
        if cells is not None:
            cells.fixed_kinds(seconds)


def checked_ages(model: nn.Module, ages: Any) -> tuple[float, ...] | None:
    """Return one age or several as a tuple, or raise unless the model's cells hold at each."""
    if ages is None:
        return None
    several = ages if np.ndim(ages) or isinstance(ages, Iterator | Set) else [ages]
    if not (times := tuple(check_level("Each of ages", age) for age in several)):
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
