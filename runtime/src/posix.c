/* Memory, files and libraries on a POSIX system. */
#if !defined(DLG_BARE)
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

enum { HUGE_PAGE = 2 << 20 };

/* Huge pages fault less often, and stream faster. */
static void *allocate(void *context, size_t bytes) {
    void *memory;
    const int huge = bytes >= 2 * HUGE_PAGE;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : DLG_ALIGNMENT, bytes)) return NULL;
#if defined(MADV_HUGEPAGE)
    if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

static void release(void *context, void *memory) { free(memory); }

static const char *open_file(void *context, const char *path, const void **data, size_t *bytes) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would wait for ever */
    struct stat facts;
    const char *problem = NULL;
    if (file < 0 || fstat(file, &facts)) problem = strerror(errno);
    else if (!S_ISREG(facts.st_mode)) problem = "it is a folder, pipe or device";
    else if ((uint64_t)facts.st_size > SIZE_MAX) problem = "it is larger than the address space";
    else if (!(*bytes = (size_t)facts.st_size)) *data = NULL;
    else if ((*data = mmap(NULL, *bytes, PROT_READ, MAP_SHARED, file, 0)) == MAP_FAILED) problem = strerror(errno);
    if (file >= 0) close(file);
    return problem;
}

static void close_file(void *context, const void *data, size_t bytes) {
    if (bytes) munmap((void *)data, bytes);
}

void dlg_platform_release_pages(const dlg_options *options, const void *data, size_t bytes) {
    if (options->open_file == open_file) madvise((void *)data, bytes, MADV_DONTNEED);
}

static int usable_cpus(void) {
#if defined(__linux__)
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    const long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online < 1 ? 1 : online > MAX_THREADS ? MAX_THREADS : (int)online;
}

static atomic_int generation = 1;
static void count_fork(void) { generation++; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }
int dlg_platform_generation(void) { return atomic_load_explicit(&generation, memory_order_relaxed); }

void dlg_platform_defaults(dlg_options *options) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (!options->threads) options->threads = usable_cpus();
    if (!options->allocate) options->allocate = allocate, options->release = release;
    if (!options->open_file) options->open_file = open_file, options->close_file = close_file;
}

void dlg_platform_nap(void) { nanosleep(&(struct timespec){0, 20000}, NULL); }

/* A backend is never unloaded: it may have threads, or handlers to run at exit. */
int dlg_platform_find_entry(const char *library, dlg_entry *entry) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return dlg_fail(DLG_ERROR_BACKEND, "cannot load a backend (%.300s); `delegate config` lists their libraries",
                        dlerror());
    void *symbol = dlsym(handle, "dlg_backend_entry");
    memcpy(entry, &symbol, sizeof symbol);
    if (symbol) return DLG_OK;
    dlclose(handle);
    return dlg_fail(DLG_ERROR_BACKEND,
                    "%.200s is no backend, since it does not export dlg_backend_entry; "
                    "`delegate config` lists their libraries",
                    library);
}
#else
typedef int nothing_else; /* C forbids an empty file */
#endif
