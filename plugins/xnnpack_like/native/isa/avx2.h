/* What the two 256-bit paths share: all but their integer products. */
#if defined(EMULATE_AVX512)
#include EMULATE_AVX512 /* see avx512.h */
#define END_TARGET
#else
#include <immintrin.h>
#define TARGET "avx2,fma,f16c" EXTENSIONS /* every CPU with the first two has the third */
#include "target.h"
#define FLOAT16_LOADS 1
#endif

#define VECTOR_BYTES 32
#define TILE_ROWS 6
#define TILE_VECTORS 2
#include "../vec.h"

typedef __m256i raw;
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf low) { return _mm256_max_ps(low, x); }
INLINE vf at_most(vf x, vf high) { return _mm256_min_ps(high, x); }
INLINE vf square_root(vf x) { return _mm256_sqrt_ps(x); }
INLINE vi nearest(vf x) { return (vi)_mm256_cvtps_epi32(x); }
INLINE vi widen(const void *bytes, int is_signed) {
    const __m128i x = _mm_loadl_epi64(bytes);
    return (vi)(is_signed ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
}
INLINE vh widen_half(const void *bytes, int is_signed) {
    const __m128i x = _mm_loadu_si128(bytes);
    return (vh)(is_signed ? _mm256_cvtepi8_epi16(x) : _mm256_cvtepu8_epi16(x));
}
INLINE vi widen_words(const void *p) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
#if FLOAT16_LOADS
INLINE vf widen_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
#endif
INLINE void narrow(void *bytes, vi x) {
    const raw low = _mm256_shuffle_epi8((raw)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(bytes, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
