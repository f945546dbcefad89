"""Decoded tables to graphs, types, ops and attributes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from delegate_sdk.errors import FormatError, GraphError
from delegate_sdk.format.constants import ConstantReader
from delegate_sdk.format.layout import Kind
from delegate_sdk.format.limits import LoadLimits, check_limit
from delegate_sdk.hooks.options import conforms
from delegate_sdk.ir import Dim, Expr, Graph, Node, Op, Quantization, Source, TensorType, Value, dims
from delegate_sdk.ir.types import FLOAT16, FLOAT32, INT32, NUMPY_DTYPES, DType, require
from delegate_sdk.ops import Fused
from delegate_sdk.ops.registry import find_op, upgraded

_SIZES = frozenset((int, Expr))


def _attribute_type(definition: type[Op], field: str) -> Any:
    """typing.get_type_hints would compile every annotation of every base class."""
    owner = next(kind for kind in definition.__mro__ if field in kind.__annotations__)
    return owner.__annotations__[field]


def named(names: Sequence[str], items: Sequence[Any]) -> dict[str, Any]:
    require(len(set(names)) == len(names) == len(items), "a name is repeated, or has nothing to name")
    return dict(zip(names, items, strict=True))


class GraphReader:
    """For the graphs of one method."""

    def __init__(self, constants: ConstantReader, limits: LoadLimits) -> None:
        self._constants, self._limits = constants, limits
        self.symbols: set[dims.Symbol] = set()  # those met so far
        # A fused node's body repeats the types and ops around it. Equal ones are made and checked once.
        self._types: dict[Hashable, TensorType] = {}
        self._ops: dict[Hashable, Op] = {}

    def graph(self, table: Any) -> tuple[Graph, list[Value]]:
        types, ops = [*map(self._type, table.types)], [*map(self._op, table.ops)]
        values = [self._value(value, types[value.type]) for value in table.values]
        graph, defined = Graph(), {value for value in values if value.is_constant}

        def define(indices: Sequence[int]) -> list[Value]:
            new, before = [values[i] for i in indices], len(defined)
            defined.update(new)
            require(len(defined) == before + len(new), "a value is defined twice")
            return new

        graph.inputs = define(table.inputs)
        for position, node in enumerate(table.nodes):
            inputs = [values[i] for i in node.inputs]
            require(node.outputs and defined.issuperset(inputs), "a node has no result, or comes before its operands")
            sources = tuple(map(Source, node.source_names, [table.lines[i] for i in node.source_lines]))
            graph.insert(Node(ops[node.op], inputs, define(node.outputs), sources, position))
        graph.outputs = [values[i] for i in table.outputs]
        return graph, values

    def _value(self, table: Any, type_: TensorType) -> Value:
        if table.constant == -1:
            return Value(table.name, type_)
        require(table.constant >= 0, "a constant's index is negative")
        return Value(table.name, type_, self._constants.storage(table.constant, type_.dtype, type_.static_shape))

    def _type(self, table: Any) -> TensorType:
        sizes, stored = self.literal(table.shape), table.quantization
        require(isinstance(sizes, tuple) and _SIZES.issuperset(map(type, sizes)), "a shape is not made of sizes")
        key = table.dtype, sizes, stored and (*vars(stored).values(), math.copysign(1, stored.only_scale))
        if (type_ := self._types.get(key)) is None:
            dtype = _dtype(table.dtype)
            self._check_shape(sizes, dtype)
            type_ = self._types[key] = TensorType(dtype, sizes, stored and self._quantization(stored, sizes))
            type_.check()
        return type_

    def _check_shape(self, shape: tuple[Dim, ...], dtype: DType) -> None:
        check_limit(self._limits, "rank", len(shape), "a tensor's rank")
        extent = math.prod([dim for dim in shape if isinstance(dim, int) and dim])
        require(abs(extent) * dtype.itemsize < 2**63, "a tensor's size overflows 64 bits")

    def _quantization(self, table: Any, tensor: tuple[Dim, ...]) -> Quantization:
        shape = table.shape
        require(not shape or (len(shape) == len(tensor) and min(shape) >= 0), "scales do not fit their tensor")
        stored = FLOAT16 if table.half_scale else FLOAT32
        scale = self._constants.array(table.scale, stored, shape) if shape else table.only_scale
        zero_point = table.only_zero_point if table.uniform else self._constants.array(table.zero_point, INT32, shape)
        quant = Quantization(scale, zero_point, table.qmin, table.qmax)
        if not shape:
            quant.reciprocal = float(table.reciprocal)
        return quant

    def _op(self, table: Any) -> Op:
        values = [*map(self.literal, table.attribute_values)]
        if table.name == Fused.name:
            return self._new_op(table, values)
        key = table.name, table.version, table.attribute_names, repr(values)  # repr tells 1 from 1.0 and True
        if key not in self._ops:
            self._ops[key] = self._new_op(table, values)
        return self._ops[key]

    def _new_op(self, table: Any, values: Sequence[Any]) -> Op:
        definition = find_op(table.name)
        version, attributes = upgraded(table.name, table.version, named(table.attribute_names, values))
        if definition is None or version != definition.version or attributes.keys() - definition.fields:
            raise FormatError(
                f"the file uses {table.name!r:.80} version {table.version} with attributes {list(attributes)!r:.200}, "
                "which this delegate_sdk does not know; upgrade it"
            )
        for field, value in attributes.items():
            if not conforms(value, _attribute_type(definition, field)):
                raise GraphError(f"{table.name} cannot have {field}={value!r}")
        return definition(**attributes)

    def literal(self, table: Any) -> Any:
        match table.kind:
            case Kind.Ints:
                return table.ints
            case Kind.Nothing:
                return None
            case Kind.Bool | Kind.Int:
                return bool(table.ints[0]) if table.kind == Kind.Bool else table.ints[0]
            case Kind.Float:
                return table.floats[0]
            case Kind.Text | Kind.DType:
                return table.text if table.kind == Kind.Text else _dtype(table.text)
            case Kind.Tuple:
                return tuple(map(self.literal, table.items))
            case Kind.Symbol:
                self.symbols.add(dims.Symbol(table.text, *table.ints))
                return dims.symbol(table.text, *table.ints)
            case Kind.Call:
                operands = [*map(self.literal, table.items)]
                require(table.text in dims.FUNCTIONS and all(map(_is_size, operands)), "a size calls no known function")
                return dims.apply(table.text, *operands)
            case Kind.Sum:
                return self._sum(table.ints, [*map(self.literal, table.items)])
            case Kind.Graph:
                return self.graph(table.graph)[0]
        raise GraphError(f"unknown literal kind {table.kind}")

    def _sum(self, factors: Sequence[int], terms: Sequence[Any]) -> Dim:
        total: Dim = 0
        for factor, atoms in zip(factors, terms, strict=True):
            # Sums as factors would multiply out to exponentially many terms.
            plain = isinstance(atoms, tuple) and all(isinstance(a, Expr) and len(a.terms) == 1 for a in atoms)
            require(plain, "a term of a size is not a product of dimensions")
            total = total + factor * dims.product(atoms)
        return total


def _is_size(item: object) -> bool:
    return type(item) in _SIZES


def _dtype(name: str) -> DType:
    if name in NUMPY_DTYPES:
        return NUMPY_DTYPES[name]
    from delegate_sdk.ir.dtypes import DTYPES

    if name not in DTYPES:
        raise FormatError(f"the file uses the dtype {name!r:.40}, which this delegate_sdk does not know; upgrade it")
    return DTYPES[name]
