/* The int8 tiles of an ISA that multiplies small matrices: two rows by two columns, eight codes deep, at once.
 *
 * Rows are staged in pairs, which take turns every eight codes. A panel has eight weights of each column, one column
 * after another, and then the next eight. If four more are left, they are laid out as in tiles.h, so a panel is as
 * large as on other ISAs. */
#if INTERLEAVED
_Static_assert(VECTOR_BYTES == 16 && CODE_TILE_ROWS == 6, "a vector is one square of sums, and a tile three pairs");

INLINE vi zip_words(vi a, vi b, int high) { return high ? ZIPPED(a, b, LANES / 2) : ZIPPED(a, b, 0); }

/* From the layout of tiles.h, in place. */
INLINE void interleave_panel(char *panel, i64 depth) {
    for (i64 k = 0; k + 8 <= round_up(depth, 4); k += 8, panel += 8 * PANEL) {
        vi words[2 * TILE_VECTORS];
        memcpy(words, panel, sizeof words);
        UNROLLED_FOR (int j = 0; j < 2 * TILE_VECTORS; j++)
            store(panel + j * VECTOR_BYTES, (vf)zip_words(words[j / 2], words[TILE_VECTORS + j / 2], j % 2));
    }
}

/* A last row without a partner is paired with itself. */
INLINE void stage_interleaved(Codes c, char *to) {
    const int32_t flip = flip_for(c.is_signed);
    const i64 last = (c.depth - 1) / VECTOR_BYTES * VECTOR_BYTES;
#define STAGE(first, second)                                       \
    do {                                                           \
        const vi upper = (first) ^ flip, lower = (second) ^ flip;  \
        store(to, (vf)zip_halves(upper, lower, 0));                \
        store(to + VECTOR_BYTES, (vf)zip_halves(upper, lower, 1)); \
        to += 2 * VECTOR_BYTES;                                    \
    } while (0)
    for (i64 i = 0; i < c.rows; i += 2) {
        const uint8_t *x = c.first + i * c.stride, *y = i + 1 < c.rows ? x + c.stride : x;
        for (i64 k = 0; k < last; k += VECTOR_BYTES) STAGE(load_int(x + k), load_int(y + k));
        STAGE(load_bytes(x + last, c.limit - x - last), load_bytes(y + last, c.limit - y - last));
    }
#undef STAGE
}

/* A single row may be the second of its pair, so nothing after it is read. */
INLINE vi load_pair(const char *a, const int rows) {
    uint64_t row;
    memcpy(&row, a, sizeof row);
    return rows == 1 ? (vi)(row + (vq){0}) : load_int(a);
}

#define FOR_SQUARES(i, j)                          \
    UNROLLED_FOR (int j = 0; j < 2 * vectors; j++) \
        UNROLLED_FOR (int i = 0; i < (rows + 1) / 2; i++)

/* Of the rows from `a` on, whose `factors` may be NULL. */
INLINE void interleaved_sums(const Strip *s, vi sums[][TILE_VECTORS], const char *a, const int32_t *factors,
                             const char *ahead, i64 step, const int rows, const int vectors) {
    const i64 stride = 2 * s->a_stride_bytes;
    const char *b = s->b;
    vi squares[CODE_TILE_ROWS / 2][2 * TILE_VECTORS];
#define TWO_COLUMNS(p) zip_halves(load_int(p + j / 2 * LANES), load_int(p + j / 2 * LANES), j % 2)
    FOR_SQUARES (i, j) squares[i][j] = TWO_COLUMNS(s->initial);
    if (factors)
        FOR_SQUARES (i, j)
            squares[i][j] += TWO_COLUMNS(s->column_factors) *
                             zip_halves(splat_int(factors[2 * i]), splat_int(factors[min(2 * i + 1, rows - 1)]), 0);
#define SQUARES_STEP(WEIGHTS)                                                                         \
    do {                                                                                              \
        vi codes[CODE_TILE_ROWS / 2];                                                                 \
        UNROLLED_FOR (int i = 0; i < (rows + 1) / 2; i++) codes[i] = load_pair(a + i * stride, rows); \
        FOR_SQUARES (i, j) {                                                                          \
            squares[i][j] = square_products(squares[i][j], codes[i], WEIGHTS);                        \
            /* Or GCC loads all the weights first, and spills sums to make room. */                   \
            if (i == 2 && j % 2) __asm__ volatile("" ::: "memory");                                   \
        }                                                                                             \
    } while (0)
    for (const char *end = b + s->depth / 8 * 8 * PANEL; b < end; a += 16, b += 8 * PANEL, ahead += step) {
        __builtin_prefetch(ahead, 0, 2);
        SQUARES_STEP(load_int(b + j * VECTOR_BYTES));
    }
    if (s->depth % 8) SQUARES_STEP(zip_words(load_int(b + j / 2 * VECTOR_BYTES), (vi){0}, j % 2));
    FOR_TILE (i, j) sums[i][j] = zip_halves(squares[i / 2][2 * j], squares[i / 2][2 * j + 1], i % 2);
}

INLINE void interleaved_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors,
                             const int form) {
    vi sums[CODE_TILE_ROWS][TILE_VECTORS];
    const char *a = s->a + row * s->a_stride_bytes;
    if (rows == 1 && row < s->starts_odd) a += 8 - s->a_stride_bytes;
    interleaved_sums(s, sums, a, s->column_factors ? s->row_factors + row : NULL, ahead, step, rows, vectors);
    finish_sums(s, sums, row, min(rows, TILE_ROWS), vectors, form);
    if (rows > TILE_ROWS) finish_sums(s, sums + TILE_ROWS, row + TILE_ROWS, rows - TILE_ROWS, vectors, form);
}

/* As DEFINE_STRIP, but no tile ends inside a pair that the next one needs. */
INLINE void interleaved_strip(const Strip *s, const int form) {
    const i64 tiles = blocks(s->rows, CODE_TILE_ROWS), vectors = blocks(s->columns, LANES);
    const i64 step = s->next ? blocks(8 * PANEL, tiles) : 0;
    const char *ahead = !s->next ? s->b : tiles == 1 ? s->b + 1024 : s->next;
    for (i64 row = 0, rows; row < s->rows; row += rows, ahead += step * (s->depth / 8)) {
        const i64 left = s->rows - row;
        rows = row < s->starts_odd ? 1 : left <= 6 ? left : left <= 8 ? 4 : 6;
        switch (rows * 8 + vectors) {
            TILE_CASES(CODE_TILE_ROWS, 1, interleaved_tile, form)
            TILE_CASES(CODE_TILE_ROWS, 2, interleaved_tile, form)
            TILE_CASES(CODE_TILE_ROWS, 3, interleaved_tile, form)
            TILE_CASES(CODE_TILE_ROWS, 4, interleaved_tile, form)
            TILE_CASES(CODE_TILE_ROWS, 5, interleaved_tile, form)
            TILE_CASES(CODE_TILE_ROWS, 6, interleaved_tile, form)
        }
    }
}

static __attribute__((noinline)) void codes_strip(const Strip *s) { interleaved_strip(s, TO_CODES); }
static __attribute__((noinline)) void codes_to_floats_strip(const Strip *s) { interleaved_strip(s, TO_FLOATS); }

INLINE void state_tile(const Strip *s, i64 row, const int rows) {
    const int vectors = TILE_VECTORS;
    vi sums[CODE_TILE_ROWS][TILE_VECTORS];
    interleaved_sums(s, sums, s->a + 2 * row * s->a_stride_bytes, NULL, s->next, row ? 0 : 8 * PANEL, 2 * rows,
                     vectors);
    FOR_TILE (i, j) {
        const vf scale = load(s->scale + j * LANES);
        const vf high = fused(to_float(sums[2 * i][j]) * s->row_scales[row + i], scale, load(s->bias + j * LANES));
        const vf low = fused(to_float(sums[2 * i + 1][j]) * s->row_scales[s->rows + row + i], scale, splat(0));
        store((float *)s->out + (row + i) * s->out_stride + j * LANES, high + low);
    }
}

/* For state_products.h: a row of the state is a pair, of its high bytes and its low ones. */
static __attribute__((noinline)) void state_strip(const Strip *s) {
    i64 row = 0;
    for (; row + 3 <= s->rows; row += 3) state_tile(s, row, 3);
    if (s->rows - row == 2) state_tile(s, row, 2);
    if (s->rows - row == 1) state_tile(s, row, 1);
}
#endif
