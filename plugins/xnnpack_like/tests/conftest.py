"""The `isa` fixture: this CPU's paths, plain and under sanitizers; AVX-512 through SIMDe; NEON under qemu."""

import ctypes
import platform
import sys

import pytest
from delegate_xnnpack_like import LIBRARY

from .running import LANES, Isa

ISA_VARIABLE = "DELEGATE_XNNPACK_ISA"


def chosen_isa(cap):
    chosen = ctypes.CDLL(LIBRARY).xnnpack_like_isa
    chosen.restype = ctypes.c_char_p
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ISA_VARIABLE, cap)
        return chosen().decode()


OWN = [name for name in LANES if chosen_isa(name) == name]
PATHS = [*OWN, *(f"{name}-sanitized" for name in OWN)]
if platform.machine() == "x86_64":
    PATHS += ["avx512-simde", "avx512bw-simde", "neon-qemu"]


@pytest.fixture(params=PATHS)
def isa(request, monkeypatch):
    chosen = Isa(request.param)
    monkeypatch.setenv(ISA_VARIABLE, chosen.name)
    return chosen


@pytest.fixture(params=[OWN[0], f"{OWN[0]}-sanitized"])
def build(request):
    """For plain kernels, which are the same on every path."""
    return Isa(request.param)


@pytest.fixture
def best_isa():
    return Isa(OWN[0])


@pytest.fixture(autouse=True)
def _seeded_torch():
    if torch := sys.modules.get("torch"):  # most of these tests need none
        torch.manual_seed(0)
        torch.set_num_threads(1)
