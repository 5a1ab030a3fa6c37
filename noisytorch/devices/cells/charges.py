"""Share out the charge of a matrix's fixed errors among the causes in its cells.

A charge is the product of the loss's slope against the weights with an error in them.
"""

from collections.abc import Callable

from noisytorch.devices.cells.model import CellModel
from noisytorch.noise.law_stage import DISTORTION
from noisytorch.sources.chip import ChipDraws
from noisytorch.sources.source import Cause

COMPENSATION = "drift compensation"  # The kind of the draws of the reads that measure drift.


def cell_charges(
    cells: CellModel | None,
    age: float,
    draws: ChipDraws,
    charge: Callable[[float, ChipDraws], float],
) -> dict[Cause, float]:
    """Start with no draws at an age of 0, let the cells age, and turn each kind of draw on."""
    if cells is None or cells.is_zero:
        return {}

    def with_only(kinds: list[str], age: float) -> float:
        return charge(age, draws.where(lambda kind, _: kind in kinds))

    steps = {Cause(DISTORTION): with_only([], 0.0)} if cells.may_distort else {}
    kinds = [COMPENSATION]  # What compensation misjudges is drift that remains.
    if age:
        steps[Cause("drift")] = with_only(kinds, age)
    for kind in cells.fixed_kinds(age):
        kinds.append(kind)
        steps[Cause(kind, True)] = with_only(kinds, age)
    earlier = [0.0, *steps.values()]
    return {cause: new - old for (cause, new), old in zip(steps.items(), earlier, strict=False)}
