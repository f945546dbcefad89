/* Linear layers, matrix products and direct convolutions. A task is a block of rows by a block of columns,
 * in one batch (a matrix of a stack, or a convolution's group). With `gathers`, a row is one output pixel's window. */

typedef struct { i64 batch, row, rows, column, end; } Block;

INLINE Block block_of(const gemm_args *g, i64 task) {
    if (task == 0) return (Block){0, 0, min(g->row_block, g->rows), 0, min(g->column_block, g->columns)};
    const i64 across = blocks(g->columns, g->column_block), down = blocks(g->rows, g->row_block);
    const i64 row = task / across % down * g->row_block, column = task % across * g->column_block;
    return (Block){task / across / down, row, min(g->row_block, g->rows - row), column, min(column + g->column_block, g->columns)};
}

/* memcpy for short runs, which would spend longer in the call than in the copy. */
INLINE void copy_run(char *to, const char *from, i64 n) {
#define IN_PIECES(SIZE)                                                         \
    if (n >= SIZE) {                                                            \
        for (i64 i = 0; i + SIZE < n; i += SIZE) memcpy(to + i, from + i, SIZE); \
        memcpy(to + n - SIZE, from + n - SIZE, SIZE);                           \
        return;                                                                 \
    }
    IN_PIECES(32) IN_PIECES(16) IN_PIECES(8) IN_PIECES(4) IN_PIECES(1)
}

/* Copies the windows of `rows` output pixels, from `row` on, to rows `stride` bytes apart. Padding is `fill` bytes. */
static void gather(const gemm_args *g, const char *x, i64 row, i64 rows, i64 item, int fill, char *to, i64 stride) {
    const i64 run = g->channels * item, pixel = g->x_stride * item, line = g->window_width * run;
    const i64 height = g->in_height, width = g->in_width, taps = g->window_height, dilation = g->dilation_y;
    const int adjacent = g->dilation_x == 1 && run == pixel;
    i64 ox = row % g->out_width, oy = row / g->out_width % g->out_height, image = row / g->out_width / g->out_height;
    for (; rows--; to += stride) {
        const i64 left = ox * g->stride_x - g->left, top = oy * g->stride_y - g->top;
        const int whole = adjacent && left >= 0 && left + g->window_width <= width;
        for (i64 ky = 0; ky < taps; ky++) {
            const i64 iy = top + ky * dilation, start = (image * height + iy) * width;
            if (iy < 0 || iy >= height) memset(to + ky * line, fill, (size_t)line);
            else if (whole) copy_run(to + ky * line, x + (start + left) * pixel, line);
            else for (i64 kx = 0, ix = left; kx < g->window_width; kx++, ix += g->dilation_x) {
                if (ix < 0 || ix >= width) memset(to + ky * line + kx * run, fill, (size_t)run);
                else copy_run(to + ky * line + kx * run, x + (start + ix) * pixel, run);
            }
        }
        if (++ox == g->out_width && (ox = 0, ++oy == g->out_height)) oy = 0, image++;
    }
}

INLINE Strip strip_of(const gemm_args *g, Block block) {
    return (Strip){.rows = block.rows, .depth = g->depth, .out_stride = g->out_stride, .low = (float)g->low, .high = (float)g->high,
                   .clamps = g->low > -INFINITY || g->high < INFINITY, .out_zero = (int32_t)g->out_zero};
}

/* Points a strip at the panel that starts at `column`, and at its share of the per-column vectors and the results. */
INLINE void aim(Strip *s, const gemm_args *g, Block block, i64 column, i64 panel_bytes) {
    const i64 at = block.batch * g->out_batch + block.row * g->out_stride + column, channel = block.batch * g->column_batch + column;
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
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, 4 * PANEL * g->depth);
        f32_strip(&s);
    }
    activate_block(g, block);
}

/* One row of codes in the form that integer_tile reads, in whole vectors. Returns its row term. */
INLINE int32_t stage_codes(const uint8_t *codes, i64 n, i64 readable, const int is_signed, int32_t zero, char *to) {
#if PAIRED
    vi own = {0};
    const vh bias = (vh)((vq){0} + 0x0080008000000000u);
    for (i64 k = 0; k < n; k += 2 * LANES) {
        vh x = widen_half_n(codes + k, is_signed, readable - k) - (int16_t)zero;
        if (n - k < 2 * LANES) x &= (vh)first_lanes((n - k + 3) / 4 * 2);
        own = own_products(own, x);
        store(to + 2 * k, (vf)(x - bias));
    }
    return -lane_sum_int(own);
#else
    const int32_t flip = is_signed == UNSIGNED_CODES ? (int32_t)0x80808080u : 0;
    for (i64 k = 0; k < n; k += VECTOR_BYTES)
        store(to + k, (vf)((vi)(readable - k >= VECTOR_BYTES ? load(codes + k) : load_tail(codes + k, n - k)) ^ flip));
    return 0;
#endif
}

/* Exact int32 sums of 8-bit codes and int8 weights. Scratch: three words for each row, the staged rows, then
 * the gathered ones. With `row_scale` the codes were quantized at run time, and column_factor holds the weights'
 * sums; otherwise it holds their negated zero points, if any is not 0. */
static void qs8_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    Strip s = strip_of(g, block);
    const i64 words = round_up(block.rows, 16), padded = round_up(g->depth, PAIRED ? 2 * LANES : VECTOR_BYTES);
    int32_t *terms = (int32_t *)worker->scratch, *factors = terms + words;
    float *scales = (float *)(factors + words);
    char *staged = (char *)(scales + words);
    s.a = staged, s.a_stride_bytes = padded * (PAIRED ? 2 : 1), s.depth = round_up(g->depth, 4);
    s.row_terms = terms, s.row_factors = factors, s.row_scales = scales;
    const int is_signed = g->x_type == TYPE_int8;
    const uint8_t *x = (const uint8_t *)g->x + block.batch * g->x_batch;
    i64 stride = g->x_stride;
    if (g->gathers) {
        char *windows = staged + block.rows * s.a_stride_bytes;
        gather(g, (const char *)x, block.row, block.rows, 1, (int)g->x_zero & 255, windows, padded);
        x = (const uint8_t *)windows, stride = padded;
    } else {
        x += block.row * stride;
    }
    for (i64 i = 0; i < block.rows; i++, x += stride) {
        const i64 which = g->per_row ? block.row + i : 0;
        const int32_t zero = g->row_zero ? ((const int32_t *)g->row_zero)[which] : (int32_t)g->x_zero;
        /* What follows a row meets zero weights, so it may be read wherever it exists. */
        const int roomy = g->gathers || (block.row + i < g->rows - 1 && stride >= padded - g->depth);
        const i64 readable = roomy ? padded : g->depth;
        char *to = staged + i * s.a_stride_bytes;
        terms[i] = is_signed ? stage_codes(x, g->depth, readable, 1, zero, to) : stage_codes(x, g->depth, readable, 0, zero, to);
        scales[i] = g->row_scale ? ((const float *)g->row_scale)[which] : 1;
        if (!g->column_factor) continue;
        factors[i] = 0;
#if !PAIRED
        if (g->row_scale) factors[i] = -zero - (is_signed != UNSIGNED_CODES ? 0 : is_signed ? 128 : -128);
#endif
        for (i64 k = 0; !g->row_scale && k < g->depth; k++) factors[i] += (is_signed ? (int8_t)x[k] : x[k]) - zero;
    }
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, PANEL * s.depth);
        (g->out_type == TYPE_float32 ? codes_to_floats_strip : codes_strip)(&s);
    }
    activate_block(g, block);
}
