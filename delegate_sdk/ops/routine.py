"""The op that carries the long tail: one node for any function in `ops.routines`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import Array, DType, TensorType, require
from delegate_sdk.ops.registry import register

OPERAND = "<operand>"
_CHECKING = ("check", "repeat_indices")  # these may refuse data even if their results are empty


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    from delegate_sdk.ops.routines import FUNCTIONS  # few models need them, so few pay for the import

    return FUNCTIONS


def _filled(argument: Any, operands: Iterator[object]) -> Any:
    if isinstance(argument, tuple):
        return tuple(_filled(item, operands) for item in argument)
    return next(operands) if argument == OPERAND else argument


def _count(argument: Any) -> int:
    return sum(map(_count, argument)) if isinstance(argument, tuple) else int(argument == OPERAND)


@register
class Routine(Op):
    """`function(*arguments)`, with each OPERAND among the arguments replaced by the next operand.

    For rare ops, such as "cholesky", that no pass rewrites. Their results' types are stated instead of inferred.
    """

    name = "routine"
    function: str
    arguments: tuple[Any, ...]
    dtypes: tuple[DType, ...]
    shapes: tuple[tuple[Dim, ...], ...]

    @property
    def labels(self) -> list[str]:
        return [self.function]

    def filled(self, operands: Iterable[object]) -> tuple[Any, ...]:  # public
        """The function's arguments, with these in the operands' places."""
        return tuple(_filled(self.arguments, iter(operands)))

    def infer(self, *operands: TensorType) -> list[TensorType]:
        require(self.function in _functions(), "the function is unknown; upgrade delegate-sdk")
        require(_count(self.arguments) == len(operands), f"it has {_count(self.arguments)} operands")
        return [TensorType(*pair) for pair in zip(self.dtypes, self.shapes, strict=True)]

    def arithmetic(self, node: Node) -> Dim:
        from delegate_sdk.ops.routines.counts import COUNTS, ONE_PASS

        if self.function in ONE_PASS:
            return super().arithmetic(node)
        arguments = self.filled(value.type for value in node.inputs)
        try:
            return COUNTS[self.function](node.outputs[0].type, *arguments)
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # `infer` does not check the arguments
            raise GraphError(
                f"{node.name}: {self.function} cannot take its arguments; lower the model again"
            ) from error

    def evaluate(self, *operands: Array) -> Any:
        shapes: Any = self.shapes
        if all(0 in shape for shape in shapes) and self.function not in _CHECKING:
            return tuple(map(np.empty, shapes))
        try:
            results = _functions()[self.function](*self.filled(operands))
        except (ValueError, IndexError) as error:  # numpy's LinAlgError is a ValueError
            raise InputError(f"{self.function} cannot take these values: {error}") from error
        except (TypeError, KeyError, AttributeError) as error:
            raise GraphError(f"{self.function} cannot take its arguments ({error}); lower the model again") from error
        pairs = zip(results if isinstance(results, tuple) else (results,), shapes, strict=False)
        return tuple(np.reshape(result, shape) if math.prod(shape) else np.empty(shape) for result, shape in pairs)
