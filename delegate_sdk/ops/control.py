"""The nodes that the runtime runs by itself: branches, loops, and reading a size from data.

No backend is offered one, and no file holds one as an op: lowering makes each a step, and lowers its bodies in turn.
"""

from collections.abc import Mapping
from typing import Literal, Self, TypeAlias

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim, Symbol
from delegate_sdk.ir.graph import Graph, Node
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.order import free_symbols
from delegate_sdk.ir.types import TensorType

ControlKind: TypeAlias = Literal["measure", "cond", "while", "scan"]
ROLES: dict[str, tuple[str, ...]] = {
    "measure": (),
    "cond": ("true", "false"),
    "while": ("test", "body"),
    "scan": ("body",),
}


class Control(Op):
    """By `kind`:

    measure: an int64 scalar gives its value to the one dimension in `found`, and is the result.
    cond: a bool scalar chooses one of two bodies, which takes the other operands. Where the results' shapes depend on
        that choice, they give their sizes to the dimensions in `found`.
    while: both bodies take all the operands. As long as the first gives true, the second replaces the first `carried`.
    scan: the body takes all the operands, but of the `scanned` that follow the first `carried`, one row at a time.
        Its first results replace the carried operands, and the others are stacked.
    """

    name = "control"
    sees_quantization = True
    kind: ControlKind
    results: tuple[TensorType, ...]
    bodies: tuple[Graph, ...] = ()
    carried: int = 0
    scanned: int = 0
    found: tuple[Symbol, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [self.kind]

    @property
    def is_static(self) -> bool:
        return False  # so nothing folds it

    @property
    def symbols(self) -> set[Symbol]:
        return set().union(*map(free_symbols, self.bodies))

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.found

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        for body in self.bodies:
            body.verify()
        return self.results

    def substitute(self, sizes: Mapping[str, Dim]) -> Self:
        results = tuple(type_.substitute(sizes) for type_ in self.results)
        return self.replace(results=results, bodies=tuple(body.copy(sizes) for body in self.bodies))

    def arithmetic(self, node: Node) -> Dim:
        return 0  # its bodies' steps count their own

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        bodies = (f"\n{role}: {body}" for role, body in zip(ROLES[self.kind], self.bodies, strict=True))
        inside = ", ".join(map(str, self.found)) + "".join(bodies).replace("\n", "\n    ")
        return f"{self.kind}<{inside}{chr(10) + '  ' if self.bodies else ''}>"


def bodies_in(graph: Graph) -> list[Graph]:
    return [body for node in graph.nodes if isinstance(node.op, Control) for body in node.op.bodies]


def bounds_problem(symbol: Symbol, size: int) -> str | None:
    """Why a size that was read from data cannot be the dimension's."""
    low, high = dims.bounds(dims.symbol(*symbol))
    if low <= size <= high:
        return None
    allowed = f"at least {low}" if symbol.high is None else f"from {low} to {high}"
    return f"the data give {size} for the size {symbol.name}, and the model takes only {allowed}; check the inputs"
