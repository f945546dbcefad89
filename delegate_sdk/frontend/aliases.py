"""Finds the views that a program's writes pass through, so that removing mutation loses none of them.

PyTorch believes an op's schema. Some schemas promise a new tensor, yet the op may return a view or its very
operand: einsum("ii->i"), meshgrid, or a dropout outside training. So the ops near a write are tried on fake tensors.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.decompose import COMPOSITE, is_composite
from delegate_sdk.frontend.tensors import Refusal

aten = torch.ops.aten
# Views that are not made of other ops, each with a twin whose schema admits to it.
_DECLARED_TWINS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.lift.default: aten.alias.default,
    aten.data.default: aten.alias.default,
}
# Their schemas hide that they update running statistics: (the statistics' position, the training flag's).
_HIDDEN_WRITERS = dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm", "_batch_norm_impl_index"), (3, 5))
_CONTROL = ("cond", "while_loop", "scan", "map_impl")
Trial = dict[Any, int]  # values for some of the program's size symbols; the others keep the example's


def op_name(node: Any) -> str:
    """An ATen node's op without its overload; "" for other nodes."""
    return str(node.target._opname) if getattr(node.target, "namespace", "") == "aten" else ""


def is_region(node: Any) -> bool:
    """Whether the node runs a subgraph under no_grad or autocast."""
    return node.op == "call_function" and getattr(node.target, "__name__", "").startswith("wrap_with")


def body_operands(node: Any) -> list[Any]:
    """What each body of a branch or a loop takes, in order; nothing for other nodes."""
    is_control = isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _CONTROL
    return [x for group in node.args if isinstance(group, list | tuple) for x in group] if is_control else []


def modules_of(node: Any) -> list[Any]:
    """Those that a node runs."""
    found = [getattr(node.graph.owning_module, x.target, None) for x in node.all_input_nodes if x.op == "get_attr"]
    return [module for module in found if isinstance(module, torch.fx.GraphModule)]


def written_by(node: Any) -> list[Any]:
    """The operands that the node changes in place."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    parameters = node.target._schema.arguments
    given = {**dict(zip((p.name for p in parameters), node.args, strict=False)), **node.kwargs}
    written = [p for p in parameters if p.alias_info and p.alias_info.is_write]
    if node.target._opname in _HIDDEN_WRITERS:
        first, training = _HIDDEN_WRITERS[node.target._opname]
        written = parameters[first : first + 2] if given.get(parameters[training].name, True) else []
    return [x for x in pytree.tree_leaves([given.get(p.name) for p in written]) if isinstance(x, torch.fx.Node)]


class Aliases:
    def __init__(self, module: Any) -> None:
        self._passed: dict[Any, Any] = {}  # a tensor that enters a body or region, or leaves one: its other node
        self.nodes = list(self._flattened(module))
        self._mode = FakeTensorMode()
        self._follow({})

    def _follow(self, trial: Trial) -> None:
        self._viewed = functools.cache(functools.partial(self._try, trial=trial))
        self.writes = [(node, self.chain(target)) for node in self.nodes for target in written_by(node)]

    def at(self, trial: Trial) -> "Aliases":
        """Those of eager PyTorch at other sizes."""
        other = copy.copy(self)
        other._follow(trial)
        return other

    @property
    def written(self) -> set[Any]:
        """The nodes that own the memory that is written."""
        return {chain[-1] for _, chain in self.writes}

    def shared(self) -> list[Any]:
        """Those, and the nodes that give views of them."""
        shared = self.written
        for node in self.nodes:
            if node not in self._passed and shared.isdisjoint(node.all_input_nodes):
                continue
            if self._passed.get(node) in shared or not shared.isdisjoint(self._viewed(node)):
                shared.add(node)
        return [node for node in self.nodes if node in shared]

    def declared_targets(self) -> dict[Any, Callable[..., Any]]:
        """For each undeclared view of memory that is written, a target that makes it with declared views."""
        owners = self.written
        views = [x for x in self.shared() if x not in owners and isinstance(x.target, torch._ops.OpOverload)]
        return {x: _DECLARED_TWINS.get(x.target) or _opened(x.target) for x in views if not _declares_view(x.target)}

    def _flattened(self, module: Any) -> Iterator[Any]:
        for node in module.graph.nodes:
            for body in modules_of(node) if (operands := body_operands(node)) else ():
                self._passed.update(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
                yield from self._flattened(body)
            if not is_region(node):
                yield node
                continue
            body = getattr(module, next(x.target for x in node.all_input_nodes if x.op == "get_attr"))
            inputs, results = body.graph.find_nodes(op="placeholder"), body.graph.output_node().args[0]
            self._passed.update(zip(inputs[::-1], node.args[::-1], strict=False))
            self._passed.update({user: results[user.args[1]] for user in node.users if user.target is operator.getitem})
            yield from self._flattened(body)

    def chain(self, node: Any) -> list[Any]:
        """The node, the one whose memory it views, and so on to the memory's owner."""
        chain = [node]
        while isinstance(base := self._base(chain[-1]), torch.fx.Node):
            chain.append(base)
        return chain

    def _base(self, node: Any) -> Any:
        if node in self._passed:
            return self._passed[node]
        whole, index = node.args if node.target is operator.getitem else (node, 0)
        return dict(enumerate(self._viewed(whole))).get(index)

    def _try(self, node: Any, trial: Trial) -> list[Any]:
        """For each of the node's results, the operand whose memory it shares, or None."""
        op, recorded = node.target, pytree.tree_leaves(node.meta.get("val"))
        if op is operator.getitem:
            return [node.args[0]] if self._base(node) else []
        if not isinstance(op, torch._ops.OpOverload):
            return []
        if op._schema.is_mutable and _declares_view(op):
            return written_by(node)
        if is_composite(op) and op not in _DECLARED_TWINS:
            try:
                with self._mode:
                    sized = functools.partial(typical, trial=trial)
                    operands = {x: pytree.tree_map(sized, x.meta["val"]) for x in node.all_input_nodes}
                    args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
                    results = pytree.tree_leaves(op(*args, **kwargs))
                owners = {_memory(x): operand for operand, x in operands.items() if isinstance(x, torch.Tensor)}
                # Under autocast, the recorded result may be a copy in another dtype.
                pairs = zip(results, recorded, strict=True)
                return [owners.get(_memory(x)) if x.dtype == old.dtype else None for x, old in pairs]
            except Exception:
                if trial:  # PyTorch may have no answer at those sizes
                    return self._try(node, {})
                # It needs data, or gives no tensor; its schema is all that there is to go by.
        return [node.args[0]] * len(recorded) if _declares_view(op) or op in _DECLARED_TWINS else []


def _declares_view(op: Any) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def _opened(op: Any) -> Callable[..., Any]:
    """`op` as the ops that its C++ is made of. PyTorch's Python version, where it has one, may copy."""

    def view(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # or the tracer's mode would call the op itself again
            result = op._op_dk(COMPOSITE, *args, **kwargs)
        if _memories(result).isdisjoint(_memories((args, kwargs))):
            raise Refusal(f"{op} returns a view that its schema does not declare; clone it before any write")
        return result

    return view


def _memory(tensor: Any) -> int:
    inner = tensor.elem if isinstance(tensor, FunctionalTensor) else tensor  # each wrapper has a storage of its own
    return int(inner.untyped_storage()._cdata)


def _memories(tree: Any) -> set[int]:
    return {_memory(x) for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)}


def typical(example: Any, trial: Trial | None = None) -> Any:
    """The example with the sizes that it had at export, or the trial's, and memory of its own."""
    if isinstance(example, torch.Tensor):
        shape, strides = ([typical(n, trial) for n in sizes] for sizes in (example.shape, example.stride()))
        return torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
    if trial and isinstance(example, torch.SymInt):
        # In two steps, since a program from a .pt2 file also has values for whole expressions.
        return int(example.node.expr.subs(trial).xreplace(example.node.shape_env.backed_var_to_val))
    return example.node.hint if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool) else example
