/* Integer products on x86 without a dot product, at the width of X86(intrinsic).
 * Sums are pinned to registers, or the compiler reorders the additions, and spills. */

INLINE vi pair_products(vi sums, vh a, vh b) {
    sums += (vi)X86(madd_epi16)((raw)a, (raw)b);
    PIN(sums);
    return sums;
}
INLINE vh byte_products(vi unsigned_bytes, vi signed_bytes) {
    return (vh)X86(maddubs_epi16)((raw)unsigned_bytes, (raw)signed_bytes);
}
/* 8 steps of two products of at most 15 * 128 fit int16. */
INLINE vi small_products(vi partial, vi weights, vi codes) {
    partial = (vi)((vh)partial + byte_products(weights, codes));
    PIN(partial);
    return partial;
}
INLINE vi small_total(vi partial) { return (vi)X86(madd_epi16)((raw)partial, X86(set1_epi16)(1)); }
INLINE vb saturating_add(vb a, vb b) { return (vb)X86(adds_epu8)((raw)a, (raw)b); }
INLINE vb saturating_sub(vb a, vb b) { return (vb)X86(subs_epu8)((raw)a, (raw)b); }
INLINE vb swap_middle_bytes(vb x) {
    return (vb)X86(shuffle_epi8)((raw)x, (raw)(0x03010200 + (lane_numbers() & 3) * 0x04040404));
}
