import math

import pytest
import torch

from noisytorch.dynamics import (
    BistableNetwork,
    CMOSTanhParams,
    JumpModel,
    Ports,
    answer_time,
    reliability,
)
from tests.dynamics.cases import ANSWERS, XOR, changed, looped
from tests.statistics import assert_std


def test_the_default_gate_computes_xor_by_theory_and_by_simulation():
    net = BistableNetwork.xor()
    theory, simulated = net.truth_table(), net.truth_table(method="simulation", paths=512)
    assert (theory.method, simulated.method) == ("theory", "simulation")
    assert theory.bits.int().tolist() == [list(bits) for bits in XOR]
    for table in (theory, simulated):
        assert (table.probability - ANSWERS).abs().max() < 0.025
        assert ((table.settling_time > 100) & (table.settling_time < 700)).all()
        assert "settling time" in repr(table)


def test_the_default_gate_computes_xor_from_any_start():
    net = BistableNetwork.xor()
    result = reliability(net, XOR, [2, 4, 8, 100, 300], method="simulation", paths=512)
    assert result.probability[-1].min() > 0.97
    # At first the worst start has a wrong readout. Later it has a right one and two wrong inputs.
    # By the jump model that gives 0.735 at t = 100.
    assert ((result.probability[3] - 0.735).abs() < 4 * result.error[3]).all()


@pytest.mark.parametrize(
    ("net", "hold"), [(BistableNetwork.xor(), 400), (CMOSTanhParams.xor().to_network(), 10e-6)]
)
def test_the_default_gates_follow_every_change_of_their_inputs(net, hold):
    rows = torch.cartesian_prod(torch.arange(4), torch.arange(4)).T.repeat(1, 16)
    rows = torch.cat([rows, rows[:1]])
    waveform = net.encode(list(XOR))[torch.cat([rows, rows[:1]])]
    ys = net.simulate(hold * torch.arange(4), waveform=waveform)[1:, :, 0]
    assert ((ys > 0) == ANSWERS[rows, 0]).double().mean() > 0.98


def test_a_latched_gate_does_not_pass_for_a_working_one():
    net = changed(BistableNetwork.xor(), diffusion=0.05)
    assert "LATCHED" in str(net.truth_table())
    assert not BistableNetwork.xor().truth_table().latched
    assert answer_time(net, XOR) > 1e100
    table = net.truth_table(100, method="simulation", paths=256)
    assert table.settling_time.isinf().all()
    assert "NOT SETTLED" in str(table)


def test_a_search_for_the_long_run_gives_up_and_says_so(monkeypatch):
    monkeypatch.setattr("noisytorch.dynamics.simulation.gate_sampling._BUDGET", 1e7)
    net = changed(BistableNetwork.xor(), diffusion=0)
    table = net.truth_table(paths=128)
    assert table.settling_time.isinf().all()
    assert table.time < math.inf
    assert answer_time(net, XOR, paths=128) == math.inf


@pytest.mark.parametrize(
    ("size", "values", "time", "reason"),
    [
        (13, {}, 20, "up to 12 elements"),
        (3, {"diffusion": 3}, None, "too shallow"),
        (3, {"own": 0.5}, None, "self-coupling above its decay"),
        (3, {"correlation_time": 0.1}, 20, "white noise"),
        (3, {}, 2, "too short"),
        (4, {"strength": 4, "diffusion": 0.7}, 200, "race"),
    ],
)
def test_where_the_theory_fails_the_table_is_simulated_and_says_so(size, values, time, reason):
    table = looped(size, **values).truth_table(time, inputs=torch.zeros(size), paths=256)
    assert table.method == "simulation"
    assert reason in table.reason
    assert f"Simulated, because {table.reason}" in str(table)


def test_a_fast_neighbour_is_left_to_simulation():
    net = BistableNetwork([[4, 2], [0, 300]], [1, 100], [0.3, 0], [1.5, 13])
    table, forced = (
        net.truth_table(inputs=[0, 0], method=m, paths=512) for m in ("auto", "theory")
    )
    assert "faster than their neighbours" in table.reason
    truth = net.statistics(400, burn_in=100, paths=128, bins=1).occupancy[:, 0].mean()
    assert abs(table.probability[0, 0] - truth) < 5 * table.error[0, 0]
    assert abs(forced.probability[0, 0] - truth) > 0.08
    assert forced.error.isnan().all()
    assert "in doubt" in str(forced)


def test_a_start_counts_and_one_outside_the_wells_is_simulated():
    net = BistableNetwork([[5.0]], 1, 0.1, 1, ports=Ports(inputs=0, level=0.01))
    inside, outside = (net.truth_table(50, y0=[y]) for y in (-5, -0.3))
    assert (inside.method, outside.method) == ("theory", "simulation")
    assert inside.probability.max() < 0.01
    assert ((outside.probability > 0.1) & (outside.probability < 0.5)).all()


def test_the_stated_error_is_the_scatter_of_the_estimate():
    net = BistableNetwork([[3.0]], 1, 0, 1)
    table = net.truth_table(0.5, inputs=torch.zeros(20_000, 1), y0=[0.2], paths=64)
    assert_std(table.probability, table.error.mean())


def test_theory_and_simulation_agree_on_the_time_to_answer():
    net, table = BistableNetwork([[4.0]], 1, 0, 1.5, ports=Ports(inputs=0, level=0.7)), {0: 0, 1: 1}
    exact = float(JumpModel(net, [0.7]).time_to([1], 0.9).detach())
    assert answer_time(net, table, 0.9) == pytest.approx(exact)
    assert answer_time(net, table, 0.9, method="simulation") == pytest.approx(exact, rel=0.12)
    assert answer_time(net, {0: 1}) == math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: changed(net, ports=None).truth_table(), "ports=Ports"),
        (lambda net: net.truth_table(-1), "time must be positive"),
        (lambda net: net.truth_table(method="guess"), 'method must be "auto"'),
        (lambda net: net.truth_table(y0=torch.zeros(5)), "y0 needs a time"),
        (lambda net: changed(net, diffusion=0).truth_table(method="theory"), "has no theory"),
        (lambda net: reliability(net, {(0, 1, 1): 1}, 9), "has 2 inputs"),
        (lambda net: reliability(net, {(0, 1): (1, 1)}, 9), "has 2 outputs"),
        (lambda net: reliability(net, {(0, 2): 1}, 9), "must be booleans"),
        (lambda net: reliability(net, {}, 9), "table must map"),
        (lambda net: answer_time(net, XOR, 1), "probability must be below 1"),
    ],
)
def test_bad_requests_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(BistableNetwork.xor())


def test_a_gate_too_slow_to_simulate_is_not_said_never_to_answer(monkeypatch):
    monkeypatch.setattr("noisytorch.dynamics.simulation.gate_sampling._BUDGET", 1e7)
    net = changed(BistableNetwork.xor(), diffusion=[3.2, 2.5, 2.5, 2.5, 2.5])
    with pytest.raises(ValueError, match="cannot tell when or whether"):
        answer_time(net, XOR, 0.8, method="simulation", paths=128)
    monkeypatch.setattr(BistableNetwork, "simulate", None)  # The theory says not to try.
    with pytest.raises(ValueError, match=r"says \d.*e\+08, but the wells of element 0"):
        answer_time(net, XOR, 0.8)
    assert 1e8 < answer_time(net, XOR, 0.8, method="theory") < 1e9
    quiet = changed(net, diffusion=0.3 * BistableNetwork.xor().diffusion)
    assert 1e22 < answer_time(quiet, XOR, 0.9) < 1e23


def test_a_simulated_gate_that_settles_on_a_wrong_answer_never_answers():
    net = BistableNetwork([[1.5]], 1, 0, 1, ports=Ports(inputs=0, level=0.3))
    assert answer_time(net, {0: 0, 1: 1}) == math.inf
