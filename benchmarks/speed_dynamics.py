"""Bistable networks against torchsde and diffrax, at the same method, step and dtype."""

import importlib.util
import sys
from functools import partial

import torch
import torchsde

from benchmarks.timing import Row, race, timed
from noisytorch.dynamics import BistableLayer, BistableNetwork, Ports

DT = 2**-7  # Exact in float32, so that every solver takes the same steps.
STEPS = 20_000  # About as long as the gate needs to answer.


def ours(net, paths, steps, method):
    return lambda: net.simulate([0, steps * DT], paths=paths, dt=DT, method=method)


def peer(net, paths, steps, method, dt=DT):
    """torchsde at its best: with no graph, and with the step as a hint to its Brownian tree."""
    y0, ts = torch.zeros(paths, net.elements), torch.tensor([0, steps * dt], dtype=torch.float64)

    @torch.no_grad()
    def run():
        net.sde_type = "ito" if method == "euler" else "stratonovich"
        noise = torchsde.BrownianInterval(0.0, steps * dt, y0.shape, y0.dtype, dt=dt)
        return torchsde.sdeint(net, y0, ts, bm=noise, method=method, dt=dt)

    return run


def diffrax_peer(net, paths, steps, method):
    """Jitted diffrax with its cheapest Brownian path, drawn for all paths at once."""
    import diffrax
    import jax
    import jax.numpy as jnp
    import lineax

    coupling, decay, bias, diffusion = (jnp.asarray(p.detach().numpy()) for p in net.parameters())
    y0 = jnp.zeros((paths, net.elements))
    sigma = lineax.DiagonalLinearOperator(jnp.broadcast_to(diffusion, y0.shape))

    @jax.jit
    def solve(key):
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: jnp.tanh(y) @ coupling.T - decay * y + bias),
            diffrax.ControlTerm(lambda t, y, _: sigma, diffrax.UnsafeBrownianPath(y0.shape, key)),
        )
        solver = diffrax.Euler() if method == "euler" else diffrax.Heun()
        options = {"max_steps": steps + 1, "adjoint": diffrax.ForwardMode()}
        return diffrax.diffeqsolve(terms, solver, 0, steps * DT, DT, y0, **options).ys

    return lambda: solve(jax.random.key(0)).block_until_ready()


def speed_up(theirs, mine):
    times = race({"theirs": theirs, "ours": mine}, rounds=3)
    return times["theirs"] / times["ours"]


def random_network(size, sources):
    """Each element has `sources` couplings besides its own, on average."""
    if sources == size:
        coupling = torch.randn(size, size) / size**0.5 + 20 * torch.eye(size)
    else:
        own = torch.arange(size).expand(2, size)
        places = torch.cat([own, torch.randint(size, (2, size * sources))], 1)
        values = torch.cat([torch.full((size,), 20.0), torch.randn(size * sources) / sources**0.5])
        coupling = torch.sparse_coo_tensor(places, values, (size, size), check_invariants=True)
    return BistableNetwork(coupling, decay=10, bias=0, diffusion=3)


def fig5(net):
    inputs = net.encode([[0, 0], [0, 1], [1, 0], [1, 1]])
    net.statistics(1.0, inputs=inputs, method="euler")
    theirs, _ = timed(peer(net, 4, 10**4, "euler", dt=0.01))
    mine, _ = timed(net.statistics, 1e5, inputs=inputs, dt=0.01, method="euler", progress=False)
    return theirs / mine


def cubic(y):
    return y - y**3


def own_devices():
    """Forces, transfer functions and coupling noise, which the kernel reads from tables."""
    cross = 0.1 * torch.randn(5, 5)
    nets = {
        "Quartic well": BistableNetwork([[0.0]], 0, 0, 0.5, force=cubic),
        "Five quartic wells": BistableNetwork(cross, 0, 0, 0.5, force=cubic),
        "Five wells with a force, a transfer and coupling noise": BistableNetwork(
            cross, 0, 0, 0.5, force=cubic, transfer=torch.erf, coupling_noise=0.3
        ),
    }
    for name, net in nets.items():
        for method in ("euler", "heun"):
            case = (net, 256, STEPS, method)
            label = f"{name}, 256 paths, {STEPS} {method.title()} steps"
            yield Row(label, "torchsde / noisytorch", speed_up(peer(*case), ours(*case)), ">= 50")
    for steps in (2000, 200):
        case = (nets["Quartic well"], 256, steps, "heun")
        label = f"Quartic well, 256 paths, {steps} Heun steps"
        yield Row(label, "torchsde / noisytorch", speed_up(peer(*case), ours(*case)))


def plain_heun(net, paths, steps, dt):
    """The spin glass as a physicist would write it, with one fused product for each slope."""
    coupling, kick = net.coupling.detach().T, 0.5 * dt**0.5

    def run():
        y = torch.zeros(paths, net.elements)
        for _ in range(steps):
            kicked = y + kick * torch.randn_like(y)
            slope = torch.addmm(cubic(y), y, coupling)
            guess = kicked + dt * slope
            y = kicked + dt / 2 * (slope + torch.addmm(cubic(guess), guess, coupling))
        return y

    return run


def spin_glass(size=1000, time=20):
    upper = (torch.randn(size, size) * (0.25 / size) ** 0.5).triu(1)
    net = BistableNetwork(upper + upper.T, 0, 0, 0.5, force=cubic, transfer=lambda y: y)
    default = net.default_step()
    for paths in (1, 32):
        cases = {"both at a step of 0.05": (0.05, 0.05), "both at our default": (default, None)}
        cases["the loop at 0.05 and ours at its default"] = (0.05, None)
        for name, (theirs, dt) in cases.items():
            loop = plain_heun(net, paths, round(time / theirs), theirs)
            mine = partial(net.simulate, [0, time], paths=paths, dt=dt, progress=False)
            label = f"Spin glass of {size} quartic wells, {paths} path{'s' * (paths > 1)}, {name}"
            yield Row(label, "plain torch / noisytorch", speed_up(loop, mine))


def training_step(layer, batch):
    x = torch.randn(batch, 2)
    return lambda: layer(x).sum().backward()


def growth():
    """The layer and the response at ten times their usual size."""
    well = BistableNetwork([[0.0]], 0, 0, 0.5, force=cubic)
    coupling = 2.5 * torch.eye(5) + 0.2 * torch.randn(5, 5)
    net = BistableNetwork(coupling, 1, 0, 1, ports=Ports(inputs=(3, 4)))
    cases = {
        f"`BistableLayer` by {method}, forward and backward, batch of 32": [
            training_step(BistableLayer(net, time=100, method=method), 32 * k) for k in (10, 1)
        ]
        for method in ("theory", "simulation")
    }
    cases["`response`, 256 paths"] = [
        lambda k=k: well.response(0.1, 0.01, paths=256 * k, progress=False) for k in (10, 1)
    ]
    for name, (large, small) in cases.items():
        yield Row(name, "time at 10x / at 1x", speed_up(large, small), "<= 15")


def rows():
    torch.manual_seed(0)
    gate, dense = BistableNetwork.xor(), random_network(500, 500)
    against = "torchsde / noisytorch"
    for method in ("euler", "heun"):
        for paths, target in ((256, ">= 100"), (1, ">= 1000")):
            case = (gate, paths, STEPS, method)
            name = f"XOR network, {paths} path{'s' * (paths > 1)}, {STEPS} {method.title()} steps"
            yield Row(name, against, speed_up(peer(*case), ours(*case)), target)
            if paths > 1 and importlib.util.find_spec("diffrax"):
                ratio = speed_up(diffrax_peer(*case), ours(*case))
                yield Row(name, "jitted diffrax / noisytorch", ratio, ">= 10")
            elif paths > 1:
                print("Skipped diffrax: `pip install diffrax` to race it.", file=sys.stderr)
    case = (gate, 1, 1000, "heun")
    name = "XOR network, 1 path, 1000 Heun steps (mostly set-up)"
    yield Row(name, against, speed_up(peer(*case), ours(*case)))
    name = "Fig 5 with histograms, 4 x 1e7 Euler steps"
    yield Row(name, "torchsde on 0.1% / noisytorch on all", fig5(gate), ">= 1")
    for paths, steps in ((256, 50), (1, 1000)):
        case = (dense, paths, steps, "heun")
        name = f"Dense network of 500, {paths} path{'s' * (paths > 1)}, {steps} Heun steps"
        yield Row(name, against, speed_up(peer(*case), ours(*case)), ">= 2")
    large, small = (ours(random_network(size, 5), 32, 100, "heun") for size in (5000, 500))
    name = "Sparse network with 10x the elements and couplings"
    yield Row(name, "5000 elements / 500", speed_up(large, small), "<= 15")
    yield from own_devices()
    yield from spin_glass()
    yield from growth()
