"""Fit a network to a truth table. Path gradients miss switching, so the jump model is trained."""

import itertools
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_count
from noisytorch._display import Table, Tabular
from noisytorch.dynamics import checks
from noisytorch.dynamics.circuits.values import (
    DESIGN_DROP,
    LEAST_DROP,
    NOISE_PEAK,
    CircuitValues,
    headroom,
)
from noisytorch.dynamics.gates.answers import reliability
from noisytorch.dynamics.gates.results import Reliability
from noisytorch.dynamics.gates.tables import BitTable, read_table
from noisytorch.dynamics.network import BistableNetwork
from noisytorch.dynamics.ports import Ports
from noisytorch.dynamics.printing import with_progress
from noisytorch.dynamics.theory.jump.jump_model import MAX_ELEMENTS, MIN_BARRIER, JumpModel
from noisytorch.dynamics.wells import Wells

_RESTARTS, _ATTEMPTS = 128, 3


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The hardware of one kind of element: what is fixed, and how far learning may go.

    Attributes:
        decay: a, per unit time.
        diffusion: sigma, per root unit time.
        max_self_coupling: At least twice the decay, which is the least that is ever used.
        max_coupling: The largest |J| from each element of the layer before.
    """

    decay: float
    diffusion: float
    max_self_coupling: float
    max_coupling: float

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            object.__setattr__(self, name, checks.as_number(name, getattr(self, name)))
        if self.max_self_coupling < 2 * self.decay:
            raise ValueError(
                f"max_self_coupling must be at least twice the decay, {2 * self.decay:g}."
            )

    def least_self_coupling(self) -> float:
        """Twice the decay, or more if the jump model needs it for a deep enough barrier."""
        own = torch.linspace(2 * self.decay, self.max_self_coupling, 256, dtype=torch.float64)
        decay, bias, diffusion = own.new_tensor([self.decay, 0, self.diffusion])
        wells = Wells(decay, own, bias, diffusion)
        depth = -wells.exponent(wells.place())
        if depth[-1] < MIN_BARRIER:
            raise ValueError(
                f"{self} is too noisy to hold a bit. Lower its diffusion, or raise its "
                "max_self_coupling."
            )
        return float(own[depth >= MIN_BARRIER][0])


PAPER_CELL = Cell(decay=10, diffusion=5, max_self_coupling=50, max_coupling=15)
PAPER_READOUT = Cell(decay=1, diffusion=2, max_self_coupling=5, max_coupling=15)
# The paper's noise needs wells that are too far apart for a low supply. With sigma^2 at this share
# of the decay, the narrowest wells have a barrier of 3 sigma^2 / 2.
_QUIET = 0.43


@dataclass(frozen=True, repr=False)
class LearnedGate(Tabular):
    """The outcome of `learn_gate`.

    Attributes:
        network: The gate. Its outputs come first, and its inputs last.
        reliability: The simulated check of every row, from the worst start.
        history: The jump model's P(right) on the worst row, at each training step.
    """

    network: BistableNetwork
    reliability: Reliability
    history: list[float]

    def table(self) -> Table:
        return self.reliability.table()._replace(title=str(self.network))


def learn_gate(
    table: BitTable,
    hidden: ArrayLike,
    time: float,
    *,
    probability: float = 0.95,
    cell: Cell | None = None,
    readout: Cell | None = None,
    level: float = 7.0,
    supply: float | None = None,
    steps: int = 60,
    progress: bool = True,
) -> LearnedGate:
    """Fit the couplings and biases of a layered network, so that it is right within `time`.

    Many random starts are first fitted as static networks. The best is trained on the jump
    model's chance of being right at `time` from the worst start, and then checked by simulation.
    `torch.manual_seed` fixes the result. The default hardware is that of `BistableNetwork.xor()`:
    its decays, its noise, and no self- or cross-coupling above its largest.

    Args:
        table: Input bits to output bits: a dict such as `{(0, 1): 1}`, or a list of pairs. BitTable
            that are left out may have any answer.
        hidden: The width of the hidden layer, or a list of widths from the input side. With
            inputs and outputs there may be 12 elements; past 9, each costs about 5x the time.
        time: How long the gate has to answer.
        probability: How surely every row must be right by then, from any start.
        cell: The hardware of the input and hidden elements.
        readout: The hardware of the outputs.
        level: The bias that an input bit gives its element.
        supply: The volts of the CMOS circuit to come, at the default kappa and temperature. Every
            element then rests within V_DD - 20 U_T, and the default hardware has less noise.
        steps: Gradient steps on the jump model.
        progress: Show a bar once training has lasted two seconds.

    Raises:
        ValueError: If no gate passes the check. The message gives the best one's figure.
    """
    time, steps = checks.as_number("time", time), check_count("steps", steps, 1)
    probability = checks.as_probability("probability", probability)
    defaults = [PAPER_CELL, PAPER_READOUT]
    if supply is not None:
        defaults = [replace(kind, diffusion=(_QUIET * kind.decay) ** 0.5) for kind in defaults]
    problem, best = _Problem(table, hidden, cell or defaults[0], readout or defaults[1], level), 0.0
    if supply is not None:
        problem.fit_within(supply)
    with torch.enable_grad():
        for start in _static_fits(problem):
            net, history = _train(problem, start, time, steps, progress)
            rows = zip(problem.given, problem.wanted, strict=True)
            check = reliability(net, rows, time, method="simulation")
            best = max(best, float(check.probability.min()))
            if best >= probability:
                return LearnedGate(net, check, history)
    raise ValueError(
        f"The best gate found is right with probability {best:.3f} at t = {time:g}, short of "
        f"{probability:g}. Allow more time, more hidden elements or "
        f"{'larger couplings' if supply is None else 'a higher supply'}."
    )


class _Problem:
    """A table, and the bounds on the weights. These are [J | eps], each in units of its `scale`."""

    def __init__(
        self, table: BitTable, hidden: ArrayLike, cell: Cell, readout: Cell, level: float
    ) -> None:
        self.given, self.wanted = read_table(table)
        middle = [check_count("hidden", width, 0) for width in np.atleast_1d(hidden).tolist()]
        widths = [self.given.shape[1], *filter(None, middle), self.wanted.shape[1]]
        if (size := sum(widths)) > MAX_ELEMENTS:
            raise ValueError(
                f"Layers of {widths} make {size} elements, and the jump model takes up to "
                f"{MAX_ELEMENTS}. Use fewer hidden elements, or learn each output on its own."
            )
        edges = [size - total for total in itertools.accumulate(widths, initial=0)]
        self.layers = [slice(low, high) for high, low in itertools.pairwise(edges)]
        self.ports = Ports(tuple(range(edges[1], size)), tuple(range(widths[-1])), level)
        self.cells = widths[-1] * [readout] + (size - widths[-1]) * [cell]
        self.high = torch.zeros(size, size + 1, dtype=torch.float64)
        for source, target in itertools.pairwise(self.layers):
            self.high[target, source], self.high[target, -1] = 1, source.stop - source.start + 1
        self.low, self.scale = -self.high, torch.empty_like(self.high)
        for i, kind in enumerate(self.cells):
            self.scale[i], self.scale[i, i] = kind.max_coupling, kind.max_self_coupling
            self.low[i, i], self.high[i, i] = kind.least_self_coupling() / self.scale[i, i], 1
        self.first_own = (self.low + self.high).diagonal() / 2  # where training starts
        self.room = torch.full((size, 1), torch.inf, dtype=torch.float64)

    def fit_within(self, supply: float) -> None:
        """Bound each row's sum of |J| and |eps|, beyond its least self-coupling, by a supply."""
        circuit, net = CircuitValues([[0]], 1, 1, 0), self.network(self.low, torch.float64)
        _, decay, _, diffusion = (tensor.detach() for tensor in net.dense_parameters())
        steady, peak = (
            circuit.gain * headroom(supply, drop, circuit.thermal_voltage)
            for drop in (DESIGN_DROP, LEAST_DROP)
        )
        fixed = (self.low * self.scale).diagonal() + self.ports.largest_drive(len(decay))
        spare = (peak - NOISE_PEAK * diffusion / (2 * decay).sqrt()).clamp(
            max=steady
        ) - fixed / decay
        if spare.min() <= 0:
            raise ValueError(
                f"Element {int(spare.argmin())} needs a supply of over "
                f"{float(supply) - spare.min() / circuit.gain:.2f} V just to hold a bit. Raise the "
                "supply, or lower the cells' diffusion or the level."
            )
        self.room, self.first_own = (0.999 * spare * decay)[:, None], self.low.diagonal()
        # A weight of 1 is now at most a little over an even share of the room.
        crosses = self.low < 0
        share = 1.2 * self.room / crosses.sum(1, keepdim=True)
        self.scale = torch.where(crosses, self.scale.minimum(share), self.scale)

    @torch.no_grad()
    def project(self, weights: Tensor) -> None:
        """Put weights, (..., elements, elements + 1), within the bounds."""
        least = self.low.clamp(min=0)
        excess = weights.clamp(self.low, self.high) - least
        used = (excess * self.scale).abs().sum(-1, keepdim=True)
        weights.copy_(least + excess * (self.room / used).clamp(max=1))

    def network(self, weights: Tensor, dtype: torch.dtype) -> BistableNetwork:
        values = (weights.detach() * self.scale).to(dtype)
        decay = [kind.decay for kind in self.cells]
        diffusion = [kind.diffusion for kind in self.cells]
        return BistableNetwork(values[:, :-1], decay, values[:, -1], diffusion, ports=self.ports)


def _static_fits(problem: _Problem) -> Tensor:
    """Fit random starts as layers of tanh, and return those with the widest margins."""
    inputs, signs = 2 * problem.given.double() - 1, 2 * problem.wanted.double() - 1
    weights = torch.randn(_RESTARTS, *problem.high.shape, dtype=torch.float64) / 2
    optimiser = torch.optim.Adam([weights.requires_grad_()], lr=0.05)
    for sharpness in torch.linspace(1, 2.5, 300).tolist():
        signal = inputs
        for source, target in itertools.pairwise(problem.layers):
            field = signal @ weights[:, target, source].mT + weights[:, None, target, -1]
            signal = (sharpness * field).tanh()
        losses = (-3 * signs * field).logsumexp((1, 2))
        optimiser.zero_grad()
        losses.sum().backward()
        optimiser.step()
        problem.project(weights)
    best = weights.detach()[losses.argsort()[:_ATTEMPTS]]
    best.diagonal(0, 1, 2).copy_(problem.first_own)
    return best


def _train(
    problem: _Problem, start: Tensor, time: float, steps: int, progress: bool
) -> tuple[BistableNetwork, list[float]]:
    weights, best, history = start.clone(), start, []
    optimiser = torch.optim.Adam([weights], lr=0.06, betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in with_progress(range(steps), "Learning", "step", progress):
        net = problem.network(weights, torch.float64)
        model = JumpModel(net, net.encode(problem.given), simulate_early=False)
        right = model.worst_case(problem.wanted, [time])[0]
        history.append(float(right.detach().min()))
        if history[-1] >= max(history):
            best = weights.clone()
        # A soft maximum over rows of the log odds of an error.
        loss = (-4 * right.logit(1e-12)).logsumexp(0)
        gradients = torch.autograd.grad(loss, (net.coupling, net.bias))
        weights.grad = torch.column_stack(gradients) * problem.scale
        optimiser.step()
        schedule.step()
        problem.project(weights)
    return problem.network(best, torch.get_default_dtype()), history
