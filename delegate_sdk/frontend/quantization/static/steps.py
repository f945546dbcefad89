"""Decides which ops compute on codes."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.core_ops import VIEWS, maker
from delegate_sdk.frontend.quantization.draft import Draft, dtype_of, is_dequantize
from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.passes.qdq import CLAMPS

# They choose among their operand's codes, so the result keeps its scale.
KEEPERS = (*VIEWS, "expand", "take", "index", "gather", "max_pool", "max", "min", "relu")
# For a backend that lists no ops. They join layers if their operands are codes already, so masks are never rounded.
USUAL = (*VIEWS, "max_pool", "relu", "add", "sub", "mul", "mean", "concat", "avg_pool", "adaptive_avg_pool")
WEIGHTED = ("linear", "conv", "conv_transpose")
# Only their first operand is data.
_WITH_PARAMETERS = (*WEIGHTED, "layer_norm", "rms_norm", "group_norm", "batch_norm")
_NORMS = ("layer_norm", "rms_norm", "rsqrt")  # the last is in those that a model spells out


@dataclasses.dataclass
class Step:
    """An op on codes. `last` is the clamp that is rounded with it, or else the node itself."""

    node: Any
    op: str
    operands: list[Any]  # those to round
    last: Any
    last_op: str | None
    gives_codes: bool

    @property
    def keeps_scale(self) -> bool:
        return self.op in KEEPERS and len(self.operands) == 1


@dataclasses.dataclass
class Placement:
    needs: QuantizationNeeds
    core_ops: Mapping[str, tuple[str, ...]]
    layers: Mapping[str, str]  # whose weights get codes, with their core ops
    skipped: Callable[[Any], bool]
    masks: Collection[str] = ()  # values that hold infinities, or stand-ins for them

    def op(self, node: Any) -> str | None:
        names = self.core_ops.get(node.name, ())
        return self.layers.get(node.name) or (names[0] if len(names) == 1 else None)

    def takes(self, op: str | None) -> bool:
        return op in VIEWS or op in (USUAL if self.needs.ops is None else self.needs.ops)

    def steps(self, draft: Draft) -> list[Step]:
        nodes = [node for node in draft.graph.nodes if dtype_of(node) == torch.float32]
        floats = self.float_parts(draft)
        coded = {node.args[0] for node in nodes if self.layers.get(node.name) in WEIGHTED}
        made, data, steps = set(), _data(draft, self.layers) - self._under_float_roots(nodes), []
        for node in nodes:
            if node in made or node.op != "call_function" or (op := self.op(node)) is None:
                continue
            operands = self._operands(draft, node, op)
            if op in WEIGHTED:
                fits = node.name in self.layers
            elif not self.takes(op) or self.skipped(node) or node in floats:
                fits = False
            elif op in VIEWS or (self.needs.ops is None and op in KEEPERS):
                fits = len(operands) == 1 and operands[0] in made
            elif self.needs.ops is None:
                fits = _only_tensors(node, op) and all(x in made or x in coded for x in operands)
            else:
                fits = node in data and not any(x.name in self.masks for x in (node, *operands))
            if fits and all(dtype_of(x) == torch.float32 for x in operands):
                last = self._last(node, op)
                steps.append(step := Step(node, op, operands, last, self.op(last), node not in floats))
                made.update([step.last] * step.gives_codes)
        coded = made | {step.node for step in steps}
        return [step for step in steps if step.node.name in self.layers or not self._is_alone(step, coded)]

    def _under_float_roots(self, nodes: list[Any]) -> set[Any]:
        """What only feeds a square root in float, as in a norm that is spelled out. Squares span too much for codes."""
        found = {node for node in nodes if self.op(node) in ("sqrt", "rsqrt") and not self.takes(self.op(node))}
        for node in reversed(nodes):
            found.update([node] * (self.op(node) not in WEIGHTED and bool(node.users) and found.issuperset(node.users)))
        return found

    def _is_alone(self, step: Step, coded: set[Any]) -> bool:
        """Between ops that stay in float, rounding would only lose accuracy."""
        near = [*(x for x in step.operands if x.op != "placeholder" or x.meta["val"].ndim), *step.last.users]
        return all(x.op == "call_function" and x not in coded and self.op(x) not in VIEWS for x in near)

    def _operands(self, draft: Draft, node: Any, op: str) -> list[Any]:
        operands = [x for x in maker(node).all_input_nodes if _is_float(x) and not is_dequantize(x)]
        if op in WEIGHTED or node.name in self.layers:
            return [node.args[0]] * (op in WEIGHTED)
        return operands[:1] if op in _WITH_PARAMETERS else operands

    def _last(self, node: Any, op: str) -> Any:
        """A clamp after an op is rounded with it, so that no codes are spent on values that it removes."""
        user = next(iter(node.users)) if len(node.users) == 1 and op not in KEEPERS else None
        fits = user and self.op(user) in CLAMPS and user.all_input_nodes == [node] and not self.skipped(user)
        return user if fits else node

    def float_parts(self, draft: Draft) -> set[Any]:
        """Where the backend has float kernels: a transformer's residual stream, its norms, and the blocks on them.

        A few of their numbers are hundreds of times the rest, so one scale would round the rest away.
        The layers among them read codes, and give floats.
        """
        nodes = draft.graph.nodes if self.needs.float_kernels else ()
        norms = [node for node in nodes if not set(self.core_ops.get(node.name, ())).isdisjoint(_NORMS)]
        stream = self._reach(norms, lambda node: [x for x in node.all_input_nodes if x.op != "placeholder"])
        return stream | self._reach(self._reach(norms, lambda node: node.users), lambda node: node.users, False)

    def _reach(self, starts: Iterable[Any], near: Callable[[Any], Iterable[Any]], ends: bool = True) -> set[Any]:
        """The nodes from `starts` as far as the next layers, with those if `ends`."""
        found = set(starts)
        pending = list(found)
        while pending:
            for node in near(pending.pop()):
                is_layer = self.op(node) in WEIGHTED
                if node not in found and (ends or not is_layer):
                    found.add(node)
                    pending += [node] * (not is_layer)
        return found


def _is_float(node: Any) -> bool:
    return bool(dtype_of(node) and dtype_of(node).is_floating_point)


def _only_tensors(node: Any, op: str) -> bool:
    return op not in ("add", "sub", "mul") or (op_name(node) == op and all(map(_is_float, node.args)))


def _data(draft: Draft, layers: Collection[str]) -> set[Any]:
    """The values that come from float inputs, state or layers. Others, as of positions, are not rounded alone."""
    found = {node for node in (*draft.user_inputs, *draft.updates()) if _is_float(node)}
    for node in draft.graph.nodes:
        if node.name in layers or is_dequantize(node) or not found.isdisjoint(node.all_input_nodes):
            found.update([node] * (_is_float(node) or isinstance(node.meta.get("val"), tuple | list)))
    return found
