"""The rows of latency.py, and the ratios, means and tables that come from its records.

A record is one row on one number of threads. Its "tried" lists each engine's seconds and SNR with each of its files.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from turns import OURS, markdown, threads_named

Record = dict[str, Any]
ENGINES = (OURS, "ExecuTorch", "ONNX Runtime", "OpenVINO")
OVERHEAD = "overhead"  # the cost of a call, whose large ratio would flatter a mean
SETS = {
    "main": [
        *("resnet18:fp32", "resnet18:static", "mobilenet_v2:fp32", "mobilenet_v2:static"),
        *("minilm:fp32", "minilm:dynamic", "ranking_mlp:static"),
    ],
    "other": [
        *("vit:fp32", "vit:dynamic", "whisper_encoder:fp32", "whisper_encoder:dynamic"),
        *("gated_mobilenet:fp32", "gated_mobilenet:static", "unet:fp32", "unet:static"),
    ],
    OVERHEAD: ["tiny_linear:dynamic"],
}
ROWS = [row for rows in SETS.values() for row in rows]
# Above the first, results differ only in float32's order of summation. The second is twice the noise.
ENOUGH_DB, SLACK_DB = 83, 3


def chosen_rows(names: list[str]) -> list[str]:
    """Each name is a set, a model or a row. No names means all rows."""
    chosen: set[str] = set()
    for name in names or SETS:
        rows = SETS.get(name) or [row for row in ROWS if name in (row, row.partition(":")[0])]
        if not rows:
            raise ValueError(f"no row is named {name!r}; give a set ({', '.join(SETS)}) or some of {', '.join(ROWS)}")
        chosen.update(rows)
    return [row for row in ROWS if row in chosen]


def fastest(record: Record) -> dict[str, Record]:
    """Each engine's entry with its fastest file."""
    return {entry["engine"]: entry for entry in sorted(record["tried"], key=lambda entry: -entry["seconds"])}


def ratio(record: Record) -> float:
    """The fastest peer's time over ours."""
    peers = [entry["seconds"] for entry in record["tried"] if entry["engine"] != OURS]
    if not peers:
        raise ValueError(f"no peer ran {record['row']}, so it has no ratio: {record['failures']}")
    return min(peers) / fastest(record)[OURS]["seconds"]


def less_accurate(record: Record) -> bool:
    """Than ExecuTorch, which runs our graph; or, if it failed, than every peer."""
    snrs = {engine: entry["snr"] for engine, entry in fastest(record).items()}
    ours = snrs.pop(OURS)
    return not ours >= min(snrs.get("ExecuTorch", min(snrs.values())), ENOUGH_DB) - SLACK_DB  # true of NaN too


def groups(records: list[Record]) -> Iterator[tuple[str, int, list[Record]]]:
    """By set, and then by number of threads."""
    for name, rows in SETS.items():
        members = [record for record in records if record["row"] in rows]
        for threads in sorted({record["threads"] for record in members}):
            yield name, threads, [record for record in members if record["threads"] == threads]


def heading(name: str, threads: int, records: list[Record]) -> str:
    if name == OVERHEAD:
        return f"The cost of a call, {threads_named(threads)}, in no mean:"
    mean = statistics.geometric_mean(map(ratio, records))
    part = f" over {len(records)} of its {len(SETS[name])} rows" if len(records) < len(SETS[name]) else ""
    return f"The {name} set, {threads_named(threads)}, geometric mean {mean:.2f}{part}:"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 + (seconds < 1e-3) + (seconds < 1e-4)}f}"


def cells(record: Record, show: Callable[[Record], str]) -> list[str]:
    best = fastest(record)
    return [record["row"], *(show(best[engine]) if engine in best else "failed" for engine in ENGINES)]


def report(records: list[Record]) -> str:
    parts = []
    for name, threads, members in groups(records):
        lines = [
            [*cells(r, lambda entry: milliseconds(entry["seconds"])), f"{ratio(r):.2f}", f"{r['share_of_peak']:.0%}"]
            for r in members
        ]
        parts += [heading(name, threads, members), markdown(["Row", *ENGINES, "ratio", "share of peak"], lines)]
    fewest = min(record["threads"] for record in records)
    lines = [cells(r, lambda entry: f"{entry['snr']:.1f}") for r in records if r["threads"] == fewest]
    parts += ["Signal-to-noise ratio against the float model, in dB:", markdown(["Row", *ENGINES], lines)]
    notes = [f"{r['row']}: {who} failed. {why}" for r in records for who, why in r["failures"].items()]
    notes += [f"{r['row']}: OURS IS LESS ACCURATE, by over {SLACK_DB} dB." for r in records if less_accurate(r)]
    return "\n\n".join([*parts, *dict.fromkeys(notes)])
