"""Bytes between two ranks of torch.distributed, with a limit on every wait."""

import _thread
import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from delegate_sdk.api import require_torch
from delegate_sdk.distributed.meeting import Meeting
from delegate_sdk.errors import DelegateError
from delegate_sdk.ir import Array

_TAG = 0x444C47  # keeps our messages apart from the user's own
_AT_ONCE = timedelta(milliseconds=1)  # a zero time-out would mean none


class LinkError(DelegateError):
    """The other half is gone, late, failed on this call, or belongs to another model."""


class Link:
    def __init__(self, peer: int | None, timeout: float, group: Any, rendezvous: str) -> None:
        require_torch("running a model's halves", extra="distributed")
        import torch
        import torch.distributed as dist

        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise DelegateError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._torch, self._dist, self._group, self._timeout = torch, dist, group, timeout
        self._broken = ""
        self._owns_group = not dist.is_initialized()
        if self._owns_group:
            self._join(rendezvous)
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        others = [rank for rank in ranks if rank != dist.get_rank()]
        self.peer = others[0] if peer is None and len(others) == 1 else peer
        if self.peer not in others:
            self.close()
            raise DelegateError(f"peer must be the other half's rank, one of {others}, not {peer!r}")
        if "gloo" not in dist.get_backend_config(group):
            raise DelegateError(
                "the halves exchange CPU tensors; pass group=torch.distributed.new_group(backend='gloo')"
            )

    def _join(self, rendezvous: str) -> None:
        if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            raise LinkError("RANK and WORLD_SIZE are not set; start with torchrun, or call init_process_group first")
        try:
            Meeting(self._dist, rendezvous, self._timeout).start_group()
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise LinkError(
                f"the ranks did not meet at {rendezvous} within {self._timeout} s; check that all of them start, "
                f"or raise timeout. Cause: {_first_line(error)}"
            ) from error

    def exchange(self, send: Sequence[Array] = (), receive: Sequence[Array] = ()) -> None:
        """Sends and fills C-contiguous arrays, in order. After any failure the two sides are out of step for good."""
        if self._broken:
            raise LinkError(f"the link to rank {self.peer} {self._broken}; start both halves again")
        self._broken, start = "broke in an earlier call", time.monotonic()
        try:
            pending = [*self._post(self._dist.irecv, receive), *self._post(self._dist.isend, send)]
            self._wait(pending, start + self._timeout)
        except RuntimeError as error:
            if "Timed out" in str(error):
                problem = (
                    f"did not answer within {self._timeout} s; check that it makes the same calls, or raise timeout"
                )
            else:
                problem = "has gone, or closed the link; its own log says why"
            raise LinkError(f"rank {self.peer} {problem}. Cause: {_first_line(error)}") from error
        self._broken = ""

    def _wait(self, pending: Sequence[Any], deadline: float) -> None:
        """gloo's wait ignores Ctrl-C and cannot be polled, so another thread does it."""
        outcome = queue.SimpleQueue[Exception | None]()

        def wait() -> None:
            try:
                for work in pending:
                    work.wait(max(timedelta(seconds=deadline - time.monotonic()), _AT_ONCE))
                outcome.put(None)
            except Exception as error:
                outcome.put(error)

        waiter = threading.Thread(target=wait, name="delegate_sdk link")

        def start() -> None:
            try:
                waiter.start()
            except Exception as error:
                outcome.put(error)

        try:
            # Ctrl-C inside `Thread.start` can become a RuntimeError, or leave a lock held. Only this thread gets it.
            _thread.start_new_thread(start, ())
            error = outcome.get()
        except BaseException:
            # Any time-out closes the group's connections, which ends that thread's wait and tells the peer.
            with contextlib.suppress(RuntimeError):
                self._dist.irecv(self._torch.empty(1), self.peer, self._group, _TAG + 1).wait(_AT_ONCE)
            raise
        if error:
            raise error

    def _post(self, operation: Callable[..., Any], arrays: Sequence[Array]) -> list[Any]:
        tensors = (self._torch.from_numpy(array.reshape(-1).view(np.uint8)) for array in arrays if array.size)
        return [operation(tensor, self.peer, self._group, _TAG) for tensor in tensors]

    def close(self) -> None:
        self._broken = "is closed"
        if self._owns_group and self._dist.is_initialized():
            self._dist.destroy_process_group()
        self._owns_group = False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
