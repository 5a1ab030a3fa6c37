"""The operations that multiply by a matrix. Each is read as a convolution or as an einsum."""

import functools
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from noisytorch._compat import attention_by_steps, run_when_compiling
from noisytorch.convert.layers.matrix import Convolve, Matrix
from noisytorch.convert.layers.recurrent.steps import step_cell

# The aten operations beneath all that follow, which the audit watches.
ATEN_PRODUCTS = re.compile(
    r"(add|badd|_sparse_|_sparse_add|_int_|_scaled_|_grouped_|_weight_.*_)?b?mm|(add)?mv|v?dot"
    r"|_trilinear|_addmm_activation|.*convolution.*|conv_tbc|.*linear|.*rnn.*|.*lstm.*"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd|grouped_mm_fallback"
    r"|_cdist_forward|_euclidean_dist"
)
# These multiply by a matrix too, in ways that we do not follow.
_OPAQUE = re.compile(
    r"(.*_)?(b?mm|convolution|conv_tbc|linear|lstm|gru|rnn_tanh|rnn_relu|cdist|solve|lstsq)(_.*)?"
    r"|.*matmul|cosine_similarity|b?addb?m[mv]_?|linalg_vecdot|smm|spmm|hspmm"
)
_MATMULS = ("matmul", "__matmul__", "mm", "bmm", "mv", "linalg_matmul", "_sparse_mm", "dot")
_WITH_BIAS = ("addmm", "addmv", "baddbmm", "addbmm")
_GROUPED = ("_grouped_mm", "grouped_mm", "grouped_mm_fallback")
_CONVOLUTIONS = tuple(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))
_CELLS = {
    "lstm_cell": "LSTM",
    "gru_cell": "GRU",
    "rnn_tanh_cell": "RNN_TANH",
    "rnn_relu_cell": "RNN_RELU",
}
_LETTERS = string.ascii_letters


Function = Callable[..., Any]  # Any of torch's.
Args = Sequence[Any]  # Those of a call of one.
Kwargs = dict[str, Any]
IsStored = Callable[[Tensor], bool]


class Operation(NamedTuple):
    """One call of a function of torch."""

    name: str
    function: Function
    args: Args
    kwargs: Kwargs

    def on(self, first: Tensor) -> Any:
        """Make the call again, on another first argument."""
        return self.function(first, *self.args[1:], **self.kwargs)

    def dim(self, default: int | None = None) -> Any:
        """Return the dimensions that it was given, as its second argument or by name."""
        return self.kwargs.get("dim", self.kwargs.get("axis", (*self.args, default)[1]))


class Product(NamedTuple):
    """One call that multiplies two tensors.

    Attributes:
        factors: The two.
        run: Makes the call again on other factors.
        subscripts: Those of the factors and of the result, as in einsum. None for a convolution.
        is_layer: Whether the call takes its second factor as the weight.
        gain: What the call multiplies the product by.
        offset: What it then adds, such as a bias.
        convolve: For a convolution, the same call with any bias.
        ends: For a grouped product, the row at which each matrix's stretch ends.
    """

    factors: Sequence[Tensor]
    run: Callable[..., Tensor]
    subscripts: tuple[str, str, str] | None
    is_layer: bool = False
    gain: float = 1
    offset: Tensor | None = None
    convolve: Convolve | None = None
    ends: Tensor | None = None

    def roles(self, weight: int) -> tuple[str, str, str]:
        """Return the subscripts of the weight, which is this factor, the signal and the result."""
        assert self.subscripts is not None
        return self.subscripts[weight], self.subscripts[1 - weight], self.subscripts[2]

    def neurons(self, weight: int) -> tuple[int, ...]:
        """Return the dimensions of the result that hold neurons, if this factor is the weight."""
        if self.subscripts is None:
            return tuple(range(1 - self.factors[1].ndim, 0))
        own, other, out = self.roles(weight)
        kept = [(c, n) for c, n in zip(own, self.factors[weight].shape, strict=True) if c in out]
        # With no dimension of its own, the weight has a row for each of the signal's channels.
        chosen = [c for c, _ in kept if c not in other] or [c for c, n in kept if n > 1]
        return tuple(sorted(out.index(c) - len(out) for c in chosen))

    def with_reads(self, out: Tensor, weight: int, held: Matrix) -> Tensor:
        """Add the read noise of the weight, which is `held`, to the product's result."""
        signal = self.factors[1 - weight]
        own, other, result = self.roles(weight)

        def multiply(power: Tensor, variance: Tensor) -> Tensor:
            if any(c not in other + result for c in own):  # The signal's rows pick among matrices.
                return self.run(power, variance)
            return torch.einsum(f"{other},{own}->{result}", power, variance) * self.gain**2

        def summed(power: Tensor) -> Tensor:
            power = torch.einsum(f"{other}->{''.join(c for c in result if c in other)}", power)
            return power[tuple(slice(None) if c in other else None for c in result)] * self.gain**2

        return held.read(out, signal, multiply, summed)


@run_when_compiling
def name_of(function: Any) -> str:
    """Return the name of a function, a method, a property or an operator."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


@run_when_compiling
def is_opaque(function: Function) -> bool:
    """Whether a call may hide a product: one that we do not follow, or a custom operator."""
    module = getattr(function, "__module__", None) or ""
    is_custom = re.fullmatch(r"torch\._ops\.(?!aten|noisytorch|prim).*", module)
    return bool(is_custom or _OPAQUE.fullmatch(name_of(function)))


def as_product(operation: Operation) -> Product | None:
    """Describe a call, or return None if it is no product of two factors."""
    name, function, args, kwargs = operation
    if name == "linear" or name in _CONVOLUTIONS:
        (signal, weight, bias), rest, named = _leading(operation, "input", "weight", "bias")

        def run(x: Tensor, w: Tensor, bias: Tensor | None = bias) -> Tensor:
            return function(x, w, bias, *rest, **named)

        if name == "linear":
            rows, outputs = _LETTERS[26 : 25 + signal.ndim], "o" * (weight.ndim - 1)
            subscripts = rows + "i", outputs + "i", rows + outputs
            return Product((signal, weight), run, subscripts, True, offset=bias)
        groups = rest[3] if len(rest) > 3 else named.get("groups", 1)
        convolve = Convolve(run, groups, "trans" in name, (rest, named))
        return Product((signal, weight), run, None, True, offset=bias, convolve=convolve)
    if "out" in kwargs:
        return None
    if name in _MATMULS:
        second = "other" if "other" in kwargs else "vec" if name == "mv" else "mat2"
        (a, b), _, _ = _leading(operation, "input", second)
        return Product((a, b), function, _matmul(a.ndim, b.ndim))
    if name in _WITH_BIAS and len(args) == 3:
        subscripts = _matmul(args[1].ndim, args[2].ndim)
        subscripts = (*subscripts[:2], "ro") if name == "addbmm" else subscripts
        call = functools.partial(function, args[0], **kwargs)
        beta = kwargs.get("beta", 1)
        offset = args[0] if beta == 1 else beta * args[0] if beta else None
        return Product(args[1:], call, subscripts, False, kwargs.get("alpha", 1), offset)
    if name in _GROUPED and len(args) > 1 and (args[0].ndim, args[1].ndim) in ((2, 3), (3, 3)):
        subscripts = ("ri", "eio", "ro") if args[0].ndim == 2 else _matmul(3, 3)
        ends = args[2] if len(args) > 2 else kwargs.get("offs")

        def grouped(*factors: Tensor) -> Tensor:
            return function(*factors, *args[2:], **kwargs)

        return Product(args[:2], grouped, subscripts, offset=kwargs.get("bias"), ends=ends)
    if name == "einsum" and isinstance(args[0], str) and len(factors := _operands(args)) == 2:
        (first, second), out = _explicit(args[0], factors)
        return einsum_product(factors, (first, second, out))
    return None


def einsum_product(factors: Sequence[Tensor], subscripts: tuple[str, str, str]) -> Product:
    """Describe an einsum of two factors."""
    equation = f"{subscripts[0]},{subscripts[1]}->{subscripts[2]}"
    return Product(factors, functools.partial(torch.einsum, equation), subscripts)


def summed_product(signal: Tensor, weight: Tensor, dims: Sequence[int]) -> Product | None:
    """Describe `(signal * weight).sum(dims)`, if each of several outputs sums several inputs."""
    rank = max(signal.ndim, weight.ndim)
    signal, weight = (x[(None,) * (rank - x.ndim)] for x in (signal, weight))
    summed, letters = [dim % rank for dim in dims], _LETTERS[:rank]
    varied = [dim for dim in range(rank) if weight.shape[dim] > 1]
    if not any(d in summed and signal.shape[d] > 1 for d in varied) or set(varied) <= set(summed):
        return None
    lacking = [dim for dim in varied if signal.shape[dim] == 1]
    own = "".join(c for dim, c in enumerate(letters) if dim not in lacking)
    out = "".join(c for dim, c in enumerate(letters) if dim not in summed)
    return einsum_product((signal.squeeze(lacking), weight), (own, letters, out))


def _leading(operation: Operation, *names: str) -> tuple[Args, Args, Kwargs]:
    """Split the arguments of these names off the others."""
    args, kwargs = operation[2:]
    found = [args[i] if i < len(args) else kwargs.get(name) for i, name in enumerate(names)]
    return found, args[len(names) :], {k: v for k, v in kwargs.items() if k not in names}


def _matmul(left: int, right: int) -> tuple[str, str, str]:
    batch = _LETTERS[26 : 24 + max(left, right, 2)]
    rows, columns = "r" * (left > 1), "o" * (right > 1)
    first, second = (batch[len(batch) - max(rank - 2, 0) :] for rank in (left, right))
    return first + rows + "i", second + "i" + columns, batch + rows + columns


def _operands(args: Args) -> list[Tensor]:
    return list(args[1] if isinstance(args[1], list | tuple) else args[1:])


def _explicit(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """Return the subscripts of an einsum, with letters for its ellipsis."""
    left, arrow, out = equation.replace(" ", "").partition("->")
    terms, spare = left.split(","), "".join(c for c in _LETTERS if c not in equation)
    counts = [
        x.ndim + 3 - len(t) if "..." in t else 0 for t, x in zip(terms, operands, strict=True)
    ]
    dots = spare[: max(counts)]
    if not arrow:
        out = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    filled = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, counts, strict=True)]
    return filled, out.replace("...", dots)


# Each of the next functions takes a test for stored tensors and a call's arguments, and does what
# the call does in products of two factors.


def _einsum(is_stored: IsStored, equation: str, *args: Tensor | Sequence[Tensor]) -> Tensor:
    terms, out = _explicit(equation, operands := _operands((equation, *args)))
    pairs = list(zip(terms, operands, strict=True))
    (own, result), *rest = [p for kind in (False, True) for p in pairs if is_stored(p[1]) == kind]
    while rest:
        following = [i for i, (term, _) in enumerate(rest) if any(c in own for c in term)]
        term, factor = rest.pop(following[0] if following and is_stored(rest[0][1]) else 0)
        later = out + "".join(t for t, _ in rest)
        kept = "".join(c for c in dict.fromkeys(own + term) if c in later) if rest else out
        own, result = kept, torch.einsum(f"{own},{term}->{kept}", result, factor)
    return result


def _bilinear(
    _: IsStored, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return F.linear((a[..., None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias)


def _tensordot(_: IsStored, a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first, second = _LETTERS[: a.ndim], list(_LETTERS[26 : 26 + b.ndim])
    for left, right in zip(*pairs, strict=True):
        second[right] = first[left]
    kept = [c for c in (*first, *second) if not (c in first and c in second)]
    return torch.einsum(f"{first},{''.join(second)}->{''.join(kept)}", a, b)


def _chain(is_stored: IsStored, factors: Sequence[Tensor]) -> Tensor:
    if is_stored(factors[0]):
        return functools.reduce(lambda right, left: left @ right, factors[::-1])
    return functools.reduce(torch.matmul, factors)


def _cell(mode: str, _: IsStored, *args: Any) -> Tensor | tuple[Tensor, ...]:
    return step_cell(mode, *args)


COMPOSITES: dict[str, Function] = {
    "einsum": _einsum,
    "bilinear": _bilinear,
    "tensordot": _tensordot,
    "inner": lambda _, a, b: _tensordot(_, a, b, ([-1], [-1])),
    "__rmatmul__": lambda _, right, left: left @ right,
    "linalg_multi_dot": _chain,
    "chain_matmul": lambda is_stored, *factors: _chain(is_stored, factors),
    "multi_head_attention_forward": lambda _, *args, **named: attention_by_steps(*args, **named),
    **{name: functools.partial(_cell, mode) for name, mode in _CELLS.items()},
}
