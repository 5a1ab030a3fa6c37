import math

import pytest
import torch

from noisytorch import dynamics
from noisytorch.dynamics import BistableNetwork, CMOSTanhParams, Element
from tests.dynamics.cases import XOR, Cubic
from tests.statistics import assert_mean


class Geometric(BistableNetwork):
    def g(self, t, y):
        return self.diffusion * y


class Restated(BistableNetwork):
    def f(self, t, y):
        return super().f(t, y)

    def g(self, t, y):
        return super().g(t, y)


def single(kind, diffusion=0, **options):
    return kind([[0.0]], 1, 0, diffusion, **options).requires_grad_(False)


def test_simulate_follows_a_subclass_to_its_own_wells():
    ys = single(Cubic).simulate([0, 10], y0=[[-0.1], [2]])
    torch.testing.assert_close(ys[-1], torch.tensor([[-1.0], [1]]))


@pytest.mark.parametrize("method", ["heun", "euler"])
def test_the_same_equation_restated_has_the_kernels_path_and_gradients(method):
    options = {"inputs": torch.randn(3, 5), "waveform": torch.randn(3, 5), "method": method}
    results = []
    for net in (BistableNetwork.xor().double(), Restated.xor().double()):
        torch.manual_seed(1)
        ys = net.requires_grad_().simulate([1, 1.5, 7], check_gradient=False, **options)
        results.append((ys, torch.autograd.grad(ys.square().sum(), list(net.parameters()))))
    torch.testing.assert_close(*results)


def test_an_f_set_on_the_instance_sees_the_time_and_takes_gradients():
    net, gain = single(BistableNetwork).double(), torch.tensor(2.0, requires_grad=True)
    net.f = lambda t, y: gain * t.expand_as(y)
    ys = net.simulate([1, 1.25, 3], dt=0.002).flatten()
    assert ys.tolist() == pytest.approx([0, 1.25**2 - 1, 8])
    assert float(torch.autograd.grad(ys[-1], gain)[0]) == pytest.approx(4)


@pytest.mark.parametrize(
    ("sde_type", "method", "rate"),
    [("ito", "heun", -1), ("ito", "euler", -1), ("stratonovich", "heun", -1 + 0.8**2 / 2)],
)
def test_a_g_that_depends_on_the_state_is_read_as_sde_type_says(sde_type, method, rate):
    net = single(Geometric, 0.8)
    net.sde_type = sde_type
    ys = net.simulate([0, 1], y0=[1], paths=40_000, dt=0.004, method=method)
    assert_mean(ys[-1], math.exp(rate))


def test_a_subclass_sets_its_own_default_step():
    class Coarse(BistableNetwork):
        def default_step(self):
            return 0.5

    assert float(single(Coarse).simulate([0, 1], y0=[1], method="euler")[-1]) == 0.25


def test_the_step_limit_of_the_tanh_form_does_not_bind_another_equation():
    net = Cubic([[0.0]], 1000, 0, 0).requires_grad_(False)
    assert float(net.simulate([0, 10], y0=[2], dt=0.1)[-1]) == pytest.approx(1)


def test_what_simulate_cannot_follow_is_refused():
    class Joint(BistableNetwork):
        def f_and_g(self, t, y):
            return -y, y

    class Stratonovich(Geometric):
        sde_type = "stratonovich"

    with pytest.raises(TypeError, match="Joint has its own f_and_g"):
        single(Joint).simulate([0, 1])
    with pytest.raises(TypeError, match="no correlation_time"):
        single(Cubic, correlation_time=1).simulate([0, 1])
    with pytest.raises(ValueError, match='needs method="heun"'):
        single(Stratonovich).simulate([0, 1], method="euler")
    with pytest.raises(ValueError, match="shorter dt"):
        single(Cubic).simulate([0, 1], y0=[100], dt=0.1)
    with pytest.raises(ValueError, match=r"GB of memory.*no_grad"):
        Cubic.xor().simulate([0, 1e8])


@pytest.mark.parametrize(("kind", "term"), [(Cubic, "f"), (Geometric, "g")])
@pytest.mark.parametrize(
    "call",
    [
        lambda net: net.element(0),
        lambda net: net.reach(net.bias),
        lambda net: net.statistics(1, limits=(-1, 1), threshold=1),
        lambda net: net.truth_table(),
        lambda net: net.truth_table(1, y0=torch.zeros(5), method="simulation"),
        lambda net: dynamics.reliability(net, XOR, 1),
        lambda net: dynamics.answer_time(net, XOR),
        lambda net: net.response(1, 1),
        lambda net: dynamics.BistableLayer(net, time=1),
        dynamics.Mismatch(coupling=0.1).draw,
        dynamics.fixed_points,
        dynamics.JumpModel,
        dynamics.MeanField,
        CMOSTanhParams.from_network,
    ],
)
def test_what_relies_on_the_tanh_form_refuses_another_equation(call, kind, term):
    with pytest.raises(TypeError, match=f"{kind.__name__} has its own {term}, "):
        call(kind.xor())


def test_a_circuit_with_another_equation_has_no_netlist():
    class CubicCircuit(CMOSTanhParams):
        def to_network(self, time_unit=1.0):
            return Cubic.xor()

    with pytest.raises(TypeError, match="Cubic has its own f"):
        CubicCircuit.xor().to_spice()


@pytest.mark.parametrize("method", ["potential", "drift"])
def test_an_element_with_another_potential_is_refused(method):
    with pytest.raises(TypeError, match="Quartic has its own potential or drift"):
        type("Quartic", (Element,), {method: lambda self, y: y**4})(1, 2)


def test_a_subclass_that_keeps_the_equation_works_everywhere():
    class Counted(BistableNetwork):
        runs = 0

        def simulate(self, ts, **options):
            self.runs += 1
            return super().simulate(ts, **options)

    net = Counted.xor()
    assert net.truth_table().method == "theory"
    assert net.statistics(1).density.isfinite().all()
    net.truth_table(1, method="simulation", paths=16)
    assert net.runs > 0
