"""Rewrites an exported program with quantize and dequantize ops, which `lower` then folds."""
