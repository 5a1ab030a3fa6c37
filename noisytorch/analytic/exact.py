"""Exact means and covariances of linear networks with any weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch.analytic.arguments import absolute_noise, as_double
from noisytorch.analytic.output_moments import Moments
from noisytorch.noise.laws.gaussian import Noise

# Each input needs its own covariance matrix, so inputs go through in chunks of about this many
# matrix entries, which stay in the processor's cache.
_CHUNK_ENTRIES = 2**18


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer: `weight @ x + feedback @ (its own last noisy output) + bias`, then noise.

    The tensors are held, not copied, so a layer follows the parameters that it was made from.

    Attributes:
        weight: Shaped (outputs, inputs). None passes the input on as it is.
        bias: Shaped (outputs,), or one number for all, or None.
        noise: The noise on the layer's output, or None. Correlated kinds span the whole layer.
        feedback: Shaped (outputs, outputs) in a recurrent layer, and otherwise None.
    """

    weight: ArrayLike | None = None
    bias: ArrayLike | None = None
    noise: Noise | None = None
    feedback: ArrayLike | None = None


class _Checked(NamedTuple):
    weight: Tensor
    bias: Tensor
    noise: Noise
    feedback: Tensor | None


def exact_feedforward(inputs: ArrayLike, layers: Iterable[Layer]) -> Moments:
    """Return the exact output moments of a chain of noisy linear layers.

    Args:
        inputs: Shaped (..., features).
        layers: The layers in the order in which they run, none with feedback.

    Returns:
        The mean and variance, shaped (..., outputs), and the covariance.
    """
    inputs, checked = _check(inputs, layers, ("...", "features"))
    if any(layer.feedback is not None for layer in checked):
        raise ValueError("A layer has feedback. Use exact_recurrent, with time as dimension 0.")
    return _in_chunks(_propagate, inputs, checked, batch_start=0)


def exact_recurrent(inputs: ArrayLike, layers: Iterable[Layer]) -> Moments:
    """Return the exact output moments, at each step, of a chain with recurrent layers in it.

    Every state starts at zero, and the noisy state is the one fed back.

    Args:
        inputs: Shaped (steps, ..., features).
        layers: The layers in the order in which they run. Any number of them may have feedback.

    Returns:
        The mean and variance, shaped (steps, ..., outputs), and the covariance within each step.
    """
    inputs, checked = _check(inputs, layers, ("steps", "...", "features"))
    if len(inputs) == 0:
        raise ValueError("inputs has no time steps. Give at least one.")
    return _in_chunks(_propagate_in_time, inputs, checked, batch_start=1)


def _add_noise(mean: Tensor, covariance: Tensor, noise: Noise) -> Tensor:
    """Return the covariance after Eq. 4 of Semenova et al., which leaves the mean as it is."""
    shared = noise.correlated_multiplicative**2
    power = covariance.diagonal(dim1=-2, dim2=-1) + mean**2
    own = noise.multiplicative**2 * (1 + shared) * power + noise.additive**2
    covariance = torch.baddbmm(
        covariance, mean[:, :, None], mean[:, None, :], beta=1 + shared, alpha=shared
    )
    covariance += noise.correlated_additive**2
    covariance.diagonal(dim1=-2, dim2=-1).add_(own)
    return covariance


def _propagate(mean: Tensor, layers: list[_Checked]) -> tuple[Tensor, Tensor]:
    covariance = None
    for weight, bias, noise, _ in layers:
        mean = mean @ weight.T + bias
        if covariance is None:
            covariance = mean.new_zeros(*mean.shape, len(weight))
        else:
            covariance = weight @ (covariance @ weight.T)
        covariance = _add_noise(mean, covariance, noise)
    assert covariance is not None
    return mean, covariance


def _propagate_in_time(inputs: Tensor, layers: list[_Checked]) -> tuple[Tensor, Tensor]:
    # The states of stacked recurrent layers are correlated, so blocks[i][j] holds the covariance
    # of the latest outputs of layers i and j. Noise has zero mean whatever its signal, and so
    # changes only a layer's own block.
    batch, widths = inputs.shape[1], [len(layer.weight) for layer in layers]
    means = [inputs.new_zeros(batch, width) for width in widths]
    blocks = [[inputs.new_zeros(batch, rows, columns) for columns in widths] for rows in widths]
    output_means, output_covariances = [], []
    for value in inputs:
        for i, (weight, bias, noise, feedback) in enumerate(layers):
            mean = (means[i - 1] if i else value) @ weight.T + bias
            sources = [(i - 1, weight)] if i else []
            if feedback is not None:
                mean = mean + means[i] @ feedback.T
                sources.append((i, feedback))
            row = [
                _total([matrix @ blocks[k][j] for k, matrix in sources], like=blocks[i][j])
                for j in range(len(layers))
            ]
            own = _total([row[k] @ matrix.T for k, matrix in sources], like=blocks[i][i])
            for j, block in enumerate(row):
                blocks[i][j], blocks[j][i] = block, block.mT
            means[i], blocks[i][i] = mean, _add_noise(mean, own, noise)
        output_means.append(means[-1])
        output_covariances.append(blocks[-1][-1])
    return torch.stack(output_means), torch.stack(output_covariances)


def _total(terms: list[Tensor], like: Tensor) -> Tensor:
    return sum(terms[1:], terms[0]) if terms else torch.zeros_like(like)


def _in_chunks(
    propagate: Callable[[Tensor, list[_Checked]], tuple[Tensor, Tensor]],
    inputs: Tensor,
    layers: list[_Checked],
    batch_start: int,
) -> Moments:
    size = max(1, _CHUNK_ENTRIES // max(len(layer.weight) for layer in layers) ** 2)
    flat = inputs.unsqueeze(batch_start).flatten(batch_start, -2)
    if flat.shape[batch_start] <= size:
        mean, covariance = propagate(flat, layers)
    else:
        results = [propagate(chunk, layers) for chunk in flat.split(size, batch_start)]
        mean, covariance = (torch.cat(parts, batch_start) for parts in zip(*results, strict=True))
    shape = (*inputs.shape[:-1], mean.shape[-1])
    covariance = covariance.reshape(*shape, shape[-1])
    return Moments(mean.reshape(shape), covariance.diagonal(dim1=-2, dim2=-1), covariance)


def _check(
    inputs: ArrayLike, layers: Iterable[Layer], dimensions: tuple[str, ...]
) -> tuple[Tensor, list[_Checked]]:
    inputs = as_double("inputs", inputs)
    if inputs.ndim < len(dimensions) - 1 or inputs.shape[-1] == 0:
        raise ValueError(
            f"inputs must be shaped ({', '.join(dimensions)}), but is {tuple(inputs.shape)}. "
            "For a single feature, pass inputs[..., None]."
        )
    checked: list[_Checked] = []
    for index, layer in enumerate([layers] if isinstance(layers, Layer) else layers):
        width = len(checked[-1].weight) if checked else inputs.shape[-1]
        checked.append(_check_layer(f"layers[{index}]", layer, width, inputs.device))
    if not checked:
        raise ValueError("layers is empty. Give at least one Layer.")
    return inputs, checked


def _check_layer(name: str, layer: Layer, features: int, device: torch.device) -> _Checked:
    if not isinstance(layer, Layer):
        raise TypeError(
            f"{name} is a {type(layer).__name__}. Describe it as Layer(weight, bias, noise), or "
            "pass the torch model to predict_snr."
        )
    weight = torch.eye(features) if layer.weight is None else layer.weight
    weight = as_double(f"{name}.weight", weight).to(device)
    if weight.ndim != 2 or weight.shape[1] != features or len(weight) == 0:
        raise ValueError(
            f"{name} receives {features} features, so its weight must be shaped "
            f"(outputs, {features}), but is {tuple(weight.shape)}."
        )
    width = len(weight)
    bias = as_double(f"{name}.bias", 0.0 if layer.bias is None else layer.bias).to(device)
    if bias.shape not in ((), (width,)):
        raise ValueError(
            f"{name}.bias must be one number or shaped ({width},), but is {tuple(bias.shape)}."
        )
    feedback = layer.feedback
    if feedback is not None:
        feedback = as_double(f"{name}.feedback", feedback).to(device)
        if feedback.shape != (width, width):
            raise ValueError(
                f"{name}.feedback must be shaped ({width}, {width}), "
                f"but is {tuple(feedback.shape)}."
            )
    return _Checked(weight, bias, absolute_noise(layer.noise), feedback)
