"""Walks an FX graph and converts each node. ATen's overloads and defaults end here."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

import delegate_sdk.frontend.aten  # noqa: F401  (fills CONVERTERS)
from delegate_sdk import ops
from delegate_sdk.errors import GraphError, PluginError
from delegate_sdk.frontend.builder import CONVERTERS, Builder
from delegate_sdk.frontend.decompose import decompose, mutates
from delegate_sdk.frontend.functional import functional_twin
from delegate_sdk.frontend.tensors import Refusal, Sizes, to_array
from delegate_sdk.ir import Graph, Source, TensorType, Value
from delegate_sdk.ir.signature import Guard
from delegate_sdk.ir.types import shapes_may_match

# The result's type already says all that these do.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_IGNORED = {"aten::_assert_tensor_metadata", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size"}
_MAX_DEPTH = 12  # decompositions of decompositions
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+(?:\n +([^\n]+))?')
FAILED = object()  # the result of a refused node; its users are not reported again


def source_line(node: Any) -> str:
    """The innermost line outside torch, with the file's folder left out, so that files do not vary by machine."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return f"{own[-1][0].rpartition('/')[2]}:{own[-1][1]}: {own[-1][2]}".removesuffix(": ") if own else ""


class Importer:
    def __init__(self, graph: Graph, sizes: Sizes, torch_ops: Mapping[str, Callable[..., Any]]) -> None:
        self.graph, self.sizes, self.torch_ops = graph, sizes, torch_ops
        self.guards: list[Guard] = []
        self.refusals: list[str] = []

    def walk(self, module: Any, inputs: Sequence[Any], depth: int = 0) -> Any:
        """Converts a module's nodes, and returns what it returns. Refusals are collected at the top level."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "output":
                return map_arg(node.args[0], values.__getitem__)
            if node.op == "placeholder":
                continue
            if depth:
                values[node] = self._node(module, node, values, depth)
                continue
            line = source_line(node)
            try:
                with self.graph.deriving(node.name, [Source(node.name, line)]):
                    values[node] = self._node(module, node, values, depth)
            except (Refusal, GraphError) as error:
                values[node] = self._after_failure(node)
                self.refuse(node, error)

    def refuse(self, node: Any, reason: object) -> None:
        line, what = source_line(node), getattr(node.target, "__name__", node.target)
        what = node.target if isinstance(node.target, torch._ops.OpOverload) else what
        self.refusals.append(f"  {node.name} ({what}): {reason}" + (f"\n      at {line}" if line else ""))

    def _node(self, module: Any, node: Any, values: Mapping[Any, Any], depth: int) -> Any:
        if node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            return self.graph.constant(to_array(attribute)) if isinstance(attribute, torch.Tensor) else attribute
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise Refusal("control flow is not supported; compute both branches and choose with torch.where")
        example = node.meta.get("val")
        if any(values[operand] is FAILED for operand in node.all_input_nodes):
            return self._after_failure(node)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, torch.SymInt | torch.SymBool):
            return self.sizes.dim(example)
        if isinstance(example, bool | int | float):
            return example
        if not isinstance(node.target, torch._ops.OpOverload):
            raise Refusal("this Python-level operation is not supported")
        op = functional_twin(node) if mutates(node) and not depth else node.target
        if op.name() in _IGNORED:
            return None
        if op.name() == "aten::_assert_scalar":
            self.guards.append(Guard(args[0], args[1]))
            return None
        examples = map_arg((node.args, node.kwargs), lambda operand: _example(module, operand))
        types = [None if leaf is None else self.sizes.type(leaf) for leaf in pytree.tree_leaves(example)]
        results = self._call(op, args, kwargs, examples, [t for t in types if t], depth)
        several = isinstance(example, tuple | list)
        fitted = [
            self._fit(value, type_) for value, type_ in zip(results if several else [results], types, strict=False)
        ]
        return fitted if several else fitted[0] if fitted else None

    def _after_failure(self, node: Any) -> Any:
        """Goes on with a stand-in where the shape is known, so that every unsupported op is listed at once."""
        example = node.meta.get("val")
        try:
            return Value(node.name, self.sizes.type(example)) if isinstance(example, torch.Tensor) else FAILED
        except Refusal:
            return FAILED

    def _call(self, op: Any, args: Any, kwargs: Any, examples: Any, types: list[TensorType], depth: int) -> Any:
        name = op.name()
        if (definition := self.torch_ops.get(name)) is not None:
            return self._custom(name, definition, *_bind(op, args, kwargs))
        if name in CONVERTERS:
            positional, keywords = _bind(op, args, kwargs)
            builder = Builder(self.graph, types, _bind(op, *examples)[0])
            results = CONVERTERS[name](builder, *positional, **{k: v for k, v in keywords.items() if k not in _SETTLED})
            if results is not NotImplemented:
                return results
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Refusal("it draws random numbers; call model.eval() before export, or pass the noise as an input")
        if depth > _MAX_DEPTH:
            raise Refusal(f"{op} has no implementation")
        module, taken = decompose(op, *examples)
        leaves = pytree.tree_leaves((args, kwargs))
        try:
            return self.walk(module, [leaves[index] for index in taken], depth + 1)
        except Refusal as error:
            raise Refusal(
                str(error) if "decomposes into" in str(error) else f"it decomposes into an op that is refused: {error}"
            ) from None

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

    def _fit(self, value: Any, expected: TensorType | None) -> Any:
        """The value with the dtype and shape that PyTorch gives it."""
        if value is None or expected is None:
            return None
        if not isinstance(value, Value) or not shapes_may_match(value.shape, expected.shape):
            raise Refusal(f"our conversion gives {value}, and PyTorch {expected}; please report this")
        if value.dtype != expected.dtype:
            value = self.graph.add(ops.Convert(expected.dtype), value)
        if value.shape != expected.shape:  # equal sizes, spelled differently: keep torch's spelling
            value = self.graph.add(ops.Reshape(expected.shape), value)
        return value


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
