"""Checks the user's calls, and runs PT2E on a draft: observers in, calls through, quantize and dequantize ops out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import Draft

NOT_FINITE = "a result is not finite during calibration; calibrate on finite inputs"


def checked_calls(draft: Draft, calibration: Iterable[Any]) -> Iterator[list[Any]]:
    """Each call's flat inputs."""
    index = None
    for index, call in enumerate(calibration):
        yield _leaves(draft, call, f"calibration[{index}]")
    if index is None:
        raise DelegateError("the calibration is empty; pass a few typical calls, as in calibration=[(x1,), (x2,)]")


@contextlib.contextmanager
def running_call(index: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        raise DelegateError(
            f"the model fails on calibration[{index}]: {error}; calibrate on finite inputs that it accepts"
        ) from error


def quantize_activations(draft: Draft, quantizer: Any, calibration: Iterable[Any]) -> None:
    # PT2E folds any batch norm that follows a layer, even where the layer has other users. Those that
    # are safe to fold are gone, so the rest pass through it as plain functions. So do loops, whose
    # bodies it would edit: they are shared with the caller's program.
    hidden = {
        node.name: node.target
        for node in draft.graph.nodes
        if "batch_norm" in op_name(node) or isinstance(node.target, torch._ops.HigherOrderOperator)
    }
    _retarget(draft, {name: _disguised(op) for name, op in hidden.items()})
    draft.module = prepare_pt2e(draft.module, quantizer)
    state: dict[str, Any] = {}
    for index, leaves in enumerate(checked_calls(draft, calibration)):
        with running_call(index):
            draft.run(leaves, state)
    for observer in draft.module.children():
        if isinstance(observer, MinMaxObserver) and (observer.min_val.isnan() or observer.max_val == np.inf):
            raise DelegateError(NOT_FINITE)
    draft.module = convert_pt2e(draft.module, fold_quantize=False)
    _retarget(draft, hidden)


def _disguised(op: Any) -> Callable[..., Any]:
    def plain(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return plain


def _retarget(draft: Draft, targets: Mapping[str, Any]) -> None:
    for node in draft.graph.nodes:
        node.target = targets.get(node.name, node.target)


def _leaves(draft: Draft, call: Any, label: str) -> list[Any]:
    """One call's flat inputs, checked against the exported program's."""
    source = draft.source
    spec = source.call_spec.in_spec
    count, keywords = spec.child(0).num_children, spec.child(1).context
    args: Any
    if isinstance(call, Mapping):
        args, kwargs = (
            ((call,), {}) if (count, keywords) == (1, []) and spec.child(0).child(0).type is dict else ((), call)
        )
    elif not isinstance(call, tuple | list):
        args, kwargs = (call,), {}
    elif len(call) == 2 and isinstance(call[0], tuple) and isinstance(call[1], Mapping) and (keywords or count != 2):
        args, kwargs = call
    else:
        args, kwargs = call, {}
    signature = source.module_call_graph[0].signature
    names = [*list((signature and signature.forward_arg_names) or range(count))[:count], *keywords]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if given.keys() != set(names) or len(args) + len(kwargs) != len(names):
        raise DelegateError(
            f"{label} has {len(args)} arguments and the keywords {list(kwargs)}, but the model takes {names}; "
            "give each call as a tuple of arguments, a dict of keywords, or an (args, kwargs) pair"
        )
    nested = tuple(given[name] for name in names[:count]), {name: given[name] for name in keywords}
    inputs = [node for node in draft.placeholders if not draft.inputs[node.name].target]
    try:
        leaves = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in tree_flatten_spec(nested, spec)]
        paths = [((pytree.SequenceKey(0), pytree.SequenceKey(i)), leaf) for i, leaf in enumerate(leaves)]
        _check_input_constraints_for_graph(inputs, paths, source.range_constraints)
        for node, leaf in zip(inputs, leaves, strict=True):
            if isinstance(example := node.meta["val"], torch.Tensor) and leaf.dtype != example.dtype:
                raise TypeError(f"{node.name} must be {example.dtype}, not {leaf.dtype}")
    except (RuntimeError, LookupError, TypeError) as error:
        raise DelegateError(f"{label} does not fit the exported program: {error}") from error
    return leaves
