"""The equation of a network: its parameters, drift and diffusion."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from noisytorch._checks import check_level
from noisytorch._display import listing
from noisytorch.dynamics import checks
from noisytorch.dynamics.ports import Ports, require_ports
from noisytorch.dynamics.user_functions import Function, Functions, with_slope

# Through any of these, a subclass changes the equation that torchsde solves.
_TERMS = ("f", "g", "f_and_g", "g_prod", "f_and_g_prod", "noise_type", "initial_state")
PARAMETERS = ("coupling", "decay", "bias", "diffusion")


def _product(matrix: Tensor, y: Tensor) -> Tensor:
    return torch.sparse.mm(matrix, y.T).T if matrix.is_sparse else y @ matrix.T


def diagonal(matrix: Tensor) -> Tensor:
    """The diagonal of a dense or sparse matrix."""
    if not matrix.is_sparse:
        return matrix.diagonal()
    entries = matrix.coalesce()
    (rows, columns), values = entries.indices(), entries.values()
    return values.new_zeros(len(matrix)).index_add(0, rows, values * (rows == columns))


def drift(
    net: "NetworkEquation",
    y: Tensor,
    coupling: Tensor,
    decay: Tensor,
    bias: Tensor,
    ito: bool = True,
) -> Tensor:
    """force(y) - a y + J transfer(y) + eps, for y of shape (paths, elements).

    With tanh and no force, this is Eq. 5 of de la Houssaye et al. In Ito's reading, the
    fluctuation of a self-coupling adds a drift of its own.
    """
    transfer, total = net.transfer or torch.tanh, torch.addcmul(bias, decay, y, value=-1)
    if net.coupling_noise and ito:
        output, slope = with_slope(transfer, y)
        total = total + (net.coupling_noise * diagonal(coupling)).square() / 2 * output * slope
    else:
        output = transfer(y)
    total = total + _product(coupling, output)
    return total if net.force is None else total + net.force(y)


def noise_level(net: "NetworkEquation", y: Tensor, coupling: Tensor, diffusion: Tensor) -> Tensor:
    """The size of each element's noise: its own and that of every coupling into it, as one."""
    if not net.coupling_noise:
        return diffusion
    output, spread = (net.transfer or torch.tanh)(y), net.coupling_noise * coupling
    variance = diffusion.square() + _product(spread * spread, output.square())
    return variance.clamp(min=torch.finfo(y.dtype).tiny).sqrt()  # The root has no slope at 0.


class NetworkEquation(nn.Module):
    """The part of `BistableNetwork` that simulation, theory and gates read."""

    noise_type = "diagonal"
    sde_type = "ito"
    has_own_noise = True  # So `add_noise`, `deploy` and `audit` pass over its couplings.
    correlation_time: Tensor | None
    # Gates run a network through these, which `BistableNetwork` defines.
    simulate: Callable[..., Tensor]
    default_step: Callable[..., float]
    relaxation_time: Callable[..., float]
    reach: Callable[..., Tensor]

    def __init__(
        self,
        coupling: ArrayLike,
        decay: ArrayLike,
        bias: ArrayLike,
        diffusion: ArrayLike,
        *,
        correlation_time: ArrayLike | None = None,
        ports: Ports | None = None,
        force: Function | None = None,
        transfer: Function | None = None,
        coupling_noise: float = 0.0,
    ) -> None:
        super().__init__()
        given = (coupling, decay, bias, diffusion)
        double = any(str(getattr(value, "dtype", "")).endswith("float64") for value in given)
        dtype = torch.float64 if double else torch.get_default_dtype()
        device = next((value.device for value in given if isinstance(value, Tensor)), None)
        self.coupling = nn.Parameter(checks.as_square("coupling", coupling, dtype, device))
        like = (self.elements, dtype, device)
        self.decay = nn.Parameter(checks.per_element("decay", decay, *like), False)
        self.bias = nn.Parameter(checks.per_element("bias", bias, *like))
        self.diffusion = nn.Parameter(checks.per_element("diffusion", diffusion, *like), False)
        times = 0 if correlation_time is None else correlation_time
        times = checks.per_element("correlation_time", times, *like)
        self.register_buffer("correlation_time", times if times.any() else None)
        self.ports, self.force, self.transfer = ports, force, transfer
        self.coupling_noise = check_level("coupling_noise", coupling_noise)
        # Only the square of the diffusion matters, so training may later take it through zero.
        checks.check_sign("diffusion", self.diffusion, zero=True)
        self.check()
        Functions(force, transfer, self.decay)

    def check(self) -> None:
        """Raise if a parameter is out of range, as an edit or an optimiser may leave it."""
        size = self.elements
        for name in PARAMETERS:
            value = getattr(self, name)
            checks.check_finite(name, value)
            if value.shape != (shape := (size,) * (2 if name == "coupling" else 1)):
                raise ValueError(f"{name} must have shape {shape}, but has {tuple(value.shape)}.")
        checks.check_sign("decay", self.decay, zero=self.force is not None)
        if check_level("coupling_noise", self.coupling_noise) and self.correlation_time is not None:
            raise ValueError(
                "coupling_noise cannot go with coloured noise. Leave out it or correlation_time."
            )
        if self.correlation_time is not None:
            checks.check_sign("correlation_time", self.correlation_time, zero=True)
        if self.ports is not None:
            self.ports.check(size)

    def own_terms(self) -> list[str]:
        """The parts of the equation, such as `f` and `g`, that a subclass has replaced."""
        return [name for name in _TERMS if checks.overrides(self, NetworkEquation, name)]

    def custom_terms(self) -> list[str]:
        """Those of `force`, `transfer` and `coupling_noise` that the network has."""
        return [name for name in ("force", "transfer", "coupling_noise") if getattr(self, name)]

    def require_parameters(self) -> None:
        """Raise if a subclass has replaced the equation that the parameters describe."""
        if own := self.own_terms():
            raise TypeError(
                f"{type(self).__name__} has its own {listing(own)}, but this call holds only for "
                "the equation of BistableNetwork. Pass force=, transfer= or coupling_noise= "
                "instead, or use simulate() or torchsde.sdeint."
            )

    def require_tanh(self) -> None:
        """Raise unless the equation is the paper's."""
        self.require_parameters()
        if custom := self.custom_terms():
            raise ValueError(
                f"This call holds only for the tanh equation, and cannot use this network's "
                f"{listing(custom)}. element(), statistics() and truth_table() can."
            )

    @property
    def elements(self) -> int:
        """The number of elements."""
        return self.coupling.shape[0]

    @property
    def outputs(self) -> tuple[int, ...]:
        """The elements that are read: the ports' outputs, or else all."""
        return self.ports.outputs if self.ports else tuple(range(self.elements))

    @property
    def self_coupling(self) -> Tensor:
        """The diagonal of `coupling`, (elements,)."""
        return diagonal(self.coupling)

    def dense_parameters(self) -> tuple[Tensor, ...]:
        """Checked float64 copies on the CPU of coupling, decay, bias and diffusion, for theory."""
        self.require_parameters()
        self.check()
        checks.check_memory("A dense coupling", 24 * self.elements**2, "Simulate it instead.")
        *others, diffusion = (getattr(self, name).to_dense().cpu() for name in PARAMETERS)
        return tuple(tensor.to(torch.float64, copy=True) for tensor in (*others, diffusion.abs()))

    def with_values(self, **values: ArrayLike) -> Self:
        """A copy with new values for any of `coupling`, `decay`, `bias` and `diffusion`."""
        twin, like = copy.deepcopy(self), (self.decay.dtype, self.decay.device)
        for name, value in values.items():
            checks.check_choice("A parameter's name", name, PARAMETERS)
            if name == "coupling":
                tensor = checks.as_square(name, value, *like)
            else:
                tensor = checks.per_element(name, value, self.elements, *like)
            setattr(twin, name, nn.Parameter(tensor, getattr(self, name).requires_grad))
        if "diffusion" in values:
            checks.check_sign("diffusion", twin.diffusion, zero=True)
        twin.check()
        return twin

    def encode(self, bits: ArrayLike) -> Tensor:
        """Turn a gate's bits, (..., inputs), into `inputs` or a `waveform`, (..., elements)."""
        return require_ports(self.ports).encode(bits, self.elements).to(self.bias)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        """The drift for torchsde. With coloured noise, `y` is as `initial_state` makes it."""
        terms = (self.coupling.to(y.dtype), self.decay.to(y.dtype), self.bias.to(y.dtype))
        if y.shape[-1] != (width := self.elements * (1 if self.correlation_time is None else 2)):
            raise ValueError(
                f"The state must have {width} columns, but has {y.shape[-1]}. "
                "initial_state(y0) adds the columns that coloured noise needs."
            )
        if self.correlation_time is None:
            return drift(self, y, *terms, ito=self.sde_type == "ito")
        y, noise = y.chunk(2, -1)
        return torch.cat([drift(self, y, *terms) + noise, -noise * self._bandwidth().to(y)], -1)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        """The diffusion for torchsde."""
        sigma: Tensor = self.diffusion
        if self.correlation_time is not None:
            sigma = torch.cat([sigma * (self.correlation_time == 0), sigma * self._bandwidth()])
        return noise_level(self, y, self.coupling.to(y.dtype), sigma.to(y.dtype)).expand_as(y)

    def _bandwidth(self) -> Tensor:
        assert self.correlation_time is not None
        return torch.where(self.correlation_time > 0, 1 / self.correlation_time, 0)

    def initial_state(self, y0: ArrayLike) -> Tensor:
        """The state for `torchsde.sdeint`: `y0`, then any coloured noise, drawn as stationary."""
        y0 = checks.as_rows("y0", y0, self.elements, self.decay.dtype, self.decay.device)
        if self.correlation_time is None:
            return y0
        noise = self.diffusion * (self._bandwidth() / 2).sqrt() * torch.randn_like(y0)
        return torch.cat([y0, noise], -1)

    def extra_repr(self) -> str:
        noise = "white" if self.correlation_time is None else "coloured"
        custom = "".join(f", with {name}" for name in self.custom_terms())
        return f"elements={self.elements}, noise={noise}, ports={self.ports}{custom}"
