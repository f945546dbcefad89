/* No operating system: one thread, linked backends, files in memory, and the allocator in dlg_options. */
#if defined(DLG_BARE)
#include "runtime.h"

void dlg_platform_defaults(dlg_options *options) { options->threads += !options->threads; }
void dlg_platform_release_pages(const dlg_options *options, const void *data, size_t bytes) {}
int dlg_platform_generation(void) { return 1; }
void dlg_platform_nap(void) {}

int dlg_platform_find_entry(const char *library, dlg_entry *entry) {
    return dlg_fail(DLG_ERROR_USAGE,
                    "this build loads no libraries; link the backend, and use dlg_runtime_add_backend");
}

int dlg_pool_create(const dlg_host *host, Pool **pool) {
    return dlg_fail(DLG_ERROR_USAGE, "this build starts no threads; set threads to 1, or give dlg_options.parallel");
}

void dlg_pool_free(const dlg_host *host, Pool *pool) {}
int dlg_pool_run(Pool *pool, dlg_task task, void *context, int64_t count) { return 0; }
#else
typedef int nothing_else; /* C forbids an empty file */
#endif
