"""Runs files elsewhere, through a command that starts `delegate-run --pipe`. runtime/tools/pipe.h has the format."""

import contextlib
import math
import os
import select
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.ir import Array
from delegate_sdk.testing.c_runtime import DTYPES_BY_CODE, Tensor

_GREETING, _MOST_BEFORE_IT = b"DLGPIPE1", 65536  # a login may print something first
_START_SECONDS = 45.0  # of silence


class Remote:
    """The command starts when it is first needed, and again after it has failed."""

    def __init__(self, command: str | Sequence[str]) -> None:
        try:
            self._words = [*(shlex.split(command) if isinstance(command, str) else map(str, command)), "--pipe"]
        except ValueError as error:
            raise DelegateError(f"the target's command cannot be split into words: {error}") from None
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._stack = contextlib.ExitStack()
        self._messages = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (`close` ends it)
        try:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._words, stdin=pipe, stdout=pipe, stderr=self._messages)
            seen = b""
            while not seen.endswith(_GREETING) and len(seen) < _MOST_BEFORE_IT:
                seen += self._first_byte()
            if seen.endswith(_GREETING):
                return
            cause = "it printed something else"
        except OSError as error:
            cause = error.strerror or str(error)
        except EOFError:
            cause = self._ending()
        except BaseException:
            self._abandon()
            raise
        self._abandon()
        raise DelegateError(
            f"`{shlex.join(self._words)}` did not start delegate-run: {cause}. "
            "Give a command that runs it on the target, as in `ssh board delegate-run --backend ./libmychip.so`"
        )

    def results(self, model: bytes, calls: Iterable[Sequence[Array]]) -> list[list[Array]]:
        if self._process is None:
            self.start()
        try:
            self._send(_numbers(len(model)), model)
            self._check()
            try:
                return [self._call(inputs) for inputs in calls]
            finally:
                with contextlib.suppress(BrokenPipeError):
                    self._send(_numbers(-1))
        except (EOFError, BrokenPipeError):
            cause = self._ending()
            self.close()
            raise DelegateError(f"on the target, delegate-run stopped: {cause}") from None
        except (KeyboardInterrupt, SystemExit):  # it may be in a kernel that never ends
            self._abandon()
            raise

    def close(self) -> str | None:
        """What went wrong as the target exited, which is when a sanitizer reports leaks."""
        if (process := self._process) is None:
            return None
        problem = None
        # Not every link passes on the end of the input, so a command that stays is no fault.
        with self._stack, contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired), process:
            try:
                process.communicate(timeout=5)
                if process.returncode:
                    problem = f"on the target, delegate-run failed as it exited: {self._ending()}"
            finally:
                self._process = None
                process.kill()
        return problem

    def _abandon(self) -> None:
        if self._process is not None:
            self._process.kill()
        self.close()

    def _first_byte(self) -> bytes:
        """Past the buffer, which `select` cannot see into."""
        assert self._process and self._process.stdout
        if not select.select([self._process.stdout], [], [], _START_SECONDS)[0]:
            raise TimeoutError(f"it gave no answer in {_START_SECONDS:g} seconds")
        if not (byte := os.read(self._process.stdout.fileno(), 1)):
            raise EOFError
        return byte

    def _call(self, inputs: Sequence[Array]) -> list[Array]:
        self._send(_numbers(len(inputs)), *(part for array in inputs for part in _parts(array)))
        self._check()
        return [self._tensor() for _ in range(self._number())]

    def _tensor(self) -> Array:
        dtype = DTYPES_BY_CODE[self._number(), self._number()]
        shape = [self._number() for _ in range(self._number())]
        return np.frombuffer(self._read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _check(self) -> None:
        if self._number():
            raise DelegateError(f"on the target, {self._read(self._number()).decode(errors='replace')}")

    def _number(self) -> int:
        return int.from_bytes(self._read(8), "little", signed=True)

    def _read(self, count: int) -> bytes:
        assert self._process and self._process.stdout
        if len(data := self._process.stdout.read(count)) < count:
            raise EOFError
        return data

    def _send(self, *parts: bytes) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.writelines(parts)
        self._process.stdin.flush()

    def _ending(self) -> str:
        assert self._process is not None
        status = self._process.wait()
        self._messages.seek(0)
        last = self._messages.read().decode(errors="replace").strip().splitlines()[-3:]
        return "; ".join(
            [f"it crashed ({signal.strsignal(-status)})" if status < 0 else f"its status was {status}", *last]
        )


def _numbers(*numbers: int) -> bytes:
    return np.array(numbers, "<i8").tobytes()


def _parts(array: Array) -> Iterator[bytes]:
    tensor = Tensor.of(array)
    yield from (_numbers(tensor.code, tensor.bits, array.ndim, *array.shape), array.tobytes())
