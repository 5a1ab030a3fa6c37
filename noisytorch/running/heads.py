"""Tell what kind of head a model has from what it returns, and so which loss suits it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from noisytorch._compat import Convolution
from noisytorch._display import listing
from noisytorch.convert.layers.kinds import is_conv1d, walk
from noisytorch.convert.wrapper import unwrapped
from noisytorch.running.flow import tensors_in
from noisytorch.running.inputs import field_of, first_tensor

# The outputs of transformers whose `logits` are scores of classes. Others call pixels that too.
_OF_CLASSES = re.compile(
    "Classifi|LM|Generat|Seq2Seq|WithPast|MultipleChoice|NextSentence|SemanticSeg|RNNT|XVector"
)
_SHAPES = re.compile("boxes$|pred_masks")
_SPANS = ["start_logits", "end_logits"]
_BY_PROBLEM = {"multi_label_classification": "binary_kl", "regression": "mse"}


def has_spans(result: object) -> bool:
    """Whether the model answers questions, by scoring each token as the start and as the end."""
    return all(isinstance(field_of(result, name), Tensor) for name in _SPANS)


def head_of(result: object) -> Tensor:
    """Return `first_tensor`, or both ends of an answer, shaped (batch, 2, tokens)."""
    if has_spans(result):
        return torch.stack([field_of(result, name) for name in _SPANS], 1)
    return first_tensor(result)


def check_one_head(model: nn.Module, result: object) -> None:
    """Raise if `head_of` would take only a part of the model's answer."""
    if type(result) is tuple and "ForQuestionAnswering" in type(unwrapped(model)).__name__:
        raise ValueError("A tuple does not say which logits are which. Pass return_dict=True.")
    names = _names(result)
    scores = [name for name in names if name.endswith("_logits")]
    has_logits = field_of(result, "logits") is not None
    has_several = not has_logits and len(scores) > 1 and scores[0] == names[0] and scores != _SPANS
    if has_several or any(map(_SHAPES.search, names)):
        raise ValueError(
            f"The model has several heads, among {listing(names)}, and no one loss suits them "
            f'all. Choose one with its loss, as in output=lambda o: o["{names[0]}"], loss="mse", '
            "or let output= join them into one tensor."
        )


def check_no_loss(result: object) -> None:
    """Raise if `head_of` would take what looks like a training loss."""
    if not first_tensor(result).ndim and any(other.ndim for other in tensors_in(result)):
        raise ValueError(
            "The model returns a single number first, which may be its training loss. Say which "
            "item counts, as in output=lambda o: o[1]."
        )


def _names(result: object) -> list[str]:
    """Return those of the tensors of a Hugging Face output, or of any that has `logits`."""
    if not (hasattr(result, "to_tuple") or field_of(result, "logits") is not None):
        return []
    keys = result if isinstance(result, Mapping) else getattr(result, "_fields", dir(result))
    named = (key for key in map(str, keys) if "loss" not in key)
    return [name for name in named if isinstance(field_of(result, name), Tensor)]


def default_loss(model: nn.Module, result: object, values: Tensor) -> str:
    """Return the name of the loss for values that were taken from a model's result."""
    logits = field_of(result, _SPANS[0] if has_spans(result) else "logits")
    if not isinstance(logits, Tensor) or not logits.ndim:
        return "mse"
    dim = class_dim(model, result, logits)
    if not _are_logits(values, logits, dim):
        return "mse"
    kind = type(result)
    is_known = has_spans(result) or _OF_CLASSES.search(kind.__name__)
    if kind.__module__.startswith("transformers.") and not is_known:
        raise ValueError(
            f'Cannot tell what the logits of a {kind.__name__} are. Pass loss="kl" if a softmax '
            'follows them, loss="binary_kl" if a sigmoid does, and else loss="mse".'
        )
    configs = (getattr(module, "config", None) for _, module in walk(model))
    problem = next(filter(None, (getattr(c, "problem_type", None) for c in configs)), "")
    if logits.ndim <= 2 and not has_spans(result) and problem in _BY_PROBLEM:
        return _BY_PROBLEM[problem]
    return "kl" if logits.shape[dim] > 1 else "mse"


def _are_logits(values: Tensor, logits: Tensor, dim: int) -> bool:
    """Whether what `output=` made still has all of the classes, and no probabilities."""
    if values is logits:
        return True
    if values.ndim < (logits.ndim if dim == 1 else min(logits.ndim, 2)) or values.is_complex():
        return False
    has_classes = logits.shape[dim] in (values.shape[dim], values.shape[-1])
    return has_classes and (_within_unit(logits) or not _within_unit(values))


def _within_unit(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def class_dim(model: nn.Module, result: object, logits: Tensor) -> int:
    """Return 1 for logits shaped (batch, classes, ...), and -1 for those shaped (..., classes).

    There are as many classes as the model's last layer has outputs.
    """
    if logits.ndim < 3 or has_spans(result):
        return -1
    layers = [(layer, width) for _, layer in walk(model) if (width := _outputs(layer))]
    head, classes = layers[-1] if layers else (None, None)
    second, last = logits.shape[1], logits.shape[-1]
    channels = {width for layer, width in layers if isinstance(layer, Convolution)}
    is_as_made = isinstance(head, Convolution) and any(logits is x for x in tensors_in(result))
    fits_second = second == classes and (last != classes or is_as_made)
    if logits.ndim == 3:  # A sequence's length may equal a layer's width by chance.
        return 1 if fits_second and last not in matrix_widths(model) else -1
    if fits_second:
        return 1
    if second not in channels or last == classes != second:
        return -1
    raise ValueError(
        f"Cannot tell which dimension of logits shaped {tuple(logits.shape)} holds the classes. "
        "Pass an output= that gives (batch, positions, classes), such as "
        'lambda y: y.flatten(2).transpose(1, 2), with loss="kl".'
    )


def _outputs(layer: Any) -> int | None:
    if isinstance(layer, Convolution):
        return layer.out_channels
    return layer.nf if is_conv1d(layer) else getattr(layer, "out_features", None)


def matrix_widths(model: nn.Module) -> set[int]:
    """Return the sizes that a last dimension may have if it holds features, and no positions."""
    return {size for weight in model.parameters() if weight.ndim == 2 for size in weight.shape}
