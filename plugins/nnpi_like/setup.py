import sysconfig

from setuptools import Extension, setup

# One wheel serves every Python from 3.11, except the free-threaded ones, which lack that stable ABI.
STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")

native = Extension(
    "delegate_nnpi_like._native",
    ["delegate_nnpi_like/_native.c"],
    # Results must keep the reference's roundings. Without traps, the compiler may vectorize comparisons.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE else [],
    py_limited_api=STABLE,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE else {})
