"""Walks an FX graph and converts each node. ATen's overloads and defaults end here."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from delegate_sdk import ops
from delegate_sdk.errors import DelegateError, PluginError
from delegate_sdk.frontend import aten  # noqa: F401  (it fills CONVERTERS)
from delegate_sdk.frontend.builder import CONVERTERS, SIZED_BY_DATA, Builder, Converter
from delegate_sdk.frontend.complex_numbers import COMPLEX
from delegate_sdk.frontend.control import HIGHER_ORDER
from delegate_sdk.frontend.decompose import decompose, meaning_of, mutates, refusal_reason
from delegate_sdk.frontend.encodings import Call, Encoding, leaves_of
from delegate_sdk.frontend.flex_attention import flex_attention
from delegate_sdk.frontend.float8 import FLOAT8_BYTES
from delegate_sdk.frontend.functional import functional_twin
from delegate_sdk.frontend.metadata import repair_metadata
from delegate_sdk.frontend.scalars import LAYOUT, NUMBER_DTYPES, Numbers
from delegate_sdk.frontend.scope import Scope
from delegate_sdk.frontend.size_limits import limit_guards
from delegate_sdk.frontend.tensors import Refusal, to_array
from delegate_sdk.ir import Graph, Source, TensorType, Value, dims, equalized
from delegate_sdk.ir.types import shapes_may_match

# The result's type already says all that these do.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_IGNORED = {
    "aten::_assert_tensor_metadata",
    "aten::sym_constrain_range",
    "aten::sym_constrain_range_for_size",
    "aten::_linalg_check_errors",  # the routines raise by themselves
}
_ASSERTIONS = {"_assert_scalar", "_assert_async"}
_ITEMS = {"item", "_local_scalar_dense"}
# These take a position as a tensor, so a new one needs no new plan.
_POSITIONED = {
    "select",
    "select_copy",
    "select_scatter",
    "narrow",
    "narrow_copy",
    "slice",
    "slice_copy",
    "slice_scatter",
}
_HIGHER_ORDER: dict[str, Callable[..., Any]] = {**HIGHER_ORDER, "flex_attention": flex_attention}
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+(?:\n +([^\n]+))?')
_DEEPEST = 3  # times that an op may occur within its own decomposition; aten and prims ops can define each other
FAILED = object()  # the result of a refused node; its users are not reported again


def source_line(node: Any) -> str:
    """The innermost line outside torch, with the file's folder left out, so that files do not vary by machine."""
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if "<eval_with" not in frame[0]]
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return f"{own[-1][0].rpartition('/')[2]}:{own[-1][1]}: {own[-1][2]}".removesuffix(": ") if own else ""


class Importer:
    """For a method, or for the body of a branch or a loop, whose nodes' names then start with `prefix`."""

    def __init__(self, scope: Scope, torch_ops: Mapping[str, Callable[..., Any]], prefix: str = "") -> None:
        self.scope, self.graph, self.sizes = scope, scope.graph, scope.sizes
        self.torch_ops, self.prefix = torch_ops, prefix
        self.refusals: list[str] = []
        self._numbers = Numbers(self.graph, self.sizes)

    def for_body(self, graph: Graph, name: str) -> "Importer":
        inner = Importer(Scope(graph, self.sizes, is_body=True), self.torch_ops, f"{self.prefix}{name}.")
        inner.refusals = self.refusals
        return inner

    def walk(self, module: Any, inputs: Sequence[Any], within: tuple[Any, ...] = ()) -> Any:
        """Converts a module's nodes, and returns what it returns. Refusals are collected at the top level.

        `within` holds the ops whose decompositions led here.
        """
        if not within:
            repair_metadata(module)
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node, value in values.items():
            self.sizes.bind(node.meta.get("val"), value)
        for node in module.graph.nodes:
            if node.op == "output":
                return map_arg(node.args[0], values.__getitem__)
            if node.op == "placeholder":
                continue
            if within:
                values[node] = self._node(module, node, values, within)
                continue
            try:
                line = equalized.marked(source_line(node), node.meta.get("custom", {}).get(equalized.KEY))
                with self.graph.deriving(self.prefix + node.name, [Source(self.prefix + node.name, line)]):
                    values[node] = self._node(module, node, values, within)
            except (PluginError, MemoryError):
                raise
            except Exception as error:
                values[node] = self._after_failure(node)
                known = isinstance(error, Refusal | DelegateError)
                self.refuse(node, error if known else f"these arguments are not supported ({error!r})")

    def refuse(self, node: Any, reason: object) -> None:
        line, what = source_line(node), getattr(node.target, "__name__", node.target)
        what = node.target if isinstance(node.target, torch._ops.OpOverload) else what
        self.refusals.append(f"  {self.prefix}{node.name} ({what}): {reason}" + (f"\n      at {line}" if line else ""))

    def _node(self, module: Any, node: Any, values: Mapping[Any, Any], within: tuple[Any, ...]) -> Any:
        if node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            return self.graph.constant(to_array(attribute)) if isinstance(attribute, torch.Tensor) else attribute
        is_higher = isinstance(node.target, torch._ops.HigherOrderOperator)
        if is_higher and node.target.name() not in _HIGHER_ORDER:
            raise Refusal(_higher_order_reason(node))
        example, is_op = node.meta.get("val"), isinstance(node.target, torch._ops.OpOverload)
        if any(values[operand] is FAILED for operand in node.all_input_nodes):
            if is_op and not mutates(node) and not isinstance(example, tuple(NUMBER_DTYPES)):
                seen = [example, *(operand.meta.get("val") for operand in node.all_input_nodes)]
                if not _encoding_of(pytree.tree_leaves(seen)):
                    self._check_defined(node.target)
            return self._after_failure(node)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if is_higher:
            results = _HIGHER_ORDER[node.target.name()](self, node, *args, **kwargs)
            return self._after_failure(node) if self.refusals else self._fitted(results, example)
        if node.target is operator.getitem:
            if args[0][args[1]] is None and example is not None and node.users:
                raise Refusal(f"result {args[1]} of {node.args[0].target} serves only training, and is not computed")
            return args[0][args[1]]
        if not is_op or (node.target._opname.startswith("sym_") and example is not None):
            return self._numbers.convert(node, list(args))
        if isinstance(example, bool | int | float):
            if node.target._opname in _ITEMS:  # export has learnt its value from a check, which it then drops
                same = Builder(self.graph, [], []).apply("eq", args[0], example)
                self.scope.assume(same, f"{node.name} is {example}")
            return example
        op = functional_twin(node) if mutates(node) and not within else node.target
        if op is None or (op._schema.is_mutable and op.name() not in CONVERTERS):
            raise Refusal("it changes a tensor in place, and PyTorch cannot rewrite it; use its out-of-place form")
        if op.name() in _IGNORED:
            return None
        if op._opname in _ASSERTIONS:
            text = args[1] if len(args) > 1 else "a tensor is not all true"
            return None if args[0] is LAYOUT else self.scope.assume(args[0], text)
        examples = map_arg((node.args, node.kwargs), lambda operand: _example(module, operand))
        return self._converted(Call(op, args, kwargs, examples, example), within)

    def _converted(self, call: Call, within: tuple[Any, ...]) -> Any:
        encoding = _encoding_of(leaves_of(call))
        return self._fitted(
            self._encoded(call, encoding, within) if encoding else self._call(call, within), call.result
        )

    def _fitted(self, results: Any, example: Any) -> Any:
        examples = pytree.tree_leaves(example)
        leaves = [*pytree.tree_leaves(results), *[None] * len(examples)]
        for leaf, value in zip(examples, leaves, strict=False):
            self.sizes.bind(leaf, value)
        return pytree.tree_unflatten(map(self._fit, leaves, examples), pytree.tree_structure(example))

    def _type(self, example: Any) -> TensorType | None:
        if type(example) in NUMBER_DTYPES:
            return TensorType(NUMBER_DTYPES[type(example)], ())
        return self.sizes.type(example) if isinstance(example, torch.Tensor) else None

    def _after_failure(self, node: Any) -> Any:
        """Goes on with a stand-in where the shape is known, so that every unsupported op is listed at once."""
        try:
            return pytree.tree_map(
                lambda leaf: Value(node.name, type_) if (type_ := self._type(leaf)) else FAILED, node.meta.get("val")
            )
        except Refusal:
            return FAILED

    def _check_defined(self, op: Any) -> None:
        ours = op._opname in _ASSERTIONS or any(op.name() in names for names in (CONVERTERS, self.torch_ops, _IGNORED))
        if not ours and (reason := refusal_reason(op)):
            raise Refusal(reason)

    def _call(self, call: Call, within: tuple[Any, ...]) -> Any:
        op, args, kwargs, examples, result = call
        name = op.name()
        self._check_defined(op)
        if (definition := self.torch_ops.get(name)) is not None:
            return self._custom(name, definition, *_bind(op, args, kwargs))
        is_open = self.sizes.is_open([leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)])
        types = [] if is_open else [type_ for type_ in map(self._type, pytree.tree_leaves(result)) if type_]
        converter = CONVERTERS.get(name) if not is_open or name in SIZED_BY_DATA else None
        positional, keywords = _bind(
            op, *(self._with_sizes(op, args, kwargs, examples) if converter else (args, kwargs))
        )
        if self.sizes.vary and types:
            for guard in limit_guards(name, types[0].shape, positional):
                self.scope.assume(*guard)
        results = self._applied(converter, call, types, positional, keywords) if converter else NotImplemented
        if results is not NotImplemented:
            return results
        if meaning_of(op) is None:
            raise Refusal(f"{op} is not supported with these arguments")
        return self.traced(call, meaning_of(op), within)

    def _applied(self, converter: Converter, call: Call, types: list[TensorType], args: Any, kwargs: Any) -> Any:
        builder = Builder(self.graph, types, _bind(call.op, *call.examples)[0])
        builder.around = self.scope
        return converter(builder, *args, **{k: v for k, v in kwargs.items() if k not in _SETTLED})

    def _encoded(self, call: Call, encoding: Encoding, within: tuple[Any, ...]) -> Any:
        op = call.op
        if converter := encoding.converters.get(op.name()):
            arguments = _bind(op, *self._with_sizes(op, call.args, call.kwargs, call.examples))
            return self._applied(converter, call, [self.sizes.type(call.result)], *arguments)
        if op.name() not in self.torch_ops:
            plain = functools.partial(self._converted, within=within)
            if (results := encoding.through_plain(Builder(self.graph, [], []), call, plain)) is not NotImplemented:
                return results
            meaning = encoding.meaning(call) or (None if refusal_reason(op) else meaning_of(op))
            if meaning and within.count(op) < _DEEPEST:
                return self.traced(call, meaning, within)
        raise Refusal(f"{op} is not supported with {encoding.name}; {encoding.advice}")

    def traced(self, call: Call, meaning: Callable[..., Any], within: tuple[Any, ...] = ()) -> Any:
        """Converts what a function of torch tensors does with the call's arguments."""
        op = call.op
        if within.count(op) >= _DEEPEST:
            raise Refusal(f"{op} has no implementation; write it with other ops")
        decomposition = decompose(meaning, *call.examples)
        leaves = pytree.tree_leaves((call.args, call.kwargs))
        with self.sizes.scope(self.graph):
            try:
                results = self.walk(decomposition.module, [leaves[i] for i in decomposition.taken], (*within, op))
            except Refusal as error:
                raise Refusal(str(error) if within else f"it decomposes into an op that is refused: {error}") from None
            # What stays open is about strides and offsets, on which no result of ours depends.
            for condition in [self.sizes.dim(x) for x in decomposition.assumptions if not self.sizes.is_open(x)]:
                self.scope.assume(condition, f"{condition} holds, which PyTorch's decomposition of {op} assumes")
        return results

    def _with_sizes(self, op: Any, args: Any, kwargs: Any, examples: Any) -> Any:
        """The arguments, with a size in place of each number from data that the op takes as an integer."""
        if op._opname in _POSITIONED or not any(isinstance(x, torch.SymInt) for x in pytree.tree_leaves(examples)):
            return args, kwargs

        def sized(parameter: Any, given: Any, example: Any) -> Any:
            if isinstance(given, list | tuple):
                return [sized(parameter, *pair) for pair in zip(given, example, strict=True)]
            return self.sizes.dim(example) if isinstance(given, Value) and "int" in str(parameter.type) else given

        parameters = {parameter.name: parameter for parameter in op._schema.arguments}
        return [*map(sized, parameters.values(), args, examples[0])], {
            name: sized(parameters[name], given, examples[1][name]) for name, given in kwargs.items()
        }

    def _custom(self, name: str, definition: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A plugin's meaning for a torch.library op, as one Fused node."""
        body, operands = Graph(), []

        def inner(leaf: Any) -> Any:
            if not isinstance(leaf, Value) or leaf.is_constant:
                return Value(leaf.name, leaf.type, leaf.storage) if isinstance(leaf, Value) else leaf
            operands.append(leaf)
            return body.input(leaf.name, leaf.type)

        inner_args, inner_kwargs = pytree.tree_map(inner, (args, kwargs))
        try:
            results = definition(body, *inner_args, **inner_kwargs)
            body.outputs = [results] if isinstance(results, Value) else results
        except Exception as error:
            raise PluginError(f"a plugin's definition of {name} in torch_ops failed: {error!r}") from error
        numbers = tuple(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, bool | int | float | str))
        outputs = self.graph.add_node(ops.Fused(name, body, numbers), operands).outputs
        return outputs[0] if isinstance(results, Value) else outputs

    def _fit(self, value: Any, example: Any) -> Any:
        """The value with the dtype and shape that PyTorch gives it."""
        if value is None or (expected := self._type(example)) is None:
            return example if isinstance(example, int) else None
        if not isinstance(value, Value) or not shapes_may_match(value.shape, expected.shape):
            raise Refusal(f"our conversion gives {value}, and PyTorch {expected}; please report this")
        if value.dtype != expected.dtype:
            value = self.graph.add(ops.Convert(expected.dtype), value)
        for ours, theirs in zip(value.shape, expected.shape, strict=True):
            if ours != theirs and self.sizes.is_from_data(ours):  # export found them equal, and kept no check of that
                self.scope.assume(dims.apply("eq", ours, theirs), f"{ours} == {theirs}")
        if value.shape != expected.shape:  # equal sizes, spelled differently: keep torch's spelling
            value = self.graph.add(ops.Reshape(expected.shape), value)
        return value


def _encoding_of(examples: Iterable[Any]) -> Encoding | None:
    return next((encoding for encoding in (FLOAT8_BYTES, COMPLEX) if any(map(encoding.holds, examples))), None)


def _higher_order_reason(node: Any) -> str:
    operand = node.args[0] if node.args else None
    if isinstance(operand, torch._ops.OpOverload):  # a wrapper around a custom op that mutates or has effects
        return f"{operand} changes its operands or has side effects; give it a functional form"
    return f"of the ops that run a function, only {', '.join(_HIGHER_ORDER)} are supported; write it with those"


def _example(module: Any, node: Any) -> Any:
    return node.meta["val"] if "val" in node.meta or node.op != "get_attr" else operator.attrgetter(node.target)(module)


def _bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every positional and keyword-only argument of the op's schema, with defaults filled in."""
    positional, keywords = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords
