"""The guards alone refuse the sizes at which PyTorch raises, since a runtime may check nothing else."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, module, reload
from torch import ones, randn
from torch.export import Dim, export
from torch.utils._sympy.value_ranges import ValueRanges

import delegate_sdk
from delegate_sdk import InputError
from delegate_sdk.frontend.methods import import_methods
from delegate_sdk.ir import dims

CASES = {  # on a tensor of rank 3
    "conv": lambda x: F.conv2d(x[:, None], ones(2, 1, 3, 2), padding=(1, 2), stride=2),
    "conv_dilated": lambda x: F.conv2d(x[:, None], ones(2, 1, 2, 2), dilation=2),
    "conv_same": lambda x: F.conv2d(x[:, None], ones(2, 1, 3, 3), padding="same"),
    "conv_unbatched": lambda x: F.conv3d(x[None], ones(2, 1, 3, 2, 1), padding=2),
    "conv_of_an_empty_kernel": lambda x: F.conv1d(ones(1, 1, 4), x.new_ones(1, 1, x.shape[2]), padding=4),
    "conv_transpose": lambda x: F.conv_transpose3d(x[None], ones(1, 2, 3, 3, 3), stride=2, padding=(2, 0, 1)),
    "avg_pool1d": lambda x: F.avg_pool1d(x, 2, padding=1),
    "avg_pool2d": lambda x: F.avg_pool2d(x[:, None], (2, 3), padding=1),
    "avg_pool3d": lambda x: F.avg_pool3d(x[:, None, None], (1, 2, 3), padding=(0, 1, 1)),
    "max_pool": lambda x: F.max_pool2d(x, (2, 3), padding=(1, 0), return_indices=True),
    "global_pool": lambda x: F.adaptive_avg_pool2d(x, 1).sum() + x.amax(0).sum(),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x[:, :, None, None], 2),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool1d(x, 1),
    "reflect": lambda x: F.pad(x, (2, 1), "reflect"),
    "reflect_two_axes": lambda x: F.pad(x, (0, 0, 1, 3), "reflect"),
    "reflect_and_crop": lambda x: F.pad(x, (-2, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (2, 1), "replicate"),
    "circular": lambda x: F.pad(x, (0, 0, 2, 1), "circular"),
    "crop": lambda x: F.pad(x, (3, -2)),
    "resize": lambda x: F.interpolate(x, scale_factor=0.5, mode="linear"),
    "antialias": lambda x: F.interpolate(x[:, :, None], size=3, mode="bilinear", antialias=True),
    "grid_sample": lambda x: F.grid_sample(x[None], torch.zeros(1, 2, 2, 2), align_corners=False),
    "patches": lambda x: F.unfold(x[:, None], 2, padding=1),
    "max": torch.max,
    "argmin": lambda x: x.argmin(1),
    "median": lambda x: x.median(1),
    "negative_norm": lambda x: torch.linalg.vector_norm(x, -1, 1),
    "batch_norm": lambda x: F.batch_norm(x[:, None], None, None, training=True),
    "instance_norm": lambda x: F.instance_norm(x[None]),
    "group_norm": lambda x: F.group_norm(x[:, None], 1),
    "topk": lambda x: x.topk(2),
    "select": lambda x: x[:, 1, -3],
    "select_scatter": lambda x: x.select_scatter(x.sum(1), 1, 1),
    "narrow": lambda x: x.narrow(1, 2, 0),
    "unfold": lambda x: x.unfold(1, 2, 2),
    "split": lambda x: x.split([1, x.shape[1] - 1], 1),
}
# These have other overloads there.
CORE_ATEN = (
    "conv",
    "conv_transpose",
    "avg_pool1d",
    "max_pool",
    "adaptive_avg_pool2d",
    "crop",
    "batch_norm",
    "group_norm",
)


@pytest.mark.parametrize(
    "name, decomposed", [*((name, False) for name in CASES), *((name, True) for name in CORE_ATEN)]
)
def test_guards_hold_just_where_pytorch_has_an_answer(name, decomposed):
    net = module(lambda m, x: CASES[name](x))
    exported = export(net, (randn(7, 8, 9),), dynamic_shapes=(dict.fromkeys(range(3), Dim.AUTO),))
    exported = exported.run_decompositions() if decomposed else exported
    # Export's own bounds and guards would hide most of these sizes.
    exported._guards_code = []
    exported.range_constraints.update({s: ValueRanges(0, r.upper) for s, r in exported.range_constraints.items()})
    graph, signature = import_methods(exported, {})[0]["forward"]
    verdicts = set()
    for shape in itertools.product((0, 1, 3), *[(0, 1, 2, 3, 5)] * 2):
        sizes = dict(zip(map(str, graph.inputs[0].shape), shape, strict=True))
        accepted = all(dims.substitute(guard.condition, sizes) for guard in signature.guards)
        try:
            net(randn(shape))
        except (RuntimeError, IndexError, ValueError):
            assert not accepted, shape
        else:
            assert accepted, shape
        verdicts.add(accepted)
    assert verdicts == {False, True}


@pytest.mark.parametrize(
    "forward, least, op",
    [
        (lambda m, x: F.conv1d(x, ones(2, 2, 3), padding=2), 1, "conv1d"),
        (lambda m, x: F.avg_pool1d(x, 2, stride=1, padding=1), 1, "avg_pool1d"),
        (lambda m, x: F.pad(x, (1, 1), "reflect"), 2, "pad"),
    ],
)
def test_a_saved_program_names_the_size_and_the_op(forward, least, op):
    net = module(forward)
    session = reload(delegate_sdk.lower(export(net, (randn(1, 2, 6),), dynamic_shapes=({2: Dim("width", max=9)},))))
    with pytest.raises(InputError, match=rf"width >= {least} \(the exported model is computed with {op}, which"):
        session.run(randn(1, 2, least - 1))
    x = randn(1, 2, least)
    assert_close(session.run(x), net(x))


@pytest.mark.parametrize("norm", [F.instance_norm, lambda x: F.batch_norm(x, None, None, training=True)])
@pytest.mark.parametrize("decomposed", [False, True])
def test_one_value_has_no_statistics(norm, decomposed):
    exported = export(module(lambda m, x: norm(x)), (randn(1, 2, 6),), dynamic_shapes=({2: Dim("w", max=20)},))
    session, x = reload(delegate_sdk.lower(exported.run_decompositions() if decomposed else exported)), randn(1, 2, 2)
    assert_close(session.run(x), norm(x), atol=1e-4)
    with pytest.raises(InputError, match="w != 1"):
        session.run(randn(1, 2, 1))


@pytest.mark.parametrize(
    "function, op", [(lambda x: x.logsumexp(2), "amax"), (lambda x: F.local_response_norm(x, 2), "avg_pool2d")]
)
def test_a_size_that_pytorch_takes_by_another_branch_is_not_blamed_on_it(function, op):
    net, empty = module(lambda m, x: function(x)), randn(1, 2, 0)
    some = export(net, (randn(1, 2, 6),), dynamic_shapes=({2: Dim("w", max=20)},))
    session = reload(delegate_sdk.lower({"forward": some, "empty": export(net, (empty,))}))
    with pytest.raises(InputError, match=rf"w >= 1 \(the exported model is computed with {op},"):
        session.run(empty)
    assert_close(session.methods["empty"](empty), net(empty))
