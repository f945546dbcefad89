"""Breaks up one node that has no converter. Retracing only that node keeps importing fast and linear."""

import functools
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.distributions import DISTRIBUTIONS
from delegate_sdk.frontend.tensors import Refusal

_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_FIRST_OWN_SYMBOL = 1_000_000
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Decomposition(NamedTuple):
    module: Any  # functional
    taken: list[int]  # the arguments' leaves that are its inputs
    assumptions: list[Any]  # SymBools: what tracing took for granted about dynamic sizes


class _Size(NamedTuple):
    expression: Any
    hint: int | None  # a size from data has none


class _Tensor(NamedTuple):
    dtype: Any
    shape: tuple[int | _Size, ...]
    strides: tuple[int | _Size, ...]
    offset: int | _Size


class _Number(NamedTuple):
    """One that is computed at run time."""

    kind: str


class _Literal(NamedTuple):
    value: Any
    text: str  # tells 1 from 1.0 and True


def is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(COMPOSITE))


def mutates(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    import torch._decomp

    return {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}


def _linear_cross_entropy(x: Any, weight: Any, target: Any, bias: Any, class_weights: Any, *options: Any) -> Any:
    reduction, ignored, smoothing = options[:3] if isinstance(options[0], str) else ("none", options[0], 0.0)
    logits = torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.cross_entropy(logits, target, class_weights, None, ignored, None, reduction, smoothing)


# PyTorch's own custom ops, which it does not decompose. Their last arguments and results serve only training.
_OURS: dict[str, Any] = {
    "torch_nn::_linear_cross_entropy_batch_chunked": _linear_cross_entropy,
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction": _linear_cross_entropy,
}


def meaning_of(op: Any) -> Any:
    """A function that computes `op` with other ops, if PyTorch has one."""
    if is_composite(op):
        return op.decompose
    return (
        DISTRIBUTIONS.get(op.name())
        or _OURS.get(op.name())
        or getattr(op, "impl_aten", None)
        or _decompositions().get(op)
    )


def refusal_reason(op: Any) -> str | None:
    """Why an op that has no converter cannot be decomposed either, whatever its arguments."""
    if is_composite(op) or op.name() in DISTRIBUTIONS:
        return None
    if torch.Tag.nondeterministic_seeded in op.tags or op.name() in ("prims::uniform", "prims::normal"):
        return "this way of drawing random numbers is not supported; use torch.rand and its kin, or pass the noise in"
    if meaning_of(op) is not None:
        return None
    if op.namespace not in ("aten", "prims"):
        return "it is a custom op with no definition; list a backend that defines it, or use standard ops"
    if "backward" in op._opname:
        return "it belongs to a backward pass; export the model for inference"
    return f"{op} has no implementation and no decomposition; write it with other ops"


def decompose(meaning: Any, args: Any, kwargs: Any) -> Decomposition:
    """`meaning` on these fake arguments. Calls with one signature are traced once."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    symbols: dict[Any, Any] = {}
    signature = tuple(_describe(leaf, symbols) for leaf in leaves)
    return _trace(meaning, structure, signature, tuple(symbols.items()), torch.get_default_dtype())


def _describe(leaf: Any, symbols: dict[Any, Any]) -> Any:
    def size(given: Any) -> int | _Size:
        if isinstance(given, int) or given.node.expr.is_number:
            return int(given)
        environment = given.node.shape_env
        for symbol in given.node.expr.free_symbols:
            symbols[symbol] = environment.backed_var_to_val.get(symbol), environment.var_to_range[symbol]
        hint = given.node.expr.xreplace(environment.backed_var_to_val)
        return _Size(given.node.expr, int(hint) if hint.is_number else None)

    if isinstance(leaf, torch.Tensor):
        return _Tensor(leaf.dtype, (*map(size, leaf.shape),), (*map(size, leaf.stride()),), size(leaf.storage_offset()))
    if isinstance(leaf, torch.SymInt):
        known = size(leaf)
        return known if isinstance(known, _Size) else _Literal(known, repr(known))
    return _Number(type(leaf).__name__.lower()) if isinstance(leaf, _SYMBOLIC) else _Literal(leaf, repr(leaf))


def _example(description: Any, environment: Any) -> Any:
    match description:
        case _Tensor(dtype, shape, strides, offset):
            shape, strides = (tuple(_example(size, environment) for size in sizes) for sizes in (shape, strides))
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            return tensor.as_strided(shape, strides, _example(offset, environment)) if offset else tensor
        case _Size(expression, hint):
            return environment.create_symintnode(expression, hint=hint)
        case _Number(kind):
            with environment.ignore_fresh_unbacked_symbols():
                return getattr(environment, f"create_unbacked_{kind}")()
    return description


def _environment(symbols: Any) -> Any:
    environment = ShapeEnv()
    # Sizes from data that tracing finds are numbered apart from the program's, and from those of a tracing around it.
    first = max([_FIRST_OWN_SYMBOL, *(int(str(s).lstrip("szuf")) + 1 for s, (hint, _) in symbols if hint is None)])
    environment.unbacked_symint_counter = environment.unbacked_symfloat_counter = first
    for symbol, (hint, bounds) in symbols:
        if hint is not None:
            environment.add_backed_var_to_val(symbol, hint)
        environment._update_var_to_range(symbol, bounds)
        environment.var_to_sources[symbol] = [ConstantSource(str(symbol))]
    return environment


@functools.lru_cache(maxsize=2048)
def _trace(
    meaning: Any, structure: Any, signature: tuple[Any, ...], symbols: Any, _default_dtype: Any
) -> Decomposition:
    # In the program's own environment, tracing could pin a dynamic size for good, and say nothing.
    environment = _environment(symbols)
    taken = [index for index, leaf in enumerate(signature) if not isinstance(leaf, _Literal)]

    def call(*operands: Any) -> Any:
        given = iter(operands)
        leaves = [leaf.value if isinstance(leaf, _Literal) else next(given) for leaf in signature]
        call_args, call_kwargs = pytree.tree_unflatten(leaves, structure)
        # FX's own lists are frozen, and some decompositions change theirs.
        result = meaning(*(list(x) if isinstance(x, list) else x for x in call_args), **call_kwargs)
        if result is NotImplemented:
            raise NotImplementedError("not with these arguments")
        return tuple(result) if isinstance(result, tuple) else result  # a named tuple would become a node

    try:
        with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True), enable_python_dispatcher():
            examples = [_example(signature[index], environment) for index in taken]
            with torch.no_grad():
                module = make_fx(call)(*examples)
                if any(map(mutates, module.graph.nodes)):
                    module = make_fx(torch.func.functionalize(module))(*examples)
    except Exception as error:
        raise Refusal(f"PyTorch cannot decompose it: {str(error).strip().partition(chr(10))[0]}") from error
    if any(symbol in environment.replacements and environment.replacements[symbol].is_number for symbol, _ in symbols):
        raise Refusal("PyTorch decomposes it for one size only; export that axis with a fixed size")
    # The tracing environment now takes its guards for true, so they are restated in a new one.
    deferred = [check for checks in environment.deferred_runtime_asserts.values() for check in checks]
    guards = [_environment(symbols).create_symboolnode(guard.expr) for guard in (*environment.guards, *deferred)]
    return Decomposition(module, taken, guards)
