"""The result of every analytic function."""

from dataclasses import dataclass

import torch
from torch import Tensor

from noisytorch.analytic.arguments import as_double


@dataclass(frozen=True, eq=False)
class Moments:
    """The first two moments of a noisy output, in float64 and in the signal's units.

    Attributes:
        mean: Shaped like the output. In a linear network it is also the noise-free output.
        variance: Shaped like `mean`.
        covariance: Between the outputs of one input and time step, shaped
            (..., outputs, outputs). The closed forms have one output, and give None.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor | None = None

    @property
    def std(self) -> Tensor:
        """The standard deviation, shaped like `mean`."""
        # The square root has no gradient at 0, and would make every gradient of a batch NaN.
        silent = self.variance <= 0
        return self.variance.masked_fill(silent, 1).sqrt().masked_fill(silent, 0)

    def snr(self, baseline: Tensor | float = 0.0) -> Tensor:
        """Return the amplitude ratio |mean - baseline| / std (Semenova et al., Eq. 5 and 16).

        It is 0 where there is no signal, and infinite where there is a signal but no noise.

        Args:
            baseline: The output that counts as no signal, such as `shifting_constant()`.
        """
        signal = (self.mean - as_double("baseline", baseline)).abs()
        return signal / self.std.masked_fill(signal == 0, 1)

    def renormalized(self, transient: int = 0) -> "Moments":
        """Rescale a time series so that its mean spans 0 to 1 (Semenova et al., Eq. B13-B15).

        Args:
            transient: The number of first steps that do not count towards the range. Time is
                dimension 0. Each sequence and output is rescaled alone, and keeps all its steps.
        """
        steps = len(self.mean) if self.mean.ndim else 1
        if not 0 <= transient < steps - 1:
            raise ValueError(
                f"transient must be at least 0 and leave two of the {steps} time steps, "
                f"but is {transient}."
            )
        settled = self.mean[transient:]
        low = settled.amin(0)
        span = settled.amax(0) - low
        if (span <= 16 * torch.finfo(span.dtype).eps * low.abs()).any():
            raise ValueError(
                "The mean is constant after the transient, so it has no range to rescale to. "
                "Drive the network with an input that varies."
            )
        covariance = self.covariance
        if covariance is not None:
            covariance = covariance / (span[..., :, None] * span[..., None, :])
        return Moments((self.mean - low) / span, self.variance / span**2, covariance)
