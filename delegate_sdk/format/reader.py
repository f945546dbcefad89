"""Files to programs: checksums, then structure, then meaning, so that backends can trust what they are given."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError, FormatError, GraphError, InputError
from delegate_sdk.flat.decoder import Watcher, decode
from delegate_sdk.format.constants import ConstantReader
from delegate_sdk.format.container import Contents, read_file
from delegate_sdk.format.graph_reader import GraphReader, named
from delegate_sdk.format.layout import PAYLOAD, PROGRAM
from delegate_sdk.format.limits import DEFAULT_LIMITS, LoadLimits, check_arena, check_limit, check_limits
from delegate_sdk.format.meaning import check_graph, check_method
from delegate_sdk.format.parts import ControlStep, Declined, Method, Step, Variant
from delegate_sdk.format.paths import checked_path
from delegate_sdk.format.program import Program
from delegate_sdk.hooks.answers import ROUNDINGS, Payload
from delegate_sdk.hooks.executable import in_place_updates
from delegate_sdk.ir import Array, Expr, Graph, Value, dims
from delegate_sdk.ir.deferred import Deferred
from delegate_sdk.ir.formulas import Derived
from delegate_sdk.ir.signature import Guard, Signature, Tree
from delegate_sdk.ir.types import require

# What an index out of range raises, or a type rule that is given nonsense.
_MALFORMED = (GraphError, InputError, LookupError, ArithmeticError, TypeError, ValueError, AttributeError)


def read_program(
    path: str | os.PathLike[str],
    *,
    check_weights: bool = True,
    limits: LoadLimits = DEFAULT_LIMITS,
    defer: bool = False,
) -> Program:
    """With `defer`, the graph of a step that has a library is read only if something looks at it.

    The library checks its own payload, and reading a graph takes about as long as packing its weights.
    """
    path = checked_path(path)
    check_limits(limits)
    if not isinstance(check_weights, bool):  # a None that stands for "the default" must not skip the check
        raise DelegateError(f"check_weights must be True or False, not {check_weights!r:.60}")
    with _refusing(path):
        return _Reader(path, read_file(path, check_weights), limits, defer).program()


@contextlib.contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise FormatError(f"{path} is malformed ({error!s:.500}); lower the model again") from error
    except RecursionError:
        raise FormatError(f"{path} nests deeper than Python can follow; lower the model again") from None
    except MemoryError:
        raise FormatError(f"there is not enough memory to read {path}; free some, or use a larger machine") from None


class _Limited(Watcher):
    """For all the buffers of one file, whose nodes count towards one limit."""

    def __init__(self, limits: LoadLimits) -> None:
        self._limits, self.nesting, self._nodes = limits, limits.nesting, 0

    def too_deep(self, depth: int) -> None:
        check_limit(self._limits, "nesting", depth, "the depth of the file's tables")

    def count(self, table: str, count: int) -> None:
        if table == "Node":
            self._nodes += count
            check_limit(self._limits, "nodes", self._nodes, "the file's nodes")


class _Reader:
    def __init__(self, path: str, contents: Contents, limits: LoadLimits, defer: bool) -> None:
        self._path, self._contents, self._limits, self._watcher = path, contents, limits, _Limited(limits)
        # Limits of the user's own are held against every graph at once. A node takes more than 8 bytes.
        self._defer = defer and limits == DEFAULT_LIMITS and len(contents.table) < 8 * limits.nodes
        self._root = decode(contents.table, PROGRAM, self._watcher)
        self._constants = ConstantReader(self._root.constants, contents.data, limits)
        self._graphs = GraphReader(self._constants, limits)

    def program(self) -> Program:
        values = self._edges(self._root.state)[0].outputs
        require(all(value.is_constant for value in values), "a state has no initial value")
        state = _by_name((value.name, value.data) for value in values)
        methods = _by_name((table.name, self._method(table, state)) for table in self._root.methods)
        require(methods, "it has no methods")
        attachments = {name: blob.tobytes() for name, blob in self._blobs(self._root.attachments).items()}
        contents = self._contents
        return Program(methods, state, contents.release_pages, contents.is_mapped, attachments, contents.version)

    def _blobs(self, tables: Sequence[Any]) -> dict[str, Array]:
        return _by_name((blob.name, self._constants.blob(blob.constant)) for blob in tables)

    def _guards(self, tables: Sequence[Any]) -> tuple[Guard, ...]:
        return tuple(Guard(self._graphs.literal(guard.condition), guard.text) for guard in tables)

    def _edges(self, table: Any) -> tuple[Graph, list[Value]]:
        require(not table.nodes, "there are nodes outside any step")
        return self._graphs.graph(table)

    def _method(self, table: Any, state: dict[str, Array]) -> Method:
        self._graphs = GraphReader(self._constants, self._limits)  # a name has other bounds in another method
        listed = [(self._symbol(each.size), each.formula) for each in table.dimensions]
        _by_name((size.name, size) for size, _ in listed)
        self._measured = {size.name: size for size, formula in listed if formula is None}
        signature = Signature(
            arguments=self._tree(table.arguments),
            positional=table.positional,
            result=self._tree(table.result),
            reads=table.reads,
            writes=table.writes,
            mutates=table.mutates,
            guards=self._guards(table.guards),
            cautions=self._guards(table.cautions),
            derived=tuple(Derived(size, self._graphs.literal(formula)) for size, formula in listed if formula),
        )
        method = Method(signature, tuple(self._edges(table.inputs)[0].inputs), (*map(self._variant, table.variants),))
        check_method(method, state, self._graphs.symbols)
        for variant in method.variants:  # a dimension that is not yet known counts as its lower bound
            check_arena(variant, variant.sizes, self._limits)
        return method

    def _symbol(self, table: Any) -> dims.Symbol:
        size = self._graphs.literal(table)
        if not isinstance(size, Expr) or not (symbol := dims.as_symbol(size)):
            raise GraphError("a dimension has no name")
        return symbol

    def _tree(self, table: Any) -> Tree:
        keys, value = self._graphs.literal(table.keys), self._graphs.literal(table.value)
        return Tree(table.kind, tuple(map(self._tree, table.children)), keys, value)

    def _variant(self, table: Any) -> Variant:
        edges, values = self._edges(table.values)
        return Variant(
            inputs=tuple(edges.inputs),
            outputs=edges.outputs,
            steps=tuple(self._step(step, values) for step in table.steps),
            declined=tuple(Declined(d.node, d.op, d.backend, d.reason, d.line) for d in table.declined),
            sizes=named(table.size_names, table.size_values),
        )

    def _step(self, table: Any, values: Sequence[Value]) -> Step | ControlStep:
        inputs, outputs = (tuple(values[i] for i in slots) for slots in (table.inputs, table.outputs))
        require(bool(table.payload) != bool(table.control), "a step needs a payload or a control, and not both")
        if not (control := table.control):
            return self._call(table, inputs, outputs)
        kind: Any = list(PROGRAM.enums["ControlKind"])[control.kind]
        bodies, defines = tuple(map(self._variant, control.bodies)), tuple(self._measured[n] for n in control.defines)
        return ControlStep(kind, inputs, outputs, bodies, control.carried, control.scanned, defines)

    def _call(self, table: Any, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> Step:
        graphs, defers = self._graphs, self._defer and table.native
        stored = decode(table.payload, PAYLOAD, self._watcher, {("Payload", "graph")} if defers else ())
        graph = Graph() if defers else _step_graph(graphs, stored)
        payload = Payload(
            stored.data, blobs=self._blobs(stored.blobs), target=stored.target, keep_graph=not stored.opaque
        )
        require(len(table.updates) in (0, len(outputs)), "a step's updates do not fit its outputs")
        require(not table.rounding or table.rounding in ROUNDINGS, "a step names an unknown rounding")
        updates = {output: operand for output, operand in enumerate(table.updates) if operand != -1}
        step = Step(
            *(table.backend or None, graph, inputs, outputs, payload, table.ops, table.backend_version, table.package),
            native=table.native,
            updates=updates if self._contents.version > 1 else in_place_updates(graph),
            arithmetic=table.arithmetic and graphs.literal(table.arithmetic),
            dimensions=table.dimensions,
            rounding=table.rounding or None,
        )

        def read_later() -> Graph:
            with _refusing(self._path):
                check_graph(step, whole := _step_graph(graphs, decode(table.payload, PAYLOAD, self._watcher)))
                return whole

        return dataclasses.replace(step, graph=Deferred(read_later)) if defers else step


def _step_graph(graphs: GraphReader, payload: Any) -> Graph:
    graph, _ = graphs.graph(payload.graph)
    if not payload.opaque:
        graph.verify()
    return graph


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    listed = list(pairs)
    return named([name for name, _ in listed], [item for _, item in listed])
