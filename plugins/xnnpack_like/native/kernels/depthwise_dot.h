/* Depthwise 3x3 convolutions of codes, at stride 1 or 2, on ISAs that have a dot product.
 *
 * Four input rows are interleaved, so that a lane holds one channel's column, and one dot product does three taps.
 * At stride 1 the same lanes give two output rows, by the weights (w0, w1, w2, 0) and (0, w0, w1, w2).
 * Interleaving shuffles a slice's channels, and packing the results restores them; `weight`, which is
 * [slice][output row][kx][SLICE] lanes, and `initial`, `scale` and `bias` are in the shuffled order. */

/* With few channels, a vector holds several whole pixels, and the task reads a padded copy of its band. */
INLINE int shares_vectors(const window_args *w) {
    return w->channels < SLICE && SLICE % w->channels == 0 && w->stride_y == 1 && !w->first_weight;
}

/* That copy, and what is read past it; or a row of padding, and then the ring's. */
INLINE i64 qs8_depthwise_scratch(const window_args *w) {
    if (!shares_vectors(w)) return round_up(w->in_width * SLICE, 64) + ring_scratch(w, 3, 1);
    return (largest_part(w->down, w->out_height, 1) + 3) * padded_line_bytes(&w->geometry, w->channels) + SLICE;
}

#if PAIRED
static void qs8_depthwise(const window_args *w, i64 task, const Worker *worker) { __builtin_trap(); }
#else
INLINE void load_column(vi column[4], const char *const lines[4], i64 offset, const int stride) {
    vi rows[4];
    UNROLLED_FOR (int y = 0; y < 4; y++) rows[y] = y < 5 - stride ? (vi)load_once(lines[y] + offset) : rows[2];
    UNROLLED_FOR (int j = 0; j < 4; j++)
        column[j] = zip_pairs(zip_bytes(rows[0], rows[1], j / 2), zip_bytes(rows[2], rows[3], j / 2), j % 2);
}

INLINE void load_or_pad(vi column[4], const char *const lines[4], i64 x, i64 width, vi padding, const int stride) {
    if ((uint64_t)x < (uint64_t)width) load_column(column, lines, x * SLICE, stride);
    else
        UNROLLED_FOR (int j = 0; j < 4; j++) column[j] = padding;
}

/* One slice's constants. */
typedef struct {
    const int32_t *weight, *initial;
    const float *scale, *bias;
    Packer packer;
} Filter;

INLINE Filter filter_at(const window_args *w, i64 channel) {
    return (Filter){(const int32_t *)w->weight + 6 * channel, (const int32_t *)w->initial + channel,
                    (const float *)w->scale + channel, (const float *)w->bias + channel,
                    packer_of((float)w->low, (float)w->high, (int32_t)w->out_zero, w->out_type == TYPE_int8)};
}

/* Writes up to n codes to each of one or two lines. */
INLINE void apply_filter(Filter *f, vi columns[3][4], uint8_t *out, i64 out_line, i64 n, const int rows) {
    f->weight = stepped(f->weight, 0), f->initial = stepped(f->initial, 0); /* they would not fit the registers */
    f->scale = stepped(f->scale, 0), f->bias = stepped(f->bias, 0);
    vi codes[2];
    UNROLLED_FOR (int y = 0; y < rows; y++) {
        vi sums[4];
        UNROLLED_FOR (int j = 0; j < 4; j++) {
            sums[j] = load_int(f->initial + j * LANES);
            UNROLLED_FOR (int kx = 0; kx < 3; kx++)
                sums[j] =
                    quad_products(sums[j], columns[kx][j], load_int(f->weight + (3 * y + kx) * SLICE + j * LANES));
        }
        codes[y] = requantized(f->packer, sums, f->scale, f->bias, 4);
    }
    UNROLLED_FOR (int y = 0; y < rows; y++) store_bytes(out + y * out_line, codes[y], n);
}

INLINE void dot_rows(const window_args *w, const char *const lines[4], i64 channel, uint8_t *out, const int rows,
                     const int stride) {
    Filter filter = filter_at(w, channel);
    const i64 width = w->in_width, channels = w->channels, out_line = w->out_width * channels;
    const vi padding = splat_int(((int32_t)w->ring_zero & 255) * 0x01010101);
    vi columns[3][4];
    i64 x = -w->left;
    UNROLLED_FOR (int kx = stride; kx < 3; kx++) load_or_pad(columns[kx], lines, x++, width, padding, stride);
    for (const uint8_t *end = out + out_line; out < end; out += channels) {
        UNROLLED_FOR (int kx = 0; kx < 3; kx++) {
            if (kx + stride >= 3) load_or_pad(columns[kx], lines, x++, width, padding, stride);
            else
                UNROLLED_FOR (int j = 0; j < 4; j++) columns[kx][j] = columns[kx + stride][j];
        }
        apply_filter(&filter, columns, out, out_line, channels - channel, rows);
    }
}

static void dot_shared_vectors(const window_args *w, Band band, char *padded) {
    const i64 channels = w->channels, line = padded_line_bytes(&w->geometry, channels),
              out_line = w->out_width * channels;
    const i64 first = (band.image * padded_height(&w->geometry) + band.first) * line;
    uint8_t *out = (uint8_t *)w->out + (band.image * w->out_height + band.first) * out_line;
    Filter filter = filter_at(w, 0);
    pad_lines(w->x, w->x_type, w->x_zero, &w->geometry, channels, (Part){first, first + (band.rows + 2) * line},
              padded);
    for (i64 y = 0; y < band.rows; y += 2, padded += 2 * line, out += 2 * out_line)
        for (i64 i = 0; i < out_line; i += SLICE) {
            const char *const lines[4] = {padded, padded + line, padded + 2 * line, padded + 3 * line};
            vi columns[3][4];
            UNROLLED_FOR (int kx = 0; kx < 3; kx++) load_column(columns[kx], lines, i + kx * channels, 1);
            if (y + 1 < band.rows) apply_filter(&filter, columns, out + i, out_line, out_line - i, 2);
            else apply_filter(&filter, columns, out + i, out_line, out_line - i, 1);
        }
}

static void qs8_depthwise(const window_args *w, i64 task, const Worker *worker) {
    if (shares_vectors(w)) return dot_shared_vectors(w, band_of(w, task), worker->scratch);
    const i64 line_bytes = round_up(w->in_width * SLICE, 64), together = 3 - w->stride_y;
    memset(worker->scratch, (int)w->ring_zero & 255, (size_t)line_bytes);
    Ring ring = ring_of(w, task, 3, 1, worker->scratch + line_bytes);
    for (i64 channel = ring.begin; channel < ring.end; channel += SLICE, ring.filled = 0)
        for (i64 y = 0, top = ring.top; y < ring.out_rows; y += together, top += 2) {
            fill_ring(w, &ring, channel, top + 2 + together);
            const char *lines[4];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                lines[i] = top + i >= 0 && top + i < ring.rows ? ring_line(w, &ring, top + i) : worker->scratch;
            uint8_t *out = (uint8_t *)w->out + ring.out + y * w->out_width * w->channels + channel;
            if (together == 1) dot_rows(w, lines, channel, out, 1, 2);
            else if (y + 1 < ring.out_rows) dot_rows(w, lines, channel, out, 2, 1);
            else dot_rows(w, lines, channel, out, 1, 1);
        }
}
#endif
