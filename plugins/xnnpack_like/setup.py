import runpy
from pathlib import Path

import numpy
from setuptools import Extension, setup

NATIVE = Path("native")
extension = Extension(
    "delegate_xnnpack_like._native",
    sources=sorted(map(str, NATIVE.rglob("*.c"))),
    depends=sorted(map(str, NATIVE.rglob("*.h"))),
    include_dirs=[numpy.get_include()],
    extra_compile_args=runpy.run_path(str(NATIVE / "flags.py"))["FLAGS"],
    libraries=["m"],
)
setup(ext_modules=[extension])
