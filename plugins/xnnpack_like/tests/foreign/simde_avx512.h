/* AVX-512 and AVX-VNNI on any CPU. SIMDe 0.7 lacks some 512-bit conversions, which are put together from its narrower
 * ones. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <math.h>
#include <simde/x86/avx512.h>

#define FROM_HALVES(low, high) simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1)
#define HALF(x, i) simde_mm512_extracti64x4_epi64(x, i)
#define WIDEN_128(f, x) FROM_HALVES(f(x), f(simde_mm_srli_si128(x, 8)))

#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) WIDEN_128(simde_mm256_cvtepi8_epi32, x)
#endif
#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(x) WIDEN_128(simde_mm256_cvtepu8_epi32, x)
#endif
#ifndef _mm512_cvtepu8_epi16
#define _mm512_cvtepu8_epi16(x)                                            \
    FROM_HALVES(simde_mm256_cvtepu8_epi16(simde_mm256_castsi256_si128(x)), \
                simde_mm256_cvtepu8_epi16(simde_mm256_extracti128_si256(x, 1)))
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x)                                            \
    FROM_HALVES(simde_mm256_cvtepu16_epi32(simde_mm256_castsi256_si128(x)), \
                simde_mm256_cvtepu16_epi32(simde_mm256_extracti128_si256(x, 1)))
#endif
typedef int32_t sixteen_words __attribute__((vector_size(64)));
#ifndef _mm512_cvtepi32_epi8
typedef int8_t sixteen_bytes __attribute__((vector_size(16)));
#define _mm512_cvtepi32_epi8(x) ((simde__m128i) __builtin_convertvector((sixteen_words)(x), sixteen_bytes))
#endif

/* SIMDe rounds the product and the sum separately unless the CPU has FMA; the instruction rounds once. */
static inline simde__m512 exact_fmadd(simde__m512 a, simde__m512 b, simde__m512 c) {
    for (int i = 0; i < 16; i++) a[i] = (float)((double)a[i] * b[i] + c[i]);
    return a;
}
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps exact_fmadd

/* SIMDe casts what does not fit, which is undefined; the instruction gives the lowest integer. */
static inline simde__m512i exact_cvtps(simde__m512 x) {
    sixteen_words words;
    for (int i = 0; i < 16; i++) words[i] = fabsf(x[i]) < 0x1p31f ? (int32_t)nearbyintf(x[i]) : INT32_MIN;
    return (simde__m512i)words;
}
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32 exact_cvtps

/* The same two on 256 bits, and AVX-VNNI's names for the dot products. */
#define TWICE(x) FROM_HALVES((simde__m256i)(x), (simde__m256i)(x))
#undef _mm256_fmadd_ps
#define _mm256_fmadd_ps(a, b, c) \
    (simde__m256)                \
        HALF((simde__m512i)exact_fmadd((simde__m512)TWICE(a), (simde__m512)TWICE(b), (simde__m512)TWICE(c)), 0)
#undef _mm256_cvtps_epi32
#define _mm256_cvtps_epi32(x) HALF(exact_cvtps((simde__m512)TWICE(x)), 0)
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

/* SIMDe 0.7's aliases of these are wrong or missing. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_permutexvar_epi32
#define _mm512_permutexvar_epi32 simde_mm512_permutexvar_epi32
