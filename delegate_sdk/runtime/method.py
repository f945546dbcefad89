"""One callable method of a session."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.limits import LoadLimits, check_arena
from delegate_sdk.format.program import Method, Variant
from delegate_sdk.ir import Array, Value
from delegate_sdk.runtime.arguments import check_mutated, contiguous, flatten, unflatten, view_of
from delegate_sdk.runtime.plan import Plan
from delegate_sdk.runtime.sizes import bind_sizes
from delegate_sdk.runtime.state import CLOSED, State, out_of_memory
from delegate_sdk.runtime.step import LoadedStep

MAX_PLANS = 32  # for each method; the least recently used goes


class Caller:
    def __init__(self, method: Method, steps: Sequence[Sequence[LoadedStep]], state: State, limits: LoadLimits) -> None:
        self._variants, self._state = [*zip(method.variants, steps, strict=True)], state
        self._signature, self._limits = method.signature, limits
        # Values of their own, since the method's may lead to its weights, which closing must let go.
        self._inputs = [Value(value.name, value.type) for value in method.inputs[: method.signature.arguments.leaves]]
        self._plans: OrderedDict[tuple[tuple[int, ...], ...], Plan] = OrderedDict()
        self._warned = False

    def entry_point(self) -> Callable[..., Any]:
        """What users call: this, or a backend's faster stand-in. Plans a static method now."""
        if not all(value.type.is_static for value in self._inputs):
            return self
        plan = self._plan(tuple(value.type.static_shape for value in self._inputs))
        signature, variant = self._signature, self._variants[0][0]
        single = signature.result.kind == "tensor"
        leaves = (*signature.arguments.children, *([signature.result] if single else signature.result.children))
        if (
            len(variant.steps) == 1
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
            views = [view_of(leaf, value.name, value.type) for leaf, value in zip(leaves, self._inputs, strict=True)]
            if signature.mutates:
                check_mutated(signature, views, [value.name for value in self._inputs])
            shapes = tuple([view.shape for view in views])
            try:
                plan = self._plan(shapes)
                arrays = [contiguous(view, value.type) for view, value in zip(views, self._inputs, strict=True)]
                results = self._run_with_state(plan, arrays) if plan.stateful else plan.run(arrays, state)
            except MemoryError as error:
                doing = f"running on inputs of the shapes {[*map(list, shapes)]}"
                raise out_of_memory(doing, error, "use smaller inputs") from error
        for index, result in zip(reversed(signature.mutates), reversed(results), strict=False):
            np.copyto(views[index], result)
        return unflatten(signature.result, iter(results))

    def _run_with_state(self, plan: Plan, arrays: list[Array]) -> list[Array]:
        signature, state = self._signature, self._state
        lock = state.turns.locks["state"]
        if lock._is_owned():
            raise DelegateError("this thread is already in a call that uses the state; call again once that returns")
        with lock:
            if state.torn:
                raise DelegateError("an earlier call stopped while it was changing the state; call session.reset()")
            results = plan.run([*arrays, *(state.arrays[name] for name in signature.reads)], state)
            state.arrays.update(zip(signature.writes, results[signature.result.leaves :], strict=False))
            state.torn = False
        return results

    def _plan(self, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        try:  # with no lock, so that a known shape never waits for another to be planned
            self._plans.move_to_end(shapes)
            return self._plans[shapes]
        except KeyError:
            pass
        sizes = bind_sizes(self._inputs, shapes, self._signature.guards)
        for variant, steps in self._variants:
            if variant.sizes.items() <= sizes.items():
                if not variant.sizes and len(self._variants) > 1 and not self._warned:
                    self._warn_of_fallback(variant, sizes)
                if sizes:
                    check_arena(variant, sizes, self._limits)
                with self._state.turns.locks["planning"]:  # one for the session, whose payloads share packed weights
                    plan = self._plans[shapes] = self._plans.get(shapes) or Plan(variant, steps, self._signature, sizes)
                    if len(self._plans) == 1:  # backends have packed their weights by now
                        self._state.program.release_pages()
                    while len(self._plans) > MAX_PLANS:
                        self._plans.popitem(last=False)
                return plan
        offered = [dict(variant.sizes) for variant, _ in self._variants]
        raise InputError(f"the file was lowered for the sizes {offered} only, and got {sizes}; lower it for these too")

    def _warn_of_fallback(self, variant: Variant, sizes: Mapping[str, int]) -> None:
        offered = [dict(other.sizes) for other, _ in self._variants if other.sizes]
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
        self._variants = []
