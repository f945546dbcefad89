"""Exported programs to graphs with signatures: inputs, weights, state and the nesting of results."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, SymIntArgument, TensorArgument

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.frontend.builder import Builder
from delegate_sdk.frontend.functional import make_functional
from delegate_sdk.frontend.guards import recorded_guards
from delegate_sdk.frontend.importer import FAILED, Importer, source_line
from delegate_sdk.frontend.nesting import arguments_tree, as_guards_name_it, tree_of
from delegate_sdk.frontend.scope import Scope
from delegate_sdk.frontend.sizes import Sizes
from delegate_sdk.frontend.small_sizes import small_size_guards
from delegate_sdk.frontend.tensors import FLOAT8, Refusal, is_encoded
from delegate_sdk.frontend.training import training_nodes
from delegate_sdk.frontend.weights import STATE_WRITES, Weights
from delegate_sdk.ir import Array, Graph, TensorType, Value
from delegate_sdk.ir.signature import GENERATOR, Signature, Tree
from delegate_sdk.ir.types import BOOL, INT64

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def import_methods(
    exported: Any, torch_ops: Mapping[str, Callable[..., Any]]
) -> tuple[dict[str, tuple[Graph, Signature]], dict[str, Array]]:
    """Each method's graph and signature, and the initial value of all state: whatever any method mutates."""
    given = exported if isinstance(exported, Mapping) else {"forward": exported}
    for name, program in given.items():
        if not isinstance(name, str) or not isinstance(program, torch.export.ExportedProgram):
            raise DelegateError(
                f"lower takes the result of torch.export.export(model, example_inputs), a Graph, or a dict of either "
                f"by method name, and got {type(program).__name__}"
            )
    if not given:
        raise DelegateError("there is no method to lower; pass an exported program")
    if node := next(training_nodes(given.values()), None):
        line = source_line(node) or node.name
        warnings.warn(
            f"the model was exported in training mode, so its results are random: see {line}. "
            "Unless that is meant, call model.eval() before export, give F.dropout training=self.training, and give "
            "attention dropout_p=0",
            stacklevel=3,
        )
    programs = {name: make_functional(program) for name, program in given.items()}
    weights = Weights(programs)
    return {name: _import(name, program, weights, torch_ops) for name, program in programs.items()}, weights.state


def _import(
    method: str, program: Any, weights: Weights, torch_ops: Mapping[str, Callable[..., Any]]
) -> tuple[Graph, Signature]:
    graph, specs = Graph(), program.graph_signature
    sizes = Sizes(program, graph)
    scope = Scope(graph, sizes)
    importer = Importer(scope, torch_ops)
    placeholders = list(zip(program.graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
    written = {spec.target for spec in specs.output_specs if spec.kind in STATE_WRITES}
    values: dict[Any, Any] = {}
    argument_leaves = []
    reads: dict[str, Value] = {}
    for node, spec in sorted(placeholders, key=lambda pair: pair[1].kind != InputKind.USER_INPUT):
        try:
            if spec.kind == InputKind.USER_INPUT:
                values[node], leaf = user_input(graph, sizes, node, spec.arg)
                argument_leaves.append(leaf)
            elif spec.kind not in _WEIGHTS:
                raise Refusal("custom objects and side effects are not supported")
            elif not node.users and spec.target not in written:
                values[node] = None
            elif (name := weights.state_name(method, spec.target)) is not None:
                if name not in reads:
                    reads[name] = graph.input(name, TensorType(weights.state[name].dtype, weights.state[name].shape))
                values[node] = reads[name]
            else:
                values[node] = weights.constant(method, spec.target)
        except Refusal as error:
            values[node] = FAILED
            importer.refuse(node, error)
    results = list(
        zip(importer.walk(program.graph_module, [values[n] for n, _ in placeholders]), specs.output_specs, strict=True)
    )
    _check_encoded_results(importer, program)
    if importer.refusals:
        raise UnsupportedError(f"these parts of {method} cannot be lowered:\n" + "\n".join(importer.refusals))

    outputs: list[Value] = []
    result_leaves = []
    for (value, spec), node in zip(results, program.graph.output_node().args[0], strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            result_leaves.append(_user_output(graph, value, node, spec.arg, outputs))
        elif spec.kind not in (*STATE_WRITES, OutputKind.USER_INPUT_MUTATION):
            raise UnsupportedError(f"{method} has a {spec.kind.name.lower()} output; export the model for inference")
    writes = {str(weights.state_name(method, spec.target)): v for v, spec in results if spec.kind in STATE_WRITES}
    by_name = {node.name: values[node] for node, _ in placeholders}
    mutated = {by_name[spec.target]: value for value, spec in results if spec.kind == OutputKind.USER_INPUT_MUTATION}
    if scope.first_generator:
        reads[GENERATOR], writes[GENERATOR] = scope.first_generator, scope.last_generator()
        weights.state.setdefault(GENERATOR, np.zeros(2, INT64))
    # PyTorch assigns with copy_, which casts and broadcasts.
    builder = Builder(graph, [], [])
    targets = [*(reads[name] for name in writes), *mutated]
    for target, value in zip(targets, [*writes.values(), *mutated.values()], strict=True):
        outputs.append(builder.expand(builder.cast(value, target.dtype), target.shape))
    arguments, positional = arguments_tree(program, iter(argument_leaves))
    given = [values[node] for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    for guard in recorded_guards(program, as_guards_name_it(arguments, program), given, sizes.derive):
        scope.assume(*guard)
    guards = [*scope.guards, *small_size_guards(program, sizes, graph)]
    # State is left out where it can be, since it might otherwise be updated in place.
    count = len(outputs) - len(targets) or len(outputs)
    graph.outputs = [*scope.asserted(outputs[:count]), *outputs[count:]]
    return graph, Signature(
        arguments=arguments,
        positional=positional,
        result=tree_of(program.call_spec.out_spec, iter(result_leaves)),
        reads=tuple(reads),
        writes=tuple(writes),
        mutates=tuple(map(graph.inputs.index, mutated)),
        guards=tuple({guard.condition: guard for guard in guards if guard.condition != 1}.values()),
        cautions=tuple(sizes.cautions),
        derived=tuple(sizes.derived),
    )


def _dtype_of(node: Any) -> Any:
    return getattr(getattr(node, "meta", {}).get("val"), "dtype", None)


def _check_encoded_results(importer: Importer, program: Any) -> None:
    """A float8 tensor cannot leave the program, and a plain cast cannot assign to or from an encoded one."""
    specs = program.graph_signature
    inputs = zip(program.graph.find_nodes(op="placeholder"), specs.input_specs, strict=True)
    held = {spec.target or node.name: _dtype_of(node) for node, spec in inputs}
    for node, spec in zip(program.graph.output_node().args[0], specs.output_specs, strict=True):
        dtypes = {_dtype_of(node), held.get(spec.target, _dtype_of(node))}
        if spec.kind == OutputKind.USER_OUTPUT and dtypes <= FLOAT8:
            importer.refuse(node, "a result is float8; return it as .float(), or its bytes as .view(torch.uint8)")
        elif len(dtypes) > 1 and any(map(is_encoded, dtypes)):
            importer.refuse(node, f"it is assigned to {spec.target}, which has another dtype; cast it first")


def _leaf(node: Any) -> Tree:
    return Tree("complex" if _dtype_of(node).is_complex else "tensor")


def user_input(graph: Graph, sizes: Sizes, node: Any, argument: Any) -> tuple[Any, Tree]:
    if isinstance(argument, ConstantArgument):
        return argument.value, Tree("constant", value=argument.value)
    if isinstance(argument, SymIntArgument):
        sizes.declare(node.meta["val"], node.name)
        size = sizes.dim(node.meta["val"])
        if isinstance(size, int):
            return size, Tree("constant", value=size)
        graph.input(node.name, TensorType(BOOL, (size, 0)))
        return size, Tree("number")
    if not isinstance(argument, TensorArgument):
        raise Refusal("an input is a dynamic float or bool; pass it as a 0-d tensor")
    if _dtype_of(node) in FLOAT8:
        raise Refusal("an input is float8; pass its bytes as uint8, and view them as float8 in the model")
    for axis, size in enumerate(node.meta["val"].shape):
        sizes.declare(size, f"{node.name}_axis{axis}")
    return graph.input(node.name, sizes.type(node.meta["val"])), _leaf(node)


def _user_output(graph: Graph, value: Any, node: Any, argument: Any, outputs: list[Value]) -> Tree:
    if isinstance(argument, TensorArgument):
        outputs.append(value)
        return _leaf(node)
    if value is None or isinstance(argument, ConstantArgument):
        return Tree("constant", value=value)
    dtype = value.dtype if isinstance(value, Value) else BOOL if "Bool" in type(argument).__name__ else INT64
    outputs.append(Builder(graph, [], []).cast(value, dtype))
    return Tree("number")
