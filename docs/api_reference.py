"""Prints docs/api.md from the public modules' `__all__`, signatures and docstrings. Run by `make api-docs`.

A comment on the first line of a definition can overrule what its name says:

- `# private`, on a member that the core's packages share, and that any release may change.
- `# private constructor`, on a class that users receive and never construct.
- `# public`, on what an op offers beyond `Op`. Its other members are machinery.

After a colon, the comment may go on with a remark.
"""

import ast
import copy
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
PREFACE = """\
# API reference

A name is public if it is on this page; any other may change, with or without a leading underscore.
`make api-docs` writes the page from the source.
An op's attributes are its constructor's arguments, and its operands are those that `graph.add(op, ...)` takes.
"""
PROTOCOLS = {"__call__", "__enter__", "__iter__", "__len__", "__getitem__", "__dlpack__", "__dlpack_device__"}


def definition(value: Any) -> tuple[Any, list[str]]:
    lines = textwrap.dedent(inspect.getsource(value)).splitlines()
    return ast.parse("\n".join(lines)).body[0], lines


def comment(node: ast.stmt | ast.expr, lines: list[str]) -> tuple[str, str]:
    """The mark on the node's first line, and the rest of that comment."""
    text = lines[node.lineno - 1].partition("  # ")[2]
    mark, _, remark = text.partition(": ")
    return (mark, remark) if mark in ("public", "private", "private constructor") else ("", text)


def has_public_constructor(kind: type) -> bool:
    return comment(*definition(kind))[0] != "private constructor"


def signature(function: ast.FunctionDef) -> str:
    shown = copy.copy(function.args)
    keywords = [pair for pair in zip(shown.kwonlyargs, shown.kw_defaults, strict=True) if pair[0].arg[0] != "_"]
    shown.kwonlyargs, shown.kw_defaults = [name for name, _ in keywords], [default for _, default in keywords]
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(shown))
    is_property = any(ast.unparse(mark).endswith("property") for mark in function.decorator_list)
    return f"{function.name}{'' if is_property else f'({arguments})'}{result}"


def is_public(kind: type, member: ast.stmt, mark: str) -> bool:
    if mark:
        return mark == "public"
    is_op = issubclass(kind, Op) and kind is not Op
    if not isinstance(member, ast.FunctionDef):
        return not is_op and not ast.unparse(member).startswith("_")
    if member.name == "__init__":
        return has_public_constructor(kind)
    if member.name.startswith("_"):
        return member.name in PROTOCOLS
    return not is_op and not any("setter" in ast.unparse(decorator) for decorator in member.decorator_list)


def attributes(tree: ast.ClassDef, lines: list[str]) -> list[str]:
    """Public attributes that only the constructor names."""
    declared = {item.name for item in tree.body if isinstance(item, ast.FunctionDef)}
    declared |= {ast.unparse(item.target) for item in tree.body if isinstance(item, ast.AnnAssign)}
    nodes = (node for item in tree.body if getattr(item, "name", "") == "__init__" for node in ast.walk(item))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    own = [node for node in stored if re.fullmatch(r"self\.[a-z]\w*", ast.unparse(node))]
    private = {node.attr for node in own if comment(node, lines)[0] == "private"}
    return sorted({node.attr for node in own} - declared - private)


def members(kind: type) -> Iterator[tuple[str, str]]:
    """The declaration of each public method and field, and what the source says of it."""
    tree, lines = definition(kind)
    yield from ((name, "") for name in attributes(tree, lines))
    for_checkers = (part for part in tree.body if isinstance(part, ast.If) and isinstance(part.test, ast.Name))
    for item in (*tree.body, *(inner for part in for_checkers for inner in part.body)):
        mark, remark = comment(item, lines)
        if isinstance(item, ast.FunctionDef) and is_public(kind, item, mark):
            yield signature(item), " ".join((ast.get_docstring(item) or "").split())
        elif isinstance(item, ast.Assign | ast.AnnAssign) and is_public(kind, item, mark):
            text = re.sub(r"field\(default=(.*?), kw_only=True.*", r"\1", ast.unparse(item))
            yield re.sub(r"field\(default_factory=(\w+).*", r"\1()", text), remark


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
