"""FlatBuffers to programs. Every graph is verified, so that backends can trust its types."""

import functools
import os
import struct
import typing
from typing import Any

import numpy as np

from delegate_sdk.errors import FormatError, GraphError
from delegate_sdk.format import program_generated as fb
from delegate_sdk.format.constants import ConstantReader
from delegate_sdk.format.container import read_file
from delegate_sdk.format.limits import DEFAULT_LIMITS, LoadLimits
from delegate_sdk.format.program import Declined, Method, Program, Step, Variant, check_path
from delegate_sdk.hooks.answers import Payload
from delegate_sdk.hooks.options import conforms
from delegate_sdk.ir import Dim, Graph, Node, Op, Quantization, Source, TensorType, Value, dims
from delegate_sdk.ir.signature import Guard, Signature, Tree
from delegate_sdk.ir.types import DTYPES, FLOAT32, INT32, require
from delegate_sdk.ops import OPS

Kind = fb.LiteralKind


def read_program(path: str | os.PathLike[str], *, check_weights: bool = True, limits: LoadLimits = DEFAULT_LIMITS) -> Program:
    check_path(path)
    table, data = read_file(path)
    try:
        root = fb.ProgramT.InitFromPackedBuf(table)
        reader = _Reader(ConstantReader(_items(root.constants), data))
        state = {value.name: value.data for value in reader.graph(root.state)[0].outputs}
        return Program({_text(method.name): reader.method(method) for method in _items(root.methods)}, state)
    except (GraphError, struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"{path} is malformed ({error}); lower the model again") from error


def _items(vector: Any) -> list[Any]:
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else vector


def _text(stored: bytes | str | None) -> str:
    return stored.decode() if isinstance(stored, bytes) else stored or ""


def _texts(vector: Any) -> tuple[str, ...]:
    return tuple(map(_text, _items(vector)))


_attribute_types: Any = functools.cache(typing.get_type_hints)


class _Reader:
    def __init__(self, constants: ConstantReader) -> None:
        self.constants = constants

    def method(self, table: Any) -> Method:
        signature = Signature(
            arguments=self.tree(table.arguments),
            positional=table.positional,
            result=self.tree(table.result),
            reads=_texts(table.reads),
            writes=_texts(table.writes),
            mutates=tuple(_items(table.mutates)),
            guards=tuple(Guard(self.literal(guard.condition), _text(guard.text)) for guard in _items(table.guards)),
        )
        inputs = tuple(self.graph(table.inputs)[0].inputs)
        return Method(signature, inputs, tuple(map(self.variant, _items(table.variants))))

    def tree(self, table: Any) -> Tree:
        kind: Any = _text(table.kind)
        return Tree(
            kind, tuple(map(self.tree, _items(table.children))), self.literal(table.keys), self.literal(table.value)
        )

    def variant(self, table: Any) -> Variant:
        edges, values = self.graph(table.values)
        return Variant(
            inputs=tuple(edges.inputs),
            outputs=edges.outputs,
            steps=tuple(self.step(step, values) for step in _items(table.steps)),
            declined=tuple(
                Declined(*_texts([d.node, d.op, d.backend, d.reason, d.line])) for d in _items(table.declined)
            ),
            sizes=dict(zip(_texts(table.sizeNames), _items(table.sizeValues), strict=True)),
        )

    def step(self, table: Any, values: list[Value]) -> Step:
        stored = fb.PayloadT.InitFromPackedBuf(table.payload.tobytes())
        graph, _ = self.graph(stored.graph)
        if not stored.opaque:
            graph.verify()
        payload = Payload(
            b"" if stored.data is None else stored.data.tobytes(),
            blobs={_text(blob.name): self.constants.stored(blob.constant) for blob in _items(stored.blobs)},
            target=_text(stored.target),
            keep_graph=not stored.opaque,
        )
        inputs, outputs = (tuple(values[i] for i in _items(slots)) for slots in (table.inputs, table.outputs))
        for outer, inner in ((inputs, graph.inputs), (outputs, graph.outputs)):
            require([v.type for v in outer] == [v.type for v in inner], "a step's values do not match its payload's")
        backend, version, package = _texts([table.backend, table.backendVersion, table.package])
        return Step(backend or None, graph, inputs, outputs, payload, _texts(table.ops), version, package)

    def graph(self, table: Any) -> tuple[Graph, list[Value]]:
        types, ops, lines = (
            [*map(self.type, _items(table.types))],
            [*map(self.op, _items(table.ops))],
            _texts(table.lines),
        )
        values = [self.value(value, types[value.type]) for value in _items(table.values)]
        graph = Graph()
        graph.inputs = [values[i] for i in _items(table.inputs)]
        for position, node in enumerate(_items(table.nodes)):
            inputs, outputs = ([values[i] for i in _items(slots)] for slots in (node.inputs, node.outputs))
            sources = tuple(map(Source, _texts(node.sourceNames), (lines[i] for i in _items(node.sourceLines))))
            graph.insert(Node(ops[node.op], inputs, outputs, sources, position))
        graph.outputs = [values[i] for i in _items(table.outputs)]
        return graph, values

    def value(self, table: Any, type_: TensorType) -> Value:
        storage = (
            None if table.constant < 0 else self.constants.storage(table.constant, type_.dtype, type_.static_shape)
        )
        return Value(_text(table.name), type_, storage)

    def type(self, table: Any) -> TensorType:
        quant = self.quantization(table.quantization) if table.quantization else None
        type_ = TensorType(DTYPES[_text(table.dtype)], self.literal(table.shape), quant)
        type_.check()
        return type_

    def quantization(self, table: Any) -> Quantization:
        shape = tuple(_items(table.shape))
        scale = self.constants.array(table.scale, FLOAT32, shape) if shape else table.onlyScale
        zero_point = table.onlyZeroPoint if table.uniform else self.constants.array(table.zeroPoint, INT32, shape)
        quant = Quantization(scale, zero_point, table.qmin, table.qmax)
        if not shape:
            quant.reciprocal = table.reciprocal
        return quant

    def op(self, table: Any) -> Op:
        name = _text(table.name)
        definition = OPS.get(name)
        attributes = dict(
            zip(_texts(table.attributeNames), map(self.literal, _items(table.attributeValues)), strict=True)
        )
        if definition is None or table.version != definition.version or attributes.keys() - definition.fields:
            raise FormatError(
                f"the file uses {name} version {table.version} with attributes {list(attributes)}, "
                "which this delegate_sdk does not know; upgrade it"
            )
        for field, value in attributes.items():
            require(conforms(value, _attribute_types(definition)[field]), f"{name} cannot have {field}={value!r}")
        return definition(**attributes)

    def literal(self, table: Any) -> Any:
        ints, items = _items(table.ints), tuple(map(self.literal, _items(table.items)))
        match table.kind:
            case Kind.Nothing:
                return None
            case Kind.Bool | Kind.Int:
                return bool(ints[0]) if table.kind == Kind.Bool else ints[0]
            case Kind.Float:
                return float(table.floats[0])
            case Kind.Text | Kind.DType:
                return _text(table.text) if table.kind == Kind.Text else DTYPES[_text(table.text)]
            case Kind.Ints | Kind.Tuple:
                return tuple(ints) if table.kind == Kind.Ints else items
            case Kind.Symbol:
                return dims.symbol(_text(table.text), *ints)
            case Kind.Call:
                return dims.apply(_text(table.text), *items)
            case Kind.Sum:
                total: Dim = 0
                for factor, atoms in zip(ints, items, strict=True):
                    total = total + factor * dims.product(atoms)
                return total
            case Kind.Graph:
                return self.graph(table.graph)[0]
        raise GraphError(f"unknown literal kind {table.kind}")
