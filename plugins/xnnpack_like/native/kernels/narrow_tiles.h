/* Float tiles for layers with few columns, where each input would be loaded for one product, or half of a vector
 * wasted.
 *
 * Their panel is doubled: a column has two neighbouring lanes, which hold two steps of the depth. So two inputs are
 * loaded at once, and a step takes as many vectors as it has half vectors of columns, up to three. */

enum { MOST_DOUBLED = TILE_VECTORS < 3 ? TILE_VECTORS : 3 };

/* Leaves each column's sum in a lane of its own. */
#define JOIN_DOUBLED(sums)                            \
    UNROLLED_FOR (int i = 0; i < rows; i++)           \
        UNROLLED_FOR (int j = 0; j < vectors; j += 2) \
    sums[i][j / 2] = PAIR_SUMS(sums[i][j], j + 1 < vectors ? sums[i][j + 1] : (__typeof__(sums[i][j])){0})

INLINE void narrow_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors) {
    if (vectors > MOST_DOUBLED) return;
    vf sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = splat(0);
    const i64 stride = s->a_stride_bytes;
    const char *a = s->a + row * stride, *b = s->b;
    for (const char *end = b + s->depth / 2 * 4 * PANEL; b < end; a += 8, b += 4 * PANEL, ahead += step) {
        vf weights[TILE_VECTORS];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED_FOR (int j = 0; j < vectors; j++) weights[j] = load(b + j * VECTOR_BYTES);
        FOR_TILE (i, j) sums[i][j] = multiply_add((vf)splat_words(a + i * stride), weights[j], sums[i][j]);
    }
    if (s->depth % 2)
        FOR_TILE (i, j)
            sums[i][j] =
                multiply_add((vf)((vq)splat_word(a + i * stride) >> 32), load(b + j * VECTOR_BYTES), sums[i][j]);
    JOIN_DOUBLED(sums);
    if (s->bias)
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int j = 0; j < (vectors + 1) / 2; j++) sums[i][j] += load(s->bias + j * LANES);
    finish_floats(s, sums, row, 0, rows, (vectors + 1) / 2);
}

DEFINE_STRIP(narrow_strip, TILE_ROWS, (s->depth + 1) / 2, 4 * PANEL, narrow_tile)
