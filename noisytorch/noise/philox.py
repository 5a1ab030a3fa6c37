"""The normals of `_kernels.random` in plain torch, so that every device can make the same ones."""

import math
from typing import Any

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def portable_normals(key: int | Tensor, stream: int, count: int, device: torch.device) -> Tensor:
    """Return the first `count` float32 normals of a stream. `key` is an int or a 0-d tensor."""
    counter = torch.arange(-(-count // 4), device=device)
    words: Any = counter & _LOW, counter >> 32, stream & _LOW, stream >> 32  # Soon all tensors.
    a, b, c, d = words
    low_key, high_key = key & _LOW, key >> 32
    for _ in range(7):  # A product may wrap around, which leaves its bits as they should be.
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        b, d = b ^ low_key, d ^ high_key
        a, b, c, d = ((q >> 32) ^ b) & _LOW, q & _LOW, ((p >> 32) ^ d) & _LOW, p & _LOW
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    first, second = torch.stack([a, c], 1), torch.stack([b, d], 1)
    radius = (-2 * ((first.float() + 0.5) / 2**32).log()).sqrt() * (1 - 2 * (second & 1))
    angle = (second - (second >> 31 << 32)).float() * (math.pi / 2**32)
    return (radius[..., None] * torch.stack([angle.cos(), angle.sin()], -1)).flatten()[:count]
