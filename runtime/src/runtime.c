/* Errors, memory and options. */
#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>

static PER_THREAD char message[768];

const char *dlg_error(void) { return message; }
void dlg_clear_error(void) { message[0] = 0; }

/* An argument may be the last message itself. */
static void word(const char *format, va_list arguments, const char *rest) {
    char text[sizeof message];
    vsnprintf(text, sizeof text, format, arguments);
    strncat(text, rest, sizeof text - strlen(text) - 1);
    strcpy(message, text);
}

int dlg_fail(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    word(format, arguments, "");
    va_end(arguments);
    return status;
}

int dlg_fail_within(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    word(format, arguments, message);
    va_end(arguments);
    return status;
}

static int no_memory(uint64_t bytes) {
    return dlg_fail(DLG_ERROR_MEMORY, "out of memory for %llu bytes; free some, or use smaller inputs",
                    (unsigned long long)bytes);
}

int dlg_allocate(const dlg_host *host, uint64_t bytes, void *result) {
    void *memory = bytes <= SIZE_MAX / 2 ? host->allocate(host, (size_t)bytes) : NULL;
    memcpy(result, &memory, sizeof memory);
    return memory ? DLG_OK : no_memory(bytes);
}

int dlg_zeros(const dlg_host *host, uint64_t count, size_t item_bytes, void *result) {
    void *memory;
    TRY(dlg_allocate(host, count > UINT64_MAX / item_bytes ? UINT64_MAX : count * item_bytes, &memory));
    memset(memory, 0, (size_t)count * item_bytes);
    memcpy(result, &memory, sizeof memory);
    return DLG_OK;
}

static void *allocate(const dlg_host *host, size_t bytes) {
    const dlg_options *options = &((const dlg_runtime *)host)->options;
    return options->allocate(options->context, bytes + !bytes);
}

static void release(const dlg_host *host, void *memory) {
    const dlg_options *options = &((const dlg_runtime *)host)->options;
    if (memory) options->release(options->context, memory);
}

static void parallel(const dlg_host *host, dlg_task task, void *context, int64_t count) {
    const dlg_runtime *runtime = (const dlg_runtime *)host;
    if (count > 1 && runtime->options.parallel)
        runtime->options.parallel(runtime->options.context, task, context, count);
    else if (count < 2 || !dlg_pool_run(runtime->pool, task, context, count))
        for (int64_t index = 0; index < count; index++) task(context, index, 0);
}

static int read_options(const dlg_options *given, dlg_options *options) {
    *options = (dlg_options){0};
    if (given && given->size < sizeof given->size)
        return dlg_fail(DLG_ERROR_USAGE, "dlg_options.size is not set; set it to sizeof(dlg_options)");
    for (size_t at = 0; given && at < given->size; at++) {
        if (at < sizeof *options) ((char *)options)[at] = ((const char *)given)[at];
        else if (((const char *)given)[at])
            return dlg_fail(DLG_ERROR_USAGE, "dlg_options has an option that this runtime lacks; upgrade the runtime");
    }
    if (options->threads < 0 || options->threads > MAX_THREADS || (options->parallel && !options->threads))
        return dlg_fail(DLG_ERROR_USAGE,
                        "threads is %d; give 1 to %d, or 0 for all CPUs with the runtime's own threads",
                        options->threads, MAX_THREADS);
    if (!options->allocate != !options->release || !options->open_file != !options->close_file)
        return dlg_fail(DLG_ERROR_USAGE, "give allocate with release, and open_file with close_file");
    if (options->max_rank > MAX_RANK || options->max_nesting > MAX_NESTING || options->max_arena_bytes >> 60)
        return dlg_fail(DLG_ERROR_USAGE, "max_rank is at most %d, max_nesting %d, and max_arena_bytes under 2^60",
                        MAX_RANK, MAX_NESTING);
    if (!options->max_nodes) options->max_nodes = 1000000;
    if (!options->max_rank) options->max_rank = MAX_RANK;
    if (!options->max_iterations) options->max_iterations = 10000000;
    if (!options->max_nesting) options->max_nesting = 64;
    if (!options->max_arena_bytes) options->max_arena_bytes = (uint64_t)1 << 36;
    dlg_platform_defaults(options);
    return options->allocate ? DLG_OK : dlg_fail(DLG_ERROR_USAGE, "this build has no heap; give dlg_options.allocate");
}

int dlg_runtime_create(const dlg_options *given, dlg_runtime **result) {
    dlg_options options;
    if (!result) return dlg_fail(DLG_ERROR_USAGE, "dlg_runtime_create needs a place for the runtime");
    *result = NULL;
    TRY(read_options(given, &options));
    dlg_runtime *runtime = options.allocate(options.context, sizeof *runtime);
    if (!runtime) return no_memory(sizeof *runtime);
    if ((uintptr_t)runtime % DLG_ALIGNMENT) {
        options.release(options.context, runtime);
        return dlg_fail(DLG_ERROR_USAGE, "dlg_options.allocate must align memory to %d bytes", DLG_ALIGNMENT);
    }
    const dlg_host host = {sizeof host, options.threads, allocate, release, parallel, dlg_fail};
    *runtime = (dlg_runtime){.host = host, .options = options, .users = 1};
    const int status = options.threads > 1 && !options.parallel ? dlg_pool_create(&runtime->host, &runtime->pool) : 0;
    if (status) dlg_runtime_free(runtime);
    else *result = runtime;
    return status;
}

void dlg_runtime_free(dlg_runtime *runtime) {
    if (!runtime || --runtime->users) return;
    dlg_pool_free(&runtime->host, runtime->pool);
    for (Backend *backend = runtime->backends, *next; backend; backend = next)
        next = backend->next, release(&runtime->host, backend);
    release(&runtime->host, runtime);
}
