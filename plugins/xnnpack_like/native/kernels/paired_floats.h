/* Float products for CPUs whose adders would idle beside their multipliers, as AMD's do.
 *
 * A step takes two inputs from the first two thirds of the depth, and one from the last third. The two are one multiply,
 * by the identity in tiles.h, so three products take two multiplies and two additions, which fills every pipe.
 * That adds an input to a weight, which loses digits unless the two are alike in size. So both are balanced first, by
 * powers of two: the weights for each input and column (see balance.py), and each row as it is staged. An error is then
 * as small beside the row's and the column's sizes as the plain method's, and no row affects another.
 *
 * A panel is two halves, one after the other, in the order of the steps. Its depth is a multiple of 3. */

INLINE void aim_at_balanced(Strip *s, const char *rows, const float *terms, const float *scales) {
    s->a = rows, s->a_stride_bytes = float_row_bytes(s->depth), s->depth = round_up(s->depth, 3);
    s->row_terms = (const int32_t *)terms, s->row_scales = scales;
}

#if !SPARE_ADDERS
INLINE void balance_rows(FloatRows rows, const float *factors, char *to, float *terms, float *scales) { __builtin_trap(); }
INLINE void paired_strip(const Strip *s) { __builtin_trap(); }
static void pack_paired(const pack_args *p, i64 task, const Worker *worker) { __builtin_trap(); }
#else
enum { HALF = PANEL / 2 };

/* The row of a panel that holds input k's weights. */
INLINE i64 place_of(i64 k, i64 steps) { return k < 2 * steps ? k / 2 * 3 + k % 2 : (k - 2 * steps) * 3 + 2; }

/* `own` gets each column's term, negated. */
static void pack_paired(const pack_args *p, i64 task, const Worker *worker) {
    const i64 channels = p->channels, taps = p->taps, steps = blocks(channels * taps, 3);
    const float *factors = p->matrix;
    vi *words = (vi *)worker->scratch;
    for (i64 j = 0; j < PANEL; j += LANES) {
        float *const first = (float *)p->out + (task * PANEL + j / HALF * HALF) * 3 * steps + j % HALF;
        const vf scale = load((const float *)p->scale + task * PANEL + j), inverse = choose(scale == 0, scale, 1 / scale);
        transpose_columns(p, task, j / LANES, 4, words);
        i64 k = 0;
        for (i64 tap = 0; tap < taps; tap++)
            for (i64 c = 0; c < channels; c++, k++)
                store(first + place_of(k, steps) * HALF, (vf)words[c * taps + tap] * inverse * (factors[k] == 0 ? 0 : 1 / factors[k]));
        for (; k < 3 * steps; k++) store(first + place_of(k, steps) * HALF, splat(0));
        vf own = {0};
        for (const float *to = first; to < first + 3 * steps * HALF; to += 3 * HALF) own = multiply_add(-load(to), load(to + HALF), own);
        store((float *)p->own + task * PANEL + j, own);
    }
}

/* The power of two nearest a row's size, once it has the factors. 0 for a row of zeros, and NaN for one that is too
 * large or small to balance, or not finite. */
INLINE float scale_of_row(const float *x, const float *factors, i64 depth, float share) {
    vf squares[2] = {{0}};
    i64 k = 0;
    for (; k + 2 * LANES <= depth; k += 2 * LANES)
        UNROLL for (int j = 0; j < 2; j++) {
            const vf v = load(x + k + j * LANES) * load(factors + k + j * LANES);
            squares[j] = multiply_add(v, v, squares[j]);
        }
    for (; k < depth; k += LANES) {
        const vf v = load_n(x + k, depth - k) * load(factors + k);
        squares[0] = multiply_add(v, v, squares[0]);
    }
    const int32_t power = ((((vi)splat(lane_sum(squares[0] + squares[1]) * share))[0] >> 23 & 255) - 126) >> 1;
    if (power >= -40 && power <= 40) return ((vf)splat_int((127 + power) << 23))[0];
    vi any = {0};
    for (k = 0; k < depth; k += LANES) any |= (vi)load_n(x + k, depth - k);
    return lane_sum_int((any & INT32_MAX) != 0) ? NAN : 0;
}

/* Copies rows to `to`, float_row_bytes apart, and gives each one's term, negated, and its scale.
 * A row that cannot be balanced gets only the factors. */
static void balance_rows(FloatRows rows, const float *factors, char *to, float *terms, float *scales) {
    enum { RUN = 8 }; /* rows that wait together for their sums, and stay in the first-level cache meanwhile */
    const i64 depth = rows.depth, paired = 2 * blocks(depth, 3), whole = min(paired, depth) / LANES * LANES;
    const float share = 1 / (float)depth;
    const vi last_pairs = first_lanes(paired - whole);
    for (i64 first = 0; first < rows.count; first += RUN) {
        const i64 end = min(first + RUN, rows.count);
        for (i64 i = first; i < end; i++) scales[i] = scale_of_row((const float *)(rows.first + i * rows.stride_bytes), factors, depth, share);
        for (i64 i = first; i < end; i++) {
            const float *x = (const float *)(rows.first + i * rows.stride_bytes), inverse = scales[i] > 0 ? 1 / scales[i] : 1;
            float *row = (float *)(to + i * float_row_bytes(depth));
            vf own = {0};
            row[depth] = row[depth + 1] = 0;
            for (i64 k = 0; k < depth; k += LANES) {
                vf v = load_n(x + k, depth - k) * load(factors + k) * inverse;
                store(row + k, v);
                if (k == whole) v = (vf)((vi)v & last_pairs);
                if (k <= whole) own = multiply_add(v, (vf)((vq)v >> 32), own);
            }
            terms[i] = -lane_sum(own);
        }
    }
}

#define WEIGHTS(step) (b + j / 2 * half + (step) * HALF + j % 2 * LANES)

INLINE void paired_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors) {
    vf sums[PAIRED_ROWS][TILE_VECTORS];
    FOR_TILE sums[i][j] = load(s->initial + j * LANES) + ((const float *)s->row_terms)[row + i];
    const i64 stride = s->a_stride_bytes / 4, half = s->depth * HALF;
    const float *pairs = (const float *)s->a + row * stride, *singles = pairs + (uint32_t)s->depth / 3 * 2;
    for (const float *b = (const float *)s->b, *end = b + half; b < end; b += 3 * HALF, ahead += 2 * step) {
        vf w[3][TILE_VECTORS];
        UNROLL for (int j = 0; j < 2; j++) __builtin_prefetch(ahead + j * step, 0, 2);
        UNROLL for (int k = 0; k < 3; k++)
            UNROLL for (int j = 0; j < vectors; j++) w[k][j] = load_once(WEIGHTS(k));
        UNROLL for (int i = 0; i < rows; i++) {
            const float *x = pairs + i * stride;
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = multiply_add(x[0] + w[1][j], x[1] + w[0][j], sums[i][j]);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = multiply_add(splat(singles[i * stride]), w[2][j], sums[i][j]);
        }
        pairs = stepped(pairs, 8), singles = stepped(singles, 4);
    }
    FOR_TILE sums[i][j] = fused(sums[i][j] * s->row_scales[row + i], load(s->scale + j * LANES), load(s->bias + j * LANES));
    finish_floats(s, sums, row, 0, min(rows, TILE_ROWS), vectors);
    if (rows > TILE_ROWS) finish_floats(s, sums + TILE_ROWS, row + TILE_ROWS, 0, rows - TILE_ROWS, vectors);
}

/* Each is a function of its own. Inlined, the loops around it would keep their counters in vector registers. */
#define PAIRED_SIZES(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define DEFINE_PAIRED_TILE(n)                                                              \
    static void paired_tile_##n(const Strip *s, i64 row, const char *ahead, i64 step) {    \
        if (s->columns > LANES) paired_tile(s, row, ahead, step, n, 2);                    \
        else paired_tile(s, row, ahead, step, n, 1);                                       \
    }
#define PAIRED_TILE(n) paired_tile_##n,
PAIRED_SIZES(DEFINE_PAIRED_TILE)
static void (*const PAIRED_TILES[])(const Strip *s, i64 row, const char *ahead, i64 step) = {PAIRED_SIZES(PAIRED_TILE)};

/* The plain method, on the weights at their own size. */
static void unbalanced_row(const Strip *s, i64 row) {
    const float *a = (const float *)(s->a + row * s->a_stride_bytes), *b = (const float *)s->b;
    const i64 half = s->depth * HALF;
    vf sums[TILE_VECTORS];
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) sums[j] = load(s->bias + j * LANES);
    for (i64 k = 0; k < s->depth; k++)
        UNROLL for (int j = 0; j < TILE_VECTORS; j++)
            sums[j] = multiply_add(splat(a[k]), load(WEIGHTS(place_of(k, s->depth / 3))) * load(s->scale + j * LANES), sums[j]);
    finish_ragged(s, (const float *)sums, row, 1);
}

static void paired_rows(const Strip *whole, i64 first, i64 end) {
    const i64 half_bytes = 4 * HALF * whole->depth, tiles = (uint32_t)(end - first + PAIRED_ROWS - 1) / PAIRED_ROWS;
    /* So few rows need a whole panel to hide the multiplier's latency. */
#define FEW_ROWS(n) \
    if (end - first == n && whole->columns > PANEL - LANES) return paired_tile(whole, first, whole->b, 0, n, 4);
    FEW_ROWS(1) FEW_ROWS(2)
    Strip s = *whole;
    for (i64 column = 0; column < whole->columns; column += HALF) {
        const char *next = column + HALF < whole->columns ? s.b + half_bytes : whole->next;
        const i64 step = next ? (uint32_t)(3 * 4 * HALF / 2 + tiles - 1) / (uint32_t)tiles : 0;
        const char *ahead = next ? next : s.b;
        s.columns = min(HALF, whole->columns - column);
        for (i64 row = first, rows; row < end; row += rows, ahead += 2 * step * ((uint32_t)s.depth / 3)) {
            rows = next_tile(end - row, PAIRED_ROWS);
            PAIRED_TILES[rows - 1](&s, row, ahead, step);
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
