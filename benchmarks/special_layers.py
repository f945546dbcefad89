"""Times xnnpack_like's recurrent layers against ONNX Runtime, and its embedding bags against PyTorch and FBGEMM.

Results are compared first. The runtimes take turns, and each figure is the best of its calls.
Where a peer has several settings or ops for a job, its figure is that of the fastest.
"""

import argparse
import importlib.util
import itertools
import logging
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import delegate_sdk

WIDTH, STEPS = 256, 100
TABLE_ROWS, BAGS, BAG_ROWS = 1_000_000, 5120, 40
INDEX_SETS = 4  # calls go round them, so that the cache does not hold a call's rows from the last one


class Wrapped(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if isinstance(part, torch.Tensor) else self.add_module)(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def saved(exported, folder):
    path = folder / "model.dlg"
    delegate_sdk.lower(exported, ["xnnpack_like"], strict=True).save(path)
    return path


def report(what, threads, ours, peers, options):
    """`peers` are (name, call). A turn is several calls, so that the last runtime's threads have stopped spinning."""
    clock = time.thread_time if options.cpu_time and threads == 1 else time.perf_counter
    calls = [ours, *(call for _, call in peers)]
    best = [np.inf] * len(calls)
    for _, index in itertools.product(range(options.turns), range(len(calls))):
        time.sleep(0.05 * (threads > 1))
        end = time.perf_counter() + 0.06
        while True:
            start = clock()
            calls[index]()
            best[index] = min(best[index], clock() - start)
            if time.perf_counter() > end:
                break
    theirs, name = min(zip(best[1:], (name for name, _ in peers), strict=True))
    print(f"| {what} | {threads} | {best[0] * 1e3:.2f} | {theirs * 1e3:.2f} | {name} | {theirs / best[0]:.2f}x |")


def onnx_files(model, x, folder):
    """For each precision, its settings and their files."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    plain = folder / "float.onnx"
    torch.onnx.export(model, (x,), plain, input_names=["x"], dynamo=False)
    files = {"float32": {"ONNX Runtime": plain}, "dynamic int8": {}}
    for name, per_channel in (("per tensor", False), ("per channel", True)):
        path = files["dynamic int8"][f"ONNX Runtime, {name}"] = folder / f"{name}.onnx"
        quantize_dynamic(plain, path, per_channel=per_channel, weight_type=QuantType.QInt8)
    return files


def recurrent(options, folder):
    import onnxruntime

    model = Wrapped(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(WIDTH, WIDTH, 2, bidirectional=True)).eval()
    for batch in options.batch:
        x = torch.randn(STEPS, batch, WIDTH)
        exported, expected = torch.export.export(model, (x,)), model(x).numpy()
        programs = {
            "float32": exported,
            "dynamic int8": delegate_sdk.quantize(exported, "dynamic", include=["recurrent"]),
        }
        for precision, files in onnx_files(model, x, folder).items():
            path = saved(programs[precision], folder)
            for threads in options.threads:
                settings = onnxruntime.SessionOptions()
                settings.intra_op_num_threads, settings.log_severity_level = threads, 3
                sessions = {name: onnxruntime.InferenceSession(file, settings) for name, file in files.items()}
                peers = [(name, partial(session.run, None, {"x": x.numpy()})) for name, session in sessions.items()]
                ours = partial(delegate_sdk.load(path, threads=threads).run, x.numpy())
                np.testing.assert_allclose(ours(), expected, atol=1e-5 if precision == "float32" else 1e-2)
                report(f"LSTM, {precision}, batch {batch}", threads, ours, peers, options)


def poolers(table):
    """For each precision: the table as it is stored, and the ops that pool it. We lower the first."""
    quantized = torch.ops.quantized
    yield "float32", table, {"PyTorch": lambda t, i, o: nn.functional.embedding_bag(i, t, o, mode="sum")}
    for bits, word in ((8, "byte"), (4, "4bit")):
        packed = getattr(quantized, f"embedding_bag_{word}_prepack")(table)
        pools = {"FBGEMM in PyTorch": getattr(quantized, f"embedding_bag_{word}_rowwise_offsets")}
        if importlib.util.find_spec("fbgemm_gpu"):
            pools["fbgemm_gpu"] = table_batched(packed, bits, table.shape[1])
        yield f"{bits} bits", packed, pools


def table_batched(packed, bits, width):
    """fbgemm_gpu's op has a table of its own, with a float16 scale and bias in front of each row."""
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

    table = ("table", TABLE_ROWS, width, SparseType[f"INT{bits}"], EmbeddingLocation.HOST)
    op = IntNBitTableBatchedEmbeddingBagsCodegen([table], device="cpu", output_dtype=SparseType.FP32)
    op.initialize_weights()
    ((codes, trailers),) = op.split_embedding_weights()
    given = packed[:, codes.shape[1] :].contiguous()
    codes.copy_(packed[:, : codes.shape[1]])
    trailers.copy_(given.view(torch.float32).half().view(torch.uint8) if bits == 8 else given)
    edges = torch.arange(BAGS + 1) * BAG_ROWS
    return lambda _, indices, __: op(indices, edges)


def in_turn(call, inputs):
    cycle = itertools.cycle(inputs)
    return lambda: call(*next(cycle))


def bags(options, folder):
    inputs = [(torch.randint(TABLE_ROWS, (BAGS * BAG_ROWS,)), torch.arange(BAGS) * BAG_ROWS) for _ in range(INDEX_SETS)]
    arrays = [[x.numpy() for x in call] for call in inputs]
    for width in options.width:
        for precision, table, pools in poolers(torch.rand(TABLE_ROWS, width).sub_(0.5)):
            first = next(iter(pools.values()))
            model = Wrapped(lambda m, *given, pool=first: pool(m.table, *given), table=table)
            path = saved(torch.export.export(model, inputs[0]), folder)
            for threads in options.threads:
                torch.set_num_threads(threads)
                ours = in_turn(delegate_sdk.load(path, threads=threads).run, arrays)
                peers = [(name, in_turn(partial(pool, table), inputs)) for name, pool in pools.items()]
                for _ in inputs:
                    result = ours()
                    for name, call in peers:
                        np.testing.assert_allclose(result, call(), atol=2e-2 if name == "fbgemm_gpu" else 1e-4)
                report(f"bags, {precision}, width {width}", threads, ours, peers, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["recurrent", "bags"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2][: os.cpu_count()])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16], help="of the LSTM")
    parser.add_argument("--width", type=int, nargs="+", default=[64, 128], help="of the table")
    parser.add_argument("--turns", type=int, default=4, help="that each runtime gets")
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, leave out time that others took")
    options = parser.parse_args()
    if options.only != "bags" and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        parser.error("the LSTM's peer is missing: pip install onnx onnxruntime, or give --only bags")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    print("| layer | threads | ours, ms | peer, ms | peer | speed-up |\n| --- | --- | --- | --- | --- | --- |")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for contest in (recurrent, bags):
            if options.only in (None, contest.__name__):
                contest(options, Path(folder))


if __name__ == "__main__":
    main()
