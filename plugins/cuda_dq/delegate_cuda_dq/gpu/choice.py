"""From what the user says to a GPU and a stream. A process opens each GPU once, and keeps it."""

import logging
import re
from typing import Any

from delegate_cuda_dq.gpu.driver import CudaError
from delegate_cuda_dq.gpu.pipeline import Gpu
from delegate_sdk import InputError
from delegate_sdk.hooks import Lock


class _Devices:
    def __init__(self) -> None:
        self.opened: dict[int, Gpu] = {}
        self.auto_is_cpu = False
        self.lock = Lock("cuda_dq")


_devices = _Devices()


def find_gpu(device: Any) -> Gpu | None:
    """None stands for the CPU. `device` is a name, or a torch.device, which prints as one."""
    device = str(device)
    if device in ("cpu", "cpu:0") or (device == "auto" and _devices.auto_is_cpu):
        return None
    match = re.fullmatch(r"auto|cuda(?::(\d{1,4}))?", device)
    if match is None:
        raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    ordinal = int(match[1] or 0)
    with _devices.lock:
        if ordinal not in _devices.opened:
            try:
                _devices.opened[ordinal] = Gpu(ordinal)
            except CudaError as error:
                if device != "auto":
                    raise CudaError(f"cannot use {device}: {error}. device='cpu' needs no GPU") from error
                if not _devices.auto_is_cpu:
                    # As text: a handler that keeps the record would keep the traceback, and so the model.
                    logging.getLogger("delegate_cuda_dq").warning(
                        "cuda_dq dequantizes on the CPU, as %s. Pass device='cpu' to silence this.", str(error)
                    )
                _devices.auto_is_cpu = True
        return _devices.opened.get(ordinal)


def stream_handle(stream: Any) -> int:
    """None is the default stream."""
    if stream is None:
        return 0
    handle = (
        stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "cuda_stream", stream)
    )
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 1 << 64:
        raise InputError(f"stream must be a CUDA stream's handle or a torch.cuda.Stream, not {stream!r}")
    return handle
