import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from noisytorch.mitigation.planning.knapsack import Menu, least_cost, least_loss


def random_menus(seed, unit):
    rng = np.random.default_rng(seed)
    menus = []
    for _ in range(rng.integers(1, 5)):
        size = rng.integers(1, 7)
        cost = np.append(0, rng.integers(1, 20 * math.ceil(unit), size - 1).cumsum())
        cost = (cost - rng.choice(cost)) * min(unit, 1.0)  # Some options save.
        menus.append(Menu(cost, np.sort(rng.random(size))[::-1] * 10.0 ** rng.integers(-2, 2)))
    return menus


def totals(menus, choice):
    return np.sum([(m.cost[i], m.loss[i]) for m, i in zip(menus, choice, strict=True)], 0)


@given(st.integers(0, 10**6), st.floats(0, 1), st.sampled_from([1, 1000, 2**-50]))
def test_both_searches_match_brute_force(seed, share, unit):
    menus = random_menus(seed, unit)
    choices = itertools.product(*(range(len(menu.cost)) for menu in menus))
    cost, variance = np.array([totals(menus, choice) for choice in choices]).T
    budget = cost.min() + share * np.ptp(cost)
    spent, left = totals(menus, least_loss(menus, budget))
    assert spent <= budget
    assert left == pytest.approx(variance[cost <= budget].min())
    allowed = left * (1 + 1e-9)
    spent, left = totals(menus, least_cost(menus, allowed))
    assert left <= allowed
    assert spent == cost[variance <= allowed].min()
