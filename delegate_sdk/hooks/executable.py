"""The contract between the runtime and a loaded payload."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from delegate_sdk.ir import Array, Graph, TensorType


class Span(NamedTuple):
    """The time that one node took, in nanoseconds from the start of the call."""

    node: str
    op: str
    start_ns: int
    end_ns: int
    thread: int = 0


Run = Callable[[Sequence[Array], Sequence[Array]], None]


class Executable:
    """A loaded payload: the answer to `delegate_load`. Subclasses override `plan`."""

    # Whether plans may run from several threads at once. If not, calls take turns.
    thread_safe = False
    # Whether a plan copes when state is updated in place, that is, when output j is the very array
    # that is input i, for a pair in `in_place_updates(graph)`.
    updates_in_place = False

    def plan(self, graph: Graph) -> Run:
        """Prepares the payload's graph with every size filled in. Called once for each shape.

        Returns run(inputs, outputs), which fills the outputs. All are aligned C-contiguous arrays of the graph's
        types, valid during the call only. Without `keep_graph`, the graph has inputs and outputs but no nodes.
        """
        raise NotImplementedError

    def shortcut(self, run: Run, fallback: Callable[..., Any], single: bool) -> Callable[..., Any] | None:
        """Optionally, a replacement for `session.run` when this plan is the whole model, to save Python's overhead.

        It takes arrays by position, and returns one new array if `single`, else a tuple of them.
        It hands any other call, unchanged, to `fallback`. Sessions neither wait for it nor lock around it,
        so after `close` it must hand every call to `fallback`.
        """
        return None

    def allocate(self, index: int, type_: TensorType) -> Any:
        """Optionally, a device buffer for output `index`, which the plan then gets in place of an array.

        Asked on each call, and only for outputs that go straight to the caller, who receives that object.
        """
        return None

    def profile(self, run: Run, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Span] | None:
        """Optionally, does what `run`, one of this executable's plans, does, and says where the time went."""
        return None

    def device_ns(self, run: Run) -> int | None:
        """Optionally, how long the device itself took for the last call of this plan, without its link or simulator."""
        return None

    def reset(self) -> None:
        """Restores any state that the payload owns.

        Overriding it makes calls take turns, and makes a failed call ask for `session.reset()`.
        """

    def close(self) -> None:
        """Frees threads and memory. Called once, when the session is closed or collected, with no plan running."""


def in_place_updates(graph: Graph) -> dict[int, int]:
    """{output index: input index} for outputs that update an input, when nothing else reads that input."""
    inputs = {value: index for index, value in enumerate(graph.inputs)}
    pairs = {}
    for index, value in enumerate(graph.outputs):
        node = value.producer
        if node is None or not node.op.updates or any(v.quant for v in (value, *node.inputs)):
            continue
        target = node.inputs[0]
        if target in inputs and node.inputs.count(target) == 1 and graph.sole_user(target):
            pairs[index] = inputs[target]
    return pairs
