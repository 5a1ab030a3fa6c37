"""A batch of Markov chains on the 2^N states of N bits, in which one bit flips at a time.

The rates can differ by hundreds of orders of magnitude, so everything is built on the resolvent
R = (1 - gamma Q)^-1 of the generator Q: it is a stochastic matrix at any gamma, and can be found
without a subtraction. `values` are functions of the state, shaped (batch, states, columns).
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from noisytorch.dynamics.wells import signs

# exp(h Q) is matched to 7th order by 8 powers of R at gamma = 0.17 h, which damps every fast mode.
_POWERS, _GAMMA = 8, 0.17
_MATCHING = np.linalg.inv(
    [[math.perm(k + m, m) * _GAMMA**m for k in range(_POWERS)] for m in range(_POWERS)]
)
# One resolvent serves the times from _FIRST to _LAST steps.
_FIRST, _LAST = 6, 64
# The log of the ratio of diagonal to row sum up to which LAPACK's inverse is accurate.
_LOG_CONDITION = 17.0


def spread(values: Tensor) -> Tensor:
    """How much the start still matters: the largest range over states, (batch,)."""
    return (values.amax(1) - values.amin(1)).amax(-1)


def _combine(powers: Tensor, fraction: float) -> Tensor:
    """The values a `fraction` of a step later, from their powers of the resolvent."""
    return powers @ torch.from_numpy(_MATCHING @ fraction ** np.arange(_POWERS))


def _invert(flows: Tensor, excess: Tensor) -> Tensor:
    """Invert diag(excess + row sums of flows) - flows, however small `excess` is beside them."""
    flows = flows - flows.diagonal(0, 1, 2).diag_embed()
    total = flows.sum(-1, keepdim=True) + excess
    if (total <= math.exp(_LOG_CONDITION) * excess).all():
        return torch.linalg.inv(torch.eye(flows.shape[1]) - flows / total) / total.mT
    half = flows.shape[1] // 2
    across, back = flows[:, :half, half:], flows[:, half:, :half]
    first = _invert(flows[:, :half, :half], excess[:, :half] + across.sum(-1, keepdim=True))
    onward, inward = first @ across, back @ first
    second = _invert(
        flows[:, half:, half:] + back @ onward, excess[:, half:] + inward @ excess[:, :half]
    )
    upper = onward @ second
    rows = [first + upper @ inward, upper], [second @ inward, second]
    return torch.cat([torch.cat(row, -1) for row in rows], 1)


class MarkovChain:
    """`log_rates[b, s, i]` is the log of the rate at which bit i flips in state s."""

    def __init__(self, log_rates: Tensor) -> None:
        self.log_rates = log_rates
        states, size = log_rates.shape[1:]
        self._neighbours = torch.arange(states)[:, None] ^ (1 << torch.arange(size))
        self._log_fastest = log_rates.detach().logsumexp(-1).amax(-1)

    def _resolvent(self, log_gamma: Tensor) -> Callable[[Tensor], Tensor]:
        # Flows that are this small change nothing, and their products would be slow denormals.
        flows = (self.log_rates + log_gamma[:, None, None]).clamp(min=-80).exp()
        batch, states, size = flows.shape
        if states <= 64:
            matrix = flows.new_zeros(batch, states, states)
            matrix = matrix.scatter(2, self._neighbours.expand_as(flows), flows)
            return _invert(matrix, torch.ones_like(flows[..., :1])).bmm
        # A flip changes the parity, so the odd states can be eliminated at once. That leaves an
        # eighth of the work. Among the states of its parity, state s is number s // 2.
        parity = (signs(size) > 0).sum(-1) % 2
        even, odd = (parity == 0).nonzero()[:, 0], parity.nonzero()[:, 0]
        to_odd, to_even = self._neighbours[even] // 2, self._neighbours[odd] // 2
        stay = 1 / (1 + flows[:, odd].sum(-1, keepdim=True))
        out, back = flows[:, even, :, None], (flows[:, odd] * stay)[..., None]
        both = (out * back[:, to_odd, :, 0]).flatten(2)
        matrix = flows.new_zeros(batch, states // 2, states // 2)
        matrix = matrix.scatter_add(2, to_even[to_odd].flatten(1).expand_as(both), both)
        inverse = _invert(matrix, 1 + (out * stay[:, to_odd]).sum(2))
        order = torch.cat([even, odd]).argsort()

        def solve(values: Tensor) -> Tensor:
            held = values[:, odd] * stay
            on_even = inverse @ (values[:, even] + (out * held[:, to_odd]).sum(2))
            return torch.cat([on_even, held + (back * on_even[:, to_even]).sum(2)], 1)[:, order]

        return solve

    def _march(self, values: Tensor, log_step: Tensor) -> Iterator[Tensor]:
        """Yield the powers of the resolvent at the start of each step, stacked on a last axis."""
        solve = self._resolvent(log_step + math.log(_GAMMA))
        while True:
            powers = [values]
            for _ in range(_POWERS):
                powers.append(solve(powers[-1]))
            yield (stacked := torch.stack(powers[1:], -1))
            values = _combine(stacked, 1.0)

    def evolve(self, values: Tensor, times: list[float]) -> Tensor:
        """The expected values at increasing times, from every start: (times, *values.shape)."""
        results = [values] * (times[0] == 0)
        while len(results) < len(times):
            step = times[len(results)] / _FIRST
            march = self._march(values, torch.full_like(self._log_fastest, math.log(step)))
            powers, taken = next(march), 0
            for time in times[len(results) :]:
                if time > _LAST * step:
                    break
                while time / step - taken > 1 + 1e-9:
                    powers, taken = next(march), taken + 1
                results.append(_combine(powers, time / step - taken))
        return torch.stack(results)

    def long_run(self, values: Tensor, reach: float = _LOG_CONDITION - 1) -> tuple[Tensor, Tensor]:
        """The stationary means, (batch, columns), and the log of the time they take, roughly."""
        if reach > 3 * _LOG_CONDITION:
            laws, log_times = zip(*map(self._eliminate, self.log_rates.detach()), strict=True)
            return (torch.stack(laws)[:, None] @ values)[:, 0], values.new_tensor(log_times)
        log_gamma = reach - self._log_fastest
        powers = next(self._march(values, log_gamma - math.log(_GAMMA)))
        means = powers[..., -1].mean(1)
        log_time = (spread(powers[..., 0].detach()).log() + log_gamma).maximum(-self._log_fastest)
        slow = spread(powers[..., -1]) > 1e-9 * values.abs().amax((1, 2))
        if slow.any():
            chain = MarkovChain(self.log_rates[slow])
            means[slow], log_time[slow] = chain.long_run(values[slow], reach + _LOG_CONDITION)
        return means, log_time

    def _eliminate(self, log_rates: Tensor) -> tuple[Tensor, float]:
        """One chain's stationary law and log relaxation time, found wholly in logs."""
        from noisytorch.dynamics.kernels.state_elimination import remove_state

        states = len(log_rates)
        rates = np.full((states, states), -math.inf)
        np.put_along_axis(rates, self._neighbours.numpy(), log_rates.numpy(), 1)
        fastest, order = rates.max(1), np.arange(states)
        for count in range(states, 1, -1):
            log_exit = remove_state(rates, fastest, order, count)
        weights = np.zeros(states)
        for k in range(1, states):
            weights[k] = np.logaddexp.reduce(weights[:k] + rates[:k, k])
        # The last two states are the longest-lived, and relax at the sum of their two rates.
        log_time = -log_exit - np.logaddexp(0, rates[0, 1])
        return torch.from_numpy(weights[order.argsort()]).softmax(0), float(log_time)

    @torch.no_grad()
    def log_time_within(self, gaps: Tensor, allowed: Tensor, guess: Tensor) -> Tensor:
        """The log of the first time at which no expected value of `gaps` is above `allowed`.

        The gaps have stationary means of 0, so their largest falls steadily to 0. `allowed` and
        `guess`, the log time from `long_run`, are (batch,).
        """
        at_start = gaps.amax((1, 2))
        # This two-state estimate stands only where the time is too long to march to.
        result = guess + (at_start / allowed).log().log()
        result[at_start <= allowed], result[allowed <= 0] = -math.inf, math.inf
        open_ = result.isfinite() & (guess + self._log_fastest < 3 * _LOG_CONDITION)
        low, high = torch.full_like(guess, -math.inf), torch.full_like(guess, math.inf)
        centre, middle = result + 1, math.log(_FIRST * _LAST) / 2
        for _ in range(40):
            if not open_.any():
                break
            chain, log_step = MarkovChain(self.log_rates[open_]), centre[open_] - middle
            steps = chain._crossing(gaps[open_], allowed[open_], log_step)
            result[open_] = log_step + steps.clamp(1e-3, _LAST).log()
            early, late = steps < _FIRST / 2, steps > _LAST
            high[open_] = torch.where(early, log_step + math.log(_FIRST / 2), high[open_])
            low[open_] = torch.where(late, result[open_], low[open_])
            open_[open_.clone()] = early | late
            centre = torch.where(low.isinf(), high - 1, low + 1.5)
            centre = torch.where((high - low).isinf(), centre, (low + high) / 2)
        return result

    def _crossing(self, gaps: Tensor, allowed: Tensor, log_step: Tensor) -> Tensor:
        """The steps that the largest gap takes to fall to `allowed`; infinite if over _LAST."""
        steps = torch.full_like(allowed, math.inf)
        before = (gaps.amax((1, 2)) / allowed).log()
        for taken, powers in zip(range(_LAST), self._march(gaps, log_step), strict=False):
            for part in (0.25, 0.5, 0.75, 1.0):
                after = (_combine(powers, part).amax((1, 2)) / allowed).clamp(min=1e-30).log()
                crossing = taken + part + 0.25 * after / (before - after)
                steps, before = torch.where(steps.isinf() & (after <= 0), crossing, steps), after
            if steps.isfinite().all():
                break
        return steps
