"""The quick, seeded part of `make fuzz`."""

import collections
import random

import format_fuzzing


def test_mutated_files_run_or_are_refused(tmp_path):
    seeds, chance, path = format_fuzzing.seeds(tmp_path), random.Random(0), tmp_path / "input.dlg"
    assert {format_fuzzing.attempt(seed, path) for seed in seeds} == {"ran"}
    mutants = (format_fuzzing.mutate(chance.choice(seeds), chance) for _ in range(1000))
    stages = collections.Counter(format_fuzzing.attempt(mutant, path) for mutant in mutants)
    assert min(stages["refused"], stages["ran"]) > 100, "the mutations no longer reach the checks and the plugins"
