#include "engine.h"

#include <string.h>
#include <time.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Isa isa_portable, isa_avx2, isa_avx512bw, isa_avx512, isa_neon;

int available_isas(const Isa **found) {
    int count = 0;
#if defined(EMULATE_AVX512)
    found[count++] = &isa_avx512, found[count++] = &isa_avx512bw;
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("bmi2")) {
        if (__builtin_cpu_supports("avx512vnni")) found[count++] = &isa_avx512;
        found[count++] = &isa_avx512bw;
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found[count++] = &isa_avx2;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &isa_neon;
#elif defined(__aarch64__) && defined(__APPLE__)
    found[count++] = &isa_neon;
#endif
    found[count++] = &isa_portable;
    return count;
}

const char *engine_layout(void) {
#define P(name) " p:" #name
#define I(name) " i:" #name
#define F(name) " f:" #name
#define A(name) " a:" #name
#define LIST(name, FIELDS) "\"" #name "\": \"" FIELDS(P, I, F, A) "\", "
#define KERNEL(name, list) " " #name ":" #list
#define NAME(name) " " #name
    return "{" ARGUMENT_LISTS(LIST) "\"kernels\": \"" KERNELS(KERNEL) "\", \"types\": \"" TYPES(NAME)
           "\", \"ops\": \"" UNARY_OPS(NAME) OTHER_OPS(NAME) "\"}";
}

static i64 now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (i64)time.tv_sec * 1000000000 + time.tv_nsec;
}

void engine_run(const Code *code, char *const *bases, Pool *pool, Worker worker, i64 *stamps) {
    const i64 start = stamps ? now_ns() : 0;
    const i64 *at = code->code;
    for (i64 call = 0; at < code->code + code->words; call++, at += 4 + at[2]) {
        i64 args[MAX_WORDS];
        memcpy(args, at + 4, 8 * (size_t)at[2]);
        for (uint64_t pointers = (uint64_t)at[3]; pointers; pointers &= pointers - 1) {
            i64 *word = args + __builtin_ctzll(pointers), base = *word >> 40;
            char *address = base < code->moving ? bases[base] : code->constants[base - code->moving];
            *word = (i64)(intptr_t)address + (*word & (((i64)1 << 40) - 1));
        }
        const Kernel kernel = code->isa->kernels[at[0]];
        if (pool && at[1] > 1)
            pool_run(pool, kernel, args, at[1], worker, code->scratch_bytes);
        else
            for (i64 task = 0; task < at[1]; task++) kernel(args, task, &worker);
        if (stamps) stamps[call] = now_ns() - start;
        if (atomic_load_explicit(&worker.fault->raised, memory_order_relaxed)) {
            worker.fault->call = call;
            return;
        }
    }
}
