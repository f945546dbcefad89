"""From a typed graph to a program. Nothing here needs torch."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError, GraphError, UnsupportedError
from delegate_sdk.format.description import nested
from delegate_sdk.format.parts import Method, Variant
from delegate_sdk.format.program import Program
from delegate_sdk.hooks.options import build_options, check_option_owners
from delegate_sdk.hooks.plugins import Plugin, find_plugin
from delegate_sdk.ir import Array, Graph, dims
from delegate_sdk.ir.formulas import with_derived
from delegate_sdk.ir.order import free_symbols
from delegate_sdk.ir.signature import Signature, Tree
from delegate_sdk.lowering.buckets import Buckets, resolve_buckets
from delegate_sdk.lowering.dump import Dump
from delegate_sdk.lowering.linking import link
from delegate_sdk.lowering.steps import delegate, source_line
from delegate_sdk.lowering.target import Target
from delegate_sdk.ops.control import bodies_in
from delegate_sdk.passes.simplify import simplify
from delegate_sdk.progress import stage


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
    targets = []
    for plugin in plugins:
        given = (options or {}).get(plugin.name)
        if isinstance(given, Mapping) and _takes_buckets(plugin):
            given = {name: value for name, value in given.items() if name != "buckets"}
        targets.append(Target(plugin, build_options(plugin.name, plugin.backend.options, given)))
    return targets


def _takes_buckets(plugin: Plugin) -> bool:
    own = {field.name for field in dataclasses.fields(plugin.backend.options)}
    return plugin.backend.limits.static_shapes and "buckets" not in own


def find_buckets(
    buckets: Buckets | None, options: Mapping[str, Mapping[str, Any]] | None, targets: Sequence[Target]
) -> Buckets | None:
    """The buckets, whether given by keyword or among the options of a backend that needs them."""
    places = [(options or {}).get(target.name) or {} for target in targets if _takes_buckets(target.plugin)]
    given = [found for found in (buckets, *(place.get("buckets") for place in places)) if found is not None]
    if any(other != given[0] for other in given[1:]):
        raise DelegateError("different buckets are given in two places; give them once, as lower(buckets=...)")
    return given[0] if given else None


def lower_graphs(
    methods: Mapping[str, tuple[Graph, Signature]],
    state: Mapping[str, Array],
    targets: Sequence[Target],
    strict: bool,
    *,
    buckets: Buckets | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Program:
    """Simplifies and lowers each method's graph, which is used up."""
    dumps, sizes_by_method = Dump(dump), resolve_buckets(buckets, methods)

    def prepare(label: str, graph: Graph) -> None:
        def after(name: str) -> None:
            if dump is not None:  # on a copy, so that asking for a dump changes no name in the program
                name_uniquely(shown := graph.copy())
                dumps.write(f"{label} {name}", shown)

        after("start")
        with stage(f"simplifying {label}"):
            simplify(graph, after)
            name_uniquely(graph)
            graph.verify()

    def compile_variant(label: str, graph: Graph, takers: Sequence[Target]) -> Variant:
        with stage(f"lowering {label} to {', '.join(target.name for target in takers) or 'the host'}"):
            variant = delegate(graph, takers)
        dumps.write_steps(label, variant)
        if strict:
            _refuse_host_work(label, variant)
        return variant

    lowered = {}
    for name, (graph, signature) in methods.items():
        prepare(name, graph)
        variants = []
        for sizes in sizes_by_method[name]:
            label = f"{name} at {', '.join(f'{dim}={size}' for dim, size in sizes.items())}"
            fixed = graph.copy(with_derived(sizes, signature.derived))
            try:
                fixed.verify()
            except GraphError as error:
                raise DelegateError(f"the model cannot run in the bucket {sizes}: {error}") from None
            prepare(label, fixed)
            variants.append(dataclasses.replace(compile_variant(label, fixed, targets), sizes=sizes))
        if not variants:
            variants.append(compile_variant(name, graph, targets))
        elif not strict:
            flexible = [target for target in targets if not target.plugin.backend.limits.static_shapes]
            variants.append(compile_variant(name, graph, flexible))
        lowered[name] = Method(signature, tuple(graph.inputs), tuple(variants))
    for target in [target for target in targets if target.plugin.implements("delegate_link")]:
        with stage(f"linking for {target.name}"):
            lowered = link(lowered, target)
        target.graphs.clear()
    return Program(lowered, state)


def graph_methods(given: object) -> dict[str, tuple[Graph, Signature]]:
    """Copies of a user's own graph, or of a dict of them; nothing if it holds none."""
    graphs: dict[Any, Any] = dict(given) if isinstance(given, Mapping) else {"forward": given}
    if not any(isinstance(graph, Graph) for graph in graphs.values()):
        return {}
    for name, graph in graphs.items():
        if not isinstance(name, str) or not name or not isinstance(graph, Graph):
            raise DelegateError("a dict of graphs needs a name for each, and cannot hold exported programs too")
        graph.verify()
        if not graph.outputs:
            raise GraphError(f"the graph of {name} has no outputs; set graph.outputs")
        forms = (dims.linear_form(size) for value in graph.inputs for size in value.shape)
        named = {size.name for x in graph.inputs for axis in x.shape for size in dims.symbols(axis)}
        named |= {size.name for size in free_symbols(graph)}
        if unknown := sorted(named - {form[0].name for form in forms if form}):
            raise GraphError(
                f"no input of {name} gives the dimension {unknown[0]}; make it the size of an input's axis"
            )
    return {name: (graph.copy(), positional_signature(graph)) for name, graph in graphs.items()}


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
    for body in bodies_in(graph):
        name_uniquely(body)


def _refuse_host_work(method: str, variant: Variant) -> None:
    reasons: dict[str, list[str]] = {}
    parts = [item for item, _ in nested(variant) if isinstance(item, Variant)]
    for entry in (entry for part in parts for entry in part.declined):
        reasons.setdefault(entry.node, []).append(f"{entry.backend}: {entry.reason}")
    lines = [
        f"  {node.name} ({node.op.labels[0]}): {'; '.join(reasons.get(node.name, ['no backend takes it']))}"
        + (f"\n      at {source_line(node)}" if source_line(node) else "")
        for step in variant.calls
        if step.backend is None
        for node in step.graph.nodes
    ]
    if lines:
        dynamic = not all(value.type.is_static for value in variant.inputs)
        raise UnsupportedError(
            f"strict lowering leaves no work to the host, but in {method} no backend takes:\n"
            + "\n".join(lines)
            + "\nAdd a backend that takes these, or lower without strict to run them on the host."
            + (" For a backend that takes static shapes only, name sizes with buckets=." if dynamic else "")
        )
