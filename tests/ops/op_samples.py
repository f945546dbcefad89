"""PyTorch's own operator samples (op_db), each run eagerly and exported."""

import random
import warnings
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

OPERATORS = {info.full_name: info for info in op_db}


class Case(NamedTuple):
    exported: Any
    inputs: list
    expected: Any
    is_random: bool


class Call(torch.nn.Module):
    """The sample's tensors are the inputs, so that nothing folds to a constant."""

    def __init__(self, info, sample):
        super().__init__()
        leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.parts = lambda: (info, leaves, structure)  # hidden from export, which lifts tensor attributes

    def forward(self, *tensors):
        info, leaves, structure = self.parts()
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        return info(*args, **kwargs)


def samples(name, dtype, cap=None):
    """The operator's (number, sample) pairs; with `cap`, a seeded choice of them."""
    info = OPERATORS[name]
    if dtype not in info.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"):
        numbered = list(enumerate(info.sample_inputs("cpu", dtype)))
    random.Random(f"{name} {dtype}").shuffle(numbered)
    return numbered[:cap]


def redrawn(exported, inputs, count):
    """PyTorch's results from a run of seeded calls. op_db would seed each call alike, which export leaves out."""
    call = exported.module()
    with torch.random.fork_rng(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        return [pytree.tree_leaves(call(*(x.clone() for x in inputs))) for _ in range(count)]


def _is_random(exported, inputs):
    """Whether a call advances PyTorch's generator: a dropout that is off, say, does not."""
    if not any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in exported.graph.nodes):
        return False
    with torch.random.fork_rng(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        before = torch.get_rng_state()
        exported.module()(*(x.clone() for x in inputs))
        return not torch.equal(before, torch.get_rng_state())


def prepare(name, sample):
    """A Case, or why the sample does not count."""
    call = Call(OPERATORS[name], sample)
    inputs = [x.detach().clone() for x in call.parts()[1] if torch.is_tensor(x)]
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = call(*(x.clone() for x in inputs))
            exported = torch.export.export(call, tuple(x.clone() for x in inputs))
            if exported.range_constraints:  # export's bound on a size from data can be wrong, and then this raises
                exported.module()(*(x.clone() for x in inputs))
        except Exception:
            return "not exported"
    return Case(exported, inputs, expected, _is_random(exported, inputs))
