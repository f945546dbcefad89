/* The host's side of the backend ABI. */
#include "runtime.h"

Backend *dlg_backend_named(const dlg_runtime *runtime, const char *name) {
    Backend *backend = runtime->backends;
    while (backend && strcmp(backend->table.name, name)) backend = backend->next;
    return backend;
}

static int check_table(const dlg_backend *given) {
    if (!given)
        return dlg_fail(DLG_ERROR_BACKEND,
                        "the backend needs a newer ABI than this runtime's %d.%d; upgrade the runtime", DLG_ABI_MAJOR,
                        DLG_ABI_MINOR);
    if (DLG_HAS(given, abi_minor) && given->abi_major != DLG_ABI_MAJOR)
        return dlg_fail(DLG_ERROR_BACKEND,
                        "the backend was built for ABI version %u.%u, and this runtime has %d.%d; %s",
                        (unsigned)given->abi_major, (unsigned)given->abi_minor, DLG_ABI_MAJOR, DLG_ABI_MINOR,
                        given->abi_major > DLG_ABI_MAJOR ? "upgrade the runtime" : "upgrade the backend");
    if (!DLG_HAS(given, run) || !given->name || !given->create || !given->reshape || !given->run)
        return dlg_fail(DLG_ERROR_BACKEND,
                        "the backend's table lacks its size, name, create, reshape or run; fill them");
    return DLG_OK;
}

/* A backend that is not thread-safe may drive one device, so all runtimes share its lock. */
static Lock *shared_lock(const dlg_backend *given) {
    enum { COUNT = 64 }; /* any further ones share the last */
    static const dlg_backend *_Atomic owners[COUNT];
    static Lock locks[COUNT];
    int i = 0;
    for (const dlg_backend *owner = NULL; i < COUNT - 1; i++, owner = NULL)
        if (atomic_compare_exchange_strong(owners + i, &owner, given) || owner == given) break;
    return locks + i;
}

static int add(dlg_runtime *runtime, const dlg_backend *given) {
    Backend *backend = dlg_backend_named(runtime, given->name);
    if (backend && backend->given == given) return DLG_OK;
    if (backend) return dlg_fail(DLG_ERROR_BACKEND, "two backends are called %.80s; add only one", given->name);
    TRY(dlg_zeros(&runtime->host, 1, sizeof *backend, &backend));
    memcpy(&backend->table, given, given->size < sizeof *given ? given->size : sizeof *given);
    backend->host = &runtime->host, backend->given = given, backend->next = runtime->backends;
    backend->lock = backend->table.flags & DLG_THREAD_SAFE ? &backend->own_lock : shared_lock(given);
    runtime->backends = backend;
    return DLG_OK;
}

int dlg_runtime_add_backend(dlg_runtime *runtime, dlg_entry entry) {
    if (!runtime || !entry) return dlg_fail(DLG_ERROR_USAGE, "dlg_runtime_add_backend needs a runtime and an entry");
    const dlg_backend *given = entry(DLG_ABI_MAJOR, DLG_ABI_MINOR);
    TRY(check_table(given));
    take_lock(&runtime->adding);
    const int status = add(runtime, given);
    drop_lock(&runtime->adding);
    return status;
}

int dlg_runtime_load_backend(dlg_runtime *runtime, const char *library) {
    dlg_entry entry;
    if (!runtime || !library || !*library)
        return dlg_fail(DLG_ERROR_USAGE, "dlg_runtime_load_backend needs a runtime and a library's path");
    TRY(dlg_platform_find_entry(library, &entry));
    const int status = dlg_runtime_add_backend(runtime, entry);
    return status ? dlg_fail_within(status, "%.200s: ", library) : DLG_OK;
}

static void enter(Backend *backend, int locks) {
    if (locks) take_lock(backend->lock);
    dlg_clear_error();
}

static int leave(Backend *backend, int locks, int status) {
    if (locks) drop_lock(backend->lock);
    if (!status) return DLG_OK;
    if (!*dlg_error()) dlg_fail(status, "the backend %.80s failed with status %d", backend->table.name, status);
    return status > DLG_OK && status <= DLG_ERROR_USAGE ? status : DLG_ERROR_BACKEND;
}

static int runs_in_turn(const Backend *backend) { return !(backend->table.flags & DLG_THREAD_SAFE); }

int dlg_backend_create(Backend *backend, const dlg_step *step, void **executable, size_t *state_bytes) {
    *executable = NULL, *state_bytes = 0;
    enter(backend, 1);
    return leave(backend, 1, backend->table.create(step, executable, state_bytes));
}

int dlg_backend_reshape(Backend *backend, void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace) {
    *plan = NULL, *workspace = 0;
    enter(backend, 1);
    return leave(backend, 1, backend->table.reshape(executable, shapes, plan, workspace));
}

int dlg_backend_run(Backend *backend, void *executable, const dlg_call *call) {
    enter(backend, runs_in_turn(backend));
    const int given = backend->table.run(executable, call), status = leave(backend, runs_in_turn(backend), given);
    return given == DLG_REFUSED ? given : status;
}

int dlg_backend_reset(Backend *backend, void *executable, void *state, size_t state_bytes) {
    if (!state_bytes) return DLG_OK;
    memset(state, 0, state_bytes);
    if (!backend->table.reset) return DLG_OK;
    enter(backend, runs_in_turn(backend));
    return leave(backend, runs_in_turn(backend), backend->table.reset(executable, state));
}

void dlg_backend_forget(Backend *backend, void *executable, void *plan) {
    if (!backend->table.forget) {
        backend->host->release(backend->host, plan);
        return;
    }
    take_lock(backend->lock);
    backend->table.forget(executable, plan);
    drop_lock(backend->lock);
}

void dlg_backend_destroy(Backend *backend, void *executable) {
    take_lock(backend->lock);
    if (backend->table.destroy) backend->table.destroy(executable);
    else backend->host->release(backend->host, executable);
    drop_lock(backend->lock);
}
