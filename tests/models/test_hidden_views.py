"""A write reaches every view of its memory, also through ops whose schemas promise a new tensor."""

import io

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, check, module, reload
from torch import randn
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import UnsupportedError

aten = torch.ops.aten
library = torch.library.Library("views_test", "DEF")
for name, function in {"turn": lambda x: x.t(), "nested": lambda x: torch.einsum("ij->ji", x)}.items():
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, function, "CompositeImplicitAutograd")

VIEWS = {
    "einsum_diagonal": lambda y: torch.einsum("ii->i", y),
    "einsum_transpose": lambda y: torch.einsum("ij->ji", y)[0],
    "einsum_twice": lambda y: torch.einsum("ii->i", torch.einsum("ij->ji", y[1:, 1:])),
    "meshgrid": lambda y: torch.meshgrid(y[0], y[1, :1], indexing="ij")[0],
    "meshgrid_xy": lambda y: torch.meshgrid(y[1, :1], y[0], indexing="xy")[1],
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y[0, 0].expand(3), y)[1],
    "atleast_1d": torch.atleast_1d,
    "atleast_2d_of_two": lambda y: torch.atleast_2d(y[0], y[1])[1],
    "atleast_3d_of_two": lambda y: torch.atleast_3d(y, y * 2)[0],
    "cartesian_prod": lambda y: torch.cartesian_prod(y[0]),
    "conj_physical": torch.conj_physical,
    "data": aten.data,
    "dropout": lambda y: F.dropout(y, training=False),
    "dropout_of_nothing": lambda y: F.alpha_dropout(y, 0.0, training=True),
    "flatten_dense_tensors": lambda y: aten.flatten_dense_tensors([y]),
    "unflatten_dense_tensors": lambda y: aten.unflatten_dense_tensors(y.view(-1), [y[0], y[1:]])[1],
    "sum_to_size": lambda y: y.sum_to_size(3, 3),
    "to_dense": lambda y: y.to_dense(),
    "type_as": lambda y: y.type_as(y + 1),
    "unsafe_chunk": lambda y: y.unsafe_chunk(3)[1],
    "unsafe_split": lambda y: y.unsafe_split(2)[1],
    "unsafe_split_with_sizes": lambda y: y.unsafe_split_with_sizes([1, 2])[1],
    "unsafe_view": lambda y: aten._unsafe_view(y, [9]),
    "custom": torch.ops.views_test.turn,
    # These copy, and must go on doing so.
    "einsum_sum": lambda y: torch.einsum("ij->i", y),
    "type_as_another": lambda y: y.type_as(y.double()),
    "copy_of_a_broadcast": lambda y: y[0].expand(2, 3).reshape(6),
}


@pytest.mark.parametrize("name", VIEWS)
def test_writes_pass_both_ways(name):
    def forward(m, x):
        y, z = x * 1, x * 2
        VIEWS[name](y).add_(1)
        view = VIEWS[name](z)
        z.mul_(3)
        return y, view

    check(module(forward), randn(3, 3))


@pytest.mark.parametrize("route", ["direct", "strict", "file"])
def test_writes_reach_state_and_inputs_of_any_size_across_no_grad(route):
    def forward(m, x):
        turned = torch.einsum("ij->ji", x)
        with torch.no_grad():
            diagonal = torch.einsum("ii->i", m.total)
            F.dropout(turned, training=False)[0].add_(1)
        diagonal.add_(x.sum(0))
        return m.total * 1

    net = module(forward, total=randn(3, 3))
    exported = export(net, (randn(4, 3),), dynamic_shapes=({0: Dim("rows")},), strict=route == "strict")
    if route == "file":
        torch.export.save(exported, stream := io.BytesIO())
        exported = torch.export.load(io.BytesIO(stream.getvalue()))
    before = exported.graph_module.print_readable(False)
    session = reload(delegate_sdk.lower(exported))
    assert exported.graph_module.print_readable(False) == before
    for x in (randn(2, 3), randn(7, 3)):
        twin = x.clone()
        assert_close(session.run(x), net(twin))
        torch.testing.assert_close(x, twin)


def test_a_broadcast_view_sees_a_later_write():
    def forward(m, x):
        y = x * 1
        grids = torch.meshgrid(y, x, indexing="ij")
        y.add_(1)
        return grids

    check(module(forward), randn(3))


THROUGH_OVERLAPS = {
    "select": lambda y: y.expand(2, *y.shape)[0].add_(1),
    "item": lambda y: y.expand(2, *y.shape).__setitem__((0, 1), 5),
    "masked": lambda y: y[None].expand(2, *y.shape)[0].masked_fill_(y > 0, 0),
    "turned": lambda y: y.t().expand(2, -1, -1).permute(2, 0, 1)[:, 1, 1:].mul_(3),
    "diagonal": lambda y: y[1].expand(3, 3).diagonal().neg_(),
    "twice": lambda y: y.expand(2, -1, -1)[1].add_(1).expand(4, -1, -1)[3, 0].mul_(2),
    "out": lambda y: torch.add(y, 2, out=y.expand(2, -1, -1)[1]),
    "meshgrid": lambda y: torch.meshgrid(y[0], y[1], indexing="ij")[1][0, 1].zero_(),
    "one_element": lambda y: y[1, 1].expand(4)[2].add_(1),
    "window": lambda y: y.unfold(1, 2, 1)[:, 1].add_(1),
    "fill": lambda y: y.expand(2, -1, -1)[:, 1].fill_(7),
    "no_grad": lambda y: torch.no_grad()(lambda view: view[1].add_(1))(y.expand(2, -1, -1)),
    "strided_row": lambda y: y.as_strided((2, 2), (1, 1))[0].add_(1),
    "strided_fill": lambda y: y.as_strided((2, 2), (1, 1)).zero_(),
    "strided_interleaved": lambda y: y.as_strided((2, 3), (3, 2)).add_(1),
}


@pytest.mark.parametrize("name", THROUGH_OVERLAPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_write_under_an_overlapping_view_is_exact(name, dtype):
    def forward(m, x):
        y = x * 1
        earlier = y.t()
        return THROUGH_OVERLAPS[name](y), y, earlier

    x = torch.tensor([[1, -2, 3], [1e9, 5, -6], [7, 8, -9]]).to(dtype)  # a sum of differences would round 1e9
    rows = ({0: Dim("rows", min=2)},)
    check(module(forward), x, dynamic_shapes=rows, more=[(x.repeat(2, 1),)], rtol=0, atol=0)


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda y: y.expand(2, 3, 3).masked_fill_(y > 0, 0), "share memory"),
        (lambda y: y.as_strided((2, 2), (1, 1)).add_(1), "share memory"),
        (lambda y: y.as_strided((2, 2), (3, 3)).t().add_(1), "share memory"),
        (lambda y: y.unfold(0, 2, 1).add_(1), "share memory"),
        (lambda y: y.expand(2, 3, 3)[0].view(torch.int32).add_(1), "share memory"),
        (lambda y: torch.ops.views_test.nested(y).add_(1), "schema does not declare"),
    ],
)
def test_a_write_that_would_go_wrong_is_refused(write, message):
    def forward(m, x):
        y = x * 1
        write(y)
        return y

    with pytest.raises(UnsupportedError, match=message):
        delegate_sdk.lower(export(module(forward), (randn(3, 3),)))


def test_strides_that_overlap_only_at_other_sizes_are_refused():
    net = module(lambda m, x: (x.new_ones(20).as_strided((2, x.shape[0]), (4, 1)).add_(x)).sum())
    with pytest.raises(UnsupportedError, match="share memory"):
        delegate_sdk.lower(export(net, (randn(3),), dynamic_shapes=({0: Dim.AUTO},)))


def test_an_op_that_changes_one_operand_and_returns_new_tensors():
    def forward(m, x):
        return aten._native_batch_norm_legit(x, None, None, m.mean, m.variance, True, 0.1, 1e-5)[0] + m.mean

    check(module(forward, mean=randn(3), variance=torch.ones(3)), randn(4, 3))
