/* Between float32 and the two 16-bit floats. Rounding is to the nearest, and ties go to even. */

#if !FLOAT16_LOADS
INLINE vf widen_float16(const void *p) {
    const vu half = (vu)widen_words(p), size = (half & 0x7fff) << 13;
    const vu scaled = (vu)((vf)size * 0x1p112f); /* moves the exponent's bias, and makes subnormals normal */
    return (vf)(scaled | ((vu)(size >= 0x7c00 << 13) & 0x7f800000) | (half & 0x8000) << 16);
}
#endif

INLINE vu float16_bits(vf x) {
    const vu size = (vu)x & INT32_MAX;
    const vu normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const vu subnormal = (vu)((vf)size + 0.5f) - (vu)splat(0.5f); /* the last place of 0.5 is the least subnormal */
    const vf finite = choose((vf)size < 0x1p-14f, (vf)subnormal, (vf)normal);
    return (vu)choose((vf)size < 0x1p16f, finite, (vf)(0x7c00 | ((x != x) & 0x200))) | ((vu)x >> 16 & 0x8000);
}

INLINE vu bfloat16_bits(vf x) {
    return (vu)choose(x == x, (vf)(((vu)x + 0x7fff + ((vu)x >> 16 & 1)) >> 16), (vf)splat_int(0x7fc0));
}

/* The first n elements, or a whole vector: of float32, either 16-bit float, or int8. */
INLINE vf load_as_floats(const void *p, i64 n, const int type) {
    vf tail;
    if (__builtin_expect(n < LANES, 0)) tail = load_tail(p, n * type_bytes(type)), p = &tail;
    return type == TYPE_float32    ? load(p)
           : type == TYPE_float16  ? widen_float16(p)
           : type == TYPE_bfloat16 ? (vf)((vu)widen_words(p) << 16)
                                   : to_float(widen(p, 1));
}

INLINE void store_halves(uint16_t *p, vf x, i64 n, const int type) {
    typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
    const halves bits = __builtin_convertvector(type == TYPE_float16 ? float16_bits(x) : bfloat16_bits(x), halves);
    if (n >= LANES) memcpy(p, &bits, sizeof bits);
    else memcpy(p, &bits, 2 * (size_t)n);
}
