/* Float products whose inputs and weights are first rounded to bfloat16. Sums are float32.
 * A lane of a panel holds two neighbouring steps of its column. */

#if !BFLOAT_PRODUCTS
INLINE void round_rows(FloatRows rows, char *to) { __builtin_trap(); }
INLINE void bfloat_strip(const Strip *s) { __builtin_trap(); }
static void pack_bfloats(const pack_args *p, i64 task, const Worker *worker) { __builtin_trap(); }
#else
/* In assembly, since the rest of this ISA's code must also run on CPUs that lack these two. */
INLINE vh to_bfloats(vf first, vf second) {
    vh both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
    return both;
}
INLINE vf bfloat_products(vf sums, vi a, vi b) {
    __asm__("vdpbf16ps %1, %2, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

static void pack_bfloats(const pack_args *p, i64 task, const Worker *worker) {
    const i64 channels = p->channels, taps = p->taps, depth = channels * taps;
    vi *words = (vi *)worker->scratch;
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        float *to = (float *)p->out + task * blocks(depth, 2) * PANEL + j * LANES;
        transpose_columns(p, task, j, 4, words);
        for (i64 k = 0; k < depth; k += 2, to += PANEL) {
            vf w[2];
            UNROLLED_FOR (int i = 0; i < 2; i++)
                w[i] = k + i < depth ? (vf)words[(k + i) % channels * taps + (k + i) / channels] : splat(0);
            store(to, (vf)to_bfloats(ZIPPED(w[0], w[1], 0), ZIPPED(w[0], w[1], LANES / 2)));
        }
    }
}

static void round_rows(FloatRows rows, char *to) {
    for (i64 i = 0; i < rows.count; i++, to += float_row_bytes(rows.depth)) {
        const float *x = (const float *)(rows.first + i * rows.stride_bytes);
        for (i64 k = 0, n = rows.depth; n > 0; k += 2 * LANES, n -= 2 * LANES)
            store(to + 2 * k,
                  (vf)to_bfloats(load_n(x + k, n), n > LANES ? load_n(x + k + LANES, n - LANES) : splat(0)));
    }
}

INLINE void bfloat_tile(const Strip *s, i64 row, const char *ahead, i64 step, const int rows, const int vectors) {
    vf sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = load(s->bias + j * LANES);
    const i64 stride = s->a_stride_bytes;
    const char *a = s->a + row * stride;
    for (const char *b = s->b, *end = b + 2 * PANEL * s->depth; b < end; a += 4, b += 4 * PANEL, ahead += step) {
        vi weights[TILE_VECTORS];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED_FOR (int j = 0; j < vectors; j++) weights[j] = load_int(b + j * VECTOR_BYTES);
        FOR_TILE (i, j) sums[i][j] = bfloat_products(sums[i][j], splat_word(a + i * stride), weights[j]);
    }
    finish_floats(s, sums, row, 0, rows, vectors);
}

DEFINE_STRIP(bfloat_strip, TILE_ROWS, s->depth / 2, 4 * PANEL, bfloat_tile)
#endif
