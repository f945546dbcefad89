"""Layers by the names that `named_modules()` gives them."""

import difflib
import fnmatch
from collections.abc import Callable, Collection, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.draft import Draft


def matcher(draft: Draft, patterns: Sequence[str], argument: str) -> Callable[[Any], bool]:
    """Tells whether a node lies in one of the layers that an argument of `quantize` names."""
    listed = isinstance(patterns, Collection) and not isinstance(patterns, str)  # checking would use a generator up
    if not listed or not all(isinstance(pattern, str) for pattern in patterns):
        raise DelegateError(f"{argument} must be a list of layer names, as in {argument}=['head'], not {patterns!r}")
    names = {name for node in draft.graph.nodes for name in _owners(node)}
    loose = {node.name for node in draft.graph.nodes if node.op == "call_function" and not _owners(node)}
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        matches = matches or loose & {pattern}
        if not matches:
            close = difflib.get_close_matches(pattern, sorted(names), 3, 0)
            raise DelegateError(
                f"{argument} names {pattern!r}, but no such layer runs in the model; the nearest are {close}"
            )
        chosen |= matches
    return lambda node: bool(chosen) and not chosen.isdisjoint(_owners(node) or [node.name] * (node.name not in names))


def layer_name(node: Any) -> str:
    """The innermost module that the node runs in, or else the node's own name."""
    return [node.name, *_owners(node)][-1]


def _owners(node: Any) -> list[str]:
    """The modules that the node runs in, and the containers that hold those."""
    paths = [path.split(".") for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return [".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)]
