"""A backend, a C program and a file that were made for a release work with today's runtime.

Each is built against the copies of that release's headers in released/, and never changes. To cover a later ABI, add a
folder beside it.
"""

import hashlib
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.small_graphs import F32, floats, lowered

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.ir import Graph, symbol
from delegate_sdk.runtime import c_files
from delegate_sdk.testing.c_runtime import CSession

KEPT = Path(__file__).parent / "released" / "abi-1.0"
FACTORS = np.array([2, 3, 5], F32)
PRINTED = """\
forward: 1 in, 1 out; saved by 0.2.0
x 2/32 -1x3
prepare 2/32 2x3
run 2/32 2x3 102 106 115 108 115 130
refused 1
into 2/32 2x3 112 127 160 118 136 175
reset 2/32 2x3 102 106 115 108 115 130
warning 0, allocated 1
leaked 0
"""


def lowered_by(plugin):
    graph = Graph()
    x = graph.input("x", floats(symbol("rows", 1, 1000), 3))
    graph.outputs = [graph.add(ops.OPS["mul"](), x, graph.constant(FACTORS))]
    return lowered(graph, [plugin], strict=True)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    library = tmp_path_factory.mktemp("released") / "tally.so"
    subprocess.run(["cc", "-std=c11", "-shared", "-fPIC", KEPT / "backend.c", "-o", library], check=True)
    return runpy.run_path(str(KEPT / "plugin.py"))["Tally"](library)


def check_calls(session):
    totals = np.full(3, 100, F32)
    for rows in (2, 300, 1, 2):
        x = np.arange(rows * 3, dtype=F32).reshape(rows, 3)  # whole numbers, whose sums are exact in any order
        np.testing.assert_array_equal(session.run(x)[0], x * FACTORS + totals, strict=True)
        totals += (x * FACTORS).sum(axis=0)
        with pytest.raises(delegate_sdk.DelegateError, match="tally cannot start with -1"):
            session.run(x - 1)


def test_the_released_backend_runs_its_file_from_python(plugin):
    with delegate_sdk.load(KEPT / "model.dlg", backends=[plugin], threads=2) as session:
        check_calls(session)
        session.reset()
        check_calls(session)


def test_the_released_backend_runs_its_file_from_c(plugin):
    with CSession(KEPT / "model.dlg", [plugin.library], threads=2) as session:
        check_calls(session)


def test_the_released_backend_still_lowers(plugin, tmp_path):
    lowered_by(plugin).save(tmp_path / "new.dlg")
    with CSession(tmp_path / "new.dlg", [plugin.library]) as session:
        check_calls(session)


def test_the_released_program_runs_with_today_s_library(plugin, tmp_path):
    linking = [c_files.LIBRARY, f"-Wl,-rpath,{c_files.LIBRARY.parent}", "-o", tmp_path / "program"]
    subprocess.run(["cc", "-std=c11", KEPT / "program.c", KEPT / "backend.c", *linking], check=True)
    for backend in ([plugin.library], []):
        assert subprocess.check_output([tmp_path / "program", KEPT / "model.dlg", *backend], text=True) == PRINTED


def test_what_was_released_is_as_it_was():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(KEPT.glob("[a-z]*.*")))).hexdigest()
    assert digest[:16] == "1d71f7866392b502", f"restore {KEPT.name}, and make the runtime fit it"
