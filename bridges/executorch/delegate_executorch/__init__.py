"""Runs delegate_sdk backends inside ExecuTorch. See docs/executorch.md."""

from delegate_executorch.partitioner import DelegatePartitioner
from delegate_executorch.registration import register

__all__ = ["DelegatePartitioner", "register"]
