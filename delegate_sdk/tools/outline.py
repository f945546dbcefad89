"""Where each step lies among a variant's branches and loops, and in the model's source."""

from collections.abc import Iterator

from delegate_sdk.format.description import nested
from delegate_sdk.format.parts import ControlStep, Step, Variant
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Node
from delegate_sdk.ops.control import ROLES

NOUNS = {"measure": "size", "cond": "branch", "while": "loop", "scan": "scan"}
HEADINGS = {
    ("cond", "true"): "if true",
    ("cond", "false"): "if false",
    ("while", "test"): "test",
    ("while", "body"): "while it holds",
    ("scan", "body"): "for each row",
}


def bodies(step: ControlStep) -> Iterator[tuple[str, Variant]]:
    return zip(ROLES[step.kind], step.bodies, strict=True)


def source_line(node: Node) -> str:
    return next((source.line for source in node.sources if source.line), "")


def controls(variant: Variant) -> list[ControlStep]:
    return [step for step in variant.walk() if isinstance(step, ControlStep)]


def step_numbers(program: Program) -> dict[int, int]:
    """By each step's id, its place in `describe`'s "steps", or for a control step, in its "control"."""
    variants = [variant for method in program.methods.values() for variant in method.variants]
    calls = enumerate(step for variant in variants for step in variant.calls)
    others = enumerate(step for variant in variants for step in controls(variant))
    return {id(step): number for number, step in (*calls, *others)}


def enclosing(variant: Variant) -> dict[int, list[str]]:
    """By each step's id, the bodies that hold it, as `describe` names them."""
    return {id(item): within for item, within in nested(variant) if isinstance(item, Step)}
