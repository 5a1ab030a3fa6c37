"""Rough costs of each method, for choosing among them.

They are counted from one traced pass and not timed, so that a seed fixes the choice and the result.
The unit is about a second of one CPU core.
"""

from collections.abc import Callable, Sequence

from noisytorch.snr.exact.network import Call
from noisytorch.snr.exact.variance import LinearNetwork
from noisytorch.snr.sampler import Sampler

_MULTIPLICATION = 3e-11
_ELEMENT = 0.7e-9  # For each one that an operation writes.
_KERNEL_NOISE = 1.5e-9  # For each element, as are the next two.
_PLAIN_NOISE = 5e-9
_MOMENTS = 1e-9
_MATRIX_ENTRY = 11e-9  # For each one that a step of the exact method moves.
_OPERATION = 12e-6  # Dispatch under vmap.
_SITE_CALL = 40e-6
_PREPARATION = 8  # Times the dispatch of one pass.
_BACKWARD_CALL = 2e-4
# Elements that autograd keeps for a batch of passes. Each batch reads all the weights, so a model
# with many weights repays a large one.
_KEPT_PER_BATCH = (2**24, 2**26)
_KEPT_BY_STEPS = 2**27  # Each batch pays for every step in Python.


class Costs:
    """The costs of one sampler.

    Attributes:
        pairs_per_batch: How many pairs of passes with supplied draws fit in memory at a time.
    """

    def __init__(self, sampler: Sampler) -> None:
        paths = sampler.paths
        # Randomness that the trace cannot follow, such as NumPy's, leaves no elements counted.
        work = paths.multiplications * _MULTIPLICATION + max(paths.elements, 1) * _ELEMENT
        self._overhead = paths.operations * _OPERATION + paths.calls * _SITE_CALL
        self._sample = work + paths.noisy_elements * _KERNEL_NOISE + self._overhead / sampler.batch
        self._sample += sampler.clean.numel() * _MOMENTS
        self._supplied = work + (paths.noisy_elements + paths.draws) * _PLAIN_NOISE
        kept = 2 * (paths.elements + 2 * (paths.noisy_elements + paths.draws))
        room = min(max(2 * sampler.weight_count, _KEPT_PER_BATCH[0]), _KEPT_PER_BATCH[1])
        room = _KEPT_BY_STEPS if paths.is_stepped else room
        self.pairs_per_batch = max(1, room // max(kept, 1))

    def sampling(self, rtol: float, kurtosis: float = 3.0) -> float:
        """Of sampling until the std is known to `rtol`."""
        return self._overhead + self._sample * (kurtosis - 1) / (4 * rtol**2)

    def sampled(self, passes: int) -> float:
        """Of a whole prediction that took this many samples, with the passes that prepare it."""
        return _PREPARATION * self._overhead + self._sample * passes

    def affordable(self, effort: float, cost: Callable[[int], float]) -> int:
        """Return how many items fit in `effort`, or are nearly free beside the fixed cost."""
        each = (cost(1001) - cost(1)) / 1000
        return int(max(effort - cost(0), cost(0) / 2) / each)

    def supplied(self, passes: int, directions: int = 1, turns: int = 1) -> float:
        """Of passes on given draws, each in this many directions, and in this many turns."""
        batches = turns + passes / (2 * self.pairs_per_batch)
        dispatch = batches * 4 * self._overhead * min(directions, 3)
        return passes * directions * self._supplied + dispatch

    def pairs(self, count: int, groups: int, outputs: int) -> float:
        """Of the gradient method, with this many outputs in each group."""
        return self.supplied(2 * count + 2, 1 + outputs + (groups > 1))

    def reading(self, calls: Sequence[Call], groups: int) -> float:
        """Of finding the matrices of a linear model."""
        cost = 0.0
        for call in calls:
            width, read = call.width(groups), sum(feeder.width(groups) for feeder in call.feeders)
            rows = width + 2 * groups
            cost += _BACKWARD_CALL + rows * read * (width * _MULTIPLICATION + 4 * _ELEMENT)
        return cost

    def least_sweeping(self, calls: int, largest: int) -> float:
        """A low guess of `sweeping` from the largest matrix alone, before any is read."""
        return calls * largest * _MATRIX_ENTRY / 4

    def sweeping(self, network: LinearNetwork) -> float:
        """Of carrying moments through those matrices, in double precision."""
        multiplications, entries = network.work()
        return 2 * multiplications * _MULTIPLICATION + entries * _MATRIX_ENTRY
