"""What a process imports on the way to its first result, which is most of the time that takes."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from support import format_samples
from support.small_graphs import chain, floats, lowered

from delegate_sdk import ops
from delegate_sdk.ops import registry

FIRST_RESULT = """
import sys, numpy, delegate_sdk
print(delegate_sdk.load(sys.argv[1]).run(numpy.ones(eval(sys.argv[2]), "float32"))[0].dtype, *sys.modules)
"""


def first_result(program, shape, folder):
    program.save(folder / "model.dlg")
    command = [sys.executable, "-c", FIRST_RESULT, folder / "model.dlg", str(shape)]
    dtype, *modules = subprocess.check_output(command, text=True).split()
    return dtype, set(modules)


def test_a_session_imports_only_what_its_file_needs(tmp_path):
    _, modules = first_result(format_samples.program("xnnpack_like", ["float_layers"]), (1, 2, 4, 4), tmp_path)
    ours = "frontend lowering passes tools format.writer flat.encoder ops.conv ops.attention ops.routines"
    others = {"torch", "ml_dtypes", "flatbuffers", "delegate_nnpi_like", "delegate_cuda_dq"}
    assert "delegate_xnnpack_like" in modules
    assert not modules & (others | {f"delegate_sdk.{name}" for name in ours.split()})


def test_bfloat16_is_imported_for_a_file_that_has_it(tmp_path):

    program = lowered(chain(floats(2), ops.Convert(np.dtype(ml_dtypes.bfloat16))))
    assert first_result(program, (2,), tmp_path)[0] == "bfloat16"


def test_the_search_for_an_op_reaches_every_module_and_name():
    files = Path(ops.__file__).parent.glob("*.py")
    defining = {path.stem for path in files if "@register" in path.read_text()}
    assert defining == {module.__name__.rpartition(".")[2] for module in registry.modules()}
    for name in set(ops.__all__) - {"OPS", "rowwise"}:
        assert getattr(ops, name).__module__.startswith("delegate_sdk.ops.")


HALF_IMPORTED = """
import sys, threading
from delegate_sdk.ops import registry

register, whole = registry.register, []

def look():
    whole.append(hasattr(sys.modules[registry.find_op("layer_norm").__module__], "GroupNorm"))

other = threading.Thread(target=look)

def register_and_pause(definition):
    register(definition)
    if definition.name == "layer_norm":
        other.start()
        other.join(0.3)  # it must still be waiting for this import
    return definition

registry.register = register_and_pause
registry.find_op("layer_norm")
other.join()
print(whole)
"""


def test_a_thread_gets_no_op_from_a_module_that_another_is_still_importing():
    assert subprocess.check_output([sys.executable, "-c", HALF_IMPORTED], text=True).strip() == "[True]"
