/* Convolutions from codes to codes that read their windows where they lie, on ISAs with a plain dot product.
 *
 * A task copies its part of the input once, with the padding around it. Each row of a window is then one run of
 * bytes. The weights' runs are `depth / window_height` long, with zeros at the end, and may be doubled, as in
 * narrow_tiles.h. */

/* From a window's first byte to its end. */
INLINE i64 window_reach(const gemm_args *g) {
    return (g->window_height - 1) * padded_line_bytes(&g->geometry, g->channels) + g->window_width * g->channels;
}

/* How often a task's rows may pass from one line or image, of so many rows, to the next. */
INLINE i64 most_crossings(const gemm_args *g, i64 rows) {
    return min(blocks(most_rows(g) - 1, rows), g->rows / rows - 1);
}

/* Where each row's window starts; then the padded bytes, and what the last run reads past them. Those are not counted
 * in whole lines, since one may be a long signal. */
INLINE i64 qs8_windows_scratch(const gemm_args *g) {
    const i64 rows = most_rows(g), line = padded_line_bytes(&g->geometry, g->channels),
              step = g->stride_x * g->channels;
    const i64 between_lines = most_crossings(g, g->out_width) * (g->stride_y * line - g->out_width * step);
    const i64 between_images =
        most_crossings(g, g->out_height * g->out_width) * (g->window_height - g->stride_y) * line;
    return round_up(8 * rows, 64) + (rows - 1) * step + between_lines + between_images + window_reach(g) + 8;
}

#if PAIRED || INTERLEAVED
static void qs8_windows(const gemm_args *g, i64 task, const Worker *worker) { __builtin_trap(); }
#else
INLINE void window_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors,
                        const int doubled) {
    if (doubled && vectors > MOST_DOUBLED) return;
    vi sums[TILE_ROWS][TILE_VECTORS];
    const char *starts[TILE_ROWS], *b = s->b, *last = b + s->depth * PANEL / (1 + doubled);
    UNROLLED_FOR (int i = 0; i < rows; i++) starts[i] = stepped(s->a, s->starts[row + i]);
    FOR_TILE (i, j) sums[i][j] = doubled ? (vi){0} : load_int(s->initial + j * LANES);
    for (i64 at = 0, end = s->run_bytes; b < last; b += 4 * PANEL, ahead += step) {
        vi weights[TILE_VECTORS];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED_FOR (int j = 0; j < vectors; j++) weights[j] = load_int(b + j * VECTOR_BYTES);
        FOR_TILE (i, j)
            sums[i][j] = quad_products(sums[i][j], (doubled ? splat_words : splat_word)(starts[i] + at), weights[j]);
        if ((at += doubled ? 8 : 4) == end) end += s->a_stride_bytes, at = end - s->run_bytes;
    }
    if (!doubled) return finish_codes(s, sums, row, rows, vectors);
    JOIN_DOUBLED(sums);
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int j = 0; j < (vectors + 1) / 2; j++) sums[i][j] += load_int(s->initial + j * LANES);
    finish_codes(s, sums, row, rows, (vectors + 1) / 2);
}

DEFINE_STRIP(window_strip, CODE_TILE_ROWS, s->depth / 4, 4 * PANEL, window_tile, 0)
DEFINE_STRIP(narrow_window_strip, CODE_TILE_ROWS, s->depth / 8, 4 * PANEL, window_tile, 1)

/* Returns the first one's position. The others are counted from it. */
INLINE i64 find_starts(const gemm_args *g, Block block, i64 *starts) {
    const i64 line_bytes = padded_line_bytes(&g->geometry, g->channels), step = g->stride_x * g->channels;
    i64 line = block.row / g->out_width, first = -1;
    for (i64 i = 0, x = block.row % g->out_width; i < block.rows; line++, x = 0) {
        i64 at =
            (line / g->out_height * padded_height(&g->geometry) + line % g->out_height * g->stride_y) * line_bytes +
            x * step;
        if (first < 0) first = at;
        for (const i64 end = min(block.rows, i + g->out_width - x); i < end; i++, at += step) starts[i] = at - first;
    }
    return first;
}

static void qs8_windows(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    i64 *starts = (i64 *)worker->scratch;
    char *lines = worker->scratch + round_up(8 * block.rows, 64);
    Strip s = strip_of(g, block);
    s.a = lines, s.a_stride_bytes = padded_line_bytes(&g->geometry, g->channels), s.starts = starts,
    s.run_bytes = g->depth / g->window_height;
    const i64 first = find_starts(g, block, starts);
    pad_lines(g->x, g->x_type, g->x_zero, &g->geometry, g->channels,
              (Part){first, first + starts[block.rows - 1] + window_reach(g)}, lines);
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, PANEL * s.depth);
        (s.doubled ? narrow_window_strip : window_strip)(&s);
    }
}
#endif
