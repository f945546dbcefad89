"""Compiler flags that the kernels rely on, for the extension and for the tests' builds."""

FLAGS = [
    "-std=gnu11",
    "-O2",
    "-g0",
    "-fwrapv",  # integer sums are exact modulo 2^32
    "-ffp-contract=off",  # fuse only where the source says so, as the reference does
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-psabi",
]
