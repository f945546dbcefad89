from setuptools import Extension, setup

native = Extension(
    "delegate_nnpi_like._native",
    ["delegate_nnpi_like/_native.c"],
    # Results must keep the reference's roundings. Without traps, the compiler may vectorize comparisons.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
