"""The recipe for an op that has none of its own: guesses from its definition, which its type rule then sifts."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

from delegate_sdk.ir import Op, Shape, Value
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.types import BOOL
from delegate_sdk.testing.sketch import Domain, Sketch

_DOMAINS: dict[str, tuple[Domain, ...]] = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow"), ("positive", "any")),
    **dict.fromkeys(("div", "floor_divide", "trunc_divide", "remainder", "fmod"), ("any", "nonzero")),
    "reciprocal": ("nonzero",),
}
_BY_NAME: dict[str, Callable[[Sketch, Shape], Any]] = {
    "axis": lambda s, shape: s.pick(range(len(shape))[::-1] or [0]),
    "axes": lambda s, shape: tuple(axis for axis in range(len(shape)) if s.flag()) or (len(shape) - 1,),
    "dtype": lambda s, shape: s.pick(list(DTYPES.values())[::-1]),
    "eps": lambda s, shape: s.pick((1e-5, 0.25)),
    "low": lambda s, shape: s.pick((0.0, -0.75, -float("inf"))),
    "high": lambda s, shape: s.pick((6.0, 0.5, float("inf"))),
}


def attributes(s: Sketch, definition: type[Op], shape: Shape) -> Op:
    """The op, with each attribute drawn by its name or else by its annotation."""
    kinds = {name: kind for base in definition.__mro__[::-1] for name, kind in inspect.get_annotations(base).items()}
    values = {}
    for name in definition.fields:
        kind, default = kinds[name], [getattr(definition, name)] if hasattr(definition, name) else []
        if name in _BY_NAME:
            values[name] = _BY_NAME[name](s, shape)
        elif get_origin(kind) is tuple:
            values[name] = tuple(s.pick((1, 2, 0)) for _ in shape[s.pick((2, 0)) :])
        else:
            guesses: dict[Any, tuple[Any, ...]] = {
                bool: (False, True),
                float: (0.5, 1.75),
                str: () if default else ("",),
            }
            options = get_args(kind) if get_origin(kind) is Literal else guesses.get(kind, (1, 2, 0, 3))
            values[name] = s.pick([*default, *options])
    return definition(**values)


def _operand_count(s: Sketch, definition: type[Op]) -> int:
    if hasattr(definition, "arity"):
        return int(definition.arity)
    parameters = list(inspect.signature(definition.infer).parameters.values())[1:]
    least = sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in parameters)
    return s.pick(range(least, len(parameters) + 1))


def guess(s: Sketch, definition: type[Op]) -> Value:
    count = _operand_count(s, definition)
    shape = s.shape((1, 2, 2, 3, 3, 4, 4, 0) if definition.elementwise else (1, 2, 3, 4))
    op = attributes(s, definition, shape)
    s.allow_extremes(large=definition.elementwise)
    domains: list[Domain] = ["any"] * count
    domains[:0] = _DOMAINS.get(op.name, ())
    if definition.elementwise:
        whole = s.pick(range(count))
        operands = [
            s.tensor(shape, False, domain) if i == whole else s.tensor(s.broadcastable(shape), s.flag(), domain)
            for i, domain in zip(range(count), domains, strict=False)
        ]
        return s.add(op, *operands)
    kinds: tuple[Callable[[], Value], ...] = (
        lambda: s.tensor(shape),
        lambda: s.indices(shape, shape[getattr(op, "axis", 0)]),
        lambda: s.tensor(shape[-1:], True),
        lambda: s.tensor(shape[1:2], True),
        lambda: s.plain(shape, BOOL),
    )
    return s.add(op, *(s.pick(kinds)() if i else s.tensor(shape) for i in range(count)))
