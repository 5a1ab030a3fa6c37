"""The KL divergence between two sets of logits, whose classes lie along the last dimension."""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 2**18  # Logits that are worked on together, and stay in the cache.


def divergences(noisy: Tensor, clean: Tensor) -> Tensor:
    """Return KL(clean, noisy) in nats for each row, good to float32 even where it is tiny.

    With the clean probabilities p, and errors d of the logits whose mean under p is zero, it is
    log(1 + sum of p (exp(d) - 1 - d)). No term is negative, so nothing cancels.
    """
    dtype, found = torch.promote_types(clean.dtype, torch.float32), []
    for own, right in _chunks(noisy, clean):
        own, right = own.to(dtype), right.to(dtype)
        chances = right.softmax(-1)
        # A class that both rule out gives infinity minus infinity.
        errors = (own - right).masked_fill_(own == right, 0)
        errors -= torch.linalg.vecdot(chances, errors)[:, None]
        found.append(torch.linalg.vecdot(chances, errors.expm1().sub_(errors)).log1p_())
    rows = torch.cat(found).view(clean.shape[:-1])
    if (overflowed := ~rows.isfinite()).any():
        own, right = (logits[overflowed].log_softmax(-1, dtype) for logits in (noisy, clean))
        gaps = (right - own).masked_fill_(right == -torch.inf, 0)
        rows[overflowed] = torch.linalg.vecdot(right.exp_(), gaps)
    return rows


def divergence_slopes(noisy: Tensor, clean: Tensor, factor: float) -> Tensor:
    """Return `factor` times the gradient of the divergences for the noisy logits."""
    gap = torch.empty(noisy.shape, dtype=noisy.dtype, device=noisy.device)
    for own, right, out in _chunks(noisy, clean, gap):
        torch.sub(own.softmax(-1), right.softmax(-1), out=out).mul_(factor)
    return gap


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    width = tensors[0].shape[-1]
    return zip(*(x.reshape(-1, width).split(max(1, _CHUNK // width)) for x in tensors), strict=True)
