"""Tensors that the graph holds as others: a complex one as pairs of reals, and a float8 one as its bytes.

An ordinary converter would take those for plain numbers, so a call that has one meets only the rules named here.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.builder import Builder, Converter


class Call(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    examples: Any  # (args, kwargs), as PyTorch saw them
    result: Any  # likewise


Convert = Callable[[Call], Any]


class Encoding(NamedTuple):
    name: str
    holds: Callable[[Any], bool]  # of a leaf of a call's examples
    converters: dict[str, Converter]  # those that know the encoding
    through_plain: Callable[[Builder, Call, Convert], Any]  # the same op on plain tensors, or NotImplemented
    meaning: Callable[[Call], Any]  # a function of torch tensors to trace, where PyTorch's own would not do
    advice: str


def _rows(table: dict[tuple[int, ...], str]) -> dict[str, tuple[int, ...]]:
    return {name: positions for positions, names in table.items() for name in names.split()}


# Ops that only place elements, by name or by overload: the positions of the arguments that hold those elements.
MOVES = _rows(
    {
        (): """zeros zeros_like new_zeros zero _efficientzerotensor empty empty_like new_empty empty_strided
            new_empty_strided empty_permuted""",
        (0,): """clone alias detach contiguous lift_fresh lift _to_copy to type_as convert_element_type view_of
            resolve_conj resolve_neg view.default view_copy.default _unsafe_view reshape reshape_as view_as flatten
            unflatten squeeze unsqueeze split_dim collapse_view collapse expand expand_as broadcast_to
            broadcast_in_dim repeat permute t numpy_T transpose stack cat concat concatenate split split_with_sizes
            chunk unbind slice select narrow index _unsafe_index index_select gather take embedding masked_select
            flip rev unfold diagonal tril triu as_strided scalar_tensor reflection_pad1d reflection_pad2d
            reflection_pad3d replication_pad1d replication_pad2d replication_pad3d""",
        (1,): "copy full full_like fill",
        (2,): "new_full",
        (0, 1): "slice_scatter select_scatter diagonal_scatter as_strided_scatter",
        (0, 2): "masked_fill masked_scatter index_put _unsafe_index_put put constant_pad_nd",
        (0, 3): "index_copy index_fill scatter.src scatter.value pad",
        (1, 2): "where.self where.ScalarSelf where.ScalarOther where.Scalar",
    }
)
# Ops that only add elements up, with real weights.
SUMS = _rows(
    {
        (0,): "neg _neg_view sum mean cumsum trace unfold_backward im2col col2im",
        (0, 1): "add sub rsub linspace",
        (0, 3): "scatter_add index_add",
    }
)


def row_of(op: Any, table: dict[str, Any]) -> Any:
    """A view's copying twin shares its row."""
    names = (f"{op._opname}.{op._overloadname}", op._opname, op._opname.removesuffix("_copy"))
    return next((table[name] for name in names if name in table), None) if op.namespace in ("aten", "prims") else None


def leaves_of(call: Call) -> Iterable[Any]:
    leaves: list[Any] = pytree.tree_leaves((call.examples, call.result))
    return leaves


def retyped(example: Any, dtype: Any) -> Any:
    """A fake tensor with the example's layout."""
    with example.fake_mode if hasattr(example, "fake_mode") else torch.device("meta"):
        blank = torch.empty_strided(example.shape, example.stride(), dtype=dtype)
        offset = example.storage_offset()
        return (
            blank if isinstance(offset, int) and not offset else blank.as_strided(blank.shape, blank.stride(), offset)
        )


def on_plain(
    call: Call, data: Collection[int], element: Callable[[Any, Any], Any], plain: Callable[[Any], Any]
) -> Call:
    """The call with `element(value, example)`, which gives such a pair, for each leaf of the arguments at `data`.

    `plain` gives the example for any other leaf. An encoded tensor among those lends only its shape.
    """
    args, examples = list(call.args), list(pytree.tree_map(plain, call.examples[0]))
    for index in (index for index in data if index < len(args)):
        given, seen = call.args[index], call.examples[0][index]
        if isinstance(given, list | tuple):
            args[index], examples[index] = map(list, zip(*map(element, given, seen), strict=True))
        elif given is not None:
            args[index], examples[index] = element(given, seen)
    ours = pytree.tree_map_only(torch.dtype, plain, (args, dict(call.kwargs)))
    keywords, result = pytree.tree_map(plain, (dict(call.examples[1]), call.result))
    return Call(call.op, ours[0], ours[1], (examples, keywords), result)
