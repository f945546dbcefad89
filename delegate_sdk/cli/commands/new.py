"""Start a backend: write ./NAME, an installable package that takes linear and relu, with a test."""

import argparse
import re
import shutil
import string
from pathlib import Path

from delegate_sdk.cli import Report
from delegate_sdk.errors import DelegateError
from delegate_sdk.runtime.c_files import INCLUDE

EXAMPLE = "delegate new mychip && pip install ./mychip && delegate verify mychip"

_TEMPLATES = Path(__file__).parents[2] / "testing" / "templates"
# The template of each file.
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "$module/__init__.py": "backend.py",
    "tests/test_conformance.py": "test_conformance.py",
}
_NATIVE_FILES = {
    "README.md": "native/README.md",
    "$module/__init__.py": "native/backend.py",
    "$module/payload.fbs": "native/payload.fbs",
    "native/backend.c": "native/backend.c",
    "setup.py": "native/setup.py",
}
_HEADER = "delegate_backend.h"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the backend's name, and the new folder's")
    parser.add_argument("--native", action="store_true", help="with its runtime in C, so that it runs with no Python")


def run(arguments: argparse.Namespace) -> Report:
    from delegate_sdk.hooks.plugins import installed

    name, folder = arguments.name, Path(arguments.name)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name):
        raise DelegateError(f"{name!r} cannot name a package; use a letter, then letters, digits and single _ or -")
    stem = name.lower().replace("-", "_")
    if stem == "sdk" or stem in (known.lower().replace("-", "_") for known in installed()):
        raise DelegateError(f"the name {name} is taken by an installed package; choose another")
    words = {"name": name, "module": f"delegate_{stem}", "distribution": f"delegate-{stem.replace('_', '-')}"}
    texts = {
        folder / string.Template(path).substitute(words): string.Template(
            (_TEMPLATES / f"{template}.template").read_text(encoding="utf-8")
        ).substitute(words)
        for path, template in (_FILES | _NATIVE_FILES if arguments.native else _FILES).items()
    }
    if arguments.native:  # pip builds a package apart from ours, so it carries the header
        texts[folder / "native" / _HEADER] = (INCLUDE / _HEADER).read_text(encoding="utf-8")
    _write(folder, texts)
    files = [str(path) for path in texts]
    advice = f"Next:\n  pip install -e ./{name}\n  delegate verify {name}"
    return Report({"backend": name, "files": files}, "\n".join([*(f"wrote {file}" for file in files), advice]))


def _write(folder: Path, texts: dict[Path, str]) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        raise DelegateError(f"./{folder} exists already; move it away, or choose another name") from None
    except OSError as error:
        raise DelegateError(f"cannot make ./{folder}: {error.strerror}; work in a folder that you can write") from None
    try:
        for path, text in texts.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise DelegateError(f"cannot write in ./{folder}: {error.strerror}; nothing was left behind") from None
