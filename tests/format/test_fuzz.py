"""The quick, seeded part of `make fuzz`."""

import collections
import random

import pytest
from support import format_fuzzing, format_oddities, format_samples

from delegate_sdk import PluginError, ops


def test_mutated_files_run_or_are_refused(tmp_path):
    seeds, chance, path = format_fuzzing.seeds(tmp_path), random.Random(0), tmp_path / "input.dlg"
    assert {format_fuzzing.attempt(seed, path) for seed in seeds} == {"ran"}
    mutants = (format_fuzzing.mutate(chance.choice(seeds), chance) for _ in range(1000))
    stages = collections.Counter(format_fuzzing.attempt(mutant, path) for mutant in mutants)
    assert min(stages["refused"], stages["ran"]) > 100, "the mutations no longer reach the checks and the plugins"


def test_well_typed_but_absurd_files_run_or_are_refused(tmp_path):
    files = (format_oddities.odd_file(random.Random(seed), tmp_path / "odd.dlg") for seed in range(300))
    stages = collections.Counter(format_fuzzing.attempt(file, tmp_path / "input.dlg") for file in files if file)
    assert stages["ran"] > 100 and stages["refused"]


def test_a_foreign_exception_is_a_failure_although_the_session_wraps_it(tmp_path, monkeypatch):
    format_samples.program("host", ["fused"]).save(tmp_path / "seed.dlg")
    monkeypatch.setattr(ops.OPS["mul"], "evaluate", lambda *_: 1 / 0)
    with pytest.raises(PluginError, match="ZeroDivisionError"):
        format_fuzzing.attempt((tmp_path / "seed.dlg").read_bytes(), tmp_path / "input.dlg")
