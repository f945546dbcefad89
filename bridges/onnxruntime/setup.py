"""Builds the provider as one plain library, with the C runtime compiled in, so that any language can register it."""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import SetupError


def folder(variable: str, default: str, needed: str, hint: str) -> Path:
    path = Path(os.environ.get(variable) or default).absolute()
    if not (path / needed).is_file():
        raise SetupError(f"set {variable} to the absolute path of the folder that has {needed}. {hint}")
    return path.resolve()


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, library: Extension) -> None:
        headers = folder(
            "ONNXRUNTIME_INCLUDE",
            "",
            "onnxruntime_ep_c_api.h",
            "ONNX Runtime's wheel has no headers. Its release archives do, from 1.24, and so does conda-forge's "
            "onnxruntime-cpp, which `make install-bridge-onnxruntime` fetches.",
        )
        runtime = folder("DELEGATE_RUNTIME", "../../runtime", "include/delegate.h", "It is runtime/ in a checkout.")
        objects = self.compiler.compile(
            sorted(map(str, runtime.glob("src/*.c"))),
            self.build_temp,
            include_dirs=[str(runtime / "include")],
            extra_postargs=[*FLAGS, "-Os"],
        )
        library.extra_objects, library.include_dirs = objects, [str(runtime / "include"), str(headers)]
        self.force = True  # setuptools would miss a change in either folder
        super().build_extension(library)


FLAGS = ["-std=c11", "-g0", "-fvisibility=hidden"]
LIBRARY = Extension(
    "delegate_onnxruntime.libdelegate_onnxruntime",
    sources=sorted(map(str, Path("native").glob("*.c"))),
    extra_compile_args=FLAGS,
    extra_link_args=["-Wl,--version-script=native/exports.map"],
    libraries=["dl", "pthread"],
)
setup(ext_modules=[LIBRARY], cmdclass={"build_ext": BuildLibrary})
