"""Objects in a signature, such as a KV cache, whose class is registered as one of PyTorch's pytree nodes.

The class splits an object into items and a context: the rest of its Python state, which export bakes into the graph.
A signature holds it as the dict `{CONTEXT: text, 0: first item, 1: ...}`, so the text comes back with a result and is
checked in an argument.
"""

import sys
from collections.abc import Sequence
from typing import Any

from delegate_sdk.ir.signature import Tree

CONTEXT = "__context__"


def object_tree(text: str, items: Sequence[Tree]) -> Tree:
    return Tree("dict", (Tree("constant", value=text), *items), (CONTEXT, *range(len(items))))


def is_object(tree: Tree) -> bool:
    return tree.keys[:1] == (CONTEXT,) and isinstance(tree.children[0].value, str)


def _pytree() -> Any:
    return sys.modules.get("torch.utils._pytree")  # whoever has registered a class has imported it


def split(value: object) -> tuple[list[Any], Any] | None:
    """Its items and context, if its class is registered."""
    node = _pytree() and _pytree().SUPPORTED_NODES.get(type(value))
    if not node or type(value) in (dict, list, tuple):
        return None
    items, context = node.flatten_fn(value)
    return list(items), context


def context_text(kind: type, context: object) -> str:
    """The same in every process, and after a trip through a .pt2 file. Raises TypeError for what JSON cannot hold."""
    import json

    saved = _pytree().SUPPORTED_SERIALIZED_TYPES.get(kind)
    if saved and saved.to_dumpable_context:
        context = saved.to_dumpable_context(context)
    plain = json.loads(json.dumps(context, cls=_pytree().EnumEncoder))  # so that keys are text, and can be sorted
    return f"{kind.__name__} {json.dumps(plain, sort_keys=True)}"
