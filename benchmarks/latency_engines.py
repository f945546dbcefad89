"""Loads a row's files into each engine, and times them."""

import json
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
from deployment import BACKENDS, peak_rate
from executorch.extension.pybindings import portable_lib
from latency_files import reason
from turns import OURS, repeat_for, take_turns

import delegate_sdk

TURN_SECONDS = 0.15
Feed = dict[str, np.ndarray]
Call = Callable[[], Any]


def on_ours(path: Path, feed: Feed, threads: int) -> Call:
    return partial(delegate_sdk.load(path, threads=threads).run, *feed.values())


def on_executorch(path: Path, feed: Feed, threads: int) -> Call:
    portable_lib._unsafe_reset_threadpool(threads)  # the process has one pool, so no earlier module may run after this
    return partial(portable_lib._load_for_executorch(str(path)).forward, [*map(torch.from_numpy, feed.values())])


def on_onnxruntime(path: Path, feed: Feed, threads: int) -> Call:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return partial(onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"]).run, None, feed)


def on_openvino(path: Path, feed: Feed, threads: int) -> Call:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # else it computes in bfloat16 where the CPU can
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread, which the other engines share
        "ENABLE_HYPER_THREADING": True,  # else it takes one thread where two virtual cores are one real core
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return partial(request.infer, feed, share_inputs=True, share_outputs=True)


# How each peer loads a file, and the files that it tries. Its figure is that of the fastest.
PEERS = {
    "ExecuTorch": (on_executorch, ["xnnpack.pte"]),
    "ONNX Runtime": (on_onnxruntime, ["plain.onnx", "fused.onnx"]),
    "OpenVINO": (on_openvino, ["plain.onnx", "nncf.xml"]),
}
peak_of = cache(peak_rate)


def snr(result: Any, expected: np.ndarray) -> float:
    """In decibels. An exact result counts as 200, since JSON has no infinity."""
    got = np.asarray(result if isinstance(result, np.ndarray) else result[0], np.float64).reshape(expected.shape)
    return float(-10 * np.log10(np.square(got - expected).sum() / np.square(expected, dtype=np.float64).sum() + 1e-20))


def one_run(folder: Path, threads: int, rounds: int, failures: dict[str, str]) -> dict[tuple[str, str], Any]:
    """Seconds and SNR, by engine and file. All are loaded anew, since where weights land in memory affects the time."""
    made = json.loads((folder / "facts.json").read_text())["files"]
    feed, expected = dict(np.load(folder / "inputs.npz")), np.load(folder / "expected.npy")
    calls = {(OURS, "ours.dlg"): on_ours(folder / "ours.dlg", feed, threads)}
    for peer, (load, files) in PEERS.items():
        for file in filter(made.__contains__, files):
            if made[file]:
                failures[f"{peer} ({file})"] = made[file]
                continue
            try:
                call = load(folder / file, feed, threads)
                call()
                calls[peer, file] = call
            except Exception as error:
                failures[f"{peer} ({file})"] = reason(error)
    times = take_turns({key: partial(repeat_for, call, TURN_SECONDS) for key, call in calls.items()}, rounds)
    return {key: (times[key], snr(call(), expected)) for key, call in calls.items()}


def measure(row: str, folder: Path, thread_counts: list[int], runs: int, rounds: int) -> list[dict[str, Any]]:
    """A record for each number of threads."""
    delegate_sdk.lower(torch.export.load(folder / "program.pt2"), BACKENDS, strict=True).save(folder / "ours.dlg")
    operations, records = json.loads((folder / "facts.json").read_text())["operations"], []
    for threads in thread_counts:
        failures: dict[str, str] = {}
        found = [one_run(folder, threads, rounds, failures) for _ in range(runs)]
        tried = []
        for engine, file in found[0]:
            times, decibels = zip(*(run[engine, file] for run in found), strict=True)
            tried.append(
                {
                    "engine": engine,
                    "file": file,
                    "seconds": statistics.median(times),
                    "runs": times,
                    "snr": min(decibels),
                }
            )
        share = operations / tried[0]["seconds"] / threads / peak_of(not row.endswith(":fp32"))
        records.append({"row": row, "threads": threads, "tried": tried, "failures": failures, "share_of_peak": share})
    return records
