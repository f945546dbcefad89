/* The runtime object and its backends: the part that Python's sessions use too. */
#pragma once
#include "delegate.h"
#include "platform.h"

enum { MAX_THREADS = 1024, MAX_RANK = 64, MAX_NESTING = 256 };

#define TRY(call)                    \
    do {                             \
        const int status_ = (call);  \
        if (status_) return status_; \
    } while (0)

int dlg_fail(int status, const char *format, ...) DLG_PRINTF(2);
/* Puts more words before those of the last failure. */
int dlg_fail_within(int status, const char *format, ...) DLG_PRINTF(2);

/* `result` is the address of any pointer. */
int dlg_allocate(const dlg_host *host, uint64_t bytes, void *result);
int dlg_zeros(const dlg_host *host, uint64_t count, size_t item_bytes, void *result);

typedef struct Backend {
    struct Backend *next;
    const dlg_host *host;
    const dlg_backend *given;
    dlg_backend table; /* whole, whatever the size of that one */
    Lock *lock, own_lock;
} Backend;

struct dlg_runtime {
    dlg_host host; /* first, so that its functions find the runtime */
    dlg_options options;
    Pool *pool;
    Backend *_Atomic backends;
    Lock adding;
    atomic_int users;
};

Backend *dlg_backend_named(const dlg_runtime *runtime, const char *name);
/* The table's entries, with their locks and defaults. */
int dlg_backend_create(Backend *backend, const dlg_step *step, void **executable, size_t *state_bytes);
int dlg_backend_reshape(Backend *backend, void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace);
int dlg_backend_run(Backend *backend, void *executable, const dlg_call *call);
int dlg_backend_reset(Backend *backend, void *executable, void *state, size_t state_bytes);
void dlg_backend_forget(Backend *backend, void *executable, void *plan);
void dlg_backend_destroy(Backend *backend, void *executable);
void dlg_clear_error(void);
