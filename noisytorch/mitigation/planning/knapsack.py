"""Choose one option from each menu, so that total cost and total loss are both small."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_STATES = 512  # Partial choices that are kept. Up to this many neurons, the search is exact.
_BISECTIONS = 50
_POINTS = 60


class Menu(NamedTuple):
    """Options in order of cost. One that saves something has a negative cost."""

    cost: Array
    loss: Array


def menu_of(cost: Array, loss: Array) -> tuple[Menu, NDArray[np.intp]]:
    """Return the options that are worth their cost, and the index of each among the given ones."""
    kept = _improving(cost, loss)
    return Menu(cost[kept], loss[kept]), kept


def least_loss(menus: Sequence[Menu], budget: float) -> list[int]:
    """Return the index in each menu that gives the least loss within the budget."""
    _, price = _prices(menus, lambda cost, _: cost <= budget)
    _, choices = _frontier(menus, budget, price)
    return choices[-1].tolist()


def least_cost(menus: Sequence[Menu], loss: float) -> list[int]:
    """Return the cheapest indices with at most this loss or, if there are none, the least."""
    price, _ = _prices(menus, lambda _, total: total > loss)
    budget = sum(menu.cost[np.argmin(menu.loss + price * menu.cost)] for menu in menus)
    losses, choices = _frontier(menus, budget, price)
    return choices[min(int(np.sum(losses > loss)), len(choices) - 1)].tolist()


def trade_off(menus: Sequence[Menu], budget: float) -> list[tuple[float, float]]:
    """Return the total cost and loss of the best choices, from the cheapest to past a budget."""
    cost, loss = _padded(menus)
    steps = np.diff(cost) > 0
    slopes = -np.diff(loss)[steps] / np.diff(cost)[steps]
    lowest, _ = _prices(menus, lambda total, _: total <= budget)
    slopes = np.append(slopes[slopes > lowest], lowest)
    prices = np.quantile(slopes, np.linspace(1, 0, _POINTS), method="nearest") * (1 - 1e-9)
    picks = [np.zeros(len(menus), int), *(np.argmin(loss + p * cost, 1) for p in prices)]
    rows = np.arange(len(menus))
    return sorted({(float(cost[rows, at].sum()), float(loss[rows, at].sum())) for at in picks})


def _padded(menus: Sequence[Menu]) -> list[Array]:
    width = max(len(menu.cost) for menu in menus)
    return [
        np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])
        for rows in zip(*menus, strict=True)
    ]


def _prices(menus: Sequence[Menu], is_high: Callable[[float, float], bool]) -> tuple[float, float]:
    """Bracket the price of a unit of cost, in loss, at which `is_high(cost, loss)` turns true.

    At a given price each menu chooses alone. That is optimal for whatever it happens to spend,
    but copies come a whole layer at a time, so it can leave much of a budget unspent.
    """
    cost, loss = _padded(menus)
    steps = np.diff(cost)
    rows, high = np.arange(len(menus)), 2 * loss.max() / steps[steps > 0].min(initial=1) or 1.0
    low = high * 1e-60
    for _ in range(_BISECTIONS):
        price = np.sqrt(low) * np.sqrt(high)
        chosen = rows, np.argmin(loss + price * cost, 1)
        if is_high(cost[chosen].sum(), loss[chosen].sum()):
            high = price
        else:
            low = price
    return low, high


def _frontier(menus: Sequence[Menu], budget: float, price: float) -> tuple[Array, NDArray[np.intp]]:
    """Return the losses of the best choices, in order of cost, and their indices.

    Of partial choices with nearly the same cost, the one that is best at `price` is kept.
    """
    cost, loss = np.zeros(1), np.zeros(1)
    choices = np.zeros((1, 0), np.intp)
    # From here on, costs are counted from each menu's cheapest option. The factor is for rounding.
    budget = max(budget - sum(menu.cost[0] for menu in menus), 0) * (1 + 1e-12)
    for menu in menus:
        costs = (cost[:, None] + (menu.cost - menu.cost[0])).ravel()
        losses = (loss[:, None] + menu.loss).ravel()
        kept = np.flatnonzero(costs <= budget)
        if menu is not menus[-1]:
            bins = np.ceil(costs[kept] * _STATES / (budget or 1)).astype(np.intp)
            scores, best = losses[kept] + price * costs[kept], np.full(_STATES + 2, np.inf)
            np.minimum.at(best, bins, scores)
            kept = kept[scores == best[bins]]
        kept = kept[_improving(costs[kept], losses[kept])]
        cost, loss = costs[kept], losses[kept]
        earlier, option = np.divmod(kept, len(menu.cost))
        choices = np.column_stack([choices[earlier], option])
    return loss, choices


def _improving(cost: Array, loss: Array) -> NDArray[np.intp]:
    """Return, in order of cost, the options that have less loss than every cheaper one."""
    order = np.lexsort((loss, cost))
    lowest = np.minimum.accumulate(loss[order])
    return order[np.append(True, lowest[1:] < lowest[:-1] * (1 - 1e-12))]
