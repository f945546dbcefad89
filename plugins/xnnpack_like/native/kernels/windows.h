/* Depthwise convolutions and pools on channels-last images. A task is a band of one image's output rows. */

typedef struct {
    i64 image, first, rows;
} Band;

INLINE Band band_of(const window_args *w, i64 task) {
    const i64 bands = blocks(w->out_height, w->band), first = task % bands * w->band;
    return (Band){task / bands, first, min(w->band, w->out_height - first)};
}

enum { SLICE = PANEL > 16 ? PANEL : 16, RUN = 7 }; /* channels staged at once; pixels computed at once */

/* Copies n <= SLICE channels of a band's input to `to`, as floats with the zero point off and the padding in place. */
INLINE void stage_slice(const window_args *w, Band band, i64 channel, i64 height, i64 width, float *to, const i64 n,
                        const int type) {
    const i64 channels = w->channels, start = min(max(w->left, 0), width),
              stop = max(start, min(w->left + w->in_width, width));
    const int32_t zero = (int32_t)w->x_zero;
    for (i64 y = 0; y < height; y++, to += width * SLICE) {
        const i64 iy = band.first * w->stride_y - w->top + y;
        if (iy < 0 || iy >= w->in_height) continue; /* padding was zeroed once, for all slices */
        const i64 at = ((band.image * w->in_height + iy) * w->in_width + start - w->left) * channels + channel;
        const uint8_t *from = (const uint8_t *)w->x + at * (type == TYPE_float32 ? 4 : 1);
        for (i64 x = start; x < stop; x++, from += channels * (type == TYPE_float32 ? 4 : 1))
            UNROLL for (int j = 0; j < SLICE; j += LANES)
                if (j < n)
                    store(to + x * SLICE + j, type == TYPE_float32
                                                  ? load_n((const float *)from + j, n - j)
                                                  : to_float(widen_n(from + j, type == TYPE_int8, n - j) - zero));
    }
}

/* One vector of channels over a band. A `taps` above 0 fixes the window's width, the stride and a dilation of 1,
 * so that neighbouring pixels share their loads. Sums of codes are exact in float32; the planner checks. */
INLINE void depthwise_vector(const window_args *w, Band band, i64 channel, const float *staged, i64 width, const i64 n,
                             const int codes, const int taps, const int fixed_stride) {
    const i64 across = taps ? taps : w->window_width, stride = taps ? fixed_stride : w->stride_x,
              dilation = taps ? 1 : w->dilation_x;
    const i64 channels = w->channels, out_width = w->out_width, down = w->window_height,
              line = w->dilation_y * width * SLICE;
    const float *weights = (const float *)w->weight + channel * down * across;
    const vf bias = load((const float *)w->bias + channel), low = splat((float)w->low), high = splat((float)w->high);
    const vf scale = codes ? load((const float *)w->scale + channel) : splat(1);
    const int to_codes = codes && w->out_type != TYPE_float32;
    const int32_t zero = (int32_t)w->out_zero;
    void *out = w->out;
    for (i64 y = 0; y < band.rows; y++)
        for (i64 x = 0; x < out_width; x += RUN) {
            vf sums[RUN];
            UNROLL for (int i = 0; i < RUN; i++) sums[i] = codes ? splat(0) : bias;
            const float *from = staged + (y * w->stride_y * width + x * stride) * SLICE, *weight = weights;
            for (i64 ky = 0; ky < down; ky++, from += line, weight += across * LANES) {
                if (taps) {
                    UNROLL for (int p = 0; p < (RUN - 1) * fixed_stride + taps; p++) {
                        vf value = load(from + p * SLICE);
                        UNROLL for (int kx = 0; kx < taps; kx++)
                            if (p >= kx && (p - kx) % fixed_stride == 0 && (p - kx) / fixed_stride < RUN)
                                sums[(p - kx) / fixed_stride] =
                                    multiply_add(value, load(weight + kx * LANES), sums[(p - kx) / fixed_stride]);
                    }
                } else
                    for (i64 kx = 0; kx < across; kx++) {
                        UNROLL for (int i = 0; i < RUN; i++)
                            sums[i] = multiply_add(load(from + (i * stride + kx * dilation) * SLICE),
                                                   load(weight + kx * LANES), sums[i]);
                    }
            }
            const i64 at = ((band.image * w->out_height + band.first + y) * out_width + x) * channels + channel;
            UNROLL for (int i = 0; i < RUN; i++) {
                if (x + i >= out_width) break;
                const vf result = clamp(codes ? fused(sums[i], scale, bias) : sums[i], low, high);
                if (to_codes) narrow_n((uint8_t *)out + at + i * channels, nearest(result) + zero, n);
                else store_n((float *)out + at + i * channels, result, n);
            }
        }
}

/* With `first_weight`, x is the input of a 1x1 convolution, whose results go straight to the staged slice and are
 * never stored. `s` holds the band's input rows that lie inside the image, from row `top` of the slice on. */
static void compute_slice(const window_args *w, Strip s, i64 top, i64 rows, i64 channel, i64 width, float *staged) {
    const int codes = w->x_type != TYPE_float32;
    for (i64 c = channel; c < min(channel + SLICE, w->channels); c += PANEL) {
        Strip row = s;
        row.b = (const char *)w->first_weight + c * s.depth * (codes ? 1 : 4),
        row.bias = (const float *)w->first_bias + c;
        row.columns = min(PANEL, round_up(w->channels - c, LANES));
        if (codes) row.scale = (const float *)w->first_scale + c, row.initial = (const int32_t *)w->first_initial + c;
        for (i64 y = 0; y < rows; y++) {
            row.a = s.a + y * w->in_width * s.a_stride_bytes,
            row.out = staged + ((top + y) * width + w->left) * SLICE + c - channel;
            if (codes) row.row_terms = s.row_terms + y * w->in_width;
            (codes ? codes_to_floats_strip : f32_strip)(&row);
        }
    }
}

static Strip first_layer(const window_args *w, i64 pixel, i64 pixels, i64 width, char *scratch) {
    const i64 depth = w->first_depth;
    Strip s = {.rows = min(w->in_width, width - w->left),
               .out_stride = SLICE,
               .low = (float)w->first_low,
               .high = (float)w->first_high,
               .clamps = 1};
    if (w->x_type == TYPE_float32) {
        s.a = (const char *)w->x + 4 * pixel * depth, s.a_stride_bytes = 4 * depth, s.depth = depth;
        return s;
    }
    const uint8_t *x = (const uint8_t *)w->x + pixel * depth;
    int32_t *terms = (int32_t *)(scratch + pixels * staged_bytes(depth));
    stage_codes(x, depth, pixels, depth, x + pixels * depth, w->x_type, (int32_t)w->x_zero, scratch, terms);
    s.a = scratch, s.a_stride_bytes = staged_bytes(depth), s.depth = round_up(depth, 4), s.row_terms = terms,
    s.rounds = 1;
    return s;
}

static void stage_any_slice(const window_args *w, Band band, i64 channel, i64 height, i64 width, float *to) {
#define STAGE_SLICE(type)                                                                                  \
    if (w->x_type == type) {                                                                               \
        if (channel + SLICE <= w->channels) stage_slice(w, band, channel, height, width, to, SLICE, type); \
        else stage_slice(w, band, channel, height, width, to, w->channels - channel, type);                \
    }
    STAGE_SLICE(TYPE_float32)
    STAGE_SLICE(TYPE_int8)
    STAGE_SLICE(TYPE_uint8)
}

INLINE void depthwise_band(const window_args *w, Band band, float *staged, const int codes) {
    const i64 height = (band.rows - 1) * w->stride_y + (w->window_height - 1) * w->dilation_y + 1;
    const i64 width = (round_up(w->out_width, RUN) - 1) * w->stride_x + (w->window_width - 1) * w->dilation_x + 1;
    const i64 shape = w->dilation_x == 1 && w->stride_x <= 2 ? w->window_width * 10 + w->stride_x : 0;
    const i64 start = band.first * w->stride_y - w->top, top = max(-start, 0),
              inside = min(height, w->in_height - start) - top;
    Strip first = {0};
    if (w->first_weight && inside > 0)
        first = first_layer(w, (band.image * w->in_height + start + top) * w->in_width, inside * w->in_width, width,
                            (char *)(staged + SLICE * height * width));
    memset(staged, 0, (size_t)(4 * SLICE * height * width));
    for (i64 channel = 0; channel < w->channels; channel += SLICE) {
        if (w->first_weight) compute_slice(w, first, top, inside, channel, width, staged);
        else stage_any_slice(w, band, channel, height, width, staged);
        for (i64 c = channel; c < min(channel + SLICE, w->channels); c += LANES) {
            const float *from = staged + c - channel;
            switch (c + LANES <= w->channels ? shape : 0) {
                case 31: depthwise_vector(w, band, c, from, width, LANES, codes, 3, 1); break;
                case 32: depthwise_vector(w, band, c, from, width, LANES, codes, 3, 2); break;
                case 51: depthwise_vector(w, band, c, from, width, LANES, codes, 5, 1); break;
                default: depthwise_vector(w, band, c, from, width, w->channels - c, codes, 0, 1);
            }
        }
    }
}

/* Weights are floats, as [vector of channels][tap][LANES]. Scratch: one staged slice, then a first layer's staged
 * codes. */
static void depthwise(const window_args *w, i64 task, const Worker *worker) {
    const Band band = band_of(w, task);
    if (w->x_type == TYPE_float32) depthwise_band(w, band, (float *)worker->scratch, 0);
    else depthwise_band(w, band, (float *)worker->scratch, 1);
    const i64 size = w->out_width * w->channels;
    if (w->activation != OP_copy)
        activate(w->activation, (float *)w->out + (band.image * w->out_height + band.first) * size, band.rows, size,
                 size);
}

enum { AVERAGE, LARGEST_FLOAT, LARGEST_CODE };

INLINE vf pool_step(vf kept, vf x, vi *unordered, int32_t flip, const int kind) {
    if (kind == LARGEST_FLOAT) *unordered |= x != x;
    if (kind != LARGEST_CODE) return kind == AVERAGE ? kept + x : at_least(x, kept);
    vb a = (vb)kept, b = (vb)((vi)x ^ flip);
    for (int i = 0; i < VECTOR_BYTES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return (vf)a;
}

/* `vectors` whole vectors from byte c on; with 0, a tail of `bytes`. */
INLINE void pool_vectors(const char **taps, i64 count, i64 c, i64 bytes, char *out, float divisor, int32_t flip,
                         const int kind, const int vectors) {
    vf kept[4];
    vi unordered[4] = {{0}};
    UNROLL for (int j = 0; j < 4; j++) kept[j] = splat(kind == LARGEST_FLOAT ? -INFINITY : 0);
    for (i64 t = 0; t < count; t++)
        UNROLL for (int j = 0; j < vectors + !vectors; j++)
            kept[j] = pool_step(kept[j], vectors ? load(taps[t] + c + j * VECTOR_BYTES) : load_tail(taps[t] + c, bytes),
                                unordered + j, flip, kind);
    UNROLL for (int j = 0; j < vectors + !vectors; j++) {
        const vf result =
            kind == AVERAGE ? kept[j] / divisor : (vf)(((vi)kept[j] ^ flip) | unordered[j]); /* all ones is a NaN */
        if (vectors) store(out + c + j * VECTOR_BYTES, result);
        else store_tail(out + c, result, bytes);
    }
}

/* Scratch: a pointer for each tap. Signed codes are compared with their top bit flipped. */
INLINE void pool(const window_args *w, Band band, const char **taps, const int kind) {
    const i64 bytes = w->channels * (kind == LARGEST_CODE ? 1 : 4);
    const int32_t flip = kind == LARGEST_CODE && w->x_type == TYPE_int8 ? (int32_t)0x80808080u : 0;
    char *out = (char *)w->out + (band.image * w->out_height + band.first) * w->out_width * bytes;
    for (i64 oy = band.first; oy < band.first + band.rows; oy++)
        for (i64 ox = 0; ox < w->out_width; ox++, out += bytes) {
            i64 count = 0;
            for (i64 ky = 0, iy = oy * w->stride_y - w->top; ky < w->window_height; ky++, iy += w->dilation_y)
                for (i64 kx = 0, ix = ox * w->stride_x - w->left; kx < w->window_width; kx++, ix += w->dilation_x)
                    if ((uint64_t)iy < (uint64_t)w->in_height && (uint64_t)ix < (uint64_t)w->in_width)
                        taps[count++] =
                            (const char *)w->x + ((band.image * w->in_height + iy) * w->in_width + ix) * bytes;
            const float divisor = kind == AVERAGE ? ((const float *)w->divisors)[oy * w->out_width + ox] : 1;
            i64 c = 0;
            for (; c + 4 * VECTOR_BYTES <= bytes; c += 4 * VECTOR_BYTES)
                pool_vectors(taps, count, c, 0, out, divisor, flip, kind, 4);
            for (; c + VECTOR_BYTES <= bytes; c += VECTOR_BYTES)
                pool_vectors(taps, count, c, 0, out, divisor, flip, kind, 1);
            if (c < bytes) pool_vectors(taps, count, c, bytes - c, out, divisor, flip, kind, 0);
        }
}

static void max_pool(const window_args *w, i64 task, const Worker *worker) {
    if (w->x_type == TYPE_float32) pool(w, band_of(w, task), (const char **)worker->scratch, LARGEST_FLOAT);
    else pool(w, band_of(w, task), (const char **)worker->scratch, LARGEST_CODE);
}

static void avg_pool(const window_args *w, i64 task, const Worker *worker) {
    pool(w, band_of(w, task), (const char **)worker->scratch, AVERAGE);
}
