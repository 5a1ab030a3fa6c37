"""What a gate answers, how surely and how soon: from theory where it holds, else simulated."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_count
from noisytorch.dynamics import checks
from noisytorch.dynamics.equation import NetworkEquation
from noisytorch.dynamics.gates.results import Reliability, TruthTable
from noisytorch.dynamics.gates.tables import BitTable, all_bits, read_table
from noisytorch.dynamics.ports import require_ports
from noisytorch.dynamics.simulation import gate_sampling
from noisytorch.dynamics.theory.jump.jump_model import TOLERANCE, JumpModel, obstacle

METHODS = ("auto", "theory", "simulation")


def choose_model(
    net: NetworkEquation, inputs: Tensor, method: str, time: float | None
) -> tuple[JumpModel | None, str | None]:
    """Return the model unless it is not to be used, and what stands against it."""
    checks.check_choice("method", method, METHODS)
    net.require_parameters()
    net.check()
    if method == "simulation":
        return None, None
    if method == "auto" and (reason := obstacle(net)):
        return None, reason
    model = JumpModel(net, inputs, simulate_early=False)
    reason = model.doubt(time)
    return None if reason and method == "auto" else model, reason


def _model_error(probability: Tensor, reason: str | None) -> Tensor:
    return torch.full_like(probability, math.nan if reason else TOLERANCE)


@torch.no_grad()
def truth_table(
    net: NetworkEquation,
    time: float | None = None,
    *,
    inputs: ArrayLike | None = None,
    y0: ArrayLike | None = None,
    method: str = "auto",
    paths: int = 2048,
) -> TruthTable:
    """P(true) for each row of inputs, with its error and the settling time.

    Args:
        net: The outputs are those of its ports, or all its elements if it has none.
        time: When to read the outputs. None asks for the long run.
        inputs: ([rows,] elements), added to the bias. By default, every row of the ports' bits.
        y0: ([rows,] elements), the start if `time` is given. By default, random wells.
        method: "theory", "simulation", or "auto" for the jump model wherever it holds.
        paths: Simulated paths for each row.
    """
    paths = check_count("paths", paths, 16)
    time = None if time is None else checks.as_number("time", time)
    like = (net.elements, net.bias.dtype, net.bias.device)
    bits = all_bits(len(require_ports(net.ports).inputs)) if inputs is None else None
    drive = checks.as_rows("inputs", inputs, *like) if bits is None else net.encode(bits)
    if y0 is not None:
        y0 = checks.as_rows("y0", y0, *like)
        if time is None or len(y0) not in (1, len(drive)):
            raise ValueError(f"y0 needs a time, and 1 or {len(drive)} rows.")

    model, reason = choose_model(net, drive, method, time)
    if model and method == "auto" and y0 is not None and not model.in_wells(y0):
        model, reason = None, "y0 is not in the wells, where the jump model starts"
    if model is not None:
        limit = model.stationary()
        shares = limit.probability if time is None else model.probability([time], y0)[0]
        error, when = _model_error(shares, reason), time or math.inf
        log_time = limit.log_settling_time
        latched = float(log_time.max()) > math.log(1e6 * net.relaxation_time())
        return TruthTable(shares, log_time, error, bits, when, "theory", reason, latched)

    checks.check_memory("The paths", 64 * paths * drive.numel(), "Use fewer rows or paths.")
    if y0 is None or time is None:
        run = gate_sampling.settle(net, drive, paths, time)
        shares, time, settled = run.shares[run.end], run.end, run.settled
    else:
        starts = y0[:, None].expand(len(drive), paths, -1)
        shares = gate_sampling.share_true(
            net, gate_sampling.states_at(net, drive, starts, np.array([time]))[0]
        )
        settled = torch.full_like(shares[:, 0], math.nan)
    error = gate_sampling.standard_error(shares, paths)
    return TruthTable(shares, settled.log(), error, bits, time, "simulation", reason)


def _read(net: NetworkEquation, table: BitTable) -> tuple[Tensor, Tensor, Tensor]:
    """Return a table's input bits, their additions to the bias, and its output bits."""
    outputs, (bits, wanted) = len(require_ports(net.ports).outputs), read_table(table)
    if wanted.shape[1] != outputs:
        raise ValueError(f"The table has {wanted.shape[1]} outputs, but this gate has {outputs}.")
    return bits, net.encode(bits), wanted


@torch.no_grad()
def reliability(
    net: NetworkEquation,
    table: BitTable,
    time: ArrayLike,
    *,
    method: str = "auto",
    paths: int = 2048,
) -> Reliability:
    """P(every output is right) for each row of a table, from the worst starting state.

    Args:
        net: A network with ports.
        table: Input bits to output bits: a dict such as `{(0, 1): 1}`, or a list of pairs.
        time: One time since the start, or increasing times.
        method: As in `truth_table`.
        paths: Simulated paths from each of the slowest starts.
    """
    (bits, drive, wanted), paths = _read(net, table), check_count("paths", paths, 16)
    time = checks.as_double("time", time)
    checks.check_sign("time", ts := checks.as_times("time", torch.atleast_1d(time)), zero=False)
    model, reason = choose_model(net, drive, method, float(ts[0]))
    if model is None:
        shares = gate_sampling.worst_case(net, drive, wanted, ts, paths, net.outputs)
        error, method = gate_sampling.standard_error(shares, paths), "simulation"
    else:
        shares = model.worst_case(wanted, ts)
        error, method = _model_error(shares, reason), "theory"
    shape = (*time.shape, -1)
    return Reliability(shares.view(shape), error.view(shape), bits, time, method, reason)


@torch.no_grad()
def answer_time(
    net: NetworkEquation,
    table: BitTable,
    probability: float = 0.95,
    *,
    method: str = "auto",
    paths: int = 2048,
) -> float:
    """How long a gate needs to be right with `probability` on every row, from any start.

    It is infinite only if the gate never gets there. The other arguments are those of
    `reliability`.

    Raises:
        ValueError: If the jump model does not hold, and the gate is too slow to simulate in about
            ten seconds. The message gives the model's figure, if there is one.
    """
    (_, drive, wanted), paths = _read(net, table), check_count("paths", paths, 16)
    probability = checks.as_probability("probability", probability)
    # Even a model that is in doubt tells whether a simulation has any chance.
    forced = method == "auto" and not obstacle(net)
    model, doubt = choose_model(net, drive, "theory" if forced else method, None)
    guess, limit = math.nan, gate_sampling.longest_run(net, paths * len(drive))
    if model is not None:
        guess = float(model.time_to(wanted, probability).max())
        # A gate in its last few per cent has all but forgotten its start. If it is too slow to
        # simulate, any race was over long before.
        doubt = doubt or (model.doubt(1.25 * guess) if guess < limit else None)
        if not doubt or method == "theory":
            return guess
    if not 100 * limit < guess < math.inf:
        time, limit = gate_sampling.answer_time(net, drive, wanted, probability, paths)
        if not math.isnan(time):
            return time
    theory = f' The jump model says {guess:.3g}, but {doubt}; method="theory" returns that figure.'
    raise ValueError(
        f"The gate is too slow to simulate: a search ends at t = {limit:.3g}, and cannot tell when "
        f"or whether it answers.{'' if math.isnan(guess) else theory} Fewer paths let the search "
        "go further, and reliability() gives the chance by a set time."
    )
