"""A file keeps opening when an op that it holds gets a new version."""

import numpy as np
import pytest
from support.flat_tables import falsify
from support.small_graphs import chain, floats, lowered

import delegate_sdk
from delegate_sdk import FormatError, ops
from delegate_sdk.ops.registry import UPGRADES

OP = "methods.0.variants.0.steps.0.payload.graph.ops.0"
X = np.array([-3, 0.5, 3], np.float32)


@pytest.fixture
def old_file(tmp_path, monkeypatch):
    """As if version 1 of clamp had other names for its bounds, and we were at version 3."""
    path = tmp_path / "model.dlg"
    lowered(chain(floats(3), ops.Clamp(-1.0, 2.0))).save(path)
    falsify(path, f"{OP}.attribute_names", ["least", "most"])
    monkeypatch.setattr(ops.Clamp, "version", 3)
    monkeypatch.setitem(UPGRADES, ("clamp", 1), lambda old: {"range": (old["least"], old["most"])})
    return path


def test_rules_upgrade_an_op_one_version_after_another(old_file, monkeypatch):
    monkeypatch.setitem(UPGRADES, ("clamp", 2), lambda old: dict(zip(ops.Clamp.fields, old["range"], strict=True)))
    np.testing.assert_array_equal(delegate_sdk.load(old_file).run(X)[0], [-1, 0.5, 2])


def test_a_version_that_no_rules_bring_up_to_date_is_refused(old_file):
    with pytest.raises(FormatError, match="'clamp' version 1"):
        delegate_sdk.load(old_file)


def test_each_old_version_of_each_op_has_a_rule():
    assert UPGRADES.keys() == {(name, old) for name, kind in ops.OPS.items() for old in range(1, kind.version)}
