"""Export traces dynamic sizes from 2, so a model's test for size 1 leaves no guard."""

import warnings

import pytest
import torch
from support.helpers import assert_close, module, reload
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk.tools.sizes import choose_sizes

NET = module(lambda self, x: x * 2 if x.shape[0] > 1 else x * 3)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def traced(dim):
    return export(NET, (torch.ones(4, 3),), dynamic_shapes=({0: dim},))


@pytest.mark.parametrize("backends", [[], ["xnnpack_like"]], ids=str)
def test_a_size_below_what_was_traced_runs_and_warns_once(backends):
    session = reload(delegate_sdk.lower(traced(Dim.AUTO), backends))
    assert_close(session.run(torch.ones(2, 3)), NET(torch.ones(2, 3)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert session.run(torch.ones(1, 3)).shape == (1, 3)
    assert [(w.filename, "export a method for this size" in str(w.message)) for w in caught] == [(__file__, True)]


def test_as_an_error_the_warning_refuses_every_such_call():
    session = reload(delegate_sdk.lower(traced(Dim.AUTO)))
    for _ in range(2):
        with pytest.raises(RuntimeWarning, match="export traced only"):
            session.run(torch.ones(1, 3))


def test_a_method_for_size_one_is_right_and_silent():
    x = torch.ones(1, 3)
    session = reload(delegate_sdk.lower({"forward": traced(Dim.AUTO), "single": export(NET, (x,))}))
    assert_close(session.methods["single"](x), NET(x))


@pytest.mark.parametrize("given, chosen", [({}, [2, 2, 1]), ({"x_axis0": 1}, [1, 2, 1])])
def test_tools_choose_sizes_that_do_not_warn(given, chosen):
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO, 2: Dim("n")},)
    method = delegate_sdk.lower(export(NET, (torch.ones(4, 3, 5),), dynamic_shapes=shapes)).methods["forward"]
    sizes, problem = choose_sizes(method, method.variants[0], given)
    assert ([*sizes.values()], problem) == (chosen, "")
