/* Plain C on the compiler's generic vectors. */
#define ISA portable
#define VECTOR_BYTES 16
#define TILE_ROWS 4
#define CODE_TILE_ROWS 4
#define TILE_VECTORS 2
#define PAIRED 1
#include "../vec.h"

#define EACH(type, count, expression)                           \
    type result = {0};                                          \
    for (int i = 0; i < (count); i++) result[i] = (expression); \
    return result
#define BYTE(i) (is_signed ? ((const int8_t *)bytes)[i] : ((const uint8_t *)bytes)[i])

INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf fused(vf a, vf b, vf c) { EACH(vf, LANES, (float)((double)a[i] * b[i] + c[i])); }
INLINE vf at_least(vf x, vf low) { return choose(x < low, low, x); }
INLINE vf at_most(vf x, vf high) { return choose(x > high, high, x); }
INLINE vf square_root(vf x) { EACH(vf, LANES, sqrtf(x[i])); }
INLINE vi nearest(vf x) { return (vi)(x + 0x1.8p23f) - (vi)splat(0x1.8p23f); }
INLINE vi pair_products(vi sums, vh a, vh b) {
    EACH(vi, LANES, sums[i] + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]);
}
INLINE vi widen(const void *bytes, int is_signed) { EACH(vi, LANES, BYTE(i)); }
INLINE vh widen_half(const void *bytes, int is_signed) { EACH(vh, 2 * LANES, BYTE(i)); }
INLINE vi widen_words(const void *p) { EACH(vi, LANES, ((const uint16_t *)p)[i]); }
INLINE void narrow(void *bytes, vi x) {
    for (int i = 0; i < LANES; i++) ((uint8_t *)bytes)[i] = (uint8_t)x[i];
}
INLINE vi small_products(vi partial, vi weights, vi codes) {
    const vh w = (vh)weights, c = (vh)codes;
    return (vi)((vh)partial + (w & 255) * ((c << 8) >> 8) + (w >> 8) * (c >> 8));
}
INLINE vi small_total(vi partial) { return ((vi)((vu)partial << 16) >> 16) + (partial >> 16); }

#include "../kernels/all.h"
