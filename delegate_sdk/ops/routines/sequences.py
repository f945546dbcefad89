"""Functions that walk along one axis."""

from typing import Any

import numpy as np

from delegate_sdk.ir.types import FLOAT64, Array
from delegate_sdk.ops.indexing import checked

__all__ = ["ctc_loss", "cumprod", "logcumsumexp", "median", "mode", "recurrent", "running_extreme"]


def cumprod(x: Array, axis: int) -> Any:
    return np.cumprod(np.atleast_1d(x), axis, FLOAT64 if x.dtype.kind == "f" else x.dtype)


def logcumsumexp(x: Array, axis: int) -> Any:
    return np.logaddexp.accumulate(np.atleast_1d(x), axis, FLOAT64)


def running_extreme(x: Array, axis: int, largest: bool) -> Any:
    """The extreme so far, and the last index that held it."""
    x = np.moveaxis(np.atleast_1d(x), axis, -1)
    values = (np.maximum if largest else np.minimum).accumulate(x, -1)
    indices = np.maximum.accumulate(np.where((x == values) | (x != x), np.arange(x.shape[-1]), 0), -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def _ranked(x: Array, axis: int | None) -> tuple[Array, Array]:
    rows = x.ravel() if axis is None else np.moveaxis(np.atleast_1d(x), axis, -1)
    order = np.argsort(rows, stable=True)
    return np.take_along_axis(rows, order, -1), order


def median(x: Array, axis: int | None, skip_nan: bool) -> Any:
    """The lower median and its index."""
    if not x.size:
        return np.nan
    values, order = _ranked(x, axis)
    count = (values == values).sum(-1, keepdims=True)
    rank = np.where((count == values.shape[-1]) | skip_nan, np.maximum(count - 1, 0) // 2, count)
    return np.take_along_axis(values, rank, -1), np.take_along_axis(order, rank, -1)


def mode(x: Array, axis: int) -> Any:
    """The least of the most frequent values, and its last index."""
    values, order = _ranked(x, axis)
    steps = np.arange(values.shape[-1])
    run_starts = np.maximum.accumulate(np.where(values != np.roll(values, 1, -1), steps, 0), -1)
    rank = (steps - run_starts).argmax(-1, keepdims=True)
    return np.take_along_axis(values, rank, -1), np.take_along_axis(order, rank, -1)


def ctc_loss(log_probs: Array, targets: Array, lengths: Any, target_lengths: Any, blank: int) -> Any:
    """Each sequence's negative log likelihood; log_probs is [time, batch, classes]."""
    lengths, target_lengths = checked(np.ravel(lengths), len(log_probs) + 1), np.ravel(target_lengths)
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(target_lengths))
    losses = []
    for i, (length, count) in enumerate(zip(lengths, target_lengths, strict=True)):
        labels = np.full(2 * count + 1, blank)
        labels[1::2] = checked(rows[i][:count], log_probs.shape[2])
        may_skip = labels != np.append([blank, blank], labels)[:-2]
        alpha = np.where(np.arange(len(labels)) == 0, 0, -np.inf)
        for step in log_probs[:length, i]:
            before = np.append([-np.inf, -np.inf], alpha)
            alpha = np.logaddexp.reduce([alpha, before[1:-1], np.where(may_skip, before[:-2], -np.inf)]) + step[labels]
        losses.append(-np.logaddexp.reduce(alpha[-2:]))
    return np.array(losses)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _lstm(given: Array, own: Array, h: Array, c: Array) -> Any:
    i, f, g, o = np.split(given + own, 4, -1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    return _sigmoid(o) * np.tanh(c), c


def _gru(given: Array, own: Array, h: Array) -> Any:
    (r, z, n), (own_r, own_z, own_n) = np.split(given, 3, -1), np.split(own, 3, -1)
    new = np.tanh(n + _sigmoid(r + own_r) * own_n)
    return ((h - new) * _sigmoid(z + own_z) + new,)


_CELLS: dict[str, Any] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, own, h: (np.tanh(given + own),),
    "rnn_relu": lambda given, own, h: (np.maximum(given + own, 0),),
}


def recurrent(cell: str, x: Array, states: tuple[Array, ...], weights: Any, biased: bool, directions: int) -> Any:
    """Stacked layers over x[time, batch, features]. Gives the last layer's outputs, then the final states."""
    count, finals = len(weights) // len(states[0]), []
    for layer in range(0, len(states[0]), directions):
        halves = []
        for index in range(layer, layer + directions):
            w_input, w_state, *rest = weights[index * count : (index + 1) * count]
            (b_input, b_state), projection = (rest[:2], rest[2:]) if biased else ((0, 0), rest)
            state, outputs, order = [s[index] for s in states], [], 1 if index == layer else -1
            for given in (x @ w_input.T + b_input)[::order]:
                h, *others = _CELLS[cell](given, state[0] @ w_state.T + b_state, *state)
                state = [h @ projection[0].T if projection else h, *others]
                outputs.append(state[0])
            halves.append(np.stack(outputs[::order]))
            finals.append(state)
        x = np.concatenate(halves, -1)
    return x, *map(np.stack, zip(*finals, strict=True))
