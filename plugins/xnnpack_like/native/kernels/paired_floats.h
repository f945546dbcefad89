/* Float products for CPUs whose adders would idle beside their multipliers, as AMD's do.
 *
 * Of each four steps, the first two are one multiply by the identity in tiles.h, so four products take three.
 * That adds an input to a weight, which loses digits unless the two are alike in size. So both are balanced first, by
 * powers of two: the weights for each input and column (see balance.py), and each row as it is staged. An error is then
 * as small beside the row's and the column's sizes as the plain method's, and no row affects another.
 *
 * A panel is two halves, one after the other, and its depth is a multiple of 4. */

INLINE void aim_at_balanced(Strip *s, const char *rows, const float *terms, const float *scales) {
    s->a = rows, s->a_stride_bytes = float_row_bytes(s->depth), s->depth = round_up(s->depth, 4);
    s->row_terms = (const int32_t *)terms, s->row_scales = scales;
}

#if !SPARE_ADDERS
INLINE void balance_rows(FloatRows rows, const float *factors, char *to, float *terms, float *scales) {
    __builtin_trap();
}
INLINE void paired_strip(const Strip *s) { __builtin_trap(); }
static void pack_paired(const pack_args *p, i64 task, const Worker *worker) { __builtin_trap(); }
#else
enum { HALF = PANEL / 2 };

/* `own` gets each column's term, negated. */
static void pack_paired(const pack_args *p, i64 task, const Worker *worker) {
    const i64 channels = p->channels, taps = p->taps, depth = round_up(channels * taps, 4);
    const float *factors = p->matrix;
    vi *words = (vi *)worker->scratch;
    for (i64 j = 0; j < PANEL; j += LANES) {
        float *const first = (float *)p->out + (task * PANEL + j / HALF * HALF) * depth + j % HALF, *to = first;
        const vf scale = load((const float *)p->scale + task * PANEL + j),
                 inverse = choose(scale == 0, scale, 1 / scale);
        transpose_columns(p, task, j / LANES, 4, words);
        for (i64 tap = 0, k = 0; tap < taps; tap++)
            for (i64 c = 0; c < channels; c++, k++, to += HALF)
                store(to, (vf)words[c * taps + tap] * inverse * (factors[k] == 0 ? 0 : 1 / factors[k]));
        for (; to < first + depth * HALF; to += HALF) store(to, splat(0));
        vf own = {0};
        for (to = first; to < first + depth * HALF; to += 4 * HALF) own = multiply_add(-load(to), load(to + HALF), own);
        store((float *)p->own + task * PANEL + j, own);
    }
}

/* Copies rows to `to`, float_row_bytes apart, and gives each one's term, negated, and its scale.
 * A row too large or small to balance, or not finite, gets only the factors, and NaN for its scale. */
static void balance_rows(FloatRows rows, const float *factors, char *to, float *terms, float *scales) {
    const i64 depth = rows.depth, last = (depth - 1) / LANES * LANES, stride = float_row_bytes(depth);
    const float share = 1 / (float)depth;
    for (i64 i = 0; i < rows.count; i++) {
        const float *x = (const float *)(rows.first + i * rows.stride_bytes);
        float *row = (float *)(to + i * stride);
        vf squares[2] = {{0}}, own[2] = {{0}};
        vi any = {0};
#define BALANCE_STEP(k, value, chain)                                \
    do {                                                             \
        const vf raw = value, v = raw * load(factors + (k));         \
        store(row + (k), v), any |= (vi)raw;                         \
        squares[chain] = multiply_add(v, v, squares[chain]);         \
        own[chain] = multiply_add(v, (vf)((vq)v >> 32), own[chain]); \
    } while (0)
        i64 k = 0;
        for (; k + LANES < last; k += 2 * LANES)
            UNROLLED_FOR (int j = 0; j < 2; j++) BALANCE_STEP(k + j * LANES, load(x + k + j * LANES), j);
        if (k < last) BALANCE_STEP(k, load(x + k), 0);
        BALANCE_STEP(last, load_n(x + last, depth - last), 1);
        const int32_t power = ((((vi)splat(lane_sum(squares[0] + squares[1]) * share))[0] >> 23 & 255) - 126) >> 1;
        vf term = own[0] + own[1];
        term += SWAPPED(term, 8), term += SWAPPED(term, 4);
        terms[i] = -term[0];
        if (power >= -40 && power <= 40) scales[i] = ((vf)splat_int((127 + power) << 23))[0];
        else scales[i] = lane_sum_int((any & INT32_MAX) != 0) ? NAN : 0;
    }
    for (i64 i = 0; i < rows.count; i++) {
        const float inverse = scales[i] > 0 ? 1 / scales[i] : 1;
        float *row = (float *)(to + i * stride);
        for (i64 k = 0; k <= last; k += LANES) store(row + k, load(row + k) * inverse);
        terms[i] *= inverse * inverse;
    }
}

#define WEIGHTS(step) (b + j / 2 * half + (step) * HALF + j % 2 * LANES)

INLINE void paired_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors) {
    vf sums[PAIRED_ROWS][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = load(s->initial + j * LANES) + ((const float *)s->row_terms)[row + i];
    const i64 stride = s->a_stride_bytes / 4, half = s->depth * HALF;
    const float *a = (const float *)s->a + row * stride;
    for (const float *b = (const float *)s->b, *end = b + half; b < end; a += 4, b += 4 * HALF, ahead += 2 * step) {
        vf w[4][TILE_VECTORS];
        UNROLLED_FOR (int j = 0; j < 2; j++) __builtin_prefetch(ahead + j * step, 0, 2);
        UNROLLED_FOR (int k = 0; k < 4; k++)
            UNROLLED_FOR (int j = 0; j < vectors; j++) w[k][j] = load_once(WEIGHTS(k));
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            const float *x = a + i * stride;
            UNROLLED_FOR (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add(x[0] + w[1][j], x[1] + w[0][j], sums[i][j]);
            UNROLLED_FOR (int k = 2; k < 4; k++)
                UNROLLED_FOR (int j = 0; j < vectors; j++) sums[i][j] = multiply_add(splat(x[k]), w[k][j], sums[i][j]);
        }
    }
    FOR_TILE (i, j)
        sums[i][j] = fused(sums[i][j] * s->row_scales[row + i], load(s->scale + j * LANES), load(s->bias + j * LANES));
    finish_floats(s, sums, row, 0, min(rows, TILE_ROWS), vectors);
    if (rows > TILE_ROWS) finish_floats(s, sums + TILE_ROWS, row + TILE_ROWS, 0, rows - TILE_ROWS, vectors);
}

/* The plain method, on the weights at their own size. */
static void unbalanced_row(const Strip *s, i64 row) {
    const float *a = (const float *)(s->a + row * s->a_stride_bytes), *b = (const float *)s->b;
    const i64 half = s->depth * HALF;
    vf sums[TILE_VECTORS];
    UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++) sums[j] = load(s->bias + j * LANES);
    for (i64 k = 0; k < s->depth; k++)
        UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++)
            sums[j] = multiply_add(splat(a[k]), load(WEIGHTS(k)) * load(s->scale + j * LANES), sums[j]);
    finish_ragged(s, (const float *)sums, row, 1);
}

static void paired_rows(const Strip *whole, i64 first, i64 end) {
    const i64 half_bytes = 4 * HALF * whole->depth, tiles = (uint32_t)(end - first + PAIRED_ROWS - 1) / PAIRED_ROWS;
    /* So few rows need a whole panel to hide the multiplier's latency. */
#define FEW_ROWS(n) \
    if (end - first == n && whole->columns > PANEL - LANES) return paired_tile(whole, first, whole->b, 0, n, 4);
    FEW_ROWS(1)
    FEW_ROWS(2)
    Strip s = *whole;
    for (i64 column = 0; column < whole->columns; column += HALF) {
        const char *next = column + HALF < whole->columns ? s.b + half_bytes : whole->next;
        const i64 step = next ? (uint32_t)(2 * 4 * HALF + tiles - 1) / (uint32_t)tiles : 0;
        const char *ahead = next ? next : s.b;
        s.columns = min(HALF, whole->columns - column);
        for (i64 row = first, rows; row < end; row += rows, ahead += step * s.depth / 2) {
            rows = next_tile(end - row, PAIRED_ROWS);
#define ROWS_CASE(n)                                                    \
    case n:                                                             \
        if (s.columns > LANES) paired_tile(&s, row, ahead, step, n, 2); \
        else paired_tile(&s, row, ahead, step, n, 1);                   \
        break;
            switch (rows) {
                ROWS_CASE(1)
                ROWS_CASE(2)
                ROWS_CASE(3)
                ROWS_CASE(4)
                ROWS_CASE(5)
                ROWS_CASE(6)
                ROWS_CASE(7)
                ROWS_CASE(8)
            }
        }
        s.b += half_bytes, s.initial += HALF, s.scale += HALF, s.bias += HALF, s.out = (float *)s.out + HALF;
        if (s.residual) s.residual += HALF;
    }
}

static void paired_strip(const Strip *s) {
    for (i64 first = 0, end; first < s->rows; first = end + 1) {
        for (end = first; end < s->rows && s->row_scales[end] >= 0;) end++;
        if (first < end) paired_rows(s, first, end);
        if (end < s->rows) unbalanced_row(s, end);
    }
}
#undef WEIGHTS
#endif
