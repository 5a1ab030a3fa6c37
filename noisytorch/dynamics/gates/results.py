"""What `truth_table` and `reliability` return."""

import math
from dataclasses import dataclass

from torch import Tensor

from noisytorch._display import Table, Tabular
from noisytorch.dynamics.printing import format_log, short_table
from noisytorch.dynamics.theory.jump.jump_model import Stationary


def _source(method: str, reason: str | None) -> str:
    if method == "theory":
        return "From the jump model" + (f", which is in doubt: {reason}." if reason else ".")
    return "Simulated" + (f", because {reason}." if reason else ".")


def _words(bits: Tensor) -> list[str]:
    return [" ".join("FT"[bit] for bit in row) for row in bits.tolist()]


def _estimates(shares: Tensor, errors: Tensor) -> list[str]:
    return [f"{share:.3f} +- {error:.3f}" for share, error in zip(shares, errors, strict=True)]


def _settling_time(log_time: float) -> str:
    if math.isnan(log_time):
        return "not measured"
    return "NOT SETTLED" if log_time == math.inf else format_log(log_time)


@dataclass(frozen=True, repr=False)
class TruthTable(Stationary):
    """P(true) of a gate's outputs for each row of inputs.

    Attributes:
        probability: P(true), (rows, outputs).
        error: Its standard error if simulated. From theory it is the model's tolerance, 0.05,
            or NaN where the model is in doubt.
        log_settling_time: The log of `settling_time`, (rows,). A simulation gives it to within
            a factor of 2; it is infinite if the run had not settled, and NaN if not measured.
        bits: The input bits, (rows, inputs), unless `inputs` were given.
        time: When the outputs were read. It is infinite for the theory's long run.
        method: "theory" or "simulation".
        reason: What stood against the theory, if anything.
        latched: Whether the theory's settling time is over a million of the slowest decay time,
            so that in practice the start decides the answer.
    """

    error: Tensor
    bits: Tensor | None
    time: float
    method: str
    reason: str | None
    latched: bool = False

    def table(self) -> Table:
        labels = map(str, range(len(self.error))) if self.bits is None else _words(self.bits)
        shares = map(_estimates, self.probability, self.error)
        times = map(_settling_time, self.log_settling_time.tolist())
        rows = list(zip(labels, map("  ".join, shares), times, strict=True))
        when = "once settled" if self.time == math.inf else f"at t = {self.time:.4g}"
        latch = "LATCHED: until it settles, this network's answer depends on its start."
        notes = (latch * self.latched, _source(self.method, self.reason))
        return short_table(("inputs", f"P(true) {when}", "settling time"), rows, *notes)


@dataclass(frozen=True, repr=False)
class Reliability(Tabular):
    """How likely all of a gate's outputs are to be right, from the worst start.

    Attributes:
        probability: (rows,), or (len(time), rows) for several times.
        error: As in `TruthTable`, and of the same shape.
        bits: The input bits, (rows, inputs).
        time: The time or times since the start.
        method: "theory" or "simulation".
        reason: What stood against the theory, if anything.
    """

    probability: Tensor
    error: Tensor
    bits: Tensor
    time: Tensor
    method: str
    reason: str | None

    def table(self) -> Table:
        last = (values.flatten()[-len(self.bits) :] for values in (self.probability, self.error))
        header = ("inputs", f"P(right) at t = {self.time.max():.4g}, worst start")
        rows = list(zip(_words(self.bits), _estimates(*last), strict=True))
        return short_table(header, rows, _source(self.method, self.reason))
