"""`cut`: from an exported program and a place in it to two programs."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from delegate_sdk.api import require_torch
from delegate_sdk.errors import DelegateError
from delegate_sdk.format.program import Program

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Halves(NamedTuple):
    sender: Program
    receiver: Program


def cut(
    exported: ExportedProgram,
    at: str | Sequence[str],
    bits: int,
    *,
    trailer: str | None = None,
    hand_over: str | None = None,
    sender_backends: Sequence[object] = (),
    receiver_backends: Sequence[object] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Halves:
    """Cuts after the submodules or graph nodes named in `at`, whose float results travel as `bits`-bit rows.

    This is lossy. The sender holds those parts and all that they depend on, and the receiver holds the rest.
    Each takes those of the model's arguments that it reads, in their order and under their names. With
    `hand_over`, a dtype such as "bfloat16", the receiver stops at the cut and returns its tensors in that dtype.
    """
    require_torch("cutting a model")
    import torch

    from delegate_sdk.distributed.halves import split
    from delegate_sdk.frontend.functional import make_functional
    from delegate_sdk.frontend.methods import import_methods
    from delegate_sdk.hooks.options import check_option_owners
    from delegate_sdk.lowering.pipeline import find_targets, lower_graphs

    if not isinstance(exported, torch.export.ExportedProgram):
        raise DelegateError(f"cut takes the result of torch.export.export, and got {type(exported).__name__}")
    names = [at] if isinstance(at, str) else at
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise DelegateError(f"at must be a submodule's name, as in model.named_modules(), or a list of them: {at!r}")
    sides = [find_targets(backends, None) for backends in (sender_backends, receiver_backends)]
    check_option_owners(options or {}, [target.name for side in sides for target in side])
    sides = [
        find_targets([t.plugin for t in side], {t.name: (options or {}).get(t.name, {}) for t in side})
        for side in sides
    ]
    torch_ops = {name: build for side in sides for t in side for name, build in t.plugin.backend.torch_ops.items()}
    functional = make_functional(exported)
    places = _places(functional, with_nodes=functional is exported)  # retracing renames nodes
    for name in names:
        if name not in places:
            close = difflib.get_close_matches(name, places, 3) or [place for place in places if "." not in place][:12]
            outside = " outside its branches and loops" if any(functional.graph_module.children()) else ""
            raise DelegateError(
                f"the model has no submodule or node {name!r} to cut at{outside}; it has {', '.join(close)}"
            )
    methods, _ = import_methods(functional, torch_ops)
    examples = {node.name: node.meta.get("val") for node in functional.graph.nodes}
    complex_ = {
        name for name, example in examples.items() if isinstance(example, torch.Tensor) and example.is_complex()
    }
    halves = split(*methods["forward"], {name: places[name] for name in names}, bits, trailer, hand_over, complex_)
    return Halves(*(lower_graphs({"forward": half}, {}, side, False) for half, side in zip(halves, sides, strict=True)))


def _places(program: Any, with_nodes: bool) -> dict[str, set[str]]:
    """The names of the nodes that each submodule made. "" is the whole model."""
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    places = {"": {node.name for node in nodes}}
    for node in nodes:
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            parts = path.partition("@")[0].split(".")
            for length in range(1, len(parts) + 1):  # a ModuleList is never called, so it is in no stack
                places.setdefault(".".join(parts[:length]), set()).add(node.name)
    for node in nodes if with_nodes else ():
        places.setdefault(node.name, {node.name})
    return places
