"""From an optimized graph to the list of operators that the library runs."""

import numpy as np

from delegate_sdk import FormatError, ops
from delegate_sdk.hooks import Payload
from delegate_sdk.ir import Decline, Graph, Node
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import Chain, chain_in
from delegate_xnnpack_like.lowerings import lowering_for
from delegate_xnnpack_like.lowerings.rules import Lowering
from delegate_xnnpack_like.options import Options


def chain_of(node: Node) -> tuple[Chain, Lowering]:
    chain = chain_in(node)
    lowering = chain if isinstance(chain, Decline) else lowering_for(chain.head)
    if isinstance(lowering, Decline):
        raise FormatError(f"xnnpack_like cannot run {node.name}: {lowering.reason}; lower the model again")
    assert not isinstance(chain, Decline)
    return chain, lowering


def compile_graph(graph: Graph, options: Options) -> Payload:
    b = Builder(graph, options)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            chain, lowering = chain_of(node)
            b.node = node
            b.tensors.update({inner: b.tensor(outer) for inner, outer in chain.inner.items()})
            results = lowering(b, chain)
            wanted = node.op.body.outputs if isinstance(node.op, ops.Fused) else node.outputs
            made = [results] if isinstance(results, Tensor) else [results[value] for value in wanted]
            b.tensors.update(zip(node.outputs, made, strict=True))
    return b.finish([b.tensor(value) for value in graph.outputs])
