import pytest
import torch
from support.helpers import module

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
        (lambda m, x: torch.linalg.inv(torch.complex(x, x)[:4].view(2, 2)), "not supported with complex numbers"),
        (lambda m, x: x.to(torch.float8_e5m2), "a result is float8"),
        (lambda m, x: x.to(torch.float8_e5m2).abs().float(), "not supported with float8"),
        (lambda m, x: torch.randint(-(2**63), 2**62, (2,)), "a range of 1 to 2**63"),
        (lambda m, x: torch.unique_consecutive(x.view(2, 3), dim=-1), "pass dim=1"),
        (lambda m, x: torch.special.bessel_j0(x), "no implementation"),
    ],
)
def test_refused_with_a_reason(forward, reason):
    assert reason in refusal(forward, torch.randn(6))


def test_a_converters_own_exception_becomes_a_refusal(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "aten::sin", lambda b, x: 1 // 0)
    assert "aten.sin.default" in refusal(lambda m, x: x.sin(), torch.randn(2))
