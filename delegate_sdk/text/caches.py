"""What a language model remembers between calls: buffers, and the cache object through which transformers uses them."""

import math
import mmap
from typing import Any

import torch
from transformers import cache_utils

from delegate_sdk.errors import UnsupportedError

BY_HAND = "write a module that holds its cache in buffers, and export that with torch.export"
_LARGEST_CODE = 127


def stored(states: Any, dtype: Any) -> tuple[Any, Any]:
    """Float32 keys or values as a cache holds them. Only int8 has scales: one for each head and position."""
    if dtype != torch.int8:
        return (states if dtype == torch.float32 else states.to(dtype)), None
    scales = (states.abs().amax(-1, keepdim=True) / _LARGEST_CODE).clamp(min=torch.finfo(torch.float32).tiny)
    return (states / scales).round().to(dtype), scales


def restored(data: Any, scales: Any) -> Any:
    floats = data if data.dtype == torch.float32 else data.float()
    return floats if scales is None else floats * scales


def _untouched_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """They take no memory until they are written, and exporting writes only a few."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Slots(torch.nn.Module):  # type: ignore[misc]
    """One layer's keys, or its values, at every position."""

    def __init__(self, example: Any, context: int, dtype: Any) -> None:
        super().__init__()
        batch, heads, _, width = example.shape
        self.register_buffer("data", _untouched_zeros((batch, heads, context, width), dtype))
        self.register_buffer("scales", torch.zeros(batch, heads, context, 1) if dtype == torch.int8 else None)

    def forward(self, states: Any, positions: Any) -> Any:
        for buffer, new in zip((self.data, self.scales), stored(states, self.data.dtype), strict=True):
            if buffer is not None:
                buffer.index_copy_(2, positions, new)
        return restored(self.data, self.scales)


class _AttentionLayer(cache_utils.StaticLayer):  # type: ignore[misc]
    """A sliding window keeps every position too, so that a call can go back. The model's mask makes the window."""

    def __init__(self, state: "AttentionState", positions: Any, start: Any) -> None:
        self.state, self.positions, self.cumulative_length = state, positions, start
        self.max_cache_len, self.is_sliding, self.is_initialized = state.context, state.is_sliding, True

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.state.keys(key_states, self.positions), self.state.values(value_states, self.positions)


class LayerState(torch.nn.Module):  # type: ignore[misc]
    """A layer that remembers nothing. `example` is transformers' own cache of the layer, after an eager call."""

    can_go_back = True

    def __init__(self, example: Any, context: int, dtype: Any) -> None:
        super().__init__()

    def open(self, positions: Any, start: Any) -> Any:
        """The layer of the cache object for one call."""
        return cache_utils.DummyLayer()

    def close(self, layer: Any) -> None:
        """Keeps what the call left in that layer."""


class AttentionState(LayerState):
    def __init__(self, example: Any, context: int, dtype: Any) -> None:
        super().__init__(example, context, dtype)
        self.keys, self.values = Slots(example.keys, context, dtype), Slots(example.values, context, dtype)
        self.context, self.is_sliding = context, example.is_sliding

    def open(self, positions: Any, start: Any) -> Any:
        return _AttentionLayer(self, positions, start)


class RecurrentState(LayerState):
    """A summary of all tokens so far, such as a convolution's last inputs. No token can be taken out of it."""

    can_go_back = False

    def __init__(self, example: Any, context: int, dtype: Any) -> None:
        super().__init__(example, context, dtype)
        self.count, self.places = example.number_of_states, {}
        for kind in ("conv", "recurrent"):
            for index, tensor in getattr(example, f"{kind}_states").items():
                if tensor is not None:
                    self.register_buffer(f"{kind}_{index}", torch.zeros_like(tensor))
                    self.places[f"{kind}_{index}"] = kind, index

    def open(self, positions: Any, start: Any) -> Any:
        layer = cache_utils.LinearAttentionLayer(self.count)
        layer.cumulative_length_linear = start.clone()
        for name, (kind, index) in self.places.items():
            state = torch.where(start == 0, 0.0, getattr(self, name))
            getattr(layer, f"{kind}_states")[index] = state
            getattr(layer, f"is_{kind}_states_initialized")[index] = layer.has_previous_state[index] = True
            if kind == "conv":
                layer.conv_kernel_size[index] = state.shape[-1]
        return layer

    def close(self, layer: Any) -> None:
        for name, (kind, index) in self.places.items():
            getattr(self, name).copy_(getattr(layer, f"{kind}_states")[index])


_STATES: dict[type, type[LayerState]] = {
    cache_utils.DynamicLayer: AttentionState,
    cache_utils.DynamicSlidingWindowLayer: AttentionState,
    cache_utils.LinearAttentionLayer: RecurrentState,
    cache_utils.DummyLayer: LayerState,
}


def state_like(example: Any, context: int, dtype: Any) -> LayerState:
    if type(example) not in _STATES:
        raise UnsupportedError(
            f"the model's cache has a {type(example).__name__}, which text.export cannot keep as state; {BY_HAND}"
        )
    if isinstance(example, cache_utils.DynamicLayer) and example.keys is None:
        raise UnsupportedError(
            "the model leaves a layer of its cache empty, so it could not continue a text; "
            "give a decoder that keeps its keys and values in a transformers Cache"
        )
    return _STATES[type(example)](example, context, dtype)


class RoundingCache(cache_utils.DynamicCache):  # type: ignore[misc]
    """transformers' own cache, which loses the same bits as ours."""

    def __init__(self, config: Any, dtype: Any) -> None:
        super().__init__(config=config)
        self.stored_as = dtype

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        keys, values = (restored(*stored(states, self.stored_as)) for states in (key_states, value_states))
        return super().update(keys, values, *args, **kwargs)
