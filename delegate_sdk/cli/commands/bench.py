"""Measure a .dlg file's latency and, with --profile, the time of each op inside its delegates.

Without input files, it runs on seeded noise.
"""

import argparse
import json
from typing import Any

from delegate_sdk.cli import Report, flags, text
from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.limits import check_arena
from delegate_sdk.format.parts import Method
from delegate_sdk.format.reader import read_program
from delegate_sdk.format.replacing import replacing
from delegate_sdk.ir import Array
from delegate_sdk.progress import stage
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.tools import calls, timing
from delegate_sdk.tools.files import check_output
from delegate_sdk.tools.sizes import check_sizes, choose_sizes, completed

EXAMPLE = "delegate bench model.dlg --threads 2 --profile --trace trace.json"
_PROFILED_RUNS, _NODES_SHOWN = 20, 10


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_call(parser)
    flags.add_reference(parser)
    flags.add_check_weights(parser)
    flags.add_sizes(parser)
    add = parser.add_argument
    add("--runs", type=flags.positive, metavar="N", help="timed calls (default: two seconds' worth, at least 10)")
    add("--warmup", type=flags.positive, default=3, metavar="N", help="calls before those (default: 3)")
    add("--profile", action="store_true", help="also time each op, in separate calls")
    add("--trace", metavar="FILE", help="write the profile as JSON for ui.perfetto.dev; implies --profile")


def run(arguments: argparse.Namespace) -> Report:
    if arguments.trace:
        check_output(arguments.trace, flags.files_read(arguments))
    limits = flags.limits(arguments)
    with stage(f"reading {arguments.model}"):
        program = read_program(arguments.model, check_weights=arguments.check_weights, limits=limits)
    name = calls.choose_method(program, arguments.method)
    inputs = _inputs(arguments, program.methods[name])

    def loader() -> StepLoader:
        return flags.loader(arguments, program)

    slots = calls.input_slots(program.methods[name])
    report: dict[str, Any] = {
        "method": name,
        "threads": loader().threads,
        "inputs": [
            {"name": slot.name, "dtype": array.dtype.name, "shape": list(array.shape)}
            for slot, array in zip(slots, inputs, strict=True)
        ],
        "generated_inputs": not arguments.inputs,
    }
    with stage(f"timing {name}"):
        report |= timing.measure(
            program, name, inputs, loader(), limits, arguments.seed, arguments.runs, arguments.warmup
        )
        runs = min(report["runs"], _PROFILED_RUNS)
        report["devices"] = timing.device_ms(program, name, inputs, loader(), limits, arguments.seed, runs)
    parts = [_latency(report)]
    if arguments.profile or arguments.trace:
        with stage(f"profiling {name}"):
            profiled = timing.profile(program, name, inputs, loader(), limits, arguments.seed, runs, arguments.warmup)
        described = program.describe()["steps"]
        report["profile"] = _placed(timing.summarize(profiled), described)
        parts += _profile(report["profile"])
    if arguments.trace:
        with replacing(arguments.trace) as file:
            file.write(json.dumps(timing.trace(name, profiled, described)).encode())
        parts.append(f"wrote {arguments.trace}; open it at ui.perfetto.dev")
        if any(call.others for call in profiled):
            text.note(f"the trace leaves out a call's steps in bodies after the first {timing.TRACED_STEPS} runs")
    return Report(report, "\n\n".join(parts))


def _inputs(arguments: argparse.Namespace, method: Method) -> list[Array]:
    if arguments.inputs and arguments.size:
        raise DelegateError("input files have their own sizes; give either them or --size")
    if arguments.inputs:
        return flags.inputs(arguments, method)
    given = dict(arguments.size)
    check_sizes([method], given)
    variant = next((v for v in method.variants if all(v.sizes.get(k, n) == n for k, n in given.items())), None)
    if variant is None:
        buckets = "; ".join(text.assignments(dict(variant.sizes)) for variant in method.variants)
        raise InputError(f"the file was lowered for these sizes only: {buckets}. Give one of them with --size")
    sizes, problem = choose_sizes(method, variant, given)
    if problem:
        failure = f"cannot run with {text.assignments(given)}" if given else "found no sizes to run with"
        raise InputError(f"{failure}: {problem}; set {', '.join(sizes)} with --size NAME=SIZE, or give input files")
    if chosen := {name: size for name, size in sizes.items() if name not in given}:
        text.note(f"timing with {text.assignments(chosen)}; --size NAME=SIZE sets other sizes")
    if variant.has_control:
        text.note("the model's branches, loops or sizes follow its data; give input files to time typical work")
    check_arena(variant, completed(method, sizes), flags.limits(arguments))  # before the inputs are made
    return calls.example_inputs(method, sizes)


def _placed(profile: dict[str, Any], described: list[dict[str, Any]]) -> dict[str, Any]:
    """With the bodies that hold each step, and the steps of the same variant that never ran."""
    for entry in profile["steps"]:
        entry["within"] = described[entry["step"]]["within"]
    ran = {entry["step"] for entry in profile["steps"]}
    owners = [(described[number]["method"], described[number]["sizes"]) for number in ran]
    idle = [(n, step) for n, step in enumerate(described) if n not in ran and (step["method"], step["sizes"]) in owners]
    return profile | {"not_reached": [{"step": n, "backend": s["backend"], "within": s["within"]} for n, s in idle]}


def _latency(report: dict[str, Any]) -> str:
    shapes = ", ".join(f"{entry['name']}: {text.tensor(entry)}" for entry in report["inputs"])
    latency = report["latency_ms"]
    return "\n".join(
        [
            f"{report['method']}({shapes}){', on generated inputs' if report['generated_inputs'] else ''}",
            f"{text.plural(report['runs'], 'call')} on {text.plural(report['threads'], 'thread')}; loading took "
            f"{text.duration(report['load_ms'])}, and the first call {text.duration(report['first_call_ms'])}",
            text.table([f">{key}" for key in latency], [[*map(text.duration, latency.values())]]),
            *(
                f"{backend} reports {text.duration(times['device_ms'])} on its device; "
                f"with its link or simulator, its steps took {text.duration(times['step_ms'])}"
                for backend, times in report["devices"].items()
            ),
        ]
    )


def _profile(profile: dict[str, Any]) -> list[str]:
    def table(entries: list[dict[str, Any]], columns: dict[str, str]) -> str:
        def cells(entry: dict[str, Any]) -> list[object]:
            shown = entry | {"within": "".join(entry.get("within", [])[-1:])}
            shown["runs_per_call"] = f"{entry.get('runs_per_call', 0):.10g}"
            return [*(shown[key] for key in columns), text.duration(entry["ms"]), text.share(entry["share"])]

        return text.table((*columns.values(), ">time", ">share"), [*map(cells, entries)])

    has_bodies = bool(profile["not_reached"]) or any(entry["within"] for entry in profile["steps"])
    runs = {"runs_per_call": ">runs"} if has_bodies else {}
    slowest = [entry for entry in profile["nodes"] if entry["op"] != timing.BETWEEN_OPS][:_NODES_SHOWN]
    by_op = table(profile["ops"], {"backend": "runs on", "op": "op", "count": ">nodes"})
    by_node = table(slowest, {"step": ">step", "node": "node", "op": "op", **runs})
    parts = [f"Mean of {text.plural(profile['runs'], 'profiled call')}:\n{by_op}", f"Slowest nodes:\n{by_node}"]
    if has_bodies:
        by_step = table(profile["steps"], {"step": ">step", "backend": "runs on", "within": "in", **runs})
        lines = ["Steps, each summed over its runs in a call:", by_step, *text.not_reached(profile["not_reached"])]
        parts.append("\n".join(lines))
    return parts
