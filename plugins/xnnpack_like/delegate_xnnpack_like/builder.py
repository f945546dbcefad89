"""Collects the sizes, tensors, blobs and operators of one payload. operators.fbs says what they mean."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.hooks import Payload, Schema
from delegate_sdk.ir import Array, Dim, DType, Graph, Node, Shape, Value
from delegate_sdk.toolkit import size_tree
from delegate_xnnpack_like.options import Options

SCHEMA = Schema("".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.fbs"))))
VERSION = 1
LEAST_TASK = 1 << 14
Table = dict[str, Any]


class Tensor(NamedTuple):
    number: int
    dtype: DType
    shape: Shape
    bounds: tuple[int, int] | None = None  # of zero points, where they are known


class Builder:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.node: Node | None = None
        self._sizes: list[Table] = []
        self._size_numbers: dict[Hashable, int] = {}
        self._tensors: list[Table] = []
        self._operators: list[Table] = []
        self._blobs: dict[int, tuple[int, Array]] = {}  # by id, which keeping the array keeps its own
        self.tensors = {value: self._new(value.dtype, value.shape) for value in graph.inputs}

    def size(self, dim: Dim) -> int:
        if dim not in self._size_numbers:
            self._size_numbers[dim] = self._tree(size_tree(dim))
        return self._size_numbers[dim]

    def _tree(self, tree: Any) -> int:
        if isinstance(tree, tuple):
            return self._size(tree[0], self._tree(tree[1]), self._tree(tree[2]))
        return self._size("dimension", name=tree) if isinstance(tree, str) else self._size("number", tree)

    def _size(self, function: str, left: int = 0, right: int = 0, name: str | None = None) -> int:
        number = self._size_numbers.setdefault((function, left, right, name), len(self._sizes))
        if number == len(self._sizes):
            self._sizes.append({"function": function, "left": left, "right": right, "name": name})
        return number

    def blob(self, array: Array) -> int:
        """The file stores equal bytes once, so a blob that is also one of the graph's constants takes no room."""
        return self._blobs.setdefault(id(array), (len(self._blobs), array))[0]

    def _new(self, dtype: DType, shape: Sequence[Dim], blob: int | None = None) -> Tensor:
        self._tensors.append({"type": dtype.name, "shape": [*map(self.size, shape)], "blob": blob})
        return Tensor(len(self._tensors) - 1, dtype, tuple(shape))

    def tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self.constant(value.data)
        return self.tensors[value]

    def constant(self, data: Any, dtype: Any = None) -> Tensor:
        """Broadcast axes stay broadcast. So do zeros, which the file does not store for the graph."""
        array = np.asarray(data, dtype)
        compact = array[(*(slice(None, None if step else 1) for step in array.strides), ...)]
        if compact.size > 1 and not compact.view(f"u{compact.itemsize}").any():
            compact = np.zeros((), array.dtype)
        whole = compact.shape == array.shape
        stored = self._new(array.dtype, compact.shape, self.blob(array if whole else compact))
        if array.dtype == np.int32 and compact.size:
            stored = stored._replace(bounds=(int(compact.min()), int(compact.max())))
        return stored if whole else self.view("Expand", stored, array.shape)

    def add(self, kind: str, inputs: Sequence[Tensor], dtype: DType, shape: Sequence[Dim], /, **options: Any) -> Tensor:
        return self.add_several(kind, inputs, [(dtype, shape)], **options)[0]

    def add_several(
        self, kind: str, inputs: Sequence[Tensor], types: Sequence[tuple[DType, Sequence[Dim]]], /, **options: Any
    ) -> list[Tensor]:
        outputs = [self._new(*type_) for type_ in types]
        edges = {"inputs": [x.number for x in inputs], "outputs": [x.number for x in outputs]}
        names = {"node": self.node.name, "label": "+".join(self.node.op.labels)} if self.node else {}
        self._operators.append({"kind": (kind, options), **edges, **names})
        return outputs

    def view(self, kind: str, x: Tensor, shape: Sequence[Dim], /, **options: Any) -> Tensor:
        """An operator whose result holds only elements of x."""
        return self.add(kind, [x], x.dtype, shape, **options)._replace(bounds=x.bounds)

    def finish(self, outputs: Sequence[Tensor]) -> Payload:
        """Leaves out the operators whose results nothing reads, since a later one did their work too."""
        read, operators = {x.number for x in outputs}, []
        for operator in reversed(self._operators):
            if not read.isdisjoint(operator["outputs"]):
                read.update(operator["inputs"])
                operators.append(operator)
        lists = {"sizes": self._sizes, "tensors": self._tensors, "operators": operators[::-1]}
        data = SCHEMA.write(
            {"version": VERSION, **lists, "outputs": [x.number for x in outputs], "least_task": LEAST_TASK}
        )
        return Payload(data, blobs={str(number): array for number, array in self._blobs.values()})
