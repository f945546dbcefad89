/* The Python face of the codec. Sizes are checked against the buffers here, so no caller can overrun one. */
#include "dlpack.h"

#include "codec.h"

static struct {
    const char *name;
    const struct codec *codec;
} isas[2]; /* those that this CPU runs, fastest first */
static int isa_count;

static int holds(const Py_buffer *buffer, size_t rows, size_t bytes) {
    size_t total;
    return !__builtin_mul_overflow(rows, bytes, &total) && total == (size_t)buffer->len;
}

static PyObject *run(PyObject *args, int quantizing) {
    int isa, layout, element;
    Py_ssize_t rows, columns;
    PyObject *source, *target;
    Py_buffer in, out;
    if (!PyArg_ParseTuple(args, "iiiOOnn", &isa, &layout, &element, &source, &target, &rows, &columns)) return NULL;
    /* PyBUF_SIMPLE asks for contiguous bytes and no format, which numpy cannot give for bfloat16. */
    if (PyObject_GetBuffer(source, &in, PyBUF_SIMPLE) < 0) return NULL;
    if (PyObject_GetBuffer(target, &out, PyBUF_WRITABLE) < 0) {
        PyBuffer_Release(&in);
        return NULL;
    }
    int valid = isa >= 0 && isa < isa_count && layout >= 0 && layout < LAYOUTS && element >= 0 && element < ELEMENTS &&
                rows >= 0 && columns >= 0 && columns <= PY_SSIZE_T_MAX / 4 && columns % (8 / code_bits(layout)) == 0 &&
                holds(quantizing ? &in : &out, rows, columns * element_bytes(element)) &&
                holds(quantizing ? &out : &in, rows, row_bytes(layout, columns));
    if (valid) {
        const struct codec *codec = isas[isa].codec;
        Py_BEGIN_ALLOW_THREADS(quantizing ? codec->quantize : codec->dequantize)[layout][element](in.buf, out.buf, rows,
                                                                                                  columns);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the buffers do not fit %zd rows of %zd columns", rows, columns);
    Py_RETURN_NONE;
}

static PyObject *quantize(PyObject *module, PyObject *args) { return run(args, 1); }
static PyObject *dequantize(PyObject *module, PyObject *args) { return run(args, 0); }

static PyObject *list_isas(PyObject *module, PyObject *unused) {
    return Py_BuildValue(isa_count == 2 ? "(ss)" : "(s)", isas[0].name, isas[1].name);
}

static PyMethodDef methods[] = {
    {"quantize", quantize, METH_VARARGS, NULL},
    {"dequantize", dequantize, METH_VARARGS, NULL},
    {"isas", list_isas, METH_NOARGS, NULL},
    {"dlpack_capsule", dlpack_capsule, METH_VARARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

static void offer(const char *name, const struct codec *codec) {
    isas[isa_count].name = name;
    isas[isa_count++].codec = codec;
}

#ifdef __x86_64__
#include <cpuid.h>

static int has_avx2(void) {
    unsigned a, b, c, d; /* older compilers' __builtin_cpu_supports does not know F16C */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
}
#endif

PyMODINIT_FUNC PyInit__native(void) {
    isa_count = 0;
#ifdef __x86_64__
    if (has_avx2()) offer("avx2", &avx2_codec);
#endif
    offer("portable", &portable_codec);
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* `isas` never changes again */
#endif
    return module;
}
