"""The conditions on sizes that export recorded while it traced, such as the test of an `if` on a length.

They are Python text, also in a .pt2 file, so they are parsed and never run. Removing mutation may add exclusions.
"""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from delegate_sdk.errors import GraphError, UnsupportedError
from delegate_sdk.frontend import size_arithmetic
from delegate_sdk.frontend.size_arithmetic import Inexpressible, Number, Ratio
from delegate_sdk.ir import Dim, Expr, Value, dims
from delegate_sdk.ir.formulas import Formula
from delegate_sdk.ir.signature import DATA_KINDS, Guard, Tree

Path = tuple[Any, ...]
_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")  # no result of ours depends on how an input is laid out
_EXCLUSIONS = "delegate_sdk.exclusions"  # in a program's custom metadata, which quantizing and .pt2 files keep


class Exclusion(NamedTuple):
    """Sizes that must not all occur in one call."""

    sizes: list[tuple[int, int, int]]  # each an input's leaf, its axis, and a size
    reason: str


def add_exclusions(program: Any, exclusions: Sequence[Exclusion]) -> None:
    if exclusions:
        custom = program.graph_module.meta.get("custom", {})
        program.graph_module.meta["custom"] = custom | {_EXCLUSIONS: [*custom.get(_EXCLUSIONS, ()), *exclusions]}


def recorded_guards(
    program: Any, arguments: Tree, leaves: Sequence[Any], derive: Callable[[Formula], Dim]
) -> Iterator[Guard]:
    """`leaves` are the values of the leaves of `arguments`: tensors, sizes and constants."""
    for sizes, reason in program.graph_module.meta.get("custom", {}).get(_EXCLUSIONS, ()):
        pairs = [(leaves[i].shape[axis] if isinstance(leaves[i], Value) else leaves[i], n) for i, axis, n in sizes]
        text = " or ".join(f"{size} != {n}" for size, n in pairs)
        yield Guard(1 - dims.product(dims.apply("eq", size, n) for size, n in pairs), f"{text} ({reason})")
    if not program._guards_code:
        return
    inputs = _inputs_by_path(arguments, program.call_spec.in_spec.child(0).num_children, leaves)
    for text in program._guards_code:
        if _LAYOUT.search(text):
            continue
        readable = re.sub(r"L\['(\w+)'\]", r"\1", text).replace(".size()", ".shape")
        try:
            yield Guard(_evaluate(ast.parse(text, mode="eval").body, inputs, derive).whole, readable)
        except (Inexpressible, GraphError, SyntaxError, LookupError, TypeError, ValueError):
            raise UnsupportedError(
                f"the model was exported on the condition {readable}, which cannot be checked when it runs; "
                "compute sizes with + - * // %, or export those sizes as static"
            ) from None


def _inputs_by_path(arguments: Tree, positional: int, leaves: Sequence[Any]) -> dict[Path, Any]:
    """Each leaf, under every path by which a guard may name it."""
    exact: dict[Path, Any] = {}
    loose: dict[Path, Any] = {("flat_args", index): leaf for index, leaf in enumerate(leaves)}
    remaining = iter(leaves)
    for index, (name, tree) in enumerate(zip(arguments.keys, arguments.children, strict=True)):
        roots: list[Path] = [("args", index) if index < positional else (..., name)]  # ...: any **keywords
        if index < positional and (starred := re.fullmatch(r"(\w+)_(\d+)", str(name))):
            roots.append((starred[1], int(starred[2])))
        for path, leaf in _walk(tree, remaining):
            exact[name, *path] = leaf
            loose.update({(*root, *path): leaf for root in roots})
    return loose | exact


def _walk(tree: Tree, leaves: Iterator[Any]) -> list[tuple[Path, Any]]:
    if tree.kind in (*DATA_KINDS, "constant"):
        return [((), next(leaves))]
    found = []
    for index, child in enumerate(tree.children):
        keys = [index] if not tree.keys else [tree.keys[index], *[index] * (tree.kind == "namedtuple")]
        found += [((key, *path), leaf) for path, leaf in _walk(child, leaves) for key in keys]
    return found


def _input(node: ast.expr, inputs: dict[Path, Any]) -> Any:
    keys: list[Any] = []
    while isinstance(node, ast.Subscript | ast.Attribute):
        keys.insert(0, node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice))
        node = node.value
    if not isinstance(node, ast.Name) or node.id != "L":
        raise Inexpressible
    return inputs[tuple(keys)] if tuple(keys) in inputs else inputs[..., *keys[1:]]


def _evaluate(node: ast.expr, inputs: dict[Path, Any], derive: Callable[[Formula], Dim]) -> Number:
    name: Any
    match node:
        case ast.Constant(int(value) | float(value)):
            return size_arithmetic.number(value)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int(axis))):
            found = _input(tensor, inputs)
            return _size(found.shape[axis] if isinstance(found, Value) else None)
        case ast.Subscript() | ast.Attribute():
            return _size(_input(node, inputs))
        case ast.BinOp(left, name, right) | ast.Compare(left, [name], [right]):
            operands = [left, right]
        case ast.UnaryOp(name, operand):
            operands = [operand]
        case ast.BoolOp(name, operands) | ast.Call(ast.Name(name) | ast.Attribute(_, name), operands, []):
            pass
        case _:
            raise Inexpressible
    function = name if isinstance(name, str) else type(name).__name__
    return size_arithmetic.apply(function, [_evaluate(operand, inputs, derive) for operand in operands], derive)


def _size(found: Dim | object) -> Ratio:
    if not isinstance(found, int | Expr):
        raise Inexpressible
    return Ratio(found)
