"""A layer of noisy recurrent neurons."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from noisytorch._checks import check_activation, check_positive
from noisytorch.nn.product import Multiplying
from noisytorch.noise.law import NoiseLaw
from noisytorch.sources.site.neuron_noise import NeuronNoise


class NoisyRNNCell(Multiplying, nn.RNNCell):
    """An `nn.RNNCell` whose neurons are noisy. It shares that cell's arguments and checkpoints.

    Its state is noise((1 - leak) h + leak f(W x + U h + b)), so the noise is fed back. For noise
    with memory each call is one step, and a state of None or zeros starts a new sequence.

    Args:
        nonlinearity: "tanh", "relu" or "identity".
        noise: The noise, which follows the nonlinearity.
        activation: Any module or function f, in place of `nonlinearity`.
        leak: The share of the state that each step replaces, above 0 and at most 1.

    Attributes:
        site: The cell's `NeuronNoise`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        noise: NoiseLaw,
        activation: Callable[[Tensor], Tensor] | None = None,
        leak: float = 1.0,
    ) -> None:
        if nonlinearity not in ("tanh", "relu", "identity"):
            raise ValueError(
                f'nonlinearity must be "tanh", "relu" or "identity", but is {nonlinearity!r}. '
                "Pass any other function as activation=."
            )
        check_activation(activation)
        if (leak := check_positive("leak", leak)) > 1:
            raise ValueError(f"leak is a share of the state, at most 1, but is {leak}.")
        super().__init__(input_size, hidden_size, bias, nonlinearity, device, dtype)
        self.activation, self.leak = activation, leak
        self.site = NeuronNoise(noise)
        self.site.is_stepped = True

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Map ([batch,] input_size) and the last state to a state ([batch,] hidden_size)."""
        if input.ndim not in (1, 2) or (hx is not None and hx.shape[:-1] != input.shape[:-1]):
            raise ValueError(
                "A cell takes one step: input shaped ([batch,] input_size) and a state shaped "
                f"([batch,] hidden_size). It got {tuple(input.shape)} and "
                f"{None if hx is None else tuple(hx.shape)}."
            )
        self.site.follow(hx)
        if hx is None:
            hx = input.new_zeros(*input.shape[:-1], self.hidden_size)
        drive = self._times("weight_ih", input, self.bias_ih)
        drive = drive + self._times("weight_hh", hx, self.bias_hh)
        if self.activation is not None:
            drive = self.activation(drive)
        elif self.nonlinearity != "identity":
            drive = drive.tanh() if self.nonlinearity == "tanh" else drive.relu()
        return self.site(drive if self.leak == 1 else hx.to(drive.dtype).lerp(drive, self.leak))
