"""Cells with Gaussian errors, of which some are dead."""

import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import torch
from torch import Tensor

from noisytorch._checks import check_flag, check_level
from noisytorch._display import without_defaults
from noisytorch._launcher import kernels_on
from noisytorch.convert.layers.matrix import Matrix, Read
from noisytorch.devices.cells.model import CellDraw, CellModel, Seconds
from noisytorch.sources.chip import CellNormals, Streams


@dataclass(frozen=True, repr=False)
class WeightNoise(CellModel):
    """Cells with Gaussian errors, of which some are dead. They do not drift.

    The error of a complex weight is circular, and its std is sqrt(E|error|^2).

    Attributes:
        programming: Std of the error that is fixed for a chip, as a fraction of max|W|.
        read: Std of the error that is fresh for each read, as a fraction of max|W|.
        stuck: The share of a chip's cells that are held at zero.
        stuck_high: The share that are held at max|W|, with the sign of their weight.
        drift_compensation: As for any `CellModel`.
    """

    programming: float = 0.0
    read: float = 0.0
    stuck: float = 0.0
    stuck_high: float = 0.0
    drift_compensation: bool = field(default=False, kw_only=True)

    traces_age = is_elementwise = True
    _thresholds = -math.inf, math.inf  # A cell is stuck if its standard normal lies outside.

    def __post_init__(self) -> None:
        for name in ("programming", "read", "stuck", "stuck_high"):
            object.__setattr__(self, name, check_level(name, getattr(self, name)))
        compensates = check_flag("drift_compensation", self.drift_compensation)
        object.__setattr__(self, "drift_compensation", compensates)
        if (share := self.stuck + self.stuck_high) > 1:
            raise ValueError(
                f"stuck is a share of the cells, from 0 to 1 with stuck_high, but is {share}."
            )
        ends = {0.0: -math.inf, 1.0: math.inf}
        low, high = (ends.get(p) or NormalDist().inv_cdf(p) for p in (self.stuck, self.stuck_high))
        object.__setattr__(self, "_thresholds", (low, -high))

    def apply(self, weight: Tensor, age: float, draw: CellDraw) -> Tensor:
        held = weight
        if self.programming:
            held = held.add(draw("programming"), alpha=self.programming)
        if self.stuck_high:
            held = torch.where(draw("stuck") > self._thresholds[1], _top(weight), held)
        if self.stuck:
            held = held.masked_fill(draw("stuck") < self._thresholds[0], 0.0)
        return held + self.read * draw("read", per="read") if self.read else held

    def scaled(self, factor: float) -> "WeightNoise":
        """Return this model with each of its settings multiplied by `factor`."""
        factor = check_level("factor", factor)
        share = min(factor, 1 / (self.stuck + self.stuck_high or 1e-300))
        stuck = min(share * self.stuck, 1.0)
        return replace(
            self,
            programming=factor * self.programming,
            read=factor * self.read,
            stuck=stuck,
            stuck_high=min(share * self.stuck_high, 1 - stuck),
        )

    def for_parts(self) -> "WeightNoise":
        return replace(self, programming=self.programming / 2**0.5, read=self.read / 2**0.5)

    @property
    def is_zero(self) -> bool:
        return not (self.programming or self.read or self.stuck or self.stuck_high)

    def matrix(self, weight: Tensor, peak: Tensor, age: Seconds, normals: CellNormals) -> Matrix:
        def draw(kind: str, device: int = 0, *, per: str = "chip") -> Tensor:
            return weight.new_zeros(()) if per == "read" else normals(kind, device, per)

        return self._with_reads(self.store(weight, peak, 0.0, draw), peak)

    def fused_matrix(self, weight: Tensor, peak: float, age: float, streams: Streams) -> Matrix:
        settings = self.programming * peak, peak, *self._thresholds
        errors, stuck = streams("programming", 0, "chip"), streams("stuck", 0, "chip")
        out = kernels_on(weight).store_cells(weight, settings, errors, stuck)
        return self._with_reads(out, out.new_full((), peak)) if self.read else Matrix(out)

    def smoothed(self, weight: Tensor, peak: Tensor, age: Seconds, normals: CellNormals) -> Matrix:
        jumps = (self.stuck, weight), (self.stuck_high, peak * _top(weight) - weight)
        for side, (share, jump) in enumerate(jumps):
            if spread := math.sqrt(share * (1 - share)):
                weight = weight + spread * jump * normals("stuck", side, "chip")
        return replace(self, stuck=0.0, stuck_high=0.0).matrix(weight, peak, age, normals)

    def _with_reads(self, values: Tensor, peak: Tensor) -> Matrix:
        """One spread for all cells spares a second product."""
        return Matrix(values, (Read("read", self.read * peak),) if self.read else ())

    def __repr__(self) -> str:
        return without_defaults(self)


def _top(weight: Tensor) -> Tensor:
    return 1 - 2 * (weight < 0).to(weight.dtype)
