/* Pools on channels-last images. A task is a band of one image's output rows. */

typedef struct {
    i64 image, first, rows;
} Band;

INLINE Band band_of(const window_args *w, i64 task) {
    const Part rows = part_of(task % w->down, w->down, w->out_height, 1);
    return (Band){task / w->down, rows.first, rows.end - rows.first};
}

/* The taps, from `first` to before `end`, that land inside the input along one axis. */
typedef struct {
    i64 first, end;
} Taps;

INLINE Taps taps_inside(i64 start, i64 count, i64 dilation, i64 size) {
    if (dilation == 1) return (Taps){max(-start, 0), min(count, size - start)};
    return (Taps){blocks(max(-start, 0), dilation), min(count, blocks(max(size - start, 0), dilation))};
}

enum { AVERAGE, LARGEST_FLOAT, LARGEST_CODE };

INLINE vf pool_step(vf kept, vf x, vi *unordered, int32_t flip, const int kind) {
    if (kind == LARGEST_FLOAT) *unordered |= x != x;
    if (kind != LARGEST_CODE) return kind == AVERAGE ? kept + x : at_least(x, kept);
    vb a = (vb)kept, b = (vb)((vi)x ^ flip);
    for (int i = 0; i < VECTOR_BYTES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return (vf)a;
}

typedef struct {
    const char *first;
    i64 down, across, line_bytes, step_bytes;
} Window;

/* `vectors` whole vectors from byte c on; with 0, a tail of `bytes`. */
INLINE void pool_vectors(Window window, i64 c, i64 bytes, char *out, float divisor, int32_t flip, const int kind,
                         const int vectors) {
    vf kept[4];
    vi unordered[4] = {{0}};
    UNROLLED_FOR (int j = 0; j < 4; j++) kept[j] = splat(kind == LARGEST_FLOAT ? -INFINITY : 0);
    for (i64 y = 0; y < window.down; y++)
        for (i64 x = 0; x < window.across; x++) {
            const char *tap = window.first + y * window.line_bytes + x * window.step_bytes + c;
            UNROLLED_FOR (int j = 0; j < vectors + !vectors; j++)
                kept[j] = pool_step(kept[j], vectors ? load(tap + j * VECTOR_BYTES) : load_tail(tap, bytes),
                                    unordered + j, flip, kind);
        }
    UNROLLED_FOR (int j = 0; j < vectors + !vectors; j++) {
        const vf result =
            kind == AVERAGE ? kept[j] / divisor : (vf)(((vi)kept[j] ^ flip) | unordered[j]); /* all ones is a NaN */
        if (vectors) store(out + c + j * VECTOR_BYTES, result);
        else store_tail(out + c, result, bytes);
    }
}

INLINE i64 counted_taps(i64 start, i64 count, i64 size, i64 margin) {
    return min(start + count, size + margin) - max(start, -margin);
}

INLINE float divisor_at(const window_args *w, i64 top, i64 left) {
    if (w->fixed_divisor) return (float)w->divisor;
    return (float)(counted_taps(top, w->window_height, w->in_height, w->counts_padding * w->top) *
                   counted_taps(left, w->window_width, w->in_width, w->counts_padding * w->left));
}

/* Signed codes are compared with their top bit flipped. */
INLINE void pool(const window_args *w, Band band, const int kind) {
    const i64 bytes = w->channels * (kind == LARGEST_CODE ? 1 : 4);
    const int32_t flip = kind == LARGEST_CODE && w->x_type == TYPE_int8 ? (int32_t)0x80808080u : 0;
    char *out = (char *)w->out + (band.image * w->out_height + band.first) * w->out_width * bytes;
    const char *image = (const char *)w->x + band.image * w->in_height * w->in_width * bytes;
    Window window = {.line_bytes = w->dilation_y * w->in_width * bytes, .step_bytes = w->dilation_x * bytes};
    for (i64 oy = band.first; oy < band.first + band.rows; oy++) {
        const i64 top = oy * w->stride_y - w->top;
        const Taps ys = taps_inside(top, w->window_height, w->dilation_y, w->in_height);
        for (i64 ox = 0, left = -w->left; ox < w->out_width; ox++, left += w->stride_x, out += bytes) {
            const Taps xs = taps_inside(left, w->window_width, w->dilation_x, w->in_width);
            window.down = ys.end - ys.first, window.across = xs.end - xs.first;
            window.first = image + (top * w->in_width + left) * bytes + ys.first * window.line_bytes +
                           xs.first * window.step_bytes;
            const float divisor = kind == AVERAGE ? divisor_at(w, top, left) : 1;
            i64 c = 0;
            for (; c + 4 * VECTOR_BYTES <= bytes; c += 4 * VECTOR_BYTES)
                pool_vectors(window, c, 0, out, divisor, flip, kind, 4);
            for (; c + VECTOR_BYTES <= bytes; c += VECTOR_BYTES)
                pool_vectors(window, c, 0, out, divisor, flip, kind, 1);
            if (c < bytes) pool_vectors(window, c, bytes - c, out, divisor, flip, kind, 0);
        }
    }
}

static void max_pool(const window_args *w, i64 task, const Worker *worker) {
    if (w->x_type == TYPE_float32) pool(w, band_of(w, task), LARGEST_FLOAT);
    else pool(w, band_of(w, task), LARGEST_CODE);
}

static void avg_pool(const window_args *w, i64 task, const Worker *worker) { pool(w, band_of(w, task), AVERAGE); }
