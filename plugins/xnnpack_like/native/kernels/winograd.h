/* 3x3 convolutions at stride 1 by Winograd's F(2x2, 3x3) and F(4x4, 3x3): 2.25 and 4 times fewer products.
 *
 * A task transforms a block of input tiles, multiplies them point by point with the transformed weights
 * ([panel][point][channel][PANEL]), and transforms back. For codes every step is in integers, and exact:
 * inputs and weights fit int16, and the planner checks that the scaled results fit int32. */

/* One row or column of B^T d, for any vector type. */
#define TRANSFORM_INPUT(tile, d, out)                                                                      \
    if (tile == 2) {                                                                                       \
        out(0, d[0] - d[2]), out(1, d[1] + d[2]), out(2, d[2] - d[1]), out(3, d[1] - d[3]);                \
    } else {                                                                                               \
        const __typeof__(d[0]) p = d[4] - 4 * d[2], q = d[3] - 4 * d[1], r = d[4] - d[2], t = d[3] - d[1]; \
        out(0, 4 * (d[0] - d[2]) + r), out(1, p + q), out(2, p - q);                                       \
        out(3, r + (t + t)), out(4, r - (t + t)), out(5, d[5] - d[3] - 4 * t);                             \
    }

/* One row or column of A^T m. Integer weights of points 1, 2 and 5 are a quarter of their due, to fit int16. */
#define TRANSFORM_OUTPUT(tile, m, boost, out)                                                                    \
    if (tile == 2) {                                                                                             \
        out(0, m[0] + m[1] + m[2]), out(1, m[1] - m[2] - m[3]);                                                  \
    } else {                                                                                                     \
        const __typeof__(m[0]) p = boost(m[1] + m[2]), q = boost(m[1] - m[2]), r = m[3] + m[4], t = m[3] - m[4]; \
        out(0, m[0] + p + r), out(1, q + (t + t)), out(2, p + 4 * r), out(3, q + 8 * t + boost(m[5]));           \
    }
#define TIMES_1(x) (x)
#define TIMES_4(x) (4 * (x))

/* Applies a transform down the columns and then along the rows. READ and WRITE see the row y and the column x. */
#define TO_MIDDLE(i, value) (middle[i][x] = (value))
#define BOTH_WAYS(type, rows_out, READ, WRITE, TRANSFORM, ...)     \
    do {                                                           \
        type middle[6][6];                                         \
        UNROLL for (int x = 0; x < tile + 2; x++) {                \
            type d[6];                                             \
            UNROLL for (int y = 0; y < tile + 2; y++) d[y] = READ; \
            TRANSFORM(tile, d, ##__VA_ARGS__, TO_MIDDLE)           \
        }                                                          \
        UNROLL for (int y = 0; y < rows_out; y++) {                \
            TRANSFORM(tile, middle[y], ##__VA_ARGS__, WRITE)       \
        }                                                          \
    } while (0)

typedef struct {
    i64 image, y, x;
} Corner;

INLINE Corner corner_of(const winograd_args *w, i64 index, const int tile) {
    const uint32_t across = (uint32_t)blocks(w->out_width, tile), down = (uint32_t)blocks(w->out_height, tile),
                   i = (uint32_t)index;
    return (Corner){i / across / down, i / across % down * tile, i % across * tile};
}

INLINE void transform_tile(const winograd_args *w, Corner at, const char *padding, char *to, i64 point_bytes,
                           const i64 channel_bytes, const int tile, const int codes) {
    const char *sources[6][6];
    const i64 channels = w->channels, pixel = channels * (codes ? 1 : 4);
    const int is_signed = w->x_type == TYPE_int8;
    UNROLL for (int y = 0; y < tile + 2; y++)
        UNROLL for (int x = 0; x < tile + 2; x++) {
            const i64 iy = at.y + y - w->top, ix = at.x + x - w->left;
            const int inside = (uint64_t)iy < (uint64_t)w->in_height && (uint64_t)ix < (uint64_t)w->in_width;
            sources[y][x] =
                inside ? (const char *)w->x + ((at.image * w->in_height + iy) * w->in_width + ix) * pixel : padding;
        }
    /* The last vector steps back to end with the channels, of which codes have a vector's worth. */
    const i64 width = codes ? 2 * LANES : LANES;
    const int16_t zero = (int16_t)w->x_zero;
#define TO_POINT(i, value) store(to + (y * (tile + 2) + i) * point_bytes + c * channel_bytes, (vf)(value))
    if (!codes && channels < width) {
        const i64 c = 0;
        BOTH_WAYS(vf, tile + 2, load_tail(sources[y][x], pixel), TO_POINT, TRANSFORM_INPUT);
        return;
    }
    for (i64 next = 0; next < channels; next += width) {
        const i64 c = min(next, channels - width);
        if (!codes) BOTH_WAYS(vf, tile + 2, load(sources[y][x] + 4 * c), TO_POINT, TRANSFORM_INPUT);
        else if (is_signed) BOTH_WAYS(vh, tile + 2, widen_half(sources[y][x] + c, 1) - zero, TO_POINT, TRANSFORM_INPUT);
        else BOTH_WAYS(vh, tile + 2, widen_half(sources[y][x] + c, 0) - zero, TO_POINT, TRANSFORM_INPUT);
    }
}

/* The transforms would spread one infinity or NaN over a whole tile, so such tiles are done again by definition. */
static vf convolve_directly(const winograd_args *w, i64 image, i64 oy, i64 ox, i64 column) {
    vf sums = {0};
    for (int lane = 0; lane < min(LANES, w->columns - column); lane++) {
        float sum = 0;
        for (int tap = 0; tap < 9; tap++) {
            const i64 iy = oy + tap / 3 - w->top, ix = ox + tap % 3 - w->left;
            if (iy < 0 || iy >= w->in_height || ix < 0 || ix >= w->in_width) continue;
            const float *x = (const float *)w->x + ((image * w->in_height + iy) * w->in_width + ix) * w->channels;
            const float *weight = (const float *)w->original + (column + lane) * w->channels * 9 + tap;
            for (i64 c = 0; c < w->channels && sum == sum; c++) sum += x[c] * weight[9 * c];
        }
        sums[lane] = sum;
    }
    return sums;
}

INLINE void finish_tile(const winograd_args *w, Corner at, i64 column, const char *products, i64 point_bytes,
                        const int tile, const int codes) {
    const i64 rows = min(tile, w->out_height - at.y), across = min(tile, w->out_width - at.x), n = w->columns - column;
    const i64 first = ((at.image * w->out_height + at.y) * w->out_width + at.x) * w->columns + column;
    const i64 pixel = w->columns, line = w->out_width * pixel;
    const vf bias = load((const float *)w->bias + column), low = splat((float)w->low), high = splat((float)w->high);
    const float *residual = w->residual;
    void *out = w->out;
    vf results[4][4], poison = {0};
#define PRODUCT load(products + (y * (tile + 2) + x) * point_bytes)
    if (codes) {
        /* The sums are scaled by 4, or by 576 = 9 * 64; 954437177 is the inverse of 9 modulo 2^32. */
        const vf scale = load((const float *)w->scale + column);
#define TO_REAL(i, value) \
    (results[y][i] = fused(to_float(tile == 2 ? (value) >> 2 : (value) * 954437177 >> 6), scale, bias))
        BOTH_WAYS(vi, tile, (vi)PRODUCT, TO_REAL, TRANSFORM_OUTPUT, TIMES_4);
    } else {
#define TO_RESULT(i, value) (results[y][i] = (value) + bias, poison += results[y][i])
        BOTH_WAYS(vf, tile, PRODUCT, TO_RESULT, TRANSFORM_OUTPUT, TIMES_1);
        if (lane_sum(poison * 0) != 0)
            for (i64 y = 0; y < rows; y++)
                for (i64 x = 0; x < across; x++)
                    results[y][x] = convolve_directly(w, at.image, at.y + y, at.x + x, column) + bias;
    }
    const int to_codes = codes && w->out_type != TYPE_float32;
#if PACKS
    if (to_codes && tile == 4 && across == 4 && n >= LANES) { /* a row of the tile is packed at once */
        const Packer packer = packer_of((float)w->low, (float)w->high, (int32_t)w->out_zero, w->out_type == TYPE_int8);
        UNROLL for (int y = 0; y < 4; y++) {
            if (y >= rows) break;
            const vi packed = in_order(packed_reals(packer, results[y], 4));
            UNROLL for (int x = 0; x < 4; x++) store_quarters((uint8_t *)out + first + y * line + x * pixel, packed, x, 1);
        }
        return;
    }
#endif
    const int32_t zero = (int32_t)w->out_zero;
    for (i64 y = 0; y < rows; y++)
        for (i64 x = 0, i = first + y * line; x < across; x++, i += pixel) {
            if (to_codes) narrow_n((uint8_t *)out + i, nearest(clamp(results[y][x], low, high)) + zero, n);
            else
                store_n((float *)out + i,
                        clamp(residual ? results[y][x] + load_n(residual + i, n) : results[y][x], low, high), n);
        }
}

/* For the identity in tiles.h, of rows of int16. LANES rows share the steps that add up their lanes. */
static void find_row_terms(const char *rows, i64 row_bytes, i64 count, i64 channels, int32_t *terms) {
    const i64 last = (channels - 1) / (2 * LANES) * VECTOR_BYTES;
    const vi used = first_lanes(channels / 2 - last / 4);
    for (i64 first = 0; first < count; first += LANES) {
        vi own[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            own[i] = (vi){0};
            if (first + i >= count) continue;
            own[i] = own_products(own[i], (vh)(load_int(rows + last) & used));
            for (i64 at = 0; at < last; at += VECTOR_BYTES) own[i] = own_products(own[i], (vh)load_once(rows + at));
            rows = stepped(rows, row_bytes);
        }
        FOLD_EACH(own, LANES, PLUS);
        store_bytes(terms + first, -own[0], 4 * (count - first));
    }
}

/* A padding pixel; then for each point the transformed tiles, one panel's products, and the row terms.
 * Either of the first two may be padded by a cache line, and the products rounded up to one. */
INLINE i64 winograd_scratch(const winograd_args *w) {
    const i64 tiles = w->images * blocks(w->out_height, w->tile) * blocks(w->out_width, w->tile);
    const i64 row_bytes = round_up(w->channels * (w->x_type == TYPE_float32 ? 4 : 2), 64);
    const i64 point_bytes = largest_part(w->down, tiles, 1) * (row_bytes + 4 * PANEL + 4) + 3 * 64;
    return row_bytes + (w->tile + 2) * (w->tile + 2) * point_bytes;
}

INLINE void winograd(const winograd_args *w, i64 task, char *scratch, const int tile, const int codes) {
    const int points = (tile + 2) * (tile + 2);
    const i64 total = w->images * blocks(w->out_height, tile) * blocks(w->out_width, tile);
    const Part tiles = part_of(task / w->across, w->down, total, 1);
    const Part columns = part_of(task % w->across, w->across, w->columns, PANEL);
    const i64 start = tiles.first, count = tiles.end - start;
    const i64 row_bytes = round_up(w->channels * (codes ? 2 : 4), 64),
              panel_bytes = w->channels * PANEL * (codes ? 2 : 4);
    /* An odd number of cache lines between points, or they would all share one cache set. */
    const i64 point_bytes = count * row_bytes | 64, product_bytes = round_up(count * PANEL * 4, 64) | 64;
    char *inputs = scratch + row_bytes, *products = inputs + points * point_bytes;
    int32_t *terms = (int32_t *)(products + points * product_bytes);
    memset(scratch, codes ? (int)w->x_zero & 255 : 0, (size_t)row_bytes);
    for (i64 t = 0; t < count; t++)
        transform_tile(w, corner_of(w, start + t, tile), scratch, inputs + t * row_bytes, point_bytes, codes ? 2 : 4, tile, codes);
    const int pairs = codes && (PAIRED || w->pairs);
    Strip s = {.a_stride_bytes = row_bytes, .depth = w->channels, .rows = count, .out_stride = PANEL};
    for (i64 column = columns.first; column < columns.end; column += PANEL) {
        s.columns = min(PANEL, round_up(w->columns - column, LANES));
        for (int point = 0; point < points; point++) {
            const i64 index = column / PANEL * points + point;
            s.a = inputs + point * point_bytes, s.out = products + point * product_bytes;
            s.b = (const char *)w->weight + index * panel_bytes, s.next = s.b + panel_bytes;
            if (codes) s.initial = (const int32_t *)w->initial + index * PANEL, s.row_terms = terms + point * count;
            if (pairs && column == columns.first) find_row_terms(s.a, row_bytes, count, w->channels, terms + point * count);
            (pairs ? paired_wide_strip : codes ? wide_strip : f32_strip)(&s);
        }
        for (i64 t = 0; t < count; t++) {
            const Corner at = corner_of(w, start + t, tile);
            for (i64 j = 0; j < s.columns; j += LANES)
                finish_tile(w, at, column + j, products + 4 * (t * PANEL + j), product_bytes, tile, codes);
        }
    }
}

static void f32_winograd(const winograd_args *w, i64 task, const Worker *worker) {
    if (w->tile == 2) winograd(w, task, worker->scratch, 2, 0);
    else winograd(w, task, worker->scratch, 4, 0);
}

static void qs8_winograd(const winograd_args *w, i64 task, const Worker *worker) {
    if (w->tile == 2) winograd(w, task, worker->scratch, 2, 1);
    else winograd(w, task, worker->scratch, 4, 1);
}
