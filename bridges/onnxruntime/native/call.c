/* Runs a node on ONNX Runtime's own tensors and threads. */
#include "provider.h"

#include <stdatomic.h>

enum { MAX_RANK = 64 }; /* the runtime's default limit */

#define TYPE(name) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name
static const dlg_dtype DTYPES[] = {
    [TYPE(BOOL)] = {DLG_BOOL, 8, 1},        [TYPE(INT8)] = {DLG_INT, 8, 1},     [TYPE(INT16)] = {DLG_INT, 16, 1},
    [TYPE(INT32)] = {DLG_INT, 32, 1},       [TYPE(INT64)] = {DLG_INT, 64, 1},   [TYPE(UINT8)] = {DLG_UINT, 8, 1},
    [TYPE(UINT16)] = {DLG_UINT, 16, 1},     [TYPE(UINT32)] = {DLG_UINT, 32, 1}, [TYPE(UINT64)] = {DLG_UINT, 64, 1},
    [TYPE(FLOAT16)] = {DLG_FLOAT, 16, 1},   [TYPE(FLOAT)] = {DLG_FLOAT, 32, 1}, [TYPE(DOUBLE)] = {DLG_FLOAT, 64, 1},
    [TYPE(BFLOAT16)] = {DLG_BFLOAT, 16, 1},
};

typedef struct {
    dlg_task task;
    void *context;
    int64_t count;
    _Atomic int64_t next;
} Work;

static _Thread_local const OrtKernelContext *current_call;

/* ONNX Runtime does not number its threads, but one thread runs a lane, so the lane's number serves. */
static void run_lane(void *shared, size_t lane) {
    Work *work = shared;
    for (int64_t index; (index = atomic_fetch_add(&work->next, 1)) < work->count;)
        work->task(work->context, index, (int)lane);
}

void on_host_threads(void *lanes, dlg_task task, void *context, int64_t count) {
    const OrtKernelContext *call = current_call;
    const int64_t most = (intptr_t)lanes;
    Work work = {task, context, count, 0};
    current_call = NULL;
    if (call && most > 1)
        ort->ReleaseStatus(ort->KernelContext_ParallelFor(call, run_lane, count < most ? count : most, 0, &work));
    run_lane(&work, 0); /* all of it outside a call, as when weights are packed */
    current_call = call;
}

/* Shares the value's memory. ONNX Runtime has no complex tensors, so they cross as pairs of floats. */
static OrtStatus *view(const OrtValue *value, const dlg_tensor *wanted, const char *name, dlg_tensor *tensor) {
    ONNXTensorElementDataType type;
    const int64_t *shape;
    const void *data;
    size_t rank;
    if (!value) return fail(ORT_INVALID_ARGUMENT, "%s is missing; give it", name);
    TRY(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    if ((size_t)type >= sizeof DTYPES / sizeof *DTYPES || !DTYPES[type].bits)
        return fail(ORT_INVALID_ARGUMENT, "%s has ONNX's element type %d, which no .dlg model takes", name, (int)type);
    TRY(ort->GetTensorData(value, &data));
    *tensor = (dlg_tensor){(void *)data, {DLG_CPU, 0}, (int32_t)rank, DTYPES[type], (int64_t *)shape, NULL, 0};
    if (wanted->dtype.code != DLG_COMPLEX) return NULL;
    if (tensor->dtype.code != DLG_FLOAT || !rank || shape[rank - 1] != 2)
        return fail(ORT_INVALID_ARGUMENT, "%s is complex; give it as floats with a last axis of 2", name);
    tensor->dtype = (dlg_dtype){DLG_COMPLEX, (uint8_t)(2 * tensor->dtype.bits), 1}, tensor->ndim--;
    return NULL;
}

static OrtStatus *allocate_output(const Node *node, OrtKernelContext *context, size_t index, const dlg_tensor *result,
                                  dlg_tensor *output) {
    const char *name = node->signature->output_names[index];
    const size_t position = node->positions[node->signature->input_count + index];
    int64_t shape[MAX_RANK + 1];
    size_t rank = 0;
    OrtValue *value;
    for (; rank < (size_t)result->ndim; rank++) shape[rank] = result->shape[rank];
    if (result->dtype.code == DLG_COMPLEX) shape[rank++] = 2;
    TRY(ort->KernelContext_GetOutput(context, position, shape, rank, &value));
    TRY(view(value, result, name, output));
    if (output->dtype.code == result->dtype.code && output->dtype.bits == result->dtype.bits) return NULL;
    return fail(ORT_INVALID_GRAPH,
                "the graph gives the output %s another type than its model does; make the file "
                "again with delegate_onnxruntime.wrap",
                name);
}

static size_t bytes_of(const dlg_tensor *tensor) {
    size_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

static int can_run_in_place(const Node *node, const dlg_tensor *results) {
    for (size_t i = 0; i < node->signature->output_count; i++) {
        if (node->positions[node->signature->input_count + i] == UNREAD) return 0;
        for (int axis = 0; axis < results[i].ndim; axis++)
            if (results[i].shape[axis] < 0) return 0;
    }
    return 1;
}

static OrtStatus *ran(int status) {
    if (status != DLG_ERROR_USAGE) return checked(status);
    return fail(ORT_FAIL, "%s. In ONNX Runtime, set the session's dynamic option delegate.reset to 1", dlg_error());
}

static OrtStatus *run(const Node *node, Caller *caller, OrtKernelContext *context) {
    const dlg_signature *signature = node->signature;
    const size_t input_count = signature->input_count;
    dlg_tensor *inputs = caller->tensors, *outputs = inputs + input_count;
    const dlg_tensor *results;
    size_t count;
    for (size_t i = 0; i < input_count; i++) {
        const OrtValue *value;
        TRY(ort->KernelContext_GetInput(context, node->positions[i], &value));
        TRY(view(value, signature->inputs + i, signature->input_names[i], inputs + i));
    }
    TRY(checked(dlg_prepare(caller->session, signature->name, inputs, input_count, &results, &count)));
    const char *warning = dlg_session_warning(caller->session);
    if (warning && warning != caller->warned)
        TRY(ort->Logger_LogMessage(node->provider->logger, ORT_LOGGING_LEVEL_WARNING, caller->warned = warning,
                                   "call.c", __LINE__, PROVIDER_NAME));
    if (can_run_in_place(node, results)) {
        for (size_t i = 0; i < count; i++) TRY(allocate_output(node, context, i, results + i, outputs + i));
        return ran(dlg_run_into(caller->session, signature->name, inputs, input_count, outputs, count));
    }
    TRY(ran(dlg_run(caller->session, signature->name, inputs, input_count, &results, &count)));
    for (size_t i = 0; i < count; i++) {
        if (node->positions[input_count + i] == UNREAD) continue;
        TRY(allocate_output(node, context, i, results + i, outputs + i));
        if (bytes_of(results + i)) memcpy(outputs[i].data, results[i].data, bytes_of(results + i));
    }
    return NULL;
}

OrtStatus *new_caller(const Node *node, Caller **result) {
    const size_t count = node->signature->input_count + node->signature->output_count;
    Caller *caller = calloc(1, sizeof *caller + count * sizeof *caller->tensors);
    if (!caller) return no_memory();
    OrtStatus *status = checked(dlg_session_create(node->model, &caller->session));
    if (status) return free(caller), status;
    *result = caller;
    return checked(dlg_session_seed(caller->session, node->provider->seed));
}

static OrtStatus *run_in_turn(Node *node, OrtKernelContext *context) {
    pthread_mutex_lock(&node->lock);
    const uint64_t resets = node->provider->resets;
    OrtStatus *status = resets == node->resets ? NULL : checked(dlg_session_reset(node->idle->session));
    if (!status) node->resets = resets, status = run(node, node->idle, context);
    pthread_mutex_unlock(&node->lock);
    return status;
}

static OrtStatus *run_beside_others(Node *node, OrtKernelContext *context) {
    pthread_mutex_lock(&node->lock);
    Caller *caller = node->idle;
    if (caller) node->idle = caller->next;
    pthread_mutex_unlock(&node->lock);
    if (!caller) TRY(new_caller(node, &caller));
    OrtStatus *status = run(node, caller, context);
    pthread_mutex_lock(&node->lock);
    caller->next = node->idle, node->idle = caller;
    pthread_mutex_unlock(&node->lock);
    return status;
}

OrtStatus *ORT_API_CALL compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context) {
    Node *node = (Node *)info;
    current_call = context;
    OrtStatus *status = node->is_stateless ? run_beside_others(node, context) : run_in_turn(node, context);
    current_call = NULL;
    return status;
}
