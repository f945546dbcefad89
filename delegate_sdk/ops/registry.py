"""The table of core ops, and checks that their type rules share."""

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

from delegate_sdk.errors import GraphError
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT32, DType, TensorType, is_float, is_half

# A search imports these in turn, so the ops that most models have come first.
_MODULES = (
    "elementwise fused movement quantization linear conv pooling reduction norms indexing creation attention "
    "grouped_attention bags ordering recurrent experts fourier random rowwise routine"
)
OPS: dict[str, type[Op]] = {}  # those imported so far; `delegate_sdk.ops.OPS` has them all
ROWS: dict[str, Callable[[], type[Op]]] = {}  # rows of a table, whose classes are made when first needed
# By name and version: from that version's attributes to the next one's. Whoever raises an op's `version` adds a rule
# beside the op. Operands cannot change, since stored payloads rely on them; that takes a new op.
UPGRADES: dict[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] = {}
_Definition = TypeVar("_Definition", bound=type[Op])


def register(definition: _Definition) -> _Definition:
    assert definition.name not in OPS and definition.name not in ROWS, definition.name
    OPS[definition.name] = definition
    return definition


def modules() -> Iterator[ModuleType]:
    return (importlib.import_module(f"delegate_sdk.ops.{name}") for name in _MODULES.split())


def find_op(name: str) -> type[Op] | None:
    if name in ROWS and name not in OPS:
        OPS.setdefault(name, ROWS[name]())  # of two threads' classes, both get the first
    found = OPS.get(name) or next((OPS[name] for _ in modules() if name in OPS), None)
    if found:  # waits for another thread that is still importing it, and so has yet to define the op's helpers
        importlib.import_module(found.__module__)
    return found


def upgraded(name: str, version: int, attributes: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The latest version that the rules reach, and its attributes. Call `find_op` first, which imports the rules."""
    while rule := UPGRADES.get((name, version)):
        version, attributes = version + 1, rule(attributes)
    return version, attributes


def every_op() -> dict[str, type[Op]]:
    """By name, whatever was imported first."""
    list(modules())
    list(map(find_op, ROWS))
    return dict(sorted(OPS.items()))


def common_dtype(*types: TensorType, kinds: str = "biuf") -> DType:
    """The one dtype of `types`, which must be of one of numpy's `kinds`. Ops never promote."""
    dtype = types[0].dtype
    if any(other.dtype != dtype for other in types):
        raise GraphError("the operands' dtypes differ")
    if ("f" if is_float(dtype) else dtype.kind) not in kinds:
        raise GraphError(f"it is not defined on {dtype}")
    return dtype


def suits_as_weight(weight: TensorType, dtype: DType) -> bool:
    """For ops whose weights have their data's dtype, or stay in 16 bits beside float32."""
    return weight.dtype == dtype or (dtype == FLOAT32 and is_half(weight.dtype))


def check_axes(x: TensorType, *axes: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise GraphError(f"axes {list(axes)} do not fit rank {x.rank}")
