"""The planner's one entrance, and its goals."""

from collections.abc import Callable
from typing import Any

from torch import nn

from noisytorch._checks import check_level
from noisytorch._interrupts import holding_interrupts
from noisytorch.mitigation.planning import for_loss
from noisytorch.mitigation.planning.held_out import split_inputs
from noisytorch.mitigation.planning.loss_testbed import LossTestbed
from noisytorch.mitigation.planning.options import Options, whole_budget
from noisytorch.mitigation.planning.plan import MitigationPlan
from noisytorch.mitigation.planning.target import MOST_EXTRA, plan_for_target
from noisytorch.mitigation.planning.testbed import Testbed
from noisytorch.running.losses import Loss, LossChoice
from noisytorch.snr.predict import check_rtol
from noisytorch.task.costing.prices import Prices, check_prices

_MOST = {"extra_neurons": MOST_EXTRA, "extra_cells": 100, "extra_light": 100}


@holding_interrupts()
def plan_mitigation(
    model: nn.Module,
    inputs: Any,
    *,
    extra_neurons: float | None = None,
    target_gain: float | None = None,
    extra_cells: float | None = None,
    extra_light: float | None = None,
    max_loss: float | None = None,
    loss: LossChoice = None,
    prices: Prices | None = None,
    output: Callable[[Any], Any] | None = None,
    chips: str = "auto",
    rtol: float = 0.02,
) -> MitigationPlan:
    """Find the cheapest fix for one goal. The model is left as it was.

    Half of the inputs choose the plan. Its figures are measured on the mitigated model itself,
    with the other half. That takes 32 samples, or 4 sequences with 256 rows of output; with fewer,
    the plan says that its figures are for those inputs alone.

    Args:
        model: A noisy model.
        inputs: Inputs like those that the model will see: one batch, or a `DataLoader` or an
            iterable of them, of which the first 32 are read.
        extra_neurons: A budget, as a fraction of the noisy neurons: 0.25 is 25% more. At most
            10,000. It is spent on copies, ghosts and pilots, for the largest gain: the RMS output
            std without the plan over that with it. Given `loss`, it is for the least loss.
        target_gain: The plan has the fewest extra neurons that reach this gain.
        extra_cells: A budget, as a fraction of the cells on tiles. At most 100. It is spent on
            copies of tiles, for the least loss.
        extra_light: A budget, as a fraction of the photons on tiles with `ShotNoise`. At most 100.
            All of the light is shared out anew between layers, for the least loss, so 0 is useful.
        max_loss: The plan has the least energy whose loss, with its error bar, is at most this.
            Beside copies, ghosts and pilots, it may change a layer's converter bits or its light,
            or keep it digital.
        loss: As in `blame`.
        prices: As in `cost`.
        output: Takes a tensor from what the model returns, as in `predict_snr`.
        chips: With weight noise, "one" plans for the present chip and "many" for new ones. "auto"
            is "one" while `program` holds a chip.
        rtol: The relative standard error of each RMS std behind a gain. A larger one is faster.

    Raises:
        ValueError: If the goal is out of reach. It states the best figure, and what limits it.
    """
    goals = {
        "extra_neurons": extra_neurons,
        "target_gain": target_gain,
        "extra_cells": extra_cells,
        "extra_light": extra_light,
        "max_loss": max_loss,
    }
    if len(given := [name for name, value in goals.items() if value is not None]) != 1:
        raise ValueError(
            "Pass one of extra_neurons or extra_cells (a budget, such as 0.25), extra_light, "
            "target_gain (such as 2) and max_loss (such as 0.02)."
        )
    goal, rtol, prices, measured = (
        given[0],
        check_rtol(rtol),
        check_prices(prices),
        Loss(loss, output),
    )
    value = check_level(goal, goals[goal])
    if value > _MOST.get(goal, value):
        raise ValueError(
            f"{goal} is a fraction of those that there are, at most {_MOST[goal]:,}, but is "
            f"{value:g}. For 25% more, pass 0.25."
        )
    if goal == "target_gain" and value < 1:
        raise ValueError(f"target_gain is a ratio of at least 1, but is {value}.")
    if goal == "target_gain" and loss is not None:
        raise ValueError("target_gain is about the output's std. With loss=, pass max_loss.")
    split = split_inputs(model, inputs, output)
    if goal == "target_gain":
        return plan_for_target(Testbed(model, split, output, chips, rtol), value)
    if goal == "extra_neurons" and loss is None:
        return _for_budget(Testbed(model, split, output, chips, rtol), value)
    plan = {
        "extra_neurons": for_loss.for_neurons,
        "extra_cells": for_loss.for_cells,
        "extra_light": for_loss.for_light,
        "max_loss": for_loss.for_max_loss,
    }
    return plan[goal](LossTestbed(model, split, measured, chips, prices), value)


def _for_budget(testbed: Testbed, fraction: float) -> MitigationPlan:
    if not (testbed.neurons and testbed.present.variance):
        return testbed.plan()
    options = Options(testbed.sites, whole_budget(fraction, testbed.neurons))
    plan = testbed.plan(options.best().sites)
    return testbed.with_curve(plan if plan.predicted_gain > 1 else testbed.plan(), options)
