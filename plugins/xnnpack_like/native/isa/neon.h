/* What the two Arm paths share: all but their int8 matrix tiles. */
#include <arm_neon.h>

#include "target.h"

#define VECTOR_BYTES 16
#define TILE_ROWS 5
#define TILE_VECTORS 4
#define PAIRED 0
#define PACKS 1
#define FLOAT16_LOADS 1
#define UNSIGNED_CODES 0
#include "../vec.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf fused(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf at_least(vf x, vf low) { return vmaxq_f32(low, x); }
INLINE vf at_most(vf x, vf high) { return vminq_f32(high, x); }
INLINE vf square_root(vf x) { return vsqrtq_f32(x); }
INLINE vi nearest(vf x) { return vcvtnq_s32_f32(x); }
INLINE vi pair_products(vi sums, vh a, vh b) {
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
INLINE vi quad_products(vi sums, vi codes, vi weights) { return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)codes); }
INLINE vi zip_bytes(vi a, vi b, int high) { return (vi)(high ? vzip2q_u8((vb)a, (vb)b) : vzip1q_u8((vb)a, (vb)b)); }
INLINE vi zip_pairs(vi a, vi b, int high) { return (vi)(high ? vzip2q_s16((vh)a, (vh)b) : vzip1q_s16((vh)a, (vh)b)); }
INLINE vi pack_bytes(const vi x[4], int16_t zero, int8_t least) {
    const int16x8_t low = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(x[0]), x[1]), vdupq_n_s16(zero));
    const int16x8_t high = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(x[2]), x[3]), vdupq_n_s16(zero));
    return (vi)vmaxq_s8(vqmovn_high_s16(vqmovn_s16(low), high), vdupq_n_s8(least));
}
INLINE vi in_order(vi packed) { return packed; }
INLINE vb looked_up(const uint8_t table[256], vb x) {
    vb result = {0};
    UNROLLED_FOR (int i = 0; i < 256; i += 64) result = vqtbx4q_u8(result, vld1q_u8_x4(table + i), x - (uint8_t)i);
    return result;
}
INLINE vh widen_half(const void *bytes, int is_signed) {
    return is_signed ? (vh)vmovl_s8(vld1_s8(bytes)) : (vh)vmovl_u8(vld1_u8(bytes));
}
INLINE vi widen(const void *bytes, int is_signed) {
    const vi word = splat_word(bytes);
    return vmovl_s16(vget_low_s16(widen_half(&word, is_signed)));
}
INLINE vi widen_words(const void *p) { return (vi)vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
INLINE vf widen_float16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void narrow(void *bytes, vi x) {
    const int16x4_t half = vmovn_s32(x);
    const int8x8_t low = vmovn_s16(vcombine_s16(half, half));
    memcpy(bytes, &low, 4);
}
INLINE vi small_products(vi partial, vi weights, vi codes) { return quad_products(partial, codes, weights); }
INLINE vi small_total(vi partial) { return partial; }
