/* What numpy cannot do in one pass without the GIL: a product's epilogue, and a short wait for another core. */
#include <Python.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif

enum { TILE = 256 };
/* Waking from sleep takes tens of microseconds, which only a longer wait can afford. */
static const int64_t SPIN_NS = 1000000, NAP_NS = 50000;
/* Adding and subtracting this rounds a float below 2^22 to the nearest integer, ties to even. */
static const float ROUNDER = 12582912.0f;

struct epilogue {
    Py_ssize_t blocks, rows, columns, stride_bytes, itemsize;
    const float *sums; /* [blocks][rows][columns] */
    const double *parameters; /* [3][columns]: correction, multiplier, offset */
    float low, high;
    int zero_point;
    const void *table; /* 256 results by code, or NULL for the floats themselves */
    char *out;
};

#define LOOK_UP(type) \
    for (int j = 0; j < n; j++) ((type *)out)[j] = ((const type *)table)[codes[j]]

CLONED static void run_epilogue(const struct epilogue *e) {
    const float low = e->low, high = e->high;
    const int zero_point = e->zero_point;
    const void *table = e->table;
    for (Py_ssize_t row = 0; row < e->rows; row++) {
        for (Py_ssize_t first = 0; first < e->columns; first += TILE) {
            const int n = e->columns - first < TILE ? (int)(e->columns - first) : TILE;
            const float *sums = e->sums + row * e->columns + first;
            const double *correction = e->parameters + first;
            const double *multiplier = correction + e->columns, *offset = multiplier + e->columns;
            char *out = e->out + row * e->stride_bytes + first * e->itemsize;
            double total[TILE];
            float values[TILE];
            int32_t codes[TILE];
            for (int j = 0; j < n; j++) total[j] = sums[j] + correction[j];
            for (Py_ssize_t block = 1; block < e->blocks; block++)
                for (int j = 0; j < n; j++) total[j] += sums[block * e->rows * e->columns + j];
            for (int j = 0; j < n; j++) {
                float value = (float)((double)(float)total[j] * multiplier[j] + offset[j]);
                value = value < low ? low : value; /* NaN passes both */
                values[j] = value > high ? high : value;
            }
            if (!table) {
                memcpy(out, values, n * sizeof(float));
                continue;
            }
            for (int j = 0; j < n; j++) {
                float value = values[j] == values[j] ? values[j] : (float)-zero_point; /* NaN gets code 0 */
                codes[j] = ((int32_t)(value + ROUNDER - ROUNDER) + zero_point) & 255;
            }
            if (e->itemsize == 1) LOOK_UP(uint8_t);
            else if (e->itemsize == 2) LOOK_UP(uint16_t);
            else LOOK_UP(uint32_t);
        }
    }
}

static PyObject *finish(PyObject *module, PyObject *args) {
    PyObject *sums_object, *parameters_object, *table_object, *out_object, *result = NULL;
    Py_buffer sums = {0}, parameters = {0}, table = {0}, out = {0};
    struct epilogue e;
    if (!PyArg_ParseTuple(args, "OOffiOO", &sums_object, &parameters_object, &e.low, &e.high, &e.zero_point,
                          &table_object, &out_object))
        return NULL;
    if (PyObject_GetBuffer(sums_object, &sums, PyBUF_C_CONTIGUOUS) ||
        PyObject_GetBuffer(parameters_object, &parameters, PyBUF_C_CONTIGUOUS) ||
        PyObject_GetBuffer(out_object, &out, PyBUF_STRIDED) ||
        (table_object != Py_None && PyObject_GetBuffer(table_object, &table, PyBUF_C_CONTIGUOUS)))
        goto release;
    if (sums.ndim != 3 || sums.itemsize != 4 || sums.shape[0] < 1 || out.ndim != 2 || out.shape[0] != sums.shape[1] ||
        out.shape[1] != sums.shape[2] || (out.shape[1] > 1 && out.strides[1] != out.itemsize) ||
        parameters.len != 3 * out.shape[1] * (Py_ssize_t)sizeof(double) ||
        (table.buf ? table.len != 256 * out.itemsize || out.itemsize > 4 || out.itemsize == 3 : out.itemsize != 4)) {
        PyErr_SetString(PyExc_ValueError, "the epilogue's arrays do not fit each other");
        goto release;
    }
    e.blocks = sums.shape[0], e.rows = out.shape[0], e.columns = out.shape[1];
    e.stride_bytes = out.strides[0], e.itemsize = out.itemsize;
    e.sums = sums.buf, e.parameters = parameters.buf, e.table = table.buf, e.out = out.buf;
    Py_BEGIN_ALLOW_THREADS run_epilogue(&e);
    Py_END_ALLOW_THREADS result = Py_NewRef(Py_None);
release:
    PyBuffer_Release(&sums), PyBuffer_Release(&parameters), PyBuffer_Release(&table), PyBuffer_Release(&out);
    return result;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* From the arguments (counters, index, count). Unless it fails, the caller releases `counters`. */
static int64_t *parse_counter(PyObject *args, Py_buffer *counters, long long *count) {
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "w*nL", counters, &index, count)) return NULL;
    if (index >= 0 && index < counters->len / 8) return (int64_t *)counters->buf + index;
    PyBuffer_Release(counters);
    PyErr_Format(PyExc_IndexError, "there is no counter %zd", index);
    return NULL;
}

static PyObject *wait_for(PyObject *module, PyObject *args) {
    Py_buffer counters;
    long long count;
    const int64_t *counter = parse_counter(args, &counters, &count);
    if (!counter) return NULL;
    if (__atomic_load_n(counter, __ATOMIC_ACQUIRE) < count) {
        Py_BEGIN_ALLOW_THREADS const int64_t start = now_ns();
        while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) < count) {
            if (now_ns() - start < SPIN_NS) sched_yield();
            else nanosleep(&(struct timespec){0, NAP_NS}, NULL);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&counters);
    Py_RETURN_NONE;
}

/* Whoever then sees the count also sees this thread's results, with no help from the GIL. */
static PyObject *announce(PyObject *module, PyObject *args) {
    Py_buffer counters;
    long long count;
    int64_t *counter = parse_counter(args, &counters, &count);
    if (!counter) return NULL;
    __atomic_store_n(counter, count, __ATOMIC_RELEASE);
    PyBuffer_Release(&counters);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"announce", announce, METH_VARARGS, NULL},
    {"finish", finish, METH_VARARGS, NULL},
    {"wait_for", wait_for, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods, slots};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
