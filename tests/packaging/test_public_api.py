"""A program written against a release must work in every later one, so no change to the API goes unseen."""

import pickle
import runpy
from pathlib import Path

import pytest

import delegate_sdk
from delegate_sdk import hooks
from delegate_sdk.format import program
from delegate_sdk.hooks import answers

API = runpy.run_path(str(Path(__file__).with_name("public_api.py")))
breaks = runpy.run_path(str(Path(__file__).with_name("public_api_breaks.py")))["breaks"]
RELEASED = Path(__file__).with_name("public_api_0.1.txt").read_text()  # never edited


def test_the_public_api_is_the_committed_snapshot():
    recorded, current = set(API["SNAPSHOT"].read_text().splitlines()), set(API["facts"]())
    changes = [f"{'-' if line in recorded else '+'} {line}" for line in sorted(recorded ^ current)]
    assert not changes, "\n".join(
        ["The public API changed. If every released program still works, run `make api-snapshot api-docs`.", *changes]
    )


def test_the_snapshot_covers_every_plugin_and_bridge():
    snapshot = API["SNAPSHOT"].read_text()
    for name in ("options tosa.accelerator", "delegate_executorch.DelegatePartitioner", "delegate_onnxruntime.wrap("):
        assert name in snapshot
    for folder in API["DISTRIBUTIONS"]:
        assert f"delegate_{folder.name}." in snapshot or f"options {folder.name}." in snapshot


def test_all_of_release_0_1_still_works():
    assert breaks(RELEASED.splitlines(), API["facts"]()) == []


def test_moved_classes_keep_their_import_paths():
    assert program.Program is delegate_sdk.Program
    for name in ("Executable", "Run", "Span", "in_place_updates"):
        assert getattr(answers, name) is getattr(hooks, name)


@pytest.mark.parametrize("name", ["Backend", "Decline", "Limits", "Payload", "QuantizationNeeds", "Tolerance"])
def test_a_pickle_from_0_1_gets_the_defaults_of_newer_fields(name):
    made, old = (getattr(hooks, name)(*["a"] * (name in ("Backend", "Decline"))) for _ in range(2))
    for field in [field for field in vars(old) if f"delegate_sdk.hooks.{name}.{field}: " not in RELEASED]:
        del vars(old)[field]
    assert pickle.loads(pickle.dumps(old)) == made


def breaks_after(old, new):
    """The lines of 0.1 that break when one of them is edited."""
    assert old in RELEASED
    return breaks(RELEASED.splitlines(), RELEASED.replace(old, new, 1).splitlines())


SYMBOL = "symbol(name: str, low: int=0, high: int | None=None) -> Expr"
CLAIM = "delegate_sdk.hooks.Claim(nodes, kind)"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("delegate_sdk.Session.reset() -> None", ""),
        (SYMBOL, "symbol(name: str, least: int=0, high: int | None=None) -> Expr"),
        (SYMBOL, "symbol(name: str, low: int=1, high: int | None=None) -> Expr"),
        (SYMBOL, "symbol(name: str, low: int, high: int | None=None) -> Expr"),
        (SYMBOL, "symbol(name: str, high: int | None=None, low: int=0) -> Expr"),
        (SYMBOL, "symbol(name: str, *, low: int=0, high: int | None=None) -> Expr"),
        (SYMBOL, "symbol(name: str, /, low: int=0, high: int | None=None) -> Expr"),
        (SYMBOL, "symbol(name: str, low: int=0, high: int=None) -> Expr"),
        (SYMBOL, "symbol(name: str, low: int=0, high: int | None=None, *, step: int) -> Expr"),
        (SYMBOL, "symbol(name: str, low: int=0, high: int | None=None) -> str"),
        (SYMBOL, "symbol(name: str, low: int=0, high: int | None=None) -> Expr | None"),
        (SYMBOL, "symbol(name: str, low: int=0, high: int | None=None) -> Any"),
        ("Graph.add(op: Op, *inputs", "Graph.add(op: Op, name: str='', *inputs"),
        ("Graph.add(op: Op, *inputs: Value,", "Graph.add(op: Op, *,"),
        ("Graph.nodes ->", "Graph.nodes() ->"),
        (CLAIM, "delegate_sdk.hooks.Claim(kind, nodes)"),
        (CLAIM, "delegate_sdk.hooks.Claim(nodes, kind, why)\ndelegate_sdk.hooks.Claim.why: str"),
        ("steps: int = 1", "steps: int = 2"),
        ("Literal['inside', 'outside']", "Literal['inside']"),
        ("InputError(DelegateError, ", "InputError("),
        ("hook delegate_qdq(node: Node, options: Any)", "hook delegate_qdq(node: Node)"),
        ("argument delegate run --threads", "argument delegate run --jobs"),
        ("'dynamic', '8da4w'", "'dynamic'"),
        ("command delegate new name", "command delegate new name folder"),
        ("op relu version 1 ()", "op relu version 1 (slope=0)"),
        ("op relu version 1 ()", "op relu version 2 (slope)"),
        ("Softmax(axis)", "Softmax(dim)"),
        ("routine det(a)", "routine det(a, b)"),
        ("the tuple drop_identity, ", "the tuple "),
    ],
)
def test_a_planted_break_is_found(old, new):
    (found,) = breaks_after(old, new)
    assert old in found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            SYMBOL,
            "symbol(name: str | bytes, low: Any=0, high: int | None=None, by=1, *, even=False) -> Expr",
        ),
        (CLAIM, "delegate_sdk.hooks.Claim(nodes, kind, *, why)\ndelegate_sdk.hooks.Claim.why: str = ''"),
        ("Literal['inside', 'outside']", "Literal['inside', 'both', 'outside']"),
        ("InputError(DelegateError, ", "InputError(DelegateError, ValueError, "),
        ("hook delegate_qdq(node: Node, options: Any)", "hook delegate_qdq(node: Node, options: Any, graph: Graph)"),
        ("'dynamic', '8da4w'", "'dynamic', 'other', '8da4w'"),
        ("op relu version 1 ()", "op relu version 2 ()"),
        ("op relu version 1 ()", "op relu version 2 (slope=0)"),
        ("Softmax(axis)", "Softmax(axis, base=None)"),
        ("the tuple drop_identity, ", "the tuple another, drop_identity, "),
    ],
)
def test_a_widening_is_no_break(old, new):
    assert breaks_after(old, new) == []
