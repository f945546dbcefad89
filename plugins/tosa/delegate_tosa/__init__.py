"""tosa: a delegate_sdk backend for TOSA 1.0's integer profile, with 16-bit activations, and Arm's Ethos-U NPUs."""

from dataclasses import dataclass

from delegate_sdk import toolkit
from delegate_sdk.hooks import (
    Backend,
    Decline,
    Executable,
    Limits,
    Payload,
    Qdq,
    QuantizationNeeds,
    Tolerance,
    hookimpl,
)
from delegate_sdk.ir import Graph, Node
from delegate_tosa import compiler, vela
from delegate_tosa.elementwise import MOST_TABLE_ERROR
from delegate_tosa.simulator import ReferenceModel

__all__: list[str] = []


@dataclass
class Options:
    """For `lower`."""

    accelerator: str = ""  # an Ethos-U for Vela to compile for, such as "ethos-u85-256"

    def __post_init__(self) -> None:
        if self.accelerator:
            vela.check(self.accelerator)


@hookimpl
def delegate_backend() -> Backend:
    return Backend(
        "tosa",
        "0.2.0",
        options=Options,
        limits=Limits(static_shapes=True),
        tolerance=Tolerance(steps=1, wide_steps=MOST_TABLE_ERROR),
        quantization=QuantizationNeeds(activation_dtypes=("int8", "int16"), ops=compiler.QUANTIZED_OPS),
        rounding="tosa",
        package="delegate-tosa",
    )


@hookimpl
def delegate_qdq() -> Qdq:
    return Qdq(explicit=False)


@hookimpl
def delegate_partition(node: Node) -> bool | Decline:
    problem = compiler.problem(node)
    return True if problem is None else problem


@hookimpl
def delegate_optimize(graph: Graph) -> Graph:
    return toolkit.channels_last(graph, compiler.is_spatial)


@hookimpl
def delegate_serialize(graph: Graph, options: Options) -> Payload | Decline:
    tosa = compiler.compile_graph(graph)
    return vela.compile_payload(tosa, options.accelerator) if options.accelerator else Payload(blobs={"tosa": tosa})


@hookimpl
def delegate_load(payload: Payload) -> Executable:
    return ReferenceModel(payload)
