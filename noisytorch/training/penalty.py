"""A differentiable penalty on the noise at a model's output."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from noisytorch._checks import check_count
from noisytorch._compat import tree_map_only
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.convert.scaling import active_sources, following_slots
from noisytorch.convert.sites import changed, intercepting
from noisytorch.convert.slots import Slot, slots
from noisytorch.devices.array import CellArray
from noisytorch.devices.cells.holding import matrix_of
from noisytorch.devices.tiles.array import Placed
from noisytorch.devices.tiles.held import Tiles
from noisytorch.noise.complex_signals import as_pairs
from noisytorch.noise.draws import fresh_normals
from noisytorch.noise.first_order import Neuron, plain_variance, sensitivity, shared_variance
from noisytorch.noise.law import Draw
from noisytorch.noise.learned import unit_factor
from noisytorch.noise.peak import follow_plainly, peak_ratio
from noisytorch.noise.site import NeuronNoise
from noisytorch.noise.timeline import Setting
from noisytorch.running.inputs import Arguments, as_arguments
from noisytorch.running.runner import evaluating
from noisytorch.snr.given_draws import GivenDraws, Term


@holding_interrupts()
def noise_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    output: Callable[[Any], Any] | None = None,
    probes: int = 1,
    fixed_ranges: bool = False,
) -> Tensor:
    """Return the variance of the model's output, averaged over outputs, as a term for a loss.

    The variance is that of first order in the noise, from the output's slope at each noise source.
    It covers sites with their mitigation, rounding and weight errors, of which those that are
    fixed for a chip count unless a chip is held. It is that of the model's own noise,
    whatever `scaled_noise` injects. For an accurate figure use `predict_snr`.

    The model runs once, in its present mode, and keeps its buffers. It must have second
    derivatives, and must not use activation checkpointing.

    Args:
        model: A model with sites or weight noise.
        inputs: A tensor, a tuple of arguments or a mapping of keywords.
        output: Takes a tensor from what the model returns. By default it is the tensor itself,
            its `logits`, or a tuple's first item.
        probes: Backward passes, each from a sum of the outputs with random signs. One is unbiased,
            and with as many as there are outputs the result is exact.
        fixed_ranges: Whether the full scales stay as they are during training. By default the
            gradient expects new calibrations, as within `following_peaks`. A site's learned range
            gets a gradient of its own either way.

    Returns:
        A scalar, in the square of the output's units.
    """
    probes = check_count("probes", probes, 1)
    sources = active_sources(model)
    differentiable = torch.is_grad_enabled()
    modes = {module: module.training for module in model.modules()}
    following = set() if fixed_ranges else {slot.source for slot in following_slots(model)}
    learned = {s: s.state.get().learned for s in sources if isinstance(s, NeuronNoise)}
    taps = _Taps(slots(model), following, learned)
    with torch.inference_mode(False), torch.enable_grad(), evaluating(model, output) as runner:
        for module, training in modes.items():
            module.training = training
        # Fused attention has no second derivative.
        with (
            changed(sources, Setting("scale", 1.0)),
            intercepting(sources, taps),
            sdpa_kernel(SDPBackend.MATH),
        ):
            out = runner(_Undetached(*as_arguments(model, inputs)))
        if not out.numel() or not out.requires_grad:
            raise ValueError(
                "The output is empty or has no gradient. Pass some inputs, and an output= that is "
                "differentiable."
            )
        total = out.flatten()[:0].sum().to(torch.promote_types(out.dtype, torch.float32))
        for cotangent in _cotangents(out, probes) if taps.leaves else ():
            slopes = torch.autograd.grad(
                out, taps.leaves, cotangent, True, differentiable, materialize_grads=True
            )
            for variance, slope in zip(taps.variances, slopes, strict=True):
                total = total + variance(slope.to(torch.promote_types(slope.dtype, total.dtype)))
    return (
        (1 + runner.is_complex) * total / (out.numel() * (1 if probes >= out.numel() else probes))
    )


def _cotangents(out: Tensor, probes: int) -> Tensor:
    if probes >= out.numel():
        return torch.eye(out.numel(), dtype=out.dtype, device=out.device).view(-1, *out.shape)
    return fresh_normals((probes, *out.shape), out).sign()


class _Undetached(Arguments):
    def call(self, model: nn.Module) -> Any:
        """Call the model on a copy through which the gradient reaches the inputs."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs))
        return model(*args, **kwargs)


def _power(values: Tensor) -> Tensor:
    return as_pairs(values).square().sum()


class _Taps(GivenDraws):
    """Intercepts the sources. It adds no noise, but zeros to differentiate against.

    Attributes:
        leaves: The zeros.
        variances: For each of them, maps the output's slope there to a variance.
    """

    def __init__(
        self, every: list[Slot], following: set[NeuronNoise], learned: dict[NeuronNoise, Any]
    ) -> None:
        super().__init__(
            every, True, lambda _, size, like: self._new(size, like, _power), self._count_rounding
        )
        self.leaves: list[Tensor] = []
        self.variances: list[Callable[[Tensor], Tensor]] = []
        self._following, self._learned = following, learned

    def _new(
        self, size: Sequence[int], like: Tensor, variance: Callable[[Tensor], Tensor]
    ) -> Tensor:
        self.leaves.append(like.new_zeros(()).expand(size).requires_grad_())
        self.variances.append(variance)
        return self.leaves[-1]

    def respond(self, site: NeuronNoise, signal: Tensor) -> Tensor:
        if not signal.numel():
            return signal
        if signal.is_complex() or not site.noise.is_white:  # Its draws become the leaves.
            if site.response.clips and (learned := self._learned.get(site)) is not None:
                return self.run(site, site.response.stretched(unit_factor(learned)), signal)
            respond = functools.partial(self.run, site, site.response)
            return follow_plainly(respond, signal) if site in self._following else respond(signal)
        response, values = site.response, torch.atleast_1d(signal)
        law, more, full_scale = response.law, response.redundancy, response.full_scale
        # Each branch gives a copy, which the model cannot edit before the variance is taken.
        if response.range and (learned := self._learned.get(site)) is not None:
            factor = unit_factor(learned)
            full_scale = factor * response.limit  # type: ignore[assignment]
            values = response.range.clipped(values / factor) * factor
        else:
            if site in self._following:
                full_scale = peak_ratio(values) * response.limit  # type: ignore[assignment]
            values = response.range.clipped(values) if response.range else values.clone()
        out = values
        if response.gaussian is None:  # The law may bend the signal even with its draws at zero.
            out = law.apply(values, Draw(lambda *_: torch.zeros_like(values), values, full_scale))
        analog, out = (
            out,
            response.range.rounded(out) if response.range and response.rounds else out,
        )

        def variance(slope: Tensor) -> Tensor:
            wide = values.to(slope.dtype)
            spreads, dims = law.spreads(wide, full_scale), site.dims(wide.shape)
            if more.ghosts or more.pilots:
                felt = sensitivity(spreads, wide, slope, dims)
                ghost, pilot = (Neuron.at(law, at, full_scale, wide) for at in (0, response.level))
                total = felt.own / more.copies + shared_variance(
                    felt.shared, ghost, pilot, response.level, more.ghosts, more.pilots
                )
            else:
                total = plain_variance(spreads, slope, dims, more.copies)
            return total if out is analog else total + _power(slope * (out - analog).detach())

        return (out + self._new(values.shape, values, variance)).view(signal.shape)

    def has_new_chip(self, site: NeuronNoise) -> bool:
        return site.chip is not None and not site.chip.state.get().held

    def _held(self, array: CellArray, weight: Tensor, name: str) -> Matrix:
        """Unlike `CellArray.stored`, let the gradient see that errors grow with max|W|."""
        _, age, is_held, *_ = array.chip.state.get()
        new = self.new_chip(array, name)._replace(are_probes=True)
        draws = array.chip.draws(array.streams[name]) if is_held else new
        held = matrix_of(array.cells, weight, age.seconds, draws, array.layout(weight, name))
        return Matrix(array.on_chip(weight, name).weight, held.reads) if is_held else held

    def _tiles(self, placed: Placed) -> Tiles:
        """The same for the scale of each column."""
        is_held = placed.array.chip.state.get().held
        new = self.new_chip(placed.array, *placed.key)._replace(are_probes=True)
        return placed.programmed(placed.draws() if is_held else new, placed.weight)

    def _count_rounding(self, term: Term, before: Tensor, after: Tensor) -> Tensor:
        if not term.is_rounding:
            return after
        error = (after - before).detach()
        return after + self._new(
            after.shape, after, lambda slope: _power(as_pairs(slope) * as_pairs(error))
        )
