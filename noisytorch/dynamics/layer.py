"""A bistable network as a layer of a torch model."""

import copy
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from noisytorch._checks import check_count
from noisytorch._compat import eager_when_compiling
from noisytorch.dynamics import checks
from noisytorch.dynamics.equation import PARAMETERS
from noisytorch.dynamics.gates.answers import METHODS, choose_model
from noisytorch.dynamics.network import BistableNetwork
from noisytorch.dynamics.ports import require_ports

# Past this, a batch costs the jump model more than it costs a simulation of usual length.
_MOST_THEORY_ELEMENTS = 8


class BistableLayer(nn.Module):
    """Maps analog inputs, (..., inputs), to P(true) at the outputs, (..., outputs).

    Each input adds to the bias of its port's element, so `+-level` is a bit. The network starts
    in random wells, and is read at `time`. The gradient sees switching: it is the jump model's
    where that holds for the whole batch, and else a likelihood ratio over simulated paths.

    The layer trains `net` itself. A coupling of 0 is a missing wire, and stays 0. A bistable
    element keeps at least half of its self-coupling's excess over its decay. The decay and the
    diffusion train only after `requires_grad_()`, and then keep a tenth of their values at least.
    `forward`, `eval` and `state_dict` first put back in bounds whatever an optimiser has moved out.

    Args:
        net: A network with ports, and with white noise on every element.
        time: When the outputs are read.
        paths: Simulated paths for each sample.
        max_coupling: The largest |J|: one number, or (elements, elements), which then also says
            which wires exist. By default, twice the largest coupling into the same element.
        max_bias: The largest |eps|: one number or (elements,). By default, enough to outweigh all
            the couplings into the element, twice its present bias, or an input's level.
        method: "theory", "simulation", or "auto" for the jump model where it holds, up to 8
            elements.

    Attributes:
        reason: What stood against the jump model in the last call, if anything.
    """

    has_own_noise = True
    start: Tensor

    def __init__(
        self,
        net: BistableNetwork,
        *,
        time: float,
        paths: int = 64,
        max_coupling: ArrayLike | None = None,
        max_bias: ArrayLike | None = None,
        method: str = "auto",
    ) -> None:
        from noisytorch.dynamics.simulation.scales import Scales

        super().__init__()
        net.require_parameters()
        net.check()
        self._ports = require_ports(net.ports)
        if net.correlation_time is not None or not net.diffusion.all():
            raise ValueError(
                "A layer's gradient needs white noise on every element. Give each a diffusion "
                "above 0, and no correlation_time."
            )
        if net.coupling.is_sparse:
            raise ValueError("A layer needs a dense coupling. Its zeros will stay zeros.")
        checks.check_choice("method", method, METHODS)
        self.net, self.method = net, method
        self.time, self.paths = checks.as_number("time", time), check_count("paths", paths, 2)
        self.reason: str | None = None
        with torch.no_grad():
            for name, bounds in _bounds(net, max_coupling, max_bias).items():
                self.register_buffer(f"{name}_bounds", bounds)
            # A start that moved with the parameters would be a term that the gradient lacks.
            self.register_buffer(
                "start", Scales(net).wells().to(net.decay.dtype).to(net.decay.device)
            )
        self.register_state_dict_pre_hook(_before_saving)

    @torch.no_grad()
    def keep_in_bounds(self) -> None:
        """Clamp the network's parameters to the hardware's bounds."""
        for name in PARAMETERS:
            value = getattr(self.net, name)
            is_fixed = name in ("decay", "diffusion") and not value.requires_grad
            clamped = value if is_fixed else value.clamp(*self.get_buffer(f"{name}_bounds"))
            if not torch.equal(value, clamped):  # A write would spoil the graphs of earlier calls.
                value.copy_(clamped)

    def train(self, mode: bool = True) -> Self:
        self.keep_in_bounds()
        return super().train(mode)

    @eager_when_compiling
    def forward(self, x: ArrayLike) -> Tensor:
        """Return P(true). If simulated, it is a share of paths that `torch.manual_seed` fixes."""
        net, ports = self.net, self._ports
        x = checks.as_tensor("The layer's input", x, net.bias.dtype, net.bias.device)
        if x.shape[-1:] != (len(ports.inputs),):
            raise ValueError(
                f"This layer has {len(ports.inputs)} inputs, but got shape {tuple(x.shape)}."
            )
        shape = (*x.shape[:-1], len(ports.outputs))
        if not x.numel():
            return x.sum() + x.new_zeros(shape)
        self.keep_in_bounds()
        # In this view a missing wire gets no gradient, so that an optimiser leaves it at zero.
        wired = copy.copy(net)
        vars(wired)["coupling"] = net.coupling * (self.get_buffer("coupling_bounds")[1] > 0)
        shares = self._probability(wired, ports.place(x.reshape(-1, x.shape[-1]), net.elements))
        return shares.to(x.dtype).to(x.device).view(shape)

    def _probability(self, net: BistableNetwork, inputs: Tensor) -> Tensor:
        from noisytorch.dynamics.simulation.likelihood_ratio import sampled_probability

        model = None
        if self.method == "auto" and net.elements > _MOST_THEORY_ELEMENTS:
            self.reason = f"the jump model is slow for over {_MOST_THEORY_ELEMENTS} elements"
        else:
            model, self.reason = choose_model(net, inputs, self.method, self.time)
        if model is not None:
            return model.probability([self.time])[0]
        size = 64 * self.paths * inputs.numel()
        checks.check_memory("The paths", size, "Use fewer paths or a smaller batch.")
        wells = torch.randint(2, (len(inputs), self.paths, net.elements)) * 2 - 1
        return sampled_probability(net, inputs, wells.to(inputs) * self.start, self.time)

    def extra_repr(self) -> str:
        return f"time={self.time:g}, paths={self.paths}, method={self.method!r}"


def _before_saving(layer: BistableLayer, *_: object) -> None:
    layer.keep_in_bounds()


def _bounds(
    net: BistableNetwork, max_coupling: ArrayLike | None, max_bias: ArrayLike | None
) -> dict[str, Tensor]:
    """Return each parameter's lowest and highest values, stacked."""
    like, sizes, own = (net.decay.dtype, net.decay.device), net.coupling.abs(), net.self_coupling
    if max_coupling is None:
        high = 2 * sizes.amax(1, keepdim=True) * (sizes > 0)
    elif checks.as_array("max_coupling", max_coupling).ndim:
        high = checks.as_square("max_coupling", max_coupling, *like)
        if high.shape != sizes.shape:
            raise ValueError(f"max_coupling must be one number or have shape {tuple(sizes.shape)}.")
    else:
        high = checks.as_number("max_coupling", max_coupling) * (sizes > 0).to(sizes)
    low = -high
    low.diagonal().copy_(torch.where(own > net.decay, (own + net.decay) / 2, low.diagonal()))
    if max_bias is None:
        levels = require_ports(net.ports).largest_drive(net.elements).to(own.dtype).to(own.device)
        most = high.sum(1).maximum(2 * net.bias.abs()).maximum(levels)
    else:
        most = checks.per_element("max_bias", max_bias, net.elements, *like)
    for name, value, limit in (("coupling", sizes, high), ("bias", net.bias.abs(), most)):
        if (value > limit).any():
            raise ValueError(
                f"The network has a {name} of {value[value > limit].max():g} where max_{name} "
                "allows less. Raise that bound, or start from a network within it."
            )
    floors = {name: getattr(net, name).abs() / 10 for name in ("decay", "diffusion")}
    pairs = {name: (floor, torch.full_like(floor, torch.inf)) for name, floor in floors.items()}
    pairs |= {"coupling": (low, high), "bias": (-most, most)}
    return {name: torch.stack(pair) for name, pair in pairs.items()}
