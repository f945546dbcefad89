"""What the C runtime refuses as it opens a file, and `delegate upgrade`."""

import ctypes as c
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support import format_fuzzing, format_samples
from support.flat_tables import falsify
from support.small_graphs import assert_same_bits, chain, floats, lowered

import delegate_sdk
from delegate_sdk import FormatError, ops
from delegate_sdk.cli import main
from delegate_sdk.flat.decoder import decode
from delegate_sdk.format.blobs import loaded_blob
from delegate_sdk.format.layout import PAYLOAD, PROGRAM
from delegate_sdk.format.reader import read_program
from delegate_sdk.format.writer import write_program
from delegate_sdk.testing.c_runtime import CError, CSession, call, library

from . import c_samples

GOLDEN = Path(__file__).parents[1] / "format" / "golden"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dlg"


def opens(path, **options):
    with CSession(path, [LIBRARY], **options):
        return True


def flipped(at):
    return lambda file: file[:at] + bytes([file[at] ^ 1]) + file[at:][1:]


DAMAGE = {
    "is empty": lambda _: b"",
    "cut off inside its header": lambda file: file[:30],
    "is cut off: it has": lambda file: file[:-64],
    "is damaged: it has": lambda file: file + b"\n",
    "text mode": lambda file: file.replace(b"\r\n", b"\n"),
    "header fails its checksum": flipped(17),
    "program fails its checksum": flipped(100),
    "weights fail their checksum": flipped(-1),
    "too new: it has format 3": lambda file: format_fuzzing.sealed(*format_fuzzing.split(file), version=3),
    "Git LFS": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    r"such as a \.pt2": lambda _: b"PK\3\4" + bytes(100),
    r"is not a \.dlg file": lambda _: b"<html>",
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_wrong_file_is_named_for_what_it_is(path, message):
    c_samples.program(["int8"]).save(path)
    path.write_bytes(DAMAGE[message](path.read_bytes()))
    with pytest.raises(CError, match=f"model.dlg .*{message}"):
        opens(path)
    assert "weights fail" not in message or opens(path, skip_weight_check=1)


def test_a_missing_file_and_a_folder_are_named(path):
    for wrong, message in ((path, "No such file"), (path.parent, "a folder")):
        with pytest.raises(CError, match=f"cannot read .*{message}"):
            opens(wrong)


@pytest.mark.parametrize("size", [0, 1, 65, 129, 193, 960, 961, 1025, 2048, 100_000])
def test_checksums_agree_at_each_kind_of_length(path, size):
    write_program(lowered(chain(floats(2), ops.OPS["neg"]()), ["xnnpack_like"]), path, {"a": random.randbytes(size)})
    assert opens(path)


def test_a_file_opens_from_memory_if_that_is_aligned(path):
    c_samples.program(["int8"]).save(path)
    with CSession(path, [LIBRARY]) as session:
        file, model = loaded_blob(path.read_bytes()), c.c_void_p()
        call(
            "dlg_model_open_memory",
            session.runtime,
            c.c_void_p(file.ctypes.data),
            c.c_size_t(file.size),
            c.byref(model),
        )
        assert library().dlg_model_method_name(model, c.c_size_t(0)) == b"int8"
        library().dlg_model_free(model)
        with pytest.raises(CError, match="aligned to 64"):
            call(
                "dlg_model_open_memory",
                session.runtime,
                c.c_void_p(file.ctypes.data + 8),
                c.c_size_t(99),
                c.byref(model),
            )


METHOD = "methods.0"
VARIANT = f"{METHOD}.variants.0"
STEP = f"{VARIANT}.steps.0"
CONTROL = f"{VARIANT}.steps.1.control"
SYMBOL = f"{METHOD}.inputs.types.0.shape.items.0.items.0.items.0"
LIES = [
    ("stateful", "methods", [], "no methods"),
    ("stateful", f"{METHOD}.variants", [], "no variant"),
    ("stateful", f"{METHOD}.reads", ["total", "other"], "state that the file lacks"),
    ("stateful", f"{METHOD}.reads", ["cache", "total"], "of another type"),
    ("stateful", f"{METHOD}.writes", ["cache", "total"], "cannot replace"),
    ("stateful", f"{METHOD}.writes", ["total", "total"], "twice"),
    ("stateful", f"{METHOD}.writes", ["total"], "outputs do not fit"),
    ("stateful", f"{METHOD}.mutates", [1], "changes an input that it lacks"),
    ("stateful", f"{METHOD}.result.kind", "os.system", "unknown kind"),
    ("stateful", f"{METHOD}.arguments.children.0.kind", "constant", "inputs do not fit"),
    ("stateful", "state.values.0.constant", -1, "no initial value"),
    ("stateful", "state.values.0.name", "cache", "repeated"),
    ("stateful", f"{VARIANT}.steps", [], "no step makes"),
    ("stateful", f"{VARIANT}.values.inputs", [0, 0, 2], "defined twice"),
    ("stateful", f"{STEP}.updates", [-1], "do not fit its outputs"),
    ("cached", f"{STEP}.updates", [0, 0], "of another type"),
    ("int8", f"{STEP}.inputs", [1], "before it is made"),
    ("int8", f"{STEP}.outputs", [0], "exists already"),
    ("int8", f"{STEP}.outputs", [9], "out of range"),
    ("int8", f"{STEP}.payload.blobs.0.constant", 999, "constant is missing"),
    ("int8", f"{VARIANT}.values.types.0.dtype", "object", "does not know; upgrade"),
    ("int8", f"{VARIANT}.values.types.0.shape.ints", [2, -3], "negative"),
    ("int8", f"{VARIANT}.values.types.0.shape.ints", [0, 2**31, 2**31], "overflows"),
    ("int8", f"{VARIANT}.values.types.0.shape.kind", "Int", "not made of sizes"),
    ("int8", "constants.0.offset", 2**63, "outside the file"),
    ("int8", "constants.1.offset", 0, "overlap"),
    ("swapping", "constants.1.size", 1, "does not fit its type"),
    ("swapping", "constants.0.encoding", 3, "does not fit its type"),
    ("dynamic", f"{SYMBOL}.ints", [1, 99], "two different bounds"),
    ("dynamic", f"{SYMBOL}.text", "m", "no input's shape gives"),
    ("branching", f"{CONTROL}.kind", "scan", "lacks"),
    ("branching", f"{CONTROL}.bodies", [], "lacks bodies"),
    ("branching", f"{CONTROL}.defines", ["n"], "given twice"),
    ("branching", f"{CONTROL}.defines", ["m"], "dimension that its method lacks"),
    ("branching", f"{CONTROL}.bodies.0.values.outputs", [0], "does not fit its bodies"),
    ("branching", f"{VARIANT}.steps.1.inputs", [0, 0], "does not fit its bodies"),
    ("branching", f"{VARIANT}.steps.1.control", None, "a payload or a control"),
    ("branching", f"{METHOD}.dimensions.0.formula.items.0.text", "exec", "no known function"),
    ("branching", f"{METHOD}.dimensions.0.size.text", "n", "given twice"),
    ("looping", f"{STEP}.control.carried", 2, "does not fit its bodies"),
    ("looping", f"{STEP}.control.carried", 9, "lacks operands"),
    ("scanning", f"{STEP}.control.scanned", 0, "lacks operands"),
    ("selecting", f"{CONTROL}.defines", [], "does not fit its bodies"),
    ("scanning", f"{METHOD}.arguments.children.0.kind", "complex", "not pairs of floats"),
]


@pytest.mark.parametrize(("sample", "place", "value", "message"), LIES, ids=[lie[3] for lie in LIES])
def test_a_false_field_is_refused_as_in_python(path, sample, place, value, message):
    c_samples.program([sample]).save(path)
    falsify(path, place, value)
    with pytest.raises(CError, match=message):
        opens(path)
    with pytest.raises(FormatError):
        read_program(path)


def test_any_structure_that_python_refuses_is_refused(path):
    c_samples.program(["dynamic", "cached"]).save(path)
    file, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        mutant = format_fuzzing.mutate(file, chance)
        try:
            for method in decode(format_fuzzing.split(mutant)[0], PROGRAM).methods:
                [decode(step.payload, PAYLOAD) for variant in method.variants for step in variant.steps]
        except (delegate_sdk.GraphError, UnicodeError):
            path.unlink(), path.write_bytes(mutant)
            with pytest.raises(CError, match=r"malformed|past a limit"):
                opens(path)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("name", ["nodes", "rank", "nesting"])
def test_each_limit_is_python_s(path, name):
    c_samples.program(["float_layers"]).save(path)
    for limit in range(1, 20):
        try:
            read_program(path, limits=delegate_sdk.LoadLimits(**{name: limit}))
            break
        except FormatError:
            with pytest.raises(CError, match=f"over the limit of {limit}.*max_{name}"):
                opens(path, **{f"max_{name}": limit})
    assert limit > 1 and opens(path, **{f"max_{name}": limit})


@pytest.mark.parametrize(
    ("option", "value"), [("threads", -1), ("threads", 1025), ("max_rank", 65), ("max_nesting", 257)]
)
def test_an_absurd_option_is_refused(path, option, value):
    with pytest.raises(CError, match=option):
        opens(path, **{option: value})


def inspected(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["obstacles_to_c"]


@pytest.mark.parametrize(
    ("backend", "refusal", "obstacle"),
    [
        ("host", r"has a host step \(conv, \.\.\.\).*strict=True", "it has host steps (conv, relu"),
        ("nnpi_like", "nnpi_like, which runs only under Python", "nnpi_like runs only under Python"),
    ],
)
def test_what_needs_python_is_refused_by_name_and_inspect_says_so(path, capsys, backend, refusal, obstacle):
    format_samples.program(backend, ["float_layers"]).save(path)
    with pytest.raises(CError, match=refusal):
        opens(path)
    assert inspected(path, capsys)[-1].startswith(obstacle)


def test_a_backend_that_was_not_added_is_named(path, capsys):
    c_samples.program(["int8"]).save(path)
    with pytest.raises(CError, match="needs the backend xnnpack_like; add it with dlg_runtime_load_backend"):
        CSession(path, [])
    assert main(["inspect", str(path)]) == 0 and capsys.readouterr().out.endswith("It runs from C.\n")


def test_format_1_runs_from_c_once_it_is_upgraded(path, capsys):
    """The golden file's methods that need no host, saved again as format 1 had them."""
    old = read_program(GOLDEN / "format1-xnnpack_like.dlg")
    whole = {name: m for name, m in old.methods.items() if all(step.backend for step in m.variants[0].steps)}
    type(old)(whole, old.state).save(path)
    path.write_bytes(format_fuzzing.sealed(*format_fuzzing.split(path.read_bytes()), version=1))
    with pytest.raises(CError, match=r"has format 1.*delegate upgrade"):
        opens(path)
    assert inspected(path, capsys) == ["it has format 1; rewrite it with `delegate upgrade`"]
    with delegate_sdk.load(GOLDEN / "format1-xnnpack_like.dlg") as python:
        assert main(["upgrade", str(path)]) == 0 and "It runs from C" in capsys.readouterr().out
        with CSession(path, [LIBRARY]) as session:
            for name, method in whole.items():
                ours, theirs = (format_samples.arguments(method, np.random.default_rng(0)) for _ in range(2))
                assert_same_bits(session.run(*ours, method=name), python.methods[name](*theirs))
    assert len(whole) > 6


def test_upgrading_without_the_plugin_names_it_and_leaves_the_file(path, capsys):
    shutil.copy(GOLDEN / "format1-vendor.dlg", path)
    assert main(["upgrade", str(path)]) == 1 and "install the package delegate-vendor" in capsys.readouterr().err
    assert path.read_bytes() == (GOLDEN / "format1-vendor.dlg").read_bytes()
