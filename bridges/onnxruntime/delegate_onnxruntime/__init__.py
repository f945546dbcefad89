"""Runs .dlg files inside ONNX Runtime: `wrap` makes the .onnx file, and `register` adds the provider that runs it."""

from delegate_onnxruntime.registration import library_path, register
from delegate_onnxruntime.wrapping import wrap

__all__ = ["library_path", "register", "wrap"]
