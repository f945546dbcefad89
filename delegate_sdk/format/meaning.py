"""Checks that a method's parts fit each other. The runtime and the backends rely on all of these."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from delegate_sdk.format.control import check_control, check_scopes
from delegate_sdk.format.parts import ControlStep, Method, Step, Variant
from delegate_sdk.hooks.executable import in_place_updates
from delegate_sdk.ir import Array, Graph, Value, dims, formulas
from delegate_sdk.ir.deferred import is_deferred
from delegate_sdk.ir.signature import DATA_KINDS, GENERATOR, Signature, Tree
from delegate_sdk.ir.types import BOOL, FLOAT32, FLOAT64, INT64, require, shapes_may_match

_LEAVES, _SEQUENCES = (*DATA_KINDS, "constant"), ("tuple", "list")
_KEYED = ("dict", "ordered_dict", "namedtuple")


def check_method(method: Method, state: Mapping[str, Array], symbols: Collection[dims.Symbol]) -> None:
    """`symbols` are all the named dimensions that it mentions anywhere."""
    signature = method.signature
    arguments, results = _leaf_kinds(signature.arguments), _leaf_kinds(signature.result)
    _check_signature(signature, method.inputs, len(arguments), state)
    for kind, value in zip(arguments, method.inputs, strict=False):
        require(kind != "number" or (value.dtype, value.shape[1:]) == (BOOL, (0,)), "a number argument holds data")
        _check_pairs(kind, value)
    names = _check_symbols(symbols, method)
    require(method.variants, "a method has no variant")
    held = dict(zip(signature.reads, range(len(arguments), len(method.inputs)), strict=True))
    changed = [*(held[name] for name in signature.writes), *signature.mutates]
    for variant in method.variants:
        require(variant.sizes.keys() <= names, "a variant fixes a dimension that its method lacks")
        given, taken = ([v.type.substitute(variant.sizes) for v in side] for side in (method.inputs, variant.inputs))
        require(given == taken, "a variant's inputs are not its method's")
        require(len(variant.outputs) == len(results) + len(changed), "a variant's outputs do not fit its signature")
        for kind, value in zip(results, variant.outputs, strict=False):
            require(kind != "number" or not value.shape, "a number result is not a scalar")
            _check_pairs(kind, value)
        for index, new in zip(changed, variant.outputs[len(results) :], strict=True):
            old = variant.inputs[index]
            require(new.dtype == old.dtype and shapes_may_match(new.shape, old.shape), f"{new} cannot replace {old}")
        _check_order(variant)
        if variant.has_control:
            check_scopes(variant, names | {size.name for size, _ in signature.derived})


def _check_pairs(kind: str, value: Value) -> None:
    is_pairs = value.dtype in (FLOAT32, FLOAT64) and value.shape[-1:] == (2,)
    require(kind != "complex" or is_pairs, "a complex tensor is not pairs of floats")


def _leaf_kinds(tree: Tree) -> list[str]:
    keys: Any = tree.keys
    require(tree.kind in (*_LEAVES, *_SEQUENCES, *_KEYED), f"a signature has the unknown kind {tree.kind!r:.40}")
    require(isinstance(keys, tuple) and all(map(_is_scalar, (*keys, tree.value))), "a signature holds a non-scalar")
    require(tree.kind not in _LEAVES or not tree.children, "a signature's leaf has children")
    require(
        tree.kind not in _KEYED or len(set(keys)) == len(keys) == len(tree.children), "a signature's keys are wrong"
    )
    if tree.kind in DATA_KINDS:
        return [tree.kind]
    return [kind for child in tree.children for kind in _leaf_kinds(child)]


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _check_signature(signature: Signature, inputs: Sequence[Value], leaves: int, state: Mapping[str, Array]) -> None:
    arguments, reads = signature.arguments, signature.reads
    require(arguments.kind == "dict" and all(isinstance(key, str) for key in arguments.keys), "arguments lack names")
    require(signature.positional <= len(arguments.children), "more arguments are positional than exist")
    require(len(inputs) == leaves + len(reads), "a method's inputs do not fit its signature")
    for listed in (reads, signature.writes, signature.mutates):
        require(len(set(listed)) == len(listed), "a signature lists a state or an input twice")
    require(set(signature.writes) <= set(reads) <= state.keys(), "a method uses state that it or the file lacks")
    require(all(index < leaves for index in signature.mutates), "a method changes an input that it lacks")
    for name, value in zip(reads, inputs[leaves:], strict=True):
        require((value.dtype, value.shape) == (state[name].dtype, state[name].shape), f"the state {name} is no {value}")
    generator = state.get(GENERATOR)
    require(generator is None or (generator.dtype, generator.shape) == (INT64, (2,)), "the generator is not int64[2]")
    conditions = (*signature.guards, *signature.cautions)
    require(all(isinstance(guard.condition, int | dims.Expr) for guard in conditions), "a guard is not a size")


def _check_symbols(symbols: Collection[dims.Symbol], method: Method) -> set[str]:
    """Returns the names of those that the arguments' shapes give."""
    arguments = method.inputs[: method.signature.arguments.leaves]
    bound = {form[0].name for value in arguments for dim in value.shape if (form := dims.linear_form(dim))}
    given = set(bound)
    for size, formula in method.signature.derived:
        require(formulas.is_valid(formula) and size.name not in given, "a dimension's formula is not one")
        used = {s.name for leaf in formulas.leaves(formula) if isinstance(leaf, dims.Expr) for s in dims.symbols(leaf)}
        require(used <= given, "a formula uses a dimension that has no value yet")
        given.add(size.name)
    conditions = [guard.condition for guard in (*method.signature.guards, *method.signature.cautions)]
    for dim in (*conditions, *(dim for value in arguments for dim in value.shape)):
        for name, *_ in dims.symbols(dim):
            require(name in given, f"no input's shape gives the dimension {name}")
    steps = (step for variant in method.variants for step in variant.walk() if isinstance(step, ControlStep))
    given |= {size.name for step in steps for size in step.defines}
    require(len({symbol.name for symbol in symbols}) == len(symbols), "a dimension has two different bounds")
    for name, low, high in symbols:
        require(name in given, f"no input's shape gives the dimension {name}")
        possible = (low >= 0 or name not in bound) and (high is None or low <= high)
        require(possible, f"the dimension {name} has impossible bounds")
    return bound


def _check_order(variant: Variant) -> None:
    defined = set(variant.inputs)
    for step in variant.steps:
        require(step.outputs, "a step has no outputs")
        if isinstance(step, Step):
            _check_step(step)
        else:
            check_control(step)
            list(map(_check_order, step.bodies))
        require(all(v in defined or v.is_constant for v in step.inputs), "a step reads a value before it is made")
        for value in step.outputs:
            require(value not in defined and not value.is_constant, "a step makes a value that exists already")
            defined.add(value)
    require(all(v in defined or v.is_constant for v in variant.outputs), "no step makes one of the outputs")


def _check_step(step: Step) -> None:
    require(isinstance(step.arithmetic, int | dims.Expr | None), "a step's arithmetic is not a size")
    for output, operand in step.updates.items():
        new, old = step.outputs[output], step.inputs[operand]
        require(operand >= 0 and new.type == old.type, "a step updates an input of another type")
    if not is_deferred(step.graph):
        check_graph(step, step.graph)


def check_graph(step: Step, graph: Graph) -> None:
    require(step.payload.keep_graph or (step.backend and not graph.nodes), "an opaque step is not a backend's")
    for outer, inner in ((step.inputs, graph.inputs), (step.outputs, graph.outputs)):
        require([v.type for v in outer] == [v.type for v in inner], "a step's values do not match its payload's")
    is_unknowable = step.native and not step.payload.keep_graph
    require(is_unknowable or step.updates == in_place_updates(graph), "a step's updates are not its graph's")
