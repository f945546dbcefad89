"""What `wrap` writes and refuses, and how the provider finds and checks it."""

import os
import shutil
import subprocess
import sys

import delegate_onnxruntime
import numpy as np
import onnx
import onnxruntime
import pytest
import xxhash

import delegate_sdk
from delegate_sdk import ir, ops

FEED = {"x": np.array([[-1, 2, -3, 4]], np.float32)}


def assert_runs(session):
    assert session.run(None, FEED)[0].tolist() == [[0, 2, 0, 4]]


def edited(path, target, **attributes):
    model = onnx.load(path)
    node = model.graph.node[0]
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    del node.attribute[:]
    node.attribute.extend(kept + [onnx.helper.make_attribute(*pair) for pair in attributes.items() if pair[1] != ()])
    onnx.save(model, target)
    return target


def test_a_large_model_stays_beside_the_file_and_both_can_move(relu, open_session, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    program = delegate_sdk.lower(relu, ["xnnpack_like"])
    program.save(tmp_path / "-m.dlg", attachments={"padding": b"x" * (16 << 20)})
    monkeypatch.chdir(tmp_path)
    delegate_onnxruntime.wrap("-m.dlg", "a/é m.onnx")
    assert sorted(os.listdir("a")) == ["é m.onnx", "é m.onnx.dlg"] and os.path.getsize("a/é m.onnx") < 1000
    os.rename("a", "b")
    assert_runs(open_session("b/é m.onnx"))
    monkeypatch.chdir("b")
    session = open_session("é m.onnx")
    monkeypatch.chdir("/")
    assert_runs(session)


def test_a_session_from_bytes(embedded, beside, open_session):
    assert_runs(open_session(embedded.read_bytes()))
    with pytest.raises(Exception, match="a session made from bytes has no folder"):
        open_session(beside.read_bytes())
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("ep.context_file_path", str(beside))
    assert_runs(open_session(beside.read_bytes(), settings))


def test_the_path_cannot_leave_the_folder(beside, open_session, tmp_path):
    outside = beside.with_suffix(".onnx.dlg")
    (tmp_path / "link.dlg").symlink_to(outside)
    for name in (str(outside), os.path.relpath(outside, tmp_path), "link.dlg"):
        with pytest.raises(Exception, match="no relative path within"):
            open_session(edited(beside, tmp_path / "m.onnx", ep_cache_context=name))


def test_both_files_may_be_links_into_one_folder(beside, open_session, tmp_path):
    for name in ("model.onnx", "model.onnx.dlg"):
        (tmp_path / name).symlink_to(beside.with_name(name))
    assert_runs(open_session(tmp_path / "model.onnx"))


def test_the_file_beside_is_missing_or_another(beside, relu, open_session, tmp_path):
    path = shutil.copy(beside, tmp_path)
    with pytest.raises(Exception, match=r"cannot find .*model\.onnx\.dlg"):
        open_session(path)
    delegate_sdk.lower(relu, ["xnnpack_like"]).save(f"{path}.dlg", attachments={"another": b"model"})
    with pytest.raises(Exception, match="is not the model that was wrapped"):
        open_session(path)


def test_a_damaged_payload(embedded, open_session, tmp_path):
    whole = embedded.with_suffix(".dlg").read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 97)]
    for payload in (b"", whole[:10], whole[:-64], *flipped):
        with pytest.raises(Exception, match=r"damaged|cut off|empty|not a \.dlg"):
            open_session(edited(embedded, tmp_path / "m.onnx", ep_cache_context=payload))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ep_cache_context": ()}, "the node lacks its"),
        ({"notes": ()}, "the node lacks its"),
        ({"partition_name": "backward"}, "backward"),
        ({"embed_mode": 0}, "cannot find"),
    ],
)
def test_a_damaged_node(embedded, open_session, tmp_path, attributes, cause):
    with pytest.raises(Exception, match=cause):
        open_session(edited(embedded, tmp_path / "m.onnx", **attributes))


def test_a_graph_that_disagrees_with_its_model(embedded, open_session):
    model = onnx.load(embedded)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
    with pytest.raises(Exception, match="another type than its model does"):
        open_session(model.SerializeToString()).run(None, FEED)
    model.graph.node[0].input.append("x")
    with pytest.raises(Exception, match="the node has 2 inputs, and its model has 1"):
        open_session(model.SerializeToString())


def test_the_node_among_others_with_one_input_twice_and_an_unread_output(wrapped, open_session):
    graph = ir.Graph()
    a, b, c = (graph.input(name, ir.TensorType(np.dtype("float32"), (1, 4))) for name in "abc")
    graph.outputs = [graph.add(ops.OPS["relu"](), a), graph.add(ops.OPS["sub"](), c, b)]
    model = onnx.load(wrapped(graph))
    node = model.graph.node[0]
    node.input[:] = ["a", "a", "negated"]
    model.graph.node.insert(0, onnx.helper.make_node("Neg", ["a"], ["negated"]))
    model.graph.value_info.append(model.graph.output[0])
    del model.graph.input[1:], model.graph.output[0]
    (got,) = open_session(model.SerializeToString()).run(None, {"a": FEED["x"]})
    np.testing.assert_array_equal(got, -2 * FEED["x"])


def test_wrap_refuses_what_does_not_run_from_c(embedded, relu, tmp_path):
    whole = embedded.with_suffix(".dlg").read_bytes()
    delegate_sdk.lower(relu).save(tmp_path / "host.dlg")
    on_host = (tmp_path / "host.dlg").read_bytes()
    head = on_host[:8] + (1).to_bytes(4, "little") + on_host[12:56]
    (tmp_path / "old.dlg").write_bytes(head + xxhash.xxh3_64_intdigest(head).to_bytes(8, "little") + on_host[64:])
    (tmp_path / "cut.dlg").write_bytes(whole[:-64])
    (tmp_path / "m.onnx").write_text("earlier")
    before = sorted(tmp_path.iterdir())
    for name, cause in {"host": "host steps", "old": "format 1", "cut": "cut off", "absent": "cannot read"}.items():
        with pytest.raises(delegate_sdk.DelegateError, match=cause):
            delegate_onnxruntime.wrap(tmp_path / f"{name}.dlg", tmp_path / "m.onnx", embed=False)
    assert sorted(tmp_path.iterdir()) == before and (tmp_path / "m.onnx").read_text() == "earlier"


def test_a_write_that_fails_leaves_nothing(embedded, tmp_path):
    source = shutil.copy(embedded.with_suffix(".dlg"), tmp_path)
    (tmp_path / "m.onnx.dlg").mkdir()
    for target in (tmp_path / "m.onnx", tmp_path / "absent/m.onnx", source):
        with pytest.raises(delegate_sdk.FormatError, match="cannot write"):
            delegate_onnxruntime.wrap(source, target, embed=False)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx.dlg", "model.dlg"]


def test_it_needs_no_torch(embedded, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    program = (
        "import delegate_onnxruntime as d, onnxruntime, sys; d.wrap(sys.argv[1], 'm.onnx');"
        "print(onnxruntime.InferenceSession('m.onnx', providers=[d.register()]).get_providers()[0])"
    )
    command = [sys.executable, "-c", program, embedded.with_suffix(".dlg")]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    assert printed == "DelegateExecutionProvider\n"
