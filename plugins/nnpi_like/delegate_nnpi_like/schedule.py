"""Groups nodes into tasks, and gives each task to the core on which the cost model starts it soonest."""

from collections.abc import Sequence
from typing import NamedTuple

from delegate_nnpi_like.layout import Layout
from delegate_nnpi_like.options import CORE
from delegate_sdk.ir import Node

_LAUNCH_NS, _SYNC_NS = round(CORE.launch_seconds * 1e9), round(CORE.sync_seconds * 1e9)


class Task(NamedTuple):
    """Nodes that run through on one core. Lists of tasks are in the running order of their last nodes."""

    nodes: tuple[Node, ...]
    core: int
    start_ns: int
    end_ns: int

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def ops(self) -> str:
        return "+".join(label for node in self.nodes for label in node.op.labels)


def make_schedule(layout: Layout, cores: int) -> list[Task]:
    graph = layout.graph
    chains: dict[Node, tuple[Node, ...]] = {}  # by last node
    for node in graph.nodes:
        if node not in layout.views:
            feeders = (v.producer for v in node.inputs if graph.sole_user(v) and v.producer in chains)
            previous = next(feeders, None) if node.op.elementwise else None
            chains[node] = (*chains.pop(previous), node) if previous and len(previous.outputs) == 1 else (node,)
    tasks = [Task(nodes, 0, 0, _LAUNCH_NS + round(sum(map(CORE.seconds, nodes)) * 1e9)) for nodes in chains.values()]
    return assign(layout, tasks, cores)


def dependencies(layout: Layout, tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, the indices of those whose results it reads."""
    owner = {node: index for index, task in enumerate(tasks) for node in task.nodes}
    return [
        {owner[worker] for node in task.nodes for value in node.inputs for worker in layout.workers(value)} - {index}
        for index, task in enumerate(tasks)
    ]


def assign(layout: Layout, tasks: Sequence[Task], cores: int) -> list[Task]:
    """The same tasks and durations on this many cores. The chip launches them in order, one at a time."""
    placed: list[Task] = []
    free, launch = [0] * cores, 0
    for task, needs in zip(tasks, dependencies(layout, tasks), strict=True):
        before = [placed[index] for index in needs]
        start, core = min(
            (max(launch, free[core], *(t.end_ns + _SYNC_NS * (t.core != core) for t in before)), core)
            for core in range(cores)
        )
        free[core], launch = start + task.end_ns - task.start_ns, start + _LAUNCH_NS
        placed.append(Task(task.nodes, core, start, free[core]))
    return placed
