"""Shows a backend all of its regions at once, and takes the payloads that it then gives."""

import dataclasses
from collections.abc import Mapping

from delegate_sdk.format.parts import ControlStep, Method, Step, Variant
from delegate_sdk.hooks import Region
from delegate_sdk.lowering.target import Target


def link(methods: Mapping[str, Method], target: Target) -> dict[str, Method]:
    steps = [
        (name, step)
        for name, method in methods.items()
        for variant in method.variants
        for step in variant.calls
        if step.backend == target.name
    ]
    if not steps:
        return dict(methods)
    regions = [Region(name, target.graphs[id(step.payload)][0], step.payload) for name, step in steps]
    payloads = target.plugin.call("delegate_link", regions=regions, options=target.options)
    if payloads is None:
        return dict(methods)
    if [payload.keep_graph for payload in payloads] != [region.payload.keep_graph for region in regions]:
        problem = f"it must give one Payload for each of the {len(regions)} regions, with `keep_graph` unchanged"
        raise target.plugin.fault("delegate_link", "", problem)
    linked = {id(step): payload for (_, step), payload in zip(steps, payloads, strict=True)}

    def relinked(step: Step | ControlStep) -> Step | ControlStep:
        if isinstance(step, ControlStep):
            return dataclasses.replace(step, bodies=tuple(map(within, step.bodies)))
        if (payload := linked.get(id(step))) is None:
            return step
        return dataclasses.replace(step, payload=dataclasses.replace(payload, data=bytes(payload.data)))

    def within(variant: Variant) -> Variant:
        return dataclasses.replace(variant, steps=tuple(map(relinked, variant.steps)))

    return {name: dataclasses.replace(m, variants=tuple(map(within, m.variants))) for name, m in methods.items()}
