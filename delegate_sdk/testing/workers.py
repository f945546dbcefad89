"""Does work in forked processes, so that a kernel that crashes or hangs ends only its own."""

import contextlib
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

PATIENCE_SECONDS = 120.0  # for one case
_parent: Connection | None = None


class Crash(NamedTuple):
    how: str


def still_alive() -> None:
    """Tells whoever waits for this process that it has got further."""
    if _parent is not None:
        _parent.send(("alive", None))


def _serve(work: Callable[[Any], Any], connection: Connection, others: Iterable[Connection]) -> None:
    global _parent
    _parent = connection
    for other in others:
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that they end what they have started
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            task = connection.recv()
            try:
                answer = "done", work(task)
            except Exception as error:
                answer = "raised", error
            connection.send(answer)


class _Worker:
    def __init__(self, work: Callable[[Any], Any], others: Iterable[Connection]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        arguments = work, theirs, [self.connection, *others]
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()
        self.task, self.heard = None, time.monotonic()

    def give(self, task: Any) -> None:
        self.task, self.heard = task, time.monotonic()
        self.connection.send(task)

    def end(self) -> Crash:
        self.process.terminate()
        self.process.join(1)
        self.process.kill()
        self.process.join()
        self.connection.close()
        status = self.process.exitcode or 0
        return Crash(f"it crashed ({signal.strsignal(-status)})" if status < 0 else f"it exited with status {status}")


def in_workers(
    work: Callable[[Any], Any], tasks: Iterable[Any], count: int, patience: float
) -> Iterator[tuple[Any, Any]]:
    """Each task with its result, or with a Crash, as they end. Tasks are drawn only as they are started."""
    pending, idle, busy = iter(tasks), list[_Worker](), dict[Any, _Worker]()
    try:
        while True:
            while len(busy) < count and (task := next(pending, None)) is not None:
                worker = idle.pop() if idle else _Worker(work, busy)
                busy[worker.connection] = worker
                worker.give(task)
            if not busy:
                return
            ready = wait(list(busy), min(patience, 1))
            for connection, worker in list(busy.items()):
                if connection not in ready and time.monotonic() - worker.heard < patience:
                    continue
                kind, value = _heard(worker, connection in ready, patience)
                if kind == "raised":
                    raise value
                if kind != "alive":
                    idle += [busy.pop(connection)] * (kind == "done")
                    yield worker.task, value
    finally:
        for worker in (*idle, *busy.values()):
            worker.end()


def _heard(worker: _Worker, is_ready: bool, patience: float) -> tuple[str, Any]:
    if not is_ready:
        worker.end()
        return "crashed", Crash(f"it gave no result in {patience:g} seconds")
    try:
        answer: tuple[str, Any] = worker.connection.recv()
    except (EOFError, ConnectionResetError):
        worker.process.join(1)  # for its own status
        return "crashed", worker.end()
    worker.heard = time.monotonic()
    return answer


def apart(work: Callable[[], Any]) -> Any:
    """The result of `work` in a process of its own, or a Crash. It waits for less time than this process's parent."""
    still_alive()
    ((_, result),) = in_workers(lambda _: work(), [0], 1, PATIENCE_SECONDS / 2)
    return result
