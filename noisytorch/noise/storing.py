"""Laws and cell models as plain data, and back. Loading never imports or evaluates anything."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisytorch.noise.error_model import ErrorModel

Data = Any  # What JSON can hold. That of a stored config may be damaged, and so be anything.
Entry = Mapping[str, Data]
_CHECK = "class fingerprint"  # No field can have this name.


def as_data(value: object, where: str = "") -> Data:
    """Return a model as its class's name and its fields, ready for JSON."""
    if isinstance(value, ErrorModel):
        cls, names = type(value), _field_names(type(value))
        own = {name: as_data(getattr(value, name), f"{cls.__name__}.{name}") for name in names}
        return {"class": _name(cls), **own} | ({} if _is_ours(cls) else {_CHECK: value.fingerprint})
    if isinstance(value, Tensor | np.ndarray):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor" if isinstance(value, Tensor) else "array": value.tolist(), "dtype": dtype}
    if isinstance(value, list | tuple):
        return [as_data(item, where) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, float | int | str | None):
        raise TypeError(
            f"{where} is a {type(value).__name__}, which a config cannot store. Use numbers, text, "
            "tuples, tensors, and other laws or cells."
        )
    return value


def from_data(data: Data) -> Any:
    """Undo `as_data`, with the classes that are defined already."""
    if isinstance(data, list):
        return tuple(map(from_data, data))
    if not isinstance(data, Mapping):
        return data
    if "class" in data:
        settings = {k: from_data(v) for k, v in data.items() if k not in ("class", _CHECK)}
        return _built(data["class"], settings, data.get(_CHECK))
    if "tensor" in data:
        return torch.tensor(data["tensor"], dtype=vars(torch)[data["dtype"]], device="cpu")
    return np.array(data["array"], data["dtype"])


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("noisytorch.")


def _name(cls: type) -> str:
    """Ours may move between modules, so they go by their short names."""
    return cls.__name__ if _is_ours(cls) else f"{cls.__module__}.{cls.__qualname__}"


def _built(name: str, settings: dict[str, object], fingerprint: float | None) -> ErrorModel:
    """A class may have moved, or have been defined again in a notebook with another formula."""
    classes, short = list(_subclasses(ErrorModel)), name.rpartition(".")[2]
    exact = [cls for cls in classes if _name(cls) == name]
    found = exact or [cls for cls in classes if cls.__name__ == short and not _is_ours(cls)]
    if len(found) == 1:
        return found[0](**settings)
    models = [cls(**settings) for cls in found if settings.keys() == set(_field_names(cls))]
    if fingerprint is not None:
        models = [m for m in models if math.isclose(m.fingerprint, fingerprint, rel_tol=1e-4)]
    if not models or not all(
        math.isclose(m.fingerprint, models[0].fingerprint, rel_tol=1e-4) for m in models
    ):
        raise ValueError(
            f"The config uses the class {name}, but {len(found) or 'no'} classes called {short} "
            "are defined. Import or define only that one before loading; in a notebook, restart "
            "the kernel."
        )
    return models[-1]


def _field_names(cls: type[ErrorModel]) -> list[str]:
    return [field.name for field in fields(cls) if field.init]


def _subclasses(cls: type[ErrorModel]) -> Iterator[type[ErrorModel]]:
    for inner in cls.__subclasses__():
        yield inner
        yield from _subclasses(inner)
