"""The jump model's answers, and the cases in which they are in doubt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._display import Table, Tabular
from noisytorch.dynamics import checks
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.ports import Ports, as_bits
from noisytorch.dynamics.printing import long_run_table
from noisytorch.dynamics.theory.custom_wells import wells_of
from noisytorch.dynamics.theory.element import Element
from noisytorch.dynamics.theory.jump.early_times import EarlyTimes, corrected
from noisytorch.dynamics.theory.jump.markov_chain import MarkovChain, spread
from noisytorch.dynamics.theory.jump.rates import Rates
from noisytorch.dynamics.user_functions import Functions
from noisytorch.dynamics.wells import Wells

MAX_ELEMENTS = 12
TOLERANCE = 0.05
"""How far P(true) may be from simulation where `JumpModel.doubt` finds nothing."""

# Past each of these limits, random networks begin to miss the tolerance.
MIN_BARRIER = 2.0
_MAX_FLICKER, _MAX_RACE, _MAX_JITTER, _MIN_RELAXATIONS = 0.03, 0.05, 1.0, 10


@dataclass(frozen=True, repr=False)
class Stationary(Tabular):
    """A long-run answer, and how long the network takes to give it.

    Attributes:
        probability: P(true), (rows, outputs).
        log_settling_time: The log of `settling_time`, finite however low the noise.
    """

    probability: Tensor
    log_settling_time: Tensor

    @property
    def settling_time(self) -> Tensor:
        """When P(true) is within 0.01 of its long-run value from every start, (rows,)."""
        return self.log_settling_time.exp()

    def table(self) -> Table:
        return long_run_table("P(true) once settled", self.probability, self.log_settling_time)


def _lone_wells(net: NetworkEquation) -> Wells:
    coupling, decay, bias, diffusion = net.dense_parameters()
    terms = (decay, coupling.diagonal(), torch.zeros_like(bias), diffusion)
    return wells_of(terms, net.force, net.transfer, 0)


def obstacle(net: NetworkEquation) -> str | None:
    """Say why a network has no jump model, if it has none."""
    net.require_parameters()
    if net.elements > MAX_ELEMENTS:
        return f"the jump model takes up to {MAX_ELEMENTS} elements, and there are {net.elements}"
    if net.correlation_time is not None:
        return "the jump model needs white noise"
    if net.coupling_noise:
        return "the jump model cannot use coupling_noise"
    if net.custom_terms() and (reason := _custom_obstacle(net)):
        return f"the jump model cannot use this force or transfer: {reason}"
    lacks = {"noise": net.diffusion == 0}
    if not net.custom_terms():
        lacks = {"a self-coupling above its decay": net.self_coupling <= net.decay, **lacks}
    for needs, lacking in lacks.items():
        if lacking.any():
            return f"element {int(lacking.nonzero()[0])} lacks {needs}, which the jump model needs"
    return None


@torch.no_grad()
def _custom_obstacle(net: NetworkEquation) -> str | None:
    functions = Functions(net.force, net.transfer, net.decay)
    if not functions.shared:
        return "it differs between elements"
    try:
        alone = _lone_wells(net)
        reach = float(alone.likely_range()[1].max())
    except (TypeError, ValueError):
        return "it does not confine the elements, or does not run in float64 on the CPU"
    for values in functions.sample(np.linspace(-reach, reach, 200)):
        if not np.allclose(values, -values[:, ::-1], 1e-4, 1e-5 * np.abs(values).max()):
            return "it is not an odd function"
    if alone.has_more_wells() or not alone.place().all():
        return "each element must have two wells at zero bias"
    return None


class JumpModel:
    """The default theory. Each element hops between its two wells at the rate 1 / (mean
    first-passage time), under the bias that its neighbours' wells give it.

    It allows back-coupling, and its probabilities take gradients. Results are float64, on the CPU.

    Args:
        net: Up to 12 bistable elements with white noise. A `force` or `transfer` must be odd, and
            the same for all. The model keeps the present values.
        inputs: ([rows,] elements), added to the bias.
        outputs: The elements to read. By default the ports' outputs, or else all elements.
        simulate_early: Jumps do not describe the first moments, while elements slide into their
            wells. So those are simulated too, on 2048 paths with a fixed seed, and a result that
            the simulation contradicts gives way to it. Its gradient is still the model's.
            False gives the bare model at all times.
    """

    def __init__(
        self,
        net: NetworkEquation,
        inputs: ArrayLike | None = None,
        outputs: int | Sequence[int] | None = None,
        *,
        simulate_early: bool = True,
    ) -> None:
        if reason := obstacle(net):
            raise ValueError(f"This network has no theory: {reason}. Simulate it instead.")
        chosen = net.outputs if outputs is None else tuple(np.atleast_1d(outputs))
        ports = Ports(inputs=(0,), outputs=chosen)
        ports.check(net.elements)
        coupling, _, bias, _ = net.dense_parameters()
        inputs = checks.as_rows("inputs", inputs, net.elements, torch.float64, "cpu")
        size = 64 * len(inputs) * net.elements * 2**net.elements
        checks.check_memory(f"A model of {len(inputs)} rows", size, "Take fewer rows at a time.")
        self._alone, self._outputs = _lone_wells(net), ports.outputs
        self._force, self._transfer = net.force, net.transfer
        self._rates = Rates(self._alone, coupling - coupling.diagonal().diag(), bias + inputs)
        self._fields, self._log_rates = self._rates.fields, self._rates.log_rates
        self._true = (self._rates.signs[:, ports.outputs] > 0).double().expand(len(inputs), -1, -1)
        self._early = EarlyTimes(net, inputs, self._rates.place) if simulate_early else None

    def _by_rows(self, function: Callable[..., Tensor], *tensors: Tensor, dim: int = 0) -> Tensor:
        """Call `function(chain, *tensors)` on as many rows at a time as keeps the memory small."""
        rows = max(1, 2**21 // self._log_rates.shape[1] ** 2)
        blocks = zip(*(tensor.split(rows) for tensor in (self._log_rates, *tensors)), strict=True)
        return torch.cat([function(MarkovChain(first), *rest) for first, *rest in blocks], dim)

    def _evolve(self, values: Tensor, times: np.ndarray) -> Tensor:
        checks.check_sign("ts", times, zero=True)
        if float(times[-1]) * self._log_rates.max().exp() > 1e200:
            raise ValueError(f"A time of {times[-1]:g} is out of range. Use stationary().")
        checks.check_memory("The result", 24 * len(times) * values.numel(), "Ask for fewer times.")
        evolve = partial(MarkovChain.evolve, times=times.tolist())
        return self._by_rows(evolve, values, dim=1).clamp(0, 1)

    def _long_run(self, values: Tensor) -> tuple[Tensor, Tensor]:
        both = self._by_rows(lambda chain, part: torch.column_stack(chain.long_run(part)), values)
        return both[:, :-1].clamp(min=0), both[:, -1].detach()

    def _right(self, expected: ArrayLike) -> tuple[Tensor, Tensor]:
        """The bits, (rows, outputs), and 1 in the states that have them all, (rows, states, 1)."""
        bits, (rows, _, outputs) = as_bits("expected", expected), self._true.shape
        is_flat = min(rows, outputs) == 1 and bits.numel() == rows * outputs
        if bits.shape != (rows, outputs) and not is_flat:
            raise ValueError(f"expected must have shape {rows, outputs}, not {tuple(bits.shape)}.")
        bits = bits.reshape(rows, outputs)
        return bits, (self._true == bits[:, None]).all(-1, keepdim=True).double()

    def probability(self, ts: ArrayLike, y0: ArrayLike | None = None) -> Tensor:
        """P(true) at increasing times since the start, (len(ts), rows, outputs).

        `y0` is ([rows,] elements), and says in which well each element starts. An element at zero,
        as all are by default, starts in either.
        """
        signs, rows = self._rates.signs, len(self._true)
        y0 = checks.as_rows("y0", y0, signs.shape[1], torch.float64, "cpu")
        if len(y0) not in (1, rows):
            raise ValueError(f"y0 has {len(y0)} rows, but inputs has {rows}.")
        start = ((1 + y0.sign()[:, None] * signs) / 2).prod(-1, keepdim=True)
        ts = checks.as_times("ts", ts)
        shares = (start * self._evolve(self._true, ts)).sum(2)
        if self._early is None:
            return shares
        early, late = ts[(ts > 0) & (ts < self._horizon)], ts[ts >= self._horizon]
        # The wells that a race leaves behind are the start of the jumps that follow it.
        late = late if len(late) and self._is_race(late[0]) else late[:0]
        if not len(early) + len(late):
            return shares
        seen = self._early.occupation(y0, np.append(early, [self._horizon][: len(late)]))[..., None]
        values = [(seen[: len(early)] * self._true).sum(2)]
        if len(late):
            values.append((seen[-1] * self._evolve(self._true, late - self._horizon)).sum(2))
        return corrected(shares, int(ts[0] == 0), torch.cat(values))

    def worst_case(self, expected: ArrayLike, ts: ArrayLike) -> Tensor:
        """P(all outputs are the `expected` bits) from the worst start, (len(ts), rows)."""
        (bits, right), ts = self._right(expected), checks.as_times("ts", ts)
        shares = self._evolve(right, ts).amin((2, 3))
        if self._early is None or not len(early := ts[(ts > 0) & (ts < self._horizon)]):
            return shares
        values = self._early.worst_case(bits, early, self._outputs)
        return corrected(shares, int(ts[0] == 0), values)

    def time_to(self, expected: ArrayLike, probability: float = 0.95) -> Tensor:
        """When `worst_case` reaches `probability`, (rows,). It is infinite if it never does."""
        wanted = checks.as_probability("probability", probability)
        bits, right = self._right(expected)
        means, guess = self._long_run(right)
        gaps, allowed = means[:, None] - right, means[:, 0] - wanted
        times = self._by_rows(MarkovChain.log_time_within, gaps, allowed, guess).exp()
        if self._early is None or (times >= self._horizon).all():
            return times
        seen = self._early.time_to(bits, wanted, self._outputs, self._horizon)
        return torch.where(seen.isinf(), times.clamp(min=self._horizon), seen)

    def stationary(self) -> Stationary:
        """The long-run P(true), with its settling time."""
        means, guess = self._long_run(self._true)
        gaps, allowed = self._true - means[:, None], torch.full_like(guess, 0.01)
        both_ways = torch.cat([gaps, -gaps], -1)
        log_time = self._by_rows(MarkovChain.log_time_within, both_ways, allowed, guess)
        return Stationary(means.clamp(max=1), log_time)

    def density(self, element: int, y: ArrayLike) -> Tensor:
        """One element's long-run density at the points `y`, (rows, len(y)). See `stationary`."""
        y = checks.as_double("y", y).reshape(-1)
        size = (2000 if self._force or self._transfer else 200) * self._true[..., 0].numel()
        checks.check_memory("The density", size * len(y), "Use fewer y.")
        alone, side = self._alone, self._rates.signs[:, element, None]
        decay, own = alone.decay[element], alone.coupling[element]
        terms = (decay, own, self._fields[..., element, None], alone.diffusion[element])
        wells = Element(*terms, force=self._force, transfer=self._transfer)
        log_share = torch.nn.functional.logsigmoid(side * wells.log_odds())
        within = (wells.log_density(y) - log_share).exp() * (1 + side * y.sign()) / 2
        return self._long_run(within)[0]

    @property
    def barriers(self) -> Tensor:
        """Each element's barrier at zero bias, in units of sigma^2 / 2: (elements,)."""
        return -self._alone.exponent(self._rates.place)

    def in_wells(self, y0: Tensor) -> bool:
        """Whether a start, ([rows,] elements), is far enough out for its signs to describe it."""
        return bool((y0.abs().cpu() >= 0.75 * self._rates.place).all())

    @cached_property
    @torch.no_grad()
    def _horizon(self) -> float:
        """The time before which the elements may not have reached their wells."""
        # Sliding out of a well that has vanished takes a set time, not an exponential one.
        sliding = -self._rates.signs * self._fields > self._alone.critical_bias()
        slide = torch.where(sliding, -self._log_rates, -math.inf).max().exp()
        return _MIN_RELAXATIONS * float(max(self._rates.relaxation.max(), slide))

    @torch.no_grad()
    def _is_race(self, time: float) -> bool:
        if (self._log_rates + self._rates.relaxation.log()).max() <= math.log(_MAX_RACE):
            return False
        return bool(spread(self._evolve(self._true, np.array([time]))[0]).max() > TOLERANCE)

    @cached_property
    def _flicker(self) -> float:
        """The most switches of its neighbours that an element sees during one passage."""
        rates, alone = self._rates, self._alone
        pull = (rates.cross * alone.transfer(rates.place)).abs()
        sway = pull * (rates.place / alone.intensity(rates.place))[:, None]
        weights = sway.clamp(max=1) * torch.maximum(rates.relaxation, rates.relaxation[:, None])
        return float(self._long_run(self._log_rates.exp() @ weights.T)[0].max().detach())

    def _jitter(self) -> float:
        """How much the motion of neighbours within their wells moves a barrier: the RMS, over D."""
        rates, alone = self._rates, self._alone
        width = (alone.intensity(rates.place) * rates.relaxation).sqrt()
        change = (alone.transfer(rates.place + width) - alone.transfer(rates.place - width)) / 2
        pull = (rates.cross * change).norm(dim=1)
        return float((pull * rates.place / alone.intensity(rates.place)).max())

    @torch.no_grad()
    def doubt(self, time: float | None = None) -> str | None:
        """Say why the bare model may be off by over 0.05 at `time` (None: in the long run)."""
        if (lowest := self.barriers.min(0)).values < MIN_BARRIER:
            return (
                f"the wells of element {int(lowest.indices)} are too shallow: its barrier is "
                f"{lowest.values:.2g} sigma^2 / 2, and the jump model needs {MIN_BARRIER:g}"
            )
        if replace(self._alone, bias=self._fields.abs().amax((0, 1))).has_more_wells():
            return "a bias gives some element a well beyond its first two"
        if time is not None and time < self._horizon:
            return "the time is too short for the elements to have reached their wells"
        if time is not None and self._is_race(time):
            return "the start still matters, and elements race each other out of their wells"
        if self._flicker > _MAX_FLICKER:
            return "some elements switch faster than their neighbours can follow"
        if (self._force or self._transfer) and self._jitter() > _MAX_JITTER:
            return "some elements feel their neighbours' motion within a well"
        return None
