"""The hook and API references name all that the code has."""

import dataclasses
import importlib
import inspect
import re
import runpy
from pathlib import Path

from delegate_sdk import hooks
from delegate_sdk.hooks import specs
from delegate_sdk.hooks.checks import HOOKS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_hook_reference_has_each_hooks_arguments_and_each_field():
    page = (DOCS / "hooks.md").read_text()
    for hook in HOOKS:
        row = re.search(rf"^\| `{hook}` \|(.*?)\|", page, re.M)
        assert re.findall(r"\w+", row[1]) == list(inspect.signature(getattr(specs, hook)).parameters)
    answers = (hooks.Backend, hooks.Limits, hooks.Qdq, hooks.Payload)
    names = [field.name for answer in answers for field in dataclasses.fields(answer)]
    names += [name for name in vars(hooks.Executable) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`(]{name}\b", page)] == []


def test_the_api_reference_lists_exactly_the_public_names():
    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (DOCS / "api.md").read_text(), re.M | re.S))
    for module in map(importlib.import_module, runpy.run_path(DOCS / "api_reference.py")["MODULES"]):
        text = sections.get(module.__name__, "")
        listed = re.findall(r"^### (\w+)", text, re.M) + re.findall(r"^- `(\w+)`:", text.partition("###")[0], re.M)
        assert sorted(listed) == sorted(getattr(module, "__all__", ())), "run `make api-docs`"
