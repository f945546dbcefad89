"""All that programs may rely on, one fact a line. Run by `make api-snapshot`, it writes them to public_api.txt."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

from delegate_sdk import cli
from delegate_sdk.hooks import specs
from delegate_sdk.hooks.checks import HOOKS
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.ir import Op
from delegate_sdk.ops import OPS
from delegate_sdk.ops.routines import FUNCTIONS

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_suffix(".txt")
DISTRIBUTIONS = [
    path.parent for path in sorted(ROOT.glob("*/*/pyproject.toml")) if path.parts[-3] in ("plugins", "bridges")
]
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/api_reference.py")))
OPTION_CLASSES = {"Options": "options", "LoadOptions": "load_options"}


def declared(function):
    return reference.signature(reference.definition(function)[0])


def parameters(function):
    """Names, order and kinds alone."""
    found = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty, default=each.empty) for each in found])


def class_facts(path, kind, public):
    bases = kind.__mro__[1:-1]
    named = [base for base in bases if base in public or base.__module__ == "builtins"]
    yield f"class {path}({', '.join(base.__name__ for base in named)})"
    if issubclass(kind, Op) and hasattr(kind, "name"):
        yield f"{path}: {reference.op_summary(kind)}".replace("`", "")
    elif (dataclasses.is_dataclass(kind) or tuple in bases) and reference.has_public_constructor(kind):
        yield f"{path}{parameters(kind)}"
    for owner in (kind, *bases):  # what a private base gives is public here
        if owner not in named and owner.__module__.startswith("delegate_"):
            yield from (f"{path}.{text}" for text, _ in reference.members(owner))


def names():
    modules = map(importlib.import_module, reference.MODULES)
    exported = [(module, name, getattr(module, name)) for module in modules for name in getattr(module, "__all__", ())]
    classes = [value for _, _, value in exported if inspect.isclass(value)]
    for module, name, value in exported:
        path = f"{module.__name__}.{name}"
        if inspect.isfunction(value):
            yield f"def {path}({declared(value).partition('(')[2]}"
        elif inspect.isclass(value):
            yield from class_facts(path, value, classes)
        elif isinstance(value, dict):
            yield from (f"{path}[{key!r}]" for key in value)
        else:
            yield f"{path}: {reference.describe(module, name)}".replace("`", "")


def hooks():
    yield from (f"hook {declared(getattr(specs, name))}" for name in HOOKS)


def ops():
    """Files hold these, whether or not their classes are public."""
    for name, kind in OPS.items():
        attributes = (f"{field}={getattr(kind, field)!r}" if hasattr(kind, field) else field for field in kind.fields)
        yield f"op {name} version {kind.version} ({', '.join(attributes)})"
    for name, function in FUNCTIONS.items():
        yield f"routine {name}{parameters(function) if inspect.isfunction(function) else ''}"


def options():
    for name in reference.PLUGINS:
        backend = find_plugin(name).backend
        for kind in ("options", "load_options"):
            members = reference.members(getattr(backend, kind))
            yield from (f"{kind} {name}.{text}" for text, _ in members if text.split()[0].endswith(":"))


def from_source():
    """Of the distributions that have environments of their own, and so cannot be imported here."""
    for folder in (folder for folder in DISTRIBUTIONS if folder.name not in reference.PLUGINS):
        package = f"delegate_{folder.name}"
        for item in ast.parse((folder / package / "__init__.py").read_bytes()).body:
            if isinstance(item, ast.ClassDef) and (kind := OPTION_CLASSES.get(item.name)):
                fields = (each for each in item.body if isinstance(each, ast.AnnAssign))
                yield from (f"{kind} {folder.name}.{ast.unparse(field)}" for field in fields)
            elif isinstance(item, ast.Assign | ast.AnnAssign) and ast.unparse(item).startswith("__all__"):
                for name in ast.literal_eval(item.value):
                    yield from exported_from_source(folder / package, name)


def exported_from_source(package, name):
    """A function, or a class of which users call only the constructor."""
    items = (item for path in package.glob("*.py") for item in ast.parse(path.read_bytes()).body)
    (found,) = (item for item in items if getattr(item, "name", "") == name)
    if isinstance(found, ast.FunctionDef):
        yield f"def {package.name}.{reference.signature(found)}"
    else:
        (constructor,) = (item for item in found.body if getattr(item, "name", "") == "__init__")
        yield f"class {package.name}.{name}({', '.join(map(ast.unparse, found.bases))})"
        yield f"{package.name}.{name}.{reference.signature(constructor)}"


def commands():
    top, subcommands = cli._parsers()
    for command, parser in {"delegate": top, **{f"delegate {k}": v for k, v in subcommands.items()}}.items():
        arguments = [action for action in parser._actions if not isinstance(action, argparse._SubParsersAction)]
        yield " ".join([f"command {command}", *(action.dest for action in arguments if not action.option_strings)])
        for action in arguments:
            facts = {key: getattr(action, key) for key in ("nargs", "default", "choices")}
            details = [f"{key}={value!r}" for key, value in facts.items() if value not in (None, argparse.SUPPRESS)]
            details += ["required"] * bool(action.option_strings and action.required)
            for flag in action.option_strings or [action.dest]:
                yield " ".join([f"argument {command} {flag}", type(action).__name__.strip("_"), *details])


def packages():
    for path in (ROOT, *DISTRIBUTIONS):
        project = tomllib.loads((path / "pyproject.toml").read_text())["project"]
        groups = {"extra": project.get("optional-dependencies", {}), "script": project.get("scripts", {})}
        for group, entries in (groups | project.get("entry-points", {})).items():
            yield from (f"package {project['name']} {group} {name}" for name in entries)


def facts():
    return sorted({line for part in (names, hooks, ops, options, from_source, commands, packages) for line in part()})


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(facts()) + "\n")
