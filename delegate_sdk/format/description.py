"""A program as plain data, for `Program.describe` and `delegate inspect`."""

import dataclasses
from typing import Any

from delegate_sdk.format.program import Program, Step, Variant
from delegate_sdk.ir import Value


def describe(program: Program) -> dict[str, Any]:
    """`steps` and `declined` run over every method and variant, in order; each entry says whose it is."""
    variants = [(name, variant) for name, method in program.methods.items() for variant in method.variants]
    return {
        "steps": [{**_step(step), **_owner(name, variant)} for name, variant in variants for step in variant.steps],
        "declined": [
            {**dataclasses.asdict(entry), **_owner(name, variant)}
            for name, variant in variants
            for entry in variant.declined
        ],
        "methods": {
            name: {
                "inputs": [_value(value) for value in method.inputs[: method.signature.arguments.leaves]],
                "outputs": [_value(value) for value in method.variants[-1].outputs[: method.signature.result.leaves]],
            }
            for name, method in program.methods.items()
        },
        "state": {
            name: {"dtype": array.dtype.name, "shape": list(array.shape)} for name, array in program.state.items()
        },
    }


def _owner(method: str, variant: Variant) -> dict[str, Any]:
    return {"method": method, "sizes": dict(variant.sizes)}


def _step(step: Step) -> dict[str, Any]:
    edges = [{**_value(value), "external_id": i} for i, value in enumerate((*step.inputs, *step.outputs))]
    split = len(step.inputs)
    return {"backend": step.backend, "ops": list(step.ops), "inputs": edges[:split], "outputs": edges[split:]}


def _value(value: Value) -> dict[str, Any]:
    return {
        "name": value.name,
        "dtype": value.dtype.name,
        "shape": [dim if isinstance(dim, int) else str(dim) for dim in value.shape],
        "quantization": str(value.quant) if value.quant else None,
    }
