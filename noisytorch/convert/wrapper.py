"""A module that runs another, and takes its place in names and checkpoints."""

from collections.abc import Iterator
from typing import Any, Self

from torch import nn

from noisytorch._compat import SharingModule, compiled_inside
from noisytorch.sources.timeline import Edit


class Wrapper(SharingModule):
    """Runs `wrapped` with some of its sources changed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.training = model.training

    def changes(self) -> list[Edit]:
        """Return the settings that the wrapper changes during a call, each with its change."""
        raise NotImplementedError

    def check_settled(self) -> None:
        """Raise if the wrapper cannot yet tell what it changes."""

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        yield self
        yield from self.wrapped.modules(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.wrapped.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.load_state_dict(*args, **kwargs)


def wrappers(model: nn.Module) -> list[Wrapper]:
    """Return the wrappers in and around a model."""
    if isinstance(model, Wrapper):
        return [*wrappers(model.wrapped), model]
    return [wrapper for child in model.children() for wrapper in wrappers(child)]


def wrapper_changes(model: nn.Module) -> list[Edit]:
    """Return what all of them change."""
    return [change for wrapper in wrappers(model) for change in wrapper.changes()]


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers, that of `torch.compile` among them."""
    if (inside := compiled_inside(model)) is not None:
        return unwrapped(inside)
    return unwrapped(model.wrapped) if isinstance(model, Wrapper) else model
