"""A differentiable penalty on the noise at a model's output."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from noisytorch._checks import check_count
from noisytorch._compat import tree_map_only
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.scaling import active_sources, following_slots
from noisytorch.convert.sites import intercepting
from noisytorch.noise.draws import fresh_normals
from noisytorch.noise.stage import Context, Normals, Stage
from noisytorch.noise.tensors import as_pairs
from noisytorch.running.inputs import Arguments, TakeOutput, as_arguments
from noisytorch.running.runner import evaluating
from noisytorch.sources.site.state import SiteState
from noisytorch.sources.source import Observer, Source
from noisytorch.sources.timeline import Block, Edit, Setting

_UNSCALED = Setting("scale", 1.0)


@holding_interrupts()
def noise_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    output: TakeOutput | None = None,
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
    peaked = [] if fixed_ranges else [slot.source for slot in following_slots(model)]
    taps = _Taps(followers := {site for site in peaked if site.state.get().learned is None})
    changes: list[Edit] = [(s.state, _following if s in followers else _UNSCALED) for s in sources]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(model, output, training=True) as runner,
    ):
        # Fused attention has no second derivative.
        with Block(changes, False), intercepting(sources, taps), sdpa_kernel(SDPBackend.MATH):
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


def _following(state: SiteState) -> SiteState:
    return state._replace(scale=1.0, follows_peak=True)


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


class _Taps(Observer):
    """Runs the sources with no noise, but with zeros to differentiate against.

    Attributes:
        leaves: The zeros.
        variances: For each of them, maps the output's slope there to a variance.
    """

    tracks_weights = True

    def __init__(self, followers: Container[Source]) -> None:
        super().__init__()
        self._followers = followers
        self.leaves: list[Tensor] = []
        self.variances: list[Callable[[Tensor], Tensor]] = []

    def _new(
        self, size: Sequence[int], like: Tensor, variance: Callable[[Tensor], Tensor]
    ) -> Tensor:
        self.leaves.append(like.new_zeros(()).expand(size).requires_grad_())
        self.variances.append(variance)
        return self.leaves[-1]

    def white(self, source: Source, kind: str, size: Sequence[int], like: Tensor) -> Tensor:
        return self._new(size, like, _power)

    def has_new_chip(self, source: Source) -> bool:
        return source.chip is not None and not source.chip.state.get().held

    def stage(
        self, source: Source, stage: Stage, values: Tensor, context: Context, normals: Normals
    ) -> Tensor:
        if (known := stage.first_order(values, context)) is not None:
            return known.centre + self._new(values.shape, values, known.variance)
        if not stage.draws and source in self._followers:
            # A range follows the clean signal, so noise must not move it. Its factor is 1.
            context = context._replace(factor=None)
        after = stage(values, context, normals)
        if not stage.rounds:
            return after
        error = as_pairs((after - values).detach())
        return after + self._new(after.shape, after, lambda slope: _power(as_pairs(slope) * error))
