import gc
import weakref

import numpy as np
import pytest
from delegate_cuda_dq import DeviceArray, dequantize_rowwise, transfer
from delegate_cuda_dq.gpu import pipeline

from delegate_sdk import DelegateError, FormatError, ops
from delegate_sdk.ir import Graph, Quantization, TensorType, symbol
from delegate_sdk.ops.rowwise import DequantizeRowwise, QuantizeRowwise

from .samples import BFLOAT16, FLOATS, assert_same_bits, awkward_rows, lowered, quantized, sessions

FLOAT32, FLOAT16, UINT8 = np.dtype("float32"), np.dtype("float16"), np.dtype("uint8")


def steps(program):
    return [(step["backend"], step["ops"]) for step in program.describe()["steps"]]


def assert_matches(ours, reference, *inputs):
    for got, want in zip(ours.run(*inputs), reference.run(*inputs), strict=True):
        assert_same_bits(got, want)


def three_tensors():
    graph, rows = Graph(), symbol("rows")
    wide, narrow = (graph.input(name, TensorType(UINT8, (rows, width))) for name, width in (("a", 24), ("b", 12)))
    codes = graph.input("c", TensorType(np.dtype("int8"), (rows, 5), Quantization(0.1, 3)))
    floats = (
        graph.add(DequantizeRowwise(), wide),
        graph.add(DequantizeRowwise(4), narrow),
        graph.add(ops.Dequantize(), codes),
    )
    graph.outputs = [graph.add(ops.Convert(BFLOAT16), value) for value in floats]
    x = awkward_rows(16)
    return lowered(graph), [quantized(x), quantized(x, 4), np.arange(5 * len(x)).astype("int8").reshape(-1, 5)]


def test_converts_are_absorbed_into_one_copy_and_one_launch(fake, tmp_path):
    program, inputs = three_tensors()
    assert steps(program) == [("cuda_dq", ["dequantize_rowwise", "dequantize_rowwise", "dequantize"])]
    assert_matches(*sessions(program, tmp_path), *inputs)
    assert len(fake.made("cuMemcpyHtoDAsync")) == len(fake.made("cuLaunchKernel")) == 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dynamic_rows(gpu, tmp_path, device):
    program, inputs = three_tensors()
    both = sessions(program, tmp_path, device=device)
    for rows in (0, 1, 50):
        assert_matches(*both, *(array[:rows] for array in inputs))


def test_results_can_stay_on_the_device(gpu, tmp_path):
    program, inputs = three_tensors()
    ours, reference = sessions(program, tmp_path, device="cuda", outputs="device")
    first, _ = ours.run(*inputs), ours.run(*map(np.zeros_like, inputs))
    ours.close()
    for got, want in zip(first, reference.run(*inputs), strict=True):
        assert isinstance(got, DeviceArray)
        assert_same_bits(got.numpy(), want)


@pytest.mark.parametrize(("device", "slab_bytes"), [("cpu", 0), ("cuda", 1 << 20), ("cuda", 3000)])
def test_per_tensor_and_per_channel(gpu, monkeypatch, tmp_path, device, slab_bytes):
    monkeypatch.setattr(pipeline, "SLAB_BYTES", slab_bytes)
    graph, rng, inputs, outputs = Graph(), np.random.default_rng(0), [], []
    cases = [((), None), ((3, 7), None), ((5, 16), 0), ((5, 3, 7), 1), ((9, 8), 1), ((3, 1101), 0)]
    for dtype in map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32")):
        limits = np.iinfo(dtype)
        for shape, axis in cases:
            blocks = [size if index == axis else 1 for index, size in enumerate(shape)]
            quant = Quantization(rng.uniform(0.01, 2, blocks), rng.integers(0, 100, blocks), limits.min, limits.max)
            x = graph.input(f"x{len(inputs)}", TensorType(dtype, shape, quant))
            inputs.append(np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)))
            outputs.append(graph.add(ops.Dequantize(FLOATS[(len(inputs) + len(inputs) // 6) % 3]), x))
    graph.outputs = outputs
    program = lowered(graph)
    assert [backend for backend, _ in steps(program)] == ["cuda_dq"]
    assert_matches(*sessions(program, tmp_path, device=device), *inputs)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_round_trip_with_every_value_returned(gpu, tmp_path, device):
    graph = Graph()
    packed = graph.add(QuantizeRowwise(4), graph.input("x", TensorType(FLOAT16, (57, 8))))
    back = graph.add(DequantizeRowwise(4), packed)
    again = graph.add(DequantizeRowwise(2), graph.add(QuantizeRowwise(2), back))
    graph.outputs = [back, packed, graph.add(ops.Convert(BFLOAT16), back), back, again]
    program = lowered(graph)
    assert [backend for backend, _ in steps(program)] == ["cuda_dq", None, "cuda_dq"]
    assert_matches(*sessions(program, tmp_path, device=device), awkward_rows(8, FLOAT16))


@pytest.mark.parametrize(
    ("scales", "middle", "final", "reason"),
    [
        ((), FLOAT16, FLOAT32, "skip the rounding to float16"),
        ((), FLOAT32, np.dtype("int32"), "not int32"),
        ((4, 2), FLOAT32, FLOAT16, "not per group"),
        ((1, 2), FLOAT32, FLOAT16, "not per group"),
    ],
)
def test_near_misses_are_declined(scales, middle, final, reason):
    graph = Graph()
    x = graph.input("x", TensorType(np.dtype("int8"), (4, 8), Quantization(np.full(scales, 0.3))))
    graph.outputs = [graph.add(ops.Convert(final), graph.add(ops.Dequantize(middle), x))]
    assert any(reason in entry["reason"] for entry in lowered(graph).describe()["declined"])


def test_a_damaged_payload_is_refused_or_harmless():
    ((graph, payload),) = three_tensors()[0].payloads("cuda_dq")
    data, right = payload.data, transfer.plan(graph)
    wrong = right._replace(dequantize=(right.dequantize[0]._replace(element=0), *right.dequantize[1:]))
    for bad in (b"", data[:20]):
        with pytest.raises(FormatError, match="payload is damaged"):
            transfer.read(bad, graph)
    for bad in (transfer.write(wrong), transfer.write(right._replace(dequantize=()))):
        with pytest.raises(FormatError, match="does not fit its graph"):
            transfer.read(bad, graph)
    for index in range(len(data)):
        try:
            assert transfer.read(data[:index] + bytes([data[index] ^ 0xFF]) + data[index + 1 :], graph) == right
        except FormatError as error:
            assert "lower the model again" in str(error)


def test_a_session_keeps_its_stream_alive(fake, tmp_path):
    program, inputs = three_tensors()
    stream = type("Stream", (), {"cuda_stream": (handle := fake.new("stream"))})()
    weakref.finalize(stream, fake.free, handle, "stream")
    both = sessions(program, tmp_path, stream=stream)
    del stream
    gc.collect()
    assert_matches(*both, *inputs)
    assert fake.made("cuLaunchKernel")[0][8] == handle


@pytest.mark.parametrize(("name", "kind"), [("cpu", np.ndarray), ("cpu:0", np.ndarray), ("cuda:0", DeviceArray)])
def test_a_torch_device_names_the_device(gpu, tmp_path, name, kind):
    import torch

    program, inputs = three_tensors()
    ours, _ = sessions(program, tmp_path, device=torch.device(name), outputs="device")
    assert type(ours.run(*inputs)[0]) is type(dequantize_rowwise(inputs[0], device=torch.device(name))) is kind


def test_loading_without_a_gpu(no_bindings, tmp_path):
    program, inputs = three_tensors()
    assert_matches(*sessions(program, tmp_path, outputs="device"), *inputs)
    with pytest.raises(DelegateError, match="cuda-bindings is missing"):
        sessions(program, tmp_path, device="cuda")
