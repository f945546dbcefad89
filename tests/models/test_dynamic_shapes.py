"""One file serves every size that the exported program does, and refuses the others by name."""

import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, module, reload
from support.model_cases import Takes
from torch import randn
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import InputError, UnsupportedError
from delegate_sdk.hooks import Executable, hookimpl
from delegate_sdk.runtime.step import MAX_PLANS

AUTO = {0: Dim.AUTO}


def session_of(exported):
    return reload(delegate_sdk.lower(exported))


def through_a_file(exported):
    stream = io.BytesIO()
    torch.export.save(exported, stream)
    return torch.export.load(io.BytesIO(stream.getvalue()))


def test_bounds_are_refused_by_the_dims_name():
    rows = Dim("rows", min=3, max=6)
    shapes = ({0: rows}, {0: rows, 1: Dim("width", min=2)})
    session = session_of(export(module(lambda m, a, b: a + b.sum(1)), (randn(4), randn(4, 3)), dynamic_shapes=shapes))
    for n in (3, 6):
        a, b = randn(n), randn(n, 50)
        assert_close(session.run(a, b), a + b.sum(1))
    for a, b, message in [
        ((2,), (2, 3), r"\(rows\), which must be from 3 to 6"),
        ((7,), (7, 3), "rows"),
        ((4,), (4, 1), r"\(width\), which must be at least 2"),
        ((4,), (5, 3), "must be 4, to match axis 0 of a"),
    ]:
        with pytest.raises(InputError, match=message):
            session.run(randn(a), randn(b))


def test_derived_dims():
    net, half = module(lambda m, a: a[1:].view(-1, 2).sum(1)), Dim("half", min=1, max=9)
    session = session_of(export(net, (randn(7),), dynamic_shapes=({0: 2 * half + 1},)))
    for a in (randn(5), randn(19)):
        assert_close(session.run(a), net(a))
    for size in (8, 21):
        with pytest.raises(InputError, match=r"2\*half \+ 1.*in steps of 2"):
            session.run(randn(size))


@dataclasses.dataclass
class Box:
    item: torch.Tensor


torch.export.register_dataclass(Box, serialized_type_name="tests.Box")


@pytest.mark.parametrize("route", ["direct", "strict", "file"])
def test_a_branch_on_sizes_is_guarded_wherever_the_inputs_lie(route):
    def forward(m, nest, box, *rest, last):
        sizes = [x.shape[0] for x in (nest["a"][0], box.item, rest[0], last)]
        y = nest["a"][0] * 1
        y[0] = 5  # makes lowering retrace the program
        return y + 1 if all(size % 3 == 0 for size in sizes) else y

    def call(*sizes):
        a, b, c, d = map(torch.ones, sizes)
        return ({"a": [a]}, Box(b), c), {"last": d}

    shapes = {"nest": {"a": [AUTO]}, "box": [AUTO], "rest": (AUTO,), "last": AUTO}
    args, kwargs = call(3, 6, 9, 12)
    net = module(forward)
    exported = export(net, args, kwargs, dynamic_shapes=shapes, strict=route == "strict")
    if route == "file":
        exported.example_inputs = None  # they hold a class, which loading would unpickle
        exported = through_a_file(exported)
    session = session_of(exported)
    args, kwargs = call(6, 3, 3, 9)
    assert_close(session.run(*args, **kwargs), net(*args, **kwargs))
    for odd in range(4):
        args, kwargs = call(*(4 if i == odd else 6 for i in range(4)))
        with pytest.raises(InputError, match="% 3"):
            session.run(*args, **kwargs)


def test_a_file_has_no_dim_names_but_keeps_its_bounds():
    shapes = ({0: Dim("rows", min=2, max=6), 1: Dim.AUTO},)
    session = session_of(through_a_file(export(module(lambda m, x: -x), (randn(3, 4),), dynamic_shapes=shapes)))
    assert session.run(torch.ones(2, 1)).tolist() == [[-1], [-1]]
    with pytest.raises(InputError, match=r"\(x_axis0\), which must be from 2 to 6"):
        session.run(randn(1, 4))


def test_assertions_are_checked():
    def forward(m, a, b):
        torch._check(a.shape[0] < b.shape[0])
        return b[: a.shape[0]] + a

    net = module(forward)
    exported = export(net, (randn(3), randn(5)), dynamic_shapes=(AUTO, AUTO))
    session, args = session_of(exported), (randn(6), randn(7))
    assert_close(session.run(*args), net(*args))
    with pytest.raises(InputError, match="exported for sizes where"):
        session.run(randn(4), randn(4))


def test_a_guard_is_never_run(tmp_path):
    exported = export(module(lambda m, x: x + 1), (randn(3),), dynamic_shapes=(AUTO,))
    exported._guards_code = [f"open({str(tmp_path / 'ran')!r}, 'w')"]
    with pytest.raises(UnsupportedError, match="cannot be checked"):
        delegate_sdk.lower(exported)
    assert not (tmp_path / "ran").exists()


SMALL = {  # the model, and whether a size of 1 must work
    "arithmetic": (lambda m, x: x.softmax(0) * x.shape[0] + x[-1], True),
    "flatten": (lambda m, x: x.flatten().cumsum(0), True),
    "tail": (lambda m, x: torch.cat([x[1:], x]), True),
    "squeeze": (lambda m, x: x.squeeze().sum(0), False),
    "squeeze_axis": (lambda m, x: x.squeeze(0) + 1, False),
    "first_two": (lambda m, x: x[:2].mean(0), False),
    "last_two": (lambda m, x: x[-2:].sum(), False),
    "second": (lambda m, x: x[1], False),
    "diagonal": (lambda m, x: x[:, :2].diagonal(), False),
}


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim("rows", max=9)], ids=["auto", "named"])
@pytest.mark.parametrize("name", SMALL)
def test_a_small_size_gives_the_exported_answer_or_is_refused(name, dim):
    forward, must_work = SMALL[name]
    try:
        exported = export(module(forward), (randn(5, 3),), dynamic_shapes=({0: dim},))
    except torch._dynamo.exc.UserError:
        pytest.skip("does not apply: torch.export itself refuses this range of sizes")
    session, oracle = session_of(exported), exported.module()
    for size in (0, 1, 4):
        x = randn(size, 3)
        try:
            got = session.run(x)
        except InputError:
            assert size == 0 or (size == 1 and not must_work)
        else:
            assert_close(got, oracle(x))


@pytest.mark.parametrize("factor", [2.0, 1.5, 0.5])
def test_sizes_scaled_by_a_float(factor):
    net = module(lambda m, x: F.interpolate(x, scale_factor=factor))
    session = session_of(export(net, (randn(1, 2, 8),), dynamic_shapes=({2: Dim.AUTO},)))
    for x in (randn(1, 2, 7), randn(1, 2, 12)):
        assert_close(session.run(x), net(x))


def test_an_integer_input_may_be_dynamic():
    net = module(lambda m, x, n, fixed: (x[:n] * n + fixed, torch.arange(n), n + 1))
    session = session_of(export(net, (randn(9), 4, 2), dynamic_shapes=(None, Dim.AUTO, None)))
    for n in (2, 7):
        x = randn(9)
        assert_close(session.run(x, n, 2), net(x, n, 2))
    for n, fixed, message in [(-1, 2, "n must be an integer"), (2.5, 2, "n must be"), (3, 5, "fixed to 2")]:
        with pytest.raises(InputError, match=message):
            session.run(randn(9), n, fixed)


def test_plans_are_made_once_for_a_shape_and_only_so_many_are_kept():
    planned = []

    class Counting(Takes):
        @hookimpl
        def delegate_load(self):
            class Negate(Executable):
                def plan(self, graph):
                    planned.append(graph.inputs[0].shape[0])
                    return lambda inputs, outputs: outputs[0].__setitem__(..., -inputs[0])

            return Negate()

    exported = export(module(lambda m, x: -x), (randn(3),), dynamic_shapes=(AUTO,))
    session = reload(delegate_sdk.lower(exported, [Counting("neg")]), backends=[Counting("neg")])
    others = range(3, 3 + MAX_PLANS)
    for size in (2, 2, *others, others[-1], 2):
        assert_close(session.run(torch.ones(size)), -torch.ones(size))
    assert planned == [2, *others, 2]
