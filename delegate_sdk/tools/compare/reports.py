"""The two comparisons, as plain data."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from delegate_sdk.errors import InputError
from delegate_sdk.format.description import nested
from delegate_sdk.format.parts import ControlStep, Variant
from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Array, Node, Value
from delegate_sdk.ir.signature import GENERATOR
from delegate_sdk.ir.types import is_float
from delegate_sdk.ops import interpreter
from delegate_sdk.runtime.reference import kernel_of
from delegate_sdk.tools.compare.baseline import Baseline
from delegate_sdk.tools.compare.excuses import excused, members
from delegate_sdk.tools.compare.findings import Findings, Row
from delegate_sdk.tools.compare.flat import Flat, run_node
from delegate_sdk.tools.compare.frames import Frame, Observed
from delegate_sdk.tools.compare.matching import counterparts, is_layer
from delegate_sdk.tools.compare.measures import error, real, within
from delegate_sdk.tools.compare.tapping import Call, Options, Subject, observe, taps

# A code that rounds the other way inside a chain leaves the noise below this, so more noise has no excuse.
_INNER_ROUNDING_DB = 30.0
ROUNDED_SNR_DB, FLOAT_SNR_DB = 12.0, 60.0
# Layers of a sound int8 ResNet-50 dip under 10 dB, with its logits at 33. So a dip that heals counts only below this.
_RUINED_DB = 6.0


def _rounds(value: Value) -> bool:
    return bool(
        value.quant or value.made_by("quantize_dynamic") or (is_float(value.dtype) and value.dtype.itemsize < 4)
    )


def _any_rounds(variant: Variant) -> bool:
    """An opaque step may."""
    nodes = (node for step in variant.calls for node in members(step.graph.nodes))
    rounds = any(_rounds(value) for node in nodes for value in (*node.inputs, *node.outputs))
    return rounds or not all(step.payload.keep_graph for step in variant.calls)


def _visible(seen: Observed) -> Iterator[tuple[Value, Node | None]]:
    if seen.untapped:
        return ((value, None) for value in dict.fromkeys(seen.graph.outputs))
    return ((value, node) for node in seen.graph.nodes for value in node.outputs)


def _closing(subject: Subject, call: Call, baseline: Baseline, rows: Sequence[Row]) -> dict[str, Any]:
    """What both reports end with. A call that failed is reported only if a wrong layer may explain that."""
    first_wrong = min((row for row in rows if row["wrong"]), key=lambda row: row.get("order", math.inf), default=None)
    if call.failure and not first_wrong:
        raise call.failure
    for row in rows:
        row.pop("order", None)
    return {
        "first_wrong": first_wrong,
        "differences": list(baseline.differences.values()),
        "failure": str(call.failure) if call.failure else None,
        "baseline_failure": str(baseline.call.failure) if baseline.call.failure else None,
        "seed": subject.seed if GENERATOR in subject.program.methods[subject.method].signature.reads else None,
    }


def against_reference(subject: Subject, options: Options, baseline: Baseline) -> dict[str, Any]:
    """Each layer is judged on the delegate's own operands, so that an error is blamed on the layer that makes it.

    `baseline` is the same call on the reference runtime.
    """
    findings = Findings(subject.program)

    def judge(frame: Frame) -> None:
        beside = baseline.beside(frame)
        twins = {id(seen.step): seen for seen in beside.steps} if beside else {}
        for seen in frame.steps:
            findings.ran(seen)
            if seen.on_reference or not seen.step.payload.keep_graph:
                continue
            from_the_start = _from_the_start(seen, twins.get(id(seen.step)))
            for value, node, row in _own_errors(seen, subject.loader.plugin(seen.step).backend.tolerance):
                got, want = real(seen.values[value], value.type), from_the_start.get(value)
                total = None if want is None or want.shape != got.shape else error(got, real(want, value.type)).snr_db
                findings.add(frame, seen, value, node, row | {"accumulated_snr_db": total})

    call = observe(subject, options, judge)
    judge(call.frame)
    variant = call.frame.variant
    layers = list(findings.layers(variant).values())
    report = {"layers": layers, **findings.coverage(variant), "unchecked_steps": findings.opaque(variant)}
    return report | _closing(subject, call, baseline, layers)


def _from_the_start(seen: Observed, twin: Observed | None) -> dict[Value, Array]:
    if twin is None:
        return {}
    return {ours: twin.values[theirs] for ours, theirs in zip(taps(seen.graph), taps(twin.graph), strict=True)}


def _own_errors(seen: Observed, tolerance: Tolerance) -> Iterator[tuple[Value, Node | None, Row]]:
    graph, wanted = seen.graph, dict[Value, Array]()
    excuses = functools.lru_cache(1)(functools.partial(excused, values=seen.values, tolerance=tolerance))
    if seen.untapped:
        compute = interpreter(graph, lambda node: kernel_of(node, seen.step.rounding))
        wanted.update(zip(graph.outputs, compute(*(seen.values[v] for v in graph.inputs)), strict=True))
    for value, node in _visible(seen):
        if node and value not in wanted:
            wanted = dict(zip(node.outputs, _rerun(node, seen), strict=False))
        if value not in wanted:
            continue
        got, inside = seen.values[value], members([node] if node else graph.nodes)
        own = error(real(got, value.type), real(wanted[value], value.type))
        agrees = functools.partial(within, got, wanted[value], value, tolerance, max(len(inside), 1))
        rounds = any(_rounds(v) for member in inside for v in member.outputs)
        faint = own.snr_db >= (_INNER_ROUNDING_DB if rounds else FLOAT_SNR_DB)
        fine = own.max_error == 0 or agrees() or (faint and agrees(excuses(node or graph)[value]))
        yield value, node, own._asdict() | {"wrong": not fine}


def _rerun(node: Node, seen: Observed) -> Sequence[Array]:
    try:
        return run_node(node, seen.values, seen.step.rounding)
    except InputError:  # an index that a wrong layer above made; that layer is reported
        return ()


def against_baseline(
    subject: Subject, options: Options, baseline: Baseline, min_snr_db: float | None
) -> dict[str, Any]:
    """Errors accumulate from the inputs. With `min_snr_db` None, a limit is chosen to suit the model."""
    findings, visible = Findings(subject.program), set[Value]()
    # The limit is needed as the call goes, to tell which layer passes it first, so it is found for any frame's variant.
    rounded: dict[int, bool] = {}
    for variant in subject.program.methods[subject.method].variants:
        rounded |= dict.fromkeys((id(item) for item, _ in nested(variant)), _any_rounds(variant))

    def limit(frame: Frame) -> float:
        return min_snr_db if min_snr_db is not None else ROUNDED_SNR_DB if rounded[id(frame.variant)] else FLOAT_SNR_DB

    def measured(frame: Frame, got: Array, want: Array) -> Row:
        found = error(got, want)
        return found._asdict() | {"wrong": not found.snr_db >= limit(frame)}

    def judge(frame: Frame) -> None:
        flat, expected = Flat(frame.steps), {}
        if beside := baseline.beside(frame):
            expected = counterparts(flat, flat.evaluate(), Flat(beside.steps))
        for seen in frame.steps:
            findings.ran(seen)
            for value, node in _visible(seen):
                if node and not is_layer(node):
                    continue
                visible.add(findings.unsized(value))
                if (want := expected.get(flat.twins[value])) is not None:
                    findings.add(frame, seen, value, node, measured(frame, real(seen.values[value], value.type), want))

    call = observe(subject, options, judge)
    judge(call.frame)
    variant = call.frame.variant
    layers = findings.layers(variant)
    outputs: list[Row] = [
        {"step": None, "backend": None, "node": name, "op": "(output)", "line": ""}
        | measured(call.frame, got, want)
        | {"shape": list(got.shape), "baseline_shape": list(want.shape)}
        for (name, got), want in zip(call.outputs.items(), baseline.call.outputs.values(), strict=False)
    ]
    if rounded[id(variant)] and min_snr_db is None:
        blamed = {value for value, row in zip(call.results, outputs, strict=True) if row["wrong"]}
        _add_upstream(variant, blamed, layers)
        for value, row in layers.items():
            row["wrong"] = row["wrong"] and (value in blamed or not row["snr_db"] >= _RUINED_DB)
    report = {"layers": list(layers.values()), "outputs": outputs, "min_snr_db": limit(call.frame)}
    report |= {"unmatched": len(visible - layers.keys()), **findings.coverage(variant)}
    return report | _closing(subject, call, baseline, [*layers.values(), *outputs])


def _add_upstream(variant: Variant, reached: set[Value], layers: Mapping[Value, Row]) -> None:
    """Adds the values that reach those in `reached` without passing a layer where the signal has recovered."""

    def carries(value: Value) -> bool:
        return value in reached and (value not in layers or layers[value]["wrong"])

    for step in reversed(variant.steps):
        if isinstance(step, ControlStep):  # any operand may reach any result
            if not reached.isdisjoint(step.outputs):
                reached.update(step.inputs, *(body.outputs for body in step.bodies))
                for body in step.bodies:
                    _add_upstream(body, reached, layers)
            continue
        graph = step.graph
        reached |= {inner for outer, inner in zip(step.outputs, graph.outputs, strict=True) if outer in reached}
        links = [(node.outputs, node.inputs) for node in graph.nodes] or [(graph.outputs, tuple(graph.inputs))]
        for made, read in reversed(links):
            if any(map(carries, made)):
                reached.update(read)
        reached |= {outer for outer, inner in zip(step.inputs, graph.inputs, strict=True) if inner in reached}
