"""One callable method of a session."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.ir import Array, Value
from delegate_sdk.runtime.arguments import check_mutated, contiguous, flatten, pairs_of, unflatten, view_of
from delegate_sdk.runtime.plan import Plan
from delegate_sdk.runtime.state import CLOSED, State, out_of_memory

if TYPE_CHECKING:
    from delegate_sdk.runtime.flow import FlowPlan


class Caller:
    def __init__(self, name: str, state: State) -> None:
        method = state.plans[name].method
        self._name, self._state, self._signature = name, state, method.signature
        # Values of their own, since the method's may lead to its weights, which closing must let go.
        self._inputs = [Value(value.name, value.type) for value in method.inputs[: method.signature.arguments.leaves]]
        self._views = [pairs_of if kind == "complex" else view_of for kind in method.signature.arguments.leaf_kinds]

    def entry_point(self) -> Callable[..., Any]:
        """What users call: this, or a backend's faster stand-in. Plans a static method now."""
        if not all(value.type.is_static for value in self._inputs):
            return self
        plans = self._state.plans[self._name]
        plan = plans.get(tuple(value.type.static_shape for value in self._inputs))
        signature, variant = self._signature, plans.method.variants[0]
        single = signature.result.kind == "tensor"
        leaves = (*signature.arguments.children, *([signature.result] if single else signature.result.children))
        if (
            isinstance(plan, Plan)
            and len(variant.steps) == 1
            and not plan.stateful
            and (variant.steps[0].inputs, variant.steps[0].outputs) == (variant.inputs, variant.outputs)
            and (single or signature.result.kind == "tuple")
            and all(leaf.kind == "tensor" for leaf in leaves)
            and signature.positional == len(variant.inputs)
            and signature.result.leaves == len(variant.outputs)
        ):
            call = plan.calls[0]
            return call.loaded.shortcut(call.run, self, single)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature, state = self._signature, self._state
        with state.turns.call():
            if state.closed:
                raise DelegateError(CLOSED)
            leaves = flatten(signature, args, kwargs)
            views = [see(x, v.name, v.type) for see, x, v in zip(self._views, leaves, self._inputs, strict=True)]
            if signature.mutates:
                check_mutated(signature, views, [value.name for value in self._inputs])
            shapes = tuple([view.shape for view in views])
            try:
                plan = state.plans[self._name].get(shapes)
                arrays = [contiguous(view, value.type) for view, value in zip(views, self._inputs, strict=True)]
                results = self._run_with_state(plan, arrays) if plan.stateful else plan.run(arrays, state)
            except MemoryError as error:
                doing = f"running on inputs of the shapes {[*map(list, shapes)]}"
                raise out_of_memory(doing, error, "use smaller inputs") from error
        for index, result in zip(reversed(signature.mutates), reversed(results), strict=False):
            np.copyto(views[index], result)
        return unflatten(signature.result, iter(results))

    def _run_with_state(self, plan: Plan | FlowPlan, arrays: list[Array]) -> list[Array]:
        signature, state = self._signature, self._state
        lock = state.turns.locks["state"]
        if lock._is_owned():
            raise DelegateError("this thread is already in a call that uses the state; call again once that returns")
        with lock:
            if state.torn:
                raise DelegateError("an earlier call stopped while it was changing the state; call session.reset()")
            state.changes += 1
            results = plan.run([*arrays, *(state.arrays[name] for name in signature.reads)], state)
            state.arrays.update(zip(signature.writes, results[signature.result.leaves :], strict=False))
            state.torn = False
        return results
