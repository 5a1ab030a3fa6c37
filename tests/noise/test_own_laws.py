"""A user's own law gives the right result in every call."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import noisytorch as nt
from tests.models import ALL_FOUR, Calls, mlp, neuron_std, seeded
from tests.own_physics import Flicker, Speckle, Telegraph, Unruly, WithShots
from tests.snr.checks import assert_agrees, assert_budget
from tests.statistics import SIGMAS, assert_mean, assert_std
from tests.training.lightning_models import Regressor, loader, trainer

X = torch.tensor([0.25, -1.0, 2.0])
MANY = X.repeat(60_000, 1)
# Each law, with its variance by kind at X, on a full scale of 4.
LAWS = {
    "speckle": (Speckle(0.1), {"speckle": 0.01 * X.abs()}),
    "flicker": (Flicker(0.1, 0.01), {"flicker": X**2 * np.expm1(0.01), "floor": 0.0016 + 0 * X}),
    "telegraph": (Telegraph(0.1), {"telegraph": 0.01 + 0 * X}),
    "subclass": (
        WithShots(additive=0.1, shots=0.2),
        {"additive": 0.01 + 0 * X, "shots": 0.04 * X.abs()},
    ),
    "sum": (
        Telegraph(0.1) + Telegraph(0.1) + nt.Noise(additive=0.1),
        {"telegraph": 0.02 + 0 * X, "additive": 0.01 + 0 * X},
    ),
}
EACH_LAW = pytest.mark.parametrize(("law", "variances"), LAWS.values(), ids=LAWS)


def site_of(law):
    site = nt.NeuronNoise(law)
    site.range = nt.Range(4.0)
    return site


def std_of(variances):
    return sum(variances.values()).sqrt()


def assert_spread(samples, std):
    """A two-valued noise has a std with no scatter to speak of."""
    assert_std(samples + 0.05 * torch.randn_like(samples), (std**2 + 0.05**2).sqrt())


@EACH_LAW
def test_a_pass_compiled_scaled_and_noiseless(law, variances):
    site = site_of(law)
    torch.compiler.reset()
    for run in site, torch.compile(nn.Sequential(site), fullgraph=True, backend="aot_eager"):
        assert_mean(run(MANY), X)
        assert_spread(run(MANY), std_of(variances))
        with nt.scaled_noise(site, 3):
            assert_spread(run(MANY), 3 * std_of(variances))
        with nt.noiseless(site):
            assert torch.equal(run(X), X)


@EACH_LAW
def test_both_snr_functions_and_the_budget(law, variances):
    site = site_of(law)
    for report in nt.measure_snr(site, X, repeats=30_000), nt.predict_snr(site, X, rtol=0.004):
        assert ((report.std - std_of(variances)).abs() <= SIGMAS * report.std_error + 1e-4).all()
    expected = {("", kind): variance.sum() for kind, variance in variances.items()}
    assert_budget(report, expected, 4 * report.budget_error + 0.005)
    assert all(kind in str(report) for kind in variances)
    assert report.plot().axes[0].get_legend() is not None
    if isinstance(law, Speckle | WithShots):  # On a clean signal, these are linear in their draws.
        assert torch.allclose(nt.predict_snr(site, X, method="exact").std, std_of(variances))
    with pytest.raises(ValueError, match="not linear"):
        nt.predict_snr(nn.Sequential(site, site), X, method="exact")


@EACH_LAW
def test_the_penalty(law, variances):
    penalty = nt.noise_penalty(site_of(law), X, probes=3)
    assert penalty.item() == pytest.approx(sum(variances.values()).mean().item(), rel=2e-3)


@EACH_LAW
def test_a_config(law, variances):
    site = site_of(law.scaled(2))
    twin = nt.load_noise_config(site_of(nt.Noise()), json.loads(json.dumps(nt.noise_config(site))))
    assert twin.noise == site.noise
    assert torch.equal(seeded(twin, X), seeded(site, X))


def test_gradients_follow_a_smooth_law_and_refuse_a_step():
    model, x = nt.add_noise(mlp(), Speckle(0.2)), torch.randn(2, 4)
    assert_agrees(nt.predict_snr(model, x, method="gradient", rtol=0.005), model, x)
    with pytest.raises(ValueError, match="through sign"):
        nt.predict_snr(nt.set_noise(model, Telegraph(0.1)), x, method="gradient")


def test_a_recurrence_feeds_the_law_back():
    layer, x = nn.GRU(2, 3), torch.randn(1, 1, 2).expand(4, 40_000, 2)
    cell, state = nn.GRUCell(2, 3), None
    cell.load_state_dict({name[:-3]: value for name, value in layer.state_dict().items()})
    for step in x:
        state = cell(step, state)
        state = state + 0.3 * state.abs().sqrt() * torch.randn_like(state)
    found = nt.add_noise(layer, Speckle(0.3))(x)[0][-1]
    assert_std(found, found.std(0) + (state.std(0) - found.std(0)).detach() / 2**0.5)


@pytest.mark.parametrize("law", [Speckle(0.1), Unruly(0.1)])
def test_copies_average_any_law(law):
    site = nt.NeuronNoise(law)
    assert_std(nt.mitigate(site, "", copies=25)(torch.ones(50_000, 1)), 0.02)
    plan = nt.plan_mitigation(nt.mitigate(site, ""), torch.ones(1, 50), extra_neurons=3)
    assert plan.sites[""].after == nt.Redundancy(copies=4)
    assert plan.predicted_gain == pytest.approx(2, abs=2 * plan.gain_error)


@dataclass(frozen=True, kw_only=True)
class ByHand(nt.Noise):
    def apply(self, signal, draw):
        return super().apply(signal, draw)


def test_ghosts_and_pilots_run_one_by_one_equal_their_closed_form():
    more = nt.Redundancy(copies=3, ghosts=2, pilots=4, pilot_level=1.5)
    fast, literal = sites = [
        nt.NeuronNoise(kind(**vars(ALL_FOUR.scaled(0.5)))) for kind in (nt.Noise, ByHand)
    ]
    fast.redundancy = literal.redundancy = more
    expected, found = (torch.cat([y := site(MANY), y.sum(1, True)], 1) for site in sites)
    assert_std(found, found.std(0) + (expected.std(0) - found.std(0)) / 2**0.5)
    torch.testing.assert_close(*(nt.noise_penalty(site, X, probes=3) for site in sites))


def test_the_planner_gives_pilots_to_a_shared_gain():
    site = site_of(Flicker(0.1, 0.001))
    plan = nt.plan_mitigation(site, X[None], extra_neurons=1)
    assert plan.sites[""].after.pilots == 3
    assert plan.predicted_gain > 10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_callback_calibrates_scales_and_stores_it(tmp_path):
    module = Regressor(nt.add_noise(mlp(), Flicker(0.1, 0.02)))
    fitter = trainer(nt.training.NoiseAwareTraining(draws=2), max_epochs=3)
    fitter.fit(module, loader(), loader(16))
    assert fitter.callback_metrics["loss_noisy_error"] > 0
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    config = torch.load(tmp_path / "last.ckpt", weights_only=True)["noise_config"]
    sites = nt.noise_sites(nt.load_noise_config(Regressor(mlp()), config)).values()
    assert all(site.noise == Flicker(0.1, 0.02) and site.range for site in sites)


def test_equal_arguments_give_equal_draws_and_a_subclass_without_a_formula_keeps_the_kernel():
    @dataclass(frozen=True)
    class Cancelling(nt.NoiseLaw):
        def apply(self, signal, draw):
            return draw.magnitude + draw("a") - draw("a")

    class Named(nt.Noise):
        pass

    torch.testing.assert_close(nt.NeuronNoise(Cancelling())(X), X.abs())
    report = nt.predict_snr(nt.NeuronNoise(Named(**vars(ALL_FOUR))), X, method="exact")
    torch.testing.assert_close(report.std, neuron_std(X).float())


def test_a_law_with_a_tensor_field_and_an_unknown_class_in_a_config():
    @dataclass(frozen=True)
    class Uneven(nt.NoiseLaw):
        levels: torch.Tensor

        def apply(self, signal, draw):
            return signal + self.levels * draw("uneven")

    config = json.loads(json.dumps(nt.noise_config(nt.NeuronNoise(Uneven(X.abs())))))
    site = nt.load_noise_config(nt.NeuronNoise(nt.Noise()), config)
    assert_std(site(MANY), X.abs())
    config["sources"][0]["noise"]["class"] = "os.system"
    with pytest.raises(ValueError, match="no classes called system"):
        nt.load_noise_config(site, config)


def law_with(apply):
    return type("Odd", (nt.NoiseLaw,), {"apply": apply})()


def test_what_cannot_be_honoured_is_refused():
    class Shots(nt.NeuronNoise):
        def forward(self, signal):
            return torch.poisson(signal)

    class Loose(nt.NoiseLaw):
        def __init__(self, level):
            self.level = level

    for request, message in [
        (lambda: Shots(ALL_FOUR), "Write its formula as a NoiseLaw"),
        (lambda: nt.NeuronNoise(Loose(1)), "with its settings as fields"),
        (lambda: nt.NeuronNoise(nt.NoiseLaw()), "must define apply"),
        (lambda: nt.NeuronNoise(law_with(lambda _, x, d: x.add_(1))), "changes its first"),
        (lambda: nt.NeuronNoise(law_with(lambda _, x, d: x.sum()))(X), "shaped like its first"),
        (lambda: nt.NeuronNoise(Flicker(0.1, 0.1))(X), "calibrate"),
        (lambda: nt.analytic.neuron(1.0, WithShots(shots=1)), "with its own formula"),
    ]:
        with pytest.raises((TypeError, RuntimeError), match=message):
            request()


PRIVATE = np.random.default_rng(0)


@pytest.mark.parametrize("own", [torch.randn_like, lambda x: float(PRIVATE.normal())])
def test_randomness_that_is_not_ours_is_no_noise_free_baseline(own):
    model = Calls(lambda m, x: m.site(x) + own(x), site=nt.NeuronNoise(nt.Noise(additive=0.5)))

    def power(model):
        return -model(torch.zeros(9)).square().mean()

    for analysis in nt.noise_sweep, lambda *args: nt.noise_tolerance(*args, max_drop=1):
        with pytest.raises(ValueError, match="randomness of its own"):
            analysis(model, power)
    assert nt.noise_sweep(model, power, clean=0.0).clean == 0
    report = nt.predict_snr(model, [0.0], rtol=0.03)
    assert report.std.item() == pytest.approx(1.25**0.5, abs=SIGMAS * report.std_error.item())
    assert report.clean.abs() < SIGMAS / 128**0.5


def add_in_place(signal, draw):
    signal += 0.1 * draw("hum")
    return signal


def add_through_numpy(signal, draw):
    signal.numpy()[...] += 0.1 * draw("hum").numpy()
    return signal


@pytest.mark.parametrize("formula", [add_in_place, add_through_numpy, lambda x, _: x.relu_()])
def test_a_law_that_writes_to_its_signal_is_refused(formula):
    law = law_with(lambda _, signal, draw: formula(signal, draw))
    for use in nt.NeuronNoise, lambda law: nt.Crossbar(noise=nt.Noise(additive=1) + law):
        with pytest.raises(TypeError, match="changes its first argument"):
            use(law)


def test_a_law_in_numpy_with_a_straight_through_gradient():
    def on_the_bench(_, signal, draw):
        measured = signal.detach().numpy() + 0.1 * np.random.randn(*signal.shape)
        return signal + (torch.as_tensor(measured, dtype=signal.dtype) - signal).detach()

    np.random.seed(0)
    layer = nn.Linear(50, 4, bias=False)
    model = nn.Sequential(nt.NeuronNoise(law_with(on_the_bench)), layer)
    report = nt.predict_snr(model, torch.randn(50), rtol=0.01)
    assert ((report.std - 0.1 * layer.weight.norm(dim=1)).abs() < SIGMAS * report.std_error).all()
    plan = nt.plan_mitigation(model, torch.randn(2, 50), extra_neurons=3, rtol=0.05)
    assert plan.predicted_gain == pytest.approx(2, abs=2 * plan.gain_error)
    x = torch.ones(5000, 50)
    tiles = nt.deploy(layer, nt.Crossbar(noise=law_with(on_the_bench)), x)
    expected = (0.1 * layer.weight.abs().amax(1)).square().mean().item()
    assert nt.noise_penalty(tiles, x).item() == pytest.approx(expected, rel=0.04)


def test_a_config_tells_two_classes_of_one_name_apart():
    def defined(power):
        @dataclass(frozen=True)
        class Twin(nt.NoiseLaw):
            level: float

            def apply(self, signal, draw):
                return signal + self.level * signal.abs() ** power * draw("twin")

        return Twin(0.1)

    laws = defined(1), defined(2), defined(1)
    for law in laws:
        config = json.loads(json.dumps(nt.noise_config(site_of(law))))
        twin = nt.load_noise_config(site_of(nt.Noise()), config)
        assert torch.equal(seeded(twin, X), seeded(site_of(law), X))
    del config["sources"][0]["noise"]["class fingerprint"]  # As format 2 has it.
    with pytest.raises(ValueError, match="3 classes called Twin"):
        nt.load_noise_config(site_of(nt.Noise()), config)
