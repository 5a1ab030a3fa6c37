"""The paper's mean field. `JumpModel` is the default theory, because this can be badly wrong."""

from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._display import Table, Tabular
from noisytorch.dynamics.checks import as_rows
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.printing import long_run_table
from noisytorch.dynamics.theory.element import Element


class MeanField(Tabular):
    """Eq. 42 of de la Houssaye et al.: each neighbour is replaced by its long-run average.

    That holds only where a neighbour switches much faster than the element that it drives. For
    `BistableNetwork.xor()` with both inputs at 1 it gives P(true) = 0.999, and the truth is 0.4.

    Args:
        net: Bistable elements with white noise.
        inputs: ([rows,] elements), added to the bias.

    Attributes:
        bias: The paper's C, (rows, elements).
        elements: Each element under that bias, with its potential and density (Eq. 23, 36, 40).
    """

    def __init__(self, net: NetworkEquation, inputs: ArrayLike | None = None) -> None:
        net.require_tanh()
        coupling, decay, bias, diffusion = net.dense_parameters()
        own = coupling.diagonal()
        if net.correlation_time is not None or (own <= decay).any() or not diffusion.all():
            raise ValueError(
                "The mean field needs white noise on every element, and every self-coupling "
                "above its decay. Simulate this network instead."
            )
        bias = bias + as_rows("inputs", inputs, net.elements, torch.float64, "cpu")
        gain = 2 * own / decay * (own / decay).tanh() / diffusion.square()
        self.bias = _solve(coupling - own.diag(), bias, gain)
        self.elements = Element(decay, own, self.bias, diffusion)

    @cached_property
    def probability(self) -> Tensor:
        """The long-run P(y > 0), (rows, elements)."""
        return self.elements.probability()

    @cached_property
    def log_settling_time(self) -> Tensor:
        """The log of `settling_time`."""
        return self.elements.log_settling_time().amax(-1)

    @property
    def settling_time(self) -> Tensor:
        """The settling time of the slowest element under its mean field, (rows,)."""
        return self.log_settling_time.exp()

    def table(self) -> Table:
        return long_run_table("mean-field P(y > 0)", self.probability, self.log_settling_time)


def _solve(cross: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    """Iterate Eq. 42: one pass for each layer if feed-forward, and then damped for loops."""
    fields, scale = bias, cross.abs().sum(1) + bias.abs()
    for iteration in range(len(cross) + 5000):
        target = bias + (gain * fields).tanh() @ cross.T
        if ((target - fields).abs() <= 1e-10 * scale).all():
            return target
        fields = target if iteration < len(cross) else fields.lerp(target, 0.1)
    raise ValueError("The mean field of this network's loops does not converge. Use JumpModel.")
