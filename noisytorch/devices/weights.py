"""Put a model's weights in imperfect cells."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from noisytorch._compat import tensor_tables
from noisytorch.convert.attach import Model, attach, every_matrix
from noisytorch.convert.layers.matrices import layer_weights
from noisytorch.convert.places import LATE, WEIGHTS, split_place
from noisytorch.convert.select import Selector, chosen_parts
from noisytorch.convert.slots import Slot, slot_name
from noisytorch.devices.array import ChipArray
from noisytorch.devices.boundless import CellArray
from noisytorch.devices.cells.model import CellModel, check_cells
from noisytorch.sources.chip import Chip
from noisytorch.sources.hooks import redraw_in_training

Array = TypeVar("Array", bound=ChipArray)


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
    make: Callable[[dict[str, int]], Array],
    is_chosen: Callable[[nn.Module, str], bool] = lambda *_: True,
) -> list[Slot[Array]]:
    """Return a new array for each chosen layer and matrix, made from their places on the chip."""
    layers, loose = every_matrix(model, WEIGHTS, excluded, set())
    streams: dict[object, int] = {}
    new = []
    for (module, place), name in ({(m, WEIGHTS): n for m, n in layers.items()} | loose).items():
        matrix, own = split_place(place)[1], {}
        if not is_chosen(module, slot_name(name, place)):
            continue
        for weight in [] if matrix == LATE else [matrix] if matrix else layer_weights(module):
            owner = tensor_tables(module)[0].get(weight, (module, weight))
            own[weight] = streams[owner] = streams[owner] if owner in streams else chip.new_stream()
        new.append(Slot(name, module, place, make(own)))
        new[-1].source.dormant = bool(matrix)
    return new
