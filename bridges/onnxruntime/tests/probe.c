/* A backend that reports how it is called, in the first element of its output. The payload's target is its mode:
 *   meet     1 if a second call arrives while this one waits
 *   count    the number of this call in the session; it fails, with its state half changed, on a negative input
 *   threads  how many threads did its two tasks, each of which waits for the other for x[0] milliseconds */
#include <delegate_backend.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

typedef struct {
    atomic_int arrived;
    int patience_ms;
    pthread_t threads[2];
} Meeting;

static int meet(atomic_int *arrived, int patience_ms) {
    for (++*arrived; *arrived < 2 && patience_ms--;) usleep(1000);
    return *arrived >= 2;
}

static void attend(void *context, int64_t index, int thread) {
    Meeting *meeting = context;
    meeting->threads[index] = pthread_self();
    meet(&meeting->arrived, meeting->patience_ms);
}

static int create(const dlg_step *step, void **executable, size_t *state_bytes) {
    char *mode = *executable = step->host->allocate(step->host, 1);
    *mode = step->target[0];
    *state_bytes = *mode == 'c' ? sizeof(int) : 0;
    return DLG_OK;
}

static int reshape(void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace_bytes) { return DLG_OK; }

static int run(void *executable, const dlg_call *call) {
    static atomic_int arrived;
    const float x = *(const float *)call->inputs[0].data;
    float *y = call->outputs[0].data;
    const char mode = *(char *)executable;
    if (mode == 'm') *y = meet(&arrived, 20000);
    if (mode == 't') {
        Meeting meeting = {.patience_ms = x};
        call->host->parallel(call->host, attend, &meeting, 2);
        *y = pthread_equal(meeting.threads[0], meeting.threads[1]) ? 1 : 2;
    }
    if (mode == 'c') {
        const int count = *(int *)call->state + 1;
        usleep(200); /* calls that overlapped would lose counts */
        *y = *(int *)call->state = count;
    }
    return x < 0 ? call->host->fail(DLG_ERROR_BACKEND, "the probe was told to fail") : DLG_OK;
}

const dlg_backend *dlg_backend_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const dlg_backend backend = {sizeof backend,  DLG_ABI_MAJOR, DLG_ABI_MINOR, "probe",
                                        DLG_THREAD_SAFE, create,        reshape,       run};
    return &backend;
}
