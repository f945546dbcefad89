"""How a method is called: its arguments' nesting, its state, and the conditions on its sizes."""

from typing import Literal, NamedTuple

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.formulas import Derived

Scalar = bool | int | float | str | None
DATA_KINDS = ("tensor", "complex", "number")  # the leaves that stand for an input or output of the graph
# The state that random draws use: int64[2], the seed and the count of draws. No buffer of a model has such a name.
GENERATOR = ".generator"


class Tree(NamedTuple):
    """The nesting of an argument or a result.

    A "tensor" leaf stands for the next graph input or output. So does a "number", which is a Python number
    to the caller: as a result it is 0-d, and as an argument n it is an empty bool[n, 0], since it acts as a size.
    A "complex" leaf is a complex tensor to the caller, and to the graph has a last axis of two reals.
    A "constant" is `value`, which export baked in.
    """

    kind: Literal["tensor", "complex", "number", "constant", "tuple", "list", "dict", "ordered_dict", "namedtuple"]
    children: tuple["Tree", ...] = ()
    keys: tuple[Scalar, ...] = ()
    value: Scalar = None

    @property
    def leaves(self) -> int:
        return 1 if self.kind in DATA_KINDS else sum(child.leaves for child in self.children)

    @property
    def leaf_kinds(self) -> list[str]:
        return [self.kind] if self.kind in DATA_KINDS else [k for child in self.children for k in child.leaf_kinds]


class Guard(NamedTuple):
    """Sizes are acceptable only if `condition` is not zero."""

    condition: Dim
    text: str


class Signature(NamedTuple):
    """The graph's inputs are the arguments' leaves, then the state in `reads`.

    Its outputs are the result's leaves, then the new state for `writes`, then the new contents of the
    inputs whose indices are in `mutates`.
    """

    arguments: Tree  # a dict from parameter name to tree
    positional: int  # how many of them may come by position
    result: Tree
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    mutates: tuple[int, ...] = ()
    guards: tuple[Guard, ...] = ()
    cautions: tuple[Guard, ...] = ()  # sizes that fail one of these run, with a warning
    derived: tuple[Derived, ...] = ()  # each may use those before it
