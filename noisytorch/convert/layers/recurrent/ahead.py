"""Draw the noise of all the steps of a recurrent layer ahead, as a gain and an offset."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from noisytorch.noise.law import Ask
from noisytorch.noise.stage import Context
from noisytorch.sources.site.drawing import Drawing
from noisytorch.sources.site.neuron_noise import NeuronNoise


def gain_and_offset(
    site: NeuronNoise, sizes: list[int], state: Tensor, drawing: Callable[[Tensor], Drawing]
) -> tuple[Tensor, Tensor]:
    """Return both for each packed row, to act on the clipped state. The law must be affine.

    Noise with memory looks the same backward in time, so they serve either direction.
    """
    dtype, shape = torch.promote_types(state.dtype, torch.float32), (len(sizes), *state.shape)
    zeros, ones = (
        torch.full((), v, dtype=dtype, device=state.device).expand(shape) for v in (0, 1)
    )
    normals, taken, response = drawing(zeros), [], site.response
    normals.dims, normals.time_dim = (-1,), 0

    def first(ask: Ask, role: str, size: Sequence[int], like: Tensor) -> Tensor:
        taken.append(normals(ask, role, size, like))
        return taken[-1]

    stage, context = response.law_stage, Context((-1,), response.full_scale)
    offset = stage(zeros, context, first)
    gain = stage(ones, context, lambda *_: taken.pop(0)) - offset
    if sizes[-1] == sizes[0]:
        return gain.flatten(0, 1).to(state.dtype), offset.flatten(0, 1).to(state.dtype)
    live = torch.arange(sizes[0], device="cpu") < torch.tensor(sizes, device="cpu")[:, None]
    packed = (pack_padded_sequence(part, live.sum(0)).data for part in (gain, offset))
    return next(packed).to(state.dtype), next(packed).to(state.dtype)
