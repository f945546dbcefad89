"""`compare`'s report as text."""

import math
from collections.abc import Iterator
from typing import Any

from delegate_sdk.cli import text
from delegate_sdk.tools.outline import NOUNS

_PARTINGS = {
    "measure": "is {ours} here, and {theirs} in {baseline}",
    "cond": "has the condition {ours} here, and {theirs} in {baseline}",
    "while": "makes {ours} iterations here, and {theirs} in {baseline}",
    "scan": "has {ours} rows here, and {theirs} in {baseline}",
}


def as_text(report: dict[str, Any]) -> str:
    return "\n".join([_table(report), "", *_remarks(report), *_verdict(report)])


def _decibels(snr: float | None) -> str:
    return "-" if snr is None else "exact" if snr == math.inf else f"{snr:.1f} dB"


def _iteration(counts: list[int]) -> str:
    return "/".join(map(str, counts))


def _table(report: dict[str, Any]) -> str:
    ratios = {"snr_db": ">SNR"} if report["against"] else {"snr_db": ">own SNR", "accumulated_snr_db": ">accumulated"}
    looped = any(layer["iteration"] for layer in report["layers"])
    rows = [
        (
            "" if layer["step"] is None else layer["step"],
            layer["node"],
            layer["op"],
            *((layer.get("runs", ""), _iteration(layer.get("iteration", []))) if looped else ()),
            f"{layer['max_error']:.3g}",
            *(_decibels(layer[key]) for key in ratios),
            "WRONG" if layer["wrong"] else "",
        )
        for layer in (*report["layers"], *report.get("outputs", ()))
    ]
    repeats = (">runs", ">worst iteration") if looped else ()
    return text.table((">step", "layer", "op", *repeats, ">max error", *ratios.values(), ""), rows)


def _remarks(report: dict[str, Any]) -> Iterator[str]:
    baseline = report["against"] or "the reference runtime"
    for entry in report["edges_only"]:
        unchecked = entry["step"] in report.get("unchecked_steps", ())
        outcome = "was not checked (try --against)" if unchecked else "was compared at its edges only"
        yield f"Step {entry['step']} ({entry['backend']}) {outcome}: {entry['reason']}."
    yield from text.not_reached(report["not_reached"])
    for entry in report["differences"]:
        outcomes = {side: str(entry[side]).lower() for side in ("ours", "theirs")}
        parting = _PARTINGS[entry["kind"]].format(baseline=baseline, **outcomes)
        when = f", in iteration {_iteration(entry['iteration'])}" if entry["iteration"] else ""
        again = f" (and differs {text.plural(entry['times'] - 1, 'more time')})" if entry["times"] > 1 else ""
        yield f"The {NOUNS[entry['kind']]} {entry['name']} {parting}{when}{again}."
    for row in report.get("outputs", ()):
        if row["shape"] != row["baseline_shape"]:
            yield f"So {row['node']} has the shape {row['shape']} here, and {row['baseline_shape']} there."
    if report.get("unmatched"):
        yield f"Left out, with no counterpart in {baseline}: {text.plural(report['unmatched'], 'value')}."
    if report["seed"] is not None:
        yield f"Both sides drew their random numbers with --seed {report['seed']}. PyTorch's own would not match them."
    if report["baseline_failure"]:
        yield f"On {baseline} alone, the call fails: {report['baseline_failure']}"
    if report["failure"]:
        yield f"The call failed before its end: {report['failure']}"


def _verdict(report: dict[str, Any]) -> Iterator[str]:
    limit = f"the limit of {report['min_snr_db']:g} dB" if report["against"] else "the backend's tolerance"
    if (first := report["first_wrong"]) is None:
        dips = sum(layer["snr_db"] < report["min_snr_db"] for layer in report["layers"]) if report["against"] else 0
        healed = f"No layer is wrong. In {text.plural(dips, 'layer')} the signal dips below {limit}, and recovers."
        yield healed if dips else f"Every layer compared is within {limit}."
        return
    where = "" if first["step"] is None else f", step {first['step']}, on {first['backend'] or 'the host'}"
    since = f", from iteration {_iteration(counts)}" if (counts := first.get("first_wrong_iteration")) else ""
    yield f"The first wrong layer, by {limit}, is {first['node']} ({first['op']}{where}){since}."
    if first["line"]:
        yield f"  at {first['line']}"
