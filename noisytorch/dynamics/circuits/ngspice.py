"""Run a circuit in ngspice, and read its voltages."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._checks import check_count
from noisytorch.dynamics.checks import as_double, as_rows, as_times, count_paths
from noisytorch.dynamics.circuits.spice import SEEDS, netlist
from noisytorch.dynamics.circuits.values import CircuitValues
from noisytorch.dynamics.printing import with_progress


def run_spice(
    circuit: CircuitValues,
    ts: ArrayLike,
    *,
    v0: ArrayLike | None = None,
    inputs: ArrayLike | None = None,
    waveform: ArrayLike | None = None,
    paths: int = 1,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Tensor:
    """Return the voltages at `ts` of one run of ngspice for each path: (times, paths, elements)."""
    times, like = as_times("ts", ts), (len(circuit.currents), torch.float64, "cpu")
    rows = {"v0": as_rows("v0", v0, *like), "inputs": as_rows("inputs", inputs, *like)}
    if waveform is not None:
        held = as_double("waveform", waveform)
        rows["waveform"] = held.movedim(1, 0) if held.dim() == 3 else held[None]
    paths = count_paths(paths, **{name: len(values) for name, values in rows.items()})
    generator = (
        None if seed is None else torch.Generator().manual_seed(check_count("seed", seed, 0))
    )
    seeds, runs = torch.randint(SEEDS, (paths,), generator=generator).tolist(), []
    for k in with_progress(range(paths), "Running ngspice", "path", progress):
        row: dict[str, Any] = {name: values[k % len(values)] for name, values in rows.items()}
        text = netlist(circuit, times, seed=seeds[k], path=None, **row, **options)
        runs.append(run_netlist(text, times - times[0], [f"v{i}" for i in range(like[0])]))
    return torch.from_numpy(np.stack(runs, 1))


def run_netlist(text: str, ts: np.ndarray, nodes: list[str]) -> np.ndarray:
    """Return the voltages of `nodes` at the netlist's times `ts`, (len(ts), len(nodes))."""
    if (program := shutil.which("ngspice")) is None:
        raise FileNotFoundError(
            "This call needs ngspice on the PATH. Install it with `apt install ngspice`, `brew "
            "install ngspice` or `conda install -c conda-forge ngspice`. to_spice() writes the "
            "netlist without it."
        )
    with tempfile.TemporaryDirectory() as folder:
        source, results = Path(folder, "circuit.cir"), Path(folder, "circuit.raw")
        source.write_text(text)
        # -n skips the user's start-up file, which could change the results or their format.
        command = [str(Path(program).absolute()), "-b", "-n", "-r", results.name, source.name]
        # Its threads wait by spinning, which makes a run twenty times as long on a busy machine.
        settings = os.environ | {"OMP_THREAD_LIMIT": "1"}
        done = subprocess.run(command, cwd=folder, env=settings, input=b"", capture_output=True)
        columns = _read_raw(results.read_bytes()) if results.exists() else {}
    times = columns.get("time", np.empty(0))
    if done.returncode or not len(times) or times[-1] < ts[-1] * (1 - 1e-6):
        said = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
        raise RuntimeError("ngspice did not finish the run. It said:\n" + "\n".join(said[-12:]))
    return np.stack([np.interp(ts, times, columns[f"v({node})"]) for node in nodes], 1)


def _read_raw(raw: bytes) -> dict[str, np.ndarray]:
    """Return the columns of a binary raw file by name."""
    header, _, data = raw.partition(b"Binary:\n")
    names = [line.split()[1].decode() for line in header.splitlines() if line[:1] == b"\t"]
    if not names:
        return {}
    values = np.frombuffer(data, count=len(data) // (8 * len(names)) * len(names))
    return dict(zip(names, values.reshape(-1, len(names)).T, strict=True))
