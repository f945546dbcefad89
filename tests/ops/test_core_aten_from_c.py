"""Every Core ATen overload, in float32, lowers strictly to xnnpack_like and gives PyTorch's answer from C."""

import numpy as np
import pytest
import torch
from support.helpers import module, to_numpy
from torch.utils import _pytree as pytree

import delegate_sdk
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.testing.c_runtime import CSession

from .core_aten import DECOMPOSED, REFUSED, aten, core_overloads, randn

X, Y, IMAGE, VOLUME = randn(2, 4, 6), randn(4, 6).abs() + 0.5, randn(2, 3, 5, 6), randn(1, 2, 4, 5, 6)
POSITIONS, INTEGERS, ROWS = (X.abs() * 9).long() % 4, (X * 40).long(), torch.tensor([1, 0, 1])
SCALE, SHIFT = randn(4).abs(), randn(5)[1:]
POOLED, WHERE = aten.max_pool2d_with_indices(IMAGE, [2, 2])

# overloads: their arguments. One that is not listed takes X, and then Y or a number.
_ARGUMENTS = {
    "_adaptive_avg_pool2d": (IMAGE, [3, 4]),
    "_adaptive_avg_pool3d": (VOLUME, [3, 2, 4]),
    "_cdist_forward": (X, X + 1, 1.5, None),
    "_embedding_bag": (Y, ROWS, torch.tensor([0, 2])),
    "_local_scalar_dense": (X[0, 0, 0],),
    "_log_softmax _softmax": (X, 1, False),
    "_native_batch_norm_legit": (X, SCALE, SHIFT, SHIFT + 1, SCALE + 1, False, 0.1, 1e-5),
    "_native_batch_norm_legit.no_stats": (X, SCALE, SHIFT, True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": (X, SCALE, SHIFT, SHIFT + 1, SCALE + 1, 0.1, 1e-5),
    "_pdist_forward": (Y,),
    "adaptive_avg_pool1d avg_pool1d": (X, [4]),
    "addmm": (SHIFT, X[0], Y.T),
    "any.dim argmax argmin cumsum max.dim min.dim prod.dim_int squeeze.dim unsqueeze": (X, 1),
    "amax amin any.dims flip mean.dim squeeze.dims sum.dim_IntList var.correction": (X, [0, 2]),
    "arange.start_step": (0.5, 4, 0.75),
    "as_strided": (X, [3, 4], [5, 2], 1),
    "avg_pool2d max_pool2d_with_indices": (IMAGE, [3, 2], [2, 1], [1, 0]),
    "avg_pool3d max_pool3d_with_indices": (VOLUME, [2, 3, 2], [1, 2, 2], [1, 1, 0]),
    "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": (INTEGERS, 6),
    "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor": (INTEGERS, POSITIONS),
    "bitwise_not": (INTEGERS,),
    "bmm": (X, X.mT + 1),
    "cat": ([X, X + 1], 1),
    "clamp hardtanh": (X, -0.5, 0.25),
    "clamp.Tensor": (X, -Y, Y),
    "constant_pad_nd": (X, [1, -2, 0, 3], 0.5),
    "convolution": (IMAGE, randn(8, 3, 2, 3), randn(8), [1, 2], [1, 0], [2, 1], False, [0, 0], 1),
    "copy pow.Tensor_Tensor": (X.abs(), Y),
    "embedding": (Y, POSITIONS),
    "empty.memory_format": ([2, 3],),
    "empty_strided": ([2, 3], [1, 2]),
    "expand": (Y, [2, 4, 6]),
    "fill.Scalar full_like pow.Tensor_Scalar": (Y, 1.5),
    "full": ([2, 3], 1.5),
    "gather": (X, 1, POSITIONS),
    "grid_sampler_2d": (IMAGE, randn(2, 3, 4, 2), 0, 0, False),
    "index.Tensor": (X, [ROWS, None, ROWS + 3]),
    "index_put": (X, [ROWS], Y, True),
    "index_select": (X, 1, ROWS),
    "masked_scatter": (X, Y > 1, X + 1),
    "max_pool2d_with_indices_backward": (POOLED, IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], False, WHERE),
    "mm": (X[0], Y.T),
    "native_dropout": (X, 0.5, False),
    "native_group_norm": (X, SCALE, SHIFT, 2, 4, 6, 2, 1e-5),
    "native_layer_norm": (X, [4, 6], Y, Y + 1, 1e-5),
    "permute": (X, [2, 0, 1]),
    "pow.Scalar": (1.5, X),
    "reflection_pad1d": (X, [2, 1]),
    "reflection_pad2d replication_pad2d": (IMAGE, [2, 1, 0, 3]),
    "reflection_pad3d replication_pad3d": (VOLUME, [2, 1, 0, 3, 1, 1]),
    "repeat": (Y, [2, 1, 3]),
    "resize_ view": (X, [8, 6]),
    "scalar_tensor": (1.5,),
    "scatter.src scatter_add": (X, 1, POSITIONS, X + 1),
    "scatter.value": (X, 1, POSITIONS, 1.5),
    "scatter_reduce.two": (X, 1, POSITIONS, X + 1, "mean"),
    "select.int topk": (X, 2, 1),
    "select_scatter": (X, Y, 0, 1),
    "slice.Tensor": (X, 2, 1, 6, 2),
    "slice_scatter": (X, X[..., :3] + 1, 2, 1, 6, 2),
    "split_with_sizes": (X, [1, 3], 1),
    "upsample_bilinear2d.vec": (IMAGE, [7, 4], False, None),
    "upsample_nearest2d.vec": (IMAGE, None, [1.5, 2.0]),
    "where.self": (X > 0, X, Y),
}
ARGUMENTS = {name: arguments for names, arguments in _ARGUMENTS.items() for name in names.split()}
KEYWORDS = {"div.Scalar_mode": {"rounding_mode": "floor"}, "div.Tensor_mode": {"rounding_mode": "trunc"}}
# The results that are compared; the others are undefined, or only for a backward pass.
DEFINED = {"_embedding_bag": 1, "_native_batch_norm_legit": 1, "_native_batch_norm_legit_no_training": 1}
DEFINED |= {"native_dropout": 1, "empty.memory_format": 0, "empty_strided": 0}
# Random and complex numbers have tests of their own.
ELSEWHERE = {"rand", "randn", "randperm", "_fft_c2r", "_fft_r2c"}
OVERLOADS = {op.name()[6:]: op for op in core_overloads()}


def call_of(name):
    """A function of tensors, and those."""
    if name in DECOMPOSED:
        return DECOMPOSED[name], [X]
    op = OVERLOADS[name]
    others = [Y if str(each.type) == "Tensor" else 0.75 for each in op._schema.arguments if each.name == "other"]
    leaves, structure = pytree.tree_flatten(ARGUMENTS.get(name, (X, *others)))

    def function(*tensors):
        given = (x.clone() if name.endswith("_") else x for x in tensors)
        arguments = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        results = pytree.tree_leaves(op(*arguments, **KEYWORDS.get(name, {})))
        return results[: DEFINED.get(name) or None]

    return function, [x.contiguous().clone() for x in leaves if torch.is_tensor(x)] or [X]


@pytest.mark.parametrize("name", sorted(OVERLOADS.keys() - ELSEWHERE - REFUSED["backward pass"]))
def test_core_overload_from_c(name, tmp_path):
    function, inputs = call_of(name)
    net = module(lambda m, *tensors: function(*tensors))
    delegate_sdk.lower(torch.export.export(net, tuple(inputs)), ["xnnpack_like"], strict=True).save(tmp_path / "m.dlg")
    with CSession(tmp_path / "m.dlg", [find_plugin("xnnpack_like").backend.library], threads=1) as session:
        results = session.run(*map(to_numpy, inputs))
    for got, want in zip(results, pytree.tree_leaves(net(*inputs)), strict=True):
        want = to_numpy(want) if torch.is_tensor(want) else np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if DEFINED.get(name) != 0:
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
