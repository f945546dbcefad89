"""Each core's schedule as a FlatBuffer, and the checks that it fits the graph beside it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from delegate_nnpi_like.layout import Layout
from delegate_nnpi_like.options import MAX_CORES
from delegate_nnpi_like.schedule import Task
from delegate_sdk import FormatError
from delegate_sdk.hooks import Schema
from delegate_sdk.ir import Graph

VERSION = 1
SCHEMA = Schema(Path(__file__).with_name("schedule.fbs").read_text(encoding="utf-8"))


def write_schedule(graph: Graph, tasks: Sequence[Task], cores: int) -> bytes:
    index = {node: i for i, node in enumerate(graph.nodes)}
    lists: list[list[dict[str, Any]]] = [[] for _ in range(cores)]
    for task in tasks:
        nodes = [index[node] for node in task.nodes]
        lists[task.core].append({"nodes": nodes, "start_ns": task.start_ns, "end_ns": task.end_ns})
    return SCHEMA.write({"version": VERSION, "node_count": len(index), "cores": [{"tasks": own} for own in lists]})


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"the nnpi_like schedule is damaged: {problem}; lower the model again, or use reference=True")


def read_schedule(layout: Layout, data: bytes) -> list[Task]:
    """Tasks that are sure to compute every value once, and never to wait for each other in a circle."""
    graph, nodes = layout.graph, layout.graph.nodes
    _require(graph.is_static, "its graph has dynamic shapes")
    root = SCHEMA.read(data)
    if root.version > VERSION:
        raise FormatError(f"the nnpi_like schedule has version {root.version}; upgrade delegate-nnpi-like to run it")
    _require(root.node_count == len(nodes), f"it is for {root.node_count} nodes, and the graph has {len(nodes)}")
    _require(0 < len(root.cores) <= MAX_CORES, f"it has {len(root.cores)} cores")
    entries = [(core, t.nodes, t.start_ns, t.end_ns) for core, own in enumerate(root.cores) for t in own.tasks]
    _require(all(indices for _, indices, _, _ in entries), "a task is empty")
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
