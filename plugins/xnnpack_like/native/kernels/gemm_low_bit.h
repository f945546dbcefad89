/* Linear layers whose weights stay in 4 or 8 bits, with a scale for each `group` of a column's inputs.
 *
 * Weights are unsigned. Byte b of a lane holds input b; with 4 bits its high half holds input 4 + b.
 * `scale` and `weight_zero` (bytes; NULL if all are the middle code) are laid out as [panel][group][PANEL].
 * The depth is padded to whole groups, and a group to whole lanes. */

INLINE vf group_zero(const gemm_args *g, i64 at, const int bits) {
    return g->weight_zero ? to_float(widen((const uint8_t *)g->weight_zero + at, 0)) : splat(1 << (bits - 1));
}

/* Input k's weight, with its zero point off; `middle` says that this is the middle code. */
INLINE vf unpack(vi word, int k, vf zero, const int bits, const int middle) {
    const vi shifted = (vi)((vu)word >> (k % 4 * 8 + k / 4 * 4));
#if NIBBLE_TABLE
    if (bits == 4 && middle) return signed_nibbles(shifted);
#endif
    return to_float(shifted & ((1 << bits) - 1)) - zero;
}

/* With `panel`, writes one panel's float weights there. Without, gives one row's sums, reading each weight once. */
INLINE void decode_panel(const gemm_args *g, const Strip *s, i64 column, const float *x, float *panel, vf *sums,
                         const int bits, const int middle) {
    const int per_lane = 32 / bits;
    const char *b = s->b;
    i64 at = column * blocks(g->depth, g->group);
    for (i64 start = 0; start < g->depth; start += g->group, at += PANEL) {
        vf zero[TILE_VECTORS], scale[TILE_VECTORS], partial[2][TILE_VECTORS] = {{{0}}};
        UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++)
            zero[j] = group_zero(g, at + j * LANES, bits), scale[j] = load((const float *)g->scale + at + j * LANES);
        for (i64 k = start; k < start + g->group; k += per_lane, b += 4 * PANEL) {
            __builtin_prefetch(b + 1024, 0, 2);
            UNROLLED_FOR (int t = 0; t < per_lane; t++)
                UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++) {
                    const vf weight = unpack(load_int(b + j * VECTOR_BYTES), t, zero[j], bits, middle);
                    if (panel) store(panel + (k + t) * PANEL + j * LANES, weight * scale[j]);
                    else partial[t % 2][j] = multiply_add(weight, splat(x[k + t]), partial[t % 2][j]);
                }
        }
        UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++)
            if (!panel) sums[j] = multiply_add(partial[0][j] + partial[1][j], scale[j], sums[j]);
    }
}

INLINE void weight_only_block(const gemm_args *g, Block block, float *scratch, const int bits, const int middle) {
    Strip s = strip_of(g, block);
    const float *x = (const float *)g->x + block.row * g->x_stride;
    s.a = (const char *)x, s.a_stride_bytes = 4 * g->x_stride;
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, round_up(g->depth, g->group) * PANEL * bits / 8);
        if (g->rows == 1 && g->depth % g->group == 0) {
            vf sums[TILE_VECTORS];
            UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++) sums[j] = load(s.bias + j * LANES);
            decode_panel(g, &s, column, x, NULL, sums, bits, middle);
            finish_ragged(&s, (const float *)sums, 0, 1);
        } else {
            if (!scratch) __builtin_unreachable();
            decode_panel(g, &s, column, NULL, scratch, NULL, bits, middle);
            s.b = (const char *)scratch, s.next = NULL;
            f32_strip(&s);
        }
        activate_strip(g, &s);
    }
}

/* One float panel. */
INLINE i64 weight_only_scratch(const gemm_args *g) { return 4 * PANEL * round_up(g->depth, g->group); }

/* Float activations. */
static void weight_only_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    float *scratch = (float *)worker->scratch;
    if (g->bits == 8) weight_only_block(g, block, scratch, 8, 0);
    else if (g->weight_zero) weight_only_block(g, block, scratch, 4, 0);
    else weight_only_block(g, block, scratch, 4, 1);
}

enum { NIBBLE_ROWS = VECTOR_BYTES == 64 ? 3 : 2 };

INLINE void nibble_tile(const gemm_args *g, const Strip *s, Block block, i64 column, i64 row, const float *code_sums,
                        const int rows) {
    enum { vectors = TILE_VECTORS };
    const i64 groups = g->depth / g->group, stride = g->x_stride;
    const char *a = s->a + row * stride, *b = s->b;
    vf sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = splat(0);
    for (i64 group = 0, at = column * groups; group < groups; group++, at += PANEL) {
        vi totals[NIBBLE_ROWS][TILE_VECTORS] = {{{0}}};
        for (i64 left = g->group; left > 0; left -= 32) {
            vi partial[NIBBLE_ROWS][TILE_VECTORS] = {{{0}}};
            for (const char *end = a + min(left, 32); a < end; a += 8, b += 4 * PANEL) {
                __builtin_prefetch(b + 1024, 0, 2);
                UNROLLED_FOR (int j = 0; j < vectors; j++) {
                    const vi word = load_int(b + j * VECTOR_BYTES), low = word & 0x0f0f0f0f,
                             high = (vi)((vu)word >> 4) & 0x0f0f0f0f;
                    UNROLLED_FOR (int i = 0; i < rows; i++)
                        partial[i][j] = small_products(small_products(partial[i][j], low, splat_word(a + i * stride)),
                                                       high, splat_word(a + i * stride + 4));
                }
            }
            FOR_TILE (i, j) totals[i][j] += small_total(partial[i][j]);
        }
        __builtin_prefetch((const float *)g->scale + at + 8 * PANEL, 0, 2);
        FOR_TILE (i, j) {
            const vf centered = multiply_add(group_zero(g, at + j * LANES, 4),
                                             splat(-code_sums[(row + i) * groups + group]), to_float(totals[i][j]));
            sums[i][j] = fused(centered, load((const float *)g->scale + at + j * LANES), sums[i][j]);
        }
    }
    FOR_TILE (i, j) {
        const i64 which = g->per_row ? block.row + row + i : 0;
        const vf centered = multiply_add(splat((float)-((const int32_t *)g->row_zero)[which]),
                                         load(s->column_factors + j * LANES), sums[i][j]);
        sums[i][j] = multiply_add(centered, splat(((const float *)g->row_scale)[which]), load(s->bias + j * LANES));
    }
    float tile[NIBBLE_ROWS * PANEL];
    FOR_TILE (i, j) store(tile + i * PANEL + j * LANES, sums[i][j]);
    finish_ragged(s, tile, row, rows);
}

/* A float for each row and group. */
INLINE i64 qs4_gemm_scratch(const gemm_args *g) { return 4 * most_rows(g) * (g->depth / g->group); }

/* int8 codes, quantized at run time, by 4-bit weights in whole groups. column_factor holds, as floats, the sum of each
 * column's real weights. */
static void qs4_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    Strip s = strip_of(g, block);
    s.a = (const char *)g->x + block.row * g->x_stride;
    float *code_sums = (float *)worker->scratch, *next = code_sums;
    for (i64 i = 0; i < block.rows; i++)
        for (i64 start = 0; start < g->depth; start += g->group) {
            vi sum = {0};
            for (i64 k = 0; k < g->group; k += LANES)
                sum += widen_n((const uint8_t *)s.a + i * g->x_stride + start + k, 1, g->group - k);
            *next++ = (float)lane_sum_int(sum);
        }
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, g->depth * PANEL / 2);
        i64 row = 0;
        for (; row + NIBBLE_ROWS <= block.rows; row += NIBBLE_ROWS)
            nibble_tile(g, &s, block, column, row, code_sums, NIBBLE_ROWS);
        for (; row < block.rows; row++) nibble_tile(g, &s, block, column, row, code_sums, 1);
        activate_strip(g, &s);
    }
}
