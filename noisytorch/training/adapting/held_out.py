"""Split a user's batches into an endless stream to train on, and a few that training never sees."""

import itertools
import operator
from collections.abc import Iterator, Sized
from typing import Any

from torch import Tensor, nn

from noisytorch._compat import tree_leaves, tree_map_only
from noisytorch.running.batches import as_batches
from noisytorch.running.inputs import Arguments, as_arguments

_MOST_HELD, _SHARE = 4, 5  # Up to four batches are held out, and about one in five.


def split_batches(
    model: nn.Module, batches: Any, held_out: Any, steps: int
) -> tuple[Iterator[Arguments], list[Arguments]]:
    """Return the stream and the held-out batches, which are the first unless some are given."""

    def read(source: Any) -> Iterator[Arguments]:
        return (as_arguments(model, batch) for batch in as_batches(model, source)[1])

    if held_out is not None:
        held = list(read(held_out))
        if isinstance(batches, Iterator):
            return itertools.cycle(read(batches)), held
        return itertools.chain.from_iterable(map(read, itertools.repeat(batches))), held
    rest = read(batches)
    first = list(itertools.islice(rest, _MOST_HELD * _SHARE))
    first = _cut(first[0]) if len(first) == 1 else first
    count = max(1, len(first) // _SHARE)
    stream = itertools.chain(first[count:], rest)
    # Reading a shuffled loader again would bring the held-out samples back, so batches are kept.
    is_long = len(first) == _MOST_HELD * _SHARE and (_length(batches) or 0) >= steps + count
    return stream if is_long else itertools.cycle(stream), first[:count]


def _length(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A loader over a stream.
        return None


def _cut(batch: Arguments) -> list[Arguments]:
    tensors = [t for t in tree_leaves(tuple(batch)) if isinstance(t, Tensor)]
    sizes = {len(t) if t.ndim > 1 else 0 for t in tensors}
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        raise ValueError(
            "adapt has one batch, and cannot hold out a part of it. Give it several batches, or "
            "other inputs as held_out=."
        )
    count = max(1, size // _SHARE)
    parts = (operator.itemgetter(rows) for rows in (slice(count), slice(count, None)))
    return [Arguments(*tree_map_only(Tensor, part, tuple(batch))) for part in parts]
