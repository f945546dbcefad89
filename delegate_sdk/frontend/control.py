"""torch's branches and loops, as nodes that hold their bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder
from delegate_sdk.frontend.scope import advanced
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Expr, Graph, TensorType, Value, dims
from delegate_sdk.ir.types import BOOL, INT64
from delegate_sdk.ops.control import Control
from delegate_sdk.passes.control import constant_graph

if TYPE_CHECKING:
    from delegate_sdk.frontend.importer import Importer

_DRAWS_PER_ITERATION = 1 << 32  # more than any body makes


class _Body:
    """A module, converted. Its graph takes `varying`, and then those of `others` that are computed at run time."""

    def __init__(
        self, outer: Importer, name: str, module: Any, varying: Sequence[TensorType], others: Sequence[Any]
    ) -> None:
        self.graph = graph = Graph()
        importer = outer.for_body(graph, name)
        names = (importer.prefix + node.name for node in module.graph.find_nodes(op="placeholder"))
        inputs: list[Any] = [graph.input(next(names), type_) for type_ in varying]
        self.passed: list[Value] = []
        for operand, own_name in zip(others, names, strict=True):
            if isinstance(operand, Value) and (weight := constant_graph(operand)):  # so that a backend can pack it
                (operand,) = graph.inline(weight, [])
            elif isinstance(operand, Value):
                self.passed.append(operand)
                operand = graph.input(own_name, operand.type)
            inputs.append(operand)
        with outer.sizes.scope(graph):
            results = pytree.tree_leaves(importer.walk(module, inputs))
        self.generator = importer.scope.first_generator
        # After a refusal, a result may be a stand-in.
        tensors = [] if outer.refusals else [_tensor(graph, x) for x in results if x is not None]
        graph.outputs = importer.scope.asserted(tensors)


def _tensor(graph: Graph, operand: Any) -> Value:
    if not isinstance(operand, Value | Expr | int):
        raise Refusal(f"a branch or a loop passes a {type(operand).__name__}; make it a tensor")
    return operand if isinstance(operand, Value) else Builder(graph, [], []).cast(operand, INT64)


def _flag(graph: Graph, operand: Any) -> Value:
    b = Builder(graph, [], [])
    return b.reshape(b.cast(operand, BOOL), ())


def _own_generators(importer: Importer, bodies: Sequence[_Body], position: int) -> list[Value]:
    """A generator with a new seed for each body that draws. Every body takes them all, from `position` on."""
    b, drawing = Builder(importer.graph, [], []), [body for body in bodies if body.generator]
    for body in bodies:
        graph = body.graph
        added = [body.generator if body is other else Value(".generator", TensorType(INT64, (2,))) for other in drawing]
        graph.inputs = [value for value in graph.inputs if value is not body.generator]
        graph.inputs[position:position] = filter(None, added)
    seeds = [b.add(ops.Random((1,), INT64), importer.scope.generator()) for _ in drawing]
    return [b.add(ops.Concat(0), seed, b.graph.constant([0], INT64)) for seed in seeds]


def _result_types(importer: Importer, node: Any) -> list[TensorType]:
    examples = [x for x in pytree.tree_leaves(node.meta["val"]) if x is not None]
    return [importer.sizes.type(x) if isinstance(x, torch.Tensor) else TensorType(INT64, ()) for x in examples]


def _in_place_of(node: Any, results: Sequence[Value]) -> list[Value | None]:
    given = iter(results)
    return [None if example is None else next(given) for example in pytree.tree_leaves(node.meta["val"])]


def _cond(importer: Importer, node: Any, choice: Any, true: Any, false: Any, operands: Sequence[Any]) -> Any:
    graph, sizes = importer.graph, importer.sizes
    bodies = [_Body(importer, f"{node.name}.{k}", m, [], operands) for k, m in {"true": true, "false": false}.items()]
    if importer.refusals:
        return None
    found = []
    for example in pytree.tree_leaves(node.meta["val"]):
        for size in example.shape if isinstance(example, torch.Tensor) else ():
            if sizes.is_open(size) and size.node.expr.is_Symbol:
                low, high = sizes.bounds(size)
                found.append(sizes.new_symbol(f"{importer.prefix}{node.name}_size", (max(low, 0), high)))
                sizes.bind(size, dims.symbol(*found[-1]))
    inputs = [_flag(graph, choice), *_own_generators(importer, bodies, 0), *bodies[0].passed]
    op = Control("cond", (*_result_types(importer, node),), (*(body.graph for body in bodies),), found=(*found,))
    return _in_place_of(node, graph.add_node(op, inputs).outputs) if op.results else []


def _loop(
    importer: Importer, node: Any, modules: dict[str, Any], carried: Any, scanned: Sequence[Value], others: Any
) -> Any:
    graph = importer.graph
    carried = [_tensor(graph, operand) for operand in carried]
    varying = [*(x.type for x in carried), *(x.type.with_shape(x.shape[1:]) for x in scanned)]
    bodies = [_Body(importer, f"{node.name}.{role}", module, varying, others) for role, module in modules.items()]
    if importer.refusals:
        return None
    count, body = len(carried), bodies[-1].graph
    generators = _own_generators(importer, bodies, count)
    moved = [advanced(body, x, _DRAWS_PER_ITERATION) for x in body.inputs[count : count + len(generators)]]
    body.outputs = [*body.outputs[:count], *moved, *body.outputs[count:]]
    if not scanned:
        bodies[0].graph.outputs = [_flag(bodies[0].graph, bodies[0].graph.outputs[0])]
    carried += generators
    types = (*(x.type for x in carried), *_result_types(importer, node)[count:])
    op = Control("scan" if scanned else "while", types, (*(b.graph for b in bodies),), len(carried), len(scanned))
    results = graph.add_node(op, [*carried, *scanned, *bodies[0].passed]).outputs
    return _in_place_of(node, [*results[:count], *results[len(carried) :]])


def _inlined(importer: Importer, node: Any, module: Any, _name: Any, *operands: Any) -> Any:
    with importer.sizes.scope(importer.graph):
        return importer.walk(module, operands)


# name: convert(importer, node, *arguments) -> its results. A module is among the arguments as it is.
HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": lambda importer, node, test, body, carried, others: _loop(
        importer, node, {"test": test, "body": body}, carried, [], others
    ),
    "scan": lambda importer, node, body, carried, scanned, others, **_: _loop(
        importer, node, {"body": body}, carried, scanned, others
    ),
    "map_impl": lambda importer, node, body, scanned, others: _loop(
        importer, node, {"body": body}, [], scanned, others
    ),
    "invoke_subgraph": _inlined,
}
