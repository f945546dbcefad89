/* A backend as its author built it for release 0.2. Nothing in this folder may change.
 *
 * For x[rows][columns], it gives x * factors + totals, and then adds the products' columns to the totals. Those are
 * the session's state, which starts at the payload's `start`. */
#include "delegate_backend.h"

typedef struct {
    const dlg_host *host;
    const float *factors;
    int64_t columns;
    float start;
} Executable;

typedef struct {
    int64_t rows;
} Plan;

typedef struct {
    const Executable *self;
    const dlg_call *call;
} Work;

static int is_aligned(const void *memory) { return memory && (uintptr_t)memory % DLG_ALIGNMENT == 0; }

static int is_matrix(const dlg_tensor *x, int64_t rows, int64_t columns) {
    return x->dtype.code == DLG_FLOAT && x->dtype.bits == 32 && x->dtype.lanes == 1 && x->ndim == 2 &&
           x->shape[0] == rows && x->shape[1] == columns;
}

static int create(const dlg_step *step, void **executable, size_t *state_bytes) {
    const dlg_host *host = step->host;
    dlg_buffer buffer = {step->data, step->data_bytes, 0};
    const dlg_table root = dlg_root(&buffer, "TALY");
    const int64_t columns = dlg_field_uint(root, 0, 4, 0);
    const float start = (float)dlg_field_real(root, 1, 4, 0);
    if (!DLG_HAS(step, shared) || !DLG_HAS(host, fail) || !step->shared || *step->shared || step->updates[0] != -1)
        return host->fail(DLG_ERROR_BACKEND, "the step is not as ABI 1.0 says");
    if (buffer.damaged || strcmp(step->target, "tally 1") || step->blob_count != 1 ||
        strcmp(step->blobs[0].name, "factors") || step->blobs[0].bytes != (size_t)columns * sizeof(float) ||
        !is_aligned(step->blobs[0].data) || step->input_count != 1 || step->output_count != 1 ||
        !is_matrix(step->inputs, -1, columns) || !is_matrix(step->outputs, -1, columns))
        return host->fail(DLG_ERROR_FORMAT, "the tally payload is damaged");
    Executable *self = host->allocate(host, sizeof *self);
    if (!self) return host->fail(DLG_ERROR_MEMORY, "out of memory in tally");
    *self = (Executable){host, step->blobs[0].data, columns, start};
    *executable = self, *state_bytes = step->blobs[0].bytes;
    return DLG_OK;
}

static int reshape(void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace_bytes) {
    const Executable *self = executable;
    int64_t rows = -1;
    for (size_t i = 0; i < shapes->dimension_count; i++)
        if (!strcmp(shapes->dimension_names[i], "rows")) rows = shapes->dimensions[i];
    if (!is_matrix(shapes->inputs, rows, self->columns) || !is_matrix(shapes->outputs, rows, self->columns))
        return self->host->fail(DLG_ERROR_BACKEND, "the shapes are not as ABI 1.0 says");
    Plan *made = self->host->allocate(self->host, sizeof *made);
    if (!made) return self->host->fail(DLG_ERROR_MEMORY, "out of memory in tally");
    made->rows = rows;
    *plan = made, *workspace_bytes = (size_t)(rows * self->columns) * sizeof(float);
    return DLG_OK;
}

static void multiply_row(void *context, int64_t row, int thread) {
    const Work *work = context;
    const int64_t columns = work->self->columns;
    const float *x = work->call->inputs[0].data;
    float *products = work->call->workspace;
    const int known = thread >= 0 && thread < work->call->host->threads; /* else the results show it */
    for (int64_t i = 0; i < columns; i++)
        products[row * columns + i] = known ? x[row * columns + i] * work->self->factors[i] : -1;
}

static int run(void *executable, const dlg_call *call) {
    const Executable *self = executable;
    const int64_t rows = ((const Plan *)call->plan)->rows, count = rows * self->columns;
    const float *x = call->inputs[0].data, *products = call->workspace;
    float *y = call->outputs[0].data, *totals = call->state;
    Work work = {self, call};
    if (!DLG_HAS(call, mark) || !is_aligned(products) || !is_aligned(totals))
        return call->host->fail(DLG_ERROR_BACKEND, "the call is not as ABI 1.0 says");
    if (x[0] < 0) return call->host->fail(DLG_REFUSED, "tally cannot start with %d", (int)x[0]);
    call->host->parallel(call->host, multiply_row, &work, rows);
    for (int64_t i = 0; i < count; i++) y[i] = products[i] + totals[i % self->columns];
    for (int64_t i = 0; i < count; i++) totals[i % self->columns] += products[i];
    if (call->mark) call->mark(call, "tally", "mul", "tally_f32");
    return DLG_OK;
}

static int reset(void *executable, void *state) {
    const Executable *self = executable;
    for (int64_t i = 0; i < self->columns; i++) ((float *)state)[i] = self->start;
    return DLG_OK;
}

static void forget(void *executable, void *plan) {
    const dlg_host *host = ((Executable *)executable)->host;
    host->release(host, plan);
}

static void destroy(void *executable) { forget(executable, executable); }

const dlg_backend *dlg_backend_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const dlg_backend backend = {
        .size = sizeof backend,
        .abi_major = DLG_ABI_MAJOR,
        .abi_minor = DLG_ABI_MINOR,
        .name = "tally",
        .flags = DLG_THREAD_SAFE,
        .create = create,
        .reshape = reshape,
        .run = run,
        .reset = reset,
        .destroy = destroy,
        .forget = forget,
    };
    (void)abi_minor;
    return abi_major >= 1 ? &backend : NULL;
}
