"""Guards against sizes of 0 and 1, where the shapes that export recorded may be untrue.

Tracing assumes that every dynamic size is at least 2: that x[:2] has two rows, say, or that squeeze leaves
the batch alone. So each node is tried at the small sizes that the bounds allow, on tensors without data.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from delegate_sdk.errors import GraphError, UnsupportedError
from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.metadata import is_misrecorded
from delegate_sdk.frontend.sizes import Sizes
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, Graph, dims
from delegate_sdk.ir.signature import Guard

# Common ops whose result's shape has one formula at every size; not trying them saves most of the time.
_REGULAR = {"linear", "addmm", "embedding", "layer_norm", "scaled_dot_product_attention", "transpose", "permute"}
# Only their results for the backward pass, which nothing reads, change shape.
_REGULAR |= {"embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"}


def small_size_guards(program: Any, sizes: Sizes, graph: Graph) -> Iterator[Guard]:
    input_sizes = [size for value in graph.inputs for size in value.shape]
    symbols = {symbol.name: symbol for size in input_sizes for symbol in dims.symbols(size)}
    if free := symbols.keys() - {form[0].name for form in map(dims.linear_form, input_sizes) if form}:
        raise UnsupportedError(f"no input's size fixes {', '.join(sorted(free))}; give that axis a Dim of its own")
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    nodes = [node for each in graphs for node in each.nodes if _may_differ(node)] if symbols else []
    agreed: set[str] = set()
    trials = [{name: size} for name, symbol in symbols.items() for size in range(symbol.low, 2)]
    ones = {name: 1 for name, symbol in symbols.items() if symbol.low < 2}
    for trial in [*trials, *[ones] * (len(ones) > 1)]:
        try:
            values = sizes.completed({**sizes.examples, **trial})
        except GraphError:  # the runtime refuses these sizes for the same reason
            continue
        if (culprit := next((node for node in nodes if _differs(node, sizes, values, agreed)), None)) is not None:
            matches = dims.product(dims.apply("eq", dims.symbol(*symbols[name]), n) for name, n in trial.items())
            text = " or ".join(f"{name} != {size}" for name, size in trial.items())
            yield Guard(1 - matches, f"{text} (export took that for granted in {culprit.name})")


def _may_differ(node: Any) -> bool:
    if node.op != "call_function" or op_name(node) in _REGULAR or node.meta.get("val") is None:
        return False
    if isinstance(node.target, torch._ops.HigherOrderOperator) or node.meta.get("unbacked_bindings"):
        return False
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_misrecorded(node):
        return False
    leaves = pytree.tree_leaves([operand.meta.get("val") for operand in node.all_input_nodes])
    if free_unbacked_symbols([x for x in leaves if isinstance(x, torch.Tensor | torch.SymInt)]):
        return False  # export assumes nothing about a size from data
    return any(isinstance(x, torch.SymInt) or getattr(x, "_has_symbolic_sizes_strides", False) for x in leaves)


def _differs(node: Any, sizes: Sizes, values: Mapping[str, int], agreed: set[str]) -> bool:
    def size(symbolic: Any) -> Dim:
        return dims.substitute(sizes.dim(symbolic), values)

    def concrete(example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return torch.empty([size(n) for n in example.shape], dtype=example.dtype, device="meta")
        return size(example) if isinstance(example, torch.SymInt | torch.SymBool) else example

    def outline(result: Any) -> Any:
        return [size(n) for n in result.shape] if isinstance(result, torch.Tensor) else concrete(result)

    try:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: pytree.tree_map(concrete, x.meta["val"]))
        if (key := repr((node.target, pytree.tree_map(outline, (args, dict(kwargs)))))) in agreed:
            return False
        found = node.target(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
    except Exception:
        return False  # PyTorch has no answer to differ from; planning checks our own graph at each size
    try:
        same = [*map(outline, pytree.tree_leaves(found))] == [*map(outline, pytree.tree_leaves(node.meta["val"]))]
    except GraphError:  # the recorded shape divides by zero
        return True
    except Refusal:
        return False
    if same:
        agreed.add(key)
    return not same
