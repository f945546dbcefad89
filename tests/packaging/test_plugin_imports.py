"""Plugins and bridges, and their tests, use only the core's public names, and nothing from its tests.

It reads imports, attributes of imported modules, and dotted names in strings. It cannot see an object's members.
"""

import ast
import importlib
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = {f"delegate_sdk{suffix}" for suffix in runpy.run_path(str(ROOT / "docs/api_reference.py"))["CORE"]}
PUBLIC = MODULES | {f"{m}.{name}" for m in MODULES for name in getattr(importlib.import_module(m), "__all__", ())}
PUBLIC |= {"delegate_sdk.__version__"}
HELPERS = {"tests", "support"}
DOTTED_NAME = r"(?!delegate_sdk\.cli$)delegate_sdk(\.\w+)+"  # `python -m delegate_sdk.cli` is the command


def imports(tree):
    """The line of each absolute import, the dotted name that it needs, the variable that it sets, and its value."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for name, alias in ((each.name, each.asname) for each in node.names):
                top = name.partition(".")[0]
                yield node.lineno, name, alias or top, name if alias else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for each in node.names:
                yield node.lineno, (name := f"{node.module}.{each.name}"), each.asname or each.name, name


def mentions(tree):
    """The line and the dotted name of all that the file takes from elsewhere."""
    variables = {}
    for line, name, variable, value in imports(tree):
        variables[variable] = value
        yield line, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if f"{variables.get(first)}.{rest}".rpartition(".")[0] in MODULES:
                yield node.lineno, f"{variables[first]}.{rest}"
        elif isinstance(node, ast.Constant) and re.fullmatch(DOTTED_NAME, str(node.value)):
            yield node.lineno, node.value  # for monkeypatch or importlib


def faults(source, depth):
    """`depth` counts the folders that hold the file, within its distribution."""
    tree = ast.parse(source)
    for line, name in mentions(tree):
        top = name.partition(".")[0]
        if top == "delegate_sdk" and name not in PUBLIC:
            yield line, f"{name} is not in docs/api.md"
        elif top in HELPERS:
            yield line, f"{top} is among the core's tests"
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level > depth:
            yield node.lineno, "the import leaves the distribution"


def test_plugins_and_bridges_need_only_the_public_api():
    paths = [path.relative_to(ROOT) for folder in ("plugins", "bridges") for path in (ROOT / folder).rglob("*.py")]
    paths = [path for path in paths if not any(part == "build" or part.startswith(".") for part in path.parts)]
    assert Path("plugins/xnnpack_like/tests/conftest.py") in paths
    found = [
        f"{path}:{line}: {fault}"
        for path in sorted(paths)
        for line, fault in sorted({*faults((ROOT / path).read_bytes(), len(path.parts) - 3)})
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("from delegate_sdk import lower, _native", "delegate_sdk._native is not"),
        ("from delegate_sdk.testing import trial", "delegate_sdk.testing.trial is not"),
        ("from delegate_sdk.ir.graph import Graph", "delegate_sdk.ir.graph.Graph is not"),
        ("from delegate_sdk.ops import *", "delegate_sdk.ops.* is not"),
        ("def f():\n    import delegate_sdk.runtime.loader as loader", "delegate_sdk.runtime.loader is not"),
        ("import delegate_sdk.ir\ndelegate_sdk.ir.dims.bounds(1)", "delegate_sdk.ir.dims is not"),
        ("from delegate_sdk import ops as o\no.registry.register", "delegate_sdk.ops.registry is not"),
        ("patch('delegate_sdk.testing.trial.CSession')", "delegate_sdk.testing.trial.CSession is not"),
        ("from delegate_sdk.cli import main", "delegate_sdk.cli.main is not"),
        ("from support.small_graphs import chain", "support is among"),
        ("import tests.helpers", "tests is among"),
        ("from ....tests import helpers", "leaves the distribution"),
    ],
)
def test_each_way_to_something_private_is_found(source, fault):
    ((_, found),) = faults(source, 1)
    assert fault in found


def test_public_names_and_a_plugin_s_own_pass():
    source = """
import delegate_sdk.testing
from delegate_sdk import ops, toolkit
from delegate_sdk.ops.rowwise import QuantizeRowwise
from delegate_nnpi_like import _native
from .helpers import module
delegate_sdk.testing.check, ops.rowwise.QuantizeRowwise.name, ops.OPS["relu"].name, ops.OPS.keys()
run([python, "-m", "delegate_sdk.cli", "config"])
"""
    assert list(faults(source, 1)) == []
