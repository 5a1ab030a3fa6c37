"""A layer of noisy feed-forward neurons."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from noisytorch._checks import check_activation
from noisytorch.nn.product import Multiplying
from noisytorch.noise.law import NoiseLaw
from noisytorch.sources.site.neuron_noise import NeuronNoise


class NoisyLinear(Multiplying, nn.Linear):
    """An `nn.Linear` whose neurons are noisy. It shares that layer's arguments and checkpoints.

    Args:
        noise: The noise, which follows the activation.
        activation: A module or function, such as `torch.tanh`. By default there is none.
        time_dim: As in `NeuronNoise`.

    Attributes:
        site: The layer's `NeuronNoise`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        noise: NoiseLaw,
        activation: Callable[[Tensor], Tensor] | None = None,
        time_dim: int | str | None = None,
    ) -> None:
        check_activation(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation
        self.site = NeuronNoise(noise, time_dim=time_dim)

    def forward(self, input: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        out = self._times("weight", input, self.bias)
        if self.activation is None:
            return self.site.consume(out)
        return self.site(self.activation(out))
