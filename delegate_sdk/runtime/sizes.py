"""Finds the named dimensions' values from a call's shapes, and refuses those outside the exported bounds."""

from collections.abc import Sequence

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.ir import Dim, Value, dims
from delegate_sdk.ir.formulas import with_derived
from delegate_sdk.ir.signature import Signature


def bind_sizes(inputs: Sequence[Value], shapes: Sequence[tuple[int, ...]], signature: Signature) -> dict[str, int]:
    axes = [
        (value, shape, axis, dim)
        for value, shape in zip(inputs, shapes, strict=True)
        for axis, dim in enumerate(value.shape)
    ]
    sizes: dict[str, int] = {}
    setters: dict[str, str] = {}
    for value, shape, axis, dim in axes:
        if (form := dims.linear_form(dim)) is None or form[0].name in sizes:
            continue
        symbol, step, offset = form
        size, rest = divmod(shape[axis] - offset, step)
        if rest or size < symbol.low or (symbol.high is not None and size > symbol.high):
            low, high = dims.bounds(dim)
            allowed = f"at least {low}" if symbol.high is None else f"from {low} to {high}"
            raise InputError(
                f"the input {value.name} has size {shape[axis]} on axis {axis} ({dim}), which must be {allowed}"
                f"{f' in steps of {step}' if step > 1 else ''}; export with wider bounds to allow it"
            )
        sizes[symbol.name], setters[symbol.name] = size, f"axis {axis} of {value.name}"
    for value, shape, axis, dim in axes:
        if (expected := _evaluate(dim, sizes)) != shape[axis]:
            reasons = ", ".join(setters[s.name] for s in dims.symbols(dim) if s.name in setters)
            raise InputError(
                f"the input {value.name} must have shape {list(value.shape)}, and got {list(shape)}: "
                f"axis {axis} must be "
                + (
                    f"{expected}, to match {reasons}"
                    if reasons
                    else f"{expected}; export with dynamic_shapes to vary it"
                )
            )
    try:
        known = with_derived(sizes, signature.derived)
    except GraphError as error:
        raise InputError(f"the model cannot run with sizes {sizes}: {error}") from None
    for guard in signature.guards:
        if not _evaluate(guard.condition, known):
            given = ", ".join(f"{name} = {size} ({setters[name]})" for name, size in sizes.items())
            raise InputError(
                f"the model was exported for sizes where {guard.text}, and got {given}; "
                "use other sizes, or export it again for these if PyTorch takes them"
            )
    return known


def _evaluate(dim: Dim, sizes: dict[str, int]) -> Dim | None:
    try:
        return dims.substitute(dim, sizes)
    except GraphError:  # a division by zero
        return None
