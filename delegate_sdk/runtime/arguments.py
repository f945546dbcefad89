"""Between the caller's nested arguments and results, and a method's flat arrays."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir import Array, TensorType, from_torch
from delegate_sdk.ir.objects import CONTEXT, context_text, is_object, split
from delegate_sdk.ir.signature import Signature, Tree


def flatten(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The call's tensors and numbers, in the graph's order."""
    names: Any = signature.arguments.keys
    given = dict(zip(names[: signature.positional], args, strict=False))
    if len(given) < len(args):
        ordered, named = names[: signature.positional], names[signature.positional :]
        advice = f"; pass {_listed(named)} by keyword, as at export" if named else ""
        raise InputError(
            f"the model takes {len(ordered)} inputs by position {_listed(ordered)}, and got {len(args)}{advice}"
        )
    for name in kwargs:
        if name in given or name not in names:
            problem = "was given twice" if name in given else "is not one of the model's"
            raise InputError(f"the input {name} {problem}; the inputs are {_listed(names)}")
    given.update(kwargs)
    leaves: list[Any] = []
    for name, tree in zip(names, signature.arguments.children, strict=True):
        if name in given:
            _flatten(tree, given[name], name, leaves)
        elif tree.kind != "constant" and (tree.leaves or not is_object(tree)):
            raise InputError(f"the input {name} is missing; the inputs are {_listed(names)}")
    return leaves


def _listed(names: Sequence[Any]) -> str:
    return f"({', '.join(map(str, names))})"


def _flatten(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind in ("tensor", "complex"):
        leaves.append(value)
        return
    if tree.kind == "number":
        given = value.item() if getattr(value, "shape", None) == () else value
        if type(given) is not int or not 0 <= given < 1 << 62:
            raise InputError(f"the input {path} must be an integer from 0 up, and got {value!r}")
        leaves.append(np.empty((given, 0), bool))
        return
    if tree.kind == "constant":
        if not isinstance(value, bool | int | float | str | np.generic | None) or not (
            value == tree.value or (value != value and tree.value != tree.value)
        ):
            raise InputError(f"the input {path} was fixed to {tree.value!r} at export, and got {value!r}; export again")
        return
    if tree.kind in ("dict", "ordered_dict"):
        if is_object(tree):
            value = _object_as_dict(tree, value, path)
        elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            value = {name: item for name, item in fields.items() if item is not None or name in tree.keys}
        elif not isinstance(value, Mapping) and (parts := split(value)) and parts[1] in (tree.keys, list(tree.keys)):
            value = dict(zip(tree.keys, parts[0], strict=False))
        if not isinstance(value, Mapping) or set(value) != set(tree.keys):
            found = f"the keys {_listed(list(value))}" if isinstance(value, Mapping) else type(value).__name__
            raise InputError(f"the input {path} must be a dict with the keys {_listed(tree.keys)}, and got {found}")
        keys: Sequence[Any] = tree.keys
    else:
        keys = range(len(tree.children))
        if not isinstance(value, tuple | list) or len(value) != len(keys):
            found = str(len(value)) if isinstance(value, tuple | list) else type(value).__name__
            raise InputError(f"the input {path} must be a tuple or list of {len(keys)} items, and got {found}")
    for key, child in zip(keys, tree.children, strict=True):
        _flatten(child, value[key], f"{path}[{key!r}]", leaves)


def _object_as_dict(tree: Tree, value: Any, path: str) -> Mapping[Any, Any]:
    """From the object itself, from an earlier result, or from a list of its items, whose context nobody can check."""
    expected, count = str(tree.children[0].value), len(tree.children) - 1
    if parts := split(value):
        try:
            text = context_text(type(value), parts[1])
        except TypeError:
            text = type(value).__name__
        value = {CONTEXT: text, **dict(enumerate(parts[0]))}
    elif isinstance(value, tuple | list) and len(value) == count:
        value = {CONTEXT: expected, **dict(enumerate(value))}
    if not isinstance(value, Mapping) or not isinstance(found := value.get(CONTEXT), str):
        given = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
        raise InputError(
            f"the input {path} must be a {expected.partition(' ')[0]} whose class is registered as a pytree node, as "
            f"at export, or the dict that a call returned for one, or a list of its {count} items, and got {given}"
        )
    if found != expected:
        same = next((i for i, (a, b) in enumerate(zip(found, expected, strict=False)) if a != b), 0)
        start = max(same - 40, 0)
        raise InputError(
            f"the input {path} differs from the one at export in more than its tensors: export fixed "
            f"`{expected[start:]:.80}`, and it has `{found[start:]:.80}`; pass one in that state, or export again"
        )
    return value


def view_of(value: Any, name: str, expected: TensorType) -> Array:
    """The caller's tensor as an array that shares its memory, with dtype and rank checked."""
    if type(value) is not np.ndarray:
        value = _to_numpy(value, name, expected)
    if value.dtype != expected.dtype and (value.dtype.isnative or value.dtype.newbyteorder() != expected.dtype):
        way_out = f"quantize it first, with {expected.quant}" if expected.quant else "convert it first"
        raise InputError(f"the input {name} must be {expected.dtype}, and got {value.dtype}; {way_out}")
    if value.ndim != expected.rank:
        raise InputError(
            f"the input {name} must have rank {expected.rank}, shape {list(expected.shape)}, "
            f"and got {list(value.shape)}"
        )
    array: Array = value
    return array


def pairs_of(value: Any, name: str, expected: TensorType) -> Array:
    """`view_of`, for a complex tensor: it gets a last axis of the real and the imaginary part."""
    numbers = view_of(value, name, complex_type(expected))
    return numbers[..., None].view(numbers.real.dtype)


def complex_type(pairs: TensorType) -> TensorType:
    return TensorType(np.result_type(pairs.dtype, np.complex64), pairs.shape[:-1])


def _to_numpy(value: Any, name: str, expected: TensorType) -> Array:
    torch = sys.modules.get("torch")  # a caller who has a tensor has imported it
    if torch and isinstance(value, torch.Tensor):
        try:
            array = from_torch(value)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"the input {name} must be a dense tensor on the CPU: {error}") from None
        if value.is_neg() or value.is_conj():  # a copy, so a model's change to it would be lost
            array.flags.writeable = False
        return array
    if (masked := sys.modules.get("numpy.ma")) and isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise InputError(f"the input {name} has masked elements, which the model would read; pass {name}.filled(...)")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if (
        isinstance(value, bool | int | float | complex)
        and not expected.shape
        and np.result_type(value, expected.dtype) == expected.dtype
    ):
        try:
            return np.asarray(value, expected.dtype)
        except OverflowError as error:
            raise InputError(f"the input {name} does not fit: {error}") from None
    raise InputError(
        f"the input {name} must be a numpy array or CPU tensor, {expected}, and got {type(value).__name__}"
    )


def check_mutated(signature: Signature, views: Sequence[Array], names: Sequence[str]) -> None:
    """Refuses a changed input that cannot be written, or whose change would show elsewhere: export assumed neither."""
    for index in signature.mutates:
        view, problem = views[index], None
        if not view.flags.writeable:
            problem = "is read-only"
        elif view.size and any(size > 1 and not step for size, step in zip(view.shape, view.strides, strict=True)):
            problem = "is a broadcast view"
        for other, name in enumerate(names):
            if other != index and np.shares_memory(view, views[other]):
                problem = f"shares memory with {name}"
        if problem:
            raise InputError(f"the model changes its input {names[index]}, which {problem}; pass a copy")


def contiguous(array: Array, expected: TensorType) -> Array:
    flags = array.flags
    ready = flags.c_contiguous and flags.aligned and array.dtype == expected.dtype
    if ready:
        return array
    if array.dtype.isnative:
        return np.array(array, expected.dtype, order="C")
    bits = np.dtype(f"u{array.itemsize}")  # as integers, which is sure for bfloat16 too
    return np.array(array.view(bits.newbyteorder()), bits, order="C").view(expected.dtype)


_namedtuple = functools.lru_cache(256)(collections.namedtuple)


def unflatten(tree: Tree, leaves: Iterator[Array], paired: bool = True) -> Any:
    """`paired` says that complex leaves come as the graph has them."""
    if tree.kind == "tensor" or (tree.kind == "complex" and not paired):
        return next(leaves)
    if tree.kind == "complex":
        pairs = next(leaves)
        return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]
    if tree.kind in ("number", "constant"):
        return next(leaves).item() if tree.kind == "number" else tree.value
    items = [unflatten(child, leaves, paired) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(items) if tree.kind == "tuple" else items
    if tree.kind == "namedtuple":
        return _namedtuple("Result", tree.keys, rename=True)(*items)
    return (dict if tree.kind == "dict" else collections.OrderedDict)(zip(tree.keys, items, strict=True))
