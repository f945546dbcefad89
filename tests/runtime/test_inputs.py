"""Inputs as callers really have them give one answer, and wrong ones are named."""

import numpy as np
import pytest
import torch
from support.small_graphs import BF16, assert_same_bits, chain, floats

from delegate_sdk import InputError, ops
from delegate_sdk.ir import Graph, TensorType

from .served_models import ROWS, WIDTH, each_runner, lower, noise, program, serve


def misaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    assert not moved.flags.aligned
    return moved


def field_of_records(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("x", x.dtype)])
    records["x"] = x
    return records["x"]


FORMS = {
    "Fortran order": np.asfortranarray,
    "every other column": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "misaligned": misaligned,
    "a field of records": field_of_records,
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "all at once": lambda x: misaligned(x.T.astype(x.dtype.newbyteorder())).T,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "a matrix": lambda x: x.view(np.matrix),
    "masked, with nothing masked": np.ma.array,
    "a tensor": torch.from_numpy,
    "a transposed tensor": lambda x: torch.from_numpy(x.T.copy()).T,
    "a tensor at an offset": lambda x: torch.from_numpy(np.vstack([x + 1, x]))[len(x) :],
    "a parameter": lambda x: torch.nn.Parameter(torch.from_numpy(x)),
    "a result that requires grad": lambda x: torch.from_numpy(x).requires_grad_() * 1,
    "a lazily negated tensor": lambda x: torch.complex(torch.zeros(x.shape), torch.from_numpy(-x)).conj().imag,
}


@each_runner
def test_every_form_of_an_input_gives_the_same_bits(runner):
    x = noise()
    with serve(program(runner)) as session:
        want = session.run(x)
        for name, form in FORMS.items():
            got = session.run(form(x))
            assert type(got[0]) is np.ndarray and got[0].tobytes() == want[0].tobytes(), name
        repeated = np.broadcast_to(x[0], x.shape)
        assert_same_bits(session.run(repeated), session.run(repeated.copy()))
    np.testing.assert_array_equal(x, noise())


@pytest.mark.parametrize("dtype", [BF16, *map(np.dtype, ("float16", "float64", "int16", "int64"))], ids=str)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_byte_order_in_other_dtypes(dtype, shape):
    x = np.full(shape, 3, dtype)
    swapped = x.view(f"u{dtype.itemsize}").byteswap().view(dtype.newbyteorder())
    (y,) = serve(lower(chain(floats(*shape, dtype=dtype), ops.OPS["neg"]()), "host")).run(swapped)
    assert y.dtype == dtype and y.astype(float).tolist() == np.full(shape, -3).tolist()


X = noise()
WRONG = [
    ((), {}, r"x is missing; the inputs are \(x\)"),
    ((X, X), {}, r"takes 1 inputs by position \(x\), and got 2"),
    ((), {"y": X}, r"y is not one of the model's; the inputs are \(x\)"),
    ((X,), {"x": X}, "x was given twice"),
    ((X[0],), {}, rf"x must have rank 2, shape \[{ROWS}, {WIDTH}\], and got \[{WIDTH}\]"),
    ((X.reshape(WIDTH, ROWS),), {}, rf"x must have shape \[{ROWS}, {WIDTH}\], and got \[{WIDTH}, {ROWS}\]"),
    ((X.astype("float64"),), {}, "x must be float32, and got float64"),
    ((X.view("int32"),), {}, "x must be float32, and got int32"),
    ((X.astype(object),), {}, "x must be float32, and got object"),
    ((np.full(X.shape, "a", np.dtypes.StringDType()),), {}, "x must be float32, and got StringDType"),
    ((X.tolist(),), {}, "x must be a numpy array or CPU tensor.*and got list"),
    ((None,), {}, "x must be a numpy array or CPU tensor.*and got NoneType"),
    ((np.ma.masked_less(X, 0),), {}, "x has masked elements"),
    ((torch.from_numpy(X).to_sparse(),), {}, "x must be a dense tensor on the CPU"),
    ((torch.empty(X.shape, device="meta"),), {}, "x must be a dense tensor on the CPU"),
]


@each_runner
def test_wrong_inputs_are_named_with_what_was_expected_and_what_came(runner):
    with serve(program(runner)) as session:
        for args, kwargs, message in WRONG:
            with pytest.raises(InputError, match=message):
                session.run(*args, **kwargs)


@pytest.mark.parametrize("runner", ["host", "xnnpack_like"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("wrap", [False, True])
def test_an_index_out_of_range_is_an_error(runner, dtype, wrap):
    graph, table, extremes = Graph(), noise(0, 10), np.iinfo(dtype)
    indices = graph.input("indices", TensorType(np.dtype(dtype), (2000,)))
    graph.outputs = [graph.add(ops.Take(0, wrap), graph.constant(table), indices)]
    session, good = serve(lower(graph, runner)), np.arange(2000, dtype=dtype) % 10
    for index in (10, -11 if wrap else -1, extremes.max, extremes.min, extremes.max // 2 + 2):
        with pytest.raises(InputError, match=f"index {index} is out of range for an axis of size 10"):
            session.run(np.append(good[1:], np.array(index, dtype)))
    np.testing.assert_array_equal(session.run(good)[0], table[good])
