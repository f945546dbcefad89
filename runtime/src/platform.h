/* What the runtime needs of an operating system. posix.c gives it; with DLG_BARE, bare.c does without. */
#pragma once
#include <stdatomic.h>

#include "delegate.h"

#if defined(DLG_BARE)
#define PER_THREAD
#else
#define PER_THREAD _Thread_local
#endif

/* Fills in the options that were left at zero, `parallel` aside, as far as the platform can. */
void dlg_platform_defaults(dlg_options *options);
/* Lets the system take back the pages of a file that the default open_file gave. They are read again if needed. */
void dlg_platform_release_pages(const dlg_options *options, const void *data, size_t bytes);
int dlg_platform_find_entry(const char *library, dlg_entry *entry);
/* Above 0, and different in a forked child, which has none of its parent's threads. */
int dlg_platform_generation(void);
void dlg_platform_nap(void);

typedef struct Pool Pool;
int dlg_pool_create(const dlg_host *host, Pool **pool);
void dlg_pool_free(const dlg_host *host, Pool *pool);
/* Returns 0, having done nothing, if the pool is NULL or is busy with another caller. */
int dlg_pool_run(Pool *pool, dlg_task task, void *context, int64_t count);

/* A lock holds the generation that took it, so one that another thread held at a fork is free in the child. */
typedef atomic_int Lock;

static inline int try_lock(Lock *lock) {
    const int now = dlg_platform_generation();
    return atomic_exchange(lock, now) != now;
}

static inline void take_lock(Lock *lock) {
    while (!try_lock(lock)) dlg_platform_nap();
}

static inline void drop_lock(Lock *lock) { atomic_store(lock, 0); }
