/* Linear layers, matrix products and direct convolutions. A task is a block of rows by a block of columns,
 * in one batch (a matrix of a stack, or a convolution's group). With `gathers`, a row is one output pixel's window. */

typedef struct {
    i64 batch, row, rows, column, end;
} Block;

INLINE Block block_of(const gemm_args *g, i64 task) {
    const Part rows = part_of(task / g->across % g->down, g->down, g->rows, g->row_unit);
    const Part columns = part_of(task % g->across, g->across, g->columns, PANEL);
    return (Block){task / g->across / g->down, rows.first, rows.end - rows.first, columns.first, columns.end};
}

INLINE Strip strip_of(const gemm_args *g, Block block) {
    return (Strip){.rows = block.rows,
                   .depth = g->depth,
                   .doubled = (int)g->doubled,
                   .out_stride = g->out_stride,
                   .low = (float)g->low,
                   .high = (float)g->high,
                   .clamps = g->low > -INFINITY || g->high < INFINITY,
                   .out_zero = (int32_t)g->out_zero,
                   .out_is_signed = g->out_type == TYPE_int8};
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
    if (g->sums) s->column_sums = (const int32_t *)g->sums + channel;
    if (g->column_factor) s->column_factors = (const int32_t *)g->column_factor + channel;
}

/* While the strip's results are in the first-level cache. */
INLINE void activate_strip(const gemm_args *g, const Strip *s) {
    activate(g->activation, s->out, s->rows, s->columns, s->out_stride);
}

/* One row streams its weights from memory, which should never wait: so the next bias is fetched ahead, and the
 * activation comes once, after the last panel. */
INLINE void end_strip(const gemm_args *g, const Strip *s, Block block, i64 column) {
    if (block.rows > 1) return activate_strip(g, s);
    const i64 before = column - block.column;
    UNROLLED_FOR (int j = 0; j < PANEL; j += 16) __builtin_prefetch(stepped(s->bias, 4 * (2 * PANEL + j)));
    if (column + PANEL >= block.end) activate(g->activation, (float *)s->out - before, 1, before + s->columns, 0);
}

enum { GATHERED_ROWS = 24 }; /* at a time, where they are then copied again */

INLINE i64 most_rows(const gemm_args *g) { return largest_part(g->down, g->rows, g->row_unit); }

INLINE int stages_floats(const gemm_args *g) { return g->balance || g->rounds_operands; }

/* Any staged rows, with two words for each; then the gathered ones. */
INLINE i64 f32_gemm_scratch(const gemm_args *g) {
    const i64 rows = most_rows(g), window_bytes = g->gathers ? gathered_bytes(4 * g->depth) : 0;
    if (!stages_floats(g)) return rows * window_bytes;
    return rows * float_row_bytes(g->depth) + round_up(8 * rows, 64) + GATHERED_ROWS * window_bytes;
}

static void staged_gemm(const gemm_args *g, Block block, char *scratch) {
    Strip s = strip_of(g, block);
    const i64 stride = float_row_bytes(g->depth), run = g->gathers ? GATHERED_ROWS : block.rows;
    float *terms = (float *)(scratch + block.rows * stride), *scales = terms + block.rows;
    char *windows = (char *)terms + round_up(8 * block.rows, 64);
    for (i64 row = 0; row < block.rows; row += run) {
        FloatRows x = {(const char *)g->x + 4 * (block.row + row) * g->x_stride, 4 * g->x_stride,
                       min(run, block.rows - row), g->depth};
        if (g->gathers) {
            gather(g, g->x, block.row + row, x.count, 4, 0, 0, windows);
            x.first = windows, x.stride_bytes = gathered_bytes(4 * g->depth);
        }
        if (g->balance) balance_rows(x, g->balance, scratch + row * stride, terms + row, scales + row);
        else round_rows(x, scratch + row * stride);
    }
    if (g->balance) aim_at_balanced(&s, scratch, terms, scales);
    else s.a = scratch, s.a_stride_bytes = stride, s.depth = round_up(s.depth, 2);
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, (g->balance ? 4 : 2) * PANEL * s.depth);
        if (g->balance) paired_strip(&s);
        else bfloat_strip(&s);
        end_strip(g, &s, block, column);
    }
}

/* The depth is done in `layers`, each added to the last, so that a deep block of rows still fits the cache. */
static void f32_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    if (stages_floats(g)) return staged_gemm(g, block, worker->scratch);
    Strip s = strip_of(g, block);
    const char *x = (const char *)g->x + 4 * block.batch * g->x_batch;
    s.a_stride_bytes = g->gathers ? gathered_bytes(4 * g->depth) : 4 * g->x_stride;
    s.a = g->gathers ? worker->scratch : x + block.row * s.a_stride_bytes;
    if (g->gathers) gather(g, x, block.row, block.rows, 4, 0, 0, worker->scratch);
    const int streams_rows = !g->gathers && g->depth * g->columns < 1 << 14 && g->x_stride == g->depth;
    const char *rows = s.a;
    const int clamps = s.clamps;
    const i64 item = type_bytes(g->weight_type);
    for (i64 layer = 0; layer < g->layers; layer++) {
        const Part part = part_of(layer, g->layers, g->depth, 16);
        const int last = part.end == g->depth;
        s.a = rows + 4 * part.first, s.depth = part.end - part.first, s.clamps = clamps && last;
        for (i64 column = block.column; column < block.end; column += PANEL) {
            aim(&s, g, block, column, item * PANEL * g->depth);
            s.b += item * PANEL * part.first, s.next += item * PANEL * part.first;
            if (layer) s.bias = NULL, s.residual = s.out;
            if (!last && column + PANEL >= block.end) /* the next layer's first panel */
                s.next = s.b + item * PANEL * s.depth - item * (column - block.column) * g->depth;
            if (streams_rows) /* then the weights are in cache, and the next block of rows is what is not */
                s.next_bytes = block.rows * s.a_stride_bytes,
                s.next = column == block.column ? s.a + s.next_bytes : NULL;
            (s.doubled                        ? narrow_strip
             : item == 4                      ? f32_strip
             : g->weight_type == TYPE_float16 ? f16_strip
                                              : bf16_strip)(&s);
            if (last) end_strip(g, &s, block, column);
        }
    }
}

/* Three words for each row, the staged rows, then the gathered ones. */
INLINE i64 qs8_gemm_scratch(const gemm_args *g) {
    const i64 row_bytes = staged_bytes(g->depth) + (g->gathers ? gathered_bytes(g->depth) : 0);
    return 3 * 4 * round_up(most_rows(g), 16) + (most_rows(g) + INTERLEAVED) * row_bytes + VECTOR_BYTES;
}

/* Exact int32 sums of 8-bit codes and int8 weights.
 * With `row_scale` the codes were quantized at run time, and on ISAs with a dot product
 * column_factor holds the weights' sums; otherwise it holds their negated zero points, if any is not 0. */
static void qs8_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    Strip s = strip_of(g, block);
    const i64 words = round_up(block.rows, 16);
    int32_t *terms = (int32_t *)worker->scratch, *factors = terms + words;
    float *scales = (float *)(factors + words);
    char *staged = (char *)(scales + words);
    s.row_factors = factors, s.row_scales = g->row_scale ? scales : NULL;
    const uint8_t *x = (const uint8_t *)g->x + block.batch * g->x_batch;
    int32_t zero = (int32_t)g->x_zero;
    Codes c = {.rows = block.rows, .depth = g->depth, .is_signed = g->x_type == TYPE_int8, .zero_step = g->per_row};
    c.zeros = g->row_zero ? (const int32_t *)g->row_zero + block.row * g->per_row : &zero;
    if (g->gathers) {
        char *windows = staged + (PAIRED || INTERLEAVED ? (block.rows + INTERLEAVED) * staged_bytes(g->depth) : 0);
        const int32_t flip = flip_for(c.is_signed);
        c.first = (const uint8_t *)windows, c.stride = gathered_bytes(g->depth);
        c.limit = c.first + block.rows * c.stride;
        gather(g, (const char *)x, block.row, block.rows, 1, (zero & 255) * 0x01010101, flip, windows);
        if (flip) zero += c.is_signed ? 128 : -128, c.is_signed ^= 1;
    } else {
        c.first = x + block.row * g->x_stride, c.stride = g->x_stride;
        c.limit = x + (g->rows - 1) * c.stride + g->depth;
    }
    stage_codes(&s, c, block.end - block.column, staged, terms);
    const int32_t shift = !flip_for(c.is_signed) ? 0 : c.is_signed ? 128 : -128;
    for (i64 i = 0; g->row_scale && i < block.rows; i++) {
        scales[i] = ((const float *)g->row_scale)[(block.row + i) * g->per_row];
        factors[i] = -c.zeros[i * c.zero_step] - shift;
    }
    for (i64 i = 0; g->column_factor && !g->row_scale && i < block.rows; i++) {
        vi sum = {0};
        for (i64 k = 0; k < c.depth; k += LANES) sum += widen_n(c.first + i * c.stride + k, c.is_signed, c.depth - k);
        factors[i] = lane_sum_int(sum) - zero * (int32_t)c.depth;
    }
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, PANEL * s.depth);
        multiply_codes(&s, g->out_type == TYPE_float32);
        activate_strip(g, &s);
    }
}
