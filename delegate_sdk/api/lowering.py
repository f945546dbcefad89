"""`lower`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from delegate_sdk.api import require_torch
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Graph

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def lower(
    exported: ExportedProgram | Graph | Mapping[str, ExportedProgram] | Mapping[str, Graph],
    backends: Sequence[object] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
    strict: bool = False,
    *,
    extensions: Sequence[object] = (),
    buckets: Mapping[str, Any] | Sequence[Any] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Program:
    """Lowers an exported program, or a dict of them by method name, which then share weights and state.

    An `ir.Graph` can stand for a program, and needs no torch. Its method takes the inputs by position, and returns a
    tuple of the outputs.

    Each of `backends`, in order, takes what it can, and the host runs the rest; with `strict`, work left to
    the host is an error. A backend is an installed plugin's name, or a module or object with the hooks.
    `options` holds each backend's options under its name. `extensions` are objects whose hooks wrap or
    override each backend's, the last outermost.

    `buckets` names sizes of a dynamic model, each lowered with static shapes and shared weights: by `Dim` name,
    as in {"batch": [1, 8]} or [{"batch": 1, "length": 16}], or by input shape, as in [{"x": (8, 64)}]. Other
    sizes run with a warning on the host and the backends that take dynamic shapes; `strict` refuses them.
    `dump` is a folder that receives the graph after each pass, as text.
    """
    from delegate_sdk.lowering.pipeline import find_buckets, find_targets, graph_methods, lower_graphs
    from delegate_sdk.progress import stage

    methods, state = graph_methods(exported), dict[str, Any]()
    if not methods:
        require_torch("lowering")
    targets = find_targets(backends, options, extensions)
    buckets = find_buckets(buckets, options, targets)
    if not methods:
        from delegate_sdk.frontend.methods import import_methods

        torch_ops = {name: f for target in reversed(targets) for name, f in target.plugin.backend.torch_ops.items()}
        with stage("importing the exported program"):
            methods, state = import_methods(exported, torch_ops)
    return lower_graphs(methods, state, targets, strict, buckets=buckets, dump=dump)
