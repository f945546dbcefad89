"""The `isa` fixture: this CPU's paths, plain and under sanitizers; x86's through SIMDe; Arm's under qemu."""

import ctypes
import platform
import sys

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY

from .layers import random
from .running import LANES, Isa

ISA_VARIABLE = "DELEGATE_XNNPACK_ISA"


def chosen_isa(cap):
    chosen = ctypes.CDLL(LIBRARY).xnnpack_like_isa
    chosen.restype = ctypes.c_char_p
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ISA_VARIABLE, cap)
        return chosen().decode()


OWN = [name for name in LANES if chosen_isa(name) == name]
PATHS = [*OWN, *(f"{name}-sanitized" for name in OWN if name != "avxvnni")]  # its SIMDe build has sanitizers
if platform.machine() == "x86_64":
    PATHS += ["zen-simde", "avx512-simde", "avx512bw-simde", "avxvnni-simde", "neon-qemu", "i8mm-qemu"]
# These differ from another path in few kernels, so their slow builds run only the tests with one of these marks.
ONLY_FOR = {"avxvnni-": {"codes"}, "i8mm-": {"codes"}, "zen-": {"pairs", "only_pairs"}}


def pytest_configure(config):
    config.addinivalue_line("markers", "codes: runs the kernels for 8-bit codes")
    config.addinivalue_line("markers", "pairs: runs kernels that trade multiplications for additions")
    config.addinivalue_line("markers", "only_pairs: needs a path that has those in float")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        marks = {mark.name for mark in metafunc.definition.iter_markers()}
        left_out = tuple(start for start, wanted in ONLY_FOR.items() if not wanted & marks)
        paths = [p for p in PATHS if not p.startswith(left_out) and (p.startswith("zen") or "only_pairs" not in marks)]
        metafunc.parametrize("isa", paths, indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    chosen = Isa(request.param)
    monkeypatch.setenv(ISA_VARIABLE, chosen.name)
    return chosen


@pytest.fixture(params=[OWN[0], f"{OWN[0]}-sanitized"])
def build(request, monkeypatch):
    """For plain kernels, which are the same on every path."""
    monkeypatch.setenv(ISA_VARIABLE, OWN[0])
    return Isa(request.param)


@pytest.fixture
def best_isa(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, OWN[0])
    return Isa(OWN[0])


@pytest.fixture(autouse=True)
def _seeded():
    random.bit_generator.state = np.random.default_rng(0).bit_generator.state
    if torch := sys.modules.get("torch"):  # most of these tests need none
        torch.manual_seed(0)
        torch.set_num_threads(1)
