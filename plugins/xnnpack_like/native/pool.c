/* Each thread does its own share of a call's tasks, which keeps its data in its cache from call to call, and then
 * helps with the others'. Threads spin briefly between calls, and then sleep. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "engine.h"

/* Some hundreds of microseconds: longer than the gaps inside a run, short enough that an idle session is idle. */
enum { SPINS_BEFORE_YIELD = 1 << 12, SPINS_BEFORE_SLEEP = SPINS_BEFORE_YIELD + 512 };

typedef struct {
    _Alignas(64) _Atomic i64 unclaimed;
    i64 end; /* of its tasks; like the call, it may be read after a claim */
    pthread_t thread;
} Share;

struct Pool {
    _Alignas(64) _Atomic i64 unfinished;
    /* The call. It changes only while `unfinished` is 0, so whoever has claimed a task may read it. */
    _Alignas(64) Kernel kernel;
    const void *args;
    i64 scratch_bytes;
    Worker first;
    atomic_uint calls;
    _Alignas(64) atomic_int sleepers, stopping, numbered;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    atomic_int threads; /* with the caller's, whose share is the first */
    Share shares[];
};

static void relax(int spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void drain(Pool *pool, int thread) {
    for (int i = 0, threads = atomic_load(&pool->threads); i < threads; i++) {
        Share *share = pool->shares + (thread + i) % threads;
        i64 done = 0;
        for (i64 left = atomic_load(&share->unclaimed); left > 0;) {
            if (!atomic_compare_exchange_weak(&share->unclaimed, &left, left - 1)) continue;
            const Worker worker = {pool->first.scratch + thread * pool->scratch_bytes, pool->first.fault};
            pool->kernel(pool->args, share->end - left, &worker);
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

Pool *pool_create(int threads) {
    Pool *pool = aligned_alloc(64, sizeof(Pool) + sizeof(Share) * (size_t)threads);
    if (!pool) return NULL;
    *pool = (Pool){.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER, .threads = 1};
    for (int i = 0; i < threads; i++) atomic_init(&pool->shares[i].unclaimed, 0);
    sigset_t all, before; /* signals are for the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->threads < threads && pthread_create(&pool->shares[pool->threads].thread, NULL, serve, pool) == 0)
        pool->threads++; /* if the system refuses some, fewer threads give the same results */
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->stopping, 1);
    wake_all(pool);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->shares[i].thread, NULL);
    free(pool);
}

void pool_run(Pool *pool, Kernel kernel, const void *args, i64 count, Worker first, i64 scratch_bytes) {
    pool->kernel = kernel, pool->args = args;
    pool->first = first, pool->scratch_bytes = scratch_bytes;
    atomic_store(&pool->unfinished, count);
    for (i64 i = 0, start = 0, threads = pool->threads; i < threads; i++) {
        const i64 end = (count * (i + 1) + threads - 1) / threads;
        pool->shares[i].end = end;
        atomic_store_explicit(&pool->shares[i].unclaimed, end - start, memory_order_release);
        start = end;
    }
    atomic_fetch_add(&pool->calls, 1);
    if (atomic_load(&pool->sleepers)) wake_all(pool);
    drain(pool, 0);
    for (int spins = 0; atomic_load(&pool->unfinished); spins += spins <= SPINS_BEFORE_YIELD) relax(spins);
}
