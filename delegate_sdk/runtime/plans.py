"""A method's plans, one for each set of shapes that it has met lately."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from delegate_sdk.errors import InputError
from delegate_sdk.format.limits import LoadLimits, check_arena
from delegate_sdk.format.parts import Method, Variant
from delegate_sdk.ir import dims
from delegate_sdk.runtime.plan import Plan
from delegate_sdk.runtime.sizes import bind_sizes
from delegate_sdk.runtime.step import MAX_PLANS, LoadedStep
from delegate_sdk.runtime.turns import Turns
from delegate_sdk.runtime.wiring import method_wiring

if TYPE_CHECKING:
    from delegate_sdk.runtime.flow import Flow, FlowPlan


class Plans:
    def __init__(
        self,
        method: Method,
        steps: Mapping[int, LoadedStep],
        limits: LoadLimits,
        turns: Turns,
        release_pages: Callable[[], None],
    ) -> None:
        self.method, self.steps, self._limits, self._turns = method, steps, limits, turns
        self._release_pages = release_pages
        self._plans: OrderedDict[tuple[tuple[int, ...], ...], Plan | FlowPlan] = OrderedDict()
        self._flows: dict[int, Flow] = {}  # by the variant's id
        self._warned: set[str] = set()

    def get(self, shapes: tuple[tuple[int, ...], ...]) -> Plan | FlowPlan:
        try:  # with no lock, so that a known shape never waits for another to be planned
            self._plans.move_to_end(shapes)
            return self._plans[shapes]
        except KeyError:
            pass
        method, signature = self.method, self.method.signature
        sizes = bind_sizes(method.inputs[: len(shapes)], shapes, signature)
        for variant in method.variants:
            if variant.sizes.items() <= sizes.items():
                self._warn(variant, sizes)
                if sizes:
                    check_arena(variant, sizes, self._limits)
                with self._turns.locks["planning"]:  # one for the model, whose payloads share packed weights
                    plan = self._plans[shapes] = self._plans.get(shapes) or self._plan(variant, sizes)
                    if len(self._plans) == 1:  # backends have packed their weights by now
                        self._release_pages()
                    while len(self._plans) > MAX_PLANS:
                        self._plans.popitem(last=False)
                return plan
        raise InputError(
            f"the file was lowered for the sizes {self._buckets()} only, and got {sizes}; lower it for these too"
        )

    def _plan(self, variant: Variant, sizes: Mapping[str, int]) -> Plan | FlowPlan:
        signature, steps = self.method.signature, self.steps
        stateful = bool(signature.reads) or any(steps[id(step)].owns_state for step in variant.calls)
        wiring = method_wiring(variant, steps, signature)
        if variant.has_control:
            from delegate_sdk.runtime.flow import Flow, FlowPlan  # few models need it, so few pay for the import

            if id(variant) not in self._flows:
                self._flows[id(variant)] = Flow(variant, wiring, steps, self._limits, self._turns)
            return FlowPlan(self._flows[id(variant)], sizes, stateful)
        try:
            return Plan(wiring, steps, sizes, stateful)
        except MemoryError:
            check_arena(variant, sizes, self._limits, read_graphs=True)  # a limit that is passed says more
            raise

    def _buckets(self) -> list[dict[str, int]]:
        return [dict(variant.sizes) for variant in self.method.variants if variant.sizes]

    def _warn(self, variant: Variant, sizes: Mapping[str, int]) -> None:
        doubts = {}
        if not variant.sizes and len(self.method.variants) > 1:
            runners = " and ".join(dict.fromkeys(step.backend or "the host" for step in variant.calls)) or "the host"
            doubts["buckets"] = (
                f"the sizes {dict(sizes)} are in none of the buckets {self._buckets()}, so they run on {runners}, as "
                "will any other such sizes; add them to lower(buckets=...) for the static-shape backends to take them"
            )
        for caution in self.method.signature.cautions:
            if dims.substitute(caution.condition, sizes) == 0:
                doubts["traced"] = (
                    f"export traced only sizes where {caution.text}, and this call has {dict(sizes)}; if the model "
                    "tests such a size, as in `if length > 1`, the result is that of the other branch. To be sure, "
                    "export a method for this size; docs/models.md says how"
                )
        for kind in [kind for kind in doubts if kind not in self._warned]:
            warnings.warn(doubts[kind], RuntimeWarning, stacklevel=4)
            self._warned.add(kind)  # afterwards, so that a filter that makes it an error refuses every such call
