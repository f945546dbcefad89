"""The nesting of an exported program's arguments and results, from PyTorch's tree specs."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.utils import _pytree as pytree

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.ir.objects import context_text, is_object, object_tree
from delegate_sdk.ir.signature import Scalar, Tree


def arguments_tree(program: Any, leaves: Iterator[Tree]) -> tuple[Tree, int]:
    """A dict by parameter name, and how many of its entries may come by position."""
    by_position, by_keyword = tree_of(program.call_spec.in_spec, leaves).children
    count, signature = len(by_position.children), program.module_call_graph[0].signature
    names = list((signature and signature.forward_arg_names) or [])[:count]
    names += [f"arg{index}" for index in range(len(names), count)]
    return Tree("dict", (*by_position.children, *by_keyword.children), (*names, *by_keyword.keys)), count


def tree_of(spec: Any, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    kind, keys = spec.type, spec.context
    children = tuple(tree_of(child, leaves) for child in spec.children())
    if kind is collections.namedtuple:
        return Tree("namedtuple", children, tuple(keys._fields))
    if issubclass(kind, tuple) and kind is not tuple and hasattr(kind, "__match_args__"):  # torch.return_types
        return Tree("namedtuple", children, tuple(kind.__match_args__))
    if issubclass(kind, tuple | list | collections.deque):
        return Tree("tuple" if issubclass(kind, tuple) else "list", children)
    if kind is collections.defaultdict:
        keys = keys[1]
    elif not issubclass(kind, dict) and dataclasses.is_dataclass(spec.type) and keys and isinstance(keys, list | tuple):
        keys = keys[0]
    if kind in (dict, collections.OrderedDict, collections.defaultdict) or _are_keys(keys, len(children)):
        return Tree("ordered_dict" if kind is collections.OrderedDict else "dict", children, tuple(keys))
    try:
        return object_tree(context_text(kind, spec.context), children)
    except TypeError as error:
        raise UnsupportedError(
            f"the model takes or returns a {kind.__name__}, whose pytree context cannot be saved: {error}; "
            "register it with to_dumpable_context, or use tuples, lists, dicts or dataclasses"
        ) from None


def _are_keys(keys: Any, count: int) -> bool:
    scalars = isinstance(keys, list | tuple) and all(isinstance(key, Scalar) for key in keys)
    return scalars and len(keys) == len(set(keys)) == count


def as_guards_name_it(arguments: Tree, program: Any) -> Tree:
    """`arguments`, with each object's items under the keys that its class gives them, and without its context."""
    args, kwargs = program.example_inputs or ((), {})
    examples = dict(zip(arguments.keys, args, strict=False)) | kwargs
    return arguments._replace(children=tuple(map(_keyed, arguments.children, map(examples.get, arguments.keys))))


def _keyed(tree: Tree, example: object) -> Tree:
    # A spec has no keys for an object's items; only an instance has.
    node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(example))
    pairs = node.flatten_with_keys_fn(example)[0] if node and node.flatten_with_keys_fn else []
    items = tree.children[1:] if is_object(tree) else tree.children
    if len(pairs) != len(items):
        pairs = [(pytree.SequenceKey(index), None) for index in range(len(items))]
    children = tuple(_keyed(item, inner) for item, (_, inner) in zip(items, pairs, strict=True))
    keys = tuple(map(_plain_key, (key for key, _ in pairs))) if is_object(tree) else tree.keys
    return tree._replace(children=children, keys=keys)


def _plain_key(key: object) -> Any:
    return next((getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)), key)
