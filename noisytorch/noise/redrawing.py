"""Draw a new chip for each training call of a model."""

from collections.abc import Collection, Iterable

from torch import nn

from noisytorch._compat import pre_hooks
from noisytorch.noise.chip import Chip
from noisytorch.noise.draws import draw_key
from noisytorch.noise.hooks import OwnHook
from noisytorch.noise.source import Source


class NewChipEachStep(OwnHook):
    """A hook on the whole model, so that a layer which runs many times in a pass keeps its chip."""

    def __init__(self, chip: Chip, witness: Source) -> None:
        self.chip = chip
        self.witness = witness

    def __call__(self, module: nn.Module, args: object) -> None:
        if (
            module.training
            and not self.chip.state.get().held
            and not self.witness.state.get().silent
        ):
            self.chip.replace(draw_key())


def redraw_in_training(model: nn.Module, sources: Iterable[Source]) -> None:
    """Make each training call of `model` draw new chips for the sources that have one."""
    for chip, witness in {s.chip: s for s in sources if s.chip is not None}.items():
        chip.end_steps_with(model)
        if not isinstance(model, nn.RNNCellBase):  # One call of a cell is only a part of a step.
            model.register_forward_pre_hook(NewChipEachStep(chip, witness))


def stop_redrawing(model: nn.Module, chips: Collection[Chip]) -> None:
    """Undo that for some chips."""
    hooks = pre_hooks(model)
    for key, hook in list(hooks.items()):
        if isinstance(hook, NewChipEachStep) and hook.chip in chips:
            del hooks[key]
