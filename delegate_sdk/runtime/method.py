"""One callable method of a session."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.program import Method, Variant
from delegate_sdk.ir import Array
from delegate_sdk.runtime.arguments import check_mutated, contiguous, flatten, unflatten, view_of
from delegate_sdk.runtime.plan import LoadedStep, Plan
from delegate_sdk.runtime.sizes import bind_sizes

MAX_PLANS = 32  # for each method; the least recently used goes


class State:
    """What a session's methods share."""

    def __init__(self, initial: Mapping[str, Array]) -> None:
        self.initial = initial
        self.lock = threading.RLock()
        self.closed = False
        self.reset()

    def reset(self) -> None:
        self.arrays = {name: np.array(array, order="C") for name, array in self.initial.items()}
        self.torn = False


class Caller:
    def __init__(self, method: Method, steps: Sequence[Sequence[LoadedStep]], state: State) -> None:
        self._method, self._steps, self._state = method, steps, state
        self._signature = method.signature
        self._inputs = method.inputs[: method.signature.arguments.leaves]
        self._plans: OrderedDict[tuple[tuple[int, ...], ...], Plan] = OrderedDict()
        self._planning = threading.Lock()
        self._warned = False

    def entry_point(self) -> Callable[..., Any]:
        """What users call: this, or a backend's faster stand-in. Plans a static method now."""
        if not all(value.type.is_static for value in self._inputs):
            return self
        plan = self._plan(tuple(value.type.static_shape for value in self._inputs))
        signature, variant = self._signature, self._method.variants[0]
        single = signature.result.kind == "tensor"
        leaves = (*signature.arguments.children, *([signature.result] if single else signature.result.children))
        if (
            len(variant.steps) == 1
            and (variant.steps[0].inputs, variant.steps[0].outputs) == (variant.inputs, variant.outputs)
            and (single or signature.result.kind == "tuple")
            and all(leaf.kind == "tensor" for leaf in leaves)
            and signature.positional == len(variant.inputs)
            and signature.result.leaves == len(variant.outputs)
        ):
            call = plan.calls[0]
            return call.loaded.executable.shortcut(call.run, self, single) or self
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature, state = self._signature, self._state
        if state.closed:
            raise DelegateError("the session is closed; load the file again")
        leaves = flatten(signature, args, kwargs)
        views = [view_of(leaf, value.name, value.type) for leaf, value in zip(leaves, self._inputs, strict=True)]
        if signature.mutates:
            check_mutated(signature, views, [value.name for value in self._inputs])
        plan = self._plan(tuple([view.shape for view in views]))
        arrays = [contiguous(view, value.type) for view, value in zip(views, self._inputs, strict=True)]
        results = self._run_with_state(plan, arrays) if signature.reads else plan.run(arrays)
        for index, result in zip(reversed(signature.mutates), reversed(results), strict=False):
            np.copyto(views[index], result)
        return unflatten(signature.result, iter(results))

    def _run_with_state(self, plan: Plan, arrays: list[Array]) -> list[Array]:
        signature, state = self._signature, self._state
        with state.lock:
            if state.torn:
                raise DelegateError("an earlier call failed while it was changing the state; call session.reset()")
            state.torn = plan.changes_state_early
            results = plan.run([*arrays, *(state.arrays[name] for name in signature.reads)])
            state.arrays.update(zip(signature.writes, results[signature.result.leaves :], strict=False))
            state.torn = False
        return results

    def _plan(self, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        with self._planning:
            if shapes in self._plans:
                self._plans.move_to_end(shapes)
                return self._plans[shapes]
            sizes = bind_sizes(self._inputs, shapes, self._signature.guards)
            for variant, steps in zip(self._method.variants, self._steps, strict=True):
                if variant.sizes.items() <= sizes.items():
                    if not variant.sizes and len(self._steps) > 1 and not self._warned:
                        self._warn_of_fallback(variant, sizes)
                    plan = self._plans[shapes] = Plan(variant, steps, self._signature, sizes)
                    if len(self._plans) > MAX_PLANS:
                        self._plans.popitem(last=False)
                    return plan
        offered = [dict(variant.sizes) for variant in self._method.variants]
        raise InputError(f"the file was lowered for the sizes {offered} only, and got {sizes}; lower it for these too")

    def _warn_of_fallback(self, variant: Variant, sizes: Mapping[str, int]) -> None:
        offered = [dict(other.sizes) for other in self._method.variants if other.sizes]
        runners = " and ".join(dict.fromkeys(step.backend or "the host" for step in variant.steps)) or "the host"
        warnings.warn(
            f"the sizes {dict(sizes)} are in none of the buckets {offered}, so they run on {runners}, as will "
            "any other such sizes; add them to lower(buckets=...) for the static-shape backends to take them",
            RuntimeWarning,
            stacklevel=4,
        )
        self._warned = True  # afterwards, so that a filter that makes it an error refuses every such call

    def close(self) -> None:
        self._plans.clear()
        self._steps = []
