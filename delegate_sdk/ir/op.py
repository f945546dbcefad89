"""What an op is. The definitions themselves are in `delegate_sdk.ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, dataclass_transform

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim, Expr, Symbol
from delegate_sdk.ir.types import FLOAT32, Array, TensorType, is_half

if TYPE_CHECKING:
    from delegate_sdk.ir.graph import Graph, Node, Value

Kernel: TypeAlias = Callable[..., Sequence[Array]]


@dataclass_transform(frozen_default=True)
class Op:
    """An operation and its attributes, which a subclass declares as annotated fields.

    `infer` and `evaluate` deal in real numbers: quantized operands arrive dequantized, 16-bit floats arrive
    as float32, and results are rounded or quantized to the node's types afterwards.
    Not a dataclass, since making two hundred of those would double the runtime's start-up time.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    fields: ClassVar[tuple[str, ...]] = ()  # private
    # Each result element depends on the operands' elements at the same (broadcast) index.
    elementwise: ClassVar[bool] = False
    # Only selects or rearranges operand 0: `evaluate` sees stored dtypes, and codes where they need no change.
    moves: ClassVar[bool] = False
    # The result is operand 0 with some elements changed, which `update` can do in place.
    updates: ClassVar[bool] = False
    # `infer` sees quantized types as they are, and the op overrides `kernel`.
    sees_quantization: ClassVar[bool] = False  # private

    if TYPE_CHECKING:
        infer: ClassVar[Callable[..., Any]]  # private
        evaluate: ClassVar[Callable[..., Any]]  # on real numbers; an op with only a `kernel` lacks it
        update: ClassVar[Callable[..., None]]  # private

    def __init_subclass__(cls) -> None:
        own = [name for name, kind in cls.__annotations__.items() if "ClassVar" not in str(kind)]
        cls.fields = (*cls.fields, *own)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(self.fields, args, strict=False), **kwargs)
        missing = [name for name in self.fields if name not in given and not hasattr(self, name)]
        if missing or len(given) != len(args) + len(kwargs) or given.keys() - self.fields:
            raise TypeError(f"{self.name} has the attributes {list(self.fields)}; got {args} and {kwargs}")
        self.__dict__.update(given)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"ops are immutable; use op.replace({name}=...)")

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields}

    @property
    def labels(self) -> list[str]:
        """The names under which reports list it."""
        return [self.name]

    @property
    def is_static(self) -> bool:
        """Whether no attribute mentions a named dimension."""
        return not holds(tuple(self.attributes.values()), Expr)

    @property
    def symbols(self) -> set[Symbol]:  # private
        """The named dimensions that it needs for its attributes."""
        return set(_symbols(tuple(self.attributes.values())))

    @property
    def defines(self) -> tuple[Symbol, ...]:  # private
        """The named dimensions to which running it gives a value."""
        return ()

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**self.attributes, **changes})

    def substitute(self, sizes: Mapping[str, Dim]) -> Self:  # private
        """The op with named dimensions in its attributes replaced."""

        def fill(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(fill, value))
            return dims.substitute(value, sizes) if isinstance(value, Expr) else value

        changes = {name: new for name, old in self.attributes.items() if (new := fill(old)) != old}
        return self.replace(**changes) if changes else self

    def result_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:  # private
        result = self.infer(*(inputs if self.sees_quantization else [t.real for t in inputs]))
        return (result,) if isinstance(result, TensorType) else tuple(result)

    def expand(self, graph: Graph, *inputs: Value) -> Value | Sequence[Value] | None:
        """The same computation in smaller ops, added to `graph`, if this is a big op: its result, or all of them."""
        return None

    def arithmetic(self, node: Node) -> Dim:
        """About how many operations the node takes, a multiply-add counting as two."""
        return 0 if self.moves else max((v.type.size for v in (*node.inputs, *node.outputs)), key=_upper)

    def kernel(self, node: Node) -> Kernel:
        """The reference implementation: stored operands in, stored results out. Results may be views."""
        inputs, outputs = [v.type for v in node.inputs], [v.type for v in node.outputs]
        stored = outputs[0]
        on_codes = (self.moves or self.updates) and all(
            (t.dtype, t.quant) == (stored.dtype, stored.quant)
            for t in (*inputs[:1], *(t for t in inputs if t.real.dtype == stored.real.dtype))
        )

        def run(*arrays: Array) -> list[Array]:
            if on_codes and (stored.quant is None or stored.quant.per_tensor):
                return [np.asarray(self.evaluate(*arrays))]
            results = self.evaluate(*map(to_real, arrays, inputs))
            return list(map(to_stored, results if isinstance(results, tuple) else (results,), outputs))

        return run

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(self) == repr(other)  # repr tells 0.0 from -0.0, and 1 from 1.0

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in self.attributes.items())
        return f"{self.name}<{attributes}>" if attributes else self.name


def holds(attribute: Any, kind: type) -> bool:
    """Whether `attribute` is of this kind, or is a tuple that holds one at any depth."""
    return any(holds(item, kind) for item in attribute) if isinstance(attribute, tuple) else isinstance(attribute, kind)


def _symbols(attribute: Any) -> Iterator[Symbol]:
    if isinstance(attribute, Expr):
        yield from dims.symbols(attribute)
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from _symbols(item)


def _upper(dim: Dim) -> float:
    return dims.bounds(dim)[1]


def to_real(array: Array, type_: TensorType) -> Array:
    if type_.quant:
        return type_.quant.dequantize(array)
    return array.astype(FLOAT32) if is_half(type_.dtype) else array


def to_stored(result: Any, type_: TensorType) -> Array:
    array = np.asarray(result)
    return type_.quant.quantize(array, type_.dtype) if type_.quant else array.astype(type_.dtype, copy=False)
