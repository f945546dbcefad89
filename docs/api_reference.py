"""Prints docs/api.md from the public modules' `__all__`, signatures and docstrings. Run by `make api-docs`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from delegate_sdk.ir import Op

CORE = (
    "",
    ".hooks",
    ".ir",
    ".ops",
    ".ops.rowwise",
    ".passes",
    ".toolkit",
    ".testing",
    ".text",
    ".tools",
    ".distributed",
)
PLUGINS = ("cuda_dq", "nnpi_like", "xnnpack_like")
MODULES = (*(f"delegate_sdk{suffix}" for suffix in CORE), *(f"delegate_{name}" for name in PLUGINS))
# Users receive these and never construct them.
MADE_BY_US = {"DeviceArray", "Expr", "Node", "Program", "Reply", "Rule", "Session", "Value", "Verdict"}
# Members that the core's packages share, and that any release may change.
INTERNAL = {
    "Expr": "terms",
    "Graph": "deriving insert is_needed remove",
    "Node": "position",
    "Op": "defines fields infer result_types sees_quantization substitute symbols update",
    "Program": "attachments is_mapped methods release_pages state version",
    "Quantization": "reciprocal same_values",
    "TensorType": "check",
    "Verdict": "static_shapes support",
}
PREFACE = """\
# API reference

A name is public if it is on this page; any other may change, with or without a leading underscore.
`make api-docs` writes the page from the source.
An op's attributes are its constructor's arguments, and its operands are those that `graph.add(op, ...)` takes.
"""
PROTOCOLS = {"__call__", "__enter__", "__iter__", "__len__", "__getitem__", "__dlpack__", "__dlpack_device__"}
# What particular ops offer beyond `Op`, for backends that must match them bit for bit.
OP_HELPERS = {"divisors", "index", "is_integer", "layout", "multipliers", "samples"}


def definition(value: Any) -> tuple[Any, list[str]]:
    lines = textwrap.dedent(inspect.getsource(value)).splitlines()
    return ast.parse("\n".join(lines)).body[0], lines


def signature(function: ast.FunctionDef) -> str:
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(function.args))
    is_property = any(ast.unparse(mark).endswith("property") for mark in function.decorator_list)
    return f"{function.name}{'' if is_property else f'({arguments})'}{result}"


def is_public(kind: type, method: ast.FunctionDef) -> bool:
    if method.name == "__init__":
        return kind.__name__ not in MADE_BY_US
    if method.name.startswith("_"):
        return method.name in PROTOCOLS
    is_machinery = issubclass(kind, Op) and kind is not Op and method.name not in OP_HELPERS
    return not (is_machinery or any("setter" in ast.unparse(mark) for mark in method.decorator_list))


def attributes(tree: ast.ClassDef) -> list[str]:
    """Public attributes that only the constructor names."""
    declared = {item.name for item in tree.body if isinstance(item, ast.FunctionDef)}
    declared |= {ast.unparse(item.target) for item in tree.body if isinstance(item, ast.AnnAssign)}
    nodes = (node for item in tree.body if getattr(item, "name", "") == "__init__" for node in ast.walk(item))
    stored = (ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    return sorted({found[1] for text in stored if (found := re.fullmatch(r"self\.([a-z]\w*)", text))} - declared)


def members(kind: type) -> Iterator[tuple[str, str]]:
    """The declaration of each public method and field, and what the source says of it."""
    hidden = INTERNAL.get(kind.__name__, "").split()
    return (member for member in declarations(kind) if re.split(r"\W", member[0])[0] not in hidden)


def declarations(kind: type) -> Iterator[tuple[str, str]]:
    tree, lines = definition(kind)
    is_op = issubclass(kind, Op) and kind is not Op
    yield from ((name, "") for name in attributes(tree))
    for_checkers = (part for part in tree.body if isinstance(part, ast.If) and isinstance(part.test, ast.Name))
    for item in (*tree.body, *(inner for part in for_checkers for inner in part.body)):
        if isinstance(item, ast.FunctionDef) and is_public(kind, item):
            yield signature(item), " ".join((ast.get_docstring(item) or "").split())
        elif isinstance(item, ast.Assign | ast.AnnAssign) and not is_op and not ast.unparse(item).startswith("_"):
            text = re.sub(r"field\(default=(.*), kw_only=True\)", r"\1", ast.unparse(item))
            text = re.sub(r"field\(default_factory=(\w+).*", r"\1()", text)
            yield text, lines[item.lineno - 1].partition("  # ")[2]


def op_summary(kind: type[Op]) -> str:
    attributes = ", ".join(f"{n}={getattr(kind, n)!r}" if hasattr(kind, n) else n for n in kind.fields)
    parameters = list(inspect.signature(kind.infer).parameters.values())[1:] if hasattr(kind, "infer") else []
    operands = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)
    return f"`{kind.__name__}({attributes})` is the op `{kind.name}`{operands and f', on `({operands})`'}."


def entry(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value):
        yield from (f"### {name}", f"`{signature(definition(value)[0])}`", inspect.getdoc(value) or "")
    elif inspect.isclass(value):
        yield f"### {name}"
        if issubclass(value, Op) and hasattr(value, "name"):
            yield op_summary(value)
        yield ast.get_docstring(definition(value)[0]) or ""
        yield "\n".join(f"- `{text}`{remark and f': {remark}'}" for text, remark in members(value))


def describe(module: Any, name: str) -> str:
    value = getattr(module, name)
    if inspect.ismodule(value):
        return f"the module `{value.__name__}`"
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return f"a dict with the keys {', '.join(f'`{key}`' for key in sorted(value))}"
    if isinstance(value, tuple):
        return f"the tuple {', '.join('`' + str(getattr(item, 'name', item)) + '`' for item in value)}"
    return "a type for annotations" if hasattr(value, "__args__") else f"a `{type(value).__name__}`"


def page() -> str:
    blocks = [PREFACE.strip()]
    for module in map(importlib.import_module, MODULES):
        entries = {name: list(entry(name, getattr(module, name))) for name in getattr(module, "__all__", ())}
        if entries:
            others = "\n".join(f"- `{name}`: {describe(module, name)}" for name in entries if not entries[name])
            blocks += [f"## {module.__name__}", inspect.getdoc(module) or "", others]
            blocks += [block for found in entries.values() for block in found]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
