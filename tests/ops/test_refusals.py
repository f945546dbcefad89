import pytest
import torch
from helpers import module

import delegate_sdk
from delegate_sdk.frontend.builder import CONVERTERS


@torch.library.custom_op("ops_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


def refusal(forward, *args):
    with pytest.raises(delegate_sdk.UnsupportedError) as caught:
        delegate_sdk.lower(torch.export.export(module(forward), args))
    return str(caught.value)


def test_every_refusal_is_listed_beside_its_source_line():
    def forward(m, x):
        found = mystery(torch.nonzero(x))
        digest = torch.hash_tensor(x)
        return mystery(x.cos()), mystery(found + 1), digest

    entries = refusal(forward, torch.randn(3)).replace("\n      at", " at").splitlines()[1:]
    expected = [
        ("custom op", "torch.nonzero(x)"),
        ("no implementation", "torch.hash_tensor(x)"),
        ("custom op", "mystery(x.cos())"),
        ("custom op", "mystery(found + 1)"),
    ]
    assert len(entries) == len(expected)
    for entry, (reason, line) in zip(entries, expected, strict=True):
        assert reason in entry and line in entry and "at test_refusals.py:" in entry


@pytest.mark.parametrize(
    "forward, reason",
    [
        (lambda m, x: x[2:4].as_strided((3,), (1,), 0), "outside its operand"),
        (lambda m, x: x[::2].as_strided((2,), (1,)), "outside its operand"),
        (lambda m, x: torch.nn.functional.dropout(x, 0.5), "training=self.training"),
        (lambda m, x: torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.1), "dropout_p=0"),
        (lambda m, x: torch.special.bessel_j0(x), "no implementation"),
    ],
)
def test_refused_with_a_reason(forward, reason):
    assert reason in refusal(forward, torch.randn(6))


@pytest.mark.parametrize("draw", [torch.randn_like, torch.bernoulli, lambda x: torch.multinomial(x, 1)])
def test_random_ops_do_not_blame_training_mode(draw):
    message = refusal(lambda m, x: draw(x), torch.rand(6))
    assert "pass the noise as an input" in message and "eval" not in message


def test_a_converters_own_exception_becomes_a_refusal(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "aten::sin", lambda b, x: 1 // 0)
    assert "aten.sin.default" in refusal(lambda m, x: x.sin(), torch.randn(2))
