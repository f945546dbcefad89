"""The two comparisons, as plain data."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from delegate_sdk.errors import InputError
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Array, Node, Value
from delegate_sdk.ir.types import is_float
from delegate_sdk.ops import interpreter
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.tools.compare.excuses import excused, members
from delegate_sdk.tools.compare.flat import Flat, run_node
from delegate_sdk.tools.compare.matching import counterparts, is_layer
from delegate_sdk.tools.compare.measures import error, real, within
from delegate_sdk.tools.compare.tapping import Call, Observed
from delegate_sdk.tools.explanation import label, source_line
from delegate_sdk.tools.timing import step_numbers

# A code that rounds the other way inside a chain leaves the noise below this, so more noise has no excuse.
_INNER_ROUNDING_DB = 30.0
ROUNDED_SNR_DB, FLOAT_SNR_DB = 12.0, 60.0
# Layers of a sound int8 ResNet-50 dip to 8 dB, and its logits are at 32. So a dip that heals counts only below this.
_RUINED_DB = 6.0


def _rounds(value: Value) -> bool:
    return bool(
        value.quant or value.made_by("quantize_dynamic") or (is_float(value.dtype) and value.dtype.itemsize < 4)
    )


def _visible(seen: Observed) -> Iterator[tuple[Value, Node | None]]:
    if seen.untapped:
        return ((value, None) for value in dict.fromkeys(seen.graph.outputs))
    return ((value, node) for node in seen.graph.nodes for value in node.outputs)


def _row(number: int, seen: Observed, value: Value, node: Node | None) -> dict[str, Any]:
    return {
        "step": number,
        "backend": seen.step.backend,
        "node": value.name,
        "op": label(node) if node else "(whole step)",
        "line": source_line(node) if node else "",
    }


def _edges_only(numbers: Mapping[int, int], call: Call) -> list[dict[str, Any]]:
    return [
        {"step": numbers[id(seen.step)], "backend": seen.step.backend, "reason": seen.untapped}
        for seen in call.steps
        if seen.untapped
    ]


def against_reference(program: Program, call: Call, loader: StepLoader) -> dict[str, Any]:
    """Each layer is judged on the delegate's own operands, so that an error is blamed on the layer that makes it."""
    numbers, flat = step_numbers(program), Flat(call.steps)
    from_the_start, layers = flat.evaluate(), []
    for seen in call.steps:
        if seen.on_reference or not seen.step.payload.keep_graph:
            continue
        tolerance, graph = loader.plugin(seen.step).backend.tolerance, seen.graph
        wanted: dict[Value, Array] = {}
        excuses = functools.lru_cache(1)(functools.partial(excused, values=seen.values, tolerance=tolerance))
        if seen.untapped:
            wanted.update(zip(graph.outputs, interpreter(graph)(*(seen.values[v] for v in graph.inputs)), strict=True))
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
            fine = agrees() or (faint and agrees(excuses(node or graph)[value]))
            twin = flat.twins[value]
            total = error(
                real(got, value.type), real(twin.data if twin.is_constant else from_the_start[twin], value.type)
            )
            layers.append(
                _row(numbers[id(seen.step)], seen, value, node)
                | {**own._asdict(), "accumulated_snr_db": total.snr_db}
                | {"wrong": not fine}
            )
    return {
        "layers": layers,
        "first_wrong": next((layer for layer in layers if layer["wrong"]), None),
        "edges_only": _edges_only(numbers, call),
        "unchecked_steps": [numbers[id(seen.step)] for seen in call.steps if not seen.step.payload.keep_graph],
    }


def _rerun(node: Node, seen: Observed) -> Sequence[Array]:
    try:
        return run_node(node, seen.values)
    except InputError:  # an index that a wrong layer above made; that layer is reported
        return ()


def against_baseline(program: Program, call: Call, baseline: Call, min_snr_db: float | None) -> dict[str, Any]:
    """Errors accumulate from the inputs. With `min_snr_db` None, a limit is chosen to suit the model."""
    numbers, flat = step_numbers(program), Flat(call.steps)
    values = flat.evaluate()
    values |= {flat.twins[v]: array for seen in call.steps for v, array in seen.values.items() if v in flat.twins}
    expected = counterparts(flat, values, Flat(baseline.steps))
    layers, unmatched = dict[Value, dict[str, Any]](), 0
    for seen in call.steps:
        for value, node in _visible(seen):
            if node and not is_layer(node):
                continue
            if flat.twins[value] not in expected:
                unmatched += 1
                continue
            found = error(real(seen.values[value], value.type), expected[flat.twins[value]])
            layers[value] = _row(numbers[id(seen.step)], seen, value, node) | found._asdict()
    outputs: list[dict[str, Any]] = [
        {"step": None, "backend": None, "node": name, "op": "(output)", "line": "", **error(got, want)._asdict()}
        for (name, got), want in zip(call.outputs.items(), baseline.outputs.values(), strict=True)
    ]
    rounded = any(map(_rounds, flat.graph.values)) or any(not seen.step.payload.keep_graph for seen in call.steps)
    limit = min_snr_db if min_snr_db is not None else ROUNDED_SNR_DB if rounded else FLOAT_SNR_DB
    for row in (*layers.values(), *outputs):
        row["wrong"] = not row["snr_db"] >= limit
    if rounded and min_snr_db is None:
        blamed = _upstream(call, [v for v, row in zip(call.results, outputs, strict=True) if row["wrong"]], layers)
        for value, row in layers.items():
            row["wrong"] = row["wrong"] and (value in blamed or not row["snr_db"] >= _RUINED_DB)
    return {
        "layers": list(layers.values()),
        "outputs": outputs,
        "first_wrong": next((row for row in (*layers.values(), *outputs) if row["wrong"]), None),
        "min_snr_db": limit,
        "unmatched": unmatched,
        "edges_only": _edges_only(numbers, call),
    }


def _upstream(call: Call, results: Sequence[Value], layers: Mapping[Value, dict[str, Any]]) -> set[Value]:
    """The values that reach `results` without passing a layer where the signal has recovered."""
    reached = set(results)

    def carries(value: Value) -> bool:
        return value in reached and (value not in layers or layers[value]["wrong"])

    for step, graph, *_ in reversed(call.steps):
        reached |= {inner for outer, inner in zip(step.outputs, graph.outputs, strict=True) if outer in reached}
        links = [(node.outputs, node.inputs) for node in graph.nodes] or [(graph.outputs, tuple(graph.inputs))]
        for made, read in reversed(links):
            if any(map(carries, made)):
                reached.update(read)
        reached |= {outer for outer, inner in zip(step.inputs, graph.inputs, strict=True) if inner in reached}
    return reached
