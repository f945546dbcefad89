/* Stands in for the backend's entry. It has the same table, but adds each kernel that runs, and each plan's
 * workspace and instruction set, to the file that $TRACE_FILE names, if any. With -DPLAIN_LIBRARY, it is a library in
 * front of that one. */
#include <stdio.h>
#include <stdlib.h>

#undef dlg_backend_entry
#include "delegate_backend.h"

#if defined(PLAIN_LIBRARY)
#include <dlfcn.h>
#define traced_entry dlg_backend_entry
static dlg_entry plain_entry(void) { return (dlg_entry)dlsym(dlopen(PLAIN_LIBRARY, RTLD_NOW), "dlg_backend_entry"); }
#define xnnpack_like_isa ((const char *(*)(void))dlsym(dlopen(PLAIN_LIBRARY, RTLD_NOW), "xnnpack_like_isa"))
#else
static dlg_entry plain_entry(void) { return dlg_backend_entry; }
const char *xnnpack_like_isa(void);
#endif

static const dlg_backend *plain;

static void note(const char *what, const char *value) {
    const char *path = getenv("TRACE_FILE");
    if (!path) return;
    FILE *file = fopen(path, "a");
    if (!file || fprintf(file, "%s %s\n", what, value) < 0 || fclose(file)) abort();
}

static void note_kernel(const dlg_call *call, const char *node, const char *op, const char *kernel) {
    note("kernel", kernel);
}

static int reshape(void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace_bytes) {
    const int status = plain->reshape(executable, shapes, plan, workspace_bytes);
    char number[24];
    snprintf(number, sizeof number, "%zu", *workspace_bytes);
    note("workspace", number);
    note("isa", xnnpack_like_isa());
    return status;
}

static int run(void *executable, const dlg_call *call) {
    dlg_call marked = *call;
    marked.mark = note_kernel;
    return plain->run(executable, &marked);
}

const dlg_backend *traced_entry(uint32_t abi_major, uint32_t abi_minor) {
    static dlg_backend table;
    table = *(plain = plain_entry()(abi_major, abi_minor));
    table.reshape = reshape, table.run = run;
    return &table;
}
