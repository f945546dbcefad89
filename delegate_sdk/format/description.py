"""A program as plain data, for `Program.describe` and `delegate inspect`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from delegate_sdk.format.parts import ControlStep, Method, Parts, Step, Variant
from delegate_sdk.ir import Value, formulas
from delegate_sdk.ir.signature import Tree
from delegate_sdk.ops.control import ROLES


def describe(program: Parts) -> dict[str, Any]:
    """`steps`, `control` and `declined` run over every method and variant, in order; each entry says whose it is.

    `steps` are those that compute, in bodies too. `control` lists the branches, the loops and the sizes from data.
    `within` names the bodies that an entry lies in, from the outermost. A step is `native` if it runs from C, and its
    `sources` name the exported nodes that it came from, unless it is `opaque`: then its payload keeps no graph.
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
    signature = method.signature
    outputs = _leaves(signature.result, method.variants[-1].outputs)
    if method.variants[-1].sizes:  # it has only buckets
        outputs = [leaf | {"shape": _across_buckets(method.variants, index)} for index, leaf in enumerate(outputs)]
    return {
        "inputs": _leaves(signature.arguments, method.inputs),
        "outputs": outputs,
        "derived": {size.name: formulas.text(formula) for size, formula in signature.derived},
        "reads": list(signature.reads),
        "writes": list(signature.writes),
        "mutates": [method.inputs[index].name for index in signature.mutates],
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
    """A complex tensor or a number is marked as one, and has the graph's type, which `Tree` explains."""
    pairs = zip(tree.leaf_kinds, values, strict=False)
    return [_value(value) | ({} if kind == "tensor" else {kind: True}) for kind, value in pairs]


def _across_buckets(buckets: Sequence[Variant], index: int) -> list[int | str | None]:
    """An output's shape. A size that differs is the dimension that it equals in every bucket, or else None."""
    names = {tuple(bucket.sizes.get(name) for bucket in buckets): name for name in reversed([*buckets[-1].sizes])}
    axes = zip(*(_shape(bucket.outputs[index]) for bucket in buckets), strict=False)
    return [sizes[0] if len(set(sizes)) == 1 else names.get(sizes) for sizes in axes]


def _shape(value: Value) -> list[int | str]:
    return [dim if isinstance(dim, int) else str(dim) for dim in value.shape]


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
        "opaque": not step.payload.keep_graph,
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
        "shape": _shape(value),
        "quantization": str(value.quant) if value.quant else None,
        "scale": only and float(only.scale),
        "zero_point": only and int(only.zero_point),
    }
