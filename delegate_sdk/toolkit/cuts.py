"""A minimum cut, for choosing between two layouts."""

import collections
from collections.abc import Hashable, Iterable

SOURCE, SINK = "source", "sink"


def source_side(edges: Iterable[tuple[Hashable, Hashable, float]]) -> set[Hashable]:
    """The smallest set around SOURCE whose outgoing edges cost the least. Edges are (from, to, cost)."""
    room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for start, end, cost in edges:
        room[start][end] += cost
    while True:
        before: dict[Hashable, Hashable] = {SOURCE: SOURCE}
        ends, pending = [], collections.deque[Hashable]([SOURCE])
        while pending:
            for near, left in room[at := pending.popleft()].items():
                if left > 0 and near == SINK:
                    ends.append(at)
                elif left > 0 and near not in before:
                    before[near] = at
                    pending.append(near)
        if not ends:
            return set(before)
        for end in ends:  # one search serves many paths, so a long network takes few
            path: list[tuple[Hashable, Hashable]] = [(end, SINK)]
            while path[-1][0] != SOURCE:
                path.append((before[path[-1][0]], path[-1][0]))
            flow = min(room[a][b] for a, b in path)
            for a, b in path:
                room[a][b] -= flow
                room[b][a] += flow
