"""The recurrence of an LSTM, a GRU or a plain RNN. The product with a layer's input is an ordinary `linear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Graph, Node, Value
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import Array, TensorType, require, shapes_may_match
from delegate_sdk.ops.elementwise import Convert, elementwise
from delegate_sdk.ops.linear import Linear
from delegate_sdk.ops.movement import Concat, Reshape, Slice
from delegate_sdk.ops.registry import common_dtype, find_op, register, suits_as_weight

LONGEST_EXPANSION = 256  # steps; each is about twenty nodes
_T = TypeVar("_T")
_Apply: TypeAlias = Callable[..., Any]  # an elementwise op's name and operands, which are arrays or graph values


class Recurrent(Op):
    """One layer, in D = 1 or 2 directions, over T steps of a batch of B. The second direction runs backward.

    The operands are the first states: h[D, B, P] and, for an LSTM, c[D, B, H]. Then, for each direction, come
    given[T, B, gates * H], which is the input's share of each gate, a weight[gates * H, P] and a bias[gates * H] for
    the state's share, and perhaps a projection[P, H] of each new h. Without a projection, P is H. The gates are in
    PyTorch's order. The results are each step's h, [T, B, D * P], and the last states.

    Beside float32 data, the weights may have 16 bits. Only a fixed T of up to 256 has an expansion.
    """

    gates: ClassVar[int]
    states: ClassVar[int] = 1

    def cell(self, f: _Apply, given: Sequence[Any], own: Sequence[Any], *states: Any) -> tuple[Any, ...]:
        """The next states, from each gate's two shares."""
        raise NotImplementedError

    def directions(self, operands: Sequence[_T]) -> list[Sequence[_T]]:
        """Each direction's given, weight, bias and, if it has one, projection."""
        own = operands[self.states :]
        return [own] if len(own) <= 4 else [own[: len(own) // 2], own[len(own) // 2 :]]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        counts = (3, 4, 6, 8) if self.states == 2 else (3, 6)
        require(len(operands) - self.states in counts, "it has too many or too few operands")
        states, directions = operands[: self.states], self.directions(operands)
        (_, batch, width), hidden, steps = states[0].shape, states[-1].shape[2], directions[0][0].shape[0]
        columns = self.gates * hidden
        shapes = (steps, batch, columns), (columns, width), (columns,), (width, hidden)
        for state in states:
            require(shapes_may_match(state.shape[:-1], (len(directions), batch)), "a state does not fit")
        for direction in directions:
            given, weight, bias, *projection = direction
            dtype = common_dtype(*states, given, bias, kinds="f")
            require(all(suits_as_weight(w, dtype) for w in (weight, *projection)), "a weight has another dtype")
            require(all(map(shapes_may_match, [x.shape for x in direction], shapes)), "a gate's sizes do not fit")
            require(projection or shapes_may_match((width,), (hidden,)), "the states' widths differ")
        return TensorType(dtype, (steps, batch, len(directions) * width)), *states

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        h, lasts = operands[0], []
        outputs = np.empty((len(operands[self.states]), h.shape[1], len(h), h.shape[2]), h.dtype)
        for side, (given, weight, bias, *projection) in enumerate(self.directions(operands)):
            states, parts = [state[side] for state in operands[: self.states]], np.split(given, self.gates, -1)
            for step in range(len(given))[:: -1 if side else 1]:
                own = np.split(states[0] @ weight.T + bias, self.gates, -1)
                new, *others = self.cell(_on_arrays, [part[step] for part in parts], own, *states)
                states = [new @ projection[0].T if projection else new, *others]
                outputs[step, :, side] = states[0]
            lasts.append(states)
        return outputs.reshape(*outputs.shape[:2], len(h) * h.shape[2]), *map(np.stack, zip(*lasts, strict=True))

    def arithmetic(self, node: Node) -> Dim:
        (given, weight, _, *projection), *_ = directions = self.directions(node.inputs)
        size = weight.type.size + (projection[0].type.size if projection else 0)
        return 2 * len(directions) * given.shape[0] * given.shape[1] * size

    def expand(self, graph: Graph, *inputs: Value) -> Sequence[Value] | None:
        steps = inputs[self.states].shape[0]
        if not isinstance(steps, int) or not 0 < steps <= LONGEST_EXPANSION or not inputs[-1].type.is_static:
            return None
        sides = [self._unrolled(graph, inputs, side, steps) for side in range(len(self.directions(inputs)))]
        outputs, *lasts = zip(*sides, strict=True)
        return [_joined(graph, outputs, 2), *(_stacked(graph, states) for states in lasts)]

    def _unrolled(self, graph: Graph, inputs: Sequence[Value], side: int, steps: int) -> list[Value]:
        """One direction's outputs, then its last states."""
        given, weight, bias, *projection = self.directions(inputs)[side]
        weight, *projection = (
            w if w.type.real.dtype == bias.dtype else graph.add(Convert(bias.dtype), w) for w in (weight, *projection)
        )
        states, outputs = [_entry(graph, state, side) for state in inputs[: self.states]], {}
        hidden = states[-1].shape[1]
        no_bias = [graph.constant(np.zeros(w.type.static_shape[0], bias.dtype)) for w in projection]
        for step in range(steps)[:: -1 if side else 1]:
            shares = _entry(graph, given, step), graph.add(Linear(), states[0], weight, bias)
            theirs, own = ([graph.add(Slice(1, i * hidden, hidden), x) for i in range(self.gates)] for x in shares)
            new, *others = self.cell(functools.partial(elementwise, graph), theirs, own, *states)
            states = [graph.add(Linear(), new, *projection, *no_bias) if projection else new, *others]
            outputs[step] = states[0]
        return [_stacked(graph, [outputs[step] for step in range(steps)]), *states]


@functools.cache
def _meaning(name: str) -> Callable[..., Any]:
    op = find_op(name)
    assert op is not None
    return op().evaluate


def _on_arrays(name: str, *operands: Array) -> Any:
    return _meaning(name)(*operands)


def _entry(graph: Graph, x: Value, index: int) -> Value:
    return graph.add(Reshape(x.shape[1:]), x if x.shape[0] == 1 else graph.add(Slice(0, index, 1), x))


def _joined(graph: Graph, parts: Sequence[Value], axis: int) -> Value:
    return graph.add(Concat(axis), *parts) if len(parts) > 1 else parts[0]


def _stacked(graph: Graph, parts: Sequence[Value]) -> Value:
    return graph.add(Reshape((len(parts), *parts[0].shape)), _joined(graph, parts, 0))


@register
class Lstm(Recurrent):
    """A `Recurrent` layer with the gates input, forget, cell and output."""

    name = "lstm"
    gates, states = 4, 2

    def cell(self, f: _Apply, given: Sequence[Any], own: Sequence[Any], *states: Any) -> tuple[Any, ...]:
        enter, keep, new, show = (f("add", *shares) for shares in zip(given, own, strict=True))
        c = f("add", f("mul", f("sigmoid", keep), states[1]), f("mul", f("sigmoid", enter), f("tanh", new)))
        return f("mul", f("sigmoid", show), f("tanh", c)), c


@register
class Gru(Recurrent):
    """A `Recurrent` layer with the gates reset, update and new. The reset gate scales the state's share of the last."""

    name = "gru"
    gates = 3

    def cell(self, f: _Apply, given: Sequence[Any], own: Sequence[Any], *states: Any) -> tuple[Any, ...]:
        reset, keep = (f("sigmoid", f("add", given[i], own[i])) for i in (0, 1))
        new = f("tanh", f("add", given[2], f("mul", reset, own[2])))
        return (f("add", new, f("mul", keep, f("sub", states[0], new))),)


@register
class Rnn(Recurrent):
    """A `Recurrent` layer whose state is the "tanh" or "relu" of its one gate."""

    name = "rnn"
    gates = 1
    activation: str = "tanh"

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(self.activation in ("tanh", "relu"), "the activation is unknown")
        return super().infer(*operands)

    def cell(self, f: _Apply, given: Sequence[Any], own: Sequence[Any], *states: Any) -> tuple[Any, ...]:
        return (f(self.activation, f("add", given[0], own[0])),)
