/* Which instruction set a session uses. */
#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "../kernels.h"
#include "built.h"
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

extern const Isa xnnpack_like_portable, xnnpack_like_avx2, xnnpack_like_avx512bw, xnnpack_like_avx512,
    xnnpack_like_neon;
extern const Isa xnnpack_like_avxvnni, xnnpack_like_i8mm, xnnpack_like_zen;

#if WITH_AVXVNNI && !defined(EMULATE_AVX512)
/* Clang's __builtin_cpu_supports learned the name years after the instructions. A hypervisor makes CPUID slow, so
 * it is asked once. */
static int has_avxvnni(void) {
    static atomic_int known = -1;
    unsigned a, b, c, d;
    if (known < 0) known = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
    return known;
}
#endif

#if WITH_I8MM
static inline int has_i8mm(void) {
#if defined(__linux__)
    /* HWCAP2_I8MM, which older headers lack. */
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP && getauxval(AT_HWCAP2) & 1 << 13;
#elif defined(__APPLE__)
    int has = 0;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &(size_t){sizeof has}, NULL, 0) && has;
#else
    return 0;
#endif
}
#endif

/* Those that this CPU has, best first. Returns their number. */
static int available_isas(const Isa **found) {
    int count = 0;
#if WITH_I8MM
    if (has_i8mm()) found[count++] = &xnnpack_like_i8mm;
#endif
#if defined(EMULATE_AVX512)
    found[count++] = &xnnpack_like_zen;
    found[count++] = &xnnpack_like_avx512, found[count++] = &xnnpack_like_avx512bw;
#if WITH_AVXVNNI
    found[count++] = &xnnpack_like_avxvnni;
#endif
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("bmi2")) {
        if (__builtin_cpu_supports("avx512vnni"))
            found[count++] = &xnnpack_like_zen, found[count++] = &xnnpack_like_avx512;
        found[count++] = &xnnpack_like_avx512bw;
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if WITH_AVXVNNI
        if (has_avxvnni()) found[count++] = &xnnpack_like_avxvnni;
#endif
        found[count++] = &xnnpack_like_avx2;
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &xnnpack_like_neon;
#elif defined(__aarch64__) && defined(__APPLE__)
    found[count++] = &xnnpack_like_neon;
#endif
    found[count++] = &xnnpack_like_portable;
    return count;
}

/* -1 for a name that is none of ours. Case, and spaces around it, do not count. */
static int level_of(const char *name) {
    static const struct {
        const char *name;
        int level;
    } LEVELS[] = {{"portable", 0}, {"neon", 1},     {"avx2", 1},   {"i8mm", 2},
                  {"avxvnni", 2},  {"avx512bw", 3}, {"avx512", 4}, {"zen", 5}};
    while (isspace((unsigned char)*name)) name++;
    size_t length = strlen(name);
    while (length && isspace((unsigned char)name[length - 1])) length--;
#if defined(__x86_64__)
    if (!length && __builtin_cpu_is("amd")) return level_of("zen"); /* elsewhere it runs too, but more slowly */
#endif
    if (!length) return level_of("avx512");
    for (size_t i = 0; i < sizeof LEVELS / sizeof *LEVELS; i++)
        if (strlen(LEVELS[i].name) == length && !strncasecmp(LEVELS[i].name, name, length)) return LEVELS[i].level;
    return -1;
}

const Isa *xnnpack_like_choose(void) {
    const Isa *found[MAX_ISAS];
    const char *cap = getenv(ISA_VARIABLE);
    for (int i = 0, count = available_isas(found); i < count; i++)
        if (level_of(found[i]->name) <= level_of(cap ? cap : "")) return found[i];
    return NULL;
}

int xnnpack_like_has_bfloat_products(const Isa *isa) {
#if defined(__x86_64__) && !defined(EMULATE_AVX512)
    return (isa == &xnnpack_like_avx512 || isa == &xnnpack_like_zen) && __builtin_cpu_supports("avx512bf16");
#else
    return 0;
#endif
}

/* These two are for tests and benchmarks. */
DLG_EXPORT const char *xnnpack_like_isa(void) { return xnnpack_like_choose() ? xnnpack_like_choose()->name : NULL; }
DLG_EXPORT double xnnpack_like_peak(int codes, i64 rounds) {
    return xnnpack_like_choose() ? xnnpack_like_choose()->peak(codes, rounds) : 0;
}
