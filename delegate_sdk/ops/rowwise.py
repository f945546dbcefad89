"""Rowwise quantization in FBGEMM's fused layouts."""
