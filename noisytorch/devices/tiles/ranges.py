"""Choose the ranges of a matrix's tiles from a sample of its inputs."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from noisytorch._interrupts import stop_if_interrupted
from noisytorch.devices.tiles.crossbar import Crossbar
from noisytorch.devices.tiles.fused import fits_kernel, read_fused
from noisytorch.devices.tiles.grid import Grid
from noisytorch.devices.tiles.mapping import Mapping, mapped_inputs, mapped_weights
from noisytorch.devices.tiles.programming import Setup, Tiles, nominal_tiles, program_tiles
from noisytorch.devices.tiles.reading import drive, read_tiles
from noisytorch.devices.tiles.samples import InputSample
from noisytorch.noise.draws import own_streams
from noisytorch.sources.chip import Chip

WORTHWHILE = 0.99  # A choice must leave at most this share of the error to replace a plainer one.
_ROUNDING = 1e-11  # Of the output's power, where errors stop counting.
_TRIAL_ROWS = 256
_FEWEST_CELLS = 2**14  # A smaller matrix is tried several times over, as one chip says little.
_STANDS_OUT = 32  # Times the mean of how strongly the loss feels a column.
_CLIPS = (3.4, 3.0, 2.7, 2.4, 2.1)
_OUTPUT_SHARES = (0.8, 0.63, 0.5, 0.35, 0.25)


def calibrated(sample: InputSample, crossbar: Crossbar, mapping: Mapping | None) -> Setup:
    """Return peak ranges or, for a matrix that is preconditioned, those with the least error."""
    return (
        peak_setup(sample, crossbar) if mapping is None else Trial(sample, crossbar, mapping).best()
    )


def peak_setup(sample: InputSample, crossbar: Crossbar, mapping: Mapping | None = None) -> Setup:
    """Return ranges at which nothing in the sample clips."""
    rows, grid, setup = sample.rows()[0], Grid.of(sample.matrix.shape, crossbar), Setup(mapping)
    if crossbar.input_scaling == "fixed":
        seen = sample.peaks[None] if mapping is None else rows
        peaks = mapped_inputs(seen, mapping and mapping.like(seen), grid).abs().amax((1, 2, 3))
        peaks = torch.where(peaks > 0, peaks, peaks.max())
        setup = replace(setup, input_ranges=torch.where(peaks > 0, peaks, 1.0).cpu())
    if crossbar.calibrates_outputs:
        weight = sample.matrix.weight.detach()
        tiles = nominal_tiles(weight, crossbar, setup, sample.matrix.draws())
        peak = max(float(drive(tiles, part.to(weight))[1].abs().max()) for part in rows.split(128))
        setup = replace(setup, output_range=peak or math.sqrt(grid.rows))
    return setup


def _tried_columns(felt: Tensor, across: int) -> tuple[Tensor, Tensor]:
    """Return one tile's worth of columns and all that stand out, with how much each counts.

    In a language model's head, a few columns carry the loss and are the first to clip.
    """
    stands_out, numbers = felt.amax(0) > _STANDS_OUT, torch.arange(felt.shape[1], device="cpu")
    columns = numbers[stands_out | (numbers % across == 0)]
    return columns, torch.where(stands_out, felt / across, felt)[:, columns]


class Trial:
    """Runs the sample through one tile of each band, and weighs the errors as the loss would.

    Attributes:
        setup: The best one so far. The ranges have been searched, but the weights not yet clipped.
        error: What it leaves.
    """

    def __init__(self, sample: InputSample, crossbar: Crossbar, mapping: Mapping | None) -> None:
        matrix, grid = sample.matrix, Grid.of(sample.matrix.shape, crossbar)
        rows, self._importance = (part.cpu() for part in sample.rows(_TRIAL_ROWS))
        columns, felt = _tried_columns(sample.felt.cpu(), grid.across)
        weight = matrix.weight.detach()[:, columns].to("cpu", torch.float32)
        grid = grid._replace(outputs=weight.shape[1], across=1, columns=weight.shape[1])
        # Each band becomes a group of its own, which keeps its error apart.
        self._repeats = max(1, min(16, _FEWEST_CELLS // weight.numel()))
        self._weight = mapped_weights(weight, mapping, grid)[:, 0].mT.repeat(self._repeats, 1, 1)
        self._signal = mapped_inputs(rows, mapping, grid)[:, 0].repeat(self._repeats, 1, 1)
        self._ideal = (self._signal @ self._weight.mT).transpose(0, 1).contiguous()
        self._signal = self._signal.transpose(0, 1).contiguous()
        self._felt = felt.repeat_interleave(grid.down, 0).repeat(self._repeats, 1)
        plain = torch.ones(self._signal.shape[1:], device="cpu")
        self._as_it_is = mapping and Mapping(0 * plain, plain, False, mapping.undoes_wires)
        self._crossbar, self._age = crossbar, matrix.array.chip.state.get().age.seconds
        self._floor = _ROUNDING * self._weighed(self._ideal)
        self.setup = peak_setup(sample, crossbar, mapping)
        self._tiles = self._programmed(None)
        self._search_ranges()

    def _programmed(self, clip: float | None) -> Tiles:
        setup = Setup(self._as_it_is, output_range=self.setup.output_range, clip=clip)
        return program_tiles(self._weight, self._crossbar, setup, self._age, Chip(0).draws(0))

    def _weighed(self, errors: Tensor) -> Tensor:
        squares = torch.tensordot(self._importance.double(), errors.double().square(), 1)
        return (squares * self._felt).sum(1).view(self._repeats, -1).mean(0)

    def _errors(self, setup: Setup, tiles: Tiles | None = None) -> Tensor:
        """Return the error of each band. All setups get the same draws."""
        stop_if_interrupted()
        ranges = setup.input_ranges
        tiles = replace(
            tiles or self._tiles,
            input_ranges=None if ranges is None else ranges.repeat(self._repeats).view(-1, 1, 1, 1),
            output_range=self._crossbar.output_range or setup.output_range,
        )
        with own_streams(0, [self._signal.device]):
            signal = self._signal
            out = (
                read_fused(tiles, signal.flatten(1))
                if fits_kernel(tiles)
                else read_tiles(tiles, signal)
            )
        return self._weighed(out.view_as(self._ideal) - self._ideal) + self._floor

    def _search_ranges(self) -> None:
        errors = self._errors(self.setup)
        if self.setup.input_ranges is not None:
            # A range above the peak keeps the outputs from clipping.
            for octaves in ((1, 2, 3, 4), range(-1, -9, -1), (0.5, -0.5), (0.25, -0.25)):
                start = self.setup.input_ranges
                for octave in octaves:
                    ranges = start * 2.0**octave
                    tried = self._errors(replace(self.setup, input_ranges=ranges))
                    if not (is_better := tried < WORTHWHILE * errors).any() and abs(octave) >= 1:
                        break
                    kept = torch.where(is_better, ranges, self.setup.input_ranges)
                    self.setup = replace(self.setup, input_ranges=kept)
                    errors = torch.where(is_better, tried, errors)
        self.error = float(errors.sum())
        if peak := self.setup.output_range:
            for share in _OUTPUT_SHARES:
                self._take_if_better(replace(self.setup, output_range=share * peak))

    def _take_if_better(self, setup: Setup, tiles: Tiles | None = None) -> float:
        if (error := float(self._errors(setup, tiles).sum())) < WORTHWHILE * self.error:
            self.setup, self.error = setup, error
        return error

    def best(self) -> Setup:
        """Also try clipping the weights, and return the best setup."""
        for clip in _CLIPS:
            error = self._take_if_better(replace(self.setup, clip=clip), self._programmed(clip))
            if error > self.error / WORTHWHILE:
                break
        return self.setup
