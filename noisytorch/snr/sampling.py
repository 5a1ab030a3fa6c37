"""Sample until each output's std is known well enough, or that of all of them together."""

import math

import torch
from torch import Tensor

from noisytorch.noise.tensors import as_double
from noisytorch.snr.moments import Moments, difference, relative_error

MARGIN = 1.1  # On the passes that seem to be needed.
SILENT_PASSES = 1250  # An output must stay constant for this many before sampling stops.
_PATIENCE = 64  # With rare events, a sum stops at this many times the passes that would usually do.


class EachOutput(Moments):
    """Moments that say how many samples they want."""

    def __init__(self, rtol: float, outputs: int = 1) -> None:
        super().__init__()
        # The errors are estimates too, and the worst of many outputs' comes out high.
        self.rtol, self._margin = rtol, MARGIN + 5 * rtol * math.sqrt(2 * math.log(outputs or 1))

    def error(self) -> float:
        """Return the largest relative standard error. More passes would not mend a NaN."""
        errors = relative_error(self).nan_to_num(0)
        return float(errors.max()) if errors.numel() else 0.0

    def wanted(self) -> int:
        """Return the number of samples to have next, which is `count` once they are enough."""
        if not self.count:
            return max(256, math.ceil(self._margin / (2 * self.rtol**2)))
        least = max(self.count, 0 if self.std.all() else SILENT_PASSES)
        growth = min(MARGIN * (self.error() / self.rtol) ** 2, 2)
        return max(least, math.ceil(self.count * growth)) if growth > MARGIN else least


class AllOutputs(EachOutput):
    """The same for the summed variance, over this many independent groups of outputs."""

    def __init__(self, rtol: float, groups: int) -> None:
        super().__init__(rtol)
        self._first = max(16, math.ceil(1 / (2 * rtol**2 * groups)))
        self._squares: list[Tensor] = []

    def add(self, samples: Tensor) -> None:
        super().add(samples)
        distances = difference(as_double(samples), self.mean).reshape(len(samples), -1)
        self._squares.append(distances.square().sum(1))

    def error(self) -> float:
        scatter, variance = map(float, torch.std_mean(torch.cat(self._squares)))
        return scatter / (2 * variance * math.sqrt(self.count - 1)) if variance else 0.0

    def wanted(self) -> int:
        if not self.count:
            return self._first
        # An output that has not moved yet, such as a class, may just move seldom.
        error = self.error() if self.std.any() else 1.0
        growth = min(MARGIN * (error / self.rtol) ** 2, 4) if error > self.rtol else 1
        return max(self.count, min(math.ceil(self.count * growth), _PATIENCE * self._first))
