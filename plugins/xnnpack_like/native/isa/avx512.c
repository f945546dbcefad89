#if defined(__x86_64__) || defined(EMULATE_AVX512)
#define ISA avx512
#define EXTENSIONS ",avx512vnni"
#define CODE_TILE_ROWS 6
#define PAIRED 0
#define SPARE_ADDERS 1
#define UNSIGNED_CODES 1
#if !defined(EMULATE_AVX512)
#define BFLOAT_PRODUCTS 1
#endif
#include "avx512.h"

INLINE vi pair_products(vi sums, vh a, vh b) { return (vi)_mm512_dpwssd_epi32((raw)sums, (raw)a, (raw)b); }
INLINE vi quad_products(vi sums, vi codes, vi weights) {
    return (vi)_mm512_dpbusd_epi32((raw)sums, (raw)codes, (raw)weights);
}
INLINE vi small_products(vi partial, vi weights, vi codes) { return quad_products(partial, weights, codes); }
INLINE vi small_total(vi partial) { return partial; }

#include "../kernels/all.h"
DEFINE_ISA(zen, 1)
END_TARGET
#endif
