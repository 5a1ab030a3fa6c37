"""Make Ctrl-C wait, where stopping at an arbitrary line would leave things broken.

Python raises `KeyboardInterrupt` between any two steps, even inside the `finally` that was to put
a model back. So every analysis runs under `holding_interrupts`, and is stopped only where an
ordinary error could arise too: at the call of a module, at `stop_if_interrupted`, and in the
user's own code.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TypeVar, TypeVarTuple

from torch.nn.modules.module import register_module_forward_pre_hook

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Handler = Callable[[int, FrameType | None], object]

_PATIENCE = 1.0  # Seconds that a press must have waited before another one forces it through.
_UNSAFE = ("__enter__", "__exit__", "__del__")  # An exception here is lost, or leaves a mode on.


class _Hold:
    """Stands in for the handler of Ctrl-C.

    Attributes:
        is_firm: Whether nothing but the end of the block lets a press through.
        pressed: The time of the press that is waiting.
        hooks: Exist only after a press, so that no pass is slower for them.
    """

    def __init__(self, handler: Handler, is_firm: bool) -> None:
        self.handler, self.is_firm = handler, is_firm
        self.pressed: float | None = None
        self.hooks = ExitStack()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        pressed = self.pressed = self.pressed or now
        if self.is_firm:
            return
        if now - pressed > _PATIENCE or _is_in_users_code(frame):
            self.deliver()
        else:
            hook = register_module_forward_pre_hook(lambda *_: stop_if_interrupted())
            self.hooks.callback(hook.remove)

    def deliver(self) -> None:
        """Pass a waiting press on to the real handler."""
        if self.pressed is not None:
            self.pressed = None
            self.handler(signal.SIGINT, None)


_holds: list[_Hold] = []  # Those of the main thread, which alone gets signals.


@contextmanager
def holding_interrupts(firmly: bool = False) -> Iterator[None]:
    """Hold Ctrl-C back until it is safe to stop. With `firmly`, that is the end of the block.

    Use it as the decorator of an analysis, so that it lies around all of that analysis's blocks.
    """
    if not _is_main() or (_holds and not firmly):
        yield
        return
    if not callable(handler := signal.getsignal(signal.SIGINT)):  # It raises no exception.
        yield
        return
    signal.signal(signal.SIGINT, hold := _Hold(handler, firmly))
    _holds.append(hold)
    try:
        yield
    finally:
        hold.is_firm = True
        _holds.pop()
        hold.hooks.close()
        signal.signal(signal.SIGINT, handler)
        hold.deliver()


def stop_if_interrupted() -> None:
    """Let a waiting Ctrl-C through. Call it in a long loop that calls no module."""
    if _holds and _is_main() and not _holds[-1].is_firm:
        _holds[-1].deliver()


def call_users(function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call a user's metric or loader, whose own code Ctrl-C stops at once."""
    stop_if_interrupted()
    return function(*args)


def _is_in_users_code(frame: FrameType | None) -> bool:
    """Whether the innermost of our functions that are running is `call_users`."""
    while frame is not None and frame.f_code.co_name not in _UNSAFE:
        if frame.f_globals.get("__name__", "").startswith("noisytorch."):
            return frame.f_code is call_users.__code__
        frame = frame.f_back
    return False


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
