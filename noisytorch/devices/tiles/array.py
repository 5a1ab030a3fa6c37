"""The matrices of one layer, on tiles."""

import contextlib
import zlib
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noisytorch._compat import Vmap, eager_when_compiling, is_bare, sole_vmap
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.convert.layers.pieces import Piece
from noisytorch.convert.layers.tiled import TiledMatrix, unfolded
from noisytorch.devices.array import ChipArray, real_values
from noisytorch.devices.tiles.crossbar import Crossbar
from noisytorch.devices.tiles.fused import fits_kernel, read_fused
from noisytorch.devices.tiles.fused_gradient import has_fused_gradient, read_with_gradient
from noisytorch.devices.tiles.held import Tiles
from noisytorch.devices.tiles.mapping import centre_bias, mapped_weights
from noisytorch.devices.tiles.programming import Setup, program_tiles
from noisytorch.devices.tiles.reading import read_tiles
from noisytorch.noise.chip import Chip, ChipDraws
from noisytorch.noise.draws import White
from noisytorch.noise.learned import unit_factor
from noisytorch.noise.precision import check_resolved
from noisytorch.noise.response import Knob
from noisytorch.noise.source import Interceptor
from noisytorch.noise.timeline import Timeline

Key = tuple[str, Piece]  # The name of a stored tensor, and a matrix within it.
_PLAIN = Setup()


class TileState(NamedTuple):
    """The settings of a layer's tiles.

    Attributes:
        setups: Those of each matrix that calibration saw. The table is replaced, and never edited.
        digital: Whether the layer has been taken off its tiles.
        scaled: `crossbar` with the scale applied.
    """

    crossbar: Crossbar
    setups: dict[Key, Setup]
    digital: bool = False
    scale: float = 1.0
    silent: bool = False
    interceptor: Interceptor | None = None
    scaled: Any = None

    def made_digital(self) -> "TileState":
        """Return the settings of an exact layer."""
        return self._replace(digital=True)

    def settled(self) -> "TileState":
        """Return the settings with learned ranges as plain numbers. This waits for a GPU."""
        if all(setup.learned is None for setup in self.setups.values()):
            return self
        return self._replace(setups={key: setup.settled() for key, setup in self.setups.items()})


def _finish(state: TileState) -> TileState:
    crossbar = state.crossbar
    return state._replace(scaled=crossbar if state.scale == 1 else crossbar.scaled(state.scale))


class TileArray(ChipArray):
    """Runs a layer's products on tiles. An interceptor gets each signal with its `Placed`."""

    state: Timeline[TileState]
    is_tiled = True

    def __init__(self, crossbar: Crossbar, chip: Chip, streams: dict[str, int]) -> None:
        super().__init__(chip, streams)
        self.state = Timeline(TileState(crossbar, {}), _finish)

    @property
    def crossbar(self) -> Crossbar:
        """The design of the tiles, with any `scaled_noise`."""
        return self.state.get().scaled

    @property
    def cells(self) -> Any:
        return self.crossbar.cells

    @property
    def noisy(self) -> bool:
        return not (self.state.get().digital or self.crossbar.is_ideal)

    @property
    def idle(self) -> bool:
        state = self.state.get()
        return state.silent or state.digital

    @property
    def used(self) -> list[Key]:
        """The matrices that calibration or a later call has used."""
        return list(self.state.get().setups | self._cache)

    def forget(self) -> None:
        self.state.assign(setups={})

    @eager_when_compiling
    def load(self, weight: Tensor, name: str, training: bool) -> Matrix | TiledMatrix:
        """Return a matrix that offers products. The gradient passes straight to `weight`."""
        state = self.state.get()
        if state.silent or state.digital or not weight.numel():
            return Matrix(weight)
        weight, placed = real_values(weight), {}
        if training and state.interceptor is None:
            self.chip.start_step()

        def multiply(piece: Piece, *operands: Any) -> Tensor:
            if piece not in placed:  # A recurrence reads the same tiles at each step.
                placed[piece] = Placed(self, name, piece, weight, state, training)
            return placed[piece].multiply(*operands)

        return TiledMatrix(weight, multiply)

    def __repr__(self) -> str:
        return "digital" if self.state.get().digital else repr(self.crossbar)


class Placed:
    """One matrix of a `TileArray`, for one call. Signals are shaped (count, groups, inputs).

    Attributes:
        key: Which matrix it is.
        whole: The tensor that it lies in.
    """

    def __init__(
        self,
        array: TileArray,
        name: str,
        piece: Piece,
        whole: Tensor,
        state: TileState,
        training: bool = False,
    ) -> None:
        self.array, self.key, self.whole, self.state = array, (name, piece), whole, state
        self._view, self.shape, self._training = piece.view_of(whole), piece.shape, training
        self._kept: Tiles | None = None
        self._tracked: Tiles | None = None
        self._learned: Tensor | None = None  # Set with `_kept`, if the ranges need a gradient.

    @property
    def weight(self) -> Tensor:
        """The clean matrix, shaped (groups, outputs, inputs), in float32 or better."""
        return self._view.reshape(self.shape).to(
            torch.promote_types(self._view.dtype, torch.float32)
        )

    @property
    def setup(self) -> Setup:
        """That of this matrix, with its ranges as plain numbers."""
        return self._own_setup().settled()

    def _own_setup(self) -> Setup:
        """A matrix that calibration missed, as a rare expert, goes by its kin."""
        setups, crossbar = self.state.setups, self.state.crossbar
        if self.key in setups:
            return setups[self.key]
        if not crossbar.needs_ranges:
            return _PLAIN
        kin = [
            s for (n, piece), s in setups.items() if (n, piece.shape) == (self.key[0], self.shape)
        ]
        if not kin:
            raise RuntimeError(
                f"The matrix {self.key[0]!r} of this layer has no ranges for its tiles, as it "
                "never ran during deploy. Call deploy again, with batches that reach it."
            )
        return max(kin, key=_reach)

    def multiply(self, signal: Tensor, bias: Tensor | None, places: Tensor | None = None) -> Tensor:
        """Do the work of `TiledMatrix.multiply`."""
        groups, outputs, inputs = self.shape
        given = signal.ndim and signal.shape[-1] * (1 if places is None else places.shape[-1])
        if given != groups * inputs:
            raise RuntimeError(f"These tiles take {groups * inputs} inputs, but got {given}.")
        device, dtype, interceptor = signal.device.type, signal.dtype, self.state.interceptor
        is_cast = device != "meta" and torch.is_autocast_enabled(device)
        if interceptor is None and (passes := self._shared_by(bias)) is not None:
            with passes.stepped_out():
                return passes.wrapped(self.multiply(passes.unwrapped(signal, 0), bias, places), 0)
        is_plain = interceptor is None and not is_cast and self._is_plain(signal, bias)
        is_fused = is_plain and fits_kernel(self._held())
        if is_fused and not self._is_tracked(signal, bias):
            return read_fused(self._held(), signal, bias, places)
        signal = signal if places is None else unfolded(signal, places)
        if is_fused and has_fused_gradient(tiles := self._with_ranges(self._held())):
            tiles.packed = self._held().packed
            return read_with_gradient(
                tiles, signal, self._view, bias, self._replay, self.array.chip
            )
        if not signal.is_floating_point():
            raise TypeError(f"Tiles need a real floating-point signal, but got {dtype}.")
        dtype = torch.get_autocast_dtype(device) if is_cast and dtype != torch.float64 else dtype
        rows = signal.reshape(-1, groups, inputs)
        rows = rows.to(torch.promote_types(self._view.dtype, torch.float32))
        with torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext():
            out = self.read(rows) if interceptor is None else interceptor(self.array, rows, self)
            if dtype.itemsize < 4 and interceptor is None:
                self._check_precision(rows, out, dtype)
        out = out if bias is None else out + bias
        return out.to(dtype).reshape(*signal.shape[:-1], groups * outputs)

    def _shared_by(self, bias: Tensor | None) -> Vmap | None:
        """Return the `vmap` whose passes are all just more reads of these tiles, as in sampling."""
        if torch.is_grad_enabled() or (passes := sole_vmap()) is None or not passes.is_independent:
            return None
        tensors = (self.whole, bias, self.array.chip.state.get().key, self._own_setup().learned)
        return None if any(t is not None and passes.is_batched(t) for t in tensors) else passes

    def _is_plain(self, signal: Tensor, bias: Tensor | None) -> bool:
        if not (signal.dtype == self.whole.dtype == torch.float32 and self.whole.is_cpu):
            return False
        if bias is not None:
            fits = bias.stride() == (1,) and len(bias) == self.shape[0] * self.shape[1]
            if not (fits and bias.dtype == torch.float32 and bias.is_cpu):
                return False
        return is_bare(signal)

    def _is_tracked(self, signal: Tensor, bias: Tensor | None) -> bool:
        if not torch.is_grad_enabled():
            return False
        return (
            signal.requires_grad
            or self.whole.requires_grad
            or self._learned is not None
            or (bias is not None and bias.requires_grad)
        )

    def _replay(self, signal: Tensor, ranges: Tensor | None, key: Tensor) -> Tensor:
        """Make a fused read again in plain torch."""
        tiles = replace(self.tiles(), input_ranges=ranges)
        return read_tiles(tiles, signal.reshape(-1, *self.shape[::2]), key=key)

    def _check_precision(self, signal: Tensor, out: Tensor, dtype: torch.dtype) -> None:
        own = self.array.state.own
        is_open = self.array.is_unchecked(dtype) and self.state.scale == 1
        if (
            is_open
            and own.crossbar.is_noisy
            and check_resolved(out - self.ideal(signal), out, dtype)
        ):
            self.array.resolved = id(own), dtype

    def ideal(self, signal: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the exact product, shaped (count, groups * outputs)."""
        weight = self.weight if weight is None else weight
        if len(weight) == 1:
            return signal[:, 0] @ weight[0].T
        return (signal.transpose(0, 1) @ weight.mT).transpose(0, 1).flatten(1)

    def read(
        self, signal: Tensor, normals: White | None = None, knob: Knob | None = None
    ) -> Tensor:
        """Return the product on the present chip."""
        return read_tiles(self.tiles(), signal, normals, knob)

    def draws(self) -> ChipDraws:
        """Return those of the present chip."""
        salt = zlib.crc32(repr(tuple(self.key[1])).encode()) << 24
        return self.array.chip.draws(self.array.streams[self.key[0]], salt)

    def programmed(self, draws: ChipDraws, weight: Tensor | None = None) -> Tiles:
        """Work the tiles out from some draws. They have a gradient only for a given `weight`."""
        return self._programmed(self.setup, draws, weight)

    def _programmed(self, setup: Setup, draws: ChipDraws, weight: Tensor | None = None) -> Tiles:
        weight = self.weight.detach() if weight is None else weight
        age = self.array.chip.state.get().age
        return program_tiles(weight, self.state.scaled, setup, age.seconds, draws)

    def _held(self) -> Tiles:
        if self._kept is None:
            setup = self._own_setup()
            learned = setup.learned
            is_read = learned is None or (is_bare(learned) and is_bare(self.whole))
            setup = setup.settled() if is_read else setup
            self._kept = self.array.kept(
                self._view,
                self.key,
                (self.state.scaled, setup),
                self._training,
                lambda: self._programmed(setup, self.draws()),
            )
            if learned is not None and not is_read:  # No pass waits for a GPU.
                self._kept = self._kept.stretched(learned.exp())
            elif learned is not None and learned.requires_grad:
                self._learned = learned
        return self._kept

    def _with_ranges(self, tiles: Tiles) -> Tiles:
        if self._learned is None or not torch.is_grad_enabled():
            return tiles
        return tiles.stretched(unit_factor(self._learned))

    def tiles(self) -> Tiles:
        """Return those of the present chip, with the gradients of the weight and the ranges."""
        if is_bare(self.whole) and not (torch.is_grad_enabled() and self.whole.requires_grad):
            return self._with_ranges(self._held())
        self._tracked = self._tracked or self._with_ranges(self._with_gradient(self._held()))
        return self._tracked

    def _with_gradient(self, tiles: Tiles) -> Tiles:
        weight, grid = self.weight, tiles.grid
        values, scales = (x.unflatten(1, (grid.depth, -1)) for x in (tiles.values, tiles.scales))
        laid = mapped_weights(weight, tiles.mapping, grid)[:, None].expand_as(values)
        values = self.array.with_gradient(laid, values, 1 / scales.sum(1, keepdim=True))
        return replace(tiles, values=values.flatten(1, 2), bias=centre_bias(weight, tiles.mapping))


def _reach(setup: Setup) -> tuple[bool, float]:
    """Rank setups by how well they would serve other inputs: no mapping, and then wide ranges."""
    widest = setup.output_range if setup.input_ranges is None else setup.input_ranges.max()
    return setup.mapping is None, float(widest or 0)
