"""What the search needs to know about a layer, whether it is a site or on tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from noisytorch.convert.slots import Slot
from noisytorch.mitigation.planning.knapsack import Menu
from noisytorch.mitigation.planning.resources import Resource
from noisytorch.sources.work import Work

Choice = TypeVar("Choice")


class Options(ABC, Generic[Choice]):
    """The choices for one layer, with the cost of each and, to leading order, its loss.

    Attributes:
        present: The choice that the layer has now.
    """

    slot: Slot
    present: Choice

    @abstractmethod
    def loss(self, choice: Choice) -> float:
        """Return the layer's part of the loss."""

    @abstractmethod
    def work(self, choice: Choice) -> Work:
        """Return what the layer uses."""

    @abstractmethod
    def menus(
        self, resource: Resource, extra: float, layers: int
    ) -> tuple[list[Menu], Callable[..., Choice]]:
        """Return some menus, and a function from an index in each to the choice that they make.

        The layer is one of `layers`, which together may use `extra` more of the resource.
        """

    @abstractmethod
    def with_more(self, resource: Resource, fraction: float) -> Choice:
        """Return the plainest way to use at most a fraction more, such as copying the layer."""

    def amount(self, choice: Choice, resource: Resource) -> float:
        """Return how much of a resource the layer uses."""
        return getattr(self.work(choice), resource.unit)

    def under(self, design: "Design") -> Choice:
        """Return the layer's choice under a design."""
        return design.get(self, self.present)


Layer = Options[Any]
Design = Mapping[Layer, Any]  # The new choice of each layer that changes.


def as_design(choices: Design) -> Design:
    """Drop the layers that stay as they are, so that equal designs compare equal."""
    return {layer: choice for layer, choice in choices.items() if choice != layer.present}
