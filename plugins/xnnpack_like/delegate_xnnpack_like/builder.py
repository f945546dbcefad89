"""Collects the kernel calls of one plan."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from delegate_sdk import DelegateError
from delegate_sdk.ir import Array, DType, Node, Value
from delegate_xnnpack_like import _native, arena
from delegate_xnnpack_like.engine import choose_isa, kernel_named
from delegate_xnnpack_like.slabs import Slabs
from delegate_xnnpack_like.views import Buffer, View, coalesce, dense_strides

_Packed = TypeVar("_Packed")
# Elements of simple work under which a task costs less than handing it to another thread.
_LEAST_TASK = 1 << 14
_LONG_TASK = 1 << 22
_MAX_BYTES = 1 << 40  # an offset's bits in an encoded pointer


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return blocks(count, size) * size


class Call(NamedTuple):
    kernel: str
    tasks: int
    arguments: dict[str, Any]
    node: Node | None


class Code(NamedTuple):
    words: bytes
    constants: tuple[Array, ...]
    arena_bytes: int
    scratch_bytes: int


class Machine:
    """What a session's payloads share."""

    def __init__(self, threads: int) -> None:
        self.isa, self.threads, self.runtime = choose_isa(), threads, _native.Runtime(threads)
        self.weights: dict[Hashable, Any] = {}
        self.slabs = Slabs()

    def close(self) -> None:
        self.runtime.close()
        self.weights.clear()
        self.slabs = Slabs()


class Builder:
    def __init__(self, machine: Machine, winograd: bool) -> None:
        self.machine, self.isa, self.threads, self.winograd = machine, machine.isa, machine.threads, winograd
        self.views: dict[Value, View] = {}
        self.homes: dict[Value, View] = {}  # outputs that may be written in place
        self.read_once: set[Value] = set()
        self.ranges: dict[Buffer, tuple[int, int]] = {}  # of integers, where the kernel that writes them says
        self.calls: list[Call] = []
        self.node: Node | None = None
        self._weights = machine.weights
        self._scratch_bytes = 0
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    def view(self, value: Value) -> View:
        if value not in self.views:
            self.views[value] = self.packed(value, "plain", lambda: constant(value.data))
        return self.views[value]

    def packed(self, value: Value, form: Hashable, pack: Callable[[], _Packed]) -> _Packed:
        """`pack()`, done once in a session for this constant and form, whatever the method or shape."""
        key = (id(value.storage), value.type, form)
        if key not in self._weights:
            self._weights[key] = value.storage, pack()  # the storage is kept so that its id stays its own
        result: _Packed = self._weights[key][1]
        return result

    def new(self, dtype: DType, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), dense_strides(shape, order))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        if view.is_dense(order):
            return view
        key = view, tuple(order or ())
        if key not in self._copies:
            self._copies[key] = self.copy(view, self.new(view.dtype, view.shape, order))
        return self._copies[key]

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        result = view.reshape(shape) or self.dense(view).reshape(shape)
        assert result is not None
        return result

    def rows(self, view: View, shape: Sequence[int]) -> View:
        """`view` in `shape`, with a dense last axis."""
        result = self.reshape(view, shape)
        return result if result.strides[-1] == 1 or shape[-1] == 1 else self.dense(result)

    def copy(self, source: View, target: View) -> View:
        order = target.order
        walk, source = target.permute(order), source.broadcast(target.shape).permute(order)
        shape, (x_strides, out_strides) = coalesce(walk.shape, source.strides, walk.strides)
        if len(shape) == 1:
            shape, x_strides, out_strides = [1, *shape], [0, *x_strides], [0, *out_strides]
        # Keep the axis along which the source is dense next to the last, where the kernel works in blocks.
        axes = sorted(range(len(shape) - 1), key=lambda axis: x_strides[axis] == 1)
        shape, x_strides, out_strides = ([*(s[a] for a in axes), s[-1]] for s in (shape, x_strides, out_strides))
        count = math.prod(shape[:-1])
        self.split(
            "copy", count, shape[-1], 16, out=target, x=source, item_bytes=target.dtype.itemsize, rank=len(shape),
            count=count, shape=shape, x_strides=x_strides, out_strides=out_strides,
        )  # fmt: skip
        return target

    def pieces(self, work: float) -> int:
        """How many tasks to make of `work`, in elements: several for each thread, so that a slow one takes fewer."""
        wanted = min(int(work // _LEAST_TASK), 4 * self.threads)
        return 1 if self.threads == 1 or wanted < 2 else wanted - wanted % self.threads or wanted

    def threads_for(self, work: float) -> int:
        """For kernels where each cut costs. Long work is cut for twice the threads, in case one of them is slow."""
        return min(self.pieces(work), self.threads * (2 if work > _LONG_TASK * self.threads else 1))

    def split(self, kernel: str, items: int, cost: int, multiple: int = 1, /, **arguments: Any) -> None:
        """A call whose tasks are each `block` of `items`, where an item is worth `cost` elements."""
        if items and cost:
            block = round_up(blocks(items, self.pieces(items * cost)), multiple)
            self.call(kernel, blocks(items, block), block=block, **arguments)

    def call(self, kernel: str, tasks: int, scratch_bytes: int = 0, /, **arguments: Any) -> None:
        self._scratch_bytes = max(self._scratch_bytes, arena.aligned(scratch_bytes))
        self.calls.append(Call(kernel, tasks, arguments, self.node))

    def run_now(self, kernel: str, tasks: int, scratch_bytes: int, results: dict[str, Array], **arguments: Any) -> None:
        """Runs one call, which fills `results`, apart from the plan."""
        alone = Builder(self.machine, self.winograd)
        edges = {name: alone.new(array.dtype, array.shape) for name, array in results.items()}
        for number, view in enumerate(edges.values()):
            view.buffer.edge = number
        alone.call(kernel, tasks, scratch_bytes, **edges, **arguments)
        alone.finish([(array.dtype, array.shape) for array in results.values()], 0)[0].run(tuple(results.values()))

    def finish(self, edges: Sequence[tuple[DType, tuple[int, ...]]], inputs: int) -> tuple[_native.Plan, int]:
        """The native plan for these inputs and outputs, and the bytes of working memory that it needs."""
        code = self._encode(len(edges))
        plan = _native.Plan(self.machine.runtime, self.isa.number, *code[:2], tuple(edges), inputs, *code[2:])
        return plan, code.arena_bytes + code.scratch_bytes * self.threads

    def _encode(self, edges: int) -> Code:
        buffers: dict[Buffer, None] = {}
        for number, call in enumerate(self.calls):
            for buffer in (v.buffer for v in call.arguments.values() if isinstance(v, View) and v.buffer.edge is None):
                if buffer not in buffers:
                    buffers[buffer], buffer.first_call = None, number
                buffer.last_call = number
        arena_bytes = arena.place(buffer for buffer in buffers if buffer.array is None)
        constants = {b: 2 + edges + i for i, b in enumerate(b for b in buffers if b.array is not None)}
        if max(arena_bytes, self._scratch_bytes) >= _MAX_BYTES:
            raise DelegateError(
                f"these sizes need {arena_bytes + self._scratch_bytes} bytes of memory; use smaller ones"
            )

        def word(value: Any) -> Any:
            if not isinstance(value, View):
                return value
            buffer = value.buffer
            base = constants.get(buffer, 1) if buffer.edge is None else 2 + buffer.edge
            return (base << 40) + buffer.start + value.offset * value.dtype.itemsize

        words = (
            kernel_named(c.kernel).encode(c.tasks, {k: word(v) for k, v in c.arguments.items()}) for c in self.calls
        )
        arrays = tuple(buffer.array for buffer in constants if buffer.array is not None)
        return Code(b"".join(words), arrays, arena_bytes, self._scratch_bytes)


def constant(data: Any, dtype: Any = None) -> View:
    """A view of `data`, which is copied only if it has gaps; broadcast axes stay broadcast."""
    array = np.asarray(data, dtype)
    compact = array[(*(slice(None, None if step else 1) for step in array.strides), ...)]
    compact = np.require(compact, requirements=["C", "A"])
    view = View(Buffer(compact.nbytes, compact), array.dtype, compact.shape, dense_strides(compact.shape))
    return view if compact.shape == array.shape else view.broadcast(array.shape)


def table(data: Any, dtype: Any = None) -> View:
    """A dense view of `data`."""
    return constant(np.require(data, dtype, ["C", "A"]))
