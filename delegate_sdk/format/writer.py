"""Programs to FlatBuffers. The same program always gives the same bytes."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import xxhash

from delegate_sdk.errors import DelegateError, FormatError
from delegate_sdk.flat.definitions import Definitions
from delegate_sdk.flat.encoder import encode
from delegate_sdk.format.constant_writer import ConstantWriter
from delegate_sdk.format.container import HEADER_SIZE, aligned, header
from delegate_sdk.format.layout import PAYLOAD, PROGRAM, Kind
from delegate_sdk.format.parts import ControlStep, Method, Parts, Step, Variant
from delegate_sdk.format.paths import checked_path
from delegate_sdk.format.replacing import replacing
from delegate_sdk.ir import Expr, Graph, Node, Op, Quantization, TensorType, Value, dims
from delegate_sdk.ir.signature import Guard, Tree
from delegate_sdk.ir.types import UINT8
from delegate_sdk.ops import OPS


def write_program(program: Parts, path: str | os.PathLike[str], attachments: Mapping[str, bytes]) -> None:
    path = checked_path(path)
    _check_attachments(attachments)
    writer = _Writer()
    methods = [writer.method(name, method) for name, method in program.methods.items()]
    state = [Value(name, TensorType(array.dtype, array.shape), array) for name, array in program.state.items()]
    state_table = writer.graph(state, [], [], state)
    attached = writer.blobs(attachments) or None
    root = {"constants": writer.constants.table, "state": state_table, "methods": methods, "attachments": attached}
    _write_file(path, _finish(root, PROGRAM), writer.constants.data())


def _check_attachments(attachments: object) -> None:
    if not isinstance(attachments, Mapping):
        raise DelegateError(f"attachments must be a dict from names to bytes, not {attachments!r:.60}")
    for name, contents in attachments.items():
        if not isinstance(name, str) or not name or "\0" in name or not isinstance(contents, bytes | bytearray):
            raise DelegateError(f"the attachment {name!r:.60} must have a name, and bytes; encode text, or read a file")


def _write_file(path: str | os.PathLike[str], table: bytes, data: Iterable[bytes | memoryview]) -> None:
    table = table.ljust(aligned(len(table)), b"\0")
    with replacing(path) as file:
        file.write(bytes(HEADER_SIZE))
        file.write(table)
        size, checksum = 0, xxhash.xxh3_64()
        for piece in data:
            size += file.write(piece)
            checksum.update(piece)
        file.seek(0)
        file.write(header(table, size, checksum.intdigest()))


def _finish(root: Any, definitions: Definitions) -> bytes:
    try:
        return encode(root, definitions)
    except UnicodeEncodeError as error:
        raise FormatError(
            f"the text {error.object!a:.80} is not valid Unicode and cannot be saved; change it"
        ) from None
    except flatbuffers.builder.BuilderSizeError:
        raise FormatError("over 2 GiB of payload data cannot be saved; a backend puts that in Payload.blobs") from None


def _number(items: Iterable[Hashable]) -> dict[Any, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}


class _Writer:
    def __init__(self) -> None:
        self.constants = ConstantWriter()

    def method(self, name: str, method: Method) -> Any:
        signature = method.signature
        return {
            "name": name,
            "inputs": self.graph(method.inputs, [], method.inputs, []),
            "arguments": self.tree(signature.arguments),
            "positional": signature.positional,
            "result": self.tree(signature.result),
            "reads": signature.reads,
            "writes": signature.writes,
            "mutates": signature.mutates,
            "guards": [*map(self.guard, signature.guards)],
            "cautions": [*map(self.guard, signature.cautions)] or None,
            "variants": [self.variant(variant) for variant in method.variants],
            "dimensions": self.dimensions(method) or None,
        }

    def dimensions(self, method: Method) -> list[Any]:
        controls = (step for variant in method.variants for step in variant.walk() if isinstance(step, ControlStep))
        measured = dict.fromkeys(size for step in controls for size in step.defines)
        return [
            *({"size": self.literal(size), "formula": self.literal(how)} for size, how in method.signature.derived),
            *({"size": self.literal(size)} for size in measured),
        ]

    def guard(self, guard: Guard) -> Any:
        return {"condition": self.literal(guard.condition), "text": guard.text}

    def tree(self, tree: Tree) -> Any:
        return {
            "kind": tree.kind,
            "children": [*map(self.tree, tree.children)],
            "keys": self.literal(tree.keys),
            "value": self.literal(tree.value),
        }

    def variant(self, variant: Variant) -> Any:
        edges = (value for step in variant.steps for value in (*step.inputs, *step.outputs))
        slots = _number([*variant.inputs, *edges, *variant.outputs])
        return {
            "size_names": list(variant.sizes),
            "size_values": list(variant.sizes.values()),
            "values": self.graph(list(slots), [], variant.inputs, variant.outputs),
            "steps": [self.step(step, slots) for step in variant.steps],
            "declined": [*map(vars, variant.declined)],
        }

    def step(self, step: Step | ControlStep, slots: dict[Value, int]) -> Any:
        edges = {"inputs": [slots[value] for value in step.inputs], "outputs": [slots[value] for value in step.outputs]}
        return edges | (self.call(step) if isinstance(step, Step) else {"control": self.control(step)})

    def control(self, step: ControlStep) -> Any:
        return {
            "kind": step.kind,
            "bodies": [*map(self.variant, step.bodies)],
            "carried": step.carried,
            "scanned": step.scanned,
            "defines": [size.name for size in step.defines],
        }

    def call(self, step: Step) -> Any:
        payload = {
            "graph": self.whole(step.graph),
            "opaque": not step.payload.keep_graph,
            "data": step.payload.data,
            "blobs": self.blobs(step.payload.blobs),
            "target": step.payload.target,
        }
        return {
            "backend": step.backend,
            "backend_version": step.backend_version,
            "package": step.package,
            "ops": step.ops,
            "payload": _finish(payload, PAYLOAD),
            "native": step.native,
            "updates": [step.updates.get(i, -1) for i in range(len(step.outputs))] if step.updates else None,
            "arithmetic": None if step.arithmetic is None else self.literal(step.arithmetic),
            "dimensions": step.dimensions or None,
            "rounding": step.rounding,
        }

    def blobs(self, blobs: Mapping[str, Any]) -> Any:
        return [{"name": name, "constant": self.blob(blob)} for name, blob in blobs.items()]

    def blob(self, blob: Any) -> int:
        array = np.asarray(blob) if isinstance(blob, np.ndarray) else np.frombuffer(blob, UINT8)
        if not array.dtype.isnative:  # a weight's bytes would be swapped; a blob's are the chip's
            array = array.view(array.dtype.newbyteorder("="))
        return self.constants.add(array, raw=True)

    def whole(self, graph: Graph) -> Any:
        return self.graph([*dict.fromkeys((*graph.values, *graph.outputs))], graph.nodes, graph.inputs, graph.outputs)

    def graph(
        self, values: Sequence[Value], nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Any:
        index, types, ops = _number(values), _number(v.type for v in values), _number(node.op for node in nodes)
        lines = _number(source.line for node in nodes for source in node.sources)
        return {
            "types": [self.type(type_) for type_ in types],
            "ops": [self.op(op) for op in ops],
            "lines": list(lines),
            "values": [
                {
                    "name": v.name,
                    "type": types[v.type],
                    "constant": -1 if v.storage is None else self.constants.add(v.storage, v.quant),
                }
                for v in values
            ],
            "nodes": [
                {
                    "op": ops[node.op],
                    "inputs": [index[value] for value in node.inputs],
                    "outputs": [index[value] for value in node.outputs],
                    "source_names": [source.name for source in node.sources],
                    "source_lines": [lines[source.line] for source in node.sources],
                }
                for node in nodes
            ],
            "inputs": [index[value] for value in inputs],
            "outputs": [index[value] for value in outputs],
        }

    def type(self, type_: TensorType) -> Any:
        return {
            "dtype": type_.dtype.name,
            "shape": self.literal(type_.shape),
            "quantization": type_.quant and self.quantization(type_.quant),
        }

    def quantization(self, quant: Quantization) -> Any:
        first = int(quant.zero_point.flat[0]) if quant.zero_point.size else 0
        table: dict[str, Any] = {
            "uniform": bool((quant.zero_point == first).all()),
            "qmin": quant.qmin,
            "qmax": quant.qmax,
        }
        if table["uniform"]:
            table["only_zero_point"] = first
        else:
            table["zero_point"] = self.constants.add(quant.zero_point)
        if quant.per_tensor:
            table["only_scale"], table["reciprocal"] = float(quant.scale), quant.reciprocal
        else:
            with np.errstate(all="ignore"):
                halves = quant.scale.astype(np.float16)
            table["half_scale"] = exact = np.array_equal(halves, quant.scale)
            table["shape"], table["scale"] = quant.scale.shape, self.constants.add(halves if exact else quant.scale)
        return table

    def op(self, op: Op) -> Any:
        if OPS.get(op.name) is not type(op):
            raise FormatError(f"{op.name} is not a core op, so no reader could run it; give it a body with ops.fuse")
        return {
            "name": op.name,
            "version": op.version,
            "attribute_names": op.fields,
            "attribute_values": [*map(self.literal, op.attributes.values())],
        }

    def literal(self, value: Any) -> Any:
        match value.item() if isinstance(value, np.generic) else value:
            case None:
                return {"kind": Kind.Nothing}
            case int(number) if not -(2**63) <= number < 2**63:
                raise FormatError(f"the integer {number} needs more than 64 bits and cannot be saved; make it a float")
            case bool(number) | int(number):
                return {"kind": Kind.Bool if isinstance(number, bool) else Kind.Int, "ints": [number]}
            case float(real):
                return {"kind": Kind.Float, "floats": [real]}
            case str(text):
                return {"kind": Kind.Text, "text": text}
            case np.dtype():
                return {"kind": Kind.DType, "text": value.name}
            case dims.Symbol(name, low, high):
                return {"kind": Kind.Symbol, "ints": [low] if high is None else [low, high], "text": name}
            case dims.Call(function, left, right):
                return {"kind": Kind.Call, "text": function, "items": [self.literal(left), self.literal(right)]}
            case Expr():
                factors = [self.literal(factor)["ints"][0] for factor in value.terms.values()]
                return {"kind": Kind.Sum, "ints": factors, "items": [*map(self.literal, value.terms)]}
            case tuple() | list() if all(type(item) is int and abs(item) < 2**63 for item in value):
                return {"kind": Kind.Ints, "ints": value}
            case tuple() | list():
                return {"kind": Kind.Tuple, "items": [*map(self.literal, value)]}
            case Graph():
                return {"kind": Kind.Graph, "graph": self.whole(value)}
        raise FormatError(f"{value!r} cannot be saved; attributes are numbers, strings, dtypes and tuples of them")
