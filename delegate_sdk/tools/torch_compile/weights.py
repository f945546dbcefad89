"""A copy of a weight, which can tell whether the weight has changed since."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from delegate_sdk.tools.torch_compile.views import memory_order


def can_freeze(tensor: Any) -> bool:
    return bool(tensor.numel() and tensor.permute(memory_order(tensor.stride())).is_contiguous())


def _bytes(tensor: Any) -> memoryview:
    return memoryview(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy())


class _OptimizerSteps:
    """Counts the steps of every optimizer in the process, since a fused one leaves the version counters alone."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(torch.compiler.disable(self._add))  # a compiled step must not guard on it

    def _add(self, *_: Any) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


def _version(tensor: Any) -> tuple[int, int] | None:
    """None if it cannot be trusted. Kernels change statistics, such as batch norm's, uncounted; all are vectors."""
    if tensor.is_inference() or tensor.dim() < 2:
        return None
    return int(tensor._version), _optimizer_steps().count


class Frozen:
    """PyTorch's version counter misses writes through `.data` and numpy, which only `by_content` sees."""

    def __init__(self, tensor: Any, by_content: bool) -> None:
        self._by_content = by_content
        self._content = bytearray(_bytes(tensor))  # comparing a bytearray is a memcmp
        self._version = None if by_content else _version(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self.copy = torch.frombuffer(self._content, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    @property
    def is_orphaned(self) -> bool:
        return self._storage() is None

    def matches(self, tensor: Any) -> bool:
        if (tensor.shape, tensor.stride()) != (self.copy.shape, self.copy.stride()):
            return False
        version = None if self._by_content else _version(tensor)
        if version is not None and version == self._version and not self.is_orphaned:
            return True
        if self._content != _bytes(tensor):
            return False
        self._version = version
        return True
