/* What the two AVX-512 paths share: all but their integer products. */
#if defined(EMULATE_AVX512)
#include EMULATE_AVX512 /* the tests' header, which maps the intrinsics to SIMDe's */
#define END_TARGET
#else
#include <immintrin.h>
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi2" EXTENSIONS
#include "target.h"
#define FLOAT16_LOADS 1
#endif

#define VECTOR_BYTES 64
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define PACKS 1
#if !defined(COMPACT) /* sanitizers do not see through masks */
#define MASKED_TAILS 1
#endif
#include "../vec.h"

typedef __m512i raw;
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf low) { return _mm512_max_ps(low, x); }
INLINE vf at_most(vf x, vf high) { return _mm512_min_ps(high, x); }
INLINE vf square_root(vf x) { return _mm512_sqrt_ps(x); }
INLINE vi nearest(vf x) { return (vi)_mm512_cvtps_epi32(x); }
INLINE vi zip_bytes(vi a, vi b, int high) {
    return (vi)(high ? _mm512_unpackhi_epi8((raw)a, (raw)b) : _mm512_unpacklo_epi8((raw)a, (raw)b));
}
INLINE vi zip_pairs(vi a, vi b, int high) {
    return (vi)(high ? _mm512_unpackhi_epi16((raw)a, (raw)b) : _mm512_unpacklo_epi16((raw)a, (raw)b));
}
INLINE vi pack_bytes(const vi x[4], int16_t zero, int8_t least) {
    const raw low = _mm512_adds_epi16(_mm512_packs_epi32((raw)x[0], (raw)x[1]), _mm512_set1_epi16(zero));
    const raw high = _mm512_adds_epi16(_mm512_packs_epi32((raw)x[2], (raw)x[3]), _mm512_set1_epi16(zero));
    return (vi)_mm512_max_epi8(_mm512_packs_epi16(low, high), _mm512_set1_epi8(least));
}
INLINE vi in_order(vi packed) {
    return (vi)_mm512_permutexvar_epi32((raw)(vi){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, (raw)packed);
}
#define FLOAT_TABLES 1
INLINE vf entries_at(const float table[16], vi x) { /* by each lane's low four bits */
    return (vf)_mm512_permutexvar_epi32((raw)x, (raw)load(table));
}
#define NIBBLE_TABLE 1
INLINE vf signed_nibbles(vi x) { /* each lane's low four bits, less 8 */
    return (vf)_mm512_permutexvar_epi32((raw)x, (raw)to_float(lane_numbers() - 8));
}
/* Permuting bytes would need VBMI, so this fetches the pair that holds each entry. */
INLINE vuh entries_of(const uint8_t table[256], vuh index) {
    const raw pair = (raw)(index >> 1);
    const raw low = _mm512_permutex2var_epi16((raw)load(table), pair, (raw)load(table + 64));
    const raw high = _mm512_permutex2var_epi16((raw)load(table + 128), pair, (raw)load(table + 192));
    const vuh upper = (vuh)((vh)(index << 8) >> 15), both = ((vuh)high & upper) | ((vuh)low & ~upper);
    return (vuh)_mm512_srlv_epi16((raw)both, (raw)(index << 3 & 8));
}
INLINE vb looked_up(const uint8_t table[256], vb x) {
    return (vb)((entries_of(table, (vuh)x) & 255) | entries_of(table, (vuh)x >> 8) << 8);
}
INLINE vi widen(const void *bytes, int is_signed) {
    const __m128i x = _mm_loadu_si128(bytes);
    return (vi)(is_signed ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
}
INLINE vh widen_half(const void *bytes, int is_signed) {
    const __m256i x = _mm256_loadu_si256(bytes);
    return (vh)(is_signed ? _mm512_cvtepi8_epi16(x) : _mm512_cvtepu8_epi16(x));
}
INLINE vi widen_words(const void *p) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
#if FLOAT16_LOADS
INLINE vf widen_float16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
#endif
INLINE void narrow(void *bytes, vi x) { _mm_storeu_si128(bytes, _mm512_cvtepi32_epi8((raw)x)); }
#if MASKED_TAILS
INLINE uint64_t first_bits(i64 n) { return _bzhi_u64(~(uint64_t)0, (unsigned)n); }
INLINE vf load_tail(const void *p, i64 bytes) { return (vf)_mm512_maskz_loadu_epi8(first_bits(bytes), p); }
INLINE void store_tail(void *p, vf x, i64 bytes) { /* a store is split where its masked bytes cross a cache line too */
    if (bytes > 32) _mm512_mask_storeu_epi8(p, first_bits(bytes), (raw)x);
    else _mm256_mask_storeu_epi8(p, (__mmask32)first_bits(bytes), _mm512_castsi512_si256((raw)x));
}
INLINE void narrow_tail(void *p, vi x, i64 n) {
    _mm_mask_storeu_epi8(p, (__mmask16)first_bits(n), _mm512_cvtepi32_epi8((raw)x));
}
#endif
