"""From a typed graph to a program. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.format.program import Method, Program, Variant
from delegate_sdk.hooks.options import build_options, check_option_owners
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.ir import Array, Graph
from delegate_sdk.ir.signature import Signature, Tree
from delegate_sdk.lowering.steps import delegate, source_line
from delegate_sdk.lowering.target import Target
from delegate_sdk.passes.simplify import simplify


def find_targets(
    backends: Sequence[object], options: Mapping[str, Mapping[str, Any]] | None, extensions: Sequence[object] = ()
) -> list[Target]:
    if not isinstance(backends, list | tuple):
        raise DelegateError(f"backends must be a list, as in backends=[{backends!r}]")
    plugins = [find_plugin(backend, extensions) for backend in backends]
    names = [plugin.name for plugin in plugins]
    if len(set(names)) < len(names):
        raise DelegateError(f"a backend is listed twice in {names}; list each once")
    check_option_owners(options or {}, names)
    return [Target(p, build_options(p.name, p.backend.options, (options or {}).get(p.name))) for p in plugins]


def lower_graphs(
    methods: Mapping[str, tuple[Graph, Signature]], state: Mapping[str, Array], targets: Sequence[Target], strict: bool
) -> Program:
    """Simplifies and lowers each method's graph, which is used up."""
    lowered = {}
    for name, (graph, signature) in methods.items():
        simplify(graph)
        name_uniquely(graph)
        graph.verify()
        variant = delegate(graph, targets)
        if strict:
            _refuse_host_work(name, variant)
        lowered[name] = Method(signature, variant.inputs, (variant,))
    return Program(lowered, state)


def positional_signature(graph: Graph) -> Signature:
    """The signature of a bare graph: tensors by position, and a tuple of tensors back."""
    leaf = Tree("tensor")
    arguments = Tree("dict", (leaf,) * len(graph.inputs), tuple(f"input_{i}" for i in range(len(graph.inputs))))
    return Signature(arguments, len(graph.inputs), Tree("tuple", (leaf,) * len(graph.outputs)))


def name_uniquely(graph: Graph) -> None:
    """Rules reuse the names of the nodes they replace; reports and per-node options need each name once."""
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs), *graph.constants]
    taken, seen, counts = {value.name for value in values}, set(), dict[str, int]()
    for value in values:
        if (stem := value.name) in seen:
            while value.name in taken:
                counts[stem] = counts.get(stem, 0) + 1
                value.name = f"{stem}.{counts[stem]}"
            taken.add(value.name)
        seen.add(value.name)


def _refuse_host_work(method: str, variant: Variant) -> None:
    reasons: dict[str, list[str]] = {}
    for entry in variant.declined:
        reasons.setdefault(entry.node, []).append(f"{entry.backend}: {entry.reason}")
    lines = [
        f"  {node.name} ({node.op.labels[0]}): {'; '.join(reasons.get(node.name, ['no backend takes it']))}"
        + (f"\n      at {source_line(node)}" if source_line(node) else "")
        for step in variant.steps
        if step.backend is None
        for node in step.graph.nodes
    ]
    if lines:
        raise UnsupportedError(
            f"strict lowering leaves no work to the host, but in {method} no backend takes:\n"
            + "\n".join(lines)
            + "\nAdd a backend that takes these, or lower without strict to run them on the host."
        )
