"""Noise in linear networks, without sampling.

`neuron`, `feedforward` and `recurrent` are the closed forms of Semenova et al., "Fundamental
aspects of noise in analog-hardware neural networks", for wide layers with uniform weights.
`exact_feedforward` and `exact_recurrent` hold for any weights and widths.

Every function takes tensors, arrays or lists, works in float64, is vectorised over its inputs, and
is differentiable in them and in every weight, gain and bias.
"""

from noisytorch.analytic.closed_forms import feedforward, neuron, recurrent, shifting_constant
from noisytorch.analytic.exact import Layer, exact_feedforward, exact_recurrent
from noisytorch.analytic.output_moments import Moments

__all__ = [
    "Layer",
    "Moments",
    "exact_feedforward",
    "exact_recurrent",
    "feedforward",
    "neuron",
    "recurrent",
    "shifting_constant",
]
