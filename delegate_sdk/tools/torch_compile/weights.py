"""A copy of a weight, which can tell whether the weight has changed since."""

import weakref
from typing import Any

import torch

from delegate_sdk.tools.torch_compile.views import memory_order


def can_freeze(tensor: Any) -> bool:
    return bool(tensor.numel() and tensor.permute(memory_order(tensor.stride())).is_contiguous())


def _bytes(tensor: Any) -> memoryview:
    return memoryview(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy())


def _version(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


class Frozen:
    def __init__(self, tensor: Any) -> None:
        self._content = bytearray(_bytes(tensor))  # comparing a bytearray is a memcmp
        self._version = _version(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self.copy = torch.frombuffer(self._content, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    @property
    def is_orphaned(self) -> bool:
        return self._storage() is None

    def matches(self, tensor: Any, by_content: bool) -> bool:
        """PyTorch's version counter misses writes through `.data` and numpy, which only the content shows."""
        if (tensor.shape, tensor.stride()) != (self.copy.shape, self.copy.stride()):
            return False
        version = _version(tensor)
        if not by_content and version is not None and version == self._version and not self.is_orphaned:
            return True
        if self._content != _bytes(tensor):
            return False
        self._version = version
        return True
