"""The budget of a model with steps in it, where gradients do not give one.

Take two independent noisy passes, with outputs a and b, so that the variance is E|a - b|^2 / 2.
Move from the first to the second by switching one term's draws at a time, in random order. A
switch that moves the output by d is charged (a - b) . d / 2, which splits interactions evenly (the
Shapley value). A converter's rounding errors are recorded in both passes, and switch like draws.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from noisytorch.noise.draws import draw_key, normals
from noisytorch.noise.tensors import as_double
from noisytorch.running.error_bars import standard_error
from noisytorch.running.generators import bookmark
from noisytorch.snr.backward import pull_back, random_signs
from noisytorch.snr.given_draws import Term
from noisytorch.snr.moments import difference
from noisytorch.snr.noise_paths import CONVERTER
from noisytorch.snr.sampler import Sampler

OWN_RANDOMNESS = Term("", "other")  # Dropout that is left on, say.


class Switching:
    """Gives independent estimates of each term's variance.

    Attributes:
        terms: The terms, in the order of the estimates.
        passes: The number of passes, forward or backward, that one estimate takes.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.random = sampler.paths.is_random
        self.terms = [*sampler.paths.terms] + [OWN_RANDOMNESS] * self.random
        # With the rounding errors held, the rest is continuous: one gradient makes all switches.
        self._sliding = sampler.paths.steps == {CONVERTER}
        self.passes = 5 if self._sliding else len(self.terms) + 1

    def run(self, count: int) -> Tensor:
        """Return (count, 2, terms): the charges, and what they would be with no interactions."""
        return self._slide(count) if self._sliding else self._switch(count)

    def _switch(self, count: int) -> Tensor:
        number = len(self.terms)
        turns = torch.rand(count, number - self.random, device="cpu").argsort(1)
        own_turn = int(torch.randint(number, (), device="cpu")) if self.random else number
        if self.random:  # A generator cannot switch for just a part of a batch.
            turns = torch.cat(
                [turns + (turns >= own_turn), torch.full((count, 1), own_turn, device="cpu")], 1
            )

        def walk(turn: Tensor) -> Tensor:
            path = _Path(self)
            steps = torch.arange(1, number, device="cpu")
            if self.random or number < 3:
                between: Iterable[Tensor] = [
                    path.at(turn < step, own_turn < step) for step in steps.tolist()
                ]
            else:
                between = self.sampler.map(lambda step: path.at(turn < step, False), steps)
            outputs = as_double(torch.stack([path.first, *between, path.second]))
            moves = difference(outputs[:-1], outputs[1:]).reshape(number, -1)
            return torch.stack([moves @ moves.sum(0), moves.square().sum(1)]) / 2

        with torch.no_grad():
            charges = self.sampler.map(walk, turns).cpu()
        return charges.gather(2, turns[:, None].expand_as(charges))

    def _slide(self, count: int) -> Tensor:
        place = torch.rand(count, 1, device="cpu").repeat(1, len(self.terms)).requires_grad_()

        def walk(own: Tensor) -> Tensor:
            path = _Path(self)
            return torch.stack([path.at(own, False), difference(path.first, path.second)])

        out, apart = self.sampler.map(walk, place).unbind(1)
        cotangents = torch.stack([-apart.detach() / 2, random_signs(out)])
        charges, slopes = pull_back(out, [place], cotangents)[0].double()
        scale = [0.5 if term.is_rounding else (2 / math.pi) ** 2 for term in self.terms]
        return torch.stack([charges, slopes**2 * torch.tensor(scale, device="cpu")], 1)


def steadier(estimates: Tensor) -> Tensor:
    """Take a term's estimates with no interactions, where they agree and scatter less."""
    charges, alone = estimates.unbind(1)
    gap = charges - alone
    agrees = gap.mean(0).abs() <= 2 * standard_error(gap)
    return torch.where(agrees & (alone.std(0) < charges.std(0)), alone, charges)


class _Path:
    """Two real passes, and the passes between them."""

    def __init__(self, switching: Switching) -> None:
        self._sampler, self._random = switching.sampler, switching.random
        self._index = {term: index for index, term in enumerate(switching.terms)}
        self._keys = draw_key(), draw_key()
        self._errors: tuple[dict[int, Tensor], ...] = ({}, {})
        self._bookmarks: list[Callable[[], None]] = []
        with torch.no_grad():
            self.first, self.second = self._end(0), self._end(1)

    def _end(self, side: int) -> Tensor:
        if self._random:
            self._bookmarks.append(bookmark())
        return self._run(
            lambda _, stream, size, like: normals(self._keys[side], stream, size, like),
            lambda _, stream, error: self._errors[side].setdefault(stream, error),
        )

    def at(self, place: Tensor, own_switched: bool) -> Tensor:
        """Run with each term at its place, from 0 at the first pass to 1 at the second."""

        def draw(index: int, stream: int, size: Sequence[int], like: Tensor) -> Tensor:
            first, second = (normals(key, stream, size, like) for key in self._keys)
            angle = place[index].to(like) * (math.pi / 2)
            return angle.cos() * first + angle.sin() * second

        def rounding(index: int, stream: int, error: Tensor) -> Tensor:
            ends = [errors.get(stream, error) for errors in self._errors]
            if any(end.shape != error.shape for end in ends):  # Noise has changed the routing.
                return error
            return ends[0] + place[index].to(error) * (ends[1] - ends[0])

        if not self._random:
            return self._run(draw, rounding)
        go_on = bookmark()
        self._bookmarks[own_switched]()
        try:
            return self._run(draw, rounding)
        finally:
            go_on()

    def _run(self, draw: Callable[..., Tensor], rounding: Callable[..., Tensor]) -> Tensor:
        calls: Counter[Term] = Counter()

        def numbered(function: Callable[..., Tensor], term: Term, *rest: Any) -> Tensor:
            calls[term] += 1
            index = self._index.get(term, -1)  # Noise may route to a site that the trace missed.
            return function(index, (zlib.crc32(repr(term).encode()) << 24) + calls[term], *rest)

        def rounded(term: Term, before: Tensor, after: Tensor) -> Tensor:
            return before + numbered(rounding, term, after - before)

        out = self._sampler.run_on(lambda *a: numbered(draw, *a), rounded)
        out = out.clone()
        self._sampler.runner.rewind()
        return out
