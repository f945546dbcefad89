/* A float32 relu with right results. By the payload's target, it is "sound", "leaks" or "overreads" by one byte. */
#include <delegate_backend.h>
#include <stdlib.h>

static int create(const dlg_step *step, void **executable, size_t *state_bytes) {
    char *mode = *executable = step->host->allocate(step->host, 1);
    *mode = step->target[0];
    return DLG_OK;
}

static int reshape(void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace_bytes) { return DLG_OK; }

static int run(void *executable, const dlg_call *call) {
    static void *volatile lost;
    static volatile char past;
    const char mode = *(char *)executable;
    const float *x = call->inputs[0].data;
    float *y = call->outputs[0].data;
    int64_t count = 1;
    for (int axis = 0; axis < call->inputs[0].ndim; axis++) count *= call->inputs[0].shape[axis];
    for (int64_t i = 0; i < count; i++) y[i] = x[i] < 0 ? 0 : x[i];
    for (int i = 0; mode == 'l' && i < 8; i++) lost = malloc(16);
    if (mode == 'o') past = *(const char *)(x + count);
    return DLG_OK;
}

const dlg_backend *dlg_backend_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const dlg_backend backend = {sizeof backend,  DLG_ABI_MAJOR, DLG_ABI_MINOR, "sloppy",
                                        DLG_THREAD_SAFE, create,        reshape,       run};
    return &backend;
}
