/* Depthwise convolutions in float, of any window. Sums of codes are exact too; the planner checks.
 * Float inputs are read where they lie, unless a first layer makes them.
 *
 * A `group` of 2, 4 or more channels that fits a vector takes as many passes. Between them the sums change lanes, by a
 * Gray code, so that each meets every input of its group and ends where it began.
 * Weights are floats, as [vector of channels][pass][tap][LANES]. */

enum { RUN = 7, SHORT_RUN = 2 }; /* pixels computed at once */

/* One output row of one slice, and the input rows under the window that lie inside the image. */
typedef struct {
    const float **lines;
    i64 first_line, line_count, pixel, channel, end, out;
} Row;

/* `run` pixels from x on, of n channels from c on. A `taps` above 0 fixes the window's width, the stride and a dilation
 * of 1, so that neighbours share their loads; then at most half a window may hang over either side.
 * Otherwise only a single pixel may meet the padding. */
INLINE void add_windows(const window_args *w, const Row *row, vf sums[RUN], const float *weight, i64 x, i64 c,
                        const i64 n, const int run, const int taps, const int fixed_stride) {
    const i64 across = taps ? taps : w->window_width, stride = taps ? fixed_stride : w->stride_x;
    const i64 left = x * stride - w->left, pixel = row->pixel;
    const uint64_t width = (uint64_t)w->in_width;
    for (i64 line = 0; line < row->line_count; line++, weight += across * LANES) {
        const float *from = row->lines[line] + c - row->channel + left * pixel;
        const int span = taps ? (run - 1) * fixed_stride + taps : 0;
        vf weights[7];
        UNROLLED_FOR (int kx = 0; kx < taps; kx++) weights[kx] = load(weight + kx * LANES);
        UNROLLED_FOR (int p = 0; p < span; p++) {
            if (p) from = stepped(from, 4 * pixel);
            if ((p < taps / 2 || p >= span - taps / 2) && (uint64_t)(left + p) >= width) continue;
            const vf value = load_once(from);
            UNROLLED_FOR (int i = 0; i < run; i++)
                if (p >= i * fixed_stride && p - i * fixed_stride < taps)
                    sums[i] = multiply_add(value, weights[p - i * fixed_stride], sums[i]);
        }
        for (i64 kx = 0, p = 0; !taps && kx < across; kx++, p += w->dilation_x) {
            if (run == 1 && (uint64_t)(left + p) >= width) continue;
            const vf tap = load_once(weight + kx * LANES);
            UNROLLED_FOR (int i = 0; i < run; i++)
                sums[i] = multiply_add(load_n(from + p * pixel + i * stride * pixel, n), tap, sums[i]);
        }
    }
}

INLINE void depthwise_run(const window_args *w, const Row *row, i64 x, i64 c, const i64 n, const int codes,
                          const int run, const int taps, const int fixed_stride, const int grouped) {
    const i64 across = taps ? taps : w->window_width, channels = w->channels, group = grouped ? w->group : 1;
    const float *weight = (const float *)w->weight + (c * group * w->window_height + row->first_line * LANES) * across;
    const vf bias = load((const float *)w->bias + c);
    vf sums[RUN];
    UNROLLED_FOR (int i = 0; i < run; i++) sums[i] = codes ? splat(0) : bias;
    for (i64 pass = 1;; pass++, weight += w->window_height * across * LANES) {
        add_windows(w, row, sums, weight, x, c, n, run, taps, fixed_stride);
        if (group == 1) break;
        const i64 bit = pass < group ? pass & -pass : group / 2;
#define SWAP_SUMS(d)           \
    if (d < LANES && bit == d) \
        UNROLLED_FOR (int i = 0; i < run; i++) sums[i] = SWAPPED(sums[i], d % LANES);
        SWAP_SUMS(1)
        SWAP_SUMS(2)
        SWAP_SUMS(4)
        SWAP_SUMS(8)
        if (pass == group) break;
    }
    const vf low = splat((float)w->low), high = splat((float)w->high);
    const vf scale = codes ? load((const float *)w->scale + c) : splat(1);
    UNROLLED_FOR (int i = 0; i < run; i++) sums[i] = clamp(codes ? fused(sums[i], scale, bias) : sums[i], low, high);
    const i64 at = row->out + x * channels + c;
    const int32_t zero = (int32_t)w->out_zero;
    const int to_codes = codes && w->out_type != TYPE_float32;
    uint8_t *out = (uint8_t *)w->out + (to_codes ? at : 4 * at);
#define FOR_RESULTS(item) UNROLLED_FOR (int i = 0; i < run; i++, out = stepped(out, item * channels))
    if (n < LANES && to_codes)
        FOR_RESULTS (1) narrow_n(out, nearest(sums[i]) + zero, n);
    else if (n < LANES)
        FOR_RESULTS (4) store_n((float *)out, sums[i], n);
    else if (to_codes)
        FOR_RESULTS (1) narrow(out, nearest(sums[i]) + zero);
    else
        FOR_RESULTS (4) store(out, sums[i]);
}

/* The row's channels from c on, for any window. */
static void any_channels(const window_args *w, const Row *row, i64 c) {
    const int codes = w->x_type != TYPE_float32;
    const i64 span = (RUN - 1) * w->stride_x + (w->window_width - 1) * w->dilation_x + 1;
    for (; c < row->end; c += LANES)
        for (i64 x = 0, n = row->end - c, run; x < w->out_width; x += run) {
            const i64 left = x * w->stride_x - w->left;
            run = x + RUN <= w->out_width && left >= 0 && left + span <= w->in_width ? RUN : 1;
            if (run == 1) depthwise_run(w, row, x, c, n, codes, 1, 0, 1, 1);
            else if (n < LANES) depthwise_run(w, row, x, c, n, codes, RUN, 0, 1, 1);
            else depthwise_run(w, row, x, c, LANES, codes, RUN, 0, 1, 1);
        }
}

static void any_row(const window_args *w, const Row *row) { any_channels(w, row, row->channel); }

/* A last run that does not fit steps back. The ring has whole vectors, where the input may end in part of one. */
INLINE void fixed_row(const window_args *restrict w, const Row *restrict row, const int codes, const int taps,
                      const int stride, const int grouped) {
    const i64 width = w->out_width, end = w->ring ? row->end : row->end - (row->end - row->channel) % LANES;
    i64 x = 0;
    for (; width >= RUN && x + 2 * SHORT_RUN < width; x += RUN)
        for (i64 c = row->channel; c < end; c += LANES)
            depthwise_run(w, row, min(x, width - RUN), c, end - c, codes, RUN, taps, stride, grouped);
    for (; x < width; x += SHORT_RUN)
        for (i64 c = row->channel; c < end; c += LANES)
            depthwise_run(w, row, min(x, width - SHORT_RUN), c, end - c, codes, SHORT_RUN, taps, stride, grouped);
    if (end < row->end) any_channels(w, row, end);
}

#define FIXED_WINDOWS(X) \
    X(3, 1, 0)           \
    X(3, 2, 0)           \
    X(5, 1, 0)           \
    X(5, 2, 0)           \
    X(7, 1, 0)           \
    X(3, 1, 1)           \
    X(3, 2, 1)
#define DEFINE_ROW(taps, stride, grouped)                                                 \
    static void row_##taps##_##stride##_##grouped(const window_args *w, const Row *row) { \
        if (w->x_type == TYPE_float32) fixed_row(w, row, 0, taps, stride, grouped);       \
        else fixed_row(w, row, 1, taps, stride, grouped);                                 \
    }
FIXED_WINDOWS(DEFINE_ROW)

typedef void (*RowKernel)(const window_args *w, const Row *row);

INLINE RowKernel row_kernel(const window_args *w) {
    const i64 right = (w->out_width - 1) * w->stride_x + w->window_width - w->left - w->in_width;
    if (w->dilation_x != 1 || w->out_width < SHORT_RUN || max(w->left, right) > w->window_width / 2) return any_row;
#define CHOOSE_ROW(taps, stride, grouped)                                              \
    if (w->window_width == taps && w->stride_x == stride && (w->group > 1) == grouped) \
        return row_##taps##_##stride##_##grouped;
    FIXED_WINDOWS(CHOOSE_ROW)
    return any_row;
}

/* A pointer for each row of the window, then the ring's. */
INLINE i64 depthwise_scratch(const window_args *w) {
    return round_up(8 * w->window_height, 64) + ring_scratch(w, (w->window_height - 1) * w->dilation_y + 1, 4);
}

static void depthwise(const window_args *w, i64 task, const Worker *worker) {
    const i64 reach = (w->window_height - 1) * w->dilation_y + 1, out_line = w->out_width * w->channels;
    Ring ring = ring_of(w, task, reach, 4, worker->scratch + round_up(8 * w->window_height, 64));
    const RowKernel kernel = row_kernel(w);
    Row row = {.lines = (const float **)worker->scratch, .pixel = w->ring ? SLICE : w->channels};
    for (row.channel = ring.begin; row.channel < ring.end; row.channel += SLICE, ring.filled = 0) {
        row.end = min(row.channel + SLICE, ring.end), row.out = ring.out;
        for (i64 y = 0, top = ring.top; y < ring.out_rows; y++, top += w->stride_y, row.out += out_line) {
            if (w->ring) fill_ring(w, &ring, row.channel, top + reach);
            const Taps taps = taps_inside(top, w->window_height, w->dilation_y, ring.rows);
            row.first_line = taps.first, row.line_count = taps.end - taps.first;
            for (i64 i = 0, line = top + taps.first * w->dilation_y; i < row.line_count; i++, line += w->dilation_y)
                row.lines[i] = w->ring ? ring_line(w, &ring, line)
                                       : (float *)w->x + (ring.origin + line * w->in_width) * w->channels + row.channel;
            kernel(w, &row);
        }
    }
    if (w->activation != OP_copy)
        activate(w->activation, (float *)w->out + ring.out + ring.begin, ring.out_rows * w->out_width,
                 ring.end - ring.begin, w->channels);
}
