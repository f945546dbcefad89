from glob import glob

from setuptools import Extension, setup

# No -march: the wheel assumes the base ISA alone. A contracted multiply-add would change codes.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wall"]

setup(
    ext_modules=[
        Extension(
            "delegate_cuda_dq._native",
            sorted(glob("native/*.c")),
            depends=sorted(glob("native/*.h")),
            libraries=["m"],
            extra_compile_args=FLAGS,
        )
    ]
)
