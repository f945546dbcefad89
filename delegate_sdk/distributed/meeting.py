"""Starts the global process group, as often as a program likes.

torch's own waits ignore Ctrl-C, and some are retried past their time-out. So we poll until the store and every rank
are there, and only then call it.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

_POLL_SECONDS = 0.02
_PLAIN = "default_pg"  # where init_process_group keeps the ranks' addresses


class Meeting:
    def __init__(self, dist: Any, url: str, timeout: float) -> None:
        self._dist, self._url, self._timeout, self._deadline = dist, url, timeout, time.monotonic() + timeout
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def start_group(self) -> None:
        while True:
            try:
                store = self._open_store()
                # torchrun's store outlives groups and ranks, so each group needs keys that hold no dead address.
                ours = f"delegate_sdk/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
                groups = f"{ours}/groups/{self._rank}"
                prefix = self._await_ranks(store, f"{ours}/{store.add(groups, 0)}")
                break
            except self._dist.DistNetworkError:  # we found the last group's store, which rank 0 has now closed
                if time.monotonic() > self._deadline:
                    raise
                time.sleep(_POLL_SECONDS)
        store.add(groups, 1)
        store.set_timeout(timeout := timedelta(seconds=self._timeout))
        keys = self._dist.PrefixStore(prefix, store)
        self._dist.init_process_group("gloo", timeout=timeout, store=keys, rank=self._rank, world_size=self._size)

    def _open_store(self) -> Any:
        size = self._size
        if address := _server(self._url):
            if self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                size = 1  # we serve the store, which would otherwise wait for the others
            else:
                self._poll(lambda: self._listens(address), f"nothing listens on {address[0]}:{address[1]}")
        return next(self._dist.rendezvous(self._url, self._rank, size, timeout=timedelta(seconds=self._left())))[0]

    def _listens(self, address: tuple[str, int]) -> bool:
        with contextlib.suppress(OSError), socket.create_connection(address, self._left()):
            return True
        return False

    def _await_ranks(self, store: Any, prefix: str) -> str:
        """The prefix of the group's keys: ours, unless a rank is calling init_process_group itself."""
        here = [f"{prefix}/here/{rank}" for rank in range(self._size)]

        def agreed() -> str | None:
            if store.check(here):
                return prefix
            waiting = {key.rpartition("/")[2] for key in store.list_keys() if key.lstrip("/").startswith(_PLAIN)}
            return _PLAIN if waiting and str(self._rank) not in waiting else None  # ours would be an earlier group's

        store.set(here[self._rank], "")
        try:
            return str(self._poll(agreed, "some are missing"))
        except (TimeoutError, KeyboardInterrupt):
            store.delete_key(here[self._rank])
            raise

    def _poll(self, ready: Callable[[], object], problem: str) -> object:
        while not (found := ready()):
            if time.monotonic() > self._deadline:
                raise TimeoutError(problem)
            time.sleep(_POLL_SECONDS)
        return found

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.1)


def _server(url: str) -> tuple[str, int] | None:
    """Where the store listens. None for a file, and for a mistake, which torch then names."""
    parts = urlsplit(url)
    addresses = {
        "env": (os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")),
        "tcp": (parts.hostname, parts.port),
    }
    host, port = addresses.get(parts.scheme, (None, None))
    return (host, int(port)) if host and port and 0 < int(port) < 1 << 16 else None
