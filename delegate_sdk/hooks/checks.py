"""What each hook may answer."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from delegate_sdk.hooks.answers import ROUNDINGS, Backend, Claim, Limits, Payload, Qdq, QuantizationNeeds, Tolerance
from delegate_sdk.hooks.executable import Executable
from delegate_sdk.ir import Decline, Graph, Node

_BYTES = bytes | bytearray
_ANSWERS: dict[str, tuple[type, ...]] = {
    "delegate_backend": (Backend,),
    "delegate_qdq": (Qdq, type(None)),
    "delegate_partition": (bool, Claim, Decline, type(None)),
    "delegate_optimize": (Graph, Decline, type(None)),
    "delegate_serialize": (Payload, bytes, bytearray, Decline, type(None)),
    "delegate_link": (list, tuple, type(None)),
    "delegate_load": (Executable, type(None)),
    "delegate_upgrade": (Payload, type(None)),
}
HOOKS = tuple(_ANSWERS)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_named(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, Mapping) and all(_is_text(name) and holds(item) for name, item in value.items())


def _is_list(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, Sequence) and all(map(holds, value))


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _is_range(value: Any) -> bool:
    is_pair = _is_list(value, lambda end: isinstance(end, int | float) and math.isfinite(end)) and len(value) == 2
    return bool(is_pair and value[0] <= 0 <= value[1] and value[0] < value[1])


def _is_blob(value: Any) -> bool:
    return isinstance(value, _BYTES) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)


def _of(kind: type) -> tuple[str, Callable[[Any], bool]]:
    return f"a {kind.__name__}", lambda value: isinstance(value, kind)


_TEXT = "text that is not empty", _is_text
_BOUND = "None or a count", lambda value: value is None or _is_count(value)
_MARGIN = "a number that is not negative", lambda value: isinstance(value, int | float) and value >= 0
_NODES = "a list of nodes", lambda value: _is_list(value, lambda node: isinstance(node, Node))
_DATACLASS = "a dataclass", lambda value: isinstance(value, type) and dataclasses.is_dataclass(value)
_FIELDS: dict[type, dict[str, tuple[str, Callable[[Any], bool]]]] = {
    Backend: {
        "name": _TEXT,
        "version": _of(str),
        "options": _DATACLASS,
        "load_options": _DATACLASS,
        "limits": _of(Limits),
        "tolerance": _of(Tolerance),
        "quantization": _of(QuantizationNeeds),
        "rounding": ('None, "tosa" or "tflite"', (None, *ROUNDINGS).__contains__),
        "prepare": ("a list of functions marked @rule", lambda v: _is_list(v, lambda rule: hasattr(rule, "apply"))),
        "torch_ops": ("a dict from op name to function", lambda value: _is_named(value, callable)),
        "package": _of(str),
        "library": ("None or a path", lambda value: isinstance(value, str | os.PathLike | None)),
    },
    Limits: dict.fromkeys(("max_nodes", "max_inputs", "max_constant_bytes", "max_working_bytes"), _BOUND)
    | {"min_arithmetic": _MARGIN},
    Tolerance: {"rtol": _MARGIN, "atol": _MARGIN, "steps": ("a count", _is_count), "wide_steps": _BOUND},
    QuantizationNeeds: {
        "activation_dtypes": (
            'a tuple of "int8", "uint8" or "int16"',
            lambda value: _is_list(value, ("int8", "uint8", "int16").__contains__),
        ),
        "output_ranges": (
            "a dict from op name to (low, high), with low <= 0 <= high",
            lambda v: _is_named(v, _is_range),
        ),
        "shared_scales": ("a set of op names", lambda value: isinstance(value, Set | list | tuple)),
    },
    Qdq: {"edge": ('"inside" or "outside"', ("inside", "outside").__contains__)},
    Claim: {"nodes": _NODES, "kind": _TEXT},
    Decline: {"reason": _TEXT, "nodes": _NODES},
    Payload: {
        "data": ("bytes", lambda value: isinstance(value, _BYTES)),
        "blobs": ("a dict from name to bytes or an array of numbers", lambda value: _is_named(value, _is_blob)),
        "target": _of(str),
    },
}


def problems(hook: str, answer: object) -> Iterator[str]:
    if not isinstance(answer, _ANSWERS[hook]):
        expected = " or ".join(kind.__name__.replace("NoneType", "None") for kind in _ANSWERS[hook])
        yield f"it answered {answer!r:.80}; it must answer {expected}"
    yield from _field_problems(answer)
    for item in answer if isinstance(answer, list | tuple) else ():
        if not isinstance(item, Payload):
            yield f"its list holds {item!r:.80}; each item must be a Payload"
        yield from _field_problems(item)


def _field_problems(answer: object) -> Iterator[str]:
    for name, (expected, holds) in _FIELDS.get(type(answer), {}).items():
        if not holds(value := getattr(answer, name)):
            yield f"{type(answer).__name__}.{name} is {value!r:.80}; it must be {expected}"
        yield from _field_problems(value)
