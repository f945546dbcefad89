"""Prints docs/api.md from the public modules' `__all__`, signatures and docstrings. Run by `make api-docs`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from delegate_sdk.ir import Op

MODULES = ("", ".hooks", ".ir", ".ops", ".ops.rowwise", ".passes", ".testing", ".tools", ".distributed")
PREFACE = """\
# API reference

A name is public if it is on this page. `make api-docs` writes it from the source.
An op's attributes are its constructor's arguments, and its operands are those that `graph.add(op, ...)` takes.
"""
OP_MACHINERY = {"infer", "evaluate", "kernel", "arithmetic", "expand", "update", "labels", "result_types", "check"}


def definition(value: Any) -> tuple[Any, list[str]]:
    lines = textwrap.dedent(inspect.getsource(value)).splitlines()
    return ast.parse("\n".join(lines)).body[0], lines


def signature(function: ast.FunctionDef) -> str:
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))
    is_property = any(ast.unparse(mark).endswith("property") for mark in function.decorator_list)
    return f"{function.name}{'' if is_property else f'({arguments})'}{result}"


def members(kind: type) -> Iterator[str]:
    tree, lines = definition(kind)
    is_op = issubclass(kind, Op) and kind is not Op
    for item in tree.body:
        if isinstance(item, ast.FunctionDef):
            hidden = item.name.startswith("_") or (is_op and item.name in OP_MACHINERY)
            if item.name == "__init__" or not (hidden or any("setter" in ast.unparse(d) for d in item.decorator_list)):
                summary = " ".join((ast.get_docstring(item) or "").split())
                yield f"- `{signature(item)}`{summary and f': {summary}'}"
        elif isinstance(item, ast.Assign | ast.AnnAssign) and not is_op and not ast.unparse(item).startswith("_"):
            text = re.sub(r"field\(default=(.*), kw_only=True\)", r"\1", ast.unparse(item))
            text = re.sub(r"field\(default_factory=(\w+).*", r"\1()", text)
            remark = lines[item.lineno - 1].partition("  # ")[2]
            yield f"- `{text}`{remark and f': {remark}'}"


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
        yield from (ast.get_docstring(definition(value)[0]) or "", "\n".join(members(value)))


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
    for module in (importlib.import_module(f"delegate_sdk{suffix}") for suffix in MODULES):
        entries = {name: list(entry(name, getattr(module, name))) for name in getattr(module, "__all__", ())}
        if entries:
            others = "\n".join(f"- `{name}`: {describe(module, name)}" for name in entries if not entries[name])
            blocks += [f"## {module.__name__}", inspect.getdoc(module) or "", others]
            blocks += [block for found in entries.values() for block in found]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
