/* The codec in plain C, written so that compilers can vectorize it. */
#include <float.h>
#include <math.h>

#include "codec.h"

#define TARGET

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE float from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t bits = magnitude >= 0x7c00  ? INFINITY_BITS | magnitude << 13
                    : magnitude >= 0x400 ? (magnitude << 13) + (112u << 23)
                                         : bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of(bits | (uint32_t)(half & 0x8000u) << 16);
}

INLINE uint16_t to_f16(float x) {
    uint32_t magnitude = bits_of(x) & 0x7fffffffu;
    /* The last place of 0.5 is that of a subnormal half, so the addition does the rounding. */
    uint32_t half = magnitude > INFINITY_BITS   ? 0x7e00
                    : magnitude >= (143u << 23) ? 0x7c00
                    : magnitude < (113u << 23)  ? bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f)
                                                : (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return (uint16_t)(half | (bits_of(x) >> 16 & 0x8000));
}

INLINE uint16_t to_bf16(float x) {
    uint32_t bits = bits_of(x);
    return (uint16_t)((x != x ? QUIET_NAN : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE float load(enum element element, const uint8_t *row, size_t column) {
    uint32_t bits = 0;
    memcpy(&bits, row + column * element_bytes(element), element_bytes(element));
    return element == F16 ? from_f16((uint16_t)bits) : float_of(element == BF16 ? bits << 16 : bits);
}

INLINE void store(enum element element, uint8_t *row, size_t column, float x) {
    uint32_t bits = element == F32 ? bits_of(x) : element == F16 ? to_f16(x) : to_bf16(x);
    memcpy(row + column * element_bytes(element), &bits, element_bytes(element));
}

/* Between a float's bits and integers in the same order, with -0 below +0 and NaNs beyond the infinities. */
INLINE uint32_t reorder(uint32_t bits) { return bits >> 31 ? bits ^ 0x7fffffffu : bits; }

INLINE void quantize(enum layout layout, enum element element, const uint8_t *restrict in, uint8_t *restrict out,
                     size_t rows, size_t columns) {
    const unsigned bits = code_bits(layout), per_byte = 8 / bits;
    const float top = (float)((1 << bits) - 1);
    const enum element trailer = layout == ROWS_8_F32 ? F32 : F16;
    const size_t bytes = code_bytes(layout, columns);
    for (; rows; rows--, in += columns * element_bytes(element), out += row_bytes(layout, columns)) {
        int32_t least = (int32_t)bits_of(FLT_MAX), most = (int32_t)reorder(bits_of(-FLT_MAX));
        for (size_t column = 0; column < columns; column++) {
            int32_t key = (int32_t)reorder(bits_of(load(element, in, column)));
            least = key < least ? key : least;
            most = key > most ? key : most;
        }
        float bias = float_of(reorder((uint32_t)least)), high = float_of(reorder((uint32_t)most)), scale, inverse;
        if (!isfinite(bias) || !isfinite(high)) {
            scale = bias = inverse = float_of(QUIET_NAN);
        } else if (trailer == F32) {
            scale = (high - bias) / top;
            inverse = top / (high - bias + RANGE_EPSILON);
        } else {
            bias = from_f16(to_f16(bias));
            scale = from_f16(to_f16((high - bias) / top));
            scale = scale == 0 ? 1 : scale;
            inverse = 1 / scale;
        }
        for (size_t byte = 0; byte < bytes; byte++) {
            unsigned codes = 0;
            for (unsigned place = 0; place < per_byte; place++) {
                float scaled = (load(element, in, byte * per_byte + place) - bias) * inverse;
                scaled = scaled > 0 ? scaled : 0;
                scaled = scaled < top ? scaled : top;
                codes |= (bits_of(scaled + 0x1p23f) & 0xff) << place * bits; /* rounds, ties to even */
            }
            out[byte] = (uint8_t)codes;
        }
        store(trailer, out + bytes, 0, scale);
        store(trailer, out + bytes, 1, bias);
    }
}

INLINE void dequantize(enum layout layout, enum element element, const uint8_t *restrict in, uint8_t *restrict out,
                       size_t rows, size_t columns) {
    const unsigned bits = code_bits(layout), per_byte = 8 / bits;
    const enum element trailer = layout == ROWS_8_F32 ? F32 : F16;
    const size_t bytes = code_bytes(layout, columns);
    for (; rows; rows--, in += row_bytes(layout, columns), out += columns * element_bytes(element)) {
        const float scale = load(trailer, in + bytes, 0), bias = load(trailer, in + bytes, 1);
        for (size_t byte = 0; byte < bytes; byte++) {
            for (unsigned place = 0; place < per_byte; place++) {
                float code = (float)(in[byte] >> place * bits & ((1 << bits) - 1));
                /* A float16 scale makes the product exact, which spares a slow fmaf on CPUs without one. */
                store(element, out, byte * per_byte + place,
                      trailer == F32 ? fmaf(code, scale, bias) : code * scale + bias);
            }
        }
    }
}

DEFINE_CODEC(portable_codec);
