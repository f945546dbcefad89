"""A program as plain data, for `Program.describe` and `delegate inspect`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from delegate_sdk.format.program import ControlStep, Method, Program, Step, Variant
from delegate_sdk.ir import Value, formulas
from delegate_sdk.ir.signature import Tree
from delegate_sdk.ops.control import ROLES


def describe(program: Program) -> dict[str, Any]:
    """`steps`, `control` and `declined` run over every method and variant, in order; each entry says whose it is.

    `steps` are those that compute, in bodies too. `control` lists the branches, the loops and the sizes from data.
    `within` names the bodies that an entry lies in, from the outermost. A step is `native` if it runs from C, and its
    `sources` name the exported nodes that it came from, unless its payload keeps no graph.
    """
    places = [
        (item, {"method": name, "sizes": dict(variant.sizes), "within": within})
        for name, method in program.methods.items()
        for variant in method.variants
        for item, within in nested(variant)
    ]
    return {
        "steps": [_step(item) | owner for item, owner in places if isinstance(item, Step)],
        "control": [_control(item) | owner for item, owner in places if isinstance(item, ControlStep)],
        "declined": [
            dataclasses.asdict(entry) | owner
            for item, owner in places
            if isinstance(item, Variant)
            for entry in item.declined
        ],
        "methods": {name: describe_method(method) for name, method in program.methods.items()},
        "state": {
            name: {"dtype": array.dtype.name, "shape": list(array.shape)} for name, array in program.state.items()
        },
    }


def describe_method(method: Method) -> dict[str, Any]:
    return {
        "inputs": _leaves(method.signature.arguments, method.inputs),
        "outputs": _leaves(method.signature.result, method.variants[-1].outputs),
        "derived": {size.name: formulas.text(formula) for size, formula in method.signature.derived},
    }


def nested(variant: Variant, within: tuple[str, ...] = ()) -> Iterator[tuple[Variant | Step | ControlStep, list[str]]]:
    """The variant, its steps and their bodies in turn, each with the bodies that hold it, such as "cond: true"."""
    yield variant, list(within)
    for step in variant.steps:
        yield step, list(within)
        if isinstance(step, ControlStep):
            for role, body in zip(ROLES[step.kind], step.bodies, strict=True):
                yield from nested(body, (*within, f"{step.outputs[0].name}: {role}"))


def _leaves(tree: Tree, values: Sequence[Value]) -> list[dict[str, Any]]:
    """A complex one is marked, and has the graph's type: real, with a last axis of two."""
    pairs = zip(tree.leaf_kinds, values, strict=False)
    return [_value(value) | ({"complex": True} if kind == "complex" else {}) for kind, value in pairs]


def _control(step: ControlStep) -> dict[str, Any]:
    return {
        "kind": step.kind,
        "name": step.outputs[0].name,
        "inputs": [*map(_value, step.inputs)],
        "outputs": [*map(_value, step.outputs)],
        "defines": [size.name for size in step.defines],
    }


def _step(step: Step) -> dict[str, Any]:
    edges = [{**_value(value), "external_id": i} for i, value in enumerate((*step.inputs, *step.outputs))]
    split = len(step.inputs)
    return {
        "backend": step.backend,
        "native": step.native,
        "ops": list(step.ops),
        "sources": list(dict.fromkeys(source.name for node in step.graph.nodes for source in node.sources)),
        "inputs": edges[:split],
        "outputs": edges[split:],
    }


def _value(value: Value) -> dict[str, Any]:
    only = value.quant if value.quant and value.quant.per_tensor else None
    return {
        "name": value.name,
        "dtype": value.dtype.name,
        "shape": [dim if isinstance(dim, int) else str(dim) for dim in value.shape],
        "quantization": str(value.quant) if value.quant else None,
        "scale": only and float(only.scale),
        "zero_point": only and int(only.zero_point),
    }
