/* delegate_sdk._native: lets Python's sessions call a backend library, through the same host as C's.
 *
 * A Host is a runtime with one backend, a Step is one of its executables, and a Plan is that at one set of sizes.
 * Their fields change only under the GIL. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <structmember.h>
#include <time.h>

#include "../src/runtime.h"

static long long workspaces_made;

typedef struct Workspace {
    struct Workspace *next;
    size_t bytes;
} Workspace; /* its memory starts DLG_ALIGNMENT further on */

typedef struct {
    PyObject_HEAD dlg_runtime *runtime;
    void *shared;
    unsigned long long flags;
    const char *name;
    Workspace *idle; /* calls that run at once each take one */
} Host;

typedef struct {
    PyObject_HEAD Host *host; /* NULL once it is freed */
    PyObject *held; /* what the executable points into */
    void *executable;
    Py_ssize_t state_bytes, input_count, edge_count;
    PyArray_Descr **dtypes;
    int closed, running, generation;
    struct Plan *plans; /* borrowed */
} Step;

typedef struct Plan {
    PyObject_HEAD Step *step;
    struct Plan *next, **link; /* `link` is the pointer to this plan in its step's list, while the backend has it */
    void *plan;
    Py_ssize_t workspace_bytes;
    dlg_tensor *edges;
} Plan;

static PyObject *raise_status(int status) {
    static const char *const CLASSES[] = {[DLG_ERROR_INPUT] = "InputError",
                                          [DLG_ERROR_FORMAT] = "FormatError",
                                          [DLG_ERROR_BACKEND] = "PluginError",
                                          [DLG_ERROR_USAGE] = "DelegateError",
                                          [DLG_REFUSED] = "RefusedError"};
    PyObject *text = PyUnicode_DecodeUTF8(dlg_error(), (Py_ssize_t)strlen(dlg_error()), "replace");
    PyObject *errors = text ? PyImport_ImportModule("delegate_sdk.errors") : NULL;
    PyObject *kind = !errors                      ? NULL
                     : status == DLG_ERROR_MEMORY ? Py_NewRef(PyExc_MemoryError)
                                                  : PyObject_GetAttrString(errors, CLASSES[status]);
    if (kind) PyErr_SetObject(kind, text);
    Py_XDECREF(kind);
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return NULL;
}

static void host_dealloc(Host *self) {
    for (Workspace *next; self->idle; self->idle = next)
        next = self->idle->next, self->runtime->host.release(&self->runtime->host, self->idle);
    dlg_runtime_free(self->runtime);
    Py_TYPE(self)->tp_free(self);
}

/* Host(library, threads) */
static PyObject *host_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    const char *library;
    dlg_options options = {sizeof options};
    if (!PyArg_ParseTuple(args, "yi", &library, &options.threads)) return NULL;
    Host *self = (Host *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    int status = dlg_runtime_create(&options, &self->runtime);
    if (!status) status = dlg_runtime_load_backend(self->runtime, library);
    if (status) return raise_status(status), Py_DECREF(self), NULL;
    const Backend *backend = self->runtime->backends;
    self->flags = backend->table.flags, self->name = backend->table.name;
    return (PyObject *)self;
}

static PyMemberDef host_members[] = {{"flags", T_ULONGLONG, offsetof(Host, flags), READONLY, NULL},
                                     {"name", T_STRING, offsetof(Host, name), READONLY, NULL},
                                     {NULL}};
static PyTypeObject HostType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "delegate_sdk._native.Host",
    .tp_basicsize = sizeof(Host),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = host_new,
    .tp_dealloc = (destructor)host_dealloc,
    .tp_members = host_members,
};

static Backend *backend_of(const Step *step) { return step->host->runtime->backends; }

static void forget(Plan *plan) {
    if (!plan->link) return;
    if ((*plan->link = plan->next)) plan->next->link = plan->link;
    plan->link = NULL;
    dlg_backend_forget(backend_of(plan->step), plan->step->executable, plan->plan);
}

/* A caller may keep `session.run` after closing, and must not keep the weights or the threads with it. */
static void free_if_idle(Step *self) {
    if (self->generation != dlg_platform_generation()) self->generation = dlg_platform_generation(), self->running = 0;
    if (!self->closed || self->running || !self->host) return;
    while (self->plans) forget(self->plans);
    dlg_backend_destroy(backend_of(self), self->executable);
    Py_CLEAR(self->host);
    Py_CLEAR(self->held);
}

/* Work without the GIL lies between these two, and closing frees nothing that it uses. Returns 0 if it is closed. */
static int enter(Step *self) {
    free_if_idle(self);
    return self->closed ? 0 : ++self->running;
}

static void leave(Step *self) { self->running--, free_if_idle(self); }
static PyObject *raise_closed(void) {
    return raise_status(dlg_fail(DLG_ERROR_USAGE, "the session is closed; load the file again"));
}

static PyObject *step_close(Step *self, PyObject *unused) {
    self->closed = 1;
    free_if_idle(self);
    Py_RETURN_NONE;
}

static void step_dealloc(Step *self) {
    self->closed = 1;
    free_if_idle(self);
    for (Py_ssize_t i = 0; self->dtypes && i < self->edge_count; i++) Py_XDECREF(self->dtypes[i]);
    PyMem_Free(self->dtypes);
    Py_TYPE(self)->tp_free(self);
}

/* Tensors with no data, and their shapes, in one block. */
static dlg_tensor *read_edges(const Step *step, PyObject *shapes) {
    size_t axes = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(shapes); i++) axes += (size_t)PyTuple_Size(PyTuple_GET_ITEM(shapes, i));
    if (PyErr_Occurred() || PyTuple_GET_SIZE(shapes) != step->edge_count)
        return PyErr_SetString(PyExc_ValueError, "there is a tuple of sizes for each edge"), NULL;
    dlg_tensor *edges = PyMem_Calloc(1, sizeof *edges * (size_t)step->edge_count + sizeof(int64_t) * axes);
    if (!edges) return PyErr_NoMemory(), NULL;
    int64_t *sizes = (int64_t *)(edges + step->edge_count);
    for (Py_ssize_t i = 0; i < step->edge_count; i++) {
        PyObject *shape = PyTuple_GET_ITEM(shapes, i);
        const char kind = step->dtypes[i]->kind;
        const uint8_t code = kind == 'i'   ? DLG_INT
                             : kind == 'u' ? DLG_UINT
                             : kind == 'b' ? DLG_BOOL
                             : kind == 'f' ? DLG_FLOAT
                                           : DLG_BFLOAT;
        edges[i] = (dlg_tensor){.device = {DLG_CPU, 0},
                                .ndim = (int32_t)PyTuple_GET_SIZE(shape),
                                .shape = sizes,
                                .dtype = {code, (uint8_t)(8 * PyDataType_ELSIZE(step->dtypes[i])), 1}};
        for (int axis = 0; axis < edges[i].ndim; axis++)
            if ((*sizes++ = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis))) == -1 && PyErr_Occurred())
                return PyMem_Free(edges), NULL;
    }
    return edges;
}

static int read_dtypes(Step *self, PyObject *dtypes) {
    self->edge_count = PyTuple_GET_SIZE(dtypes);
    if (!(self->dtypes = PyMem_Calloc((size_t)self->edge_count, sizeof *self->dtypes))) return PyErr_NoMemory(), 0;
    for (Py_ssize_t i = 0; i < self->edge_count; i++)
        if (!PyArray_DescrConverter(PyTuple_GET_ITEM(dtypes, i), self->dtypes + i)) return 0;
    return 1;
}

static int read_blobs(PyObject *pairs, dlg_blob *blobs) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i++) {
        PyArrayObject *array;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(pairs, i), "yO!", &blobs[i].name, &PyArray_Type, &array)) return 0;
        blobs[i].data = PyArray_DATA(array), blobs[i].bytes = (size_t)PyArray_NBYTES(array);
    }
    return 1;
}

/* Step(host, data, target, ((name, aligned bytes), ...), dtypes, shapes, updates), with an int32 array of the last. */
static PyObject *step_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Host *host;
    PyObject *pairs, *dtypes, *shapes;
    PyArrayObject *updates;
    Py_ssize_t data_bytes;
    dlg_step given = {sizeof given};
    if (!PyArg_ParseTuple(args, "O!y#yO!O!O!O!", &HostType, &host, &given.data, &data_bytes, &given.target,
                          &PyTuple_Type, &pairs, &PyTuple_Type, &dtypes, &PyTuple_Type, &shapes, &PyArray_Type,
                          &updates))
        return NULL;
    Step *self = (Step *)type->tp_alloc(type, 0);
    dlg_blob *blobs = self ? PyMem_Calloc((size_t)PyTuple_GET_SIZE(pairs), sizeof *blobs) : NULL;
    dlg_tensor *edges =
        blobs && read_blobs(pairs, blobs) && read_dtypes(self, dtypes) ? read_edges(self, shapes) : NULL;
    int status = DLG_ERROR_MEMORY;
    if (edges) {
        size_t state_bytes;
        self->input_count = self->edge_count - PyArray_SIZE(updates);
        given.host = &host->runtime->host, given.data_bytes = (size_t)data_bytes, given.shared = &host->shared;
        given.blobs = blobs, given.blob_count = (size_t)PyTuple_GET_SIZE(pairs), given.updates = PyArray_DATA(updates);
        given.inputs = edges, given.input_count = (size_t)self->input_count;
        given.outputs = edges + self->input_count, given.output_count = (size_t)PyArray_SIZE(updates);
        Py_BEGIN_ALLOW_THREADS status =
            dlg_backend_create(host->runtime->backends, &given, &self->executable, &state_bytes);
        Py_END_ALLOW_THREADS self->state_bytes =
            (Py_ssize_t)(state_bytes > PY_SSIZE_T_MAX ? PY_SSIZE_T_MAX : state_bytes);
        if (status) raise_status(status);
    }
    PyMem_Free(blobs), PyMem_Free(edges);
    if (status) return Py_XDECREF(self), PyErr_Occurred() ? NULL : PyErr_NoMemory();
    self->host = (Host *)Py_NewRef(host), self->held = Py_NewRef(args);
    return (PyObject *)self;
}

static int state_fits(const Step *step, PyObject *state) {
    if (!step->state_bytes || (PyArray_Check(state) && PyArray_NBYTES((PyArrayObject *)state) == step->state_bytes))
        return 1;
    return PyErr_SetString(PyExc_ValueError, "the state is an array of state_bytes"), 0;
}

static PyObject *step_reset(Step *self, PyObject *state) {
    if (!state_fits(self, state)) return NULL;
    if (!enter(self)) return raise_closed();
    int status = DLG_OK;
    Py_BEGIN_ALLOW_THREADS if (self->state_bytes) status = dlg_backend_reset(
        backend_of(self), self->executable, PyArray_DATA((PyArrayObject *)state), (size_t)self->state_bytes);
    Py_END_ALLOW_THREADS leave(self);
    return status ? raise_status(status) : Py_NewRef(Py_None);
}

static PyMethodDef step_methods[] = {
    {"close", (PyCFunction)step_close, METH_NOARGS, NULL}, {"reset", (PyCFunction)step_reset, METH_O, NULL}, {NULL}};
static PyMemberDef step_members[] = {{"state_bytes", T_PYSSIZET, offsetof(Step, state_bytes), READONLY, NULL}, {NULL}};
static PyTypeObject StepType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "delegate_sdk._native.Step",
    .tp_basicsize = sizeof(Step),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = step_new,
    .tp_dealloc = (destructor)step_dealloc,
    .tp_methods = step_methods,
    .tp_members = step_members,
};

static void plan_dealloc(Plan *self) {
    forget(self);
    Py_XDECREF(self->step);
    PyMem_Free(self->edges);
    Py_TYPE(self)->tp_free(self);
}

static int reshape(Plan *self, PyObject *names, PyArrayObject *dimensions) {
    Step *step = self->step;
    const char **texts = PyMem_Calloc((size_t)PyTuple_GET_SIZE(names), sizeof *texts);
    if (!texts) return PyErr_NoMemory(), 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++)
        if (!(texts[i] = PyUnicode_AsUTF8(PyTuple_GET_ITEM(names, i)))) return PyMem_Free(texts), 0;
    if (!enter(step)) return PyMem_Free(texts), raise_closed(), 0;
    const dlg_shapes shapes = {sizeof shapes,
                               self->edges,
                               self->edges + step->input_count,
                               texts,
                               PyArray_DATA(dimensions),
                               (size_t)PyTuple_GET_SIZE(names)};
    size_t bytes;
    int status;
    Py_BEGIN_ALLOW_THREADS status =
        dlg_backend_reshape(backend_of(step), step->executable, &shapes, &self->plan, &bytes);
    Py_END_ALLOW_THREADS if (!status) {
        self->workspace_bytes = (Py_ssize_t)(bytes > PY_SSIZE_T_MAX / 2 ? PY_SSIZE_T_MAX / 2 : bytes);
        self->link = &step->plans;
        if ((self->next = step->plans)) self->next->link = &self->next;
        step->plans = self;
    }
    leave(step);
    PyMem_Free(texts);
    return status ? raise_status(status), 0 : 1;
}

/* Plan(step, shapes, the dimensions' names, their sizes as an int64 array) */
static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *step, *shapes, *names;
    PyArrayObject *dimensions;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &StepType, &step, &PyTuple_Type, &shapes, &PyTuple_Type, &names,
                          &PyArray_Type, &dimensions))
        return NULL;
    Plan *self = (Plan *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->step = (Step *)Py_NewRef(step);
    if (!(self->edges = read_edges(self->step, shapes)) || !reshape(self, names, dimensions)) Py_CLEAR(self);
    return (PyObject *)self;
}

/* Points tensor i at the array, if that is of the planned type. */
static int attach(const Plan *plan, Py_ssize_t i, PyObject *object, dlg_tensor *tensors) {
    PyArrayObject *array = (PyArrayObject *)object;
    PyArray_Descr *dtype = plan->step->dtypes[i];
    tensors[i] = plan->edges[i];
    if (!PyArray_CheckExact(object) || !PyArray_ISCARRAY_RO(array) || PyArray_NDIM(array) != tensors[i].ndim) return 0;
    for (int axis = 0; axis < tensors[i].ndim; axis++)
        if (PyArray_DIM(array, axis) != tensors[i].shape[axis]) return 0;
    tensors[i].data = PyArray_DATA(array);
    return PyArray_DESCR(array) == dtype || PyArray_EquivTypes(PyArray_DESCR(array), dtype);
}

/* A call under a profiler. Marks wait here, since taking the GIL for each would spoil the times. */
typedef struct {
    dlg_call call;
    struct Mark {
        const char *node, *op, *kernel;
        long long ns;
    } *marks;
    size_t count, room;
} Profiled;

static void mark(const dlg_call *call, const char *node, const char *op, const char *kernel) {
    Profiled *self = (Profiled *)call;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (self->count == self->room) {
        struct Mark *more = PyMem_RawRealloc(self->marks, sizeof *more * (2 * self->room + 1024));
        if (!more) return;
        self->marks = more, self->room = 2 * self->room + 1024;
    }
    self->marks[self->count++] = (struct Mark){node, op, kernel, now.tv_sec * 1000000000LL + now.tv_nsec};
}

static PyObject *text_or_empty(const char *text) {
    return PyUnicode_DecodeUTF8(text, text ? (Py_ssize_t)strlen(text) : 0, "replace");
}

static int list_marks(const Profiled *profiled, PyObject *list) {
    for (const struct Mark *each = profiled->marks + 1; each < profiled->marks + profiled->count; each++) {
        PyObject *row = Py_BuildValue("(NNNL)", text_or_empty(each->node), text_or_empty(each->op),
                                      text_or_empty(each->kernel), each->ns - profiled->marks->ns);
        const int failed = !row || PyList_Append(list, row);
        Py_XDECREF(row);
        if (failed) return 0;
    }
    return 1;
}

/* Returns 0 with an exception set. */
static int execute(const Plan *self, const dlg_tensor *tensors, void *state, PyObject *marks) {
    Host *owner = self->step->host;
    const dlg_host *host = &owner->runtime->host;
    Workspace *workspace = owner->idle;
    int status;
    if (workspace) owner->idle = workspace->next;
    if (!workspace || workspace->bytes < (size_t)self->workspace_bytes) {
        host->release(host, workspace);
        if ((status = dlg_allocate(host, DLG_ALIGNMENT + (size_t)self->workspace_bytes, &workspace)))
            return raise_status(status), 0;
        workspace->bytes = (size_t)self->workspace_bytes, workspaces_made++;
    }
    Profiled profiled = {{sizeof(dlg_call), host, self->plan, tensors, tensors + self->step->input_count,
                          (char *)workspace + DLG_ALIGNMENT, state, marks ? mark : NULL}};
    Py_BEGIN_ALLOW_THREADS if (marks) mark(&profiled.call, NULL, NULL, NULL);
    status = dlg_backend_run(backend_of(self->step), self->step->executable, &profiled.call);
    Py_END_ALLOW_THREADS workspace->next = owner->idle, owner->idle = workspace;
    const int done = status ? (raise_status(status), 0) : !profiled.count || list_marks(&profiled, marks);
    if (marks) PyMem_RawFree(profiled.marks);
    return done;
}

/* run(arrays, state, marks=None): the arrays are the inputs, then the outputs. The list `marks` gets a
 * (node, op, kernel, end in nanoseconds) for each piece of work. */
static PyObject *plan_run(Plan *self, PyObject *args) {
    PyObject *arrays, *state, *marks = NULL;
    Step *step = self->step;
    if (!PyArg_ParseTuple(args, "O!O|O!", &PyTuple_Type, &arrays, &state, &PyList_Type, &marks) ||
        !state_fits(step, state))
        return NULL;
    dlg_tensor *tensors = PyMem_Malloc(sizeof *tensors * (size_t)step->edge_count);
    if (!tensors) return PyErr_NoMemory();
    if (!enter(step)) return PyMem_Free(tensors), raise_closed();
    int done = PyTuple_GET_SIZE(arrays) == step->edge_count;
    for (Py_ssize_t i = 0; done && i < step->edge_count; i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        done =
            attach(self, i, array, tensors) && (i < step->input_count || PyArray_ISWRITEABLE((PyArrayObject *)array));
    }
    if (!done) PyErr_SetString(PyExc_ValueError, "the arrays are not contiguous ones of the planned types");
    else done = execute(self, tensors, step->state_bytes ? PyArray_DATA((PyArrayObject *)state) : NULL, marks);
    leave(step);
    PyMem_Free(tensors);
    return done ? Py_NewRef(Py_None) : NULL;
}

enum { MAX_DIRECT_EDGES = 32 };

/* The results; or NULL, with an exception set unless this is not the usual call. */
static PyObject *run_usual(const Plan *plan, PyObject *const *args, int single) {
    const Step *step = plan->step;
    dlg_tensor tensors[MAX_DIRECT_EDGES];
    for (Py_ssize_t i = 0; i < step->input_count; i++)
        if (!attach(plan, i, args[i], tensors)) return NULL;
    PyObject *result = single ? NULL : PyTuple_New(step->edge_count - step->input_count);
    if (!single && !result) return NULL;
    for (Py_ssize_t i = step->input_count; i < step->edge_count; i++) {
        tensors[i] = plan->edges[i];
        Py_INCREF(step->dtypes[i]);
        PyObject *array = PyArray_NewFromDescr(&PyArray_Type, step->dtypes[i], tensors[i].ndim,
                                               (npy_intp *)tensors[i].shape, NULL, NULL, 0, NULL);
        if (!array) return Py_XDECREF(result), NULL;
        tensors[i].data = PyArray_DATA((PyArrayObject *)array);
        if (single) result = array;
        else PyTuple_SET_ITEM(result, i - step->input_count, array);
    }
    if (!execute(plan, tensors, NULL, NULL)) Py_CLEAR(result);
    return result;
}

/* session.run itself, for a model that is one plan. `bound` is (plan, fallback, single). */
static PyObject *call_directly(PyObject *bound, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    const Plan *plan = (Plan *)PyTuple_GET_ITEM(bound, 0);
    if (!keywords && count == plan->step->input_count && enter(plan->step)) {
        PyObject *result = run_usual(plan, args, PyTuple_GET_ITEM(bound, 2) == Py_True);
        leave(plan->step);
        if (result || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_MemoryError))) return result;
        PyErr_Clear(); /* the general path words a lack of memory */
    }
    return PyObject_Vectorcall(PyTuple_GET_ITEM(bound, 1), args, (size_t)count, keywords);
}

static PyMethodDef direct_method = {"run", (PyCFunction)(void (*)(void))call_directly, METH_FASTCALL | METH_KEYWORDS,
                                    "Runs the model on what its forward took."};

static PyObject *plan_shortcut(Plan *self, PyObject *args) {
    PyObject *fallback;
    const Step *step = self->step;
    int single;
    if (!PyArg_ParseTuple(args, "Op", &fallback, &single)) return NULL;
    if (step->edge_count > MAX_DIRECT_EDGES || step->state_bytes || sizeof(npy_intp) != sizeof(int64_t) ||
        (single && step->edge_count != step->input_count + 1))
        Py_RETURN_NONE;
    PyObject *bound = PyTuple_Pack(3, self, fallback, single ? Py_True : Py_False);
    PyObject *function = bound ? PyCFunction_New(&direct_method, bound) : NULL;
    Py_XDECREF(bound);
    return function;
}

static PyObject *plan_device_ns(Plan *self, PyObject *unused) {
    if (!enter(self->step)) return raise_closed();
    Backend *backend = backend_of(self->step);
    int64_t ns = -1;
    if (backend->table.device_ns) {
        Py_BEGIN_ALLOW_THREADS take_lock(backend->lock);
        ns = backend->table.device_ns(self->step->executable, self->plan);
        drop_lock(backend->lock);
        Py_END_ALLOW_THREADS
    }
    leave(self->step);
    return ns < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(ns);
}

static PyMethodDef plan_methods[] = {{"run", (PyCFunction)plan_run, METH_VARARGS, NULL},
                                     {"device_ns", (PyCFunction)plan_device_ns, METH_NOARGS, NULL},
                                     {"shortcut", (PyCFunction)plan_shortcut, METH_VARARGS, NULL},
                                     {NULL}};
static PyMemberDef plan_members[] = {{"workspace_bytes", T_PYSSIZET, offsetof(Plan, workspace_bytes), READONLY, NULL},
                                     {NULL}};
static PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "delegate_sdk._native.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
    .tp_methods = plan_methods,
    .tp_members = plan_members,
};

static PyObject *allocations(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(workspaces_made); }

static PyMethodDef functions[] = {{"allocations", allocations, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (!module || PyModule_AddType(module, &HostType) || PyModule_AddType(module, &StepType) ||
        PyModule_AddType(module, &PlanType) || PyModule_AddIntMacro(module, DLG_UPDATES_IN_PLACE))
        return Py_XDECREF(module), NULL;
    return module;
}
