"""PyTorch's and FBGEMM's rowwise conversions."""
