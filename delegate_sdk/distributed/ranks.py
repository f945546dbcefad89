"""The two halves at run time. Each call is a header (a status, then every shape) followed by the tensors."""

import itertools
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from delegate_sdk.api import require_torch
from delegate_sdk.distributed.halves import CUT, SENT
from delegate_sdk.distributed.link import Link, LinkError
from delegate_sdk.errors import DelegateError, FormatError
from delegate_sdk.format.program import Program
from delegate_sdk.format.reader import read_program
from delegate_sdk.ir import TensorType
from delegate_sdk.ir.signature import Tree
from delegate_sdk.ir.torch_tensors import to_torch
from delegate_sdk.runtime.session import open_program

_PROTOCOL = 1
_GREETING_BYTES = 64


class _Rank:
    _role: ClassVar[str]

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        peer: int | None = None,
        timeout: float = 300,
        group: Any = None,
        rendezvous: str = "env://",
        threads: int | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Loads one half, and greets the other: rank `peer`, which may be left out if there are only two.

        No wait lasts longer than `timeout` seconds. `group` is a gloo process group, by default the global one,
        which is started at `rendezvous` if it does not exist. `threads` and `options` are as for `load`.
        """
        program = read_program(path)
        message, self._types = _message(program, self._role, path)
        self._identity, self._keys = message.children[0].value, message.keys[1:]
        self._header_length = 1 + sum(type_.rank for type_ in self._types)
        self._session = open_program(program, threads, options=options)
        try:
            self._link = Link(peer, timeout, group, rendezvous)
        except BaseException:
            self._session.close()
            raise
        try:
            self._greet()
        except BaseException:
            self.close()
            raise

    def _greet(self) -> None:
        ours = [str(_PROTOCOL), self._role, str(self._identity)]
        greeting = np.frombuffer(bytearray(" ".join(ours).ljust(_GREETING_BYTES), "ascii"), np.uint8)
        answer = np.empty_like(greeting)
        self._link.exchange([greeting], [answer])
        theirs, peer = answer.tobytes().decode(errors="replace").split(), f"rank {self._link.peer}"
        if len(theirs) != 3 or theirs[0] != ours[0]:
            raise LinkError(f"{peer} speaks another protocol; install the same delegate_sdk on both sides")
        if theirs[1] == self._role:
            raise LinkError(f"{peer} is a {self._role} too; make one rank a Sender and the other a Receiver")
        if theirs[2] != ours[2]:
            raise LinkError(
                f"{peer} holds a half of a different model or cut ({theirs[2][:8]}, not {ours[2][:8]}); "
                "use the two files of one call to cut"
            )

    def close(self) -> None:
        """Frees the session, and the process group if this object started it."""
        self._session.close()
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Sender(_Rank):
    """Runs the first half of a cut model. Use it from one thread."""

    _role = "sender"

    def send(self, /, *args: Any, **kwargs: Any) -> int:
        """Runs on the sender's arguments, waits for the receiver to take the result, and returns the bytes sent."""
        header = np.zeros(self._header_length, "<i8")
        try:
            result = self._session.run(*args, **kwargs)
        except Exception as error:
            # The receiver's matching call must fail too, or it would pair its inputs with the next batch.
            reason = np.frombuffer(bytearray(f"{type(error).__name__}: {error}"[:2000], "utf-8", "replace"), np.uint8)
            header[0] = reason.size
            self._link.exchange([header, reason])
            raise
        tensors = [result[key] for key in self._keys]
        header[1:] = [size for tensor in tensors for size in tensor.shape]
        self._link.exchange([header, *tensors])
        return int(header.nbytes + sum(tensor.nbytes for tensor in tensors))


class Receiver(_Rank):
    """Runs the second half of a cut model. Use it from one thread."""

    _role = "receiver"

    def receive(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the next thing sent, and runs on that and the receiver's arguments. Call n pairs with send n."""
        header = np.empty(self._header_length, "<i8")
        self._link.exchange(receive=[header])
        if header[0]:
            reason = np.empty(header[0], np.uint8)
            self._link.exchange(receive=[reason])
            raise LinkError(f"the sender failed on this call: {reason.tobytes().decode(errors='replace')}")
        sizes = iter(header[1:].tolist())
        tensors = [np.empty(tuple(itertools.islice(sizes, type_.rank)), type_.dtype) for type_ in self._types]
        self._link.exchange(receive=tensors)
        sent = {CUT: self._identity, **dict(zip(self._keys, tensors, strict=True))}
        return self._session.run(*args, **kwargs, **{SENT: sent})


def _message(program: Program, role: str, path: object) -> tuple[Tree, list[TensorType]]:
    """What crosses the cut, as this half's signature has it."""
    if method := program.methods.get("forward"):
        arguments = dict(zip(method.signature.arguments.keys, method.signature.arguments.children, strict=True))
        tree = method.signature.result if role == "sender" else arguments.get(SENT)
        if tree and tree.keys[:1] == (CUT,) and tree.children[0].kind == "constant":
            values = method.variants[0].outputs if role == "sender" else method.inputs[-tree.leaves :]
            return tree, [value.type for value in values]
    raise FormatError(f"{path} is not a {role}; save the `{role}` that delegate_sdk.distributed.cut returns")


def as_tensor(result: Any) -> Any:
    """A torch tensor that shares a result's memory, on the CPU or on a device. It takes bfloat16 too."""
    require_torch("making a tensor", extra="distributed")
    import torch

    if isinstance(result, np.ndarray):
        return to_torch(result)
    if not hasattr(result, "__dlpack__"):
        raise DelegateError(f"as_tensor takes one array, and got {type(result).__name__}")
    return torch.from_dlpack(result)
