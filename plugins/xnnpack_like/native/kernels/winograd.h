/* Convolutions at stride 1 by Winograd's method. A square of `side` by `side` inputs gives a `tile` of results, with
 * one product for each of its points. So the window is side - tile + 1 wide, and a side of 6 does a 3x3 window with 4
 * times fewer products. At stride 2, the planner has made each two by two pixels one, with four times the channels.
 *
 * A task transforms a block of input tiles, multiplies them point by point with the transformed weights
 * ([panel][point][channel][PANEL]), and transforms back. For codes every step is in integers, and exact:
 * inputs and weights fit int16, and the planner checks that the scaled results fit int32. */

/* One row or column of B^T d, for any vector type. */
#define TRANSFORM_INPUT(d, out)                                                                            \
    if (side == 4) {                                                                                       \
        out(0, d[0] - d[2]), out(1, d[1] + d[2]), out(2, d[2] - d[1]), out(3, d[1] - d[3]);                \
    } else {                                                                                               \
        const __typeof__(d[0]) p = d[4] - 4 * d[2], q = d[3] - 4 * d[1], r = d[4] - d[2], t = d[3] - d[1]; \
        out(0, 4 * (d[0] - d[2]) + r), out(1, p + q), out(2, p - q);                                       \
        out(3, r + (t + t)), out(4, r - (t + t)), out(5, d[5] - d[3] - 4 * t);                             \
    }

/* One row or column of A^T m. Integer weights of points 1, 2 and 5 are a quarter of their due, to fit int16. */
#define TRANSFORM_OUTPUT(m, boost, out)                                                                          \
    if (side == 4) {                                                                                             \
        out(0, m[0] + m[1] + m[2]), out(1, m[1] - m[2] - m[3]);                                                  \
    } else {                                                                                                     \
        const __typeof__(m[0]) p = boost(m[1] + m[2]), q = boost(m[1] - m[2]), r = m[3] + m[4], t = m[3] - m[4]; \
        const __typeof__(m[0]) sums[4] = {m[0] + p + r, q + (t + t), p + 4 * r, q + 8 * t};                      \
        UNROLLED_FOR (int k = 0; k < tile; k++) out(k, k == tile - 1 ? sums[k] + boost(m[5]) : sums[k]);         \
    }
#define TIMES_1(x) (x)
#define TIMES_4(x) (4 * (x))

/* Applies a transform down the columns and then along the rows. READ and WRITE see the row y and the column x. */
#define TO_MIDDLE(i, value) (middle[i][x] = (value))
#define BOTH_WAYS(type, rows_out, READ, WRITE, TRANSFORM, ...)   \
    do {                                                         \
        type middle[6][6];                                       \
        UNROLLED_FOR (int x = 0; x < side; x++) {                \
            type d[6];                                           \
            UNROLLED_FOR (int y = 0; y < side; y++) d[y] = READ; \
            TRANSFORM(d, ##__VA_ARGS__, TO_MIDDLE)               \
        }                                                        \
        UNROLLED_FOR (int y = 0; y < rows_out; y++) {            \
            TRANSFORM(middle[y], ##__VA_ARGS__, WRITE)           \
        }                                                        \
    } while (0)

typedef struct {
    i64 image, y, x;
} Corner;

INLINE Corner corner_of(const winograd_args *w, i64 index, const int tile) {
    const uint32_t across = (uint32_t)blocks(w->out_width, tile), down = (uint32_t)blocks(w->out_height, tile),
                   i = (uint32_t)index;
    return (Corner){i / across / down, i / across % down * tile, i % across * tile};
}

INLINE Corner next_corner(const winograd_args *w, Corner at, const int tile) {
    if (at.x + tile < w->out_width) return (Corner){at.image, at.y, at.x + tile};
    return at.y + tile < w->out_height ? (Corner){at.image, at.y + tile, 0} : (Corner){at.image + 1, 0, 0};
}

/* One vector of a square's channels. A square that is `inside` the image has only its first source. */
INLINE void transform_vector(const winograd_args *w, const char *sources[6][6], i64 offset, char *to, i64 point_bytes,
                             const int side, const int type, const int inside, const int ragged) {
    const i64 pixel = w->channels * type_bytes(type), line = w->in_width * pixel;
    const int16_t zero = (int16_t)w->x_zero;
    const char *column = sources[0][0] + offset, *from = column;
#define SOURCE                            \
    (!inside ? sources[y][x] + offset     \
     : y     ? from = stepped(from, line) \
             : (from = column = stepped(column, x ? pixel : 0)))
#define TO_POINT(i, value) (store(to, (vf)(value)), to = stepped(to, point_bytes))
    if (type != TYPE_float32)
        BOTH_WAYS(vh, side, widen_half(SOURCE, type == TYPE_int8) - zero, TO_POINT, TRANSFORM_INPUT);
    else BOTH_WAYS(vf, side, ragged ? load_tail(SOURCE, pixel) : load(SOURCE), TO_POINT, TRANSFORM_INPUT);
}

INLINE void transform_channels(const winograd_args *w, const char *sources[6][6], char *to, i64 point_bytes,
                               i64 channel_bytes, const int side, const int type, const int inside) {
    const i64 channels = w->channels, width = type == TYPE_float32 ? LANES : 2 * LANES;
    if (type == TYPE_float32 && channels < width)
        return transform_vector(w, sources, 0, to, point_bytes, side, type, inside, 1);
    for (i64 next = 0; next < channels; next += width) {
        const i64 c = min(next, channels - width); /* the last vector steps back to end with the channels */
        transform_vector(w, sources, c * type_bytes(type), to + c * channel_bytes, point_bytes, side, type, inside, 0);
    }
}

INLINE void transform_square(const winograd_args *w, Corner at, const char *padding, char *to, i64 point_bytes,
                             i64 channel_bytes, const int side, const int type) {
    const i64 top = at.y - w->top, left = at.x - w->left, pixel = w->channels * type_bytes(type);
    const i64 first = (at.image * w->in_height + top) * w->in_width + left;
    const char *sources[6][6];
    if (top >= 0 && left >= 0 && top + side <= w->in_height && left + side <= w->in_width) {
        sources[0][0] = (const char *)w->x + first * pixel;
        return transform_channels(w, sources, to, point_bytes, channel_bytes, side, type, 1);
    }
    for (int y = 0; y < side; y++)
        UNROLLED_FOR (int x = 0; x < side; x++) {
            const int inside =
                (uint64_t)(top + y) < (uint64_t)w->in_height && (uint64_t)(left + x) < (uint64_t)w->in_width;
            sources[y][x] = inside ? (const char *)w->x + (first + y * w->in_width + x) * pixel : padding;
        }
    transform_channels(w, sources, to, point_bytes, channel_bytes, side, type, 0);
}

static __attribute__((noinline)) void transform_tile(const winograd_args *w, Corner at, const char *padding, char *to,
                                                     i64 point_bytes, i64 channel_bytes) {
#define SQUARE_CASE(size, type)                      \
    if (w->side == size && w->x_type == TYPE_##type) \
        return transform_square(w, at, padding, to, point_bytes, channel_bytes, size, TYPE_##type);
    SQUARE_CASE(6, float32)
    SQUARE_CASE(6, int8)
    SQUARE_CASE(6, uint8)
    SQUARE_CASE(4, float32)
    SQUARE_CASE(4, int8)
    SQUARE_CASE(4, uint8)
}

/* The transforms would spread one infinity or NaN over a whole tile, so such tiles are done again by definition. */
static vf convolve_directly(const winograd_args *w, i64 image, i64 oy, i64 ox, i64 column) {
    const i64 stride = w->stride_y, channels = w->channels / (stride * stride),
              taps = w->window_height * w->window_width;
    float sums[LANES] = {0};
    for (i64 tap = 0; tap < taps; tap++) {
        const i64 y = tap / w->window_width + w->skew_y, x = tap % w->window_width + w->skew_x;
        const i64 iy = oy + y / stride - w->top, ix = ox + x / stride - w->left;
        if (iy < 0 || iy >= w->in_height || ix < 0 || ix >= w->in_width) continue;
        const float *pixel = (const float *)w->x + ((image * w->in_height + iy) * w->in_width + ix) * w->channels;
        const float *inputs = pixel + (y % stride * stride + x % stride) * channels;
        for (int lane = 0; lane < min(LANES, w->columns - column); lane++) {
            const float *weight = (const float *)w->original + (column + lane) * channels * taps + tap;
            float sum = sums[lane];
            for (i64 c = 0; c < channels && sum == sum; c++) sum += inputs[c] * weight[taps * c];
            sums[lane] = sum;
        }
    }
    return load(sums);
}

/* A tile's results for one vector of columns, from `first` on, of which some may lie outside the image. */
typedef struct {
    i64 first, rows, across, columns;
} Extent;

INLINE Extent extent_of(const winograd_args *w, Corner at, i64 column, const int tile) {
    return (Extent){((at.image * w->out_height + at.y) * w->out_width + at.x) * w->columns + column,
                    min(tile, w->out_height - at.y), min(tile, w->out_width - at.x), w->columns - column};
}

static void store_results(const winograd_args *w, Extent e, vf results[4][4]) {
    const vf low = splat((float)w->low), high = splat((float)w->high);
    const float *residual = w->residual;
    for (i64 y = 0; y < e.rows; y++)
        for (i64 x = 0, i = e.first + y * w->out_width * w->columns; x < e.across; x++, i += w->columns) {
            const vf result =
                clamp(residual ? results[y][x] + load_n(residual + i, e.columns) : results[y][x], low, high);
            if (w->out_type == TYPE_float32) store_n((float *)w->out + i, result, e.columns);
            else narrow_n((uint8_t *)w->out + i, nearest(result) + (int32_t)w->out_zero, e.columns);
        }
}

static __attribute__((noinline, cold)) void redo_tile(const winograd_args *w, Corner at, i64 column) {
    const Extent e = extent_of(w, at, column, (int)w->tile);
    vf results[4][4];
    for (i64 y = 0; y < e.rows; y++)
        for (i64 x = 0; x < e.across; x++)
            results[y][x] =
                convolve_directly(w, at.image, at.y + y, at.x + x, column) + load((const float *)w->bias + column);
    store_results(w, e, results);
}

/* As store_results, for a tile that is whole, without leaving the registers. */
INLINE void store_tile(const winograd_args *w, Extent e, vf results[4][4], const int tile, const int codes,
                       const i64 n) {
    const i64 pixel = w->columns * (codes ? 1 : 4), line = w->out_width * pixel;
    const vf low = splat((float)w->low), high = splat((float)w->high);
    const char *residual = w->residual ? (const char *)w->residual + 4 * e.first : NULL;
    char *out = (char *)w->out + e.first * (codes ? 1 : 4);
#define FOR_RESULTS_AT(pointer)                                               \
    UNROLLED_FOR (int y = 0; y < tile; y++, pointer = stepped(pointer, line)) \
        UNROLLED_FOR (int x = 0; x < tile; x++)
    if (!codes && residual)
        FOR_RESULTS_AT (residual) results[y][x] += load_n((const float *)(residual + x * pixel), n);
    if (!codes) {
        FOR_RESULTS_AT (out) store_n((float *)(out + x * pixel), clamp(results[y][x], low, high), n);
        return;
    }
#if PACKS
    const Packer packer = packer_of((float)w->low, (float)w->high, (int32_t)w->out_zero, w->out_type == TYPE_int8);
    FOR_RESULTS_AT (out) store_quarters(out + x * pixel, in_order(packed_reals(packer, results[y], tile)), x, 1);
#else
    FOR_RESULTS_AT (out) narrow(out + x * pixel, nearest(clamp(results[y][x], low, high)) + (int32_t)w->out_zero);
#endif
}

INLINE void finish_tile(const winograd_args *w, Corner at, i64 column, const char *products, i64 point_bytes,
                        const int tile, const int side, const int codes) {
    const Extent e = extent_of(w, at, column, tile);
    const vf bias = load((const float *)w->bias + column);
    const char *from = products;
    vf results[4][4], poison = {0};
#define PRODUCT load(from = y ? stepped(from, side * point_bytes) : (products = stepped(products, x ? point_bytes : 0)))
    if (codes) {
        /* The sums are scaled by 4, or by 576 = 9 * 64; 954437177 is the inverse of 9 modulo 2^32. */
        const vf scale = load((const float *)w->scale + column);
#define TO_REAL(i, value) \
    (results[y][i] = fused(to_float(tile == 2 ? (value) >> 2 : (value) * 954437177 >> 6), scale, bias))
        BOTH_WAYS(vi, tile, (vi)PRODUCT, TO_REAL, TRANSFORM_OUTPUT, TIMES_4);
    } else {
#define TO_RESULT(i, value) (results[y][i] = (value) + bias)
        BOTH_WAYS(vf, tile, PRODUCT, TO_RESULT, TRANSFORM_OUTPUT, TIMES_1);
        UNROLLED_FOR (int y = 0; y < tile; y++) {
            vf sum = results[y][0];
            UNROLLED_FOR (int x = 1; x < tile; x++) sum += results[y][x];
            poison += sum;
        }
    }
    const int whole = e.rows == tile && e.across == tile && codes == (w->out_type != TYPE_float32);
    if (whole && e.columns >= LANES) {
        store_tile(w, e, results, tile, codes, LANES);
    } else if (whole && MASKED_TAILS && !codes) {
        store_tile(w, e, results, tile, codes, e.columns);
    } else {
        vf held[4][4];
        UNROLLED_FOR (int y = 0; y < tile; y++)
            UNROLLED_FOR (int x = 0; x < tile; x++) held[y][x] = results[y][x];
        store_results(w, e, held);
    }
    if (!codes && lane_sum(poison * 0) != 0) redo_tile(w, at, column);
}

/* For the identity in tiles.h, of rows of int16. LANES rows share the steps that add up their lanes. */
static void find_row_terms(const char *rows, i64 row_bytes, i64 count, i64 channels, int32_t *terms) {
    const i64 last = (channels - 1) / (2 * LANES) * VECTOR_BYTES;
    const vi used = first_lanes(channels / 2 - last / 4);
    for (i64 first = 0; first < count; first += LANES) {
        vi own[LANES];
        UNROLLED_FOR (int i = 0; i < LANES; i++) {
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
    return row_bytes + w->side * w->side * point_bytes;
}

INLINE void winograd(const winograd_args *w, i64 task, char *scratch, const int tile, const int side, const int codes) {
    const int points = side * side;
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
    const Corner first = corner_of(w, start, tile);
    Corner at = first;
    for (i64 t = 0; t < count; t++, at = next_corner(w, at, tile))
        transform_tile(w, at, scratch, inputs + t * row_bytes, point_bytes, codes ? 2 : 4);
    const int pairs = codes && (PAIRED || w->pairs);
    Strip s = {.a_stride_bytes = row_bytes,
               .depth = w->channels,
               .rows = count,
               .out_stride = PANEL,
               .doubled = (int)w->doubled};
    for (i64 column = columns.first; column < columns.end; column += PANEL) {
        s.columns = min(PANEL, round_up(w->columns - column, LANES));
        for (int point = 0; point < points; point++) {
            const i64 index = column / PANEL * points + point;
            s.a = inputs + point * point_bytes, s.out = products + point * product_bytes;
            s.b = (const char *)w->weight + index * panel_bytes, s.next = s.b + panel_bytes;
            if (codes) s.initial = (const int32_t *)w->initial + index * PANEL, s.row_terms = terms + point * count;
            if (pairs && column == columns.first)
                find_row_terms(s.a, row_bytes, count, w->channels, terms + point * count);
            (pairs ? paired_wide_strip : codes ? wide_strip : s.doubled ? narrow_strip : f32_strip)(&s);
        }
        at = first;
        for (i64 t = 0; t < count; t++, at = next_corner(w, at, tile))
            for (i64 j = 0; j < s.columns; j += LANES)
                finish_tile(w, at, column + j, products + 4 * (t * PANEL + j), product_bytes, tile, side, codes);
    }
}

#define TILE_AND_SIDE(tile_size, side_size, codes) \
    if (w->tile == tile_size && w->side == side_size) winograd(w, task, worker->scratch, tile_size, side_size, codes);

static void f32_winograd(const winograd_args *w, i64 task, const Worker *worker) {
    TILE_AND_SIDE(2, 4, 0)
    TILE_AND_SIDE(4, 6, 0)
    TILE_AND_SIDE(3, 6, 0)
    TILE_AND_SIDE(2, 6, 0)
}

static void qs8_winograd(const winograd_args *w, i64 task, const Worker *worker) {
    TILE_AND_SIDE(2, 4, 1)
    TILE_AND_SIDE(4, 6, 1)
}
