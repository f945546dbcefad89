"""Measures the inputs of layers on the calibration.

All calls go through the graph together, a layer at a time. So the model runs once, and yet only one layer's statistics
are held. A call that needs state which the one before has not written yet makes that one run ahead.
"""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx.node import map_arg

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.calibration import NOT_FINITE, Calls, running_call
from delegate_sdk.frontend.quantization.draft import Draft, dtype_of


def second_moments(draft: Draft, watched: Collection[Any], calibration: Calls) -> Iterator[tuple[Any, Any, int]]:
    """Each watched node, with `x.T @ x` over all the rows that it holds in any call, and their number."""
    calls = _Calls(draft, watched, list(calibration))
    for node in sorted(watched, key=calls.places.__getitem__):
        for index in range(len(calls.values)):
            calls.advance(index, node)
        moments, count = calls.totals.pop(node)
        if not moments.isfinite().all():
            raise DelegateError(NOT_FINITE)
        yield node, moments, count


class _Calls:
    def __init__(self, draft: Draft, watched: Collection[Any], calls: list[list[Any]]) -> None:
        self._draft, self._watched, self._updates = draft, watched, draft.updates()
        self._states: dict[Any, list[Any]] = {}  # by the node that updates them
        for state, update in self._updates.items():
            self._states.setdefault(update, []).append(state)
        # Inputs and state come just before their first reader. Weights are fetched by each reader, and never held.
        nodes = (x for node in draft.graph.nodes if node.op != "placeholder" for x in (*node.all_input_nodes, node))
        self._steps = [x for x in dict.fromkeys(nodes) if draft.stored(x) is None or x in watched or x in self._states]
        self.places = {node: place for place, node in enumerate(self._steps)}
        self._last_readers = {x: node for node in self._steps if node.op != "output" for x in node.all_input_nodes}
        self.values = [dict(zip(draft.user_inputs, leaves, strict=True)) for leaves in calls]
        self._done = [0] * len(calls)  # steps
        self.totals: dict[Any, tuple[Any, int]] = {}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def advance(self, index: int, last: Any) -> None:
        """Runs a call up to and including a node."""
        values = self.values[index]
        for node in self._steps[self._done[index] : self.places[last] + 1]:
            if index and node in self._updates:
                self.advance(index - 1, self._updates[node])
            with running_call(index):
                value = values[node] = values[node] if node in values else self._compute(node, values)
            if node in self._watched:
                rows = value.reshape(-1, value.shape[-1]).float()
                moments, count = self.totals.get(node) or (rows.new_zeros(rows.shape[1], rows.shape[1]), 0)
                self.totals[node] = moments.addmm_(rows.t(), rows), count + len(rows)
            for state in self._states.get(node, ()) if index + 1 < len(self.values) else ():
                self.values[index + 1][state] = torch.empty_like(self._initial(state)).copy_(value)
            for x in (*node.all_input_nodes, node):
                if self._last_readers.get(x, node) is node:
                    values.pop(x, None)
            self._done[index] += 1

    def _compute(self, node: Any, values: dict[Any, Any]) -> Any:
        if node.op == "placeholder":
            return self._initial(node)
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._draft.module)
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda x: values[x] if x in values else self._draft.stored(x).to(dtype_of(x))
        )
        return node.target(*args, **kwargs)

    def _initial(self, placeholder: Any) -> Any:
        return self._draft.tensors[self._draft.inputs[placeholder.name].target]
