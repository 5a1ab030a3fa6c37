"""The settings of a site."""

import functools
import operator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noisytorch._compat import can_read
from noisytorch.noise.law import NEEDS_FULL_SCALE, NoiseLaw
from noisytorch.noise.law_stage import Redundancy
from noisytorch.noise.laws.gaussian import Noise
from noisytorch.noise.signal_range import Range
from noisytorch.sources.chip import Chip
from noisytorch.sources.learned import factor_of
from noisytorch.sources.site.response import Response
from noisytorch.sources.source import Interceptor


class SiteState(NamedTuple):
    """The settings of a site.

    Attributes:
        fixed_range: Whether the user set the range, so that calibration leaves it.
        missed_calibration: Whether the site should have a range, but has seen no signal.
        planned_bits: The width of its converter, while it has no range to hold that.
        waits_for_range: Whether the site lets its signal through until it has such a range.
        follows_peak: True inside `following_peaks`.
        learned: From `range_parameters`: the logarithm of a factor on `range` and on the level of
            the pilots.
        chip: The one that the law's fixed draws belong to, if it has any.
        stream: The site's place on that chip.
        response: What the noise pass reads, or None while the site lacks a range that it needs.
        made_from: The settings that gave that response.
    """

    noise: NoiseLaw
    range: Range | None = None
    redundancy: Redundancy = Redundancy()
    fixed_range: bool = False
    missed_calibration: bool = False
    planned_bits: int | None = None
    waits_for_range: bool = False
    follows_peak: bool = False
    learned: nn.Parameter | None = None
    chip: Chip | None = None
    stream: int = 0
    scale: float = 1.0
    silent: bool = False
    interceptor: Interceptor | None = None
    response: Response | None = None
    made_from: tuple[object, ...] = ()

    def lacks_range(self) -> bool:
        """Whether the site needs a range, and has none."""
        return self.range is None and (self.noise.needs_full_scale or self.missed_calibration)

    @property
    def bits(self) -> int | None:
        """The width of the converter."""
        return self.planned_bits if self.range is None else self.range.bits

    def with_law(self, noise: NoiseLaw) -> "SiteState":
        """Return the settings with another law, and with a chip if that needs one."""
        if not any(ask.per == "chip" for ask in noise.asks):
            return self._replace(noise=noise, chip=None)
        if self.chip is not None:
            return self._replace(noise=noise)
        return self._replace(noise=noise, chip=(chip := Chip()), stream=chip.new_stream())

    def start_step(self) -> None:
        """In training, move on from a chip that has served its step."""
        if self.chip is not None and not self.silent:
            self.chip.start_step()

    @property
    def is_range_chosen(self) -> bool:
        """Whether the user or training has chosen the range, so that calibration leaves it."""
        return self.fixed_range or (self.learned is not None and self.range is not None)

    @property
    def trained_range(self) -> Tensor | None:
        """The parameter of the range, if it asks for a gradient."""
        return self.learned if self.learned is not None and self.learned.requires_grad else None

    def can_settle(self, signal: Tensor) -> bool:
        """Whether a pass on this signal may call `settled`, which then waits for no GPU."""
        return self.learned is None or (can_read(signal) and self.learned.is_cpu)

    def restarted(self) -> "SiteState":
        """Make a learned range the new start. Its parameter is set to 0, and stays in use."""
        if (learned := self.learned) is None:
            return self
        now = self.settled()
        learned.data.zero_()
        return now._replace(learned=learned)

    def frozen(self) -> "SiteState":
        """Return the settings with the present range, and no parameter for it."""
        return self.settled()._replace(learned=None)

    def calibrated(self, full_scale: float | None, bits: int | None) -> "SiteState":
        """Return the settings with a full scale from calibration, or None if that saw nothing.

        Pilots keep their place within the range.
        """
        if not (scale := full_scale or (self.range and self.range.full_scale)):
            return self._replace(missed_calibration=True, planned_bits=bits)
        new, redundancy = Range(scale, bits), self.redundancy
        if level := redundancy.pilot_level:
            share = max(-1.0, min(level / (self.range or new).full_scale, 1.0))
            redundancy = replace(redundancy, pilot_level=share * new.full_scale)
        return self._replace(
            range=new,
            redundancy=redundancy,
            fixed_range=self.fixed_range and full_scale is None,
            missed_calibration=False,
            planned_bits=None,
        )

    def settled(self) -> "SiteState":
        """Return the settings with a learned range as plain numbers. This waits for a GPU."""
        if self.learned is None or self.range is None:
            return self
        factor, more = factor_of(self.learned.item()), self.redundancy
        if more.pilot_level:
            more = replace(more, pilot_level=more.pilot_level * factor)
        now = Range(self.range.full_scale * factor, self.range.bits)
        return finish(self._replace(range=now, redundancy=more, learned=None))


def finish(state: SiteState) -> SiteState:
    """Fill in the response."""
    if state.lacks_range():
        return state._replace(
            response=_NO_RESPONSE if state.waits_for_range else None, made_from=()
        )
    settings = state.noise, state.scale, state.range, state.redundancy
    if torch.compiler.is_compiling():
        return state._replace(response=_response(*settings), made_from=())
    if state.made_from and all(map(operator.is_, settings, state.made_from)):
        return state  # Most blocks change none of these.
    make = _known_response if type(state.noise) is Noise else _response
    return state._replace(response=make(*settings), made_from=settings)


def _response(
    law: NoiseLaw, scale: float, signal_range: Range | None, more: Redundancy
) -> Response:
    return Response(law if scale == 1 else law.scaled(scale), signal_range, more)


_known_response = functools.lru_cache(maxsize=4096)(_response)
_NO_RESPONSE = _response(Noise(), 1.0, None, Redundancy())


def required_response(state: SiteState) -> Response:
    """Return the response, or raise if the site lacks a range."""
    if state.response is not None:
        return state.response
    if state.missed_calibration:
        raise RuntimeError(
            "This site has no full scale, as it never ran during calibrate. Calibrate with "
            "batches that reach it, or give it one with site.range = nt.Range(...)."
        )
    raise RuntimeError(NEEDS_FULL_SCALE)
