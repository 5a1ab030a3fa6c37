"""A weight matrix as the hardware holds it, and its products with a signal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from noisytorch.noise import tensors
from noisytorch.noise.error_model import safe_root
from noisytorch.noise.stage import Context, ReadNoise, run_stages


class Read(NamedTuple):
    """One kind of error that is new at each read: its std, for all cells or for each."""

    kind: str
    spread: Tensor


class Convolve(NamedTuple):
    """A convolution: `run(signal, kernel, bias)`, the layout of its kernel, and its settings."""

    run: Callable[..., Tensor]
    groups: int
    transposed: bool
    settings: object


def _with_new_draws(stage: ReadNoise, out: Tensor) -> Tensor:
    return run_stages([stage], out, Context())


class Matrix(NamedTuple):
    """The mean values of the cells, their read noise, and a function that adds it to a product."""

    weight: Tensor
    reads: tuple[Read, ...] = ()
    add_noise: Callable[[ReadNoise, Tensor], Tensor] = _with_new_draws

    def part(self, pick: Callable[[Tensor], Tensor]) -> "Matrix":
        """Return a view or a part of the matrix."""
        reads = tuple(Read(kind, pick(std) if std.ndim else std) for kind, std in self.reads)
        return Matrix(pick(self.weight), reads, self.add_noise)

    def times(self, signal: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `F.linear` of the signal, with one read for each of its vectors."""
        out = F.linear(signal, self.weight, bias)
        if not self.reads:
            return out
        if not (signal.requires_grad or self.reads[0].spread.ndim):  # A short cut.
            return self._add(
                out, self.reads[0], torch.linalg.vector_norm(signal, dim=-1)[..., None]
            )
        return self.read(out, signal, F.linear, lambda power: power.sum(-1, keepdim=True))

    def convolved(self, signal: Tensor, convolve: Convolve, bias: Tensor | None) -> Tensor:
        """Return the convolution of the signal, with one read for each position of the result."""
        run, groups, transposed, _ = convolve
        out = run(signal, self.weight, bias)

        def summed(power: Tensor) -> Tensor:
            shape, channel = list(self.weight.shape), 1 - self.weight.ndim
            shape[transposed] = 1 if transposed else groups  # A group's outputs see equal inputs.
            power = run(power, power.new_ones(shape), None)
            each = out.shape[channel] // power.shape[channel]
            return power if power.shape[channel] == 1 else power.repeat_interleave(each, channel)

        return self.read(out, signal, lambda x, w: run(x, w, None), summed)

    def read(
        self,
        out: Tensor,
        signal: Tensor,
        multiply: Callable[[Tensor, Tensor], Tensor],
        summed: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Add read noise to `multiply(signal, weight)`. `summed` is that for a weight of ones."""
        for read in self.reads:
            power = tensors.power(signal.float() if signal.dtype == torch.float16 else signal)
            if read.spread.ndim:
                power = multiply(power, read.spread.to(power.dtype).square())
                read = read._replace(spread=power.new_ones(()))
            else:
                power = summed(power)
            out = self._add(out, read, safe_root(power))
        return out

    def _add(self, out: Tensor, read: Read, norm: Tensor) -> Tensor:
        # The errors of a row of cells sum to one Gaussian, so no matrix of them is needed.
        return self.add_noise(ReadNoise(read.kind, (norm * read.spread).to(out.dtype)), out)
