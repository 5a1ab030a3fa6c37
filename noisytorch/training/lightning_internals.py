"""What no public hook of Lightning can do, and the private names that it takes.

A later release may move any of them, so each job first looks for its own.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter

import lightning
from lightning.pytorch import Callback, Trainer

from noisytorch.training.random_streams import State, loaders, set_stream_state, stream_state

_LAST_TESTED = "2.6.6"

_RESUMING = (
    # An evaluation opens its loaders, which draws a seed, before any hook. So does a resumed run.
    "_evaluation_loop.run",
    "_evaluation_loop.increment_progress_to_evaluation_end",
    # A run's first epoch is opened before any hook can restore a generator, and from the top.
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.restarting",
    "fit_loop.is_resuming",
)
# `Trainer.validate` cannot be nested, so a second loop borrows the loaders and logs apart.
_REPEATING = (
    "_evaluation_loop.run",
    "_evaluation_loop.setup_data",
    "_evaluation_loop.reset",
    "_evaluation_loop.inference_mode",
    "_evaluation_loop._combined_loader",
    "_evaluation_loop._max_batches",
    "_evaluation_loop._results",
)


def _lacking(what: str) -> str:
    return (
        f"needs {what}, which Lightning {lightning.__version__} lacks. "
        f"Run `pip install lightning=={_LAST_TESTED}`"
    )


def _missing_name(trainer: Trainer, names: tuple[str, ...]) -> str | None:
    try:
        attrgetter(*names)(trainer)
    except AttributeError as error:
        return _lacking(f"the private name `{error.name}`")
    return None


def obstacle_to_resuming(trainer: Trainer) -> str | None:
    """Say what `hooking_loops` needs and this release lacks, if anything."""
    return _missing_name(trainer, _RESUMING)


def obstacle_to_repeating(trainer: Trainer) -> str | None:
    """Say what `repeating_evaluation` needs and this release lacks, if anything."""
    if missing := _missing_name(trainer, _REPEATING):
        return missing
    try:
        inspect.signature(type(trainer._evaluation_loop)).bind(trainer, None, None, verbose=False)
    except TypeError:
        return _lacking("the earlier arguments of the evaluation loop")
    return None


@contextmanager
def replacing(owner: object, **values: object) -> Iterator[None]:
    """Give one object these attributes for the block."""
    with ExitStack() as stack:
        for name, value in values.items():
            own = vars(owner)
            undo = partial(setattr, owner, name, own[name]) if name in own else None
            setattr(owner, name, value)
            stack.callback(undo or partial(delattr, owner, name))
        yield


@contextmanager
def hooking_loops(
    trainer: Trainer,
    evaluating: Callable[[Callable[[], object]], object],
    epoch_start: Callable[[int], State | None],
) -> Iterator[None]:
    """Give Lightning the two hooks that an exact resumption needs.

    `evaluating` decorates all that opens an evaluation's loaders. `epoch_start` takes the count of
    batches before a break, and returns the streams from which the epoch is shuffled.
    """
    loop, epochs = trainer._evaluation_loop, trainer.fit_loop.epoch_loop
    start = partial(_start_epoch, trainer, epochs.on_run_start, epoch_start)
    run, skip = evaluating(loop.run), evaluating(loop.increment_progress_to_evaluation_end)
    with (
        replacing(loop, run=run, increment_progress_to_evaluation_end=skip),
        replacing(epochs, on_run_start=start),
    ):
        yield


def _start_epoch(
    trainer: Trainer,
    start: Callable[..., None],
    epoch_start: Callable[[int], State | None],
    batches: Iterator[object],
) -> None:
    """Open a run's first epoch again from the right streams, and skip the batches already seen."""
    epochs = trainer.fit_loop.epoch_loop
    seen = epochs.batch_progress.current.ready
    streams = epoch_start(seen)
    start(batches)
    if trainer.current_epoch and not (trainer.fit_loop.is_resuming or epochs.restarting):
        return  # `start` has just opened the loader.
    # A loader without a length may be readable only once, and a stateful one resumes itself.
    stateful = any(hasattr(loader, "load_state_dict") for loader in loaders(trainer))
    if not streams or stateful or not seen < trainer.num_training_batches < math.inf:
        return
    now = stream_state(trainer)
    set_stream_state(trainer, streams)
    iter(batches)
    if seen:
        for _ in range(seen):
            next(batches)
        set_stream_state(trainer, now)


def is_logged_step(trainer: Trainer) -> bool:
    """Whether loggers may receive what this training step logs.

    `log` is too slow for every step, and no public counter tells which steps reach the loggers.
    """
    connector = getattr(trainer, "_logger_connector", None)
    return bool(trainer.loggers) and getattr(connector, "should_update_logs", True)


@contextmanager
def repeating_evaluation(trainer: Trainer) -> Iterator[Callable[[], dict[str, float]]]:
    """Give a function that runs the epoch which is starting, unseen by callbacks and loggers."""
    loop = trainer._evaluation_loop
    task, stage = trainer.state.fn, trainer.state.stage
    assert task is not None
    assert stage is not None
    twin = type(loop)(trainer, task, stage, verbose=False)
    twin._combined_loader, twin._max_batches = loop._combined_loader, loop._max_batches
    twin.inference_mode = loop.inference_mode
    prefix = "on_test_" if trainer.testing else "on_validation_"
    once = {prefix + name: _do_nothing for name in ("start", "end", "model_eval", "model_train")}
    # Lightning skips None. With a function, a profiler would start a timer that is running.
    hooks = {name: None for name in dir(Callback) if name.startswith(prefix)}
    with ExitStack() as stack:
        stack.enter_context(replacing(twin, setup_data=_do_nothing))
        stack.enter_context(replacing(loop, _results=twin._results))
        for owner in (trainer.lightning_module, trainer.strategy):
            stack.enter_context(replacing(owner, **once))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            stack.enter_context(replacing(callback, **hooks))
        for logger in trainer.loggers:
            stack.enter_context(replacing(logger, log_metrics=_do_nothing, save=_do_nothing))
        yield lambda: {name: float(value) for part in twin.run() for name, value in part.items()}
    loop.reset()  # The twin has used up the loaders.


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
