import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    """Builds a plain shared library, which C programs load too."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        command, compile_in_turn = self.compiler.compiler_so, self.compiler.compile
        if shutil.which("ccache") and "ccache" not in command[0]:
            self.compiler.set_executables(compiler_so=["ccache", *command])

        # The kernels take minutes to compile, and setuptools runs only whole extensions in parallel.
        def compile_at_once(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()


# No -march: each file of native/isa names its own instruction set, and one is chosen at run time.
NATIVE = Path("native")
library = Extension(
    "delegate_xnnpack_like.libxnnpack_like",
    sources=sorted(map(str, NATIVE.rglob("*.c"))),
    depends=sorted(map(str, NATIVE.rglob("*.h"))),
    extra_compile_args=shlex.split((NATIVE / "flags.txt").read_text(), comments=True),
    libraries=["m"],
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildLibrary})
