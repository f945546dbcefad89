"""The core, the plugins, the bridges and the C packages are released together, under one version."""

import re
import tomllib
from pathlib import Path

import pytest

import delegate_sdk

ROOT = Path(__file__).parents[2]
PARTS = sorted(path.parent for group in ("plugins", "bridges") for path in ROOT.glob(f"{group}/*/pyproject.toml"))


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_a_part_has_the_core_s_version_and_asks_for_it(part):
    project = tomllib.loads((part / "pyproject.toml").read_text())["project"]
    (core,) = (needed for needed in project["dependencies"] if needed.startswith("delegate-sdk"))
    assert project["version"] == core.partition(">=")[2] == delegate_sdk.__version__


def test_cmake_s_packages_have_the_core_s_version():
    texts = [path.read_text() for part in (ROOT / "runtime", *PARTS) for path in part.glob("CMakeLists.txt")]
    versions = {version for text in texts for version in re.findall(r"project\(\w+ VERSION (\S+)", text)}
    assert versions == {".".join(delegate_sdk.__version__.split(".")[:3])}  # CMake has no .dev0
