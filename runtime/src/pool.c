/* Each thread does its own share of a call's tasks, which keeps its data in its cache from call to call, and then
 * helps with the others'. Threads start at the first call, spin briefly between calls, and then sleep. */
#if !defined(DLG_BARE)
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "runtime.h"

/* Some hundreds of microseconds: longer than the gaps inside a run, short enough that an idle session is idle. */
enum { SPINS_BEFORE_YIELD = 1 << 12, SPINS_BEFORE_SLEEP = SPINS_BEFORE_YIELD + 512 };

typedef struct {
    _Alignas(64) _Atomic int64_t unclaimed;
    int64_t end; /* of its tasks; like the call, it may be read after a claim */
    pthread_t thread;
} Share;

struct Pool {
    _Alignas(64) _Atomic int64_t unfinished;
    /* The call. It changes only while `unfinished` is 0, so whoever has claimed a task may read it. */
    _Alignas(64) dlg_task task;
    void *context;
    atomic_uint calls;
    _Alignas(64) atomic_int sleepers, stopping, numbered;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    atomic_int threads; /* with the caller's, whose share is the first */
    _Alignas(64) Lock busy;
    int wanted, generation; /* the generation that started the threads, or 0 */
    Share shares[];
};

static void relax(int spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__) && defined(__GNUC__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) && defined(__GNUC__)
    __asm__ volatile("isb");
#endif
}

static void drain(Pool *pool, int thread) {
    for (int i = 0, threads = atomic_load(&pool->threads); i < threads; i++) {
        Share *share = pool->shares + (thread + i) % threads;
        int64_t done = 0;
        for (int64_t left = atomic_load(&share->unclaimed); left > 0;) {
            if (!atomic_compare_exchange_weak(&share->unclaimed, &left, left - 1)) continue;
            pool->task(pool->context, share->end - left, thread);
            done++, left = atomic_load(&share->unclaimed);
        }
        if (done) atomic_fetch_sub(&pool->unfinished, done);
    }
}

static void *serve(void *argument) {
    Pool *pool = argument;
    const int thread = atomic_fetch_add(&pool->numbered, 1) + 1;
    unsigned seen = 0;
    for (int spins = 0; !atomic_load(&pool->stopping); relax(spins++)) {
        const unsigned calls = atomic_load(&pool->calls);
        if (calls != seen) seen = calls, spins = 0, drain(pool, thread);
        if (spins < SPINS_BEFORE_SLEEP) continue;
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleepers, 1);
        if (atomic_load(&pool->calls) == seen && !atomic_load(&pool->stopping))
            pthread_cond_wait(&pool->wake, &pool->mutex);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->mutex);
        spins = 0;
    }
    return NULL;
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

/* In a forked child, this also overwrites whatever the parent's threads were in the middle of. */
static void start(Pool *pool) {
    pool->generation = dlg_platform_generation();
    pool->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER, pool->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    atomic_store(&pool->calls, 0), atomic_store(&pool->sleepers, 0), atomic_store(&pool->stopping, 0);
    atomic_store(&pool->numbered, 0), atomic_store(&pool->threads, 1);
    for (int i = 0; i < pool->wanted; i++) pool->shares[i].unclaimed = 0;
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->threads < pool->wanted && !pthread_create(&pool->shares[pool->threads].thread, NULL, serve, pool))
        pool->threads++; /* if the system refuses some, fewer threads give the same results */
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int dlg_pool_create(const dlg_host *host, Pool **pool) {
    TRY(dlg_zeros(host, 1, sizeof(Pool) + sizeof(Share) * (size_t)host->threads, pool));
    (*pool)->wanted = host->threads;
    return DLG_OK;
}

void dlg_pool_free(const dlg_host *host, Pool *pool) {
    if (pool && pool->generation == dlg_platform_generation()) {
        atomic_store(&pool->stopping, 1);
        wake_all(pool);
        for (int i = 1; i < pool->threads; i++) pthread_join(pool->shares[i].thread, NULL);
    }
    host->release(host, pool);
}

int dlg_pool_run(Pool *pool, dlg_task task, void *context, int64_t count) {
    if (!pool || !try_lock(&pool->busy)) return 0;
    if (pool->generation != dlg_platform_generation()) start(pool);
    pool->task = task, pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int64_t i = 0, first = 0, threads = pool->threads; i < threads; i++) {
        const int64_t end = (count * (i + 1) + threads - 1) / threads;
        pool->shares[i].end = end;
        atomic_store_explicit(&pool->shares[i].unclaimed, end - first, memory_order_release);
        first = end;
    }
    atomic_fetch_add(&pool->calls, 1);
    if (atomic_load(&pool->sleepers)) wake_all(pool);
    drain(pool, 0);
    for (int spins = 0; atomic_load(&pool->unfinished); spins += spins <= SPINS_BEFORE_YIELD) relax(spins);
    drop_lock(&pool->busy);
    return 1;
}
#else
typedef int nothing_else; /* C forbids an empty file */
#endif
