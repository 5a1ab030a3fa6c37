"""The network as a subthreshold CMOS circuit. Equation numbers are de la Houssaye et al.'s."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._display import Table, Tabular
from noisytorch.dynamics import checks
from noisytorch.dynamics.circuits.chip_yield import Mismatch, Yield, mismatch_yield
from noisytorch.dynamics.circuits.ngspice import run_spice
from noisytorch.dynamics.circuits.spice import netlist
from noisytorch.dynamics.circuits.values import DESIGN_DROP, CircuitValues, headroom
from noisytorch.dynamics.gates.tables import BitTable
from noisytorch.dynamics.network import xor_coupling
from noisytorch.dynamics.ports import Ports, require_ports
from noisytorch.dynamics.printing import short_table


@dataclass(frozen=True, eq=False, repr=False)
class CMOSTanhParams(Tabular, CircuitValues):
    """The circuit C dv/dt = -v / R + I tanh(b v) + I_E + noise (Eq. 56), in SI units.

    Values are kept as float64 tensors. Each one marked (elements,) may be given as one number.

    Attributes:
        currents: Tail currents in A, (elements, elements). `currents[i, j]` acts from j on i,
            and is negative where the wires are crossed.
        resistances: Loads in ohm, (elements,).
        capacitances: Node capacitances in F, (elements,).
        bias_currents: I_E in A, (elements,).
        kappa: The subthreshold slope factor.
        temperature: In K.
        injected_noise: White current noise added on purpose, as a one-sided density in
            A / sqrt(Hz), (elements,).
        ports: Where a gate's bits go in and come out, with the level in A.
        time_unit: After `from_network`, the seconds in one unit of that network's time.
    """

    @classmethod
    def xor(cls) -> "CMOSTanhParams":
        """A working XOR gate: Fig 7 with weaker self-couplings, and a bias on the readout.

        Each row of inputs has one stable state, so the gate needs no noise.
        """
        return cls._gate(readout=70, own=200, offset=-25)

    @classmethod
    def paper(cls) -> "CMOSTanhParams":
        """The printed values of Fig 7. They give Fig 9's loops, but latch and compute nothing."""
        return cls._gate(readout=105, own=500, offset=0)

    @classmethod
    def _gate(cls, readout: float, own: float, offset: float) -> "CMOSTanhParams":
        nanoamperes = torch.tensor(xor_coupling(readout, own, output=25, hidden=100)).double()
        return cls(
            currents=1e-9 * nanoamperes,
            resistances=[1.4e6] + 4 * [0.4e6],
            capacitances=[500e-15] + 4 * [100e-15],
            bias_currents=[1e-9 * offset, 50e-9, 50e-9, 0, 0],
            ports=Ports(inputs=(3, 4), outputs=(0,), level=50e-9),
        )

    def encode(self, bits: ArrayLike) -> Tensor:
        """Turn a gate's bits, (..., inputs), into input currents in A, (..., elements)."""
        return require_ports(self.ports).encode(bits, len(self.currents))

    def voltages(self, y: ArrayLike) -> Tensor:
        """The network's state as differential voltages, in V."""
        return checks.as_double("y", y) / self.gain

    @torch.no_grad()
    def simulate(
        self,
        ts: ArrayLike,
        *,
        v0: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        waveform: ArrayLike | None = None,
        noise: bool = True,
        **options: Any,
    ) -> Tensor:
        """`BistableNetwork.simulate` in seconds, volts and amperes. `noise=False` turns it off."""
        net, rate = self.to_network(), self.gain / self.capacitances
        net.diffusion.mul_(bool(noise))
        like = (net.elements, torch.float64, "cpu")
        y0 = checks.as_rows("v0", v0, *like) * self.gain
        inputs = checks.as_rows("inputs", inputs, *like) * rate
        if waveform is not None:
            held = checks.as_double("waveform", waveform)
            # A wrong width passes unscaled, for the network to name.
            options["waveform"] = held * rate if held.shape[-1:] == rate.shape else held
        return net.simulate(ts, y0=y0, inputs=inputs, **options).div_(self.gain)

    def supply_current(self) -> float:
        """The sum of the tail currents, in A."""
        return float(self.currents.abs().sum())

    def power(self, supply: float) -> float:
        """The static power in W from a supply in V (Eq. 63). Bias sources are not counted.

        Like `dynamic_range`, it refuses a supply that the circuit's `swing` does not fit.
        """
        self.check_supply(supply)
        return checks.as_number("supply", supply) * self.supply_current()

    def dynamic_range(self, supply: float) -> Tensor:
        """Eq. 62 in dB, (elements,): the swing V_DD - 20 U_T over the input-referred noise.

        That noise is `noise_current` over the row's transconductance, b sum|I|.
        """
        swing = headroom(supply, DESIGN_DROP, self.thermal_voltage)
        self.check_supply(supply)
        return 20 * (swing * self.gain * self.currents.abs().sum(1) / self.noise_current).log10()

    def loop_width(self) -> Tensor:
        """The width of each element's static hysteresis loop in A (Fig 9), (elements,)."""
        net = self.to_network().requires_grad_(False)
        return 2 * net.element(slice(None)).critical_bias() * self.capacitances / self.gain

    def switching_range(self) -> Tensor:
        """The paper's other dynamic range, in dB: `loop_width` over `noise_current`."""
        return 20 * (self.loop_width() / self.noise_current).log10()

    def to_spice(self, ts: ArrayLike | None = None, **options: Any) -> str:
        """A netlist that `ngspice -b` runs. See `noisytorch.dynamics.circuits.spice.netlist`."""
        return netlist(self, ts, **options)

    def run_spice(self, ts: ArrayLike, **options: Any) -> Tensor:
        """Run the netlist in ngspice, and return volts as `simulate` does: (times, rows, elements).

        It takes the arguments of `to_spice`, but for `path`. `v0` and `inputs` may have a row for
        each run, and so may `waveform`. `torch.manual_seed` fixes the noise, unless `seed` does.
        """
        return run_spice(self, ts, **options)

    def mismatch_yield(self, table: BitTable, mismatch: Mismatch, **options: Any) -> Yield:
        """The share of chips that compute `table`. See `noisytorch.dynamics.mismatch_yield`."""
        return mismatch_yield(self, table, mismatch, **options)

    def table(self) -> Table:
        columns = {
            "element": torch.arange(len(self.currents)),
            "R (MOhm)": self.resistances / 1e6,
            "C (fF)": self.capacitances * 1e15,
            "swing (V)": self.swing(),
            "I_E (nA)": self.bias_currents * 1e9,
            "injected (pA/rtHz)": self.injected_noise * 1e12,
        }
        rows = []
        for row, *values in zip(self.currents, *columns.values(), strict=True):
            tails = (f"{int(j)}: {1e9 * row[int(j)]:.4g}" for j in row.nonzero()[:12])
            rows.append([*(f"{value:.4g}" for value in values), ", ".join(tails)])
        unit = f"One unit of the network's time is {self.time_unit:g} s." if self.time_unit else ""
        return short_table((*columns, "tail currents (from: nA)"), rows, unit)
