/* Depthwise 3x3 convolutions of codes, at stride 1 or 2, on ISAs that have a dot product.
 *
 * Four input rows are interleaved, so that a lane holds one channel's column, and one dot product does three taps.
 * At stride 1 the same lanes give two output rows, by the weights (w0, w1, w2, 0) and (0, w0, w1, w2).
 * Interleaving shuffles a slice's channels, and packing the results restores them; `weight`, which is
 * [slice][output row][kx][SLICE] lanes, and `initial`, `scale` and `bias` are in the shuffled order. */

/* A row of padding, then the ring's. */
INLINE i64 qs8_depthwise_scratch(const window_args *w) { return round_up(w->in_width * SLICE, 64) + ring_scratch(w, 3, 1); }

#if PAIRED
static void qs8_depthwise(const window_args *w, i64 task, const Worker *worker) { __builtin_trap(); }
#else
INLINE void load_column(vi column[4], const char *const lines[4], i64 x, i64 width, vi padding, const int stride) {
    if ((uint64_t)x >= (uint64_t)width) {
        UNROLL for (int j = 0; j < 4; j++) column[j] = padding;
        return;
    }
    vi rows[4];
    UNROLL for (int y = 0; y < 4; y++) rows[y] = y < 5 - stride ? (vi)load_once(lines[y] + x * SLICE) : rows[2];
    UNROLL for (int j = 0; j < 4; j++)
        column[j] = zip_pairs(zip_bytes(rows[0], rows[1], j / 2), zip_bytes(rows[2], rows[3], j / 2), j % 2);
}

INLINE void dot_rows(const window_args *w, const char *const lines[4], i64 channel, uint8_t *out, const int rows,
                     const int stride) {
    const Packer packer = packer_of((float)w->low, (float)w->high, (int32_t)w->out_zero, w->out_type == TYPE_int8);
    const int32_t *weight = (const int32_t *)w->weight + 6 * channel, *initial = (const int32_t *)w->initial + channel;
    const float *scale = (const float *)w->scale + channel, *bias = (const float *)w->bias + channel;
    const i64 width = w->in_width, channels = w->channels, out_line = w->out_width * channels;
    const vi padding = splat_int(((int32_t)w->ring_zero & 255) * 0x01010101);
    vi columns[3][4];
    i64 x = -w->left;
    UNROLL for (int kx = stride; kx < 3; kx++) load_column(columns[kx], lines, x++, width, padding, stride);
    for (const uint8_t *end = out + out_line; out < end; out += channels) {
        UNROLL for (int kx = 0; kx < 3; kx++) {
            if (kx + stride >= 3) load_column(columns[kx], lines, x++, width, padding, stride);
            else UNROLL for (int j = 0; j < 4; j++) columns[kx][j] = columns[kx + stride][j];
        }
        weight = stepped(weight, 0), initial = stepped(initial, 0), scale = stepped(scale, 0), bias = stepped(bias, 0);
        vi codes[2];
        UNROLL for (int y = 0; y < rows; y++) {
            vi sums[4];
            UNROLL for (int j = 0; j < 4; j++) {
                sums[j] = load_int(initial + j * LANES);
                UNROLL for (int kx = 0; kx < 3; kx++) {
                    const vi taps = load_int(weight + (3 * y + kx) * SLICE + j * LANES);
                    sums[j] = quad_products(sums[j], columns[kx][j], taps);
                }
            }
            codes[y] = requantized(packer, sums, scale, bias, 4);
        }
        UNROLL for (int y = 0; y < rows; y++) store_bytes(out + y * out_line, codes[y], channels - channel);
    }
}

static void qs8_depthwise(const window_args *w, i64 task, const Worker *worker) {
    const i64 line_bytes = round_up(w->in_width * SLICE, 64), together = 3 - w->stride_y;
    memset(worker->scratch, (int)w->ring_zero & 255, (size_t)line_bytes);
    Ring ring = ring_of(w, task, 3, 1, worker->scratch + line_bytes);
    for (i64 channel = ring.begin; channel < ring.end; channel += SLICE, ring.filled = 0)
        for (i64 y = 0, top = ring.top; y < ring.out_rows; y += together, top += 2) {
            fill_ring(w, &ring, channel, top + 2 + together);
            const char *lines[4];
            UNROLL for (int i = 0; i < 4; i++)
                lines[i] = top + i >= 0 && top + i < ring.rows ? ring_line(w, &ring, top + i) : worker->scratch;
            uint8_t *out = (uint8_t *)w->out + ring.out + y * w->out_width * w->channels + channel;
            if (together == 1) dot_rows(w, lines, channel, out, 1, 2);
            else if (y + 1 < ring.out_rows) dot_rows(w, lines, channel, out, 2, 1);
            else dot_rows(w, lines, channel, out, 1, 1);
        }
}
#endif
