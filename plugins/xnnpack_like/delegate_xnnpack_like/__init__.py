"""xnnpack_like: a delegate_sdk backend with SIMD CPU kernels.

A session needs only the library, so the hooks import the compiler when they are called.
"""

import math
import warnings
from pathlib import Path

from delegate_sdk.hooks import Backend, Decline, Payload, Qdq, QuantizationNeeds, Tolerance, hookimpl
from delegate_sdk.ir import Graph, Node
from delegate_xnnpack_like.options import Options

__all__: list[str] = []
LIBRARY = Path(__file__).with_name("libxnnpack_like.so")
_FEW_WEIGHTS = 2**17


@hookimpl
def delegate_backend() -> Backend:
    # Sums are reordered and transcendentals approximated, so errors scale with the operands, not the result.
    tolerance = Tolerance(rtol=1e-4, atol=1e-4, steps=1)
    return Backend(
        "xnnpack_like",
        "0.2.0",
        options=Options,
        tolerance=tolerance,
        quantization=QuantizationNeeds(activation_dtypes=("int8", "uint8", "int16"), float_kernels=True),
        package="delegate-xnnpack-like",
        library=LIBRARY,
    )


@hookimpl
def delegate_qdq() -> Qdq:
    return Qdq(folded=True, explicit=True, edge="inside")


@hookimpl
def delegate_partition(node: Node) -> bool | Decline:
    from delegate_xnnpack_like.lowerings import lowering_for

    lowering = lowering_for(node)
    return lowering if isinstance(lowering, Decline) else True


def _warn_of_wide_layers(graph: Graph) -> None:
    layers = [node for node in graph.nodes if node.op.name in ("linear", "conv", "conv_transpose")]
    wide = [node for node in layers if node.inputs[0].quant and node.inputs[0].dtype.itemsize > 1]
    if sum(math.prod(node.inputs[1].type.static_shape) for node in wide if node.inputs[1].is_constant) > _FEW_WEIGHTS:
        warnings.warn(
            f"xnnpack_like has no tuned kernels for 16-bit activations, so {wide[0].name} and the like will be exact, "
            "but several times slower than in float; for speed, give such layers the precision 'float'",
            stacklevel=1,
        )


@hookimpl
def delegate_optimize(graph: Graph) -> Graph:
    from delegate_xnnpack_like.fusion import fuse_chains

    _warn_of_wide_layers(graph)
    fuse_chains(graph)
    return graph


@hookimpl
def delegate_serialize(graph: Graph, options: Options) -> Payload:
    from delegate_xnnpack_like.compiler import compile_graph

    return compile_graph(graph, options)


@hookimpl
def delegate_upgrade(graph: Graph, payload: Payload) -> Payload | None:
    from delegate_xnnpack_like import format1

    return format1.upgrade(graph, payload)
