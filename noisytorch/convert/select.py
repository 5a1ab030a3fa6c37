"""Selectors: the ways to name some of a model's modules or sites."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

from noisytorch._display import listing
from noisytorch.convert.layers.kinds import WEIGHT_LAYERS, join, walk
from noisytorch.convert.layers.matrices import loose_matrices

Selector: TypeAlias = (
    "str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], bool] | Sequence[Selector]"
)
"""A name glob, a module type, a module, a predicate on (name, module), or a list of these."""


def flatten(selector: Selector) -> list[Selector]:
    """Return the single selectors inside `selector`."""
    if isinstance(selector, list | tuple | set | frozenset):
        return [single for part in selector for single in flatten(part)]
    return [selector]


def matches(single: object, name: str, module: nn.Module) -> bool:
    """Whether one selector picks a module."""
    if isinstance(single, str):
        return name == single or fnmatchcase(name, single)
    if isinstance(single, type):
        return isinstance(module, single)
    if isinstance(single, nn.Module):
        return module is single
    if callable(single):
        return bool(single(name, module))
    raise TypeError(
        "A selector is a name glob, a module type, a predicate on (name, module) or a list of "
        f"these, but one is {single!r}."
    )


def pick(
    selector: Selector,
    candidates: Sequence[tuple[str, nn.Module]],
    complaint: Callable[[str], str],
) -> list[tuple[str, nn.Module]]:
    """Return the chosen candidates in order. Each part of a list must choose at least one."""
    chosen: set[int] = set()
    singles: Sequence[Selector | None] = flatten(selector) or [None]
    for single in singles:
        found = {i for i, c in enumerate(candidates) if single is not None and matches(single, *c)}
        if not found:
            label = f'"{single}"' if isinstance(single, str) else getattr(single, "__name__", None)
            raise ValueError(complaint(label or repr(selector)))
        chosen |= found
    return [candidates[i] for i in sorted(chosen)]


def select_modules(
    model: nn.Module, selector: Selector, argument: str, *, runnable: bool = True
) -> dict[nn.Module, str]:
    """Return the chosen modules, each with its name. Containers that never run are not chosen."""
    modules = list(walk(model))
    if runnable:
        modules = [(n, m) for n, m in modules if not isinstance(m, _CONTAINERS)]

    def complaint(label: str) -> str:
        layers = [name for name, module in modules if WEIGHT_LAYERS(name, module)]
        hint = f"The weight layers here are {listing(layers)}" if layers else "None has weights"
        return f"{argument}={label} matches no module. {hint}."

    chosen: dict[nn.Module, str] = {}
    for name, module in pick(selector, modules, complaint):
        chosen.setdefault(module, name)
    return chosen


def chosen_parts(
    model: nn.Module, selector: "Selector | None", argument: str
) -> set[nn.Module | str]:
    """Return the modules that are chosen, with all inside them, and the weights that are named."""
    singles = [] if selector is None else flatten(selector)
    if not singles:
        return set()
    modules = list(walk(model))
    loose = [join(name, own) for name, module in modules for own in loose_matrices(module)]
    globs = {s: {n for n in loose if matches(s, n, model)} for s in singles if isinstance(s, str)}
    rest = [
        s
        for s in singles
        if not (isinstance(s, str) and globs[s]) or any(matches(s, *pair) for pair in modules)
    ]
    chosen = select_modules(model, rest, argument, runnable=False) if rest else {}
    inside = {inner for module in chosen for inner in module.modules()}
    return {*inside, *(name for names in globs.values() for name in names)}


_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
