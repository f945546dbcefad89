"""Quantize rows on the CPU, send a fraction of the bytes, and dequantize them on the GPU."""

from delegate_cuda_dq.direct import dequantize_rowwise, quantize_rowwise
from delegate_cuda_dq.gpu.array import DeviceArray
from delegate_cuda_dq.gpu.driver import CudaError

__all__ = ["CudaError", "DeviceArray", "dequantize_rowwise", "quantize_rowwise"]
