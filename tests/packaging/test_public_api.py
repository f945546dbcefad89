"""A program written against a release must work in every later one, so no change to the API goes unseen."""

import runpy
from pathlib import Path

API = runpy.run_path(str(Path(__file__).with_name("public_api.py")))


def test_the_public_api_is_the_committed_snapshot():
    recorded, current = set(API["SNAPSHOT"].read_text().splitlines()), set(API["facts"]())
    changes = [f"{'-' if line in recorded else '+'} {line}" for line in sorted(recorded ^ current)]
    assert not changes, "\n".join(
        ["The public API changed. If every released program still works, run `make api-snapshot api-docs`.", *changes]
    )


def test_the_snapshot_covers_every_plugin():
    folders = API["ROOT"].glob("plugins/*/pyproject.toml")
    assert sorted(path.parent.name for path in folders) == sorted(
        [*API["reference"].PLUGINS, "tosa"]  # which has an environment of its own, where its tests use its one option
    )
