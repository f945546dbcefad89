"""`delegate new` and `delegate verify`. `make tutorial` also installs the new package with pip."""

import json
import sys
import tomllib

import pytest

from delegate_sdk.cli import main


@pytest.fixture
def package(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "My-chip"]) == 0
    folder = tmp_path / "My-chip"
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["delegate_sdk"].items()
    (info := folder / "delegate_my_chip-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(f"[delegate_sdk]\n{name} = {module}\n")
    monkeypatch.syspath_prepend(folder)
    capsys.readouterr()
    yield folder
    sys.modules.pop(module, None)


def test_a_new_backend_is_short_and_takes_float_and_int8_layers(package, capsys):
    assert sum(len(path.read_text().splitlines()) for path in package.rglob("*.py")) < 60
    arguments = ["--op", "linear", "--op", "relu", "--cases", "1", "--table", "docs/table.md", "--json"]
    assert main(["verify", "My-chip", *arguments]) == 0
    rows = {(row["op"], row["scheme"]): row for row in json.loads(capsys.readouterr().out)["support"]}
    for row in (rows[op, scheme] for op in ("linear", "relu") for scheme in ("float32", "static int8")):
        assert row["taken"] == row["offered"] > 0 == row["in_float"]
    assert "| `linear` | float32, static int8, static uint8" in (package.parent / "docs/table.md").read_text()


def test_verify_fails_with_a_script_for_each_failure(package, capsys):
    source = package / "delegate_my_chip/__init__.py"
    source.write_text(source.read_text().replace("np.maximum(x, 0)", "np.abs(x)"))
    assert main(["verify", "My-chip", "--op", "relu", "--cases", "2", "--scripts", "failures"]) == 1
    assert "FAILED relu, float32: in call 1, output 0 is wrong" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="My-chip: in call 1"):
        exec((package.parent / "failures/relu_float32.py").read_text(), {})


@pytest.mark.parametrize(
    ("name", "message"),
    [("../up", "cannot name a package"), ("2fast", "cannot name"), ("sdk", "is taken"), ("here", "exists already")],
)
def test_new_refuses_a_bad_name_and_changes_nothing(name, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").write_text("mine")
    assert main(["new", name]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
