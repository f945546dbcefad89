import numpy as np
import pytest
import torch
from support.helpers import check, module, steps
from torch.export import Dim
from torch.nn import functional as F

from delegate_sdk import InputError, load, lower, ops


@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False), ("max", False)])
@pytest.mark.parametrize("padding, last", [(None, False), (-2, True), (0, False)])
def test_matches_pytorch_and_stays_whole(mode, weighted, padding, last):
    def forward(m, ids, offsets, weights):
        how = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
        return F.embedding_bag(ids, m.table, offsets, per_sample_weights=weights if weighted else None, **how)

    def call(ids, offsets):
        return torch.tensor(ids).long(), torch.tensor(offsets + [len(ids)] * last), torch.randn(len(ids))

    count = {0: Dim("count")}
    program = check(
        module(forward, table=torch.randn(5, 3)),
        *call([3, 3, 0, 1, 4, 2, 0], [0, 2, 2, 6, 7]),
        dynamic_shapes=(count, {0: Dim.AUTO}, count),
        more=[call([0, 3, 1], [0, 0, 1]), call([0, 0], [0, 2])],
    )
    assert steps(program) == [(None, ["embedding_bag"])]


@pytest.mark.parametrize("offsets", [[1, 2], [0, 2, 1], [0, 4], [0, -1]])
def test_bad_offsets_are_an_input_error(offsets):
    with pytest.raises(InputError, match="offsets must start at 0"):
        ops.EmbeddingBag().evaluate(np.ones((4, 2)), np.arange(3), np.array(offsets))


@pytest.mark.parametrize("index", [-1, 4])
def test_a_bad_index_is_an_input_error(index):
    with pytest.raises(InputError, match=f"index {index} is out of range"):
        ops.EmbeddingBag().evaluate(np.ones((4, 2)), np.array([0, index]), np.array([0]))


@pytest.mark.parametrize("backends", [[], ["xnnpack_like"]])
@pytest.mark.parametrize("mode, padding", [("sum", None), ("sum", 4), ("mean", None), ("max", None)])
def test_indices_past_the_last_offset_get_pytorchs_result_or_an_error(mode, padding, backends, tmp_path):
    bag = torch.nn.EmbeddingBag(5, 3, mode=mode, padding_idx=padding, include_last_offset=True)
    inputs = torch.tensor([0, 1, 2, 3]), torch.tensor([0, 2])
    lower(torch.export.export(bag, inputs), backends).save(tmp_path / "bag.dlg")
    with load(tmp_path / "bag.dlg") as session:
        if (mode, padding) == ("sum", None):
            np.testing.assert_allclose(session.run(*(x.numpy() for x in inputs)), bag(*inputs).detach(), rtol=1e-6)
        else:
            with pytest.raises(InputError, match="the number of indices, 4; got 2"):
                session.run(*(x.numpy() for x in inputs))
