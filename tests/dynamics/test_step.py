"""The default step and the check of `dt`, against equipartition, Boltzmann and Lyapunov."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from noisytorch.dynamics import BistableLayer, BistableNetwork, Ports
from tests.dynamics.cases import cubic
from tests.statistics import assert_mean, assert_std

KT = 0.1


@pytest.fixture(autouse=True)
def _no_graph():
    with torch.no_grad():
        yield


def identity(y):
    return y


def spring(x):
    return -x


def particle(force, friction, kt=KT, **options):
    """A unit mass in a heat bath: element 0 is its position, and element 1 its velocity."""

    def transfer(y):
        return torch.stack([force(y[:, 0]), y[:, 1]], 1)

    noise, options = [0, (2 * friction * kt) ** 0.5], {"force": torch.zeros_like, **options}
    return BistableNetwork([[0, 1], [1, 0]], [0, friction], 0, noise, transfer=transfer, **options)


def linear(matrix, diffusion=1.0):
    return BistableNetwork(matrix, 0, 0, diffusion, force=torch.zeros_like, transfer=identity)


def with_own_f(f, diffusion):
    class Own(BistableNetwork):
        def f(self, t, y):
            return f(y)

    return Own(torch.zeros(len(diffusion), len(diffusion)), 1, 0, diffusion)


def boltzmann_square(potential, kt, limit=4):
    """The mean of x^2."""
    x = np.linspace(-limit, limit, 20001)
    return np.average(x**2, weights=np.exp((potential(x).min() - potential(x)) / kt))


def double_well(x):
    return x**4 / 4 - x**2 / 2


def chain(masses, friction, frequency=1.0):
    springs = 2.5 * np.eye(masses) - np.eye(masses, k=1) - np.eye(masses, k=-1)
    one = np.eye(masses)
    return np.block([[0 * one, one], [-(frequency**2) * springs, -friction * one]])


def ring(gain):
    """Three inverters, which oscillate from a gain of 2."""
    return -np.eye(3) - gain * np.roll(np.eye(3), 1, 0)


def random_matrix(size, seed=0):
    return np.random.default_rng(seed).standard_normal((size, size)) / size**0.5


def assert_accurate_and_not_wasteful(matrix, step):
    """Heun's steps of a linear system are a linear map, whose variances are known exactly."""
    one = np.eye(len(matrix))
    exact = scipy.linalg.solve_continuous_lyapunov(matrix, -one).diagonal()

    def bias(h):
        kick = one + h * matrix / 2
        variances = scipy.linalg.solve_discrete_lyapunov(one + h * matrix @ kick, h * kick @ kick.T)
        return abs(variances.diagonal() / exact - 1).max()

    assert bias(step) < 0.005 < bias(8 * step)


@given(decades=st.floats(-1, 6), frequency=st.sampled_from([1e-3, 1, 30]))
def test_the_step_suits_a_resonator_of_any_q(decades, frequency):
    matrix = frequency * np.array([[0, 1], [-1, -(10**-decades)]])
    assert_accurate_and_not_wasteful(matrix, linear(matrix).default_step())


@pytest.mark.parametrize(
    "matrix",
    [
        chain(10, 1e-3),
        chain(70, 1e-3),
        chain(70, 1e-2, frequency=30),
        ring(1.999),
        scipy.linalg.block_diag(*(speed * ring(1.999) for speed in np.linspace(0.5, 2, 50))),
        scipy.linalg.block_diag(chain(1, 1e-4), -3 * np.eye(140)),
        np.kron([[0, 1], [-1, 0]], np.full((70, 70), 1 / 70)) - 1e-4 * np.eye(140),
        0.8 * random_matrix(140) - np.eye(140),
        random_matrix(140) - random_matrix(140).T - 1e-3 * np.eye(140),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_step_suits_networks_of_modes(matrix, sparse):
    coupling = torch.tensor(matrix).to_sparse() if sparse else matrix
    assert_accurate_and_not_wasteful(matrix, linear(coupling).default_step())


@pytest.mark.parametrize("matrix", [np.array([[-2e-4, 1], [-1, -2e-4]]), ring(1.999)])
def test_the_step_suits_tanh_elements_that_ring(matrix):
    decay = -matrix.diagonal()
    net = BistableNetwork(matrix + np.diag(decay), decay, 0, 1e-5)
    assert_accurate_and_not_wasteful(matrix, net.default_step())


def test_a_resonator_with_a_q_of_5000_keeps_its_temperature():
    """Heating acts on the start as it does on the noise, so one damping time shows it."""
    ends = particle(spring, 1 / 5000).simulate([0, 2500], y0=KT**0.5 * torch.randn(2048, 2))[-1]
    assert_mean(ends.square().mean(1), KT)
    ring_down = particle(spring, 1 / 5000, kt=0).simulate([0, 5000], y0=[1, 0])[-1]
    assert float(ring_down.square().sum()) == pytest.approx(math.exp(-1), rel=0.004)


def test_an_undamped_oscillator_keeps_its_energy():
    x, v = particle(lambda x: -(x**3), 0).simulate([0, 300], y0=[0, 3])[-1, 0].tolist()
    assert x**4 / 4 + v**2 / 2 == pytest.approx(4.5, rel=1e-3)


@pytest.mark.parametrize(
    ("force", "potential", "friction"),
    [
        (cubic, double_well, 2),
        (cubic, double_well, 0.05),
        (lambda x: -(x**3), lambda x: x**4 / 4, 0.05),
    ],
)
def test_a_particle_has_boltzmanns_density_and_equipartition(force, potential, friction):
    net = particle(force, friction)
    assert net.default_step() > 0.015
    stats = net.statistics(4000, burn_in=300, paths=128, bins=400)
    squares = (stats.density * stats.centres**2 * stats.edges.diff()).sum(-1)
    exact = torch.tensor([boltzmann_square(potential, KT), KT])
    assert_mean(squares, exact)
    torch.testing.assert_close(squares.mean(0), exact, rtol=0.03, atol=0)


def test_a_resonator_may_be_in_si_units():
    rate, length = 1e8, 1e-11
    net = particle(
        lambda x: -(rate**2) * length * (x / length + (x / length) ** 3),
        rate / 5,
        kt=(rate * length) ** 2,
    )
    ends = net.simulate([0, 50 / rate], paths=16384)[-1]
    square = boltzmann_square(lambda x: x**2 / 2 + x**4 / 4, 1)
    assert_std(ends, [length * square**0.5, rate * length])


def test_the_step_follows_an_oscillator_that_a_resonant_drive_takes_far_out():
    """A chirp pulls a stiffening spring along, to where no constant force of its size would."""
    ts = np.linspace(0, 300, 1501)
    drive = 0.5 * np.sin(ts + ts**2 / 100)
    state = [0.0, 0.0]
    for push in drive[:-1]:
        state = scipy.integrate.odeint(
            lambda y, _, push=push: [y[1], push - y[0] - y[0] ** 3 - 0.002 * y[1]], state, [0, 0.2]
        )[-1]
    net = particle(lambda x: -x - x**3, 0.002, kt=0)
    end = net.simulate(ts, waveform=np.stack([0 * drive, drive], 1))[-1, 0].numpy()
    energies = [x**2 / 2 + x**4 / 4 + v**2 / 2 for x, v in (end, state)]
    assert energies[1] > 500
    assert energies[0] == pytest.approx(energies[1], rel=0.02)


def test_a_spin_glass_takes_a_long_step_and_keeps_its_temperature():
    """In equilibrium the mean of y times the force on it is -sigma^2 / 2."""
    upper = torch.tensor(0.5 * random_matrix(1000)).float().triu(1)
    net = BistableNetwork(upper + upper.T, 0, 0, 0.5, force=cubic, transfer=identity)
    assert net.default_step() > 0.01
    ys = net.simulate(torch.arange(0, 21, 0.5), paths=16)[21:]
    virial = -(ys * net.f(0, ys)).mean((0, 2))
    assert_mean(virial, 0.125)
    assert net.simulate([0, 5], dt=0.05).abs().max() < 3
    with pytest.raises(ValueError, match="unstable"):
        net.simulate([0, 5], dt=0.3)


def test_the_step_allows_for_neighbours_that_all_push_one_way():
    """They take each element to 7, where its well has a curvature of 146."""
    net = BistableNetwork((1 - torch.eye(49)), 0, 0, 0.1, force=cubic, transfer=identity)
    ys = net.simulate([0, *np.linspace(0.3, 0.5, 11)], y0=[0.1] * 49, paths=512)[1:]
    hessian = 146 * torch.eye(49) - net.coupling
    assert_mean((ys - 7).square().mean((0, 2)), 0.005 * hessian.inverse()[0, 0])


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("depth", [1e2, 1e6])
def test_a_stiff_well_has_its_width(depth, own):
    def force(y):
        return depth * cubic(y)

    net = with_own_f(force, [0.5]) if own else BistableNetwork([[0]], 0, 0, 0.5, force=force)
    ends = net.simulate([0, 30 / depth], paths=20_000)[-1]
    assert_std(ends.abs(), (0.125 / (2 * depth)) ** 0.5)


def test_a_subclass_that_rings_is_not_heated_and_an_unstable_step_is_refused():
    def f(y):
        return torch.stack([y[:, 1], -100 * y[:, 0] - y[:, 1] / 20], 1)

    net = with_own_f(f, [0, 0])
    x, v = net.simulate([0, 10], y0=[0, 1])[-1, 0].tolist()
    assert 100 * x**2 + v**2 == pytest.approx(math.exp(-0.5), rel=0.01)
    assert net.default_step() == pytest.approx(linear([[0, 1], [-100, -0.05]]).default_step(), 1e-3)
    with pytest.raises(ValueError, match="unstable"):
        net.simulate([0, 50], y0=[0, 1], dt=0.05)


def test_a_subclass_whose_slope_is_zero_at_the_start_gets_the_step_of_where_it_goes():
    ends = with_own_f(lambda y: -1e6 * y**3, [1]).simulate([0, 0.004], paths=16384)[-1]
    assert_std(ends, boltzmann_square(lambda x: 1e6 * x**4 / 4, 0.5, 0.2) ** 0.5)


def test_a_subclass_that_no_step_can_serve_says_so():
    with pytest.raises(ValueError, match="run away"):
        with_own_f(lambda y: y**3, [0]).simulate([0, 1], y0=[2])
    with pytest.raises(ValueError, match="Pass dt"):
        with_own_f(cubic, [1] * 600).simulate([0, 1])


def test_a_step_is_refused_only_if_the_run_would_show_that_it_is_unstable():
    net = particle(spring, 1 / 5000)
    with pytest.raises(ValueError, match=r"unstable.*below 0\.09"):
        net.simulate([0, 50_000], dt=0.1)
    with pytest.raises(ValueError, match="unstable"):
        net.simulate([0, 500], dt=0.01, method="euler")
    assert net.simulate([0, 50], dt=0.1).isfinite().all()
    # These couplings have one large eigenvalue, and it grows in the true equation too.
    ends = BistableNetwork(torch.ones(50, 50), 1, 0, 0).simulate([0, 20], y0=[1] * 50, dt=0.05)
    torch.testing.assert_close(ends[-1], torch.full((1, 50), 50.0))


def test_the_response_of_a_resonator_is_q_times_its_drive():
    net = particle(spring, 1 / 200, kt=1e-4)
    options = {"output": 0, "paths": 16, "periods": 1600, "two_state": False}
    result = net.response([0, 1e-2], 1 / (2 * math.pi), **options)
    assert float(result.amplitude) == pytest.approx(2, rel=0.03)


def test_the_layers_euler_steps_do_not_heat_a_resonator():
    """Its position is Gaussian about the input over the stiffness, which is 1."""
    net = BistableNetwork([[0, 1], [-1, 0]], 0.05, 0, 0.01, ports=Ports(inputs=1, outputs=0))
    share = BistableLayer(net, time=80, paths=4096)([[0.03]])
    exact = torch.special.ndtr(torch.tensor(0.03 / (0.01 / 0.1**0.5)))
    assert float(share) == pytest.approx(float(exact), abs=0.025)


def test_a_sparse_lattice_of_oscillators_gets_the_step_of_a_small_one():
    masses = torch.arange(5000)
    speeds = masses + 5000
    pairs = [(masses, speeds), *((speeds, masses.roll(shift)) for shift in (0, 1, -1))]
    places = torch.cat([torch.stack(pair) for pair in [*pairs, (speeds, speeds)]], 1)
    values = torch.tensor([1, -2.5, 1, 1, -1e-3]).repeat_interleave(5000)
    net = linear(torch.sparse_coo_tensor(places, values, check_invariants=True))
    assert net.default_step() == pytest.approx(linear(chain(30, 1e-3)).default_step(), rel=0.15)
