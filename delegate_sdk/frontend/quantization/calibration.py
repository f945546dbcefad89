"""The user's typical calls, and a way to run a draft on them and watch its values."""

import contextlib
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.fx._pytree import tree_flatten_spec
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.weights import STATE_WRITES
from delegate_sdk.progress import counted

NOT_FINITE = "a result is not finite during calibration; calibrate on finite inputs"


class Calls:
    """The calibration, checked and flattened. It is read once, and kept in a file, so that it takes no memory."""

    def __init__(self, draft: Draft, calibration: Iterable[Any], file: IO[bytes]) -> None:
        self._file, self._starts = file, []
        for index, call in enumerate(calibration):
            leaves = _leaves(draft, call, f"calibration[{index}]")
            self._starts.append(self._file.tell())
            # A copy, since a view would bring all that it was cut from.
            pickle.dump(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), leaves), self._file)
        if not self._starts:
            raise DelegateError("the calibration is empty; pass a few typical calls, as in calibration=[(x1,), (x2,)]")

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[Any]]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)

    def shown(self, work: str) -> Iterator[list[Any]]:
        return counted(work, self, len(self))


@contextlib.contextmanager
def running_call(index: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        raise DelegateError(
            f"the model fails on calibration[{index}]: {error}; calibrate on finite inputs that it accepts"
        ) from error


class Runner:
    """Runs a draft on one call after another, and carries its state between them. The draft's own stays as it is."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self.count = draft, 0
        self._tensors = dict(draft.tensors)
        self._nodes = list(draft.graph.nodes)
        self._last_readers = {x: node for node in self._nodes for x in node.all_input_nodes}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def run(self, leaves: Sequence[Any], watch: Callable[[Any, Any], None] = lambda node, value: None) -> list[Any]:
        """The user's results. `watch` gets each node with its value."""
        draft, given, values = self._draft, iter(leaves), dict[Any, Any]()
        for node in self._nodes[:-1]:
            with running_call(self.count):
                values[node] = self._compute(node, values, given)
            watch(node, values[node])
            for x in node.all_input_nodes:
                if self._last_readers[x] is node:
                    del values[x]
        results = map_arg(self._nodes[-1].args[0], values.__getitem__)
        for spec, result in zip(draft.outputs, results, strict=True):
            if spec.kind in STATE_WRITES:
                self._tensors[spec.target] = torch.empty_like(self._tensors[spec.target]).copy_(result)
        self.count += 1
        return [results[place] for place in draft.user_outputs]

    def _compute(self, node: Any, values: Mapping[Any, Any], given: Iterator[Any]) -> Any:
        if node.op == "placeholder":
            target = self._draft.inputs[node.name].target
            return self._tensors[target] if target else next(given)
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._draft.module)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return node.target(*args, **kwargs)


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
    inputs = draft.user_inputs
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
