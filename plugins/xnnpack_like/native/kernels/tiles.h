/* The register tiles under every matrix product. A strip is some rows times one panel of PANEL columns.
 *
 * A panel is PANEL 32-bit lanes wide, zero-padded, one row after another. A lane holds one float, two int16
 * or four int8 of its column, so every load in the inner loops is whole and in order. A panel of
 * 16-bit floats has lanes of 16 bits. */

typedef struct {
    const char *a, *b;
    i64 a_stride_bytes, depth, rows, columns;
    const char *next; /* what to prefetch meanwhile, or NULL: the next panel, or else `next_bytes` of something */
    i64 next_bytes;
    const float *bias, *residual;
    void *out;
    i64 out_stride; /* the residual's too */
    int clamps, rounds; /* rounding to integers is for whole vectors of clamped results */
    float low, high;
    /* Integer strips start from initial[column] + row_terms[row] + row_factors[row] * column_factors[column]. */
    const int32_t *initial, *row_terms, *row_factors, *column_factors;
    const int32_t *column_sums; /* of the weights */
    int doubled; /* the panel's width in vectors, if it is one of narrow_tiles.h */
    const i64 *starts; /* these two are for windows.h */
    i64 run_bytes;
    int bytes; /* see byte_tiles.h */
    int starts_odd; /* with the second row of a pair; see interleaved_tiles.h */
    const float *scale, *row_scales;
    int32_t out_zero, out_is_signed;
} Strip;

#define FOR_TILE(i, j)                      \
    UNROLLED_FOR (int i = 0; i < rows; i++) \
        UNROLLED_FOR (int j = 0; j < vectors; j++)
#define FOR_TILE_AT(i, j, pointer, stride_bytes)                                      \
    UNROLLED_FOR (int i = 0; i < rows; i++, pointer = stepped(pointer, stride_bytes)) \
        UNROLLED_FOR (int j = 0; j < vectors; j++)
/* One vector's rows are too few to hide the multiplier's latency, so its odd steps have sums of their own. */
#define CHAIN(step) sums[i][vectors == 1 ? (step) : j]
#define WIDTH(rest) (j == vectors - 1 ? (rest) : LANES)

/* The tile is copied to memory first, as its tail's calls would otherwise make the compiler spill everywhere. */
static void finish_ragged(const Strip *s, const float *tile, i64 row, int rows) {
    for (int i = 0; i < rows; i++)
        for (i64 j = 0; j < s->columns; j += LANES) {
            const i64 at = (row + i) * s->out_stride + j, n = s->columns - j;
            vf y = load(tile + i * PANEL + j);
            if (s->residual) y += load_n(s->residual + at, n);
            store_n((float *)s->out + at, s->clamps ? clamp(y, splat(s->low), splat(s->high)) : y, n);
        }
}

INLINE void finish_floats(const Strip *s, vf sums[][TILE_VECTORS], i64 row, int rounds, const int rows,
                          const int vectors) {
    const i64 stride = s->out_stride;
    const i64 rest = MASKED_TAILS ? s->columns - (vectors - 1) * LANES : LANES;
    if (!MASKED_TAILS && s->columns != vectors * LANES) {
        float tile[TILE_ROWS * PANEL];
        FOR_TILE (i, j) store(tile + i * PANEL + j * LANES, sums[i][j]);
        return finish_ragged(s, tile, row, rows);
    }
    if (s->residual) {
        const float *residual = s->residual + row * stride;
        FOR_TILE_AT (i, j, residual, 4 * stride) sums[i][j] += load_n(residual + j * LANES, WIDTH(rest));
    }
    if (s->clamps) {
        const vf low = splat(s->low), high = splat(s->high);
        FOR_TILE (i, j) sums[i][j] = clamp(sums[i][j], low, high);
    }
    if (rounds)
        FOR_TILE (i, j) sums[i][j] = sums[i][j] + 0x1.8p23f - 0x1.8p23f;
    float *out = (float *)s->out + row * stride;
    if (rest == LANES)
        FOR_TILE_AT (i, j, out, 4 * stride) store(out + j * LANES, sums[i][j]);
    else
        FOR_TILE_AT (i, j, out, 4 * stride) store_n(out + j * LANES, sums[i][j], WIDTH(rest));
}

INLINE void f32_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors,
                     const int type) {
    vf sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = s->bias ? load(s->bias + j * LANES) : splat(0);
    UNROLLED_FOR (int i = 0; i < rows * (vectors == 1); i++) sums[i][1] = splat(-0.0f);
    const i64 stride = s->a_stride_bytes;
    const char *a = s->a + row * stride;
    const i64 b_step = PANEL * type_bytes(type);
    const char *b = s->b, *end = b + s->depth * b_step;
#define F32_STEP(k)                                                                                                 \
    do {                                                                                                            \
        vf weights[TILE_VECTORS];                                                                                   \
        UNROLLED_FOR (int j = 0; j < vectors; j++)                                                                  \
            weights[j] = load_as_floats(b + (k) * b_step + j * LANES * type_bytes(type), LANES, type);              \
        FOR_TILE (i, j) CHAIN(k) = multiply_add(splat(((const float *)(a + i * stride))[k]), weights[j], CHAIN(k)); \
    } while (0)
    for (; b + b_step < end; a += 8, b += 2 * b_step, ahead += 2 * step) {
        /* decoding, which waits for memory. */
        __builtin_prefetch(ahead + (rows == 1 && is_half(type) ? 3072 : 0), 0, 2);
        if (VECTOR_BYTES == 64 && type == TYPE_float32) __builtin_prefetch(ahead + step, 0, 2);
        if (vectors == 4 && rows > 3 && type == TYPE_float32) /* so that two tiles cover every line of a panel */
            __builtin_prefetch(ahead + step / 2, 0, 2), __builtin_prefetch(ahead + step + step / 2, 0, 2);
        F32_STEP(0);
        F32_STEP(1);
    }
    if (b < end) F32_STEP(0);
    UNROLLED_FOR (int i = 0; i < rows * (vectors == 1); i++) sums[i][0] += sums[i][1];
    finish_floats(s, sums, row, 0, rows, vectors);
}

/* Four more products for each lane, from int16 pairs: a0 with b0, and a1 with b1.
 *
 * Without a dot-product instruction the multiplier is the limit, and Winograd's inner-product identity halves
 * its work: (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1. The last two terms each depend on one operand
 * only, so they are taken off in advance, in row_terms and initial. It is exact modulo 2^32. */
INLINE vi four_products(vi sums, vh a0, vh a1, vh b0, vh b1, const int pairs) {
    return pairs ? pair_products(sums, a0 + b1, a1 + b0) : pair_products(pair_products(sums, a0, b0), a1, b1);
}

/* With their signs. A byte multiply does that in one instruction, where shifts take two. */
INLINE vh low_bytes_of(vh x) {
#if BYTE_TILE_ROWS
    return byte_products(splat_int(0x00010001), (vi)x);
#else
    return (vh)((vuh)x << 8) >> 8;
#endif
}

/* Lanes whose sum is that of a0 a1 over the int16 quads in x. */
INLINE vi own_products(vi sums, vh x) { return pair_products(sums, x, (vh)((vq)x >> 32)); }
INLINE int32_t own_sum(vi x) { /* the odd lanes are zero */
    if (LANES > 8) x += SWAPPED(x, 8 % LANES);
    if (LANES > 4) x += SWAPPED(x, 4 % LANES);
    return (x + SWAPPED(x, 2))[0];
}

#if !PACKS
INLINE void finish_codes(const Strip *s, vi sums[][TILE_VECTORS], i64 row, const int rows, const int vectors) {
    const vf low = splat(s->low), high = splat(s->high);
    const int whole = s->columns == vectors * LANES;
    const float *scale = s->scale, *bias = s->bias;
    const int32_t zero = s->out_zero;
    uint8_t tile[TILE_ROWS * PANEL], *out = (uint8_t *)s->out + row * s->out_stride, *to = whole ? out : tile;
    const i64 to_stride = whole ? s->out_stride : PANEL;
    FOR_TILE_AT (i, j, to, to_stride) {
        const vf real = fused(to_float(sums[i][j]), load(scale + j * LANES), load(bias + j * LANES));
        narrow(to + j * LANES, nearest(clamp(real, low, high)) + zero);
    }
    for (int i = 0; !whole && i < rows; i++) memcpy(out + i * s->out_stride, tile + i * PANEL, (size_t)s->columns);
}
#else
/* Requantizes four vectors into one. Saturation and a byte's maximum stand for the lower clamp. */
typedef struct {
    vf high;
    int32_t flip;
    int16_t zero;
    int8_t least;
} Packer;

INLINE Packer packer_of(float low, float high, int32_t zero, int is_signed) {
    zero -= is_signed ? 0 : 128;
    return (Packer){splat(high), is_signed ? 0 : (int32_t)0x80808080u, (int16_t)zero, (int8_t)((int32_t)low + zero)};
}

INLINE vi packed_reals(Packer p, const vf *reals, const int count) {
    vi x[4] = {{0}};
    UNROLLED_FOR (int j = 0; j < count; j++) x[j] = nearest(at_most(reals[j], p.high));
    return pack_bytes(x, p.zero, p.least) ^ p.flip;
}

INLINE vi requantized(Packer p, const vi sums[4], const float *scale, const float *bias, const int vectors) {
    vf reals[4];
    UNROLLED_FOR (int j = 0; j < vectors; j++)
        reals[j] = fused(to_float(sums[j]), load(scale + j * LANES), load(bias + j * LANES));
    return packed_reals(p, reals, vectors);
}

/* One or two of them, from the first on, which is a multiple of their count. */
INLINE void store_quarters(void *to, vi x, const int first, const int count) {
    typedef int32_t quarter __attribute__((vector_size(LANES), aligned(1), may_alias));
    typedef int32_t half __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
    const union {
        vi whole;
        quarter quarters[4];
        half halves[2];
    } parts = {x};
    if (count == 1) *(quarter *)to = parts.quarters[first];
    else *(half *)to = parts.halves[first / 2];
}

/* Rows of one or two whole vectors share the packing. */
INLINE void finish_narrow(const Strip *s, Packer packer, vi sums[][TILE_VECTORS], uint8_t *out, const int rows,
                          const int vectors) {
    const int together = 4 / vectors;
    const i64 stride = s->out_stride;
    vf reals[TILE_ROWS * 2];
    FOR_TILE (i, j)
        reals[i * vectors + j] = fused(to_float(sums[i][j]), load(s->scale + j * LANES), load(s->bias + j * LANES));
    UNROLLED_FOR (int first = 0; first < rows; first += together) {
        const int count = min(together, rows - first);
        const vi packed = in_order(packed_reals(packer, reals + first * vectors, count * vectors));
        UNROLLED_FOR (int i = 0; i < count; i++, out = stepped(out, stride))
            store_quarters(out, packed, i * vectors, vectors);
    }
}

INLINE void finish_codes(const Strip *s, vi sums[][TILE_VECTORS], i64 row, const int rows, const int vectors) {
    const Packer packer = packer_of(s->low, s->high, s->out_zero, s->out_is_signed);
    const i64 stride = s->out_stride, n = s->columns;
    uint8_t *out = (uint8_t *)s->out + row * stride;
    /* Where rows follow each other, one may run over into those that the strip has yet to write. */
    const int whole = n == vectors * LANES || (n == stride && (s->rows - row - rows + 1) * n >= vectors * LANES);
    if (vectors <= 2 && whole) return finish_narrow(s, packer, sums, out, rows, vectors);
    vi codes[TILE_ROWS];
    UNROLLED_FOR (int i = 0; i < rows; i++)
        codes[i] = in_order(requantized(packer, sums[i], s->scale, s->bias, vectors));
    UNROLLED_FOR (int i = 0; i < rows; i++, out = stepped(out, stride)) {
        if (vectors > 2 && whole) memcpy(out, codes + i, (size_t)vectors * LANES);
        else store_bytes(out, codes[i], n);
    }
}
#endif

/* With neither TO_, the sums are stored as they are. */
enum { WIDE_WEIGHTS = 1, TO_CODES = 2, TO_FLOATS = 4, PAIRS = 8 };

INLINE void finish_sums(const Strip *s, vi sums[][TILE_VECTORS], i64 row, const int rows, const int vectors,
                        const int form) {
    if (form & TO_FLOATS) {
        vf results[TILE_ROWS][TILE_VECTORS];
        FOR_TILE (i, j) results[i][j] = to_float(sums[i][j]);
        if (s->row_scales)
            FOR_TILE (i, j) results[i][j] *= s->row_scales[row + i];
        FOR_TILE (i, j) results[i][j] = fused(results[i][j], load(s->scale + j * LANES), load(s->bias + j * LANES));
        finish_floats(s, results, row, s->rounds, rows, vectors);
    } else if (form & TO_CODES) {
        finish_codes(s, sums, row, rows, vectors);
    } else {
        int32_t *out = (int32_t *)s->out + row * PANEL;
        FOR_TILE (i, j) store(out + i * PANEL + j * LANES, (vf)sums[i][j]);
    }
}

#if !PAIRED
/* One or two rows of a narrow panel have too few sums to hide a dot product's latency, so steps take turns among
 * eight. Returns the depth that is done, which is 0 for any other tile. */
INLINE i64 dots_in_turns(const Strip *s, vi sums[][TILE_VECTORS], const char *a, const char *b, const char *ahead,
                         i64 step, const int rows, const int vectors) {
    if (TILE_VECTORS != 2 || vectors != 2 || rows > 2) return 0;
    const int turns = 4 / rows;
    const i64 stride = s->a_stride_bytes, depth = s->depth / (4 * turns) * (4 * turns);
    vi parts[4][2];
    UNROLLED_FOR (int p = 0; p < 4; p++) parts[p][0] = parts[p][1] = (vi){0};
    for (const char *end = a + depth; a < end; a += 4 * turns, b += 4 * turns * PANEL, ahead += turns * step) {
        UNROLLED_FOR (int p = 0; p < 4; p++) {
            const int turn = p / rows;
            const vi codes = splat_word(a + p % rows * stride + 4 * turn);
            if (p % rows == 0) __builtin_prefetch(ahead + turn * step, 0, 2);
            UNROLLED_FOR (int j = 0; j < 2; j++)
                parts[p][j] = quad_products(parts[p][j], codes, (vi)load_once(b + 4 * turn * PANEL + j * VECTOR_BYTES));
        }
    }
    UNROLLED_FOR (int p = 0; p < 4; p++) sums[p % rows][0] += parts[p][0], sums[p % rows][1] += parts[p][1];
    return depth;
}
#endif

INLINE void integer_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors,
                         const int form) {
    vi sums[TILE_ROWS][TILE_VECTORS];
    const int pairs = PAIRED || form & PAIRS;
    FOR_TILE (i, j) sums[i][j] = load_int(s->initial + j * LANES) + (pairs ? s->row_terms[row + i] : 0);
    if (!(form & WIDE_WEIGHTS) && s->column_factors)
        FOR_TILE (i, j) sums[i][j] += load_int(s->column_factors + j * LANES) * s->row_factors[row + i];
    const i64 stride = s->a_stride_bytes, b_step = (form & WIDE_WEIGHTS ? 8 : 4) * PANEL;
    const char *a = s->a + row * stride, *b = s->b, *end = b + s->depth / 4 * b_step;
#if !PAIRED
    if (vectors == 1 && !(form & WIDE_WEIGHTS)) {
        FOR_TILE (i, j) CHAIN(1) = (vi){0};
        for (; b + b_step < end; a += 8, b += 2 * b_step)
            UNROLLED_FOR (int k = 0; k < 2; k++)
                FOR_TILE (i, j)
                    CHAIN(k) = quad_products(CHAIN(k), splat_word(a + i * stride + 4 * k), load_int(b + k * b_step));
        FOR_TILE (i, j) CHAIN(0) += CHAIN(1);
    }
    const i64 done = form & WIDE_WEIGHTS ? 0 : dots_in_turns(s, sums, a, b, ahead, step, rows, vectors);
    a += done, b += done * PANEL, ahead += done / 4 * step;
#endif
    for (; b < end; b += b_step, ahead += step) {
        __builtin_prefetch(ahead, 0, 2);
        if (VECTOR_BYTES == 64 && form & WIDE_WEIGHTS) __builtin_prefetch(ahead + step / 2, 0, 2);
#if !PAIRED
        if (!(form & WIDE_WEIGHTS)) {
            vi weights[TILE_VECTORS];
            UNROLLED_FOR (int j = 0; j < vectors; j++) weights[j] = load_int(b + j * VECTOR_BYTES);
            FOR_TILE (i, j) sums[i][j] = quad_products(sums[i][j], splat_word(a + i * stride), weights[j]);
            a += 4;
            continue;
        }
#endif
        vh b0[TILE_VECTORS], b1[TILE_VECTORS];
        UNROLLED_FOR (int j = 0; j < vectors; j++) {
            const vh word = (vh)load(b + j * VECTOR_BYTES);
            b0[j] = form & WIDE_WEIGHTS ? word : low_bytes_of(word);
            b1[j] = form & WIDE_WEIGHTS ? (vh)load(b + 4 * PANEL + j * VECTOR_BYTES) : word >> 8;
        }
        FOR_TILE (i, j)
            sums[i][j] = four_products(sums[i][j], (vh)splat_word(a + i * stride), (vh)splat_word(a + i * stride + 4),
                                       b0[j], b1[j], pairs);
        a += 8;
    }
    finish_sums(s, sums, row, rows, vectors, form);
}

/* Middling tiles beat full ones and a sliver, so the last few share their rows evenly. */
INLINE i64 next_tile(i64 left, const int most) {
    UNROLLED_FOR (int tiles = 4; tiles > 0; tiles--)
        if (left > (tiles - 1) * most)
            return left > tiles * most ? most : (i64)((uint32_t)(left + tiles - 1) / (uint32_t)tiles);
    return left;
}

#define TILE_CASE(MOST, ROWS, VECTORS, TILE, ...)                                                  \
    case ROWS * 8 + VECTORS:                                                                       \
        if (ROWS <= MOST && VECTORS <= TILE_VECTORS)                                               \
            TILE(s, row, ahead, step, min(ROWS, MOST), min(VECTORS, TILE_VECTORS), ##__VA_ARGS__); \
        break;
#define TILE_CASES(MOST, ROWS, ...)       \
    TILE_CASE(MOST, ROWS, 1, __VA_ARGS__) \
    TILE_CASE(MOST, ROWS, 2, __VA_ARGS__) \
    TILE_CASE(MOST, ROWS, 3, __VA_ARGS__) \
    TILE_CASE(MOST, ROWS, 4, __VA_ARGS__)

/* Defines a function that covers a strip with tiles of up to MOST rows, each size compiled on its own.
 * `steps` is the number of the tile's prefetches, over which those of the next panel are spread. */
#define DEFINE_STRIP(name, MOST, steps, step_bytes, ...)                                                  \
    static __attribute__((noinline)) void name(const Strip *s) {                                          \
        const uint32_t tiles = (uint32_t)blocks(s->rows, MOST);                                           \
        const uint32_t vectors = (uint32_t)(s->doubled ? s->doubled : blocks(s->columns, LANES));         \
        const uint32_t span = s->next_bytes ? (uint32_t)s->next_bytes / (uint32_t)(steps) : (step_bytes); \
        const i64 step = !s->next ? 0 : tiles == 1 ? (step_bytes) : (span + tiles - 1) / tiles;           \
        const char *ahead = !s->next ? s->b : tiles == 1 ? s->b + 1024 : s->next;                         \
        for (i64 row = 0, rows; row < s->rows; row += rows, ahead += step * (steps)) {                    \
            rows = next_tile(s->rows - row, MOST);                                                        \
            switch (rows * 8 + vectors) {                                                                 \
                TILE_CASES(MOST, 1, __VA_ARGS__)                                                          \
                TILE_CASES(MOST, 2, __VA_ARGS__)                                                          \
                TILE_CASES(MOST, 3, __VA_ARGS__)                                                          \
                TILE_CASES(MOST, 4, __VA_ARGS__)                                                          \
                TILE_CASES(MOST, 5, __VA_ARGS__)                                                          \
                TILE_CASES(MOST, 6, __VA_ARGS__)                                                          \
            }                                                                                             \
        }                                                                                                 \
    }

DEFINE_STRIP(f32_strip, TILE_ROWS, s->depth, 4 * PANEL, f32_tile, TYPE_float32)
DEFINE_STRIP(f16_strip, TILE_ROWS, s->depth, 2 * PANEL, f32_tile, TYPE_float16)
DEFINE_STRIP(bf16_strip, TILE_ROWS, s->depth, 2 * PANEL, f32_tile, TYPE_bfloat16)
#if !INTERLEAVED
DEFINE_STRIP(codes_strip, CODE_TILE_ROWS, s->depth / 4, 4 * PANEL, integer_tile, TO_CODES)
DEFINE_STRIP(codes_to_floats_strip, CODE_TILE_ROWS, s->depth / 4, 4 * PANEL, integer_tile, TO_FLOATS)
#endif
DEFINE_STRIP(wide_strip, WIDE_TILE_ROWS, s->depth / 4, 8 * PANEL, integer_tile, WIDE_WEIGHTS)
#if SPARE_ADDERS /* both steps' weights stay in registers, which leaves room for fewer rows */
DEFINE_STRIP(paired_wide_strip, 5, s->depth / 4, 8 * PANEL, integer_tile, WIDE_WEIGHTS | PAIRS)
#else
#define paired_wide_strip wide_strip
#endif
