"""What `fit_noise` returns."""

from dataclasses import dataclass, field

import numpy as np

from noisytorch._display import Table, Tabular
from noisytorch.fitting.misfits import Curve
from noisytorch.noise.law import NoiseLaw
from noisytorch.noise.laws.gaussian import Noise
from noisytorch.noise.laws.mismatch import Mismatch
from noisytorch.running.reports import (
    Axes,
    Figure,
    new_figure,
)


@dataclass(frozen=True, repr=False)
class NoiseFit(Tabular):
    """Noise levels fitted from measurements. It prints as a table.

    Attributes:
        noise: The best fit. Where two kinds look the same in the data, what they share goes to
            the one that comes first in `Noise`.
        intervals: The lowest and highest level of each kind, in the units of `noise`, and of any
            correlation time.
        confidence: The chance that all four intervals hold the true levels at once.
        confounded: The pairs of kinds that these data cannot tell apart.
        misfits: One sentence for each way in which the data depart from the noise model.
        notes: The misfits and the confounded kinds, with what to measure next.
        mismatch: The stds of the neurons' gains and offsets. It is None unless there are three or
            more levels, at each of which all neurons got the same signal.
    """

    noise: Noise
    intervals: dict[str, tuple[float, float]]
    confidence: float
    confounded: tuple[tuple[str, str], ...]
    misfits: tuple[str, ...]
    notes: tuple[str, ...]
    mismatch: Mismatch | None
    _measured: NoiseLaw | None = field(compare=False)
    _is_after: bool = field(compare=False)
    _curves: list[Curve] = field(compare=False)
    _unit: float = field(compare=False)

    def law(self, chips: str = "many") -> NoiseLaw:
        """Return `noise` and the mismatch as one law, in the order that the data show.

        Args:
            chips: "many" gives each chip new gains and offsets, with the measured stds. "one" has
                the measured ones themselves, for a layer of as many neurons.
        """
        if chips not in ("one", "many"):
            raise ValueError(f'chips must be "one" or "many", but is {chips!r}.')
        if (fixed := self.mismatch if chips == "many" else self._measured) is None:
            raise ValueError(
                "These data show no gains and offsets. Measure three or more levels, with the same "
                "signal at all neurons, or use fit.noise alone."
            )
        return self.noise + fixed if self._is_after else fixed + self.noise

    def table(self) -> Table:
        rows = [("kind", "std", f"{100 * self.confidence:g}% interval, all four at once")]
        for kind, (low, high) in self.intervals.items():
            rows.append((kind, f"{getattr(self.noise, kind):.4g}", f"{low:.4g} to {high:.4g}"))
        unit = "The additive levels are fractions of the full scale." * self.noise.relative
        fixed = ""
        if (found := self.mismatch) is not None:
            fixed = f"Fixed gains have a std of {found.gain:.2g}, and offsets {found.offset:.2g}."
        return Table("", rows, [fixed, unit, *self.notes])

    def plot(self) -> Figure:
        """Draw the measured stds, with 95% error bars, over the fitted ones; return the figure."""
        figure, panels = new_figure((4.5 * len(self._curves), 3.4), len(self._curves))
        for panel, curve in zip(panels, self._curves, strict=True):
            _draw(panel, curve, self._unit)
        if self.misfits:
            figure.suptitle("The noise model does not fit these data", color="C3")
        return figure


def _draw(panel: Axes, curve: Curve, unit: float) -> None:
    from scipy.special import chdtri

    signal, std = unit * curve.signal, unit * np.sqrt(curve.observed)
    low, high = (std * np.sqrt(curve.freedom / chdtri(curve.freedom, p)) for p in (0.025, 0.975))
    order = signal.argsort()
    panel.plot(signal[order], unit * np.sqrt(curve.expected[order]), "k_-", label="fitted")
    panel.errorbar(signal, std, [std - low, high - std], fmt="o", markersize=4, label="measured")
    panel.set(xlabel="mean output", ylabel=f"std of {curve.name}", ylim=(0, None))
    panel.legend(frameon=False)
