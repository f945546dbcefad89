"""Measure a .dlg file's latency and, with --profile, the time of each op inside its delegates.

Without input files, it runs on seeded noise.
"""

import argparse
import json
from typing import Any

from delegate_sdk.cli import Report, flags, text
from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.limits import check_arena
from delegate_sdk.format.program import Method
from delegate_sdk.format.reader import read_program
from delegate_sdk.format.replacing import replacing
from delegate_sdk.ir import Array
from delegate_sdk.progress import stage
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.tools import calls, timing
from delegate_sdk.tools.files import check_output
from delegate_sdk.tools.sizes import check_sizes, choose_sizes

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
        report |= timing.measure(program, name, inputs, loader(), limits, arguments.runs, arguments.warmup)
    parts = [_latency(report)]
    if arguments.profile or arguments.trace:
        with stage(f"profiling {name}"):
            runs = min(report["runs"], _PROFILED_RUNS)
            profiled = timing.profile(program, name, inputs, loader(), limits, runs, arguments.warmup)
        report["profile"] = timing.summarize(profiled)
        parts += _profile(report["profile"])
    if arguments.trace:
        with replacing(arguments.trace) as file:
            file.write(json.dumps(timing.trace(name, profiled)).encode())
        parts.append(f"wrote {arguments.trace}; open it at ui.perfetto.dev")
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
    check_arena(variant, sizes, flags.limits(arguments))  # before the inputs are made
    return calls.example_inputs(method, sizes)


def _latency(report: dict[str, Any]) -> str:
    shapes = ", ".join(f"{entry['name']}: {text.tensor(entry)}" for entry in report["inputs"])
    latency = report["latency_ms"]
    return "\n".join(
        [
            f"{report['method']}({shapes}){', on generated inputs' if report['generated_inputs'] else ''}",
            f"{text.plural(report['runs'], 'call')} on {text.plural(report['threads'], 'thread')}; loading took "
            f"{text.duration(report['load_ms'])}, and the first call {text.duration(report['first_call_ms'])}",
            text.table([f">{key}" for key in latency], [[*map(text.duration, latency.values())]]),
        ]
    )


def _profile(profile: dict[str, Any]) -> list[str]:
    def rows(entries: list[dict[str, Any]], *keys: str) -> list[list[object]]:
        return [
            [*(entry[k] for k in keys), text.duration(entry["ms"]), text.share(entry["share"])] for entry in entries
        ]

    by_op = text.table(("runs on", "op", ">nodes", ">time", ">share"), rows(profile["ops"], "backend", "op", "count"))
    slowest = [entry for entry in profile["nodes"] if entry["op"] != timing.BETWEEN_OPS][:_NODES_SHOWN]
    by_node = text.table((">step", "node", "op", ">time", ">share"), rows(slowest, "step", "node", "op"))
    return [f"Mean of {text.plural(profile['runs'], 'profiled call')}:\n{by_op}", f"Slowest nodes:\n{by_node}"]
