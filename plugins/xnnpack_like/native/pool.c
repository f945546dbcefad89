/* Threads claim tasks from one counter, spin briefly between calls, and then sleep. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "engine.h"

/* Some hundreds of microseconds: longer than the gaps inside a run, short enough that an idle session is idle. */
enum { SPINS_BEFORE_YIELD = 1 << 12, SPINS_BEFORE_SLEEP = SPINS_BEFORE_YIELD + 512 };

struct Pool {
    _Alignas(64) _Atomic i64 unclaimed;
    _Alignas(64) _Atomic i64 unfinished;
    /* The call. It changes only while `unfinished` is 0, so whoever has claimed a task may read it. */
    _Alignas(64) Kernel kernel;
    const void *args;
    i64 count, scratch_bytes;
    Worker first;
    atomic_int sleepers, stopping, numbered;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int started;
    pthread_t threads[];
};

static void relax(int spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int drain(Pool *pool, int thread) {
    int worked = 0;
    for (i64 left = atomic_load(&pool->unclaimed); left > 0;) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        const Worker worker = {pool->first.scratch + thread * pool->scratch_bytes, pool->first.fault};
        pool->kernel(pool->args, pool->count - left, &worker);
        atomic_fetch_sub(&pool->unfinished, 1);
        worked = 1;
        left = atomic_load(&pool->unclaimed);
    }
    return worked;
}

static void *serve(void *argument) {
    Pool *pool = argument;
    const int thread = atomic_fetch_add(&pool->numbered, 1) + 1;
    for (int spins = 0; !atomic_load(&pool->stopping); relax(spins++)) {
        if (drain(pool, thread)) spins = 0;
        if (spins < SPINS_BEFORE_SLEEP) continue;
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleepers, 1);
        if (atomic_load(&pool->unclaimed) <= 0 && !atomic_load(&pool->stopping))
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
    Pool *pool = aligned_alloc(64, (sizeof(Pool) + sizeof(pthread_t) * (size_t)threads + 63) / 64 * 64);
    if (!pool) return NULL;
    *pool = (Pool){.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    sigset_t all, before; /* signals are for the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->started < threads - 1 && pthread_create(&pool->threads[pool->started], NULL, serve, pool) == 0)
        pool->started++; /* if the system refuses some, fewer threads give the same results */
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->stopping, 1);
    wake_all(pool);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->threads[i], NULL);
    free(pool);
}

void pool_run(Pool *pool, Kernel kernel, const void *args, i64 count, Worker first, i64 scratch_bytes) {
    pool->kernel = kernel, pool->args = args, pool->count = count;
    pool->first = first, pool->scratch_bytes = scratch_bytes;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleepers)) wake_all(pool);
    drain(pool, 0);
    for (int spins = 0; atomic_load(&pool->unfinished); spins += spins <= SPINS_BEFORE_YIELD) relax(spins);
}
