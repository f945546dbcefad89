"""Checks that a branch or a loop fits its bodies, and that each size from data has its value before it is used."""

from collections.abc import Sequence

from delegate_sdk.format.parts import ControlStep, Step, Variant
from delegate_sdk.ir import TensorType, Value, dims
from delegate_sdk.ir.deferred import is_deferred
from delegate_sdk.ir.order import free_symbols, symbols_in
from delegate_sdk.ir.types import BOOL, INT64, require, shapes_may_match

_FLAG, _COUNT = TensorType(BOOL, ()), TensorType(INT64, ())


def _fit(values: Sequence[Value], types: Sequence[TensorType]) -> None:
    """A body may know codes for what they are where its step passes plain integers."""
    fits = len(values) == len(types) and all(
        value.dtype == type_.dtype and shapes_may_match(value.shape, type_.shape)
        for value, type_ in zip(values, types, strict=True)
    )
    require(fits, "a branch or a loop does not fit its bodies")


def _rows(types: Sequence[TensorType]) -> list[TensorType]:
    require(all(type_.rank for type_ in types), "a scan is over a scalar")
    return [TensorType(type_.dtype, type_.shape[1:]) for type_ in types]


def check_control(step: ControlStep) -> None:
    inputs, outputs = [value.type for value in step.inputs], [value.type for value in step.outputs]
    carried, end = step.carried, step.carried + step.scanned
    require(not carried or step.kind in ("while", "scan"), "a step that is no loop carries values")
    require(end <= len(inputs) and bool(step.scanned) == (step.kind == "scan"), "a loop lacks operands")
    wanted: list[tuple[Sequence[TensorType], Sequence[TensorType]]] = []  # what each body takes and gives
    if step.kind == "measure":
        require(inputs == outputs == [_COUNT] and len(step.defines) == 1, "a size is not read from one integer")
    elif step.kind == "cond":
        _fit(step.inputs[:1], [_FLAG])
        alone = {dims.as_symbol(size) for type_ in outputs for size in type_.shape}
        require(alone.issuperset(step.defines), "a branch gives a dimension that is no size of its results")
        wanted = [(inputs[1:], outputs)] * 2
    else:
        require(not step.defines, "a loop gives a dimension")
        _fit(step.outputs[:carried] if step.scanned else step.outputs, inputs[:carried])
        taken = [*inputs[:carried], *_rows(inputs[carried:end]), *inputs[end:]]
        wanted = [*[(taken, [_FLAG])] * (step.kind == "while"), (taken, [*inputs[:carried], *_rows(outputs[carried:])])]
    require(len(step.bodies) == len(wanted), "a branch or a loop lacks bodies")
    for body, (takes, gives) in zip(step.bodies, wanted, strict=True):
        require(not body.sizes, "a body has sizes of its own")
        _fit(body.inputs, takes)
        _fit(body.outputs, gives)


def check_scopes(variant: Variant, known: set[str]) -> None:
    """`known` are the dimensions that have a value when it starts."""
    known = set(known)

    def check(names: set[str], among: set[str]) -> None:
        require(names <= among, f"the dimension {min(names - among, default='')} is used before it has a value")

    check(_names(variant.inputs), known)
    for step in variant.steps:
        if isinstance(step, Step):
            inside = set() if is_deferred(step.graph) else {size.name for size in free_symbols(step.graph)}
            check(inside | _names((*step.inputs, *step.outputs)), known.intersection(step.dimensions))
            check(set(step.dimensions), known)
            continue
        for body in step.bodies:
            check_scopes(body, known)
        require(known.isdisjoint(size.name for size in step.defines), "a dimension is given twice")
        known.update(size.name for size in step.defines)
        check(_names(step.outputs), known)


def _names(values: Sequence[Value]) -> set[str]:
    return {size.name for size in symbols_in(values)}
