/* The codec for AVX2, FMA and F16C. A row's last vector overlaps the one before it, so nothing is masked;
 * rows shorter than one vector go to the portable code. */
#include "codec.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR TARGET INLINE
#define BLOCK 4 /* rows whose reductions and divisions are done together */
#define PREFETCH_BYTES 2048 /* past what is being read or written */

VECTOR __m128i load_128(const uint8_t *p) { return _mm_loadu_si128((const __m128i *)p); }
VECTOR void store_128(uint8_t *p, __m128i v) { _mm_storeu_si128((__m128i *)p, v); }
VECTOR void store_256(uint8_t *p, __m256i v) { _mm256_storeu_si256((__m256i *)p, v); }
VECTOR __m128i lower(__m256i v) { return _mm256_castsi256_si128(v); }
VECTOR __m128i upper(__m256i v) { return _mm256_extracti128_si256(v, 1); }
VECTOR __m128 round_to_f16(__m128 x) { return _mm_cvtph_ps(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

VECTOR __m256 load(enum element element, const uint8_t *row, size_t column) {
    if (element == F32) return _mm256_loadu_ps((const float *)(row + 4 * column));
    __m128i halves = load_128(row + 2 * column);
    if (element == F16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* Extremes of floats' bits, taken as integers. Unlike minps and maxps, these cannot lose a NaN. */
struct extremes {
    __m128i signed_max, unsigned_max, unsigned_min;
};

struct running {
    __m256i signed_max, unsigned_max, unsigned_min;
};

VECTOR void measure(struct running *so_far, enum element element, const uint8_t *row, size_t column) {
    __m256i x = _mm256_castps_si256(load(element, row, column));
    __asm__("" : "+x"(x)); /* or GCC loads it once for each use */
    so_far->signed_max = _mm256_max_epi32(so_far->signed_max, x);
    so_far->unsigned_max = _mm256_max_epu32(so_far->unsigned_max, x);
    so_far->unsigned_min = _mm256_min_epu32(so_far->unsigned_min, x);
}

/* Lane r of the result reduces rows[r].field. */
#define FOLD(op, width, a, b) op(_mm_unpacklo_epi##width(a, b), _mm_unpackhi_epi##width(a, b))
#define ACROSS(op, rows, field) \
    _mm_castsi128_ps(           \
        FOLD(op, 64, FOLD(op, 32, rows[0].field, rows[1].field), FOLD(op, 32, rows[2].field, rows[3].field)))

VECTOR __m128 not_finite(__m128 x) {
    return _mm_cmp_ps(_mm_andnot_ps(_mm_set1_ps(-0.0f), x), _mm_set1_ps(__builtin_inff()), _CMP_NLT_UQ);
}

struct parameters {
    float bias[BLOCK], inverse[BLOCK];
    uint8_t trailers[BLOCK * 8];
};

VECTOR void choose_parameters(enum layout layout, const struct extremes rows[BLOCK], struct parameters *chosen) {
    const __m128 top = _mm_set1_ps((float)((1 << code_bits(layout)) - 1)), one = _mm_set1_ps(1);
    __m128 most_positive = ACROSS(_mm_max_epi32, rows, signed_max);
    __m128 most_negative = ACROSS(_mm_max_epu32, rows, unsigned_max);
    __m128 nearest_zero = ACROSS(_mm_min_epu32, rows, unsigned_min); /* an extreme if the row has one sign */
    __m128 bias = _mm_blendv_ps(nearest_zero, most_negative, most_negative);
    __m128 high = _mm_blendv_ps(most_positive, nearest_zero, most_positive);
    __m128 spoiled = _mm_or_ps(not_finite(bias), not_finite(high)), scale, inverse;
    if (layout == ROWS_8_F32) {
        scale = _mm_div_ps(_mm_sub_ps(high, bias), top);
        inverse = _mm_div_ps(top, _mm_add_ps(_mm_sub_ps(high, bias), _mm_set1_ps(RANGE_EPSILON)));
    } else {
        bias = round_to_f16(bias);
        scale = round_to_f16(_mm_div_ps(_mm_sub_ps(high, bias), top));
        scale = _mm_blendv_ps(scale, one, _mm_cmpeq_ps(scale, _mm_setzero_ps()));
        inverse = _mm_div_ps(one, scale);
    }
    const __m128 nan = _mm_castsi128_ps(_mm_set1_epi32(QUIET_NAN));
    scale = _mm_blendv_ps(scale, nan, spoiled);
    bias = _mm_blendv_ps(bias, nan, spoiled);
    _mm_storeu_ps(chosen->bias, bias);
    _mm_storeu_ps(chosen->inverse, inverse);
    __m256 pairs = _mm256_setr_m128(_mm_unpacklo_ps(scale, bias), _mm_unpackhi_ps(scale, bias));
    if (layout == ROWS_8_F32) store_256(chosen->trailers, _mm256_castps_si256(pairs));
    else store_128(chosen->trailers, _mm256_cvtps_ph(pairs, _MM_FROUND_TO_NEAREST_INT));
}

/* NaN converts to INT_MIN, which packing saturates to code 0. */
VECTOR __m256i unclamped(enum element element, const uint8_t *row, size_t column, __m256 bias, __m256 inverse) {
    return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_sub_ps(load(element, row, column), bias), inverse));
}

/* Four vectors of 8 codes as 4 * bits bytes. The packs leave codes 0-3 of each in the lower half, 4-7 in the upper. */
VECTOR __m256i pack(unsigned bits, __m256i a, __m256i b, __m256i c, __m256i d) {
    __m256i codes = _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    if (bits == 8) return _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    codes = _mm256_min_epu8(codes, _mm256_set1_epi8((char)((1 << bits) - 1)));
    __m256i pairs = _mm256_maddubs_epi16(codes, _mm256_set1_epi16((short)(1 | 1 << (8 + bits))));
    if (bits == 4) {
        const __m128i order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
        return _mm256_castsi128_si256(_mm_shuffle_epi8(_mm_packus_epi16(lower(pairs), upper(pairs)), order));
    }
    __m128i nibbles = _mm_packus_epi16(lower(pairs), upper(pairs));
    __m128i bytes = _mm_maddubs_epi16(nibbles, _mm_set1_epi16(1 | 16 << 8));
    return _mm256_castsi128_si256(
        _mm_shuffle_epi8(bytes, _mm_setr_epi8(0, 8, 2, 10, 4, 12, 6, 14, 0, 0, 0, 0, 0, 0, 0, 0)));
}

/* Encodes the row `in` and measures the row `next` in one loop, so that memory is read at an even pace. */
VECTOR struct extremes encode(enum layout layout, enum element element, const uint8_t *in, const uint8_t *next,
                              uint8_t *out, size_t columns, __m256 bias, __m256 inverse) {
    const unsigned bits = code_bits(layout);
    const uintptr_t ahead = (uintptr_t)next + PREFETCH_BYTES;
    struct running seen = {_mm256_set1_epi32(INT32_MIN), _mm256_setzero_si256(), _mm256_set1_epi32(-1)};
    size_t column = 0;
    for (; column + 32 <= columns; column += 32) {
        for (size_t line = 0; line < 32 * element_bytes(element); line += 64)
            __builtin_prefetch((const void *)(ahead + column * element_bytes(element) + line));
        for (size_t i = 0; i < 32; i += 8) measure(&seen, element, next, column + i);
        __m256i packed = pack(
            bits, unclamped(element, in, column, bias, inverse), unclamped(element, in, column + 8, bias, inverse),
            unclamped(element, in, column + 16, bias, inverse), unclamped(element, in, column + 24, bias, inverse));
        uint8_t *target = out + code_bytes(layout, column);
        if (bits == 8) __builtin_prefetch((const void *)((uintptr_t)target + PREFETCH_BYTES), 1);
        if (bits == 8) store_256(target, packed);
        else if (bits == 4) store_128(target, lower(packed));
        else _mm_storel_epi64((__m128i *)target, lower(packed));
    }
    for (; column < columns; column += 8) {
        size_t start = column + 8 <= columns ? column : columns - 8;
        measure(&seen, element, next, start);
        __m256i codes = unclamped(element, in, start, bias, inverse);
        int64_t packed = _mm_cvtsi128_si64(lower(pack(bits, codes, codes, codes, codes)));
        memcpy(out + code_bytes(layout, start), &packed, bits);
    }
    return (struct extremes){_mm_max_epi32(lower(seen.signed_max), upper(seen.signed_max)),
                             _mm_max_epu32(lower(seen.unsigned_max), upper(seen.unsigned_max)),
                             _mm_min_epu32(lower(seen.unsigned_min), upper(seen.unsigned_min))};
}

VECTOR void quantize(enum layout layout, enum element element, const uint8_t *in, uint8_t *out, size_t rows,
                     size_t columns) {
    if (columns < 8) {
        portable_codec.quantize[layout][element](in, out, rows, columns);
        return;
    }
    const size_t in_bytes = columns * element_bytes(element), out_bytes = row_bytes(layout, columns);
    const size_t trailer_bytes = row_bytes(layout, 0);
    /* Each turn encodes one block and measures the next. The first only measures: what it writes, to the first
     * block's own rows, the second overwrites. Past the end, the last row stands in. */
    struct parameters chosen = {0};
    for (size_t next = 0; rows && next < rows + BLOCK; next += BLOCK) {
        struct extremes found[BLOCK];
        for (size_t r = 0; r < BLOCK; r++) {
            const size_t row = (next ? next - BLOCK : 0) + r, measured = next + r < rows ? next + r : rows - 1;
            if (row >= rows) {
                found[r] = found[0];
                continue;
            }
            uint8_t *packed = out + row * out_bytes;
            found[r] = encode(layout, element, in + row * in_bytes, in + measured * in_bytes, packed, columns,
                              _mm256_set1_ps(chosen.bias[r]), _mm256_set1_ps(chosen.inverse[r]));
            memcpy(packed + out_bytes - trailer_bytes, chosen.trailers + r * trailer_bytes, trailer_bytes);
        }
        choose_parameters(layout, found, &chosen);
    }
}

/* Narrow codes are masked where they lie, with no shift; the scale is divided by their place values instead,
 * which is exact for a float16. */
VECTOR __m256 place_values(unsigned bits) {
    return bits == 4 ? _mm256_setr_ps(1, 0x1p-4f, 1, 0x1p-4f, 1, 0x1p-4f, 1, 0x1p-4f)
                     : _mm256_setr_ps(1, 0x1p-2f, 0x1p-4f, 0x1p-6f, 0x1p-8f, 0x1p-10f, 0x1p-12f, 0x1p-14f);
}

/* Eight values. For 2 bits this reads two bytes more than it needs, which the trailer provides. */
VECTOR __m256 decode(unsigned bits, const uint8_t *codes, __m256 placed_scale, __m256 bias) {
    const int z = (int)0x80808000; /* clears a lane's upper three bytes */
    __m256i lanes;
    if (bits == 8) {
        int64_t word;
        memcpy(&word, codes, 8);
        lanes = _mm256_shuffle_epi8(_mm256_set1_epi64x(word),
                                    _mm256_setr_epi32(z, z + 1, z + 2, z + 3, z + 4, z + 5, z + 6, z + 7));
    } else {
        int32_t word;
        memcpy(&word, codes, 4);
        lanes = _mm256_set1_epi32(word);
        if (bits == 4) lanes = _mm256_shuffle_epi8(lanes, _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
        lanes = _mm256_and_si256(
            lanes, bits == 4 ? _mm256_setr_epi32(15, 240, 15, 240, 15, 240, 15, 240)
                             : _mm256_setr_epi32(3, 3 << 2, 3 << 4, 3 << 6, 3 << 8, 3 << 10, 3 << 12, 3 << 14));
    }
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(lanes), placed_scale, bias);
}

/* x holds no NaN. */
VECTOR __m128i narrow(enum element element, __m256 x) {
    if (element == F16) return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
    __m256i bits = _mm256_castps_si256(x);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd), 16);
    return _mm_packus_epi32(lower(bits), upper(bits));
}

VECTOR void store(enum element element, uint8_t *row, size_t column, __m256 x) {
    if (element == F32) store_256(row + 4 * column, _mm256_castps_si256(x));
    else store_128(row + 2 * column, narrow(element, x));
}

/* A row of narrow codes has at most 16 values. Rounds those once, and looks the 16-bit results up, a byte at a
 * time. Returns how many columns it did. */
VECTOR size_t look_up(unsigned bits, enum element element, const uint8_t *in, uint8_t *out, size_t columns,
                      __m256 scale, __m256 bias) {
    const __m128i split = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    const __m128i mask = _mm_set1_epi8((char)((1 << bits) - 1)), nibble = _mm_set1_epi8(15);
    __m128i first = narrow(element, _mm256_fmadd_ps(_mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7), scale, bias)),
            second = first;
    if (bits == 4) second = narrow(element, _mm256_fmadd_ps(_mm256_setr_ps(8, 9, 10, 11, 12, 13, 14, 15), scale, bias));
    first = _mm_shuffle_epi8(first, split);
    second = _mm_shuffle_epi8(second, split);
    const __m128i low_bytes = _mm_unpacklo_epi64(first, second), high_bytes = _mm_unpackhi_epi64(first, second);
    size_t column = 0;
    for (; column + 32 <= columns; column += 32, in += 4 * bits, out += 64) {
        __m128i pairs = bits == 4 ? load_128(in) : _mm_loadl_epi64((const __m128i *)in);
        if (bits == 2) pairs = _mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi16(pairs, 4)), nibble);
        __m128i even = _mm_and_si128(pairs, mask), odd = _mm_and_si128(_mm_srli_epi16(pairs, (int)bits), mask);
        const __m128i codes[2] = {_mm_unpacklo_epi8(even, odd), _mm_unpackhi_epi8(even, odd)};
        for (int i = 0; i < 2; i++) {
            __m128i low = _mm_shuffle_epi8(low_bytes, codes[i]), high = _mm_shuffle_epi8(high_bytes, codes[i]);
            store_128(out + 32 * i, _mm_unpacklo_epi8(low, high));
            store_128(out + 32 * i + 16, _mm_unpackhi_epi8(low, high));
        }
    }
    return column;
}

/* 8-bit codes to bfloat16, sixteen at a time. Even and odd columns are decoded apart, so that blends interleave
 * their halves, and one 16-bit rounding serves both. Returns how many columns it did. */
VECTOR size_t bytes_to_bf16(const uint8_t *in, uint8_t *out, size_t columns, __m256 scale, __m256 bias) {
    const int z = (int)0x80808000;
    const __m256i evens = _mm256_setr_epi32(z, z + 2, z + 4, z + 6, z + 8, z + 10, z + 12, z + 14);
    const __m256i odds = _mm256_add_epi32(evens, _mm256_set1_epi32(1));
    size_t column = 0;
#pragma GCC unroll 2
    for (; column + 16 <= columns; column += 16) {
        const __m256i codes = _mm256_broadcastsi128_si256(load_128(in + column));
        __m256i x[2];
        for (int i = 0; i < 2; i++) {
            const __m256 code = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(codes, i ? odds : evens));
            x[i] = _mm256_castps_si256(_mm256_fmadd_ps(code, scale, bias));
        }
        const __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32(x[0], 16), x[1], 0xaa);
        const __m256i dropped = _mm256_blend_epi16(x[0], _mm256_slli_epi32(x[1], 16), 0xaa);
        const __m256i odd = _mm256_and_si256(kept, _mm256_set1_epi16(1));
        const __m256i almost_half = _mm256_or_si256(odd, _mm256_set1_epi16(0x7ffe));
        const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(dropped, almost_half), 15);
        store_256(out + 2 * column, _mm256_add_epi16(kept, carry));
    }
    return column;
}

VECTOR void dequantize(enum layout layout, enum element element, const uint8_t *in, uint8_t *out, size_t rows,
                       size_t columns) {
    if (columns < 8) {
        portable_codec.dequantize[layout][element](in, out, rows, columns);
        return;
    }
    const unsigned bits = code_bits(layout);
    for (; rows; rows--, in += row_bytes(layout, columns), out += columns * element_bytes(element)) {
        int64_t stored = 0;
        memcpy(&stored, in + code_bytes(layout, columns), row_bytes(layout, 0));
        __m128i pair = _mm_cvtsi64_si128(stored);
        __m128 trailer = layout == ROWS_8_F32 ? _mm_castsi128_ps(pair) : _mm_cvtph_ps(pair);
        if (element == BF16 && _mm_movemask_ps(not_finite(trailer))) { /* only such a row can decode to NaN */
            portable_codec.dequantize[layout][element](in, out, 1, columns);
            continue;
        }
        for (size_t line = 0; element == F32 && line < 4 * columns && line < PREFETCH_BYTES; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)out + line + PREFETCH_BYTES), 1);
        __m256 scale = _mm256_broadcastss_ps(trailer), bias = _mm256_broadcastss_ps(_mm_movehdup_ps(trailer));
        size_t column = bits < 8 && element != F32 ? look_up(bits, element, in, out, columns, scale, bias) : 0;
        if (bits == 8 && element == BF16) column = bytes_to_bf16(in, out, columns, scale, bias);
        if (bits < 8) scale = _mm256_mul_ps(scale, place_values(bits));
        for (const uint8_t *codes = in + code_bytes(layout, column); column + 32 <= columns; column += 32)
            for (size_t i = 0; i < 32; i += 8, codes += bits)
                store(element, out, column + i, decode(bits, codes, scale, bias));
        for (; column < columns; column += 8) {
            size_t start = column + 8 <= columns ? column : columns - 8;
            store(element, out, start, decode(bits, in + code_bytes(layout, start), scale, bias));
        }
    }
}

DEFINE_CODEC(avx2_codec);
#endif
