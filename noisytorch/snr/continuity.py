"""Which aten operations keep a signal linear, or at least continuous, in its noise.

An operation that is in none of these tables counts as a step, so an unknown one costs speed and
never accuracy. Names are those of `torch.ops.aten`, without the underscore of an in-place form.
"""

import functools
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from torch import Tensor

from noisytorch._compat import Operation, schema_of


class Shape(Enum):
    """How a result depends on the noisy arguments."""

    CONSTANT = "does not read their values"
    LINEAR = "linear"
    CURVED = "continuous, and autograd gives its slope"
    STEP = "anything else"
    # Steps behind which gradients still rank the sites, though they give no variance.
    ROUNDING = "a converter, or a narrow float"
    RANDOM = "randomness that is not ours"
    CELL_STEP = "a step within a chip's cells"


_CONSTANT = """empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros
    ones_like rand_like randn_like zeros_like"""
_LINEAR = """_adaptive_avg_pool2d _adaptive_avg_pool3d _reshape_alias _stack _to_copy _unsafe_index
    _unsafe_view add alias as_strided avg_pool2d avg_pool3d cat channel_shuffle clone col2im
    constant_pad_nd copy cumsum diag_embed diagonal embedding expand fill flip gather im2col index
    index_add index_copy index_fill index_put index_select lift_fresh masked_fill masked_scatter
    masked_select mean neg permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
    reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d roll rsub
    scatter_add select select_scatter slice slice_scatter split split_with_sizes squeeze stack sub
    sum t take trace transpose tril triu unbind unfold unsafe_split unsafe_split_with_sizes
    unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d view where zero
    _pack_padded_sequence _conj _conj_physical conj_physical _neg_view complex view_as_complex
    view_as_real _fft_c2c _fft_c2r _fft_r2c"""
_CURVED = """_cudnn_rnn _log_softmax _prelu_kernel _safe_softmax _softmax _thnn_fused_gru_cell
    _thnn_fused_lstm_cell _trilinear abs adaptive_max_pool2d adaptive_max_pool3d addcdiv amax amin
    aminmax asinh atan celu clamp clamp_max clamp_min cos cosh cumprod elu erf erfc exp exp2 expm1
    gelu glu hardsigmoid hardswish hardtanh huber_loss hypot kthvalue leaky_relu
    linalg_vector_norm log log10 log1p log2 log_sigmoid_forward logaddexp logcumsumexp logsumexp max
    max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum mish mkldnn_rnn_layer
    mse_loss native_group_norm native_layer_norm nll_loss2d_forward nll_loss_forward pow prod
    reciprocal relu rsqrt sigmoid silu sin sinh smooth_l1_loss softshrink sort sqrt std std_mean
    tanh topk polar var var_mean _fused_rms_norm _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu"""
# Products, with the positions of their two factors.
_FACTORS = {
    **dict.fromkeys(("bmm", "convolution", "dot", "mm", "mul", "mv"), (0, 1)),
    **dict.fromkeys(("addcmul", "addmm", "addmv", "baddbmm"), (1, 2)),
}
_BATCH_NORMS = ("cudnn_batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training")
_TABLE = {
    name: shape
    for names, shape in (
        (_CONSTANT, Shape.CONSTANT),
        (_LINEAR, Shape.LINEAR),
        (_CURVED, Shape.CURVED),
    )
    for name in names.split()
}
_SMOOTH_SOFTPLUS = 15  # It jumps by exp(-threshold) where it turns into the identity.


@functools.cache
def name_of(operation: Operation) -> str:
    """Return the name of an operation, with its namespace unless that is aten."""
    return str(schema_of(operation).name).removeprefix("aten::").removesuffix("_")


def shape_of(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], is_noisy: Callable[[Any], bool]
) -> Shape:
    """Classify one call of an operation that has a noisy argument."""
    if name in _TABLE:
        return _TABLE[name]
    if name in _FACTORS:
        linear = not all(is_noisy(args[index]) for index in _FACTORS[name])
    elif name == "div" and kwargs.get("rounding_mode") is None:
        linear = not is_noisy(args[1])
    elif name == "lerp":
        linear = not is_noisy(args[2])
    elif name == "scatter" and "reduce" not in kwargs:
        linear = True
    elif name in _BATCH_NORMS:
        from_batch = not name.endswith("no_training") and args[5]
        linear = not from_batch and not any(map(is_noisy, args[1:5]))
    elif name == "threshold":
        return Shape.CURVED if args[1] == args[2] else Shape.STEP
    elif name == "softplus":
        return Shape.CURVED if len(args) < 3 or args[2] >= _SMOOTH_SOFTPLUS else Shape.STEP
    else:
        return Shape.STEP
    return Shape.LINEAR if linear else Shape.CURVED


def is_random(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call draws random numbers. Fused layers do so only for their dropout."""
    if not _may_be_random(operation):
        return False
    names = [argument.name for argument in schema_of(operation).arguments]
    values = dict(zip(names, args, strict=False)) | kwargs
    switches = [name for name in names if name in ("dropout_p", "dropout", "train", "training")]
    return all(values.get(name) for name in switches)


def multiplications(name: str, args: Sequence[Any], result: Tensor) -> int:
    """Count the multiplications of a matrix product or convolution. Other operations give 0."""
    if name == "convolution":
        return int((args[0] if args[6] else result).numel() * args[1][0].numel())
    if name == "_grouped_mm":
        return int(result.numel() * args[0].shape[-1])
    if name in _FACTORS and not name.endswith("mul"):
        return int(result.numel() * args[_FACTORS[name][0]].shape[-1])
    return 0


@functools.cache
def _may_be_random(operation: Operation) -> bool:
    return any(tag.name == "nondeterministic_seeded" for tag in operation.tags)
