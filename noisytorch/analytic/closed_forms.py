"""The closed forms of Semenova et al., for wide layers with uniform weights.

Equation numbers are those of "Fundamental aspects of noise in analog-hardware neural networks".
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.analytic.arguments import absolute_noise, as_double
from noisytorch.analytic.output_moments import Moments
from noisytorch.noise.laws.gaussian import Noise

LayerNoise = Noise | Sequence[Noise | None] | None


def neuron(signal: ArrayLike, noise: Noise | None) -> Moments:
    """Return the moments of one noisy neuron (Eq. 10 and 11).

    Args:
        signal: The neuron's noise-free output, of any shape.
        noise: Its noise, in the signal's units.
    """
    signal = as_double("signal", signal)
    return Moments(signal, _add_noise(signal, 0.0, absolute_noise(noise)))


def feedforward(
    inputs: ArrayLike,
    noise: LayerNoise,
    *,
    layers: int = 4,
    gain: Tensor | float = 1.0,
    bias: Tensor | float = 0.02,
) -> Moments:
    """Return the output moments of the paper's feed-forward network (Eq. 10-15).

    An input neuron emits `inputs + bias`, each hidden layer `gain * (mean of the layer before +
    bias)`, and an output neuron `mean + bias`. The hidden layers are taken to be so wide that
    their uncorrelated noise averages out. The paper's SNR (Eq. 16) is
    `feedforward(...).snr(shifting_constant(...))`.

    Args:
        inputs: The input u, of any shape. Each entry is a separate input.
        noise: The noise of every layer, or a list with one `Noise` or None for each layer.
        layers: The number of layers N, counting the input and output neurons.
        gain: The slope alpha of the hidden neurons.
        bias: The bias b of every neuron, in the signal's units.
    """
    if not isinstance(layers, Integral) or layers < 3:
        raise ValueError(
            f"layers counts the input neuron, the hidden layers and the output neuron, so it must "
            f"be an integer of at least 3, but is {layers!r}."
        )
    first, *hidden, last = _noise_of_each(noise, layers)
    gain, bias = as_double("gain", gain), as_double("bias", bias)
    mean = as_double("inputs", inputs) + bias
    variance = _add_noise(mean, 0.0, first)
    for layer_noise in hidden:
        mean = gain * (mean + bias)
        variance = _add_noise(mean, gain**2 * variance, _averaged(layer_noise))
    mean = mean + bias
    return Moments(mean, _add_noise(mean, variance, last))


def shifting_constant(
    *, layers: int = 4, gain: Tensor | float = 1.0, bias: Tensor | float = 0.02
) -> Tensor:
    """Return C, the noise-free output of `feedforward` for zero input (Eq. 8 and 9)."""
    return feedforward(0.0, None, layers=layers, gain=gain, bias=bias).mean


def recurrent(
    inputs: ArrayLike,
    noise: LayerNoise,
    *,
    feedback: Tensor | float,
    input_gain: Tensor | float = 0.5,
    gain: Tensor | float = 1.0,
    bias: Tensor | float = 0.02,
) -> Moments:
    """Return the output moments of the paper's recurrent network at each step (Eq. 19-23).

    Between the input and output neurons of `feedforward` lies one wide layer. It starts at zero
    and emits `gain * (input_gain * input neuron + feedback * its own last mean + bias)`. The
    paper's figures show `recurrent(...).renormalized(transient)`.

    Args:
        inputs: The input sequence u, shaped (steps, ...).
        noise: The noise of every layer, or a list of three, each a `Noise` or None: that of the
            input neuron, the recurrent layer and the output neuron.
        feedback: The recurrent coupling beta. A tensor broadcasts against one step of `inputs`.
        input_gain: The input coupling gamma.
        gain: The slope alpha of the recurrent neurons.
        bias: The bias b of every neuron, in the signal's units.
    """
    first, hidden, last = _noise_of_each(noise, 3)
    hidden = _averaged(hidden)
    inputs, gain, bias = map(as_double, ("inputs", "gain", "bias"), (inputs, gain, bias))
    feedback = gain * as_double("feedback", feedback)
    input_gain = gain * as_double("input_gain", input_gain)
    if inputs.ndim == 0 or len(inputs) == 0:
        raise ValueError(
            f"inputs must be shaped (steps, ...) with at least one step, not {tuple(inputs.shape)}."
        )
    mean = variance = inputs.new_zeros(())
    means, variances = [], []
    for value in inputs:
        drive = value + bias
        mean = input_gain * drive + feedback * mean + gain * bias
        variance = input_gain**2 * _add_noise(drive, 0.0, first) + feedback**2 * variance
        variance = _add_noise(mean, variance, hidden)
        means.append(mean)
        variances.append(variance)
    mean = torch.stack(means) + bias
    return Moments(mean, _add_noise(mean, torch.stack(variances), last))


def _add_noise(mean: Tensor, variance: Tensor | float, noise: Noise) -> Tensor:
    """Return the variance of a neuron's output, from the moments before its noise (Eq. 15)."""
    additive = noise.additive**2 + noise.correlated_additive**2
    own, shared = noise.multiplicative**2, noise.correlated_multiplicative**2
    multiplicative = own + shared + own * shared
    return additive + multiplicative * mean**2 + (1 + multiplicative) * variance


def _averaged(noise: Noise) -> Noise:
    """Return what is left of a wide layer's noise in its mean (Eq. A5)."""
    return replace(noise, additive=0.0, multiplicative=0.0)


def _noise_of_each(noise: LayerNoise, layers: int) -> list[Noise]:
    if not isinstance(noise, Sequence):
        return [absolute_noise(noise)] * layers
    if len(noise) != layers:
        raise ValueError(
            f"noise has {len(noise)} entries for {layers} layers. Give one for each layer, the "
            "input and output neurons included, or a single Noise for all."
        )
    return [absolute_noise(entry) for entry in noise]
