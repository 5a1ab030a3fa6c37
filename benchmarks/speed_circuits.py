"""What circuit detail adds to a read, and the race with CrossSim if its checkout is on the path."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

import noisytorch as nt
from benchmarks.timing import Row, race, threads
from experiments.devices.peers import crosssim_tile, uniform
from experiments.devices.published import SLICED, on_tiles

STANDARD = nt.Crossbar.standard()
CONVERTERS = nt.Mismatch(gain=0.02, offset=0.02) + nt.INL(0.002)
DETAILS = {
    "Gain, offset and INL": ({"noise": STANDARD.noise + CONVERTERS}, "<= 1.2"),
    "Seven input slices": ({"input_slices": 7}, "<= 7"),
    "Cells with an offset": ({"signs": "offset"}, ""),
    "Noise on the inputs": ({"input_noise": nt.Noise(additive=0.01)}, ""),
}


def rows():
    with threads(1), torch.no_grad():
        yield from detail_rows()
        if find_spec("simulator"):
            yield from crosssim_rows()


def detail_rows():
    for batch, width in ((1, 512), (256, 512), (1024, 64)):
        weight, x = uniform(width, width), uniform(batch, width)
        designs = {"": STANDARD} | {k: replace(STANDARD, **v) for k, (v, _) in DETAILS.items()}
        t = race({k: partial(on_tiles(weight, design), x) for k, design in designs.items()}, 1.5)
        for name, (_, target) in DETAILS.items():
            case = f"{name}, {width} x {width}, batch {batch}"
            yield Row(case, "with / without", t[name] / t[""], target)


def crosssim_rows():
    """Run this with OMP_NUM_THREADS=1, or NumPy takes more threads than we do."""
    cells = {
        "SONOS": (nt.SONOS(), ["programming_error", "read_noise"], (1, 16)),
        "exact cells": (None, [], (1, 16, 256)),
    }
    for name, (model, errors, batches) in cells.items():
        for batch in batches:
            weight, x = uniform(256, 256), (127 * uniform(batch, 256)).round() / 127
            ours = on_tiles(weight, nt.Crossbar(model, **SLICED))
            theirs = crosssim_tile(weight, errors=errors, slices=True)
            if model is None:  # A sum on the edge of a step may round either way.
                assert ((ours(x) - theirs(x)).abs() > 1e-4).float().mean() < 0.01
            t = race({tile: partial(tile, x) for tile in (ours, theirs)})
            case = f"Seven input slices on {name}, 256 x 256, batch {batch}"
            yield Row(case, "CrossSim / ours", t[theirs] / t[ours], ">= 10")
