"""Builds runtime/: the library and headers for C programs, Python's way into a backend, and delegate-run."""

import os
from distutils.command.build_scripts import build_scripts
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

RUNTIME = Path("runtime")
HEADERS = sorted(map(str, (RUNTIME / "include").iterdir()))
SOURCES = sorted(map(str, RUNTIME.glob("src/*.c")))
COMMON = {
    "include_dirs": [str(RUNTIME / "include"), numpy.get_include()],
    "depends": sorted(map(str, RUNTIME.rglob("*.h"))),
    "extra_compile_args": ["-std=c11", "-Os", "-g0", "-fvisibility=hidden"],
    "libraries": ["dl", "pthread"],
}
# The extension calls only its own copy of the runtime, whatever other one the process has loaded.
EXTENSION = Extension(
    "delegate_sdk._native", [*SOURCES, str(RUNTIME / "python/module.c")], extra_link_args=["-Wl,-Bsymbolic"], **COMMON
)
# Nothing throws through the runtime, so the library needs no tables for unwinding.
SMALL = ["-DDLG_ONE_READER", "-ffunction-sections", "-fno-asynchronous-unwind-tables"]
LIBRARY = Extension(
    "delegate_sdk.libdelegate",
    SOURCES,
    extra_link_args=["-Wl,-soname,libdelegate.so,--gc-sections"],
    **COMMON | {"extra_compile_args": COMMON["extra_compile_args"] + SMALL},
)


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        is_plain = fullname.endswith("libdelegate")
        return os.path.join(*fullname.split(".")) + ".so" if is_plain else super().get_ext_filename(fullname)

    def run(self) -> None:
        super().run()
        include = Path(self.get_ext_fullpath(LIBRARY.name)).with_name("include")
        include.mkdir(exist_ok=True)
        for header in HEADERS:
            self.copy_file(header, str(include))


class BuildCommand(build_scripts):
    """The one script is C."""

    def run(self) -> None:
        self.run_command("build_ext")
        libraries = self.get_finalized_command("build_ext")
        objects = libraries.compiler.compile(
            [*SOURCES, *self.scripts],
            libraries.build_temp,
            include_dirs=COMMON["include_dirs"],
            extra_postargs=COMMON["extra_compile_args"],
        )
        libraries.compiler.link_executable(objects, "delegate-run", self.build_dir, COMMON["libraries"])


setup(
    ext_modules=[EXTENSION, LIBRARY],
    scripts=[str(RUNTIME / "tools/run.c")],
    cmdclass={"build_ext": BuildLibraries, "build_scripts": BuildCommand},
)
