"""Times a recommender's dense tower on nnpi_like's threads and on PyTorch, beside the cost model's prediction."""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from delegate_nnpi_like import perfetto_trace, simulated_timeline
from matplotlib import rc_context
from matplotlib.figure import Figure

import delegate_sdk
from delegate_sdk.hooks import Span

WIDTHS, BATCH = (512, 1024, 1024, 512, 256, 1), 64
CORES = range(1, 13)
CALLS_PER_ROUND = 10


def ranking_mlp() -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    layers = [layer for a, b in itertools.pairwise(WIDTHS) for layer in (torch.nn.Linear(a, b), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1]).eval().requires_grad_(False), torch.randn(BATCH, WIDTHS[0])


def race(calls: Mapping[object, Callable[[], object]], rounds: int) -> dict[object, float]:
    """Median milliseconds. The contestants take turns, so that a change in the machine's speed hits all alike."""
    times: dict[object, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        call()  # refills the caches
        for _ in range(CALLS_PER_ROUND):
            start = time.perf_counter()
            call()
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def length_ms(spans: Sequence[Span]) -> float:
    return max(span.end_ns for span in spans) / 1e6


def draw(timelines: Mapping[int, Sequence[Span]], measured: Mapping[int, float], path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle("ranking_mlp, static int8, on nnpi_like: simulated by the cost model")
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3))
    totals = left.subplots()
    totals.plot(list(timelines), [*map(length_ms, timelines.values())], "o-", label="simulated")
    if measured:
        totals.plot(list(measured), list(measured.values()), "D", label="measured on threads")
        text = f"2 cores: simulated {length_ms(timelines[2]):.2f} ms,\nmeasured {measured[2]:.2f} ms"
        totals.annotate(text, (2, measured[2]), (12, 0), textcoords="offset points")
    totals.set(xlabel="cores", ylabel="ms a call", xticks=list(timelines), ylim=(0, None))
    totals.legend()
    shown = (1, 2, 4, 12)
    lanes = right.subplots(len(shown), sharex=True, height_ratios=[cores + 1 for cores in shown])
    for axes, cores in zip(lanes, shown, strict=True):
        layers = list(dict.fromkeys(span.node.split("/")[0] for span in timelines[cores]))
        for span in timelines[cores]:
            color = f"C{layers.index(span.node.split('/')[0])}"
            axes.barh(span.thread, (span.end_ns - span.start_ns) / 1e6, left=span.start_ns / 1e6, color=color)
        axes.set(yticks=[], ylim=(cores - 0.4, -0.6))
        axes.set_ylabel(f"{cores} core{'s' * (cores > 1)}", rotation=0, ha="right", va="center")
    lanes[-1].set_xlabel("simulated ms; a row for each core, a colour for each layer")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nnpi_like"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="0 only simulates")
    parser.add_argument("--figures", type=Path, help="a folder for the plot and the Perfetto trace")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, x = ranking_mlp()
    exported = {"fp32": torch.export.export(model, (x,))}
    exported["int8"] = delegate_sdk.quantize(exported["fp32"], "static", [(x,)])

    @functools.cache
    def program(precision: str, cores: int) -> delegate_sdk.Program:
        return delegate_sdk.lower(exported[precision], ["nnpi_like"], {"nnpi_like": {"cores": cores}}, strict=True)

    times: dict[object, float] = {}
    if arguments.rounds:
        calls: dict[object, Callable[[], object]] = {"torch": functools.partial(model, x)}
        rows = list(itertools.product(("int8", "fp32"), (2, 12)))
        with tempfile.TemporaryDirectory() as folder:
            for precision, cores in rows:
                path = Path(folder) / f"{precision}-{cores}.dlg"
                program(precision, cores).save(path)
                want = delegate_sdk.load(path, reference=True).run(x)
                for threads in (1, 2):
                    call = functools.partial(delegate_sdk.load(path, threads=threads).run, x.numpy())
                    np.testing.assert_allclose(call(), want, rtol=0, atol=0 if precision == "int8" else 1e-6)
                    calls[precision, cores, threads] = call
            with torch.inference_mode():
                times = race(calls, arguments.rounds)
        print(f"PyTorch, float32, one thread: {times['torch']:.2f} ms\n")
        print("| model | `cores` | 1 thread | 2 threads | speed-up | 1 thread / PyTorch | simulated on `cores` |")
        print("| --- " * 7 + "|")
        for precision, cores in rows:
            one, two = times[precision, cores, 1], times[precision, cores, 2]
            simulated = length_ms(simulated_timeline(program(precision, cores)))
            print(
                f"| {precision} | {cores} | {one:.2f} ms | {two:.2f} ms | {one / two:.2f}x "
                f"| {one / times['torch']:.2f} | {simulated:.2f} ms |"
            )
    timelines = {cores: simulated_timeline(program("int8", cores)) for cores in CORES}
    print("\nSimulated ms, int8, by cores:", {cores: round(length_ms(spans), 2) for cores, spans in timelines.items()})
    if folder := arguments.figures:
        folder.mkdir(parents=True, exist_ok=True)
        trace = perfetto_trace({f"cores={cores}": spans for cores, spans in timelines.items()})
        (folder / "nnpi_like_timeline.json").write_text(json.dumps(trace, separators=(",", ":")) + "\n")
        measured = {threads: times["int8", 2, threads] for threads in (1, 2) if times}
        draw(timelines, measured, folder / "nnpi_like_timeline.svg")


if __name__ == "__main__":
    main()
