/* The input of a depthwise convolution: a ring of `ring` image rows of one SLICE of channels, filled `refill` rows at
 * a time. A task is a band of output rows by a block of channels.
 *
 * With `first_weight`, x is the input of a 1x1 convolution, which fills the ring; its results are never stored.
 * Codes are held as floats with the zero point off, or as bytes of the type that the dot product takes. */

enum { SLICE = !PAIRED ? VECTOR_BYTES : PANEL > 16 ? PANEL : 16 }; /* depthwise_dot.h takes a vector of codes */

typedef struct {
    i64 begin, end; /* the task's channels */
    i64 out, out_rows; /* its first result, and its height */
    i64 origin, rows; /* the first pixel of the input rows that it needs, and their number */
    i64 top, filled; /* among those: where its first window starts, and how many have been through the ring */
    i64 item;
    char *lines;
    Strip first; /* over all of those rows */
} Ring;

/* The ring, then a first layer's staged rows, and one or two words for each of their pixels. */
INLINE i64 ring_scratch(const window_args *w, i64 reach, i64 item) {
    const i64 rows = min((largest_part(w->down, w->out_height, 1) - 1) * w->stride_y + reach, w->in_height);
    const i64 pixel_bytes = w->first_balance                               ? float_row_bytes(w->first_depth) + 8
                            : w->first_weight && w->x_type != TYPE_float32 ? staged_bytes(w->first_depth) + 4
                                                                           : 0;
    return (w->ring * SLICE * item + rows * pixel_bytes) * w->in_width + INTERLEAVED * pixel_bytes;
}

static Ring ring_of(const window_args *w, i64 task, i64 reach, i64 item, char *scratch) {
    const Part channels = part_of(task % w->across, w->across, w->channels, SLICE);
    const Band band = band_of(w, task / w->across);
    const i64 top = band.first * w->stride_y - w->top, first = max(top, 0), depth = w->first_depth;
    Ring r = {.begin = channels.first,
              .end = channels.end,
              .out = (band.image * w->out_height + band.first) * w->out_width * w->channels,
              .out_rows = band.rows,
              .origin = (band.image * w->in_height + first) * w->in_width,
              .rows = min(top + (band.rows - 1) * w->stride_y + reach, w->in_height) - first,
              .top = top - first,
              .item = item,
              .lines = scratch};
    if (!w->first_weight || r.rows <= 0) return r;
    Strip *s = &r.first;
    s->out_stride = SLICE, s->low = (float)w->first_low, s->high = (float)w->first_high, s->clamps = 1;
    const i64 pixels = r.rows * w->in_width;
    char *staged = scratch + w->ring * w->in_width * SLICE * item;
    if (w->x_type == TYPE_float32) {
        s->a = (const char *)w->x + 4 * r.origin * depth, s->a_stride_bytes = 4 * depth, s->depth = depth;
        if (!w->first_balance) return r;
        float *terms = (float *)(staged + pixels * float_row_bytes(depth));
        balance_rows((FloatRows){s->a, 4 * depth, pixels, depth}, w->first_balance, staged, terms, terms + pixels);
        aim_at_balanced(s, staged, terms, terms + pixels);
        return r;
    }
    const uint8_t *x = (const uint8_t *)w->x + r.origin * depth;
    const int32_t zero = (int32_t)w->x_zero;
    stage_codes(s, (Codes){x, x + pixels * depth, depth, pixels, depth, w->x_type == TYPE_int8, &zero, 0},
                r.end - r.begin, staged, (int32_t *)(staged + pixels * staged_bytes(depth)));
    s->rounds = 1, s->out_zero = (int32_t)w->ring_zero, s->out_is_signed = !flip_for(1);
    return r;
}

INLINE void *ring_line(const window_args *w, const Ring *r, i64 line) {
    return r->lines + (uint32_t)line % (uint32_t)w->ring * w->in_width * SLICE * r->item;
}

static void compute_slice(const window_args *w, const Ring *r, i64 pixel, i64 pixels, i64 channel, char *to) {
    const int codes = w->x_type != TYPE_float32;
    const i64 end = min(channel + SLICE, round_up(w->channels, LANES)), column_bytes = r->first.depth * (codes ? 1 : 4);
    Strip s = r->first;
    s.a += pixel * s.a_stride_bytes, s.rows = pixels, s.starts_odd = INTERLEAVED && pixel % 2;
    if (s.row_terms) s.row_terms += pixel;
    if (s.row_scales) s.row_scales += pixel;
    for (i64 c = channel; c < end; c += PANEL) {
        s.b = (const char *)w->first_weight + c * column_bytes, s.next = pixel ? NULL : s.b + SLICE * column_bytes;
        s.bias = (const float *)w->first_bias + c, s.columns = min(PANEL, end - c);
        s.out = to + (c - channel) * r->item;
        if (w->first_scale)
            s.scale = (const float *)w->first_scale + c, s.initial = (const int32_t *)w->first_initial + c;
        if (w->first_sums) s.column_sums = (const int32_t *)w->first_sums + c;
        if (codes) multiply_codes(&s, r->item == 4);
        else if (w->first_balance) paired_strip(&s);
        else f32_strip(&s);
    }
    if (r->item == 4) activate(w->first_activation, (float *)to, pixels, end - channel, SLICE);
}

INLINE void widen_pixels(const window_args *w, const uint8_t *x, i64 pixels, const i64 n, int is_signed, float *to) {
    const i64 channels = w->channels;
    const int32_t zero = (int32_t)w->x_zero;
    for (; pixels > 0; pixels--, x += channels, to += SLICE)
        UNROLLED_FOR (int j = 0; j < SLICE; j += LANES)
            if (j < n) store(to + j, to_float(widen_n(x + j, is_signed, n - j) - zero));
}

static void copy_slice(const window_args *w, const Ring *r, i64 pixel, i64 pixels, i64 channel, char *to) {
    const i64 channels = w->channels, n = channels - channel;
    const uint8_t *x = (const uint8_t *)w->x + (r->origin + pixel) * channels + channel;
    const int is_signed = w->x_type == TYPE_int8;
    if (r->item == 1)
        for (; pixels > 0; pixels--, x += channels, to += SLICE)
            store(to, (vf)(load_bytes(x, n) ^ flip_for(is_signed)));
    else if (n < SLICE) widen_pixels(w, x, pixels, n, is_signed, (float *)to);
    else if (is_signed) widen_pixels(w, x, pixels, SLICE, 1, (float *)to);
    else widen_pixels(w, x, pixels, SLICE, 0, (float *)to);
}

/* Brings the rows before `end` into the ring. */
INLINE void fill_ring(const window_args *w, Ring *r, i64 channel, i64 end) {
    for (; r->filled < min(end, r->rows); r->filled += w->refill)
        (w->first_weight ? compute_slice : copy_slice)(w, r, r->filled * w->in_width,
                                                       min(w->refill, r->rows - r->filled) * w->in_width, channel,
                                                       ring_line(w, r, r->filled));
}
