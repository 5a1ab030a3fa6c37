import itertools
import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import noisytorch as nt
from experiments.semenova.networks import Recurrent, feedforward, mixed_noise
from noisytorch.snr import methods
from noisytorch.snr.sampler import open_sampler
from tests.models import ALL_FOUR, Calls, mlp, seeded, tiny_pretrained

NOISE = ALL_FOUR.scaled(0.25)


def rms(model, inputs, repeats=100, **options):
    report = nt.measure_snr(model, inputs, repeats=repeats, **options)
    return report.std.square().mean().sqrt().item()


def measured_gain(plan, model, inputs, **options):
    return rms(model, inputs, **options) / rms(plan.apply(model), inputs, **options)


def relu_mlp(noise=NOISE):
    return nt.add_noise(seeded(mlp, 4, 12, 3, activation=nn.ReLU), noise)


def calibrated():
    model = relu_mlp(replace(NOISE, relative=True))
    return nt.calibrate(model, torch.randn(200, 4), input_bits=6, output_bits=5)


def with_weight_noise():
    return nt.add_weight_noise(relu_mlp(), nt.WeightNoise(0.03, 0.03, 0.002))


def signs():
    model = Calls(lambda s, x: s.b(s.a(x).sign()), a=nn.Linear(4, 12), b=nn.Linear(12, 3))
    return nt.add_noise(model, NOISE)


def cnn():
    layers = [nn.Conv1d(1, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9, 2)]
    return nt.add_noise(nn.Sequential(*layers), NOISE)


MODELS = {
    "relu": (relu_mlp, (4,)),
    "saturating": (lambda: nt.add_noise(mlp(4, 12, 12, 3), ALL_FOUR.scaled(1.3)), (4,)),
    "converters": (calibrated, (4,)),
    "weight noise": (with_weight_noise, (4,)),
    "one chip": (lambda: nt.program(with_weight_noise()), (4,)),
    "signs": (signs, (4,)),
    "cnn": (cnn, (1, 4)),
    "lstm": (lambda: nt.add_noise(nn.LSTM(2, 6, 2, batch_first=True), NOISE), (3, 2)),
    "wrapped": (lambda: nt.NoiselessReadout(relu_mlp()), (4,)),
    "mitigated": (lambda: nt.mitigate(relu_mlp(), "*", copies=2, ghosts=1), (4,)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_gain_holds_on_held_out_inputs(name):
    build, shape = MODELS[name]
    model, (x, held_out) = build(), torch.randn(2, 800, *shape)
    before = nt.noise_config(model)
    plan = nt.plan_mitigation(model, x, extra_neurons=3)
    assert nt.noise_config(model) == before
    assert 2.5 < plan.extra_neurons <= 3
    assert plan.predicted_gain > 1.2
    # All inputs of a pass share its chip, so it takes more passes to average chips.
    gain = measured_gain(plan, model, held_out, repeats=2000 if plan.chips == "many" else 100)
    assert plan.held_out == 400
    assert gain == pytest.approx(plan.predicted_gain, rel=0.07)
    assert nt.noise_config(plan.undo(model)) == before


def test_the_gain_holds_for_one_input_to_a_transformer():
    model, inputs = tiny_pretrained("distilbert")
    nt.add_noise(model, mixed_noise(correlated_multiplicative=1e-3))
    plan = nt.plan_mitigation(model, inputs, extra_neurons=0.5)
    gain = measured_gain(plan, model, inputs, repeats=2000)
    assert gain == pytest.approx(plan.predicted_gain, rel=0.07)


def test_predict_snr_has_the_std_and_budget_of_a_mitigated_model():
    noise = nt.Noise(additive=0.1, correlated_additive=0.3)
    model = nn.Sequential(nt.NeuronNoise(noise), nt.NeuronNoise(nt.Noise(multiplicative=0.1)))
    nt.mitigate(model, "0", copies=4, ghosts=4)
    nt.mitigate(model, "1", copies=4, pilots=4, pilot_level=1.0)
    report = nt.predict_snr(model, torch.ones(1, 3), rtol=0.005)
    torch.testing.assert_close(report.std, torch.full((1, 3), 0.1), rtol=0.025, atol=0)
    assert report.budget["0"]["additive"] == pytest.approx(0.5, abs=0.02)
    assert report.budget["1"]["multiplicative"] == pytest.approx(0.5, abs=0.02)
    assert not report.budget["0"].get("correlated_additive")


def test_no_other_design_within_the_budget_is_better():
    model = nn.Sequential(nt.NeuronNoise(NOISE), nn.Linear(2, 1))
    model[1].weight.data = torch.tensor([[1.0, 0.5]])
    x = (torch.rand(50, 2) - 0.2).repeat(1000, 1)
    plan = nt.plan_mitigation(model, x[:50], extra_neurons=4)
    stds = {}
    for copies, ghosts in itertools.product(range(1, 6), range(9)):
        for pilots in {0, 10 - 2 * copies - ghosts} if 2 * copies + ghosts <= 10 else ():
            design = nt.Redundancy(copies=copies, ghosts=ghosts, pilots=pilots, pilot_level=x.max())
            model[0].redundancy = design
            stds[design] = seeded(model, x).view(1000, 50).var(0).mean().sqrt().item()
    planned = seeded(plan.apply(model), x).view(1000, 50).var(0).mean().sqrt().item()
    assert planned <= 1.01 * min(stds.values())


@pytest.mark.parametrize(
    ("kind", "design"),
    [
        ("additive", {"copies": 3}),
        ("multiplicative", {"copies": 3}),
        ("correlated_additive", {"ghosts": 1}),
        ("correlated_multiplicative", {"pilots": 1, "pilot_level": 2.0}),
    ],
)
def test_each_kind_of_noise_gets_its_own_remedy(kind, design):
    site = nt.NeuronNoise(nt.Noise(**{kind: 0.1}))
    plan = nt.plan_mitigation(site, [[2.0, -1.0, 0.5]], extra_neurons=2)
    assert plan.sites[""].after == nt.Redundancy(**design)
    assert plan.predicted_gain > 1e4 or plan.predicted_gain == pytest.approx(3**0.5)


def test_a_site_behind_a_sign_is_not_overlooked():
    model = nt.set_noise(signs(), nt.Noise(additive=1e-3), "b")
    plan = nt.plan_mitigation(model, torch.randn(50, 4), extra_neurons=2)
    assert plan.sites["a"].added > 5 * plan.sites["b"].added


def test_a_site_gets_no_neurons_for_the_noise_of_its_tiles():
    model = Calls(lambda s, x: s.a(x) + s.b(x), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    loud, x = nt.Noise(additive=0.3), torch.randn(64, 32)
    nt.deploy(model, nt.Crossbar(noise=loud), x, layers="a")
    nt.add_noise(nt.add_noise(model, loud.scaled(0.03), after="a"), loud, after="b")
    plan = nt.plan_mitigation(model, x, extra_neurons=3)
    assert (plan.sites["a"].added, plan.sites["b"].added) == (0, 192)


@pytest.mark.parametrize("goal", [{"extra_neurons": 3}, {"target_gain": 1.99}])
def test_the_curve_of_a_gain_is_the_variance_that_copies_leave(goal):
    plan = nt.plan_mitigation(nt.NeuronNoise(nt.Noise(additive=0.1)), torch.ones(1, 5), **goal)
    assert [plan.goal] == list(goal)
    assert plan.curve[:4] == tuple(pytest.approx((n, 1 / (1 + n))) for n in range(4))
    assert plan.plot().axes[0].get_xlabel() == "Extra neurons (%)"


@settings(max_examples=10)
@given(st.floats(0, 6), st.tuples(*[st.sampled_from([0, 0.01, 0.3])] * 4))
def test_a_plan_keeps_its_budget_and_does_no_harm(budget, levels):
    kinds = ("additive", "multiplicative", "correlated_additive", "correlated_multiplicative")
    model, x = relu_mlp(nt.Noise(**dict(zip(kinds, levels, strict=True)))), torch.randn(100, 4)
    plan = nt.plan_mitigation(model, x, extra_neurons=budget)
    assert plan.extra_neurons <= budget
    assert plan.predicted_gain >= 1
    assert seeded(rms, model, x) >= 0.99 * seeded(rms, plan.apply(model), x)
    assert torch.equal(nt.set_noise(model, nt.Noise())(x), nt.remove_noise(relu_mlp())(x))


@pytest.mark.parametrize(
    ("name", "target"), [("relu", 4), ("converters", 2), ("weight noise", 1.5)]
)
def test_a_target_gets_the_fewest_neurons(name, target):
    model, x = MODELS[name][0](), torch.randn(200, 4)
    plan = nt.plan_mitigation(model, x, target_gain=target)
    assert plan.predicted_gain >= target
    fewer = nt.plan_mitigation(model, x, extra_neurons=0.75 * plan.extra_neurons)
    assert fewer.predicted_gain < target
    assert measured_gain(plan, model, x, repeats=300) == pytest.approx(target, rel=0.07)


def test_a_target_is_met_in_whole_copies():
    site = nt.NeuronNoise(nt.Noise(additive=0.1))
    for target, copies in ((1, 1), (1.01, 2), (2.99, 9), (3.01, 10)):
        plan = nt.plan_mitigation(site, torch.ones(1, 5), target_gain=target)
        assert plan.sites[""].after.copies == copies


def test_an_unreachable_target_names_the_best_gain_and_its_limit():
    layer, x = nt.add_noise(nn.Linear(4, 3), nt.Noise(additive=0.3)), torch.eye(4).repeat(20, 1)
    with pytest.raises(ValueError, match="best gain is 100, at the limit of 10,000"):
        nt.plan_mitigation(layer, x, target_gain=1e3)
    nt.add_weight_noise(layer, nt.WeightNoise(read=0.1 / layer.weight.abs().max().item()))
    with pytest.raises(ValueError, match="the weights' read noise") as raised:
        nt.plan_mitigation(layer, x, target_gain=5)
    best = float(str(raised.value).split("best gain is ")[1].split(". ")[0])
    assert best == pytest.approx(math.sqrt(10), rel=0.04)
    with pytest.raises(ValueError, match="no noise reaches"):
        nt.plan_mitigation(relu_mlp(nt.Noise()), x, target_gain=2)


def test_neurons_count_once_whatever_reuses_them():
    def count(model, *shape):
        plan = nt.plan_mitigation(model, torch.rand(*shape), extra_neurons=0)
        return {name: (site.neurons, site.layers) for name, site in plan.sites.items()}

    assert count(Recurrent(NOISE), 2, 3, 1) == {"input": (1, 1), "cell": (200, 1), "output": (1, 1)}
    assert count(nt.add_noise(nn.GRU(2, 5, 3, bidirectional=True), NOISE), 4, 2, 2) == {"": (30, 6)}
    assert count(cnn(), 7, 1, 4) == {"0": (9, 1), "3": (2, 1)}
    relu = nn.ReLU()
    reused = nn.Sequential(nn.Linear(2, 5), relu, nn.Linear(5, 7), relu)
    assert count(nt.add_noise(reused, NOISE, after=nn.ReLU), 3, 6, 2) == {"1": (12, 2)}


def test_a_plan_prints_what_to_build_and_survives_a_config():
    model = feedforward(mixed_noise())
    plan = nt.plan_mitigation(model, [[0.5]], extra_neurons=8 / 402)
    title, header, *rows = str(plan).splitlines()
    assert title == f"Gain {plan.predicted_gain:.3g} for 8 extra neurons (2.0% of 402)"
    assert header.split()[:5] == ["site", "neurons", "copies", "ghosts", "pilots"]
    assert rows[0].split() == ["0", "1", "5", "-", "-", "-", "4"]
    assert rows[-1] == "2 more sites get nothing."
    config = json.loads(json.dumps(nt.noise_config(plan.apply(plan.apply(model)))))
    twin = nt.load_noise_config(feedforward(nt.Noise()), config)
    assert nt.noise_sites(twin)["0"].redundancy.copies == 5
    with pytest.raises(ValueError, match="lacks: 1 and 3"):
        plan.apply(relu_mlp())
    with pytest.raises(ValueError, match=r"0.weight shaped \(99, 4\) in place of \(12, 4\)"):
        nt.plan_mitigation(relu_mlp(), torch.ones(4), extra_neurons=1).apply(
            nt.add_noise(mlp(4, 99, 3), NOISE)
        )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_planning_is_seeded_and_leaves_the_model(mode):
    model, x = relu_mlp().train(), torch.randn(100, 4)
    wrapper = nt.InputDuplication(model, 3, site="0")
    before = nt.noise_config(model)
    expected = seeded(nt.plan_mitigation, wrapper, x, extra_neurons=4)
    with mode():
        assert seeded(nt.plan_mitigation, wrapper, x.numpy(), extra_neurons=4) == expected
    assert nt.noise_config(model) == before
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_output_chooses_what_is_protected():
    model = Calls(lambda s, x: (s.a(x), s.b(x)), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    nt.add_noise(model, NOISE)
    plan = nt.plan_mitigation(model, torch.randn(99, 4), extra_neurons=2, output=lambda y: y[1])
    assert (plan.sites["a"].added, plan.sites["b"].added) == (0, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass one of"),
        ({"extra_neurons": 1, "target_gain": 2}, "Pass one of"),
        ({"extra_neurons": -1}, "at least 0"),
        ({"extra_neurons": 1e5}, "at most 10,000"),
        ({"extra_neurons": 1, "rtol": 0}, "between 0 and 1"),
        ({"target_gain": 0.5}, "at least 1"),
        ({"target_gain": math.nan}, "finite"),
        ({"extra_neurons": 1, "output": torch.log}, "NaN or infinite"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nt.plan_mitigation(relu_mlp(), torch.randn(50, 4), **options)


def test_no_sites_and_an_empty_batch_are_refused():
    with pytest.raises(ValueError, match="No site saw a signal"):
        nt.plan_mitigation(relu_mlp(), torch.randn(0, 4), extra_neurons=1)
    with pytest.raises(ValueError, match="no noise sites"):
        nt.plan_mitigation(mlp(), torch.randn(5, 4), extra_neurons=1)


@pytest.mark.parametrize("method", ["gradient", "sampled"])
def test_the_summed_variance_matches_each_outputs(method):
    model, x = relu_mlp(ALL_FOUR), torch.randn(20, 4)
    expected = nt.measure_snr(model, x, repeats=10_000).std.square().sum().item()
    with open_sampler(model, x) as sampler:
        total = methods.estimate(sampler, methods.Goal(0.007, method=method, summed=True))
    assert 0 < total.error <= 0.007
    assert (total.variance / expected) ** 0.5 == pytest.approx(1, abs=4 * 0.007)


def test_a_class_that_seldom_flips_gets_a_finite_gain():
    site = nt.NeuronNoise(nt.Noise(additive=0.2))
    x = torch.tensor([[0.0, 0.5]]).expand(16, 2)
    plan = nt.plan_mitigation(site, x, extra_neurons=4.0, output=lambda y: y.argmax(-1))
    # Each is a coin, which flips if the difference of two noises exceeds 0.5.
    before, after = (torch.special.ndtr(torch.tensor(-2.5 * (m / 2) ** 0.5)) for m in (1, 5))
    expected = (before * (1 - before) / after).sqrt().item()
    assert plan.predicted_gain == pytest.approx(expected, abs=1.5 * plan.gain_error)
    assert plan.gain_error / 2 < 0.2 * expected
