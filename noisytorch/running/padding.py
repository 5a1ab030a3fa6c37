"""Find which values of a model's output belong to real tokens, and which to padding."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._compat import is_compiled, tree_map_only
from noisytorch.convert.layers.kinds import walk
from noisytorch.running.heads import has_spans, matrix_widths
from noisytorch.running.inputs import Arguments, positional_names
from noisytorch.running.sample_axes import batch_is_second

_NO_LABEL = -100  # What Hugging Face pads targets with.
_MOST_CUT = 2  # Tokens that a model may cut off itself, such as a first and a last one.

# For each argument that marks padding: which tokens it calls real.
_REAL: dict[str, Callable[[Tensor], Tensor]] = {
    "attention_mask": lambda mask: mask != 0,
    "src_key_padding_mask": lambda mask: mask == 0,
    "decoder_attention_mask": lambda mask: mask != 0,
    "tgt_key_padding_mask": lambda mask: mask == 0,
    "labels": lambda labels: labels != _NO_LABEL,
}
# In order of trust.
_OF_ENCODER = ("attention_mask", "src_key_padding_mask", "labels")
_OF_DECODER = ("decoder_attention_mask", "tgt_key_padding_mask", "labels")
_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds", "tgt"}


class Padding:
    """Reads the masks of one model's calls, also where only a module inside it is given them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._names = model, positional_names(model)
        self._widths, self._batch_second = matrix_widths(model), batch_is_second(model)
        is_eager = not any(map(is_compiled, model.modules()))  # New hooks would compile it again.
        inner = [module for name, module in walk(model) if name and is_eager]
        kinds = {kind: _names_with_mask(kind) for kind in set(map(type, inner))}
        self._takers = {m: kinds[type(m)] for m in inner if kinds[type(m)]}

    def call(self, arguments: Arguments) -> tuple[Any, list[Tensor]]:
        """Return the model's result, and masks shaped (batch, tokens) that may be its own."""
        seen: list[Mapping[str, object]] = []

        def note(
            names: list[str], _: object, args: Sequence[object], kwargs: dict[str, object]
        ) -> None:
            given = dict(zip(names, args, strict=False)) | kwargs
            seen.append({name: given[name] for name in given.keys() & {*_REAL, *_DECODER_INPUTS}})

        note(self._names, None, *arguments)
        with ExitStack() as stack:
            for module, names in self._takers.items():
                hook = functools.partial(note, names)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            result = arguments.call(self._model)
        has_decoder = hasattr(result, "encoder_last_hidden_state") or any(
            given.get(name) is not None for given in seen for name in _DECODER_INPUTS
        )
        masks: dict[torch.Size, Tensor] = {}
        for name, given in itertools.product(_OF_DECODER if has_decoder else _OF_ENCODER, seen):
            mask = given.get(name)
            if not isinstance(mask, Tensor) or (name == "labels" and mask.is_floating_point()):
                continue
            if mask.ndim == 2 and mask.shape not in masks:
                masks[mask.shape] = _REAL[name](mask)
        return result, list(masks.values())

    def real(
        self,
        result: object,
        masks: list[Tensor],
        values: Tensor,
        take: Callable[[Any], Tensor] | None,
    ) -> Tensor | None:
        """Return which values are real, with a size of 1 along features, or None without tokens.

        `take` is the function that made them from the result, unless they are simply a part of it.
        """
        for mask in masks:
            mask, spans = mask.to(values.device), has_spans(result)
            real = None if take is None else self._followed(result, mask, take, values.shape)
            real = self._laid_over(values, mask, spans) if real is None else real
            if real is not None:
                return real
        return None

    def _laid_over(self, values: Tensor, mask: Tensor, spans: bool) -> Tensor | None:
        """Line a mask up with the dimensions of a tensor, if that has a place for each token."""
        (batch, tokens), features = mask.shape, [1] * (values.ndim - 2)
        if values.ndim > 2 and self._batch_second and values.shape[:2] == (tokens, batch):
            return mask.T.reshape(tokens, batch, *features)
        if values.ndim < 2 or len(values) != batch:
            return None
        if values.ndim > 2 and values.shape[1] == tokens:
            return mask.reshape(batch, tokens, *features)
        if values.ndim < 4 and values.shape[-1] == tokens and (spans or tokens not in self._widths):
            return mask.reshape(batch, *features, tokens)
        if values.ndim > 2 and 0 < (cut := tokens - values.shape[1]) <= _MOST_CUT:
            # These are real whichever end was cut.
            return mask.unfold(1, cut + 1, 1).all(-1).reshape(batch, -1, *features)
        return None

    def _followed(
        self, result: object, mask: Tensor, take: Callable[[Any], Tensor], shape: torch.Size
    ) -> Tensor | None:
        """Call `take` on a result that is NaN in all but its padding, and see where NaN arrives."""
        # Without padding, an invented mask still shows which dimensions run over tokens.
        shown = mask & (mask.cumsum(1) % 2 == 0) if mask.all() else mask

        def marked(tensor: Tensor) -> Tensor:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return tensor
            real = self._laid_over(tensor, shown.to(tensor.device), has_spans(result))
            marks = torch.nan if real is None else torch.where(real, torch.nan, 1.0)
            return torch.ones_like(tensor).mul_(marks)

        try:
            with torch.no_grad():
                real = take(tree_map_only(Tensor, marked, result)).isnan()
        except (RuntimeError, ValueError):  # It refuses NaN, as torch's distributions do.
            return None
        if real.shape != shape or real.all() or not real.any():
            return None
        for dim in reversed(range(1, real.ndim)):
            if torch.equal(anywhere := real.any(dim, keepdim=True), real.all(dim, keepdim=True)):
                real = anywhere
        is_pooled = real.ndim < 3 and real.numel() <= len(mask)
        return None if is_pooled else real | mask.all()


def _names_with_mask(kind: type[nn.Module]) -> list[str]:
    """Return the names of the arguments of a class of modules, or none if it takes no mask."""
    if issubclass(kind, torch.jit.ScriptModule):  # It takes no hooks.
        return []
    names = list(inspect.signature(kind.forward).parameters)[1:]
    return names if _REAL.keys() & set(names) else []
