"""Every fixed point of a noiseless network."""

from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noisytorch._display import Table, Tabular
from noisytorch.dynamics.checks import per_element
from noisytorch.dynamics.equation import NetworkEquation, drift
from noisytorch.dynamics.printing import short_table
from noisytorch.dynamics.wells import Wells

MAX_ELEMENTS = 10
_WIDTH = 1e-5
_MAX_BOXES = 10**6


@dataclass(frozen=True, repr=False)
class FixedPoints(Tabular):
    """The states at which the drift is zero.

    Attributes:
        points: (count, elements), in float64.
        stable: Whether each one attracts, (count,).
    """

    points: Tensor
    stable: Tensor

    def table(self) -> Table:
        points, stable = self.points.tolist(), self.stable.tolist()
        rows = [
            (str(k), "yes" if stable[k] else "no", *(f"{y:.4g}" for y in points[k]))
            for k in sorted(range(len(points)), key=lambda k: not stable[k])
        ]
        header = ("point", "stable", *(f"y[{i}]" for i in range(self.points.shape[1])))
        return short_table(header, rows, title=f"{sum(stable)} of {len(rows)} are stable")


@torch.no_grad()
def fixed_points(net: NetworkEquation, inputs: ArrayLike | None = None) -> FixedPoints:
    """Find all fixed points of up to 10 elements, with `inputs` (elements,) added to the bias.

    Each element's own drift is monotonic on three branches, so bounds on its neighbours give
    bounds on it. Boxes are narrowed that way, and halved, until each is empty or a point.
    """
    if net.elements > MAX_ELEMENTS:
        raise ValueError(
            f"{net.elements} elements may have 3^{net.elements} fixed points, and the limit is "
            f"{MAX_ELEMENTS} elements. Simulate without noise to find the stable ones."
        )
    net.require_tanh()
    coupling, decay, bias, _ = net.dense_parameters()
    if inputs is not None:
        bias = bias + per_element("inputs", inputs, len(bias), bias.dtype, "cpu")
    points = _enclose(coupling, decay, bias)

    def flow(y: Tensor) -> Tensor:
        return drift(net, y, coupling, decay, bias)

    def jacobian(y: Tensor) -> Tensor:
        return coupling / y.cosh().square()[:, None] - decay.diag()

    for _ in range(3):
        move = jacobian(points).pinverse() @ flow(points)[..., None]
        points = points - move[..., 0].clamp(-10 * _WIDTH, 10 * _WIDTH)
    size = decay + coupling.abs().sum(1) + bias.abs()
    points = points[(flow(points).abs() < 1e-9 * size).all(1)]
    # The offset keeps the copies of a point at a round number in one cell.
    cells, index = (points / (10 * _WIDTH) + 0.3183).floor().unique(dim=0, return_inverse=True)
    points = cells.index_copy(0, index, points)
    return FixedPoints(points, torch.linalg.eigvals(jacobian(points)).real.amax(1) < 0)


def _enclose(coupling: Tensor, decay: Tensor, bias: Tensor) -> Tensor:
    """The centres of small boxes that between them hold every fixed point."""
    own = coupling.diagonal()
    cross, fold = coupling - own.diag(), Wells(decay, own).folds()[1]
    reach = (coupling.abs().sum(1) + bias.abs()) / decay + fold + 1
    choices = [torch.tensor([-1.0, 0.0, 1.0] if place > 0 else [-1.0, 1.0]) for place in fold]
    branch = torch.cartesian_prod(*choices).double().view(-1, len(own))
    low = torch.where(branch < 0, -reach, torch.where(branch == 0, -fold, fold))
    high = torch.where(branch > 0, reach, torch.where(branch == 0, fold, -fold))
    found = []
    while len(branch):
        if len(branch) > _MAX_BOXES:
            raise ValueError("This network has too many near-fixed points to separate them.")
        before = (high - low).sum(1)
        middle = bias + (high.tanh() + low.tanh()) / 2 @ cross.T
        slack = (high.tanh() - low.tanh()) / 2 @ cross.abs().T + 1e-12 * decay * reach
        ends = Wells(decay, own, middle).drift(torch.stack([low, high]))
        possible = ((ends.amin(0) <= slack) & (ends.amax(0) >= -slack)).all(1)
        low, high, branch, before, middle, slack = (
            tensor[possible] for tensor in (low, high, branch, before, middle, slack)
        )
        roots = Wells(decay, own, torch.stack([middle - slack, middle + slack])).root(branch)
        low, high = low.maximum(roots.amin(0) - 1e-8), high.minimum(roots.amax(0) + 1e-8)

        small = (high - low).amax(1) < _WIDTH
        found.append((low + high)[small] / 2)
        low, high, branch, before = (tensor[~small] for tensor in (low, high, branch, before))
        stuck = (high - low).sum(1) > 0.7 * before
        widest = ((high.tanh() - low.tanh()) * cross.abs().sum(0) + 1e-9 * (high - low)).argmax(1)
        cut = (torch.arange(len(own)) == widest[:, None]) & stuck[:, None]
        half = (low + high) / 2
        low = torch.cat([low, torch.where(cut, half, low)[stuck]])
        high = torch.cat([torch.where(cut, half, high), high[stuck]])
        branch = torch.cat([branch, branch[stuck]])
    return torch.cat(found)
