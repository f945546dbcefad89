"""vmap and flex_attention, which apply a function at each position."""

import pytest
import torch
from support.helpers import module
from support.model_cases import all_ops
from support.runners import agrees, in_both_runtimes
from torch import randn
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def mapped():
    def forward(m, x, i):
        rows = torch.vmap(lambda row, k: (m.weight @ row).softmax(0) * row.gather(0, k.unsqueeze(0)))(x, i)
        return rows, torch.vmap(torch.vmap(torch.dot, (None, 0)), (0, None))(x, x)

    return module(forward, weight=randn(2, 4)), [(randn(3, 4), torch.randint(4, (3,)))]


def mask_of_any_length():
    def forward(m, x):
        places = torch.arange(x.shape[0])
        return torch.vmap(torch.vmap(lambda i, j: 0.5 * (i - j), (None, 0)), (0, None))(places, places) @ x

    return module(forward), [(randn(3, 2),), (randn(7, 2),)], ({0: Dim.AUTO},)


def operands(length=6, heads=4):
    return randn(2, 4, length, 8), randn(2, heads, length, 8), randn(2, heads, length, 8)


def plain():
    return module(lambda m, q, k, v: flex_attention(q, k, v, scale=0.2)), [operands()]


def masked():
    documents = torch.tensor([0, 0, 1, 1, 1, 2])
    # The first query sees no key.
    mask = create_block_mask(lambda b, h, i, j: (documents[i] == documents[j]) & (j < i), None, None, 6, 6, "cpu")
    return module(lambda m, q, k, v: flex_attention(q, k, v, block_mask=mask, enable_gqa=True)), [operands(heads=2)]


def biased():
    def forward(m, q, k, v):
        return flex_attention(
            q, k, v, lambda score, b, h, i, j: score + m.slopes[h] * (j - i) - m.table[b, j] + 0.1 * i
        )

    lengths = [{2: Dim("length", min=2, max=9)}] * 3
    return module(forward, slopes=torch.rand(4), table=randn(2, 9)), [operands(), operands(9)], lengths


def capped():
    mask = create_block_mask(lambda b, h, i, j: j < i + h, None, 4, 6, 6, "cpu")

    def forward(m, q, k, v, cap):
        def capped(score, b, h, i, j):
            return (score / cap[h]).tanh() * cap[h]

        return flex_attention(q, k, v, capped, mask, enable_gqa=True, return_lse=True)

    return module(forward), [(*operands(heads=1), torch.rand(4) + 1)]


@in_both_runtimes
@pytest.mark.parametrize("build", [mapped, mask_of_any_length, capped])
def test_agrees_with_pytorch(build, runner):
    agrees(build, runner)


@in_both_runtimes
@pytest.mark.parametrize("build", [plain, masked, biased])
def test_a_mask_or_a_bias_becomes_the_attention_op(build, runner):
    found = set(all_ops(agrees(build, runner)))
    assert found & {"attention", "grouped_attention"} and "matmul" not in found
