"""Compiles dequantize.cu with NVRTC, which needs no GPU."""

import functools
from importlib import resources
from typing import Any

from delegate_cuda_dq.gpu.driver import INSTALL, CudaError, bindings

SOURCE = resources.files("delegate_cuda_dq.gpu") / "dequantize.cu"


@functools.cache
def compile_kernel(architecture: int) -> bytes:
    """A cubin for compute capability `architecture` (90 for 9.0), or PTX if that is newer than NVRTC."""
    nvrtc = bindings("nvrtc")

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(nvrtc, name)(*arguments)
        if status.name != "NVRTC_SUCCESS":
            raise CudaError(f"{name} failed with {status.name}")
        return results[0] if results else None

    def fetch(what: str) -> bytes:
        buffer = bytearray(call(f"nvrtcGet{what}Size", program))
        call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        known = call("nvrtcGetSupportedArchs")
    except RuntimeError as error:
        raise CudaError(f"NVRTC (the package nvidia-cuda-nvrtc) is missing; {INSTALL}") from error
    if architecture < min(known):
        raise CudaError(f"the GPU is sm_{architecture}, and NVRTC compiles for sm_{min(known)} and later")
    nearest = max(number for number in known if number <= architecture)
    kind, product = ("sm", "CUBIN") if nearest == architecture else ("compute", "PTX")
    flags = [f"--gpu-architecture={kind}_{nearest}".encode(), b"--std=c++17", b"--fmad=false"]
    program = call("nvrtcCreateProgram", SOURCE.read_bytes(), b"dequantize.cu", 0, [], [])
    try:
        call("nvrtcCompileProgram", program, len(flags), flags)
        return fetch(product)
    except CudaError as error:
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        raise CudaError(f"the kernel does not compile for sm_{architecture}: {error}\n{log}") from None
    finally:
        nvrtc.nvrtcDestroyProgram(program)
