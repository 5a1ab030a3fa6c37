"""The weights of one layer, as a chip holds them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from noisytorch._compat import (
    bare_apply,
    inner_tensors,
    is_bare,
    is_eager,
    is_readable,
    is_selective_checkpoint,
    is_transformed,
    write_mark,
)
from noisytorch.convert.layers.layout import Layout, Use
from noisytorch.convert.layers.matrix import Matrix
from noisytorch.devices.cells.gaussian import WeightNoise
from noisytorch.devices.cells.holding import matrix_of
from noisytorch.devices.cells.model import CellModel
from noisytorch.noise.chip import Age, Chip, ChipDraws
from noisytorch.noise.precision import check_resolved
from noisytorch.noise.site_pass import SPLIT_LAYER
from noisytorch.noise.source import Interceptor, Source
from noisytorch.noise.timeline import Timeline

T = TypeVar("T")
_EXACT = WeightNoise()


class ChipArray(Source):
    """The base of the sources that hold a layer's matrices on a chip.

    Attributes:
        chip: The chip, which the layers of a model share.
        streams: For each matrix by name, its place on the chip. Tied weights share one.
        uses: For a matrix by name, how its use differs from that in a plain layer.
    """

    is_tiled = False

    def __init__(self, chip: Chip, streams: dict[str, int]) -> None:
        super().__init__()
        self.chip, self.streams = chip, streams
        self.uses: dict[str, Use] = {}
        self._cache: dict[Any, tuple[Any, ...]] = {}

    @property
    def cells(self) -> CellModel | None:
        """The model of the cells, with any `scaled_noise`."""
        raise NotImplementedError

    def fork(self) -> Self:
        twin = super().fork()
        twin.uses, twin._cache = {}, {}
        return twin

    def forget(self) -> None:
        """Drop whatever was calibrated for the matrices."""

    def kept(
        self,
        weight: Tensor,
        name: Any,
        settings: tuple[Any, ...],
        training: bool,
        make: Callable[[], T],
    ) -> T:
        """Return `make()`, or its last result if the chip, settings and weight are the same."""
        (key, age, *_, passing), may_keep = self.chip.state.get(), is_bare(weight)
        if not may_keep and torch.compiler.is_compiling():
            return make()
        if weight.is_cpu:
            if not (may_keep or all(map(is_readable, (weight, key)))):
                return make()
            chip = (key.item(), age.seconds, *map(id, settings))
        elif is_transformed(weight) or is_transformed(key):
            return make()
        else:
            may_keep, settings = is_eager() and not is_selective_checkpoint(), (*settings, key)
            chip = (passing, age.seconds, *map(id, settings))
        last_chip, last_weight, made, _ = self._cache.get(name, (None,) * 4)
        if chip != last_chip and training:  # Most such chips serve one call, so keep nothing yet.
            self._cache[name] = chip, None, None, settings
            return make()
        state = (
            _fingerprint(weight),
            weight.is_meta or torch.is_autocast_enabled(weight.device.type),
        )
        if made is None or (chip, state) != (last_chip, last_weight):
            if not may_keep:
                return make()
            made = self._cache[name] = (None,) * 4  # The old one's memory can serve the new.
            with torch.inference_mode(False):
                made = make()
            self._cache[name] = chip, state, made, settings  # It keeps their ids taken.
        return made

    def with_gradient(self, weight: Tensor, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """Return `values` with the gradient of `weight * factor`, which ends a training step."""
        if is_bare(weight) or (not weight.is_cpu and is_eager()):
            is_tracked = weight.requires_grad and torch.is_grad_enabled()
            return _straight_through(weight, values, factor, self.chip) if is_tracked else values
        zeros = weight - weight.detach()
        values = values + (zeros if factor is None else zeros * factor)
        if values.requires_grad and not torch.compiler.is_compiling():
            values.register_hook(self.chip.spend)
        return values

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}


class CellState(NamedTuple):
    """The settings of a layer's cells. `scaled` is `cells` with the scale applied."""

    cells: CellModel
    scale: float = 1.0
    silent: bool = False
    interceptor: Interceptor | None = None
    scaled: Any = None

    def made_digital(self) -> "CellState":
        """Return the settings of an exact layer."""
        return self._replace(cells=_EXACT)


def _finish(state: CellState) -> CellState:
    return state._replace(
        scaled=state.cells if state.scale == 1 else state.cells.scaled(state.scale)
    )


class CellArray(ChipArray):
    """Gives a layer the chip's version of each matrix: one boundless array, with one scale."""

    state: Timeline[CellState]

    def __init__(self, cells: CellModel, chip: Chip, streams: dict[str, int]) -> None:
        super().__init__(chip, streams)
        self.state = Timeline(CellState(cells), _finish)

    @property
    def cells(self) -> CellModel:
        return self.state.get().scaled

    @property
    def noisy(self) -> bool:
        return not self.cells.is_zero

    @property
    def idle(self) -> bool:
        """Whether the cells would now change nothing, with nobody watching."""
        state = self.state.get()
        return state.silent or (state.interceptor is None and state.scaled.is_zero)

    def load(self, weight: Tensor, name: str, training: bool) -> Matrix:
        """Return a matrix as the chip holds it. The gradient passes straight to `weight`."""
        state = self.state.get()
        if state.silent or (state.interceptor is None and state.scaled.is_zero):
            return Matrix(weight)
        if state.interceptor is not None:
            return state.interceptor(self, real_values(weight), name)
        return self.on_chip(real_values(weight), name, training)

    def on_chip(self, weight: Tensor, name: str, training: bool = False) -> Matrix:
        """Do the work of `load`, even if the cells are silent or intercepted."""
        if training:
            self.chip.start_step()
        held = self.kept(
            weight,
            name,
            (self.cells, self.uses.get(name)),
            training,
            lambda: self.stored(weight, name),
        )
        return Matrix(self.with_gradient(weight, held.weight), held.reads)

    def layout(self, weight: Tensor, name: str) -> Layout:
        """Return the roles of a matrix's dimensions."""
        noted = self.uses.get(name, Use()).layout
        if noted is None or max((0, *noted.outputs, *noted.inputs)) >= weight.ndim:
            return Layout.of_layer(weight.ndim)
        return noted

    def stored(
        self, weight: Tensor, name: str, draws: ChipDraws | None = None, age: Age | None = None
    ) -> Matrix:
        """Work out the chip's matrix, from its own draws and age or from given ones."""
        draws, age = draws or self.chip.draws(self.streams[name]), age or self.chip.state.get().age
        cells, layout = self.cells, self.layout(weight, name)
        seconds = age.clock if cells.traces_age and not is_eager() else age.seconds
        if weight.is_complex():
            return matrix_of(cells, weight.detach(), age.seconds, draws, layout)
        exact = weight.detach() if weight.dtype == torch.float64 else weight.detach().float()
        held = matrix_of(cells, exact, seconds, draws, layout)
        narrow, device = weight.dtype, exact.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and narrow != torch.float64:
            narrow = torch.get_autocast_dtype(device)
        if narrow.itemsize < 4 and self.is_unchecked(narrow):
            # The cells' own errors are judged, since a ramp must be able to start from nothing.
            full, reads, _ = matrix_of(self.state.get().cells, exact, seconds, draws, layout)
            power = sum((spread**2 for _, spread in reads), (full - exact) ** 2)
            if check_resolved(power.sqrt(), exact, narrow):
                self.resolved = id(self.state.own), narrow
        return (
            held
            if exact.dtype == weight.dtype
            else held._replace(weight=held.weight.to(weight.dtype))
        )

    def __repr__(self) -> str:
        return repr(self.cells)


def _fingerprint(weight: Tensor) -> tuple[object, ...]:
    """Return a value that changes with the weights, on the CPU at the cost of one read of them.

    A fused optimiser step, or an edit of `.data` or of a NumPy view, leaves their version alone.
    """
    shape, strides = weight.shape, weight.stride()
    if not weight.is_cpu:
        return write_mark(weight), weight.storage_offset(), shape, strides, weight.dtype
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    size = span * weight.element_size() if weight.numel() else 0
    return _memory().checksum(weight.data_ptr(), size), shape, strides, weight.dtype


@functools.cache
def _memory() -> Any:
    from noisytorch._kernels import memory

    return memory


def real_values(weight: Tensor) -> Tensor:
    """Return the values of a quantised or sparse weight, or raise if cells cannot hold it."""
    if type(weight) is nn.Parameter and not weight.is_sparse and weight.is_floating_point():
        return weight
    if hasattr(weight, "device_mesh"):
        raise TypeError(SPLIT_LAYER)
    if weight.is_quantized or type(weight).dequantize is not Tensor.dequantize:
        weight = weight.dequantize()
    if weight.layout != torch.strided:
        weight = weight.to_dense()
    if not (weight.is_floating_point() or weight.is_complex()) or inner_tensors(weight):
        kind = type(weight).__name__ if inner_tensors(weight) else weight.dtype
        raise TypeError(
            f"Cells hold plain numbers, but a weight is {kind}. Convert it to floating point, "
            "or leave its layer out with exclude=."
        )
    return weight


class _StraightThrough(torch.autograd.Function):
    """Has the chip's values and the clean weight's gradient, at no pass over either."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, values: Tensor, factor: Any, chip: Chip) -> Tensor:
        ctx.factor, ctx.chip = factor, chip
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.chip.spend()
        return grad if ctx.factor is None else grad * ctx.factor, None, None, None


_straight_through = bare_apply(_StraightThrough)
