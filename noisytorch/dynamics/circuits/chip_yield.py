"""The yield under device mismatch: the share of chips that still compute a table."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from noisytorch._checks import MOST_DRAWS, check_count, check_level
from noisytorch._display import Table, Tabular, listing
from noisytorch.dynamics import checks
from noisytorch.dynamics.circuits.values import CircuitValues
from noisytorch.dynamics.gates.answers import answer_time, reliability
from noisytorch.dynamics.gates.tables import BitTable, read_table
from noisytorch.dynamics.network import BistableNetwork
from noisytorch.dynamics.ports import Ports
from noisytorch.dynamics.printing import with_progress
from noisytorch.dynamics.simulation.gate_sampling import standard_error

Chip = CircuitValues | BistableNetwork
_NETWORK_ONLY = ("coupling", "bias", "decay", "diffusion")


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """How much each device differs from its drawn value, independently of every other.

    All but `offset` are relative standard deviations. The first four apply to a circuit, and to a
    network as they would to its circuit. The last four are for a network alone. No mismatch changes
    a network's `force`.

    Attributes:
        currents: Of each tail, bias and input current: a network's couplings, biases and levels.
        resistances: Of each load: 1 / decay.
        capacitances: Of each capacitance, which divides all of an element's terms.
        offset: The standard deviation of a stray current into each node in A, or of a stray bias.
        coupling: Of each coupling.
        bias: Of each bias and input level.
        decay: Of each decay.
        diffusion: Of each diffusion.
    """

    currents: float = 0.0
    resistances: float = 0.0
    capacitances: float = 0.0
    offset: float = 0.0
    coupling: float = 0.0
    bias: float = 0.0
    decay: float = 0.0
    diffusion: float = 0.0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            object.__setattr__(self, name, check_level(name, getattr(self, name)))

    @torch.no_grad()
    def draw(self, circuit: Chip) -> Chip:
        """One chip. The factors are log-normal with mean 1, so that no value changes sign."""
        if isinstance(circuit, BistableNetwork):
            return self._draw_network(circuit)
        if named := [name for name in _NETWORK_ONLY if getattr(self, name)]:
            raise ValueError(
                f"A circuit has no {listing(named)}. Give the mismatch of its currents, "
                "resistances and capacitances, or draw from circuit.to_network()."
            )
        stray = self.offset * torch.randn_like(circuit.bias_currents)
        return replace(
            circuit,
            ports=_vary_levels(circuit.ports, self.currents, 1.0),
            currents=_vary(circuit.currents, self.currents),
            resistances=_vary(circuit.resistances, self.resistances),
            capacitances=_vary(circuit.capacitances, self.capacitances),
            bias_currents=_vary(circuit.bias_currents, self.currents) + stray,
        )

    def _draw_network(self, net: BistableNetwork) -> BistableNetwork:
        coupling, decay, bias, diffusion = net.dense_parameters()
        ones, spread = torch.ones_like(decay), math.hypot(self.currents, self.bias)
        rate = 1 / _vary(ones, self.capacitances)
        chip = net.with_values(
            coupling=rate[:, None] * _vary(coupling, math.hypot(self.currents, self.coupling)),
            decay=rate * _vary(decay, self.decay) / _vary(ones, self.resistances),
            bias=rate * (_vary(bias, spread) + self.offset * torch.randn_like(bias)),
            diffusion=rate * _vary(diffusion, self.diffusion),
        )
        chip.ports = net.ports and _vary_levels(net.ports, spread, rate[list(net.ports.inputs)])
        return chip


def _vary(values: Tensor, relative: float) -> Tensor:
    variance = math.log1p(relative**2)
    return values * (torch.randn_like(values) * variance**0.5 - variance / 2).exp()


def _vary_levels(ports: Ports | None, relative: float, factor: Tensor | float) -> Ports | None:
    if ports is None:
        return None
    return replace(
        ports, level=tuple(factor * _vary(checks.as_double("level", ports.level), relative))
    )


@dataclass(frozen=True, repr=False)
class Yield(Tabular):
    """The outcome of `mismatch_yield`.

    Attributes:
        chips: The circuits or networks that were drawn.
        works: Whether each one computes the table, (chips,).
        time: How long each was given: in s, or in a network's own time.
    """

    chips: list[Chip]
    works: Tensor
    time: float

    @property
    def share(self) -> float:
        """The yield."""
        return float(self.works.double().mean())

    @property
    def error(self) -> float:
        """The yield's standard error."""
        return float(standard_error(self.works.double().mean(), len(self.works)))

    def table(self) -> Table:
        unit = " s" if isinstance(self.chips[0], CircuitValues) else ""
        header = ("chips", f"right within {self.time:.3g}{unit}", "yield")
        counts = map(str, (len(self.works), int(self.works.sum())))
        return Table("", [header, (*counts, f"{self.share:.3f} +- {self.error:.3f}")])


def mismatch_yield(
    circuit: Chip,
    table: BitTable,
    mismatch: Mismatch,
    *,
    chips: int = 200,
    time: float | None = None,
    probability: float = 0.95,
    progress: bool = True,
) -> Yield:
    """Draw chips, and find whether each is right on every row from its worst start.

    A circuit is simulated. A network is judged as `reliability` judges it, by the jump model
    where that holds.

    Args:
        circuit: A `CMOSTanhParams` or a `BistableNetwork`, with ports.
        table: Input bits to output bits, as in `reliability`.
        mismatch: The spread of the devices.
        chips: How many to draw. `torch.manual_seed` fixes them.
        time: When the outputs are read, in s for a circuit. By default, twice the time that
            `circuit` needs.
        probability: How surely each row must be right.
        progress: Show a bar once the run has lasted two seconds.
    """
    if not isinstance(mismatch, Mismatch):
        raise TypeError(f"mismatch must be like Mismatch(currents=0.05), but is {mismatch!r}.")
    table = list(zip(*read_table(table), strict=True))
    chips = check_count("chips", chips, 1, MOST_DRAWS)
    probability = checks.as_probability("probability", probability)
    if time is None:
        net, method = _network_and_method(circuit)
        time = 2 * answer_time(net, table, probability, method=method, paths=512)
        if time == math.inf:
            raise ValueError(
                "This gate never computes the table that surely, even without mismatch. Check its "
                "network's truth_table(), or ask for a lower probability."
            )
    time = checks.as_number("time", time)
    drawn = [mismatch.draw(circuit) for _ in range(chips)]
    counts = with_progress(range(chips), "Testing", "chip", progress)
    works = [_works(drawn[k], table, time, probability) for k in counts]
    return Yield(drawn, torch.tensor(works), time)


def _network_and_method(chip: Chip, time_unit: float = 1.0) -> tuple[BistableNetwork, str]:
    """Return a chip's network, and the method for it."""
    if isinstance(chip, BistableNetwork):
        return chip, "auto"
    return chip.to_network(time_unit), "simulation"


def _works(chip: Chip, table: BitTable, time: float, probability: float) -> bool:
    """Simulate more paths only while the verdict is in doubt."""
    (net, method), variance = _network_and_method(chip, time), probability * (1 - probability)
    if net is not chip:  # In this unit of time, float32 holds every value.
        net, time = net.float(), 1.0
    for rounds in (1, 8, 64):
        paths = max(16, math.ceil(3 / (1 - probability)) * rounds)
        check = reliability(net, table, time, method=method, paths=paths)
        worst, error = float(check.probability.min()), math.sqrt(variance / paths)
        if check.method == "theory" or worst == 1 or abs(worst - probability) > 3 * error:
            break
    return worst >= probability
