#if defined(__x86_64__) || defined(EMULATE_AVX512)
#if defined(EMULATE_AVX512)
#include EMULATE_AVX512 /* the tests' header, which maps the intrinsics to SIMDe's */
#define END_TARGET
#else
#include <immintrin.h>
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma"
#include "target.h"
#endif

#define ISA avx512
#define VECTOR_BYTES 64
#define TILE_ROWS 6
#define CODE_TILE_ROWS 6
#define TILE_VECTORS 4
#define PAIRED 0
#define UNSIGNED_CODES 1
#include "../vec.h"

typedef __m512i raw;
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf low) { return _mm512_max_ps(low, x); }
INLINE vf at_most(vf x, vf high) { return _mm512_min_ps(high, x); }
INLINE vf square_root(vf x) { return _mm512_sqrt_ps(x); }
INLINE vi nearest(vf x) { return (vi)_mm512_cvtps_epi32(x); }
INLINE vi pair_products(vi sums, vh a, vh b) { return (vi)_mm512_dpwssd_epi32((raw)sums, (raw)a, (raw)b); }
INLINE vi quad_products(vi sums, vi codes, vi weights) {
    return (vi)_mm512_dpbusd_epi32((raw)sums, (raw)codes, (raw)weights);
}
INLINE vi widen(const void *bytes, int is_signed) {
    const __m128i x = _mm_loadu_si128(bytes);
    return (vi)(is_signed ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
}
INLINE vh widen_half(const void *bytes, int is_signed) {
    const __m256i x = _mm256_loadu_si256(bytes);
    return (vh)(is_signed ? _mm512_cvtepi8_epi16(x) : _mm512_cvtepu8_epi16(x));
}
INLINE void narrow(void *bytes, vi x) { _mm_storeu_si128(bytes, _mm512_cvtepi32_epi8((raw)x)); }
INLINE vi small_products(vi partial, vi weights, vi codes) { return quad_products(partial, weights, codes); }
INLINE vi small_total(vi partial) { return partial; }

#include "../kernels/all.h"
END_TARGET
#endif
