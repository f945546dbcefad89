/* A backend that takes `neg` on float32 and adds how often its session has called it. Macros bend its table. */
#include "delegate_backend.h"

#ifndef MAJOR
#define MAJOR DLG_ABI_MAJOR
#endif
#ifndef SIZE
#define SIZE sizeof(dlg_backend)
#endif
#ifndef NAME
#define NAME "counter"
#endif
#ifndef OLDEST_HOST
#define OLDEST_HOST 0
#endif

static int inside;
DLG_EXPORT int live_executables, live_plans;

static int create(const dlg_step *step, void **executable, size_t *state_bytes) {
    return live_executables++, *state_bytes = sizeof(float), DLG_OK;
}

static int reshape(void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace_bytes) {
    return shapes->inputs[0].shape[0] == 13 ? 77 : (live_plans++, DLG_OK);
}

static int run(void *executable, const dlg_call *call) {
    const float *x = call->inputs[0].data, calls = ++*(float *)call->state;
    if (inside++) return call->host->fail(DLG_ERROR_BACKEND, "two calls at once");
    for (int64_t i = 0; i < call->inputs[0].shape[0]; i++) ((float *)call->outputs[0].data)[i] = calls - x[i];
    inside--;
    return x[0] == 666 ? call->host->fail(DLG_ERROR_BACKEND, "the chip caught %s", "fire") : DLG_OK;
}

static int reset(void *executable, void *state) { return *(float *)state = 100, DLG_OK; }
static void destroy(void *executable) { live_executables--; }
static void forget(void *executable, void *plan) { live_plans--; }
static int64_t device_ns(void *executable, void *plan) { return 1500000; }

const dlg_backend *dlg_backend_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const struct {
        dlg_backend table;
        const char *later; /* what a newer minor version might add */
    } whole = {{SIZE, MAJOR, DLG_ABI_MINOR, NAME, 0, create, reshape, run, reset, destroy, forget, device_ns},
               "unknown"};
    return abi_major < OLDEST_HOST ? NULL : &whole.table;
}
