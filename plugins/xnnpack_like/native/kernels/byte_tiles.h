/* Exact int8 products from x86's saturating byte multiply, for CPUs without a dot product.
 *
 * A multiply sums two products in int16, and with two of them and an addition (TWO_WORDS), four. Whatever the weights
 * are, that cannot overflow if the activations add up to less than 256, and most do. Staging takes the excess out of
 * the others, and lists it after the row as extra steps. Where there would be too many, it tries one word at a time,
 * and then leaves the work to the paired tile.
 *
 * UNSIGNED_BYTES suits a zero point near the lowest code: row_terms are its negation, to multiply column_sums.
 * CENTERED_BYTES are signed, with the zero point off, and meet weights plus 128, which row_terms correct for;
 * their positive and negative parts must each add up to less than 128. */
#if BYTE_TILE_ROWS
enum { UNSIGNED_BYTES = 1, CENTERED_BYTES = 2, TWO_WORDS = 4 };
enum { LOW_ZERO_POINT = 24, LEAST_BYTE_DEPTH = 64 };

INLINE int words_of(int form) { return form & TWO_WORDS ? 2 : 1; }

/* Four more activations for the weights at that offset in the panel. A list ends with zero codes. */
typedef struct {
    int32_t codes, offset;
} Extra;

/* Moves as much of `left` into a word as one multiply takes. The order of bytes is that of the weights. */
INLINE int32_t take_safe(int left[4], const int centered) {
    const int low = centered ? -128 : 0, high = centered ? 127 : 255;
    uint32_t word = 0;
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        const i64 a = min(max(left[i], low), high), b = min(max(left[i + 2], low - min(a, 0)), high - max(a, 0));
        left[i] -= (int)a, left[i + 2] -= (int)b;
        word |= (uint32_t)((a & 255) | (b & 255) << 8) << 16 * i;
    }
    return (int32_t)word;
}

/* Restages the words of one sum, from code k on. Returns the new end of the list, or NULL if it would pass `most`. */
INLINE Extra *evict(const uint8_t *codes, int base, i64 k, int32_t *words, Extra *extra, const Extra *most,
                    const int form) {
    const int centered = form & CENTERED_BYTES;
    UNROLLED_FOR (int quad = 0; quad < words_of(form); quad++) {
        int left[4];
        UNROLLED_FOR (int i = 0; i < 4; i++) left[i] = codes[4 * quad + i] - base;
        words[k / 4 + quad] = quad ? 0 : take_safe(left, centered);
        while (left[0] | left[1] | left[2] | left[3]) {
            if (extra == most) return NULL;
            *extra++ = (Extra){take_safe(left, centered), (int32_t)((k + 4 * quad) * PANEL)};
        }
    }
    return extra;
}

/* For each one or two words, the sums of the even and of the odd bytes, in the first two. */
INLINE vb group_sums(vb x, const int form) {
    if (form & TWO_WORDS) x = saturating_add(x, (vb)((vq)x >> 32));
    return saturating_add(x, (vb)((vq)x >> 16));
}

/* Returns the form; or 0, early, if the extra steps would cost more than it saves on so many vectors of columns. */
INLINE int stage_bytes(Codes c, float vectors, char *to, int32_t *terms, const int form) {
    const int centered = form & CENTERED_BYTES;
    /* In cycles: what eight codes save over the next form, and what it costs to list an extra step and to take it. */
    const float allowed = (float)c.depth / 8 * (form & TWO_WORDS ? 0.5f : 0.75f) * vectors / (40 + 2.5f * vectors);
    const i64 stride = staged_bytes(c.depth), last = (c.depth - 1) / VECTOR_BYTES * VECTOR_BYTES;
    const uint8_t flip = c.is_signed ? 128 : 0;
    const vb used = (vb)((vb)(0x03020100 + lane_numbers() * 0x04040404) < (uint8_t)(c.depth - last));
    i64 count = 0;
    for (i64 i = 0; i < c.rows; i++, to += stride) {
        const uint8_t *x = c.first + i * c.stride;
        const int zero = c.zeros[i * c.zero_step] + flip;
        if (zero < 0 || zero > 255) return 0;
        const vb base = (vb){0} + (uint8_t)(centered ? zero : 0);
        Extra *list = (Extra *)(to + last + VECTOR_BYTES), *extra = list, *most = (Extra *)(to + stride) - 1;
        vi total = {0};
        for (i64 k = 0; k <= last; k += VECTOR_BYTES) {
            vb codes = (vb)load_bytes(x + k, c.limit - x - k) ^ flip;
            if (k == last) codes = (codes & used) | (base & ~used);
            store(to + k, (vf)swap_middle_bytes(codes - base));
            if (centered) total += small_total((vi)byte_products((vi)codes, splat_int(0x01010101)));
            const vb over =
                centered ? group_sums(saturating_sub(codes, base), form) | group_sums(saturating_sub(base, codes), form)
                         : saturating_sub(group_sums(codes, form), (vb){0} + 127);
            const uint64_t bits = top_bits(over);
            const uint64_t starts = form & TWO_WORDS ? 0x0101010101010101u : 0x1111111111111111u;
            for (uint64_t unsafe = (bits | bits >> 1) & starts; unsafe; unsafe &= unsafe - 1) {
                uint8_t copy[VECTOR_BYTES];
                const int at = __builtin_ctzll(unsafe);
                store(copy, (vf)codes);
                if (!(extra = evict(copy + at, base[0], k + at, (int32_t *)to, extra, most, form))) return 0;
            }
        }
        extra->codes = 0, count += extra - list;
        if ((float)count > allowed * (float)(i + 4) + 8) return 0;
        terms[i] = centered ? -128 * (lane_sum_int(total) - zero * (int32_t)(last + VECTOR_BYTES)) : -zero;
    }
    return form;
}

/* Stages the rows as bytes if that pays for so many columns. Returns the strip's `bytes`. */
static int try_bytes(Codes c, i64 columns, char *to, int32_t *terms) {
    if (c.depth < LEAST_BYTE_DEPTH) return 0;
#define TRY(form) stage_bytes(c, (float)blocks(columns, LANES), to, terms, form)
    if (c.zeros[0] + 128 * c.is_signed < LOW_ZERO_POINT) return TRY(UNSIGNED_BYTES | TWO_WORDS) ?: TRY(UNSIGNED_BYTES);
    return TRY(CENTERED_BYTES | TWO_WORDS) ?: TRY(CENTERED_BYTES);
}

INLINE void byte_steps(const Strip *s, vi sums[][TILE_VECTORS], i64 row, const char *ahead, i64 step, const int rows,
                       const int vectors, const int centered) {
#define WEIGHTS(p) ((vi)load_once((p) + j * VECTOR_BYTES) ^ (centered ? (int32_t)0x80808080u : 0))
#define PRODUCTS(codes, weights) (centered ? byte_products(weights, codes) : byte_products(codes, weights))
    const i64 stride = s->a_stride_bytes;
    const char *first = s->a + row * stride, *a = first, *b = s->b;
    const vh ones = (vh){0} + 1;
    for (const char *end = b + (s->bytes & TWO_WORDS ? s->depth / 8 * 8 * PANEL : 0); b < end;
         a += 8, b += 8 * PANEL, ahead += 2 * step) {
        __builtin_prefetch(ahead, 0, 2);
        if (VECTOR_BYTES == 64) __builtin_prefetch(ahead + step, 0, 2);
        vi b0[TILE_VECTORS], b1[TILE_VECTORS];
        UNROLLED_FOR (int j = 0; j < vectors; j++) b0[j] = WEIGHTS(b), b1[j] = WEIGHTS(b + 4 * PANEL);
        FOR_TILE (i, j)
            sums[i][j] = pair_products(
                sums[i][j],
                PRODUCTS(splat_word(a + i * stride), b0[j]) + PRODUCTS(splat_word(a + i * stride + 4), b1[j]), ones);
    }
    for (const char *end = s->b + s->depth * PANEL; b < end; a += 4, b += 4 * PANEL, ahead += step) {
        __builtin_prefetch(ahead, 0, 2);
        vi weights[TILE_VECTORS];
        UNROLLED_FOR (int j = 0; j < vectors; j++) weights[j] = WEIGHTS(b);
        FOR_TILE (i, j) sums[i][j] = pair_products(sums[i][j], PRODUCTS(splat_word(a + i * stride), weights[j]), ones);
    }
    UNROLLED_FOR (int i = 0; i < rows; i++)
        for (const Extra *e = (const Extra *)(first + i * stride + round_up(s->depth, VECTOR_BYTES)); e->codes; e++)
            UNROLLED_FOR (int j = 0; j < vectors; j++)
                sums[i][j] = pair_products(sums[i][j], PRODUCTS(splat_word(e), WEIGHTS(s->b + e->offset)), ones);
}

INLINE void byte_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors,
                      const int form) {
    vi sums[TILE_ROWS][TILE_VECTORS];
    if (s->bytes & CENTERED_BYTES) {
        FOR_TILE (i, j) sums[i][j] = splat_int(s->row_terms[row + i]);
        byte_steps(s, sums, row, ahead, step, rows, vectors, 1);
    } else {
        FOR_TILE (i, j) sums[i][j] = load_int(s->column_sums + j * LANES) * s->row_terms[row + i];
        byte_steps(s, sums, row, ahead, step, rows, vectors, 0);
    }
    if (s->column_factors)
        FOR_TILE (i, j) sums[i][j] += load_int(s->column_factors + j * LANES) * s->row_factors[row + i];
    finish_sums(s, sums, row, rows, vectors, form);
}

DEFINE_STRIP(bytes_strip, BYTE_TILE_ROWS, s->depth / 4, 4 * PANEL, byte_tile, TO_CODES)
DEFINE_STRIP(bytes_to_floats_strip, BYTE_TILE_ROWS, s->depth / 4, 4 * PANEL, byte_tile, TO_FLOATS)
#endif

/* Points a strip at rows of codes that will meet so many columns. They may be copied to `to`, at most staged_bytes
 * apart, with a word for each in `terms`. */
static void stage_codes(Strip *s, Codes c, i64 columns, char *to, int32_t *terms) {
    s->a = to, s->a_stride_bytes = staged_bytes(c.depth), s->depth = round_up(c.depth, 4), s->row_terms = terms;
#if BYTE_TILE_ROWS
    if ((s->bytes = try_bytes(c, columns, to, terms))) return;
#endif
#if PAIRED
    if (c.is_signed) stage_pairs(c, 1, to, terms);
    else stage_pairs(c, 0, to, terms);
#elif INTERLEAVED
    stage_interleaved(c, to);
#else
    stage_flipped(s, c, to);
#endif
}

INLINE void multiply_codes(const Strip *s, int to_floats) {
#if BYTE_TILE_ROWS
    if (s->bytes) return (to_floats ? bytes_to_floats_strip : bytes_strip)(s);
#endif
    (to_floats ? codes_to_floats_strip : codes_strip)(s);
}
