"""Give sites copies, ghosts and pilots."""

from typing import Any

from noisytorch._checks import check_count, check_number
from noisytorch._interrupts import holding_interrupts
from noisytorch.convert.attach import Model
from noisytorch.convert.select import Selector
from noisytorch.convert.sites import select_sites
from noisytorch.convert.slots import SiteSlot
from noisytorch.mitigation.neurons import NeuronCount, best_pilot_level, count_neurons, reach
from noisytorch.noise.law_stage import Redundancy
from noisytorch.running.inputs import as_arguments
from noisytorch.running.runner import evaluating

_ROUNDING = 1e-6  # A level of 0.1 is reached by a float32 signal of 0.1.


def mitigate(
    model: Model,
    sites: "Selector | None",
    *,
    copies: int = 1,
    ghosts: int = 0,
    pilots: int = 0,
    pilot_level: float | None = None,
    inputs: Any = None,
) -> Model:
    """Build extra neurons around some sites, in place, and return the model.

    The extra neurons are as noisy as the others, and no tensor gets wider. The counts replace
    those that a site had, so `mitigate(model, sites)` undoes it. Copies and ghosts are from
    Semenova and Brunner, "Noise-mitigation strategies in physical feedforward neural networks".

    Args:
        model: A model with sites.
        sites: A selector, which sees each site's name and its layer. None means all.
        copies: Neurons that carry each signal, and are averaged. They divide the variance of
            uncorrelated noise, but share one weight error.
        ghosts: Neurons with no input, in each layer. Subtracting their mean cancels correlated
            additive noise.
        pilots: Neurons held at a known level, in each layer. Dividing by their measured gain,
            or by 1/4 if that is more, cancels correlated multiplicative noise.
        pilot_level: That level, in the signal's units. By default it is the peak that `inputs`
            give each site or, without them, its calibrated full scale.
        inputs: A tensor, a tuple of arguments or a mapping of keywords.

    Raises:
        ValueError: If pilots have no level, or one that the neurons do not reach, to judge by
            `inputs`, the calibration or the activation. The model is then unchanged.
    """
    chosen = select_sites(model, sites)
    levels: dict[SiteSlot, float | None] = dict.fromkeys(chosen)
    if check_count("pilots", pilots, 0):
        wanted = None if pilot_level is None else check_number("pilot_level", pilot_level)
        seen = None
        if inputs is not None:
            with holding_interrupts(), evaluating(model) as runner:
                seen = count_neurons(runner, as_arguments(model, inputs))
        levels = {slot: None for slot in chosen if not slot.source.dormant}
        for slot in levels:
            if seen is not None and slot not in seen:
                raise ValueError(
                    f'The site "{slot.name}" saw no signal from these inputs, so its pilots have '
                    "no level. Leave it out of sites, or use other inputs."
                )
            levels[slot] = _pilot_level(slot, wanted, None if seen is None else seen[slot])
    elif pilot_level is not None:
        raise ValueError("pilot_level is given, but there are no pilots. Pass pilots= too.")
    new = {
        slot: Redundancy(copies=copies, ghosts=ghosts, pilots=pilots, pilot_level=level)
        for slot, level in levels.items()
    }
    for slot, redundancy in new.items():
        slot.source.redundancy = redundancy
    return model


def _pilot_level(slot: SiteSlot, wanted: float | None, count: NeuronCount | None) -> float:
    if wanted is not None:
        low, high = reach(slot, count)
        if not low * (1 + _ROUNDING) <= wanted <= high * (1 + _ROUNDING):
            raise ValueError(
                f'pilot_level={wanted:.4g} is out of reach for the neurons of "{slot.name}", which '
                f"stay between {low:.4g} and {high:.4g}. Choose a level there, or leave it out."
            )
        return wanted
    if count is None and slot.source.range is None:
        raise ValueError(
            f'The pilots of "{slot.name}" need a level that its neurons reach. Pass inputs= or '
            "pilot_level=, or call calibrate first."
        )
    if not (level := best_pilot_level(slot, count)):
        raise ValueError(
            f'The signal is all zero at "{slot.name}", so its pilots have no level. Use other '
            "inputs, or pass pilot_level= without them."
        )
    return level
