#pragma once
#include <Python.h>

/* dlpack_capsule(owner, address, device, type_code, bits, shape, versioned): a C-contiguous CUDA tensor that keeps
 * `owner` alive. */
PyObject *dlpack_capsule(PyObject *module, PyObject *args);
