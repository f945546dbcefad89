"""The overloads that PyTorch tags as Core ATen, and those of them that have no converter."""

import torch

aten = torch.ops.aten
REFUSED = {"backward pass": {"_adaptive_avg_pool2d_backward", "avg_pool2d_backward", "convolution_backward"}}


def core_overloads():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (getattr(getattr(aten, name), overload or "default") for name, _, overload in names)
    return [op for op in overloads if torch.Tag.core in op.tags]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


# The core overloads that have no converter of their own, each with a call that shows it to work.
DECOMPOSED = {
    "atan2.out": lambda x: aten.atan2.out(x, x + 1, out=torch.empty_like(x)),
    "col2im": lambda x: aten.col2im(x, [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    "var.dim": lambda x: aten.var.dim(x, [1], False),
    "embedding_dense_backward": lambda x: aten.embedding_dense_backward(x, (x[..., 0] > 0).long(), 3, -1, False),
    "native_layer_norm_backward": lambda x: aten.native_layer_norm_backward(
        x * x, x, [6], *aten.native_layer_norm(x, [6], None, None, 1e-5)[1:], None, None, [True, False, False]
    )[0],
    "native_group_norm_backward": lambda x: aten.native_group_norm_backward(
        x * x, x, *aten.native_group_norm(x, None, None, 2, 4, 6, 2, 1e-5)[1:], None, 2, 4, 6, 2, [True, False, False]
    )[0],
    "sym_numel": lambda x: x * aten.sym_numel(x),
    "sym_size.int": lambda x: x * aten.sym_size.int(x, 1),
    "sym_stride.int": lambda x: x * aten.sym_stride.int(x, 1),
    "sym_storage_offset": lambda x: x + aten.sym_storage_offset(x[1]),
    "sym_is_contiguous": lambda x: x * aten.sym_is_contiguous(x),
}
