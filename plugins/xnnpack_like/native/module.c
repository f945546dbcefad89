/* The CPython face of the engine: a Runtime owns threads and arenas, and a Plan is code that runs on one. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <pthread.h>
#include <stddef.h>

#include "engine.h"

static const Isa *isas[MAX_ISAS];
static int isa_count;
static long forks; /* a child has none of its parent's threads */
static i64 workspaces_made;
static PyObject *IndexFault;

static void count_fork(void) { forks++; }

typedef struct Workspace {
    struct Workspace *next;
    size_t size;
} Workspace; /* the bytes start 64 further on */

/* Its fields change only under the GIL. Concurrent runs each take a workspace; the first also gets the pool. */
typedef struct {
    PyObject_HEAD
    int threads, pool_busy, closed, running;
    long forks;
    Pool *pool;
    Workspace *idle;
    struct Plan *plans; /* those that still hold their constants; borrowed */
} Runtime;

typedef struct {
    PyArray_Descr *dtype;
    int rank;
    npy_intp shape[MAX_RANK];
} Edge;

typedef struct Plan {
    PyObject_HEAD
    Runtime *runtime;
    struct Plan *next, **link; /* `link` is the pointer to this plan in the runtime's list */
    PyObject *held; /* the code, constants and dtypes that the fields below point into */
    Code code;
    i64 arena_bytes, calls;
    int parallel;
    Py_ssize_t inputs, edge_count;
    Edge *edges;
} Plan;

static void release_plan(Plan *self) {
    if (self->link && (*self->link = self->next)) self->next->link = self->link;
    self->link = NULL;
    Py_CLEAR(self->held);
}

static void forget_parent_threads(Runtime *self) {
    if (self->forks != forks) self->forks = forks, self->pool = NULL, self->pool_busy = self->running = 0;
}

static void release_idle(Runtime *self) {
    forget_parent_threads(self);
    if (self->pool && !self->pool_busy) pool_destroy(self->pool), self->pool = NULL;
    for (Workspace *next; self->idle; self->idle = next) next = self->idle->next, free(self->idle);
    /* A caller may keep `session.run` after closing, and must not keep the weights with it. */
    while (!self->running && self->plans) release_plan(self->plans);
}

/* A run lies between these two, and closing frees nothing that it uses. Returns 0 if the runtime is closed. */
static int enter(Runtime *self) {
    forget_parent_threads(self);
    return self->closed ? 0 : ++self->running;
}

static void leave(Runtime *self) {
    self->running--;
    if (self->closed) release_idle(self);
}

static int runtime_init(Runtime *self, PyObject *args, PyObject *kwargs) {
    self->forks = forks;
    return PyArg_ParseTuple(args, "i", &self->threads) ? 0 : -1;
}

static PyObject *runtime_close(Runtime *self, PyObject *unused) {
    self->closed = 1;
    release_idle(self);
    Py_RETURN_NONE;
}

static void runtime_dealloc(Runtime *self) {
    release_idle(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef runtime_methods[] = {{"close", (PyCFunction)runtime_close, METH_NOARGS, NULL}, {NULL}};
static PyTypeObject RuntimeType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "delegate_xnnpack_like._native.Runtime",
    .tp_basicsize = sizeof(Runtime),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)runtime_init,
    .tp_dealloc = (destructor)runtime_dealloc,
    .tp_methods = runtime_methods,
};

static void plan_dealloc(Plan *self) {
    release_plan(self);
    Py_XDECREF(self->runtime);
    PyMem_Free((void *)self->code.constants);
    PyMem_Free(self->edges);
    Py_TYPE(self)->tp_free(self);
}

/* Plan(runtime, isa, code, constants, ((dtype, shape), ...), inputs, arena_bytes, scratch_bytes) */
static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *runtime, *code, *constants, *edges;
    int isa;
    Py_ssize_t inputs;
    long long arena_bytes, scratch_bytes;
    if (!PyArg_ParseTuple(args, "O!iSO!O!nLL", &RuntimeType, &runtime, &isa, &code, &PyTuple_Type, &constants,
                          &PyTuple_Type, &edges, &inputs, &arena_bytes, &scratch_bytes))
        return NULL;
    if (isa < 0 || isa >= isa_count) return PyErr_Format(PyExc_ValueError, "no ISA %d", isa);
    if (((Runtime *)runtime)->closed) return PyErr_Format(PyExc_ValueError, "the session is closed");
    Plan *self = (Plan *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->runtime = (Runtime *)Py_NewRef(runtime), self->held = Py_NewRef(args);
    self->link = &self->runtime->plans;
    if ((self->next = *self->link)) self->next->link = &self->next;
    *self->link = self;
    self->inputs = inputs, self->edge_count = PyTuple_GET_SIZE(edges), self->arena_bytes = arena_bytes;
    char **addresses = PyMem_Calloc((size_t)PyTuple_GET_SIZE(constants) + 1, sizeof(char *));
    self->edges = PyMem_Calloc((size_t)self->edge_count + 1, sizeof(Edge));
    self->code = (Code){isas[isa],
                        (const i64 *)PyBytes_AS_STRING(code),
                        PyBytes_GET_SIZE(code) / 8,
                        2 + self->edge_count,
                        scratch_bytes,
                        addresses};
    if (!addresses || !self->edges) return Py_DECREF(self), PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(constants); i++) {
        if (!PyArray_Check(PyTuple_GET_ITEM(constants, i)))
            return Py_DECREF(self), PyErr_Format(PyExc_TypeError, "constants are arrays");
        addresses[i] = PyArray_DATA((PyArrayObject *)PyTuple_GET_ITEM(constants, i));
    }
    for (Py_ssize_t i = 0; i < self->edge_count; i++) {
        PyObject *shape;
        Edge *edge = self->edges + i;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(edges, i), "O!O!", &PyArrayDescr_Type, &edge->dtype, &PyTuple_Type,
                              &shape))
            return Py_DECREF(self), NULL;
        if (PyTuple_GET_SIZE(shape) > MAX_RANK)
            return Py_DECREF(self), PyErr_Format(PyExc_ValueError, "the rank is too high");
        for (edge->rank = 0; edge->rank < PyTuple_GET_SIZE(shape); edge->rank++)
            edge->shape[edge->rank] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, edge->rank));
    }
    if (PyErr_Occurred()) return Py_DECREF(self), NULL;
    for (const i64 *at = self->code.code; at < self->code.code + self->code.words; at += 4 + at[2])
        self->calls++, self->parallel |= at[1] > 1;
    return (PyObject *)self;
}

static int fits(PyObject *object, const Edge *edge) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_CheckExact(object) || !PyArray_ISCARRAY_RO(array) || PyArray_NDIM(array) != edge->rank) return 0;
    for (int axis = 0; axis < edge->rank; axis++)
        if (PyArray_DIM(array, axis) != edge->shape[axis]) return 0;
    return PyArray_DESCR(array) == edge->dtype || PyArray_EquivTypes(PyArray_DESCR(array), edge->dtype);
}

/* Returns 0, or -1 with an exception set. `bases` has room for null and the arena, then holds the edges. */
static int execute(Plan *self, char **bases, i64 *stamps) {
    Runtime *runtime = self->runtime;
    if (self->parallel && runtime->threads > 1 && !runtime->pool) runtime->pool = pool_create(runtime->threads);
    Pool *pool = self->parallel && !runtime->pool_busy ? runtime->pool : NULL;
    const size_t size = (size_t)(self->arena_bytes + self->code.scratch_bytes * (pool ? runtime->threads : 1));
    Workspace *workspace = runtime->idle;
    if (workspace) runtime->idle = workspace->next;
    if (!workspace || workspace->size < size) {
        free(workspace);
        if (!(workspace = aligned_alloc(64, 64 + size)))
            return PyErr_Format(PyExc_MemoryError, "xnnpack_like needs %zu bytes to work in", size), -1;
        workspace->size = size, workspaces_made++;
    }
    if (pool) runtime->pool_busy = 1;
    Fault fault = {0};
    bases[0] = NULL, bases[1] = (char *)workspace + 64;
    Py_BEGIN_ALLOW_THREADS
    engine_run(&self->code, bases, pool, (Worker){bases[1] + self->arena_bytes, &fault}, stamps);
    Py_END_ALLOW_THREADS
    if (pool) runtime->pool_busy = 0;
    workspace->next = runtime->idle, runtime->idle = workspace;
    if (!fault.raised) return 0;
    PyObject *details = Py_BuildValue("(LLL)", (long long)fault.call, (long long)fault.index, (long long)fault.size);
    if (details) PyErr_SetObject(IndexFault, details), Py_DECREF(details);
    return -1;
}

/* run(arrays, stamps=None): the arrays are the inputs, then the outputs. */
static PyObject *plan_run(Plan *self, PyObject *args) {
    PyObject *arrays;
    PyArrayObject *stamps = NULL;
    if (!PyArg_ParseTuple(args, "O!|O!", &PyTuple_Type, &arrays, &PyArray_Type, &stamps)) return NULL;
    int valid = PyTuple_GET_SIZE(arrays) == self->edge_count;
    valid &= !stamps || (PyArray_ISCARRAY(stamps) && PyArray_NBYTES(stamps) >= 8 * self->calls);
    char **bases = PyMem_Malloc(sizeof(char *) * (size_t)self->code.moving);
    if (!bases) return PyErr_NoMemory();
    if (!enter(self->runtime)) return PyMem_Free(bases), PyErr_Format(PyExc_ValueError, "the session is closed");
    for (Py_ssize_t i = 0; valid && i < self->edge_count; i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        valid = fits(array, self->edges + i) && (i < self->inputs || PyArray_ISWRITEABLE((PyArrayObject *)array));
        if (valid) bases[2 + i] = PyArray_DATA((PyArrayObject *)array);
    }
    if (!valid) PyErr_SetString(PyExc_ValueError, "the arrays are not contiguous ones of the planned types");
    const int status = valid ? execute(self, bases, stamps ? PyArray_DATA(stamps) : NULL) : -1;
    leave(self->runtime);
    PyMem_Free(bases);
    return status ? NULL : Py_NewRef(Py_None);
}

enum { MAX_DIRECT_EDGES = 32 };

/* The results; or NULL, perhaps with an exception set, if this is not the usual call. */
static PyObject *run_usual(Plan *plan, PyObject *const *args, int single) {
    char *bases[2 + MAX_DIRECT_EDGES];
    for (Py_ssize_t i = 0; i < plan->inputs; i++) {
        if (!fits(args[i], plan->edges + i)) return NULL;
        bases[2 + i] = PyArray_DATA((PyArrayObject *)args[i]);
    }
    PyObject *result = single ? NULL : PyTuple_New(plan->edge_count - plan->inputs);
    if (!single && !result) return NULL;
    for (Py_ssize_t i = plan->inputs; i < plan->edge_count; i++) {
        const Edge *edge = plan->edges + i;
        Py_INCREF(edge->dtype);
        PyObject *array =
            PyArray_NewFromDescr(&PyArray_Type, edge->dtype, edge->rank, edge->shape, NULL, NULL, 0, NULL);
        if (!array) return Py_XDECREF(result), NULL;
        bases[2 + i] = PyArray_DATA((PyArrayObject *)array);
        if (single) result = array;
        else PyTuple_SET_ITEM(result, i - plan->inputs, array);
    }
    if (execute(plan, bases, NULL)) Py_CLEAR(result);
    return result;
}

/* session.run itself, for a model that is one plan. `bound` is (plan, fallback, single). */
static PyObject *call_directly(PyObject *bound, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    Plan *plan = (Plan *)PyTuple_GET_ITEM(bound, 0);
    if (!keywords && count == plan->inputs && plan->edge_count <= MAX_DIRECT_EDGES && enter(plan->runtime)) {
        PyObject *result = run_usual(plan, args, PyTuple_GET_ITEM(bound, 2) == Py_True);
        leave(plan->runtime);
        if (result) return result;
        PyErr_Clear(); /* the general path meets the same fault, and words the error */
    }
    return PyObject_Vectorcall(PyTuple_GET_ITEM(bound, 1), args, (size_t)count, keywords);
}

static PyMethodDef direct_method = {"run", (PyCFunction)(void (*)(void))call_directly, METH_FASTCALL | METH_KEYWORDS,
                                    "Runs the model on what its forward took."};

static PyObject *plan_shortcut(Plan *self, PyObject *args) {
    PyObject *fallback;
    int single;
    if (!PyArg_ParseTuple(args, "Op", &fallback, &single)) return NULL;
    if (single && self->edge_count != self->inputs + 1) Py_RETURN_NONE;
    PyObject *bound = PyTuple_Pack(3, self, fallback, single ? Py_True : Py_False);
    PyObject *function = bound ? PyCFunction_New(&direct_method, bound) : NULL;
    Py_XDECREF(bound);
    return function;
}

static PyMethodDef plan_methods[] = {{"run", (PyCFunction)plan_run, METH_VARARGS, NULL},
                                     {"shortcut", (PyCFunction)plan_shortcut, METH_VARARGS, NULL},
                                     {NULL}};
static PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "delegate_xnnpack_like._native.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
    .tp_methods = plan_methods,
};

static PyObject *list_isas(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(isa_count);
    for (int i = 0; list && i < isa_count; i++) {
        const Isa *isa = isas[i];
        PyObject *row = Py_BuildValue("(siiiis)", isa->name, isa->lanes, isa->panel, isa->tile_rows,
                                      isa->code_tile_rows, isa->codes);
        if (row) PyList_SET_ITEM(list, i, row);
        else Py_CLEAR(list);
    }
    return list;
}

static PyObject *layout(PyObject *module, PyObject *unused) { return PyUnicode_FromString(engine_layout()); }
static PyObject *allocations(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(workspaces_made); }

static PyObject *peak(PyObject *module, PyObject *args) {
    int isa, codes;
    long long rounds;
    if (!PyArg_ParseTuple(args, "ipL", &isa, &codes, &rounds)) return NULL;
    if (isa < 0 || isa >= isa_count) return PyErr_Format(PyExc_ValueError, "no ISA %d", isa);
    return PyFloat_FromDouble(isas[isa]->peak(codes, rounds));
}

static PyMethodDef functions[] = {{"isas", list_isas, METH_NOARGS, NULL},
                                  {"layout", layout, METH_NOARGS, NULL},
                                  {"allocations", allocations, METH_NOARGS, NULL},
                                  {"peak", peak, METH_VARARGS, NULL},
                                  {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    isa_count = available_isas(isas);
    pthread_atfork(NULL, NULL, count_fork);
    PyObject *module = PyModule_Create(&definition);
    IndexFault = PyErr_NewException("delegate_xnnpack_like._native.IndexFault", NULL, NULL);
    if (!module || !IndexFault || PyModule_AddType(module, &RuntimeType) || PyModule_AddType(module, &PlanType) ||
        PyModule_AddObjectRef(module, "IndexFault", IndexFault))
        return Py_XDECREF(module), NULL;
    return module;
}
