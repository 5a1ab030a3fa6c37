"""Where a gate's bits go into a network, and where they come out."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_count
from noisytorch.dynamics.checks import as_double, check_sign, per_element


@dataclass(frozen=True)
class Ports:
    """Which elements take a gate's inputs, and which are read out.

    An input bit adds `+level` (TRUE) or `-level` (FALSE) to its element's bias. An output is TRUE
    while its element is above zero. Inputs that share an element add up.

    Attributes:
        inputs: Element indices.
        outputs: Element indices.
        level: One number, or one for each input, in the units of the bias.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = (0,)
    level: float | tuple[float, ...] = 1.0

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs"):
            given = np.atleast_1d(getattr(self, name)).tolist()
            indices = tuple(check_count(f"Each of {name}", index, 0) for index in given)
            if not indices:
                raise ValueError(f"{name} must list one or more elements.")
            object.__setattr__(self, name, indices)
        if len(set(self.outputs)) < len(self.outputs):
            raise ValueError(f"outputs must list distinct elements, but are {self.outputs}.")
        level = per_element("level", self.level, len(self.inputs), torch.float64, "cpu")
        check_sign("level", level, zero=False)
        object.__setattr__(self, "level", tuple(level.tolist()))

    def check(self, size: int) -> None:
        """Raise unless a network of `size` elements has these ports."""
        if (highest := max(self.inputs + self.outputs)) >= size:
            raise ValueError(f"ports name element {highest}, but the elements are 0 to {size - 1}.")

    def encode(self, bits: ArrayLike, size: int) -> Tensor:
        """Turn bits, (..., inputs), into float64 additions to the bias, (..., size)."""
        bits = as_bits("bits", bits)
        if bits.shape[-1:] != (len(self.inputs),):
            raise ValueError(
                f"This gate has {len(self.inputs)} inputs, but the bits have shape "
                f"{tuple(bits.shape)}."
            )
        return self.place((2 * bits - 1) * torch.tensor(self.level, dtype=torch.float64), size)

    def largest_drive(self, size: int) -> Tensor:
        """The most that the bits add to each element's bias, (size,)."""
        return self.encode([1] * len(self.inputs), size)

    def place(self, values: Tensor, size: int) -> Tensor:
        """Turn a value at each input, (..., inputs), into additions to the bias, (..., size)."""
        index = torch.tensor(self.inputs).to(values.device)
        return values.new_zeros(*values.shape[:-1], size).index_add(-1, index, values)


def require_ports(ports: Ports | None) -> Ports:
    if ports is None:
        raise ValueError(
            "This network does not say where its bits go in and come out. Build it with "
            "ports=Ports(inputs=..., outputs=..., level=...)."
        )
    return ports


def as_bits(name: str, value: ArrayLike) -> Tensor:
    """Return booleans, 0 and 1, or -1 and 1 as a bool tensor."""
    values = as_double(name, value)
    found = set(values.unique().tolist())
    if not (found <= {0, 1} or found <= {-1, 1}):
        raise ValueError(
            f"{name} must be booleans, 0 and 1, or -1 and 1, but hold {sorted(found)}."
        )
    return values > 0
