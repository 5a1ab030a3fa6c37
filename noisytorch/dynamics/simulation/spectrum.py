"""The eigenvalues of the drift's Jacobian, and the steps that they allow.

A mode with the eigenvalue -alpha + i omega rings at the frequency omega, and is damped at the rate
alpha. A step h feeds it: by omega^4 h^3 / 8 in Heun's method, and by omega^2 h / 2 in Euler's.
Its variance is too high by that rate's share of alpha.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from noisytorch.dynamics.checks import to_numpy
from noisytorch.dynamics.kernels.coupling import compress, loop_gain

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The step times the fastest rate of relaxation holds the error of a variance, and the step times
# the fastest rate of growth holds that of a switching time.
RELAXING, GROWING = 0.1, 0.5
_HEATING = {"heun": 0.0025, "euler": 0.05}  # Each method's error of a variance, at RELAXING.
_LEAST_DAMPING = 1e-7  # of the frequency. Single precision holds no less.
_MOST_EXACT = 128  # elements
_LARGEST_CLUSTER = 32
_KRYLOV_STEPS = 24


class Couplings:
    """A matrix J, and the spectra of Jacobians with J_ij gains_j off the diagonal.

    Attributes:
        rows: J as compressed sparse rows: (starts, columns, values).
        unit_radii: `radii` with every gain at 1.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.size = len(matrix)
        if matrix.is_sparse:
            matrix = matrix.detach().coalesce()
            rows, columns = to_numpy(matrix.indices())
            starts = np.searchsorted(rows, np.arange(self.size + 1))
            self.rows = (starts, columns, to_numpy(matrix.values()))
        else:
            self.rows = compress(to_numpy(matrix))
        self.unit_radii = self._radii(np.ones(self.size))

    def radii(self, gains: np.ndarray) -> tuple[float, float]:
        """The spectral radius of the off-diagonal part, and the root of that of its squares.

        Signed loops can cancel while every element is in its linear range, and stop cancelling
        when some saturate. The squares see those.
        """
        gains = np.abs(gains)
        top = float(gains.max())
        if gains.min() < 0.98 * top:
            return self._radii(gains)
        return top * self.unit_radii[0], top * self.unit_radii[1]

    def _radii(self, gains: np.ndarray) -> tuple[float, float]:
        return loop_gain(*self.rows, gains, 1), math.sqrt(loop_gain(*self.rows, gains, 2))

    def modes(self, diagonal: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """The eigenvalues; or, in a large network, estimates of those that can limit the step."""
        if self.size <= _MOST_EXACT:
            starts, columns, values = self.rows
            jacobian = np.zeros((self.size, self.size))
            jacobian[np.arange(self.size).repeat(np.diff(starts)), columns] = values
            jacobian *= gains
            np.fill_diagonal(jacobian, diagonal)
            return np.linalg.eigvals(jacobian)
        loops = max(self.radii(gains))
        outer = self._outer_modes(diagonal, gains)
        outer = outer[np.abs(outer) <= np.abs(diagonal).max() + 2 * loops]
        pairs = self._pair_modes(diagonal, gains, loops)
        return np.concatenate([outer, pairs, *self._cluster_modes(diagonal, gains)])

    @cached_property
    def _cross(self) -> "csr_array":
        from scipy.sparse import csr_array, diags_array

        matrix = csr_array(self.rows[::-1], (self.size, self.size), dtype=np.float64)
        return matrix - diags_array(matrix.diagonal())

    @cached_property
    def _round_trips(self) -> "csr_array":
        return self._cross.multiply(self._cross.T)

    def _outer_modes(self, diagonal: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """The edge of the spectrum, by Arnoldi's method."""
        basis = np.empty((_KRYLOV_STEPS, self.size))
        reduced = np.zeros((_KRYLOV_STEPS + 1, _KRYLOV_STEPS))
        vector = np.random.default_rng(0).standard_normal(self.size)
        for k in range(_KRYLOV_STEPS):
            basis[k] = vector / np.linalg.norm(vector)
            vector = diagonal * basis[k] + self._cross @ (gains * basis[k])
            reduced[: k + 1, k] = basis[: k + 1] @ vector
            vector -= reduced[: k + 1, k] @ basis[: k + 1]
            reduced[k + 1, k] = np.linalg.norm(vector)
            if reduced[k + 1, k] <= 1e-6 * np.abs(reduced[:, k]).max():
                break
        values, vectors = np.linalg.eig(reduced[: k + 1, : k + 1])
        errors = reduced[k + 1, k] * np.abs(vectors[-1])
        # A value that has not converged may lie anywhere, and is no sign of weak damping.
        real = np.where(values.real > 2 * errors, values.real, -np.abs(values.real) - errors)
        return (real + 1j * values.imag)[errors < 0.2 * np.abs(values)]

    def _pair_modes(self, diagonal: np.ndarray, gains: np.ndarray, loops: float) -> np.ndarray:
        """A mode for each element that rings with its neighbours, as a position with a velocity.

        Arnoldi's method cannot resolve the damping within a band of such modes. A pair has the
        frequency sqrt(-A_ij A_ji) and the mean of its two dampings, and its band reaches up to
        twice that frequency.
        """
        squares = -gains * (self._round_trips @ gains)
        partners = -gains * (self._round_trips @ (gains * diagonal))
        rings = squares > 0
        rates = (diagonal[rings] + partners[rings] / squares[rings]) / 2
        return -np.abs(rates) + 1j * np.minimum(2 * np.sqrt(squares[rings]), loops)

    @cached_property
    def _clusters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each size of cluster, the elements, (clusters, size), and their couplings."""
        from scipy.sparse.csgraph import connected_components

        strong = abs(self._cross)
        largest = strong.max(axis=1).toarray().ravel()
        strong.data *= strong.data > 0.3 * largest.repeat(np.diff(strong.indptr))
        strong.eliminate_zeros()
        labels = connected_components(strong, connection="strong")[1]
        order = labels.argsort(kind="stable")
        sizes, found = np.bincount(labels)[labels[order]], []
        for size in np.unique(sizes[(sizes > 2) & (sizes <= _LARGEST_CLUSTER)]):
            members = order[sizes == size].reshape(-1, size)
            rows, columns = members.repeat(size, 1).ravel(), np.tile(members, size).ravel()
            found.append((members, self._cross[rows, columns].reshape(-1, size, size)))
        return found

    def _cluster_modes(self, diagonal: np.ndarray, gains: np.ndarray) -> Iterator[np.ndarray]:
        """The modes of each small loop of strong couplings, such as a ring oscillator, alone."""
        for members, couplings in self._clusters:
            own = diagonal[members][:, None] * np.eye(members.shape[1])
            yield np.linalg.eigvals(couplings * gains[members][:, None] + own).ravel()


def _lifetime(modes: np.ndarray, duration: float) -> float:
    """How long a path can stay where these modes hold: one that grows takes it away."""
    growth = modes.real.max(initial=0)
    return min(duration, 1 / growth) if growth > 0 else duration


def ringing_step(modes: np.ndarray, method: str, duration: float) -> float:
    """The longest step at which no mode heats by more than the method's usual error."""
    ringing = modes[modes.imag > 0]
    if not len(ringing):
        return math.inf
    frequency = ringing.imag
    damping = np.maximum(np.abs(ringing.real) / frequency, _LEAST_DAMPING)
    if method == "heun":
        return float((np.cbrt(8 * _HEATING[method] * damping) / frequency).min())
    # Euler's step is in proportion to the damping, so it cannot afford to ask for more than the
    # run will feel.
    damping = np.maximum(damping, 1 / (frequency * _lifetime(modes, duration)))
    return float((2 * _HEATING[method] * damping / frequency).min())


def stable_step(modes: np.ndarray, method: str, duration: float, dt: float) -> float:
    """Return `dt`, or else about the longest step at which no mode that should decay grows.

    Slow heating counts only if it adds up to a factor of e in the energy within `duration`.
    """
    lifetime, modes = _lifetime(modes, duration), modes[modes.real < _LEAST_DAMPING * abs(modes)]
    while True:
        z = dt * modes
        factor = np.abs(1 + z + (z * z / 2 if method == "heun" else 0))
        allowed = np.where(abs(z) < 1, math.exp(dt / max(2 * lifetime, dt)), 1 - 1e-6)
        if (factor < allowed).all():
            return dt
        dt = min(0.98 * dt, 2.5 / abs(modes).max())
