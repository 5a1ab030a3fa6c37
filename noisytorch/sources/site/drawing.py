"""Answer what a law asks for in one call of a site, from white draws."""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from noisytorch.noise import memory
from noisytorch.noise.draws import White
from noisytorch.noise.law import Ask
from noisytorch.noise.memory import Memory
from noisytorch.sources.site.dims import check_dims_fit

NO_TIME = (
    "This noise has memory, but the site has no time axis. Name the dimension that is time with "
    'time_dim=, or pass time_dim="calls" if each call is one step. Recurrent layers and cells '
    "need neither."
)
# `fixed(name, label, size, like)` returns the normals of the chip. `label` tells its streams apart.
Fixed = Callable[[str, str, Sequence[int], Tensor], Tensor]


class Drawing:
    """The `Normals` of one call.

    Args:
        rank: That of the signal. Copies add a dimension in front.
        dims: Those of the neurons, counted from the end.
        time_dim: A dimension of the signal, or `CALLS`, or None.
        carried: The site's memory.
        white: Gives new standard normals.
        fixed: Gives those that belong to the chip.

    Attributes:
        renew: If set, `renew(name, decayed, spread)` may stand in for
            `decayed + spread * white(...)`.
    """

    renew: Callable[[str, Tensor, float], Tensor | None] | None = None

    def __init__(
        self,
        rank: int,
        dims: Sequence[int],
        time_dim: int | str | None,
        carried: Memory,
        white: White,
        fixed: Fixed,
    ) -> None:
        self.rank, self.dims, self.time_dim, self.carried = rank, dims, time_dim, carried
        self.white, self.fixed = white, fixed
        self._counts: dict[str, int] = {}

    def __call__(self, ask: Ask, role: str, size: Sequence[int], like: Tensor) -> Tensor:
        if not ask.times and ask.per == "call":
            return self.white(ask.name, size, like)
        # Many copies come in several lots. A chip's draws stay the same as a sum gains parts.
        stream = f"{ask.name} {ask.device} {ask.per} {role}"  # torch 2.10 cannot hash the name.
        self._counts[stream] = lot = self._counts.get(stream, -1) + 1
        if ask.per == "chip":
            ends = range(-len(size), 0)
            own = [size[at] if at in self.dims or at < -self.rank else 1 for at in ends]
            label = f"{ask.name} {ask.device} {role} {lot} {self.carried.part}"
            return self.fixed(ask.name, label, own, like)
        if self.time_dim is None:
            raise ValueError(NO_TIME)
        if isinstance(self.time_dim, int):
            dim = self._time(self.time_dim)
            return memory.along(lambda: self.white(ask.name, size, like), dim, ask.times)
        first, *rest = (
            self._stepped((*ask, role, lot, number, self.carried.part), ask.name, time, size, like)
            for number, time in enumerate(ask.times)
        )
        return sum(rest, first) / math.sqrt(len(ask.times)) if rest else first

    def _time(self, time_dim: int) -> int:
        (dim,) = check_dims_fit((time_dim,), self.rank, "the signal", "time_dim")
        if dim in self.dims:
            raise ValueError(
                f"time_dim={time_dim} holds the neurons of a signal with {self.rank} "
                "dimensions. Name another, or leave layers that see no sequence out with exclude=."
            )
        return dim

    def _stepped(
        self, stream: Hashable, name: str, time: float, size: Sequence[int], like: Tensor
    ) -> Tensor:
        rows = self.carried.rows  # Time also passes for sequences that have yet to start.
        whole = tuple(size) if rows is None else (*size[:-2], rows, size[-1])
        key = stream, whole, like.dtype, like.device

        def renew(decayed: Tensor | None, spread: float) -> Tensor:
            own = (
                None if decayed is None or self.renew is None else self.renew(name, decayed, spread)
            )
            if own is not None:
                return own
            new = self.white(name, whole, like)
            return new if decayed is None else torch.add(decayed, new, alpha=spread)

        new = self.carried.step(key, time, renew)
        return new if whole == tuple(size) else new[..., : size[-2], :]
