"""The forward passes of known layers on a chip's weights, which need no product caught."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from noisytorch._compat import convolve_as
from noisytorch.convert.host import LayerHost
from noisytorch.convert.layers.array import array_at
from noisytorch.convert.layers.matrix import Convolve
from noisytorch.convert.layers.recurrent.steps import State, advance


def _linear(layer: LayerHost, input: Tensor) -> Tensor:
    return layer._times("weight", input, layer._own("bias"))


def _transposed_linear(layer: LayerHost, x: Tensor) -> Tensor:
    return layer._matrix("weight", transposed=True).times(x, layer._own("bias"))


def _convolution(layer: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    run = functools.partial(convolve_as, layer, output_size)
    padding = layer.padding, layer.padding_mode, layer.output_padding, output_size
    settings = layer.stride, layer.dilation, padding
    convolve = Convolve(run, layer.groups, layer.transposed, settings)
    if layer.transposed and (array := array_at(layer)) is not None:
        array.note_layer(layer)
    return layer._matrix("weight").convolved(input, convolve, layer.bias)


def _cell(mode: str, layer: Any, input: Tensor, hx: Any = None) -> Tensor | State:
    if hx is None:
        state = (input.new_zeros(*input.shape[:-1], layer.hidden_size),) * (1 + (mode == "LSTM"))
    else:
        state = tuple(hx) if mode == "LSTM" else (hx,)
    from_input = layer._matrix("weight_ih").times(input, layer.bias_ih)
    from_state = layer._matrix("weight_hh").times(state[0], layer.bias_hh)
    state = advance(mode or f"RNN_{layer.nonlinearity.upper()}", from_input, from_state, state)
    return state if mode == "LSTM" else state[0]


def _as_it_is(layer: LayerHost, *args: object, **kwargs: object) -> object:
    return layer._plain_forward(*args, **kwargs)


_BY_FORWARD: dict[str, Callable[..., object]] = {
    "Linear": _linear,
    "Conv1D": _transposed_linear,
    **{f"Conv{kind}{rank}d": _convolution for kind in ("", "Transpose") for rank in (1, 2, 3)},
    **{f"{mode or 'RNN'}Cell": functools.partial(_cell, mode) for mode in ("LSTM", "GRU", "")},
    # These ask for each matrix themselves.
    **dict.fromkeys(("NoisyLinear", "NoisyRNNCell", "MultiheadAttention"), _as_it_is),
    **dict.fromkeys(("RNN", "LSTM", "GRU"), _as_it_is),
}


def on_chip(cls: type[nn.Module]) -> Callable[..., object] | None:
    """Return the pass for a class of layer, or None if its `forward` is the user's own."""
    is_known = cls.forward.__module__.startswith(("torch.nn.", "transformers.py", "noisytorch."))
    return _BY_FORWARD.get(cls.forward.__qualname__.removesuffix(".forward")) if is_known else None
