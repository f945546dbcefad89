"""Groups claimed nodes into few regions that form no cycle and fit the backend's limits."""

from collections.abc import Collection, Iterator, Sequence

from delegate_sdk.hooks import Limits
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_sdk.ir.order import awaited, definers
from delegate_sdk.lowering.target import arithmetic, estimate

_GROWING = ("dequantize", "dequantize_dynamic", "expand")


def levels(graph: Graph, members: Collection[Node]) -> dict[Node, int]:
    """For each node, the most times that any path to it leaves `members`.

    No path joins two members of one level through an outsider, and no fewer groups have that property.
    """
    level: dict[Node, int] = {}
    defined_by = definers(graph.nodes)
    for node in graph.nodes:
        producers = awaited(node, defined_by)
        level[node] = max((level[p] + (p in members and node not in members) for p in producers), default=0)
    return level


def regions(graph: Graph, claimed: Collection[Node], limits: Limits) -> list[tuple[list[Node], Decline | None]]:
    """Each region's nodes in running order, and why it cannot be taken, if it cannot."""
    groups: dict[int, list[Node]] = {}
    placed = levels(graph, claimed)
    for node in reversed(graph.nodes):
        # These make a tensor larger, so they go with their first user, and the small one crosses the edge.
        if node in claimed and node.op.name in _GROWING and not graph.is_output(node.output):
            users = node.output.users
            if users and all(user in claimed for user in users):
                placed[node] = min(placed[user] for user in users)
    for node, level in placed.items():
        if node in claimed:
            groups.setdefault(level, []).append(node)
    found = []
    for level in sorted(groups):
        for region in _cut(groups[level], limits):
            problem = region.excess(limits)
            found.append((region.nodes, too_small(region.nodes, limits) if problem is None else problem))
    return found


def too_small(nodes: Sequence[Node], limits: Limits) -> Decline | None:
    if limits.min_arithmetic and (work := arithmetic(nodes)) < limits.min_arithmetic:
        return Decline(f"its region has {work} operations, and {limits.min_arithmetic} are worth a call")
    return None


class _Region:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: set[Value] = set()
        self._inputs = self._constant_bytes = 0

    def excess(self, limits: Limits, node: Node | None = None) -> Decline | None:
        """The limit that the region breaks, with `node` added if one is given."""
        inputs, constant_bytes = self._growth(node) if node else (0, 0)
        for used, limit, what in (
            (len(self.nodes) + (node is not None), limits.max_nodes, "nodes"),
            (self._inputs + inputs, limits.max_inputs, "inputs"),
            (self._constant_bytes + constant_bytes, limits.max_constant_bytes, "bytes of constants"),
        ):
            if limit is not None and used > limit:
                return Decline(f"it needs {used} {what}, and a region may have {limit}")
        return None

    def add(self, node: Node) -> None:
        inputs, constant_bytes = self._growth(node)
        self._inputs += inputs
        self._constant_bytes += constant_bytes
        self._known.update(node.inputs, node.outputs)
        self.nodes.append(node)

    def _growth(self, node: Node) -> tuple[int, int]:
        new = set(node.inputs) - self._known
        bodies = [value for body in node.op.attributes.values() if isinstance(body, Graph) for value in body.constants]
        constant_bytes = sum(estimate(value.type.nbytes) for value in (*new, *bodies) if value.is_constant)
        return sum(not value.is_constant for value in new), constant_bytes


def _cut(nodes: list[Node], limits: Limits) -> Iterator[_Region]:
    region = _Region()
    for node in nodes:
        if region.nodes and (region.excess(limits) is not None or region.excess(limits, node) is not None):
            yield region
            region = _Region()
        region.add(node)
    yield region
