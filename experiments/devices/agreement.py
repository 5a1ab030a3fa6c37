"""The standard tile's error and gain, beside aihwkit 1.1.0's `StandardHWATrainingPreset`."""

import torch
from torch import nn

import noisytorch as nt

AGES = (1, 3600, 86_400, 31_557_600)
AIHWKIT = {512: (0.135, 0.140, 0.155, 0.195), 64: (0.109, 0.125, 0.142, 0.185)}
AIHWKIT_GAINS = (0.947, 0.923, 0.861)


def errors(size, chips):
    """Return the error's norm over the clean output's, at each age."""
    layer, x = nn.Linear(size, size, bias=False), torch.rand(500, size) * 2 - 1
    nn.init.normal_(layer.requires_grad_(False).weight)
    clean = layer(x)
    nt.deploy(layer, nt.Crossbar.standard(), x)
    result = nt.evaluate(layer, lambda m: (m(x) - clean).norm(), chips=chips, ages=AGES)
    return (result.mean / clean.norm()).tolist()


def gains(chips):
    """Return the output's gain from an hour on, for Student-t weights on a 512 x 512 tile."""
    layer, x = nn.Linear(512, 512, bias=False), torch.rand(200, 512) * 2 - 1
    layer.requires_grad_(False).weight.copy_(torch.distributions.StudentT(3).sample((512, 512)))
    clean = layer(x)
    nt.deploy(layer, nt.Crossbar.standard(), x)
    result = nt.evaluate(layer, lambda m: (m(x) * clean).sum(), chips=chips, ages=AGES[1:])
    return (result.mean / clean.square().sum()).tolist()


def main():
    torch.manual_seed(0)
    for size, theirs in AIHWKIT.items():
        print(f"{size} x {size}: {[round(e, 3) for e in errors(size, 20)]}, aihwkit {theirs}")
    print(f"Gain, Student-t: {[round(g, 3) for g in gains(20)]}, aihwkit {AIHWKIT_GAINS}")


if __name__ == "__main__":
    main()
