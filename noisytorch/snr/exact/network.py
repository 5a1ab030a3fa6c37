"""Read a linear model as a network: each call of a site is a node, and matrices join them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from noisytorch.convert.sites import intercepting
from noisytorch.noise.stage import Context, Normals, Stage
from noisytorch.noise.tensors import as_double, on_parts
from noisytorch.snr.backward import pull_back
from noisytorch.snr.given_draws import Term
from noisytorch.snr.sample_groups import (
    MixedGroups,
    SampleGroups,
    agree,
    find_groups,
    group_weights,
    layouts,
)
from noisytorch.snr.sampler import Sampler
from noisytorch.sources.source import Observer, Source

_ELEMENTS_PER_PULL = 2**22
_SPARSE = 8  # A matrix is found by columns if that takes this many times fewer backward passes.


@dataclass(eq=False)
class Call:
    """One call of a site, or the output. Autograd's graph is cut at each.

    Attributes:
        signal: What goes in, with the neuron dimensions last.
        leaf: What comes out, in the same layout, as the start of a new graph.
        neurons: The number of last elements that share their correlated noise.
        variances: Those of the four kinds, in the order of `Noise`.
        terms: What each of them counts as in a budget.
        feeders: The earlier calls that `signal` reads.
    """

    signal: Tensor
    leaf: Tensor
    neurons: int = 1
    variances: tuple[float, ...] = (0.0,) * 4
    terms: tuple[Term, ...] = ()
    feeders: list["Call"] = field(default_factory=list)

    def width(self, groups: int) -> int:
        """Return the number of elements in each of this many groups."""
        return -(-self.signal.numel() // groups)


@dataclass(eq=False)
class Node:
    """A call as each group sees it. The network's elements are numbered in the order of nodes.

    Attributes:
        mean: The mean signal, shaped (groups, width).
        reads: The numbers of the earlier elements that it reads.
        matrix: How it reads them, shaped (width, len(reads)).
    """

    mean: Tensor
    neurons: int
    variances: tuple[float, ...]
    terms: tuple[Term, ...]
    reads: Tensor
    matrix: Tensor


class _Cutter(Observer):
    """Runs a pass with no noise, and cuts autograd's graph wherever noise would enter."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.names = {slot.source: slot.name for slot in sampler.slots}
        self.calls: dict[Tensor, Call] = {}
        self._many_chips = sampler.chips == "many"

    def _node(self, signal: Tensor, variance: float = 0.0, *terms: Term) -> Tensor:
        leaf = signal.detach().requires_grad_()
        self.calls[leaf] = Call(signal.clone(), leaf, 1, (variance, 0.0, 0.0, 0.0), terms)
        return leaf.clone()

    def white(self, source: Source, kind: str, size: Sequence[int], like: Tensor) -> Tensor:
        return self._node(like.new_zeros(size), 1.0, Term(self.names[source], kind))

    def renew(self, source: Source, kind: str, kept: Tensor, spread: float) -> Tensor:
        return self._node(kept, spread**2, Term(self.names[source], kind))

    def has_new_chip(self, source: Source) -> bool:
        return self._many_chips

    def stage(
        self, source: Source, stage: Stage, values: Tensor, context: Context, normals: Normals
    ) -> Tensor:
        if (gaussian := stage.gaussian(values)) is None:
            # Every other linear stage is part of the matrices, and each of its draws is a node.
            out = stage(values, context, normals)
            return on_parts(self._node, out) if stage.draws and out.requires_grad else out
        dims, last = tuple(context.dims), tuple(range(-len(context.dims), 0))
        signal = values.clone().movedim(dims, last)
        leaf = signal.detach().requires_grad_()
        self.calls[leaf] = Call(
            signal,
            leaf,
            math.prod(signal.shape[-len(dims) :]),
            tuple(level**2 for level in gaussian.levels),
            tuple(Term(self.names[source], kind) for kind in gaussian.kinds),
        )
        return leaf.movedim(last, dims).clone()


def trace_calls(sampler: Sampler) -> list[Call]:
    """Run once without noise. Return the calls that the output depends on, and last the output."""
    cutter = _Cutter(sampler)
    calls = cutter.calls
    with intercepting(cutter.names, cutter):
        out = sampler.runner(sampler.arguments).clone()
    sampler.runner.rewind()
    output = Call(out, out.detach())
    needed = {output}
    for call in [output, *reversed(calls.values())]:
        if call in needed:
            call.feeders = [calls[leaf] for leaf in _leaves(call.signal) if leaf in calls]
            needed.update(call.feeders)
    return [call for call in [*calls.values(), output] if call in needed]


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    seen: set[object] = set()
    waiting = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            waiting += [earlier for earlier, _ in node.next_functions]


def largest_matrix(calls: list[Call], groups: int) -> int:
    """Bound the entries of any matrix between calls, or among the signals still to be read."""
    last_reader = {feeder: call for call in calls for feeder in call.feeders}
    live = largest = 0
    for call in calls:
        read = sum(feeder.width(groups) for feeder in call.feeders)
        largest = max(largest, live**2, call.width(groups) * read)
        live += call.width(groups)
        live -= sum(feeder.width(groups) for feeder in call.feeders if last_reader[feeder] is call)
    return largest


def read_network(calls: list[Call], output_groups: SampleGroups) -> list[Node]:
    """Find the matrices. Raise `MixedGroups` unless the groups are independent and share them."""
    number = output_groups.number
    groups = {calls[-1]: output_groups}
    matrices: dict[Call, dict[Call, Tensor]] = {}
    for call in reversed(calls):
        if call in groups:
            matrices[call] = _matrices_into(call, groups)
    starts: dict[Call, int] = {}
    nodes, count = [], 0
    for call in reversed(matrices):
        mean = as_double(groups[call].split(call.signal.detach()))
        reads, columns = [torch.arange(0, device="cpu")], [mean.new_zeros(mean.shape[1], 0)]
        for feeder, matrix in matrices[call].items():
            matrix = matrix.to(mean.device)
            used = matrix.any(0).nonzero()[:, 0]
            reads.append(used.cpu() + starts[feeder])
            columns.append(matrix if len(used) == matrix.shape[1] else matrix[:, used])
        site = (call.neurons, call.variances, call.terms)
        nodes.append(Node(mean, *site, torch.cat(reads), torch.cat(columns, 1)))
        starts[call], count = count, count + call.width(number)
    return nodes


def _matrices_into(call: Call, groups: dict[Call, SampleGroups]) -> dict[Call, Tensor]:
    """Return the matrix from each feeder that has an effect, and enter that feeder in `groups`."""
    if not call.feeders:
        return {}
    own, leaves = groups[call], [feeder.leaf for feeder in call.feeders]
    number, width = own.number, call.width(own.number)

    def pull(cotangents: Tensor) -> list[Tensor]:
        return pull_back(call.signal, leaves, own.join(cotangents, call.signal.shape))

    witness = torch.randn(1, number, width, dtype=call.signal.dtype, device=call.signal.device)
    live = {f: seen[0] for f, seen in zip(call.feeders, pull(witness), strict=True) if seen.any()}
    if not live:
        return {}
    leaves = [feeder.leaf for feeder in live]
    for index, (feeder, seen) in enumerate(live.items()):
        options = [
            option
            for option in layouts(seen.shape, number)
            if seen.numel() // (option.outer * number) % feeder.neurons == 0
        ]
        if feeder not in groups and len(options) == 1:
            groups[feeder] = options[0]
        elif feeder not in groups:
            weights = group_weights(number, witness)
            weighted = pull(witness * weights)[index][0]
            (groups[feeder],) = find_groups(weights, (options, seen, weighted))

    found, dense = {}, []
    for feeder, seen in live.items():
        used = groups[feeder].split(seen).any(0)
        if _SPARSE * int(used.sum()) < min(len(used), width // number):
            found[feeder] = _by_columns(call, feeder, groups, used)
        else:
            dense.append(feeder)
    if dense:
        layouts_of = {feeder.leaf: groups[feeder] for feeder in dense}
        rows = _rows(own.split(call.signal), layouts_of, torch.arange(width, device="cpu"))
        found |= dict(zip(dense, rows, strict=True))
    for feeder, matrix in found.items() if number > 1 else ():  # All groups must share it.
        if not agree((witness[0].to(matrix) @ matrix, groups[feeder].split(live[feeder]))):
            raise MixedGroups
    return found


def _rows(out: Tensor, inputs: dict[Tensor, SampleGroups], wanted: Tensor) -> list[Tensor]:
    """Return rows of the Jacobians of `out`, shaped (groups, width). Each group fetches another."""
    number, width = out.shape
    padded = torch.cat([wanted, wanted.new_zeros(-len(wanted) % number)]).to(out.device)
    step = max(1, _ELEMENTS_PER_PULL // max(out.numel(), *map(Tensor.numel, inputs)))
    parts: list[list[Tensor]] = [[] for _ in inputs]
    for rows in padded.view(-1, number, 1).split(step):
        units = out.new_zeros(len(rows), number, width).scatter_(-1, rows, 1.0)
        pulled = pull_back(out, list(inputs), units)
        for part, layout, gradient in zip(parts, inputs.values(), pulled, strict=True):
            part.append(layout.split(gradient, 1).flatten(0, 1))
    return [torch.cat(part)[: len(wanted)] for part in parts]


def _by_columns(call: Call, feeder: Call, groups: dict[Call, SampleGroups], used: Tensor) -> Tensor:
    """Find a matrix that reads few elements, as one step of a sequence does, from its transpose."""
    signal = groups[call].split(call.signal)
    cotangent = torch.zeros_like(signal, requires_grad=True)
    (pulled,) = torch.autograd.grad(signal, feeder.leaf, cotangent, create_graph=True)
    transposed = groups[feeder].split(pulled)
    (columns,) = _rows(transposed, {cotangent: SampleGroups(1, len(signal))}, used.nonzero()[:, 0])
    matrix = columns.new_zeros(signal.shape[1], len(used))
    matrix[:, used] = columns.T
    return matrix
