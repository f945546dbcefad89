"""What hooks are given, and what they answer."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from delegate_sdk.hooks.executable import Executable, Run, Span, in_place_updates  # noqa: F401, as in release 0.1
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ir.frozen import Frozen

if TYPE_CHECKING:
    from delegate_sdk.passes import Rule

HOOK_VERSION = 1
Rounding = Literal["tosa", "tflite"]
ROUNDINGS = get_args(Rounding)


class NoOptions(Frozen):
    pass


class Limits(Frozen):
    """Bounds on one region; None is no bound. The core cuts regions to fit, and drops those not worth a call."""

    _: KW_ONLY
    max_nodes: int | None = None
    max_inputs: int | None = None
    max_constant_bytes: int | None = None
    max_working_bytes: int | None = None  # for inputs, outputs and what lies between, as `toolkit.plan_memory` counts
    min_arithmetic: int = 0
    static_shapes: bool = False


class Tolerance(Frozen):
    """How far results may be from the reference: floats by rtol and atol, quantized values in quantization steps."""

    _: KW_ONLY
    rtol: float = 1e-4
    atol: float = 1e-5
    steps: int = 1
    finite_only: bool = False  # True promises nothing where an operand or a result is NaN or infinite
    wide_steps: int | None = None  # for quantized values of 16 bits; None for `steps`


class QuantizationNeeds(Frozen):
    """What `delegate_sdk.quantize` must produce for the backend's integer kernels to take it."""

    _: KW_ONLY
    # The first with 8 bits is preferred. int16 is always symmetric.
    activation_dtypes: tuple[Literal["int8", "uint8", "int16"], ...] = ("int8", "uint8")
    symmetric_activations: bool = False
    per_channel_weights: bool = True
    ops: frozenset[str] | None = None  # the core ops to quantize statically; None for the quantizer's choice
    # For a core op, the range that its result's codes must span, as in {"sigmoid": (0, 1)}.
    output_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    shared_scales: frozenset[str] = frozenset()  # core ops whose operands and result need one scale and zero point
    power_of_two_scales: bool = False  # of activations and of 8-bit weights
    float_kernels: bool = False  # whether it also runs float ops well, and integer layers that give floats

    def __setstate__(self, state: dict[str, object]) -> None:  # private
        vars(self).update({"output_ranges": {}} | state)  # 0.1's pickles lack it, and the class holds no default


class Backend(Frozen):
    """The answer to `delegate_backend`."""

    name: str
    version: str = "0"
    options: type = field(default=NoOptions, kw_only=True)  # a dataclass, filled from `lower(options=...)`
    load_options: type = field(default=NoOptions, kw_only=True)  # likewise from `load(options=...)`
    limits: Limits = field(default=Limits(), kw_only=True)
    tolerance: Tolerance = field(default=Tolerance(), kw_only=True)
    quantization: QuantizationNeeds = field(default=QuantizationNeeds(), kw_only=True)
    # A promise that its integer results are exactly those of `toolkit.exact_kernel`, which the reference then gives.
    rounding: Rounding | None = field(default=None, kw_only=True)
    # Tried on a declined node; a rewrite is kept only if the backend claims all that it adds.
    prepare: Sequence[Rule] = field(default=(), kw_only=True)
    # For a torch.library op such as "mylib::swish": f(graph, *args) builds its meaning from core ops.
    # The backend is then offered one Fused node of that kind.
    torch_ops: Mapping[str, Callable[..., Value | Sequence[Value]]] = field(default_factory=dict, kw_only=True)
    package: str = field(default="", kw_only=True)  # what to install, for the error where the plugin is missing
    # A shared library with the backend ABI. It runs the payloads from C, and from Python in place of `delegate_load`.
    library: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    hook_version: int = field(default=1, kw_only=True)  # stays 1 when HOOK_VERSION rises, for plugins that never said


class Qdq(Frozen):
    """The answer to `delegate_qdq`, for one node that has a quantized operand or result."""

    _: KW_ONLY
    folded: bool = True  # offer it on quantized types, its q and dq implicit
    explicit: bool = True  # then offer it as a float op between quantize and dequantize nodes
    # For a quantize of a region's input, or a dequantize to its output: "outside" leaves it to
    # later backends or the host, so that codes cross the edge.
    edge: Literal["inside", "outside"] = "inside"


class Claim(Frozen):
    """An answer to `delegate_partition`: take `nodes`, among them the offered one, as one Fused node of `kind`."""

    nodes: Sequence[Node]
    kind: str


class Payload(Frozen):
    """The answer to `delegate_serialize`."""

    data: bytes = b""  # a FlatBuffer in the plugin's own schema
    blobs: Mapping[str, bytes | Array] = field(default_factory=dict, kw_only=True)  # load as uint8 arrays
    target: str = field(default="", kw_only=True)  # what the blobs were compiled for
    # False leaves the graph and its weights out of the file; only the plugin can then run the payload.
    keep_graph: bool = field(default=True, kw_only=True)


class Region(NamedTuple):
    """One of the compiled regions that `delegate_link` is given."""

    method: str
    graph: Graph  # as it was serialized, with its nodes even if the payload does not keep them; not to be changed
    payload: Payload
