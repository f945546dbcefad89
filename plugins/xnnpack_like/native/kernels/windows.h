/* Depthwise convolutions and pools on channels-last images. A task is a band of one image's output rows. */

typedef struct { i64 image, first, rows; } Band;

INLINE Band band_of(const window_args *w, i64 task) {
    const i64 bands = blocks(w->out_height, w->band), first = task % bands * w->band;
    return (Band){task / bands, first, min(w->band, w->out_height - first)};
}

enum { SLICE = 16, SLICE_VECTORS = SLICE / LANES, RUN = 7 }; /* channels staged at once; pixels computed at once */

/* Copies n <= SLICE channels of a band's input to `to`, as floats with the zero point off and the padding in place. */
INLINE void stage_slice(const window_args *w, Band band, i64 channel, i64 height, i64 width, float *to, const i64 n, const int type) {
    const i64 channels = w->channels, start = min(max(w->left, 0), width), stop = max(start, min(w->left + w->in_width, width));
    const int32_t zero = (int32_t)w->x_zero;
    for (i64 y = 0; y < height; y++, to += width * SLICE) {
        const i64 iy = band.first * w->stride_y - w->top + y;
        if (iy < 0 || iy >= w->in_height) continue; /* padding was zeroed once, for all slices */
        const i64 at = ((band.image * w->in_height + iy) * w->in_width + start - w->left) * channels + channel;
        const uint8_t *from = (const uint8_t *)w->x + at * (type == TYPE_float32 ? 4 : 1);
        for (i64 x = start; x < stop; x++, from += channels * (type == TYPE_float32 ? 4 : 1))
            UNROLL for (int j = 0; j < SLICE; j += LANES)
                if (j < n)
                    store(to + x * SLICE + j, type == TYPE_float32 ? load_n((const float *)from + j, n - j)
                                                                   : to_float(widen_n(from + j, type == TYPE_int8, n - j) - zero));
    }
}

/* One vector of channels over a band. A `taps` above 0 fixes the window's width, the stride and a dilation of 1,
 * so that neighbouring pixels share their loads. Sums of codes are exact in float32; the planner checks. */
INLINE void depthwise_vector(const window_args *w, Band band, i64 channel, const float *staged, i64 width, const i64 n,
                             const int codes, const int taps, const int fixed_stride) {
    const i64 across = taps ? taps : w->window_width, stride = taps ? fixed_stride : w->stride_x, dilation = taps ? 1 : w->dilation_x;
    const i64 channels = w->channels, out_width = w->out_width, down = w->window_height, line = w->dilation_y * width * SLICE;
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
                                sums[(p - kx) / fixed_stride] = multiply_add(value, load(weight + kx * LANES), sums[(p - kx) / fixed_stride]);
                    }
                } else for (i64 kx = 0; kx < across; kx++) {
                    UNROLL for (int i = 0; i < RUN; i++)
                        sums[i] = multiply_add(load(from + (i * stride + kx * dilation) * SLICE), load(weight + kx * LANES), sums[i]);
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

INLINE void depthwise_band(const window_args *w, Band band, float *staged, const int type) {
    const int codes = type != TYPE_float32;
    const i64 height = (band.rows - 1) * w->stride_y + (w->window_height - 1) * w->dilation_y + 1;
    const i64 width = (round_up(w->out_width, RUN) - 1) * w->stride_x + (w->window_width - 1) * w->dilation_x + 1;
    const i64 shape = w->dilation_x == 1 && w->stride_x <= 2 ? w->window_width * 10 + w->stride_x : 0;
    memset(staged, 0, (size_t)(4 * SLICE * height * width));
    for (i64 channel = 0; channel < w->channels; channel += SLICE) {
        if (channel + SLICE <= w->channels) stage_slice(w, band, channel, height, width, staged, SLICE, type);
        else stage_slice(w, band, channel, height, width, staged, w->channels - channel, type);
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

/* Weights are floats, as [vector of channels][tap][LANES]. Scratch: one staged slice. */
static void depthwise(const window_args *w, i64 task, const Worker *worker) {
    const Band band = band_of(w, task);
    if (w->x_type == TYPE_float32) depthwise_band(w, band, (float *)worker->scratch, TYPE_float32);
    else if (w->x_type == TYPE_int8) depthwise_band(w, band, (float *)worker->scratch, TYPE_int8);
    else depthwise_band(w, band, (float *)worker->scratch, TYPE_uint8);
    const i64 size = w->out_width * w->channels;
    if (w->activation != OP_copy)
        activate(w->activation, (float *)w->out + (band.image * w->out_height + band.first) * size, band.rows, size, size);
}

enum { AVERAGE, LARGEST_FLOAT, LARGEST_CODE };

INLINE vf pool_step(vf kept, vf x, int32_t flip, const int kind) {
    if (kind != LARGEST_CODE) return kind == AVERAGE ? kept + x : maximum(kept, x);
    vb a = (vb)kept, b = (vb)((vi)x ^ flip);
    for (int i = 0; i < VECTOR_BYTES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return (vf)a;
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
                        taps[count++] = (const char *)w->x + ((band.image * w->in_height + iy) * w->in_width + ix) * bytes;
            for (i64 c = 0; c < bytes; c += VECTOR_BYTES) {
                const int whole = c + VECTOR_BYTES <= bytes;
                vf kept = splat(kind == LARGEST_FLOAT ? -INFINITY : 0);
                if (whole) for (i64 t = 0; t < count; t++) kept = pool_step(kept, load(taps[t] + c), flip, kind);
                else for (i64 t = 0; t < count; t++) kept = pool_step(kept, load_tail(taps[t] + c, bytes - c), flip, kind);
                kept = kind == AVERAGE ? kept / ((const float *)w->divisors)[oy * w->out_width + ox] : (vf)((vi)kept ^ flip);
                if (whole) store(out + c, kept);
                else store_tail(out + c, kept, bytes - c);
            }
        }
}

static void max_pool(const window_args *w, i64 task, const Worker *worker) {
    if (w->x_type == TYPE_float32) pool(w, band_of(w, task), (const char **)worker->scratch, LARGEST_FLOAT);
    else pool(w, band_of(w, task), (const char **)worker->scratch, LARGEST_CODE);
}

static void avg_pool(const window_args *w, i64 task, const Worker *worker) {
    pool(w, band_of(w, task), (const char **)worker->scratch, AVERAGE);
}
