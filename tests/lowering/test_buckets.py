import warnings

import numpy as np
import pytest
from support.small_graphs import floats, linear, lowered

import delegate_sdk
from delegate_sdk import DelegateError, InputError, UnsupportedError, hookimpl, ops
from delegate_sdk.hooks import Backend, Limits
from delegate_sdk.ir import Graph, symbol
from delegate_sdk.runtime.session import open_program


class Static:
    @hookimpl
    def delegate_backend(self):
        return Backend("static", limits=Limits(static_shapes=True))

    @hookimpl
    def delegate_partition(self):
        return True


class Flexible(Static):
    @hookimpl
    def delegate_backend(self):
        return Backend("flexible")


def model(*leading):
    graph = Graph()
    x = graph.input("x", floats(*(leading or [symbol("batch", 1, 64)]), 128))
    graph.outputs = [graph.add(ops.OPS["relu"](), linear(graph, np.random.default_rng(0), x, 256))]
    return graph


def variants(program):
    return [(step["sizes"], step["backend"]) for step in program.describe()["steps"]]


def assert_right(session, graph, rows):
    x = np.random.default_rng(rows).standard_normal((rows, 128), np.float32)
    matrix, bias = (value.data for value in graph.constants)
    np.testing.assert_allclose(session.run(x)[0], np.maximum(x @ matrix.T + bias, 0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "how",
    [
        {"buckets": {"batch": [1, 8, 8]}},
        {"buckets": [{"batch": 1}, {"x": (8, 128)}]},
        {"buckets": {"x": [[1, 128], [8, 128]]}},
        {"buckets": [1, np.int64(8)]},
        {"options": {"static": {"buckets": {"batch": (1, 8)}}}},
    ],
    ids=str,
)
def test_each_way_to_name_sizes(how):
    assert variants(lowered(model(), [Static], **how)) == [
        ({"batch": 1}, "static"),
        ({"batch": 8}, "static"),
        ({}, None),
    ]


def test_a_dict_stands_for_every_combination_and_a_shape_solves_a_derived_size():
    graph = model(symbol("a"), 2 * symbol("b") + 1)
    program = lowered(graph, [Static], strict=True, buckets={"a": [1, 2], "b": 3})
    assert [sizes for sizes, _ in variants(program)] == [{"a": 1, "b": 3}, {"a": 2, "b": 3}]
    assert variants(lowered(graph, [Static], buckets={"x": (4, 7, 128)}))[0][0] == {"a": 4, "b": 3}


@pytest.mark.parametrize(("backends", "runner"), [([Static], "the host"), ([Static, Flexible], "flexible")])
def test_other_sizes_fall_back_with_one_warning_and_weights_are_stored_once(backends, runner, tmp_path):
    graph = model()
    lowered(graph, backends, buckets={"batch": [1, 2, 8]}).save(tmp_path / "m.dlg")
    assert (tmp_path / "m.dlg").stat().st_size < 1.2 * 128 * 256 * 4
    session = delegate_sdk.load(tmp_path / "m.dlg", backends=backends)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right(session, graph, 8)
        assert not caught
        for rows in (3, 5, 3, 1):
            assert_right(session, graph, rows)
    assert len(caught) == 1 and f"run on {runner}" in str(caught[0].message) and caught[0].filename == __file__


def test_strict_refuses_other_sizes_and_stays_usable():
    graph = model()
    session = open_program(lowered(graph, [Static], strict=True, buckets=[8]), reference=True)
    with pytest.raises(InputError, match=r"\{'batch': 8\}.*\{'batch': 3\}"):
        assert_right(session, graph, 3)
    assert_right(session, graph, 8)


def test_without_buckets_the_host_runs_a_dynamic_model():
    graph = model()
    program = lowered(graph, [Static])
    assert variants(program) == [({}, None)]
    assert_right(open_program(program), graph, 5)
    with pytest.raises(UnsupportedError, match="buckets="):
        lowered(graph, [Static], strict=True)


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"bach": [1]}, r"dimensions are \['batch', 'length'\]"),
        ({"batch": [1]}, "leaves length open"),
        ({"batch": 65, "length": 1}, "from 1 to 64"),
        ({"batch": [], "length": 1}, "no size for batch"),
        ({"batch": 1.5, "length": 1}, "needs an integer"),
        ([{"x": 3}], "needs a shape"),
        ([{"x": (1, 2, 100)}], "cannot be"),
        ([{"x": (1, 2, 128), "batch": 2}], "cannot be"),
        ([1, 2], "buckets name sizes"),
        ("batch", "buckets name sizes"),
    ],
    ids=str,
)
def test_bad_buckets_are_explained(buckets, message):
    with pytest.raises(DelegateError, match=message):
        lowered(model(symbol("batch", 1, 64), symbol("length")), [Static], buckets=buckets)


def test_buckets_in_two_places_must_agree():
    with pytest.raises(DelegateError, match="two places"):
        lowered(model(), [Static], {"static": {"buckets": [2]}}, buckets=[1])


def test_dump_writes_each_pass_and_changes_nothing(tmp_path):
    program = lowered(model(4), [Static], dump=tmp_path / "new")
    files = sorted((tmp_path / "new").iterdir())
    assert (files[0].name, files[-1].name[3:]) == ("000-forward-start.txt", "-forward-step0-static.txt")
    assert len(files) > 3 and all("linear" in file.read_text() for file in files)
    assert program.describe() == lowered(model(4), [Static]).describe()
    with pytest.raises(DelegateError, match="writable folder"):
        lowered(model(4), dump=files[0])


@pytest.mark.parametrize(
    ("sizes", "strict", "shapes"),
    [
        ([2, 8], True, [["n", 4], [None]]),
        ([8], True, [[8, 4], [32]]),
        ([2, 8], False, [["n", 4], ["4*n"]]),
    ],
)
def test_the_signature_has_no_one_bucket_s_sizes(sizes, strict, shapes):
    graph, n = Graph(), symbol("n", 1, 64)
    y = graph.add(ops.OPS["relu"](), graph.input("x", floats(n, 4)))
    graph.outputs = [y, graph.add(ops.Reshape((n * 4,)), y)]
    program = delegate_sdk.lower(graph, ["xnnpack_like"], strict=strict, buckets={"n": sizes})
    with open_program(program, 1, False) as session:
        assert [output["shape"] for output in session.signature()["outputs"]] == shapes
