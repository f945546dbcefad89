/* Linear layers where both the int8 activations and the 4- or 8-bit weights have a scale for each group of inputs.
 *
 * The depth goes in chunks of GROUP_CHUNK, each of which lies in one group of either. For each chunk, a panel has
 * unsigned weights as in gemm_low_bit.h, whose zero point is the middle code, and then PANEL float16 scales. That is
 * the order in which they are read, which the CPU's prefetcher needs. */

enum { GROUP_ROWS = VECTOR_BYTES == 32 ? 4 : 6 };

/* For one row and chunk. The offset takes the weights' zero point off. */
typedef struct {
    int32_t offset;
    float scale;
} ChunkTerms;

#if PAIRED
#define OFFSETS_BYTES 1
#else
#define OFFSETS_BYTES UNSIGNED_CODES /* a dot product of signed bytes takes the weights signed instead */
#endif

INLINE void grouped_tile(const gemm_args *g, const Strip *s, i64 row, i64 first_vector, const ChunkTerms *terms,
                         float *tile, const char *ahead, const int rows, const int vectors, const int bits) {
    const i64 chunks = g->depth / GROUP_CHUNK, stride = g->x_stride, chunk_bytes = grouped_chunk_bytes(PANEL, bits);
    const char *a = s->a + row * stride, *panel = s->b;
    vf sums[GROUP_ROWS][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = load(s->bias + (first_vector + j) * LANES);
    terms += row * chunks;
    for (i64 chunk = 0; chunk < chunks; chunk++, a += GROUP_CHUNK, panel += chunk_bytes, terms++) {
        const char *b = panel + first_vector * VECTOR_BYTES;
        /* Without a dot product, bytes go as two halves, whose sums fit int16. */
        vi low[GROUP_ROWS][TILE_VECTORS], high[GROUP_ROWS][TILE_VECTORS];
        FOR_TILE (i, j) low[i][j] = splat_int(PAIRED ? 0 : terms[i * chunks].offset), high[i][j] = (vi){0};
        if (rows == 1) /* a few lines lead the CPU's own prefetcher; asking for all of them is slower */
            UNROLLED_FOR (int line = 0; line < chunk_bytes; line += 256) __builtin_prefetch(panel + 2048 + line, 0, 2);
        else
            UNROLLED_FOR (int line = 0; line < 2; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
        UNROLLED_FOR (int k = 0; k < GROUP_CHUNK; k += 32 / bits, b += 4 * PANEL)
            UNROLLED_FOR (int j = 0; j < vectors; j++) {
                const vi word = (vi)load_once(b + j * VECTOR_BYTES);
                const vi first = word & 0x0f0f0f0f, second = (vi)((vu)word >> 4) & 0x0f0f0f0f;
                UNROLLED_FOR (int i = 0; i < rows; i++) {
                    const vi codes = splat_word(a + i * stride + k);
                    if (bits == 4)
                        low[i][j] = small_products(small_products(low[i][j], first, codes), second,
                                                   splat_word(a + i * stride + k + 4));
                    else if (PAIRED)
                        low[i][j] = small_products(low[i][j], first, codes),
                        high[i][j] = small_products(high[i][j], second, codes);
                    else
                        low[i][j] =
                            small_products(low[i][j], OFFSETS_BYTES ? word : word ^ (int32_t)0x80808080u, codes);
                }
            }
        UNROLLED_FOR (int j = 0; j < vectors; j++) {
            const vf scale = widen_float16(panel + chunk_bytes - 2 * PANEL + 2 * (first_vector + j) * LANES);
            UNROLLED_FOR (int i = 0; i < rows; i++) {
                vi total = small_total(low[i][j]);
                if (PAIRED) total += terms[i * chunks].offset + (bits == 8 ? small_total(high[i][j]) * 16 : (vi){0});
                sums[i][j] = multiply_add(to_float(total) * scale, splat(terms[i * chunks].scale), sums[i][j]);
            }
        }
    }
    FOR_TILE (i, j) store(tile + i * PANEL + (first_vector + j) * LANES, sums[i][j]);
}

INLINE void grouped_strip(const gemm_args *g, const Strip *s, const ChunkTerms *terms, const int bits) {
    const i64 pass_bytes = g->depth / GROUP_CHUNK * 128; /* of the next panel, which one pass over this prefetches */
    const char *ahead = s->next;
    float tile[GROUP_ROWS * PANEL];
    for (i64 row = 0, rows; row < s->rows; row += rows) {
        const i64 left = s->rows - row;
        rows = left >= GROUP_ROWS ? GROUP_ROWS : left >= 2 ? 2 : 1;
        for (i64 i = row; i < row + rows; i++)
            UNROLLED_FOR (int j = 0; j < PANEL; j += 16) {
                __builtin_prefetch((const float *)s->out + i * s->out_stride + j, 1);
                if (s->residual) __builtin_prefetch(s->residual + i * s->out_stride + j);
            }
        if (rows == 1) grouped_tile(g, s, row, 0, terms, tile, NULL, 1, TILE_VECTORS, bits);
        for (i64 j = 0; rows > 1 && j * LANES < s->columns; j += 2) {
            if (rows == 2) grouped_tile(g, s, row, j, terms, tile, ahead, 2, 2, bits);
            else grouped_tile(g, s, row, j, terms, tile, ahead, GROUP_ROWS, 2, bits);
            if (ahead - s->next < s->next - s->b) ahead += pass_bytes;
        }
        finish_ragged(s, tile, row, (int)rows);
    }
}

INLINE i64 grouped_gemm_scratch(const gemm_args *g) {
    return most_rows(g) * (g->depth / GROUP_CHUNK) * (i64)sizeof(ChunkTerms);
}

/* row_scale is [rows, depth / group]. */
static void grouped_gemm(const gemm_args *g, i64 task, const Worker *worker) {
    const Block block = block_of(g, task);
    const i64 chunks = g->depth / GROUP_CHUNK, per_group = g->group / GROUP_CHUNK;
    const int32_t middle = g->bits == 4 ? 8 : OFFSETS_BYTES ? 128 : 0;
    ChunkTerms *terms = (ChunkTerms *)worker->scratch, *next = terms;
    Strip s = strip_of(g, block);
    s.a = (const char *)g->x + block.row * g->x_stride;
    for (i64 i = 0; i < block.rows; i++) {
        const float *scale = (const float *)g->row_scale + (block.row + i) * (g->depth / g->group);
        for (i64 first = 0, within = 0; first < chunks; first += LANES) {
            vi sums[LANES];
            UNROLLED_FOR (int c = 0; c < LANES; c++) sums[c] = (vi){0};
            UNROLLED_FOR (int c = 0; c < LANES; c++)
                UNROLLED_FOR (int k = 0; k < GROUP_CHUNK; k += LANES)
                    sums[c] += widen(s.a + i * g->x_stride + min(first + c, chunks - 1) * GROUP_CHUNK + k, 1);
            FOLD_EACH(sums, LANES, PLUS);
            for (i64 c = 0; c < min(LANES, chunks - first); c++) {
                *next++ = (ChunkTerms){-middle * sums[0][c], *scale};
                if (++within == per_group) within = 0, scale++;
            }
        }
    }
    for (i64 column = block.column; column < block.end; column += PANEL) {
        aim(&s, g, block, column, chunks * grouped_chunk_bytes(PANEL, g->bits));
        if (g->bits == 4) grouped_strip(g, &s, terms, 4);
        else grouped_strip(g, &s, terms, 8);
        end_strip(g, &s, block, column);
    }
}
