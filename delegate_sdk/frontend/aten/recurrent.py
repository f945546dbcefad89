"""Recurrent layers and their cells: for each layer, a linear op for each direction, and one recurrence."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Op, Value

_CELLS = {"lstm": ops.Lstm(), "gru": ops.Gru(), "rnn_tanh": ops.Rnn("tanh"), "rnn_relu": ops.Rnn("relu")}


def _direction(b: Builder, x: Value, order: Sequence[int], weights: Sequence[Any]) -> list[Value]:
    """A recurrence's operands. The input's share comes before the permute, so that it folds with a quantized x."""
    dtype = b.result.dtype
    input_weight, state_weight, *projection = (b.cast(w, dtype) for w in (*weights[:2], *weights[4:]))
    input_bias, state_bias = (b.vector(bias, input_weight.shape[:1], 0, dtype) for bias in weights[2:4])
    given = b.add(ops.Linear(), b.cast(x, dtype), input_weight, input_bias)
    given = b.permute(given, order) if order else b.reshape(given, (1, *given.shape))
    return [given, state_weight, state_bias, *projection]


def _states(b: Builder, states: Value | Sequence[Value]) -> list[Value]:
    return [b.cast(state, b.result.dtype) for state in ([states] if isinstance(states, Value) else states)]


def _layers(
    op: Op, b: Builder, x: Value, states: Any, weights: Sequence[Value], biased: bool, layers: int, dropout: float,
    training: bool, bidirectional: bool, batch_first: bool,
) -> list[Value]:  # fmt: skip
    if training and dropout and layers > 1:
        raise Refusal("it has dropout; call model.eval() before export")
    sides, order, lasts = 1 + bidirectional, (1, 0, 2) if batch_first else (0, 1, 2), []
    count = len(weights) // (layers * sides)
    for first in range(0, layers * sides, sides):
        operands = [b.add(ops.Slice(0, first, sides), state) for state in _states(b, states)]
        for index in range(first, first + sides):
            own = weights[index * count : (index + 1) * count]
            operands += _direction(b, x, order, own if biased else [*own[:2], None, None, *own[2:]])
        outputs, *last = b.graph.add_node(op, operands).outputs
        x = b.permute(outputs, order)
        lasts.append(last)
    return [x, *(b.add(ops.Concat(0), *parts) for parts in zip(*lasts, strict=True))]


def _cell(op: Op, b: Builder, x: Value, states: Any, *weights: Value | None) -> Any:
    if x.type.rank != 2:
        return NotImplemented
    firsts = [b.reshape(state, (1, *state.shape)) for state in _states(b, states)]
    _, *lasts = b.graph.add_node(op, [*firsts, *_direction(b, x, (), weights)]).outputs
    return [b.reshape(state, state.shape[1:]) for state in lasts]


for _name, _op in _CELLS.items():
    converts(f"{_name}.input")(partial(_layers, _op))
    converts(f"{_name}_cell")(partial(_cell, _op))
