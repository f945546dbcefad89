/* Linear layers, matrix products and direct convolutions. A task is a block of rows by a block of columns,
 * in one batch (a matrix of a stack, or a convolution's group). With `gathers`, a row is one output pixel's window. */

typedef struct {
    i64 batch, row, rows, column, end;
} Block;

INLINE Block block_of(const gemm_args *g, i64 task) {
    if (task == 0) return (Block){0, 0, min(g->row_block, g->rows), 0, min(g->column_block, g->columns)};
    const i64 across = blocks(g->columns, g->column_block), down = blocks(g->rows, g->row_block);
    const i64 row = task / across % down * g->row_block, column = task % across * g->column_block;
    return (Block){task / across / down, row, min(g->row_block, g->rows - row), column,
                   min(column + g->column_block, g->columns)};
}

/* `count` runs of n bytes. They are short, and memcpy would spend longer choosing how than copying. */
static void copy_runs(char *to, i64 to_step, const char *from, i64 from_step, i64 count, i64 n) {
#define IN_PIECES(SIZE)                                                                 \
    if (n >= SIZE) {                                                                    \
        for (; count-- > 0; to += to_step, from += from_step) {                         \
            memcpy(to, from, SIZE), memcpy(to + n - SIZE, from + n - SIZE, SIZE);       \
            for (i64 i = SIZE; i + SIZE < n; i += SIZE) memcpy(to + i, from + i, SIZE); \
        }                                                                               \
        return;                                                                         \
    }
    IN_PIECES(32)
    IN_PIECES(16)
    IN_PIECES(8)
    IN_PIECES(4)
    IN_PIECES(1)
}

/* Copies the windows of `rows` output pixels, from `row` on, to rows `stride` bytes apart. Padding is `fill` bytes. */
static void gather(const gemm_args *g, const char *x, i64 row, i64 rows, i64 item, int fill, char *to, i64 stride) {
    const i64 run = g->channels * item, pixel = g->x_stride * item, taps = g->window_width, width = g->in_width;
    const i64 step = g->stride_x, reach = (taps - 1) * g->dilation_x;
    const i64 joined = g->dilation_x == 1 && run == pixel ? taps : 1; /* taps that lie side by side */
    i64 ox = row % g->out_width, oy = row / g->out_width % g->out_height, image = row / g->out_width / g->out_height;
    for (i64 count; rows; rows -= count, to += count * stride, ox = 0) {
        count = min(rows, g->out_width - ox);
        const i64 left = ox * step - g->left;
        i64 first = 0, last = count; /* the pixels whose windows are clear of the sides */
        while (first < last && left + first * step < 0) first++;
        while (first < last && left + (last - 1) * step + reach >= width) last--;
        for (i64 ky = 0; ky < g->window_height; ky++) {
            const i64 iy = oy * g->stride_y - g->top + ky * g->dilation_y, start = (image * g->in_height + iy) * width;
            char *line = to + ky * taps * run;
            if (iy < 0 || iy >= g->in_height) {
                for (i64 i = 0; i < count; i++) memset(line + i * stride, fill, (size_t)(taps * run));
                continue;
            }
            for (i64 kx = 0; kx < taps && first < last; kx += joined)
                copy_runs(line + first * stride + kx * run, stride,
                          x + (start + left + first * step + kx * g->dilation_x) * pixel, step * pixel, last - first,
                          joined * run);
            for (i64 i = first ? 0 : last; i < count; i = i + 1 == first ? last : i + 1)
                for (i64 kx = 0, ix = left + i * step; kx < taps; kx++, ix += g->dilation_x) {
                    if (ix < 0 || ix >= width) memset(line + i * stride + kx * run, fill, (size_t)run);
                    else copy_runs(line + i * stride + kx * run, 0, x + (start + ix) * pixel, 0, 1, run);
                }
        }
        if (++oy == g->out_height) oy = 0, image++;
    }
}

INLINE Strip strip_of(const gemm_args *g, Block block) {
    return (Strip){.rows = block.rows,
                   .depth = g->depth,
                   .out_stride = g->out_stride,
                   .low = (float)g->low,
                   .high = (float)g->high,
                   .clamps = g->low > -INFINITY || g->high < INFINITY,
                   .out_zero = (int32_t)g->out_zero};
}

/* Points a strip at the panel that starts at `column`, and at its share of the per-column vectors and the results. */
INLINE void aim(Strip *s, const gemm_args *g, Block block, i64 column, i64 panel_bytes) {
    const i64 at = block.batch * g->out_batch + block.row * g->out_stride + column,
              channel = block.batch * g->column_batch + column;
    s->columns = min(PANEL, g->columns - column);
    s->b = (const char *)g->weight + block.batch * g->weight_batch_bytes + column / PANEL * panel_bytes;
    s->next = s->b + panel_bytes;
    s->out = (char *)g->out + at * (g->out_type == TYPE_float32 ? 4 : 1);
    if (g->residual) s->residual = (const float *)g->residual + at;
    if (g->bias) s->bias = (const float *)g->bias + channel;
    if (g->scale) s->scale = (const float *)g->scale + channel;
    if (g->initial) s->initial = (const int32_t *)g->initial + channel;
    if (g->column_factor) s->column_factors = (const int32_t *)g->column_factor + channel;
}

INLINE void activate_block(const gemm_args *g, Block block) {
    if (g->activation == OP_copy) return;
    float *out = (float *)g->out + block.batch * g->out_batch + block.row * g->out_stride + block.column;
    activate(g->activation, out, block.rows, block.end - block.column, g->out_stride);
}

static void f32_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    Strip s = strip_of(g, block);
    const char *x = (const char *)g->x + 4 * block.batch * g->x_batch;
    s.a_stride_bytes = 4 * (g->gathers ? g->depth : g->x_stride);
    s.a = g->gathers ? worker->scratch : x + block.row * s.a_stride_bytes;
    if (g->gathers) gather(g, x, block.row, block.rows, 4, 0, worker->scratch, s.a_stride_bytes);
    const int streams_rows = !g->gathers && g->depth * g->columns < 1 << 14 && g->x_stride == g->depth;
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, 4 * PANEL * g->depth);
        if (streams_rows) /* then the weights are in cache, and the next block of rows is what is not */
            s.next_bytes = block.rows * s.a_stride_bytes, s.next = column == block.column ? s.a + s.next_bytes : NULL;
        f32_strip(&s);
    }
    activate_block(g, block);
}

INLINE i64 staged_bytes(i64 depth) { return round_up(depth * (PAIRED ? 2 : 1), VECTOR_BYTES); }

/* Puts rows of n codes in the form that integer_tile reads, `staged_bytes(n)` apart, and finds their row terms.
 * What follows a row meets zero weights, so whole vectors are read wherever they end before `limit`. */
INLINE void stage_rows(const uint8_t *x, i64 stride, i64 rows, i64 n, const uint8_t *limit, const int is_signed,
                       int32_t zero, char *to, int32_t *terms) {
    const i64 width = PAIRED ? 2 * LANES : VECTOR_BYTES, last = (n - 1) / width * width;
#if PAIRED
    const vh bias = (vh)((vq){0} + 0x0080008000000000u), used = (vh)first_lanes((n - last + 3) / 4 * 2);
    for (i64 i = 0; i < rows; i++, x += stride, to += 2 * (last + width)) {
        const vh end = (widen_half_n(x + last, is_signed, limit - x - last) - (int16_t)zero) & used;
        vi own = own_products((vi){0}, end);
        store(to + 2 * last, (vf)(end - bias));
        for (i64 k = 0; k < last; k += width) {
            const vh part = widen_half(x + k, is_signed) - (int16_t)zero;
            own = own_products(own, part);
            store(to + 2 * k, (vf)(part - bias));
        }
        terms[i] = -own_sum(own);
    }
#else
    const int32_t flip = is_signed == UNSIGNED_CODES ? (int32_t)0x80808080u : 0;
    for (i64 i = 0; i < rows; i++, x += stride, to += last + width) {
        for (i64 k = 0; k < last; k += width) store(to + k, (vf)(load_int(x + k) ^ flip));
        store(to + last, (vf)((vi)(limit - x - last >= width ? load(x + last) : load_tail(x + last, n - last)) ^ flip));
    }
#endif
}

static void stage_codes(const uint8_t *x, i64 stride, i64 rows, i64 n, const uint8_t *limit, i64 type, int32_t zero,
                        char *to, int32_t *terms) {
    if (type == TYPE_int8) stage_rows(x, stride, rows, n, limit, 1, zero, to, terms);
    else stage_rows(x, stride, rows, n, limit, 0, zero, to, terms);
}

/* Exact int32 sums of 8-bit codes and int8 weights. Scratch: three words for each row, the staged rows, then
 * the gathered ones. With `row_scale` the codes were quantized at run time, and column_factor holds the weights'
 * sums; otherwise it holds their negated zero points, if any is not 0. */
static void qs8_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    Strip s = strip_of(g, block);
    const i64 words = round_up(block.rows, 16);
    int32_t *terms = (int32_t *)worker->scratch, *factors = terms + words;
    float *scales = (float *)(factors + words);
    char *staged = (char *)(scales + words);
    s.a = staged, s.a_stride_bytes = staged_bytes(g->depth), s.depth = round_up(g->depth, 4);
    s.row_terms = terms, s.row_factors = factors, s.row_scales = g->row_scale ? scales : NULL;
    const uint8_t *x = (const uint8_t *)g->x + block.batch * g->x_batch, *limit;
    const i64 stride = g->gathers ? round_up(g->depth, VECTOR_BYTES) : g->x_stride;
    if (g->gathers) {
        char *windows = staged + block.rows * s.a_stride_bytes;
        gather(g, (const char *)x, block.row, block.rows, 1, (int)g->x_zero & 255, windows, stride);
        x = (const uint8_t *)windows, limit = x + block.rows * stride;
    } else {
        limit = x + (g->rows - 1) * stride + g->depth, x += block.row * stride;
    }
    const i64 together = g->per_row ? 1 : block.rows;
    for (i64 i = 0; i < block.rows; i += together) {
        const i64 which = g->per_row ? block.row + i : 0;
        const int32_t zero = g->row_zero ? ((const int32_t *)g->row_zero)[which] : (int32_t)g->x_zero;
        stage_codes(x + i * stride, stride, together, g->depth, limit, g->x_type, zero, staged + i * s.a_stride_bytes,
                    terms + i);
        for (i64 r = i; g->row_scale && r < i + together; r++) {
            scales[r] = ((const float *)g->row_scale)[which];
#if !PAIRED
            factors[r] = -zero - ((g->x_type == TYPE_int8) != UNSIGNED_CODES ? 0 : UNSIGNED_CODES ? 128 : -128);
#endif
        }
        for (i64 r = i; g->column_factor && !g->row_scale && r < i + together; r++) {
            const uint8_t *row = x + r * stride;
            vi sum = {0};
            for (i64 k = 0; k < g->depth; k += LANES) sum += widen_n(row + k, g->x_type == TYPE_int8, g->depth - k);
            factors[r] = lane_sum_int(sum) - zero * (int32_t)g->depth;
        }
    }
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, PANEL * s.depth);
        (g->out_type == TYPE_float32 ? codes_to_floats_strip : codes_strip)(&s);
    }
    activate_block(g, block);
}
