import os
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class QuickBuild(build_ext):
    """The kernels take minutes to compile, and setuptools runs only whole extensions in parallel."""

    def build_extensions(self) -> None:
        command, compile_in_turn = self.compiler.compiler_so, self.compiler.compile
        if shutil.which("ccache") and "ccache" not in command[0]:
            self.compiler.set_executables(compiler_so=["ccache", *command])

        def compile_at_once(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()


# No -march: each file of native/isa names its own instruction set, and one is chosen at run time.
NATIVE = Path("native")
extension = Extension(
    "delegate_xnnpack_like._native",
    sources=sorted(map(str, NATIVE.rglob("*.c"))),
    depends=sorted(map(str, NATIVE.rglob("*.h"))),
    include_dirs=[numpy.get_include()],
    extra_compile_args=runpy.run_path(str(NATIVE / "flags.py"))["FLAGS"],
    libraries=["m"],
)
setup(ext_modules=[extension], cmdclass={"build_ext": QuickBuild})
