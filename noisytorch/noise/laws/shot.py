"""The noise of counting photons."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from noisytorch._checks import as_float, check_flag, check_level
from noisytorch._display import without_defaults
from noisytorch.noise.error_model import safe_root
from noisytorch.noise.law import Draw, FullScale, NoiseLaw, Spread, TileView
from noisytorch.noise.laws.counting import counted

_DIMMEST = 0.5  # Photons, below which the gradient takes the noise's size as constant.


@dataclass(frozen=True, repr=False)
class ShotNoise(NoiseLaw):
    """A detector emits its Poisson count of photons, divided by `photons`.

    A signed signal is a balanced detector, which subtracts the count of a second rail. On a tile
    both rails carry light, so the variance is the sum of |w||u| over `photons`.

    The gradient has a mean of 1. From half a photon on, it also sees the noise grow with the light.

    Attributes:
        photons: The mean count at a signal of 1. On a tile, that is for one MAC of a full-scale
            input and weight.
        relative: Read `photons` as the count at the site's full scale, which `calibrate` sets.
    """

    photons: float
    relative: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (photons := as_float("photons", self.photons)) > 0:
            raise ValueError(f"photons must be above 0, but is {photons}.")
        vars(self).update(photons=photons, relative=check_flag("relative", self.relative))

    def apply(self, signal: Tensor, draw: Draw) -> Tensor:
        if signal.is_complex():
            raise TypeError(
                "ShotNoise counts detected light, but the signal is a complex field. Put the site "
                "after the detection, z.abs() ** 2."
            )
        if self.is_zero:
            return signal
        if not self.relative:
            return self._detected(signal, draw)
        if draw.on_tile:
            raise ValueError(
                "On a tile, photons are counted for each MAC and not for the full scale. Use "
                "ShotNoise(photons) without relative=True."
            )
        return draw.full_scale * self._detected(signal / draw.full_scale, draw)

    def _detected(self, signal: Tensor, draw: Draw) -> Tensor:
        mean, normals = signal.detach(), draw("shot")
        if draw.on_tile:
            light = draw.magnitude.maximum(signal.abs())
            dark = (light.detach() - mean) / 2
            out = counted(mean + dark, normals.detach(), self.photons)
            out = out - counted(dark, draw("shot", 1).detach(), self.photons)
        else:
            out = counted(mean, normals.detach(), self.photons)
        if not torch.is_grad_enabled() or not (signal.requires_grad or normals.requires_grad):
            return out
        light = light if draw.on_tile else signal.abs()
        spread = light.clamp(min=_DIMMEST / self.photons).sqrt()
        smooth = signal + (out - mean) / spread.detach() * spread
        if normals.requires_grad:
            smooth = smooth + safe_root(light / self.photons) * (normals - normals.detach())
        return out + (smooth - smooth.detach())

    def spreads(
        self, signal: Tensor, full_scale: FullScale, tile: TileView | None = None
    ) -> list[Spread]:
        light = signal.abs() if tile is None else tile.magnitude()
        light = light * full_scale if self.relative and full_scale is not None else light
        return [Spread("shot", False, self.photons**-0.5, safe_root(light))]

    @property
    def is_zero(self) -> bool:
        return self.photons == math.inf

    @property
    def light(self) -> float:
        return 0.0 if self.is_zero else self.photons

    def light_within(self, full_scale: float | None) -> float:
        return self.light / full_scale if self.relative and full_scale else self.light

    def with_light(self, factor: float) -> "ShotNoise":
        return replace(self, photons=self.photons * factor)

    def scaled(self, factor: float) -> "ShotNoise":
        """Return the detector whose std is `factor` times this one's."""
        square = check_level("factor", factor) ** 2
        return self.with_light(1 / square if square else math.inf)

    def __repr__(self) -> str:
        return without_defaults(self)
