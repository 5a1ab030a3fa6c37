"""The network of coupled bistable elements."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.dynamics import checks
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.gates.answers import truth_table
from noisytorch.dynamics.gates.results import TruthTable
from noisytorch.dynamics.ports import Ports
from noisytorch.dynamics.simulation.periodic_drive import Drive, Response
from noisytorch.dynamics.simulation.statistics import Statistics, gather
from noisytorch.dynamics.theory.element import Element
from noisytorch.dynamics.user_functions import Functions

if TYPE_CHECKING:
    from noisytorch.dynamics.simulation.scales import Scales


def xor_coupling(readout: float, own: float, output: float, hidden: float) -> list[list[float]]:
    """The paper's five-element wiring (Eq. 16), from its two self- and two cross-couplings."""
    return [
        [readout, output, output, 0, 0],
        [0, own, 0, hidden, hidden],
        [0, 0, own, -hidden, -hidden],
        [0, 0, 0, own, 0],
        [0, 0, 0, 0, own],
    ]


class BistableNetwork(NetworkEquation):
    """Coupled noisy elements, dy = (force(y) - a y + J transfer(y) + eps) dt + sigma dW.

    With no force and a transfer of tanh, these are Eq. 1 and 5 of de la Houssaye et al., "Noise
    driven coupled nonlinear systems: a 'dynamical multilayer perceptron' demonstrating XOR
    functionality". Such an element is bistable when its self-coupling exceeds its decay. The state
    has no unit, and time has any.

    Couplings and biases take gradients. The decay and the diffusion belong to the hardware, and
    take them only after `requires_grad_()`.

    The module is an Ito SDE for `torchsde.sdeint`. Set `sde_type = "stratonovich"` to use that
    family's solvers on the same system. A subclass may have its own `f` and `g`. `simulate`
    follows them, and all other calls refuse it.

    Args:
        coupling: J per unit time, (elements, elements), dense or a sparse tensor.
            `coupling[i, j]` acts from j on i.
        decay: a per unit time: positive, or also 0 with a `force`. Like the next three, one number
            or (elements,).
        bias: eps per unit time.
        diffusion: sigma per root unit time.
        correlation_time: Makes the noise coloured (Eq. 2 and 3). None or 0 is white.
        ports: Where a gate's bits go in and come out.
        force: An elementwise torch function of the state, (paths, elements), added to the drift.
        transfer: Such a function, to replace tanh.
        coupling_noise: c, in root unit time. Each coupling becomes J (1 + c xi(t)), with its own
            unit white noise xi, in Stratonovich's reading.
    """

    @classmethod
    def xor(cls) -> "BistableNetwork":
        """The paper's XOR gate (Fig 5). Element 0 is the readout; 3 and 4 take inputs of +-7.

        Noise drives it, so it needs a time of about 200 to answer.
        """
        return cls(
            xor_coupling(readout=5, own=50, output=1.5, hidden=15),
            decay=[1, 10, 10, 10, 10],
            bias=[-1.5, 15, 15, 0, 0],
            diffusion=[2, 5, 5, 5, 5],
            ports=Ports(inputs=(3, 4), outputs=(0,), level=7),
        )

    def element(self, index: int | slice, inputs: ArrayLike = 0.0) -> Element:
        """The theory of an element (or a slice of them) alone, with `inputs` added to its bias."""
        self.require_parameters()
        if self.correlation_time is not None and self.correlation_time[index].any():
            raise ValueError("The theory is for white noise. Use statistics() for coloured noise.")
        if not Functions(self.force, self.transfer, self.decay).shared:
            raise ValueError(
                "This force or transfer differs between elements, and the theory takes one for "
                "all. Build an Element with that element's own function."
            )
        bias = self.bias[index].cpu() + checks.as_double("inputs", inputs)
        terms = (self.decay[index], self.self_coupling[index], bias, self.diffusion[index].abs())
        functions = {"force": self.force, "transfer": self.transfer}
        return Element(*terms, **functions, coupling_noise=self.coupling_noise)

    def default_step(self) -> float:
        """The step that `simulate` takes with Heun's method, unless it is given `dt`.

        With your own functions or a subclass's own `f`, this is for a run from zero with no
        inputs. A run that goes further out, where they may be steeper, takes a shorter one.
        """
        from noisytorch.dynamics.simulation.subclasses import step_at_zero

        self.check()
        step = self._scales().step()
        return step_at_zero(self, step) if {"f", "g"} & set(self.own_terms()) else step

    def relaxation_time(self) -> float:
        """About the longest time that an element takes to find the bottom of a well."""
        return self._scales().relaxation

    def reach(self, bias: Tensor) -> Tensor:
        """The largest |y| at which each element can rest under `bias`, (..., elements)."""
        self.require_parameters()
        if self.force is None and self.transfer is None:
            return (self.coupling.abs().sum(1).to_dense() + bias.abs()) / self.decay
        wells = self._scales(torch.stack([bias, -bias])).region.resting_range().max(0)
        return checks.as_tensor("reach", wells, self.decay.dtype, self.decay.device).expand_as(bias)

    def _scales(self, bias: Tensor | None = None) -> "Scales":
        from noisytorch.dynamics.simulation.scales import Scales

        return Scales(self, bias)

    def _own_step(self, dt: float | None) -> float | None:
        """Return `dt`, or else a subclass's default step. A run works out ours more cheaply."""
        is_own = dt is None and checks.overrides(self, BistableNetwork, "default_step")
        return self.default_step() if is_own else dt

    def simulate(
        self,
        ts: ArrayLike,
        *,
        y0: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        waveform: ArrayLike | None = None,
        paths: int = 1,
        dt: float | None = None,
        method: str = "heun",
        progress: bool = True,
        check_gradient: bool = True,
    ) -> Tensor:
        """Return sample paths, (len(ts), paths, elements). `torch.manual_seed` fixes them.

        On the CPU a fused kernel takes the steps, and `backward` repeats them in plain torch with
        the same noise. Plain torch alone serves other devices, a subclass's own `f` or `g`, and
        functions that have trainable parameters or that no table can follow.

        Args:
            ts: Increasing times. The state at the first is `y0`.
            y0: ([paths,] elements). Zeros by default.
            inputs: ([paths,] elements), added to the bias.
            waveform: (len(ts), [paths,] elements), added to the bias and held between times.
            paths: Needed only if no other argument has a paths axis.
            dt: The longest step. Each gap in `ts` is cut into equal steps.
            method: "heun", or "euler" for the paper's Euler-Maruyama.
            progress: Show a bar once a run has lasted two seconds.
            check_gradient: A path's gradient cannot see a change of wells. Where that is much of
                how the mean responds, `backward` raises, or warns if the run is short.
        """
        from noisytorch.dynamics.simulation import gradient_check
        from noisytorch.dynamics.simulation.paths import integrate
        from noisytorch.dynamics.simulation.run import Run

        run = Run(self, ts, y0, inputs, waveform, paths, self._own_step(dt), method)
        path = run.complete(lambda run: integrate(run, progress))
        if check_gradient and path.grad_fn and run.steps:
            # A hook on the tensor itself would make `torch.save` warn.
            path.grad_fn.register_prehook(
                partial(gradient_check.check_gradient, run, path.detach())
            )
        return path.to(self.decay.dtype)

    @torch.no_grad()
    def statistics(
        self,
        ts: ArrayLike,
        *,
        y0: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        waveform: ArrayLike | None = None,
        paths: int = 1,
        dt: float | None = None,
        method: str = "heun",
        burn_in: float = 0.0,
        bins: int = 200,
        limits: ArrayLike | None = None,
        threshold: ArrayLike | None = None,
        progress: bool = True,
    ) -> Statistics:
        """Run as `simulate` does, on the CPU, and keep statistics of every step but no path.

        Args:
            ts: A duration, or the times of a waveform.
            burn_in: Time at the start that is not counted.
            bins: Bins in each histogram.
            limits: (low, high) of the histograms. By default they cover all likely states.
            threshold: A switch is a passage between `-threshold` and `+threshold`. By default
                these are the wells' places at zero bias, or +-1 in an element that has one well.
        """
        from noisytorch.dynamics.simulation.run import Run

        self.require_parameters()
        ts = checks.as_array("ts", ts)
        ts = ts if ts.ndim else [0, checks.as_number("The duration", ts)]
        run = Run(self, ts, y0, inputs, waveform, paths, self._own_step(dt), method)
        return run.complete(lambda run: gather(run, burn_in, bins, limits, threshold, progress))

    @torch.no_grad()
    def response(
        self,
        amplitude: ArrayLike,
        frequency: float,
        *,
        diffusion: ArrayLike | None = None,
        output: int | None = None,
        paths: int = 256,
        periods: int = 64,
        two_state: bool = True,
        threshold: float | None = None,
        progress: bool = True,
    ) -> Response:
        """Add amplitude * sin(2 pi frequency t) to the bias, and measure one element's response.

        Args:
            amplitude: In the units of the bias. One number drives the ports' inputs, or every
                element if there are no ports; (elements,) drives each by its own.
            frequency: In cycles per unit time.
            diffusion: The noises to try, each given to every element, or (noises, elements). By
                default, the network's own alone.
            output: The element to read. By default, the first output.
            paths: Paths for each noise.
            periods: Periods that are counted, after a quarter as many that are not.
            two_state: Read the well that was last reached, as -1 or +1, as the two-state theory
                does. False reads the state itself, with its motion within a well.
            threshold: As in `statistics`.
            progress: Show a bar once a run has lasted two seconds.
        """
        drive = Drive(self, amplitude, frequency, output, paths, periods, two_state, threshold)
        return drive.measure(diffusion, self._own_step(None), progress)

    def truth_table(self, time: float | None = None, **options: Any) -> TruthTable:
        """P(true) for each row of inputs. See `noisytorch.dynamics.truth_table`."""
        return truth_table(self, time, **options)
