"""Shares of the variance, by site and kind."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from noisytorch.noise.tensors import as_double
from noisytorch.running.error_bars import ratio_error
from noisytorch.snr.given_draws import Term


class Budget(NamedTuple):
    """The shares, with the largest site first, and the largest standard error among them."""

    shares: dict[str, dict[str, float]]
    error: float

    @classmethod
    def of(cls, variances: Mapping[Term, float], error: float = 0.0) -> "Budget":
        """Normalise each term's variance. One below zero, or left by rounding, counts as zero."""
        least = 1e-10 * max(variances.values(), default=0.0)
        parts = {term: 0.0 if part < least else part for term, part in variances.items()}
        total = sum(parts.values())
        if not 0 < total < math.inf:
            return cls({}, 0.0)
        shares: dict[str, dict[str, float]] = {}
        for (site, kind), part in sorted(parts.items(), key=lambda item: -item[1]):
            shares.setdefault(site, {})[kind] = part / total
        reached = [(site, kinds) for site, kinds in shares.items() if any(kinds.values())]
        return cls(dict(sorted(reached, key=lambda item: -sum(item[1].values()))), error)

    @classmethod
    def estimated(cls, terms: Sequence[Term], samples: Tensor) -> "Budget":
        """Average independent estimates of each term's variance, shaped (estimates, terms)."""
        means = as_double(samples).mean(0).tolist()
        return cls.of(dict(zip(terms, means, strict=True)), share_error(samples))


def share_error(samples: Tensor) -> float:
    """Return the largest standard error of a share, from samples shaped (estimates, terms)."""
    table = as_double(samples.detach()).cpu().numpy()
    return ratio_error(table, table.sum(1)) if table.sum() > 0 else math.inf
