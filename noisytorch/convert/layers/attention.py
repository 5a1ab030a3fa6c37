"""`nn.MultiheadAttention`, with its projections as separate steps that can be noisy."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from noisytorch.convert.layers.tiled import LoadedMatrix
from noisytorch.convert.places import PROJECTIONS, WEIGHTS
from noisytorch.convert.products.watching import unwatched
from noisytorch.sources.source import Source


class OpenAttention(nn.MultiheadAttention):
    """Torch's layer holds Q, K and V as bare parameters, and never calls its `out_proj`."""

    _attached: dict[str, Source]
    _matrix: Callable[[str], LoadedMatrix]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        return unwatched(self._attend, query, key, value, *options)  # A subclass may be watched.

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, *options: Any
    ) -> tuple[Tensor, Tensor | None]:
        key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal = options
        sources = [self._attached[p] for p in (*PROJECTIONS, WEIGHTS) if p in self._attached]
        sources += getattr(self.out_proj, "_attached", {}).values()
        if all(source.idle for source in sources):
            return super().forward(query, key, value, *options)
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            raise ValueError("query, key and value must all have 2 dimensions, or all have 3.")
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint: pass the causal mask as attn_mask too.")

        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        # Torch trusts the hint only here, and so do we.
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else _score_offsets(attn_mask, key_padding_mask, q, k)
        k, v, mask = self._extend(k, v, mask)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q @ k.transpose(-2, -1) / math.sqrt(self.head_dim)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)

        mixed = mixed.transpose(1, 2) if self.batch_first else mixed.permute(2, 0, 1, 3)
        mixed = mixed.flatten(2)
        if query.ndim == 2:
            mixed = mixed.squeeze(0 if self.batch_first else 1)
            weights = None if weights is None else weights[0]
        return self.out_proj(mixed), weights

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        if self.kdim == self.vdim == self.embed_dim:
            packed = self._matrix("in_proj_weight")
            matrices = [packed.part(lambda w, i=i: w.chunk(3)[i]) for i in range(3)]  # type: ignore[misc]
        else:
            matrices = [self._matrix(f"{place}_proj_weight") for place in PROJECTIONS]
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        outputs = []
        for place, signal, matrix, bias in zip(PROJECTIONS, inputs, matrices, biases, strict=True):
            out = matrix.times(signal, bias)
            outputs.append(self._attached[place](out) if place in self._attached else out)
        return outputs

    def _split_heads(self, x: Tensor) -> Tensor:
        """Return (batch, heads, tokens, head_dim)."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _extend(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append the tokens of `add_bias_kv` and `add_zero_attn`."""
        shape = (len(k), self.num_heads, 1, self.head_dim)
        tokens = []
        if self.bias_k is not None and self.bias_v is not None:
            tokens.append([x.view(shape[1:]).expand(shape) for x in (self.bias_k, self.bias_v)])
        if self.add_zero_attn:
            tokens.append([k.new_zeros(shape), v.new_zeros(shape)])
        for extra_k, extra_v in tokens:
            k, v = torch.cat([k, extra_k.to(k.dtype)], 2), torch.cat([v, extra_v.to(v.dtype)], 2)
            mask = None if mask is None else F.pad(mask, (0, 1))
        return k, v, mask


def _score_offsets(
    attn_mask: Tensor | None, padding_mask: Tensor | None, q: Tensor, k: Tensor
) -> Tensor | None:
    """Merge the two masks into one that is added to the (batch, heads, queries, keys) scores."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    masks = []
    if attn_mask is not None:
        if attn_mask.shape not in ((queries, keys), (batch * heads, queries, keys)):
            raise ValueError(
                f"attn_mask must be shaped {(queries, keys)} or {(batch * heads, queries, keys)}, "
                f"but is {tuple(attn_mask.shape)}."
            )
        masks.append(attn_mask.unflatten(0, (batch, heads)) if attn_mask.ndim == 3 else attn_mask)
    if padding_mask is not None:
        if padding_mask.shape[-1] != keys or padding_mask.numel() != batch * keys:
            raise ValueError(
                f"key_padding_mask must be shaped {(batch, keys)}, "
                f"but is {tuple(padding_mask.shape)}."
            )
        masks.append(padding_mask.reshape(batch, 1, 1, keys))
    offsets = [
        (mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0.0)).to(q.dtype)
        for mask in masks
    ]
    return sum(offsets[1:], offsets[0]) if offsets else None
