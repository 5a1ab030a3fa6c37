"""What noise laws and cell models have in common: one formula, and what can be read off it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from noisytorch._compat import was_written

Rule = Sequence[tuple[float, float]]  # Values of a standard normal, and their weights.


def _rule(values: np.ndarray, weights: np.ndarray) -> Rule:
    return list(zip(values.tolist(), (weights / weights.sum()).tolist(), strict=True))


_GRID = np.linspace(-5, 5, 160)
# Exact for a straight line, close for a smooth curve, and good to a few percent for a step.
_LINE, _CURVE = (_rule(*np.polynomial.hermite_e.hermegauss(count)) for count in (2, 7))
ANY_SHAPE = _rule(_GRID, np.exp(-(_GRID**2) / 2))


@dataclass(frozen=True)
class ErrorModel:
    """The base of `NoiseLaw` and `CellModel`."""

    _FORMULA: ClassVar[tuple[str, ...]] = ("apply",)
    _SHORT_CUTS: ClassVar[tuple[str, ...]] = ()  # Members that hold only for one formula.

    def __init_subclass__(cls) -> None:
        """A class that changes the formula loses the short cuts that it would inherit."""

        def owner(name: str) -> int:
            return next(at for at, base in enumerate(cls.__mro__) if name in vars(base))

        general = next(base for base in cls.__mro__ if "_SHORT_CUTS" in vars(base))
        for name in cls._SHORT_CUTS:
            if owner(name) > min(map(owner, cls._FORMULA)):
                setattr(cls, name, vars(general)[name])

    def check_class(self) -> None:
        """Raise unless all of the model's settings are fields, which a config can store."""
        maker = next(base for base in type(self).__mro__ if "__init__" in vars(base))
        if "__dataclass_fields__" not in vars(maker):
            raise TypeError(
                f"{maker.__name__} has an __init__ of its own. Make it a @dataclass(frozen=True), "
                "with its settings as fields."
            )

    def checked(self, result: object, values: Tensor) -> Tensor:
        """Return what `apply` returned, in the dtype of what it was given."""
        if not isinstance(result, Tensor) or result.shape != values.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise TypeError(
                f"{type(self).__name__}.apply must return a tensor shaped like its first argument, "
                f"{tuple(values.shape)}, but gave {found}."
            )
        if result.dtype == values.dtype:
            return result
        if result.is_complex() and not values.is_complex():
            raise TypeError(
                f"{self!r} needs a complex signal, but got a real one. Put its site on the field, "
                "before any detection, and exclude= the real layers."
            )
        return result.to(values.dtype)

    def probe(self, values: Tensor) -> Tensor:
        """Return what the formula makes of some values, with every draw at 1."""
        raise NotImplementedError

    @functools.cached_property
    def fingerprint(self) -> float:
        """A number that tells two formulas apart, even if their classes share a name."""
        values = torch.cat([probe_values(), -probe_values() / 2])
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            return float((self.probe(values) - values).nan_to_num(0, 0, 0).abs().sum())

    def try_out(self, run: Callable[[Tensor], Tensor]) -> bool:
        """Run the formula on some values, and say whether it has randomness besides its draws."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            first = run(values := probe_values()).clone()
            if was_written(values) or not torch.equal(values, probe_values()):
                raise TypeError(
                    f"{type(self).__name__}.apply changes its first argument, which belongs to the "
                    "model. Return a new tensor: write `signal = signal + ...`, not `+=`."
                )
            return not torch.allclose(first, run(values), rtol=0, atol=0, equal_nan=True)


def probe_values() -> Tensor:
    """Return values to try a formula on, in a column so that they broadcast with its fields."""
    return torch.logspace(-2, 0, 64, device="cpu")[:, None]


def mean_and_spread(formula: Callable[[float], Tensor], rule: Rule) -> tuple[Tensor, Tensor]:
    """Return the mean and std of `formula` over one draw. The std has the sign of its slope."""
    if rule is _LINE:
        low, high = formula(-1.0), formula(1.0)
        return (high + low) / 2, (high - low) / 2
    centre = formula(0.0)
    shift = square = slope = torch.zeros_like(centre)
    for value, weight in rule:
        change = formula(value) - centre
        shift, square = shift + weight * change, square + weight * change**2
        slope = slope + weight * value * change.detach()
    spread = safe_root(square - shift**2)
    return centre + shift, torch.where(slope < 0, -spread, spread)


def cheapest_rule(formula: Callable[[float], Tensor]) -> Rule:
    """Return the rule with the fewest values that gets the formula's moments right."""
    mean, spread = mean_and_spread(formula, ANY_SHAPE)
    for rule in (_LINE, _CURVE):
        found = mean_and_spread(formula, rule)
        error = math.hypot((found[0] - mean).norm(), (found[1].abs() - spread.abs()).norm())
        if error < 2e-3 * spread.norm():
            return rule
    return ANY_SHAPE


def safe_root(power: Tensor) -> Tensor:
    """Return a square root that is 0 from 0 down, where its gradient is 0 and not NaN."""
    tiny = torch.finfo(power.dtype).tiny
    return power.clamp(min=tiny).sqrt() - tiny**0.5
