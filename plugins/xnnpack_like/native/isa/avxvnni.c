#include "built.h"
#if WITH_AVXVNNI
#define ISA avxvnni
#define EXTENSIONS ",avxvnni"
#define CODE_TILE_ROWS 6
#define WIDE_TILE_ROWS 5 /* a step holds four vectors of weights, and there are 16 registers */
#define PAIRED 0
#define UNSIGNED_CODES 1
#define PACKS 1
#include "avx2.h"

INLINE vi pair_products(vi sums, vh a, vh b) { return (vi)_mm256_dpwssd_avx_epi32((raw)sums, (raw)a, (raw)b); }
INLINE vi quad_products(vi sums, vi codes, vi weights) {
    return (vi)_mm256_dpbusd_avx_epi32((raw)sums, (raw)codes, (raw)weights);
}
INLINE vi small_products(vi partial, vi weights, vi codes) { return quad_products(partial, weights, codes); }
INLINE vi small_total(vi partial) { return partial; }

INLINE vi zip_bytes(vi a, vi b, int high) {
    return (vi)(high ? _mm256_unpackhi_epi8((raw)a, (raw)b) : _mm256_unpacklo_epi8((raw)a, (raw)b));
}
INLINE vi zip_pairs(vi a, vi b, int high) {
    return (vi)(high ? _mm256_unpackhi_epi16((raw)a, (raw)b) : _mm256_unpacklo_epi16((raw)a, (raw)b));
}
INLINE vi pack_bytes(const vi x[4], int16_t zero, int8_t least) {
    const raw low = _mm256_adds_epi16(_mm256_packs_epi32((raw)x[0], (raw)x[1]), _mm256_set1_epi16(zero));
    const raw high = _mm256_adds_epi16(_mm256_packs_epi32((raw)x[2], (raw)x[3]), _mm256_set1_epi16(zero));
    return (vi)_mm256_max_epi8(_mm256_packs_epi16(low, high), _mm256_set1_epi8(least));
}
INLINE vi in_order(vi packed) {
    const vi order = {0, 4, 1, 5, 2, 6, 3, 7};
    return (vi)_mm256_permutevar8x32_epi32((raw)packed, (raw)order);
}
/* Sixteen entries at a time. Adding 112 sets the top bit of any other index, for which the shuffle gives 0. */
INLINE vb looked_up(const uint8_t table[256], vb x) {
    vb result = {0};
    UNROLLED_FOR (int i = 0; i < 256; i += 16, x -= 16) {
        const raw entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + i)));
        result |= (vb)_mm256_shuffle_epi8(entries, _mm256_adds_epu8((raw)x, _mm256_set1_epi8(112)));
        PIN(x);
        PIN(result);
    }
    return result;
}

#include "../kernels/all.h"
END_TARGET
#endif
