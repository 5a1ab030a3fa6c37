"""Torch's transformer classes, without the short cuts that would skip a site."""

from torch import nn
from torch.nn import functional as F

from noisytorch._compat import child_table


class _AlwaysOff:
    """An attribute that reads as False, while the instance keeps its own value for later."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: nn.Module, owner: type | None = None) -> bool:
        return False

    def __set__(self, instance: nn.Module, value: object) -> None:
        vars(instance)[self.name] = value


class OpenEncoder(nn.TransformerEncoder):
    """Given a padding mask, torch's encoder would hand its layers nested tensors."""

    use_nested_tensor = _AlwaysOff()


class OpenEncoderLayer(nn.TransformerEncoderLayer):
    """In eval mode without gradients, torch's layer would call none of its children."""

    activation_relu_or_gelu = _AlwaysOff()


class OpenDecoderLayer(nn.TransformerDecoderLayer):
    """A copy of torch's layer hides an activation module behind `F.relu`."""

    def __setstate__(self, state: dict[str, object]) -> None:
        was_hidden = "activation" in state
        super().__setstate__(state)
        if not was_hidden:
            reveal_activation(self)


def hidden_activation(layer: nn.Module) -> nn.Module | None:
    """Return the activation module that a copied decoder layer has stopped calling."""
    if isinstance(layer, nn.TransformerDecoderLayer) and vars(layer).get("activation") is F.relu:
        return child_table(layer).get("activation")
    return None


def reveal_activation(layer: nn.Module) -> None:
    """Make a decoder layer call its activation module again."""
    if hidden_activation(layer) is not None:
        del vars(layer)["activation"]
