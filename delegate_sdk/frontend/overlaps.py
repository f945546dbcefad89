"""Writes that pass through a view whose elements share memory, as from expand, unfold or as_strided.

PyTorch turns those into a sum of differences, which rounds and counts twice, or lets a stale twin of an element win.
So the write goes to a copy, which is then put into the tensor under that view, by position.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.aliases import Aliases, op_name, typical
from delegate_sdk.frontend.tensors import Refusal

_FILLS = {"fill_", "zero_"}  # writing an element twice does no harm
Targets = dict[Any, Callable[..., Any]]


def redirect_writes(aliases: Aliases, targets: Targets) -> None:
    """Adds the targets that do so. They wrap those that are there."""
    for write, chain in aliases.writes:
        shared = [i for i in range(len(chain) - 1) if _overlaps(chain[i]) and not _overlaps(chain[i + 1])]
        if not shared:
            continue
        path = chain[: shared[-1] + 2]
        steps = [(view, base) for view, base in itertools.pairwise(path) if _layout(view) != _layout(base)][::-1]
        twice = _overlaps(chain[0]) and op_name(write) not in _FILLS
        if twice or _reshapes(write) or not all(_repeatable(view, base, chain[-1]) for view, base in steps):
            raise Refusal(
                f"{write.name} writes through {path[-2].name}, a view whose elements may share memory; "
                "clone the view first, or write to the tensor that it views"
            )
        views = [_View(view, base, targets) for view, base in steps]
        targets[write] = _redirected(targets.get(write, write.target), _position(write, chain[0]), views)


class _View:
    """One view on the way to a write, which can be taken again of another tensor."""

    def __init__(self, view: Any, base: Any, targets: Targets) -> None:
        node = view.args[0] if view.target is operator.getitem else view
        self._result = 0 if node is view else view.args[1]
        self._op, self._operand = node.target, _position(node, base)
        self._arguments: Any = None  # those of the retracing that is under way
        target = targets.get(node, node.target)

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._arguments = args, kwargs
            return target(*args, **kwargs)

        targets[node] = noted

    @property
    def base(self) -> Any:
        return pytree.tree_leaves(self._arguments)[self._operand]

    def of(self, positions: Any) -> Any:
        leaves, structure = pytree.tree_flatten(self._arguments)
        leaves = [x.long() if isinstance(x, torch.Tensor) else x for x in leaves]  # meshgrid takes one dtype
        leaves[self._operand] = positions
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return pytree.tree_leaves(self._op(*args, **kwargs))[self._result]


def _redirected(op: Callable[..., Any], operand: int, views: list[_View]) -> Callable[..., Any]:
    def write(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        written, base = leaves[operand], views[0].base
        leaves[operand] = copy = written.clone()
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        results = op(*args, **kwargs)
        positions = torch.arange(base.numel(), device=base.device).view(base.shape)
        for view in views:
            positions = view.of(positions)
        base.copy_(base.flatten().index_put((positions,), copy).view(base.shape))
        return pytree.tree_map(lambda result: written if result is copy else result, results)

    return write


def _position(node: Any, operand: Any) -> int:
    return int(pytree.tree_leaves((node.args, node.kwargs)).index(operand))


def _layout(node: Any) -> str:
    example = node.meta["val"]
    return f"{example.dtype}{example.shape}{example.stride()}{example.storage_offset()}"


def _reshapes(node: Any) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _repeatable(view: Any, base: Any, owner: Any) -> bool:
    """Whether the view picks the same elements of a contiguous tensor of positions."""
    if op_name(view) == "as_strided":
        return _layout(base) == _layout(owner) and _is_contiguous(base.meta["val"])
    return view.meta["val"].dtype == base.meta["val"].dtype and not _reshapes(view)


def _is_contiguous(example: Any) -> bool:
    shape, strides = ([*map(typical, sizes)] for sizes in (example.shape, example.stride()))
    dense = torch.empty_strided(shape, strides, device="meta").is_contiguous()
    return bool(dense and typical(example.storage_offset()) == 0)


def _overlaps(node: Any) -> bool:
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor):
        return False
    axes = [axis for axis in zip(example.stride(), example.shape, strict=True) if typical(axis[1]) != 1]
    axes.sort(key=lambda axis: typical(axis[0]) or 0)
    if op_name(node) == "as_strided" and free_symbols(axes):  # the example says nothing about its other sizes
        return not _nested(axes)
    known = [(typical(stride), typical(size)) for stride, size in axes]
    if any(None in axis or axis[1] == 0 for axis in known) or _nested(known):
        return False
    if math.prod(size for _, size in known) > 1 + sum(stride * (size - 1) for stride, size in known):
        return True
    offsets = functools.reduce(np.add.outer, (np.arange(size) * stride for stride, size in known))
    return bool(np.unique(offsets).size < offsets.size)


def _nested(axes: Sequence[tuple[Any, Any]]) -> bool:
    """Whether each (stride, size) steps past all that the ones before it reach."""
    reaches = itertools.accumulate((stride * (size - 1) for stride, size in axes), initial=0)
    return all(statically_known_true(stride > reach) for (stride, _), reach in zip(axes, reaches, strict=False))
