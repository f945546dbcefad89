"""Each core's schedule as a FlatBuffer, and the checks that it fits the graph beside it."""

import itertools
import struct
from collections.abc import Sequence

import flatbuffers

from delegate_nnpi_like import schedule_generated as fb
from delegate_nnpi_like.layout import Layout
from delegate_nnpi_like.options import MAX_CORES
from delegate_nnpi_like.schedule import Task
from delegate_sdk import FormatError
from delegate_sdk.ir import Graph

VERSION = 1
_IDENTIFIER = b"NNPI"


def write_schedule(graph: Graph, tasks: Sequence[Task], cores: int) -> bytes:
    index = {node: i for i, node in enumerate(graph.nodes)}
    lists = [fb.CoreT([]) for _ in range(cores)]
    for task in tasks:
        lists[task.core].tasks.append(fb.TaskT([index[node] for node in task.nodes], task.start_ns, task.end_ns))
    builder = flatbuffers.Builder()
    builder.Finish(fb.ScheduleT(VERSION, len(index), lists).Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"the nnpi_like schedule is damaged: {problem}; lower the model again, or use reference=True")


def _parse(data: bytes, node_count: int) -> list[tuple[int, list[int], int, int]]:
    """(core, node indices, start, end) for each task. FlatBuffers has no verifier in Python."""
    _require(data[4:8] == _IDENTIFIER, "it lacks its identifier")
    root = fb.Schedule.GetRootAs(data)
    if root.Version() > VERSION:
        raise FormatError(f"the nnpi_like schedule has version {root.Version()}; upgrade delegate-nnpi-like to run it")
    _require(root.NodeCount() == node_count, f"it is for {root.NodeCount()} nodes, and the graph has {node_count}")
    _require(0 < root.CoresLength() <= MAX_CORES, f"it has {root.CoresLength()} cores")
    found: list[tuple[int, list[int], int, int]] = []
    unlisted = node_count  # bounds the work, even if tasks share one long vector
    for number in range(root.CoresLength()):
        core = root.Cores(number)
        for task in map(core.Tasks, range(core.TasksLength())):
            _require(0 < task.NodesLength() <= unlisted, "its counts are wrong")
            unlisted -= task.NodesLength()
            found.append((number, task.NodesAsNumpy().tolist(), task.StartNs(), task.EndNs()))
    return found


def read_schedule(layout: Layout, data: bytes) -> list[Task]:
    """Tasks that are sure to compute every value once, and never to wait for each other in a circle."""
    graph, nodes = layout.graph, layout.graph.nodes
    _require(graph.is_static, "its graph has dynamic shapes")
    try:
        entries = _parse(bytes(data), len(nodes))
    except (struct.error, ValueError, TypeError, IndexError) as error:
        entries = []
        _require(False, f"it cannot be parsed ({error})")
    work = [index for index, node in enumerate(nodes) if node not in layout.views]
    listed = sorted(index for _, indices, _, _ in entries for index in indices)
    _require(listed == work, "it does not list each of the graph's working nodes once")
    for (core, first, _, _), (next_core, second, _, _) in itertools.pairwise(entries):
        _require(core != next_core or first[-1] < second[-1], f"core {core}'s tasks are out of order")
    tasks = []
    for core, indices, start, end in sorted(entries, key=lambda entry: entry[1][-1]):
        chain = tuple(nodes[index] for index in indices)
        linked = all(len(a.outputs) == 1 and graph.sole_user(a.output) is b for a, b in itertools.pairwise(chain))
        _require(linked, f"the task at {chain[0].name} is not a chain")
        _require(start <= end, f"the task at {chain[0].name} ends before it starts")
        tasks.append(Task(chain, core, start, end))
    return tasks
