"""Checksums, wrong files, and saving."""

import os
import signal
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import format_fuzzing, format_samples
from support.small_graphs import F32, floats, lowered

import delegate_sdk
from delegate_sdk import FormatError, ops
from delegate_sdk.format import container
from delegate_sdk.format.reader import read_program
from delegate_sdk.ir import Graph


@pytest.fixture
def path(tmp_path):
    format_samples.program("host", ["four_bit"]).save(tmp_path / "model.dlg")
    return tmp_path / "model.dlg"


def test_every_changed_byte_is_called_damage(path):
    with open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(path.read_bytes()):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
            with pytest.raises(FormatError, match="is damaged"):
                read_program(path)
            os.pwrite(file.fileno(), bytes([byte]), at)


def test_every_shorter_file_is_called_cut_off(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(FormatError, match="is cut off" if size else "is empty"):
            read_program(path)


WRONG = {
    "Git LFS pointer.*git lfs pull": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "ExecuTorch .pte": lambda _: b"\x1c\0\0\0ET12" + bytes(100),
    "ONNX model": lambda _: b"\x08\x0a\x12\x07pytorch" + bytes(100),
    "text mode": lambda file: file.replace(b"\r\n", b"\n"),
    "is damaged: it has": lambda file: file + b"\n",
    "too new: it has format 3.*upgrade": lambda file: format_fuzzing.sealed(*format_fuzzing.split(file), version=3),
    "is not a .dlg file": lambda _: b"<html>",
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_file_is_named_for_what_it_is(path, message):
    path.write_bytes(WRONG[message](path.read_bytes()))
    with pytest.raises(FormatError, match=message):
        delegate_sdk.load(path)


def test_a_pt2_is_named(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    with pytest.raises(FormatError, match=r"\.pt2.*delegate lower"):
        delegate_sdk.load(path)


def test_only_the_weights_checksum_can_be_skipped(path):
    file = path.read_bytes()
    path.write_bytes(file[:-1] + b"\1")
    assert list(read_program(path, check_weights=False).methods) == ["four_bit"]
    path.write_bytes(file[:100] + bytes([file[100] ^ 1]) + file[101:])
    with pytest.raises(FormatError, match="its program fails its checksum"):
        read_program(path, check_weights=False)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_not_a_regular_file_is_neither_read_nor_replaced(path, make):
    make(other := path.with_name("other"))
    for action in (read_program, read_program(path).save):
        with pytest.raises(FormatError, match="folder, pipe or device"):
            action(other)
    assert not other.is_file()


@pytest.mark.parametrize("name", ["", "new/", "a\0.dlg", "\ud800.dlg"], ids=ascii)
def test_what_cannot_name_a_file_is_refused(path, monkeypatch, name):
    monkeypatch.chdir(path.parent)
    with pytest.raises(FormatError, match=r"path of a \.dlg file is needed|it is a folder"):
        read_program(path).save(name)
    with pytest.raises(FormatError, match=r"path of a \.dlg file is needed|No such file"):
        read_program(name)
    assert os.listdir() == [path.name]


@pytest.mark.parametrize("spell", [str, os.fsencode])
def test_any_path_object_works_and_is_named_by_its_path(path, spell):
    (entry,) = os.scandir(spell(path.parent))
    read_program(entry).save(entry)
    path.write_bytes(b"")
    with pytest.raises(FormatError) as caught:
        read_program(entry)
    assert str(caught.value).startswith(f"{path} is empty")


def test_none_does_not_skip_the_weights_checksum(path):
    with pytest.raises(delegate_sdk.DelegateError, match="check_weights must be True or False, not None"):
        delegate_sdk.load(path, check_weights=None)


@pytest.mark.parametrize("mode", [0o600, 0o666], ids=oct)
def test_saving_keeps_the_mode_and_the_link_and_open_sessions(path, mode):
    path.chmod(mode)
    (link := path.with_name("link")).symlink_to(path)
    session, x = delegate_sdk.load(path), np.ones((2, 64), F32)
    (before,) = session.run(x)
    format_samples.program("host", ["int8"]).save(link)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, mode)
    assert list(read_program(path).methods) == ["int8"]
    np.testing.assert_array_equal(session.run(x)[0], before)


def save_in_another_process(path, prelude="", **environment):
    imports = "import os, resource, sys\nfrom support.format_samples import program"
    code = f"{imports}\n{prelude}\nprogram('host').save(sys.argv[1])"
    environment = os.environ | environment | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.run([sys.executable, "-B", "-c", code, path], env=environment, capture_output=True, text=True)


def test_a_failed_write_or_a_kill_leaves_the_old_file(path):
    old = path.read_bytes()
    full = save_in_another_process(path, "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))")
    assert "FormatError: cannot write" in full.stderr
    assert list(path.parent.iterdir()) == [path]
    killed = save_in_another_process(path, "os.fsync = lambda _: os.kill(os.getpid(), 9)")
    assert (killed.returncode, path.read_bytes()) == (-signal.SIGKILL, old)


def test_another_process_saves_the_same_bytes(path):
    format_samples.program("host").save(ours := path.with_name("ours.dlg"))
    assert save_in_another_process(path, PYTHONHASHSEED="7").returncode == 0
    assert path.read_bytes() == ours.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc: run it on Linux")
def test_weights_are_resident_only_between_use_and_release(path):
    def resident_kib():
        return int(Path("/proc/self/smaps").read_text().partition(str(path))[2].partition("Rss:")[2].split()[0])

    graph, weights = Graph(), np.arange(1 << 22, dtype=F32)
    graph.outputs = [graph.add(ops.OPS["add"](), graph.input("x", floats(1)), graph.constant(weights))]
    lowered(graph).save(path)
    program = read_program(path)
    (mapped,) = program.methods["forward"].variants[0].steps[0].graph.constants
    assert mapped.data.ctypes.data % container.ALIGNMENT == 0
    for _ in range(2):
        assert resident_kib() == 0
        np.testing.assert_array_equal(mapped.data, weights)
        assert resident_kib() >= weights.nbytes // 1024
        program.release_pages()
