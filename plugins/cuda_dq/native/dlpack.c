/* DLPack 1.0 capsules. They are in C since a consumer may call the deleter on any thread, at any time. */
#include "dlpack.h"

#include <stdint.h>
#include <stdlib.h>

enum { FLAG_IS_COPIED = 2 };

struct tensor {
    void *data;
    int32_t device_type, device, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct plain {
    struct tensor tensor;
    PyObject *owner;
    void (*deleter)(void *);
};

struct versioned {
    uint32_t major, minor;
    PyObject *owner;
    void (*deleter)(void *);
    uint64_t flags;
    struct tensor tensor;
};

struct export {
    union {
        struct plain plain;
        struct versioned versioned;
    };
    PyObject *owner;
    int64_t sizes[]; /* the shape, then the strides */
};

static void delete_export(void *export) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(((struct export *)export)->owner);
        PyGILState_Release(state);
    }
    free(export);
}

static const char *const NAMES[] = {"dltensor", "dltensor_versioned"};

/* A consumer renames the capsule, and the tensor is then its to delete. */
static void delete_unused(PyObject *capsule) {
    for (int i = 0; i < 2; i++)
        if (PyCapsule_IsValid(capsule, NAMES[i])) delete_export(PyCapsule_GetPointer(capsule, NAMES[i]));
}

PyObject *dlpack_capsule(PyObject *module, PyObject *args) {
    PyObject *owner, *shape;
    unsigned long long address;
    unsigned char type_code, bits;
    int device_type, device, versioned, copied;
    if (!PyArg_ParseTuple(args, "OKiibbO!pp", &owner, &address, &device_type, &device, &type_code, &bits, &PyTuple_Type,
                          &shape, &versioned, &copied))
        return NULL;
    const Py_ssize_t rank = PyTuple_GET_SIZE(shape);
    struct export *export = malloc(sizeof *export + 2 * (size_t)rank * sizeof(int64_t));
    if (!export) return PyErr_NoMemory();
    int64_t *sizes = export->sizes, *strides = sizes + rank;
    for (Py_ssize_t axis = rank - 1; axis >= 0; axis--) {
        sizes[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
        strides[axis] = axis == rank - 1 ? 1 : strides[axis + 1] * (sizes[axis + 1] > 0 ? sizes[axis + 1] : 1);
    }
    struct tensor tensor = {
        (void *)(uintptr_t)address, device_type, device, (int32_t)rank, type_code, bits, 1, sizes, strides, 0};
    if (versioned) export->versioned = (struct versioned){1, 0, owner, delete_export, copied * FLAG_IS_COPIED, tensor};
    else export->plain = (struct plain){tensor, owner, delete_export};
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(export, NAMES[versioned], delete_unused);
    if (capsule) export->owner = Py_NewRef(owner);
    else free(export);
    return capsule;
}
