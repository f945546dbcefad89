"""Makes, once, what a row of latency.py needs: the exported program, the float model's result, and the peers' files."""

import contextlib
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import latency_models
import nncf
import numpy as np
import onnx
import openvino
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from latency_models import Model
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchao.quantization.pt2e import quantize_pt2e

import delegate_sdk

TOOLS = ("torch", "torchao", "transformers", "executorch", "onnxruntime", "openvino", "nncf")
VERSIONS = {tool: version(tool) for tool in TOOLS}


class LinearQuantizer(XNNPACKQuantizer):
    def transform_for_annotation(self, model: torch.fx.GraphModule) -> torch.fx.GraphModule:
        return model  # the inherited step makes float tensors of integer scalars, which breaks index arithmetic


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds: dict[str, np.ndarray]) -> None:
        self.left = list(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self.left.pop() if self.left else None


def feed_of(model: Model) -> dict[str, np.ndarray]:
    return {f"input_{number}": tensor.numpy() for number, tensor in enumerate(model.inputs)}


def exported_program(model: Model, scheme: str) -> ExportedProgram:
    """Quantized by ExecuTorch's own quantizer, so that it and we run one graph."""
    exported = torch.export.export(model.module, model.inputs)
    if scheme == "fp32":
        return exported
    settings = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=scheme == "dynamic")
    if scheme == "dynamic":
        quantizer = LinearQuantizer().set_operator_type(torch.ops.aten.linear.default, settings)
    else:
        quantizer = XNNPACKQuantizer().set_global(settings)
    calibrating = quantize_pt2e.prepare_pt2e(exported.module(), quantizer)
    calibrating(*model.inputs)
    return torch.export.export(quantize_pt2e.convert_pt2e(calibrating), model.inputs)


def own_dynamic(model: Model) -> ExportedProgram:
    """ExecuTorch's graph says one scale for a tensor, but XNNPACK runs it with one for each row. Ours says so."""
    return delegate_sdk.quantize(torch.export.export(model.module, model.inputs), "dynamic")


def write_pte(exported: ExportedProgram, path: Path) -> None:
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)


def write_onnx(source: Path, model: Model, scheme: str, path: Path) -> None:
    """With ONNX Runtime's quantization."""
    if scheme == "fp32":
        shutil.copy(source, path)
    elif scheme == "static":  # its x86 kernels are fastest on unsigned activations
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Samples(feed_of(model)), per_channel=True, activation_type=unsigned)
    else:  # not convolutions, which it runs slower in dynamic int8 than in float
        untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # ONNX infers no types past a fused op
        quantization.quantize_dynamic(source, path, ["MatMul", "Attention"], per_channel=True, extra_options=untyped)


def write_fused(source: Path, model: Model, scheme: str, path: Path) -> None:
    """After ONNX Runtime's optimizer for transformers, which fuses more than a session does as it loads."""
    fused = source.with_name("fused-float.onnx")
    optimize_model(str(source), model.family, opt_level=0).save_model_to_file(str(fused))
    write_onnx(fused, model, scheme, path)


def write_nncf(source: Path, model: Model, scheme: str, path: Path) -> None:
    """OpenVINO's own quantization. Given int8 weights alone, it quantizes the activations as it runs."""
    graph = openvino.Core().read_model(source)
    if scheme == "static":
        graph = nncf.quantize(graph, nncf.Dataset([feed_of(model)]), subset_size=1)
    else:
        graph = nncf.compress_weights(graph)
    openvino.save_model(graph, path, compress_to_fp16=False)


def onnx_writers(model: Model, scheme: str, folder: Path) -> Iterator[tuple[str, Callable[[Path], None]]]:
    source = folder / "scratch" / "float.onnx"
    source.parent.mkdir()
    torch.onnx.export(
        model.module, model.inputs, source, input_names=list(feed_of(model)), opset_version=17, dynamo=False
    )
    prepared = source.with_name("prepared.onnx")
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    yield "plain.onnx", lambda path: write_onnx(source if scheme == "fp32" else prepared, model, scheme, path)
    if model.family:
        yield "fused.onnx", lambda path: write_fused(source, model, scheme, path)
    if scheme != "fp32":
        yield "nncf.xml", lambda path: write_nncf(source, model, scheme, path)


def write_row(row: str, folder: Path) -> None:
    name, scheme = row.split(":")
    model = latency_models.make_model(name)
    np.savez(folder / "inputs.npz", **feed_of(model))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the fused attention
        np.save(folder / "expected.npy", model.module(*model.inputs).numpy())
    # From a second copy, since quantizing folds batch norm into the weights in place.
    exported = exported_program(latency_models.make_model(name), scheme)
    torch.export.save(own_dynamic(model) if scheme == "dynamic" else exported, folder / "program.pt2")
    facts: dict[str, Any] = {"operations": counter.get_total_flops(), "files": {}}
    for file, write in [("xnnpack.pte", partial(write_pte, exported)), *onnx_writers(model, scheme, folder)]:
        try:
            write(folder / file)
            facts["files"][file] = None
        except Exception as error:  # a peer's failure is a result, which the report shows
            facts["files"][file] = reason(error)
    shutil.rmtree(folder / "scratch")
    (folder / "facts.json").write_text(json.dumps(facts))


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def files_of(row: str, cache: Path) -> Path:
    """The row's folder, made again when the tools or the models change. Its facts.json is written last."""
    made_from = json.dumps(VERSIONS) + Path(latency_models.__file__).read_text()
    folder = cache / hashlib.sha256(made_from.encode()).hexdigest()[:8] / row.replace(":", "-")
    if not (folder / "facts.json").exists():
        print(f"{row}: exporting, once, into {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
            write_row(row, folder)
    return folder
