"""examples/cortex_m, built as docs/embedding.md says: the runtime and the native template, on an emulated Cortex-M4."""

import os
import re
import runpy
import shutil
import subprocess
import sysconfig
import types

import numpy as np
import pytest
from support import c_builds
from support.small_graphs import coded, floats, linear, lowered

from delegate_sdk.ir import Graph

OUT = "build/cortex_m"
FLASH, RAM_BYTES = range(0x0800_0000, 0x0810_0000), 192 * 1024  # all the RAM that an STM32F405 has
MAKE = "make -s -f examples/cortex_m/Makefile"


def shell(folder, commands, status=0):
    site = str(folder / "site")
    pip = {"TARGET": site, "NO_DEPS": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0"}  # 0 means none
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    changes = {"PATH": path, "PYTHONPATH": site, "MAKEFLAGS": ""} | {f"PIP_{name}": pip[name] for name in pip}
    done = subprocess.run(
        ["timeout", "600", "bash", "-ec", commands],
        cwd=folder,
        env=os.environ | changes,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, f"{commands}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    c_builds.require("make", "arm-none-eabi-gcc", "/usr/lib/picolibc/arm-none-eabi", "qemu-system-arm")
    folder = tmp_path_factory.mktemp("cortex_m")
    (folder / "examples").symlink_to(c_builds.ROOT / "examples")
    page = (c_builds.ROOT / "docs/embedding.md").read_text()
    (commands,) = re.findall(r"^```sh\n(delegate new .*?)^```", page, re.M | re.S)
    shell(folder, commands)
    return folder


def test_an_int8_model_gives_the_reference_s_bits(built):
    *rows, arena, stack = shell(built, MAKE).splitlines()
    expected = np.loadtxt(built / OUT / "expected.txt", np.int8)
    assert expected.shape == (16, 10) and len(np.unique(expected)) > 50
    np.testing.assert_array_equal(np.loadtxt(rows, np.int8), expected, strict=True)
    assert 0 < int(arena.split()[1]) <= 8192 and 0 < int(stack.split()[1]) <= 4096


def test_the_model_stays_in_flash_and_no_heap_is_linked(built):
    listed = map(str.split, shell(built, f"arm-none-eabi-nm --defined-only {OUT}/firmware.elf").splitlines())
    addresses = {name: int(address, 16) for address, _, name in listed}
    start, end = addresses["model_start"], addresses["model_end"]
    assert start in FLASH and end in FLASH and end - start == (built / OUT / "model.dlg").stat().st_size
    assert end - start > 784 * 256 > RAM_BYTES, "the first weight alone must be too large to copy"
    assert "dlg_run" in addresses
    assert [name for name in addresses if re.search(r"malloc|calloc|realloc|memalign|brk|^_?free(_r)?$", name)] == []


def test_the_sizes_add_up_and_the_code_fits_64_kib(built):
    rows = re.findall(r"(.*?) +flash +(\d+) +RAM +(\d+)", shell(built, f"{MAKE} sizes"))
    flash, ram = ({row[0]: int(row[column]) for row in rows} for column in (1, 2))
    sections = re.findall(r"^(\.\w+) +(\d+)", shell(built, f"arm-none-eabi-size -A {OUT}/firmware.elf"), re.M)
    size = {name: int(count) for name, count in sections}
    assert sum(flash.values()) == size[".init"] + size[".text"] + size[".data"]
    assert sum(ram.values()) == size[".data"] + size[".bss"]
    assert flash.pop("model") == (built / OUT / "model.dlg").stat().st_size and flash.pop("inputs") == 16 * 784
    assert sum(flash.values()) <= 64 * 1024 and ram.pop("arena") == 8192 and sum(ram.values()) <= 4096


def layer(type_, like=None):
    def write(path, backend):
        graph = Graph()
        graph.outputs = [linear(graph, np.random.default_rng(0), graph.input("x", type_), 1000, like=like)]
        lowered(graph, [backend], strict=True).save(path)

    return write


REFUSALS = {
    "is cut off: it has 100000 bytes": lambda path, _: os.truncate(path, 100_000),
    "its weights fail their checksum": lambda path, _: path.write_bytes(path.read_bytes()[:-64] + b"?" * 64),
    "out of memory for 16000 bytes": layer(coded(0.1, 0, 16, 4), coded(0.1)),
    "needs 8589934592 bytes, more than this CPU can address": layer(coded(0.1, 0, 2**31, 4), coded(0.1)),
    "inputs.bin must hold whole inputs": layer(coded(0.1, 0, 1, 5), coded(0.1)),
    "quantize with integer_io=True": layer(floats(1, 4)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_model_that_cannot_run_gets_a_message_that_says_why(built, tmp_path, message):
    folder = shutil.copytree(built, tmp_path / "copy", symlinks=True)
    backend = types.SimpleNamespace(**runpy.run_path(str(folder / "site/delegate_mychip/__init__.py")))
    REFUSALS[message](folder / OUT / "model.dlg", backend)
    assert message in shell(folder, MAKE, status=2)
