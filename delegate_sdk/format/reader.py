"""Files to programs: checksums, then structure, then meaning, so that backends can trust what they are given."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError, FormatError, GraphError, InputError
from delegate_sdk.format.constants import ConstantReader
from delegate_sdk.format.container import Contents, read_file
from delegate_sdk.format.decoder import Decoder
from delegate_sdk.format.graph_reader import GraphReader, named
from delegate_sdk.format.limits import DEFAULT_LIMITS, LoadLimits, check_arena, check_limits
from delegate_sdk.format.meaning import check_method
from delegate_sdk.format.program import Declined, Method, Program, Step, Variant, checked_path
from delegate_sdk.hooks.answers import Payload
from delegate_sdk.ir import Array, Graph, Value
from delegate_sdk.ir.signature import Guard, Signature, Tree
from delegate_sdk.ir.types import require

# What an index out of range raises, or a type rule that is given nonsense.
_MALFORMED = (GraphError, InputError, LookupError, ArithmeticError, TypeError, ValueError, AttributeError)


def read_program(
    path: str | os.PathLike[str], *, check_weights: bool = True, limits: LoadLimits = DEFAULT_LIMITS
) -> Program:
    path = checked_path(path)
    check_limits(limits)
    if not isinstance(check_weights, bool):  # a None that stands for "the default" must not skip the check
        raise DelegateError(f"check_weights must be True or False, not {check_weights!r:.60}")
    try:
        return _Reader(read_file(path, check_weights), limits).program()
    except _MALFORMED as error:
        raise FormatError(f"{path} is malformed ({error!s:.500}); lower the model again") from error
    except RecursionError:
        raise FormatError(f"{path} nests deeper than Python can follow; lower the model again") from None
    except MemoryError:
        raise FormatError(f"there is not enough memory to read {path}; free some, or use a larger machine") from None


class _Reader:
    def __init__(self, contents: Contents, limits: LoadLimits) -> None:
        self._contents, self._limits, self._decoder = contents, limits, Decoder(limits)
        self._root = self._decoder.decode(contents.table, "Program", b"DLG1")
        self._constants = ConstantReader(self._root.constants, contents.data, limits)
        self._graphs = GraphReader(self._constants, limits)

    def program(self) -> Program:
        values = self._edges(self._root.state)[0].outputs
        require(all(value.is_constant for value in values), "a state has no initial value")
        state = _by_name((value.name, value.data) for value in values)
        methods = _by_name((table.name, self._method(table, state)) for table in self._root.methods)
        require(methods, "it has no methods")
        return Program(methods, state, self._contents.release_pages)

    def _edges(self, table: Any) -> tuple[Graph, list[Value]]:
        require(not table.nodes, "there are nodes outside any step")
        return self._graphs.graph(table)

    def _method(self, table: Any, state: dict[str, Array]) -> Method:
        self._graphs = GraphReader(self._constants, self._limits)  # a name has other bounds in another method
        signature = Signature(
            arguments=self._tree(table.arguments),
            positional=table.positional,
            result=self._tree(table.result),
            reads=table.reads,
            writes=table.writes,
            mutates=table.mutates,
            guards=tuple(Guard(self._graphs.literal(guard.condition), guard.text) for guard in table.guards),
        )
        method = Method(signature, tuple(self._edges(table.inputs)[0].inputs), (*map(self._variant, table.variants),))
        check_method(method, state, self._graphs.symbols)
        for variant in method.variants:  # a dimension that is not yet known counts as its lower bound
            check_arena(variant, variant.sizes, self._limits)
        return method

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

    def _step(self, table: Any, values: Sequence[Value]) -> Step:
        stored = self._decoder.decode(table.payload, "Payload", b"DLGP")
        graph, _ = self._graphs.graph(stored.graph)
        if not stored.opaque:
            graph.verify()
        blobs = _by_name((blob.name, self._constants.blob(blob.constant)) for blob in stored.blobs)
        payload = Payload(stored.data, blobs=blobs, target=stored.target, keep_graph=not stored.opaque)
        inputs, outputs = (tuple(values[i] for i in slots) for slots in (table.inputs, table.outputs))
        backend = table.backend or None
        return Step(backend, graph, inputs, outputs, payload, table.ops, table.backend_version, table.package)


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    listed = list(pairs)
    return named([name for name, _ in listed], [item for _, item in listed])
