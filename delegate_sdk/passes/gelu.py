"""Recognizes the tanh approximation of GELU where a model writes it out, in any order of its terms."""

import math

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Node, Value
from delegate_sdk.ir.types import FLOAT32, FLOAT64
from delegate_sdk.passes.engine import Replacement, rule

# {(power of x, power of the tanh): coefficient}
_Polynomial = dict[tuple[int, int], float]
_OUTER = {(1, 0): 0.5, (1, 1): 0.5}
_INNER = {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}
_DEPTH = 6


def _terms(value: Value, depth: int) -> list[Value]:
    """`value`, and what it is a sum or product of."""
    node = value.made_by("add", "mul") if depth else None
    return [value, *(term for operand in node.inputs for term in _terms(operand, depth - 1))] if node else [value]


def _polynomial(value: Value, x: Value, tanh: Value, depth: int = _DEPTH) -> _Polynomial | None:
    if value in (x, tanh):
        return {(1, 0) if value is x else (0, 1): 1.0}
    if value.quant:
        return None
    if value.is_constant:
        return {(0, 0): float(value.data.item())} if value.type.size == 1 else None
    node = value.made_by("add", "mul") if depth else None
    if node is None or not (a := _polynomial(node.inputs[0], x, tanh, depth - 1)):
        return None
    if not (b := _polynomial(node.inputs[1], x, tanh, depth - 1)):
        return None
    products = [((i + k, j + n), p * q) for (i, j), p in a.items() for (k, n), q in b.items()]
    total: _Polynomial = {}
    for powers, coefficient in products if node.op.name == "mul" else [*a.items(), *b.items()]:
        total[powers] = total.get(powers, 0) + coefficient
    return total


def _matches(found: _Polynomial | None, wanted: _Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=3e-7) for powers in wanted)  # float32 constants


@rule("mul", effect="reorders")
def recognize_gelu(graph: Graph, node: Node) -> Replacement:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) -> gelu_tanh(x)"""
    result = node.output
    if result.dtype not in (FLOAT32, FLOAT64):
        return None
    terms = [term for term in dict.fromkeys(_terms(result, 3)) if term.type == result.type]
    for tanh in terms:
        if (inner := tanh.made_by("tanh")) is None or not graph.sole_user(tanh):
            continue
        for x in terms:
            if _matches(_polynomial(result, x, tanh), _OUTER) and _matches(
                _polynomial(inner.inputs[0], x, tanh), _INNER
            ):
                return graph.add(ops.OPS["gelu_tanh"](), x)
    return None
