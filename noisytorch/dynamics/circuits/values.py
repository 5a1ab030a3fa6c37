"""A circuit's values, and the network that they make. Equations are de la Houssaye et al.'s."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.dynamics import checks
from noisytorch.dynamics.network import BistableNetwork
from noisytorch.dynamics.ports import Ports

BOLTZMANN = 1.380649e-23  # J / K
CHARGE = 1.602176634e-19  # C
KAPPA, TEMPERATURE = 1.07, 300.0

# The thermal voltages that the stacked transistors take from the supply: in Eq. 62, which leaves a
# margin, and at the very least, with each of the four just saturated.
DESIGN_DROP, LEAST_DROP = 20, 16
NOISE_PEAK = 3  # RMS values that count towards a swing


def headroom(supply: float, drop: float, thermal_voltage: float) -> float:
    """Return the swing in V that a supply leaves after `drop` thermal voltages."""
    if (room := checks.as_number("supply", supply) - drop * thermal_voltage) <= 0:
        raise ValueError(f"supply must be above {drop} U_T = {drop * thermal_voltage:.3f} V.")
    return room


def _scale_ports(ports: Ports | None, factor: Tensor) -> Ports | None:
    if ports is None:
        return None
    return replace(ports, level=tuple(factor.new_tensor(ports.level) * factor[list(ports.inputs)]))


@dataclass(frozen=True, eq=False)
class CircuitValues:
    """The part of `CMOSTanhParams` that the netlist and the yield read."""

    currents: Any
    resistances: Any
    capacitances: Any
    bias_currents: Any
    kappa: float = KAPPA
    temperature: float = TEMPERATURE
    injected_noise: Any = field(default=0.0, kw_only=True)
    ports: Ports | None = field(default=None, kw_only=True)
    time_unit: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        currents = checks.as_square("currents", self.currents, torch.float64, "cpu")
        checks.check_memory("The circuit", 24 * len(currents) ** 2, "Use fewer elements.")
        values = {"currents": currents.to_dense()}
        for name in ("resistances", "capacitances", "bias_currents", "injected_noise"):
            given = getattr(self, name)
            values[name] = checks.per_element(name, given, len(currents), torch.float64, "cpu")
            if name != "bias_currents":
                checks.check_sign(name, values[name], zero=name == "injected_noise")
        for name in ("kappa", "temperature"):
            object.__setattr__(self, name, checks.as_number(name, getattr(self, name)))
        for name, value in values.items():
            object.__setattr__(self, name, value)
        if self.ports is not None:
            self.ports.check(len(currents))

    @property
    def thermal_voltage(self) -> float:
        """U_T = k T / q, in V."""
        return BOLTZMANN * self.temperature / CHARGE

    @property
    def gain(self) -> float:
        """b = 1 / (2 kappa U_T), per volt. The network's state is y = b v."""
        return 1 / (2 * self.kappa * self.thermal_voltage)

    @property
    def transistor_noise(self) -> Tensor:
        """Eq. 57, as a one-sided density in A / sqrt(Hz), (elements,)."""
        return (4 * CHARGE / (3 * self.kappa) * 2 * self.currents.abs().sum(1)).sqrt()

    @property
    def noise_density(self) -> Tensor:
        """Transistor and injected noise together, one-sided, in A / sqrt(Hz)."""
        return self.transistor_noise.hypot(self.injected_noise)

    @property
    def noise_current(self) -> Tensor:
        """The RMS noise current in A, within each node's bandwidth 1 / (4 R C) (Eq. 59)."""
        return self.noise_density / (4 * self.resistances * self.capacitances).sqrt()

    def swing(self, inputs: ArrayLike | None = None) -> Tensor:
        """The largest |v| in V, (elements,): with all currents one way, and three RMS of noise.

        `inputs` are currents in A, ([rows,] elements). By default they are the ports' bits.
        """
        size = len(self.currents)
        if inputs is None and self.ports is not None:
            inputs = self.ports.largest_drive(size)
        drive = checks.as_rows("inputs", inputs, size, torch.float64, "cpu").abs().amax(0)
        steady = self.currents.abs().sum(1) + self.bias_currents.abs() + drive
        return self.resistances * (steady + NOISE_PEAK * self.noise_current)

    def check_supply(self, supply: float, inputs: ArrayLike | None = None) -> None:
        """Raise unless a supply in V holds every `swing` and the 16 U_T of the transistors."""
        room, widest = headroom(supply, LEAST_DROP, self.thermal_voltage), self.swing(inputs).max(0)
        if widest.values > room:
            raise ValueError(
                f"Element {int(widest.indices)} can swing to {widest.values:.2f} V, but a supply "
                f"of {float(supply):g} V leaves it {room:.2f} V. This circuit needs "
                f"{math.ceil(100 * (float(supply) - room + widest.values)) / 100:.2f} V. "
                "Capacitance and time unit do not change a swing: weaken the couplings and biases "
                "beside the decay, or design for the supply with learn_gate(..., supply=)."
            )

    def to_network(self, time_unit: float = 1.0) -> BistableNetwork:
        """The same system as a float64 network (Eq. 58), with time in units of `time_unit` s."""
        time_unit = checks.as_number("time_unit", time_unit)
        rate = self.gain * time_unit / self.capacitances
        return BistableNetwork(
            rate[:, None] * self.currents,
            decay=time_unit / (self.resistances * self.capacitances),
            bias=rate * self.bias_currents,
            # The SDE takes a two-sided density, which is half of the one-sided one.
            diffusion=rate * self.noise_density / (2 * time_unit) ** 0.5,
            ports=_scale_ports(self.ports, rate),
        )

    @classmethod
    @torch.no_grad()
    def from_network(
        cls,
        net: BistableNetwork,
        capacitances: ArrayLike = 100e-15,
        *,
        time_unit: float | None = None,
        kappa: float = KAPPA,
        temperature: float = TEMPERATURE,
        supply: float | None = None,
    ) -> Self:
        """The circuit that behaves as `net`. Noise that the transistors lack is injected.

        Args:
            net: A network with white noise. An element with none gets only its transistors'.
            capacitances: In F, one number or (elements,). Currents grow in proportion.
            time_unit: The seconds in one unit of the network's time, which the circuit keeps as
                `.time_unit`. By default it is the power of ten that gives loads of about a megaohm,
                or 1 if a network is in seconds already, with loads under a gigaohm.
            supply: In V. If it is given, a circuit that cannot fit it is refused.
        """
        net.require_tanh()
        if net.correlation_time is not None:
            raise ValueError("The circuit's noise is white, but this network's is coloured.")
        coupling, decay, bias, diffusion = net.dense_parameters()
        blank = cls(coupling, 1, capacitances, 0, kappa, temperature)
        if time_unit is None:
            decades = float((decay * blank.capacitances).log10().mean())
            time_unit = 1.0 if decades > -9 else 10.0 ** round(decades + 6)
        time_unit = checks.as_number("time_unit", time_unit)
        amperes = blank.capacitances / (blank.gain * time_unit)
        circuit = replace(
            blank,
            currents=amperes[:, None] * coupling,
            resistances=time_unit / (decay * blank.capacitances),
            bias_currents=amperes * bias,
            ports=_scale_ports(net.ports, amperes),
            time_unit=time_unit,
        )
        wanted, floor = 2 * time_unit * (amperes * diffusion) ** 2, circuit.transistor_noise**2
        # A diffusion of exactly 0 leaves the noise unspecified, and no circuit could match it.
        excess = torch.where((wanted > 0) & (floor > 0), floor / wanted, 0)
        if excess.max() > 1 + 1e-5:
            raise ValueError(
                f"The transistors of element {int(excess.argmax())} are noisier than the network "
                f"allows. Make its capacitance at least {excess.max():.3g} times larger."
            )
        extra = torch.where(wanted > (1 + 1e-5) * floor, wanted - floor, 0)
        circuit = replace(circuit, injected_noise=extra.sqrt())
        if supply is not None:
            circuit.check_supply(supply)
        return circuit
