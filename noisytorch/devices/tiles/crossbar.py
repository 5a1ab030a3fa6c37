"""The design of a chip's tiles."""

from dataclasses import KW_ONLY, dataclass, replace

from noisytorch._checks import check_bits, check_count, check_level
from noisytorch._display import without_defaults
from noisytorch.devices.cells.model import CellModel, check_cells, check_siemens
from noisytorch.devices.cells.pcm import PCM
from noisytorch.devices.tiles.stage import SUMS, check_stages, unscaled
from noisytorch.noise.law import NoiseLaw, check_noise
from noisytorch.noise.laws.gaussian import Noise

MOST_COPIES = 1024
_MOST_HALVINGS = 10
_MOST_WEIGHT_BITS = 24  # A float32 counts no further.


@dataclass(frozen=True)
class Wires:
    """The resistance of a tile's wires.

    Rows are driven at the end next to output 0, and columns are grounded after the last input.
    Positive and negative devices lie in two arrays.

    Attributes:
        row: Ohms from one cell to the next along a wire that carries an input.
        column: The same along a wire that collects an output.
        conductance: Siemens of a cell that holds a full-scale weight, such as 25e-6.
    """

    row: float
    column: float
    conductance: float

    def __post_init__(self) -> None:
        for name in ("row", "column"):
            object.__setattr__(self, name, check_level(name, getattr(self, name)))
        object.__setattr__(self, "conductance", check_siemens("conductance", self.conductance))


@dataclass(frozen=True, repr=False)
class Crossbar:
    """The tiles that `deploy` puts a model on. With no arguments they are ideal.

    A tile's outputs are in units of one full input through one full weight.

    Attributes:
        cells: `PCM()`, `ReRAM()` or another `CellModel`. None is exact.
        rows: The most inputs of a tile. A larger matrix is cut evenly.
        columns: The most outputs.
        input_bits: Width of the converter at each input.
        output_bits: Width of the converter at each output.
        output_range: Outputs clip at plus and minus this. With None it is calibrated where bits
            or relative noise need a range, and else nothing clips.
        noise: Any `NoiseLaw`, on the outputs. Correlated kinds are shared by a tile, and
            relative ones refer to `output_range`.
        read_noise: Adds a fresh error with a std of this times sqrt(sum |w| u^2), over a
            column's weights w and inputs u.
        input_scaling: "fixed" divides the inputs by a calibrated range. "sample" divides each
            vector by its largest magnitude, and halves one whose output would clip, up to ten
            times and only while the input converter still resolves it.
        wires: Their resistance, or None.
        weight_bits: Weights are rounded to this many bits, of which one is the sign.
        slices: The number of cells that share those bits, each on a tile of its own.
        copies: The number of times that each tile is built. Their outputs are averaged.
        stages: Further steps of a read, each a `TileStage` of your own.
    """

    cells: CellModel | None = None
    _: KW_ONLY
    rows: int = 512
    columns: int = 512
    input_bits: int | None = None
    output_bits: int | None = None
    output_range: float | None = None
    noise: NoiseLaw | None = None
    read_noise: float = 0.0
    input_scaling: str = "sample"
    wires: Wires | None = None
    weight_bits: int | None = None
    slices: int = 1
    copies: int = 1
    stages: tuple[NoiseLaw, ...] = ()

    def __post_init__(self) -> None:
        own = vars(self)
        own |= {n: check_count(n, own[n], 1) for n in ("rows", "columns", "slices", "copies")}
        own |= {n: check_bits(n, own[n]) for n in ("input_bits", "output_bits", "weight_bits")}
        own["read_noise"] = check_level("read_noise", self.read_noise)
        if self.output_range is not None:
            own["output_range"] = check_level("output_range", self.output_range)
        if self.cells is not None:
            check_cells("cells", self.cells)
        if self.noise is not None:
            check_noise(self.noise)
        own["stages"] = check_stages(self.stages)
        if not isinstance(self.wires, Wires | None):
            raise TypeError(f"wires must be Wires(row, column, conductance), not {self.wires!r}.")
        if problem := self._problem():
            raise ValueError(problem)

    def _problem(self) -> str | None:
        if self.input_scaling not in ("sample", "fixed"):
            return f'input_scaling must be "sample" or "fixed", but is {self.input_scaling!r}.'
        for law in self.laws:
            if not law.is_white:
                return (
                    f"A tile has no time axis and no fixed errors of its outputs, which {law!r} "
                    "needs. Put that law at sites, with add_noise."
                )
            if law.neuron_values:
                return "A tile's noise must have one level for all outputs. Else use add_noise."
        if self.output_range == 0:
            return "output_range must be above 0, or the tile would pass no signal."
        if self.slices > (self.weight_bits or 1):
            return (
                f"slices={self.slices} needs weight_bits of at least {self.slices} to share out, "
                f"but that is {self.weight_bits}."
            )
        if (self.weight_bits or 0) > _MOST_WEIGHT_BITS:
            return f"weight_bits must be at most {_MOST_WEIGHT_BITS}. Use None for no rounding."
        if self.copies > MOST_COPIES:
            return f"copies must be at most {MOST_COPIES}, but is {self.copies}."
        return None

    @classmethod
    def standard(cls, **changes: object) -> "Crossbar":
        """Return the standard tile of Rasch et al., with any changes to its settings.

        The paper is "Hardware-aware training for large-scale and diverse deep learning inference
        workloads using in-memory computing-based accelerators".

        Its wires carry cells of 5 microsiemens, as in aihwkit, also with other settings of its own
        `PCM`. If you pass other `cells` that state their `span_siemens`, the wires carry those.
        """
        cells = changes.get("cells")
        span = check_cells("cells", cells).span_siemens if cells is not None else None
        if type(cells) is PCM and span == PCM().span_siemens:
            span = None
        tile = cls(
            PCM(drift_compensation=True),
            input_bits=8,
            output_bits=8,
            output_range=10.0,
            noise=Noise(additive=0.04),
            read_noise=0.0175,
            input_scaling="fixed",
            wires=Wires(row=0.0, column=0.35, conductance=span or 5e-6),
        )
        return replace(tile, **changes)  # type: ignore[arg-type]

    def scaled(self, factor: float) -> "Crossbar":
        """Return this design with its cells' errors, its noise and its read noise multiplied."""
        return replace(
            self,
            cells=self.cells and self.cells.scaled(factor),
            noise=self.noise and self.noise.scaled(factor),
            read_noise=self.read_noise * factor,
            stages=tuple(stage.scaled(factor) for stage in self.stages),
        )

    @property
    def laws(self) -> list[NoiseLaw]:
        """The law on the outputs and the further stages."""
        return [law for law in (self.noise, *self.stages) if law is not None]

    def stages_on(self, place: str) -> list[NoiseLaw]:
        """Return the further stages that act on the "inputs" or on the "sums"."""
        return [law for law in self.stages if unscaled(law).acts_on == place and not law.is_zero]

    def gaussian_levels(self, output_range: float | None) -> tuple[float, ...] | None:
        """Return the four levels of the law if it has the form of `Noise`, with no other stage."""
        if self.stages:
            return None
        return self.noise.gaussian_levels(output_range) if self.noise else (0.0,) * 4

    @property
    def is_noisy(self) -> bool:
        """Whether the cells or the reads have any error."""
        parts = (part for part in (self.cells, *self.laws) if part is not None)
        return bool(self.read_noise) or not all(part.is_zero for part in parts)

    @property
    def light(self) -> float:
        """The photons for a full-scale MAC, or 0 without shot noise."""
        return self.noise.light if self.noise else 0.0

    @property
    def is_ideal(self) -> bool:
        """Whether the tiles give the exact product of any signal."""
        bits = self.input_bits or self.output_bits or self.weight_bits
        clips = self.output_range or self.input_scaling == "fixed"
        return not (self.is_noisy or bits or clips or self.wires)

    @property
    def calibrates_outputs(self) -> bool:
        """Whether the outputs need a range that is not given."""
        on_sums = [self.noise, *self.stages_on(SUMS)]
        is_relative = any(law is not None and law.needs_full_scale for law in on_sums)
        return self.output_range is None and bool(self.output_bits or is_relative)

    @property
    def needs_ranges(self) -> bool:
        """Whether the tiles cannot run without calibration."""
        return self.input_scaling == "fixed" or self.calibrates_outputs

    @property
    def most_halvings(self) -> int:
        """How often a vector may be halved. Its largest input must keep two of its bits."""
        if self.input_bits is None:
            return _MOST_HALVINGS
        return min(max(self.input_bits - 2, 0), _MOST_HALVINGS)

    @property
    def slice_bits(self) -> list[int]:
        """The bits of magnitude in each cell of a weight, the least significant first."""
        bits = max((self.weight_bits or 0) - 1, 1)
        count = min(self.slices, bits)  # The sign needs no cell: it picks a device of the pair.
        return [(bits + at) // count for at in reversed(range(count))]

    def __repr__(self) -> str:
        return without_defaults(self)
