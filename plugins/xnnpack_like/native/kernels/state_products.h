/* A recurrent layer's state times a weight that is packed as for a linear layer. Whole panels are written.
 *
 * A row's arithmetic does not depend on the rows beside it, but for weight_only_gemm's way with a single one. */

enum { FEW_SUMS = 8 }; /* vectors: enough to hide a multiply-add's latency */

/* Rows in the scratch end in zeros, and lie so that they do not all fall in one set of the cache. */
INLINE i64 spaced(i64 width) { return round_up(width, 64) + 16; }

/* Floats, in rows that are `spaced`. */
typedef struct {
    const float *x;
    float *out;
    i64 rows, x_stride, out_stride;
    int backward; /* every other step takes the panels from the end, where the cache still holds them */
    const float *given; /* to fetch meanwhile, or NULL */
    i64 given_stride;
    const char *widened; /* the weight's codes as int16, or NULL */
} Rows;

INLINE void fetch_given(Rows r, i64 column, i64 count) {
    for (i64 i = 0; r.given && i < r.rows; i++)
        for (i64 j = 0; j < count; j += 16)
            __builtin_prefetch(stepped(r.given, 4 * (i * r.given_stride + column + j)), 0, 2);
}

/* Calls `whole` for each run of `count` panels, and `single` for each of the rest, with the first panel's `column`. */
#define FOR_PANELS(g, r, count, whole, single)                                                \
    for (i64 panels = blocks(g->columns, PANEL), runs = (count) ? panels / max(count, 1) : 0, \
             turns = panels - runs * ((count) - 1), turn = 0;                                 \
         turn < turns; turn++) {                                                              \
        const i64 at = r.backward ? turns - 1 - turn : turn;                                  \
        const i64 column = (at < runs ? at * (count) : at + runs * ((count) - 1)) * PANEL;    \
        fetch_given(r, column, (at < runs ? (count) : 1) * PANEL);                            \
        if (at < runs) whole;                                                                 \
        else single;                                                                          \
    }

INLINE void aim_state(Strip *s, const gemm_args *g, Rows r, i64 column, i64 panel_bytes) {
    s->b = (const char *)g->weight + column / PANEL * panel_bytes;
    s->next = stepped(s->b, r.backward ? -panel_bytes : panel_bytes);
    s->out = r.out + column, s->bias = (const float *)g->bias + column;
}

/* One or two rows by several panels at once. The sums are those of f32_tile. */
INLINE void few_floats(const gemm_args *g, Rows r, i64 column, const int rows, const int type) {
    const int vectors = FEW_SUMS / rows;
    const i64 item = type_bytes(type), panel_bytes = item * PANEL * g->depth;
    const char *b = (const char *)g->weight + column / PANEL * panel_bytes;
    vf sums[2][FEW_SUMS];
    FOR_TILE (i, j) sums[i][j] = load((const float *)g->bias + column + j * LANES);
    for (i64 k = 0; k < g->depth; k++, b += item * PANEL)
        UNROLLED_FOR (int j = 0; j < vectors; j++) {
            const char *from = b + j / TILE_VECTORS * panel_bytes + j % TILE_VECTORS * LANES * item;
            const vf w = load_as_floats(from, LANES, type);
            UNROLLED_FOR (int i = 0; i < rows; i++)
                sums[i][j] = multiply_add(splat(r.x[i * r.x_stride + k]), w, sums[i][j]);
        }
    FOR_TILE (i, j) store(r.out + i * r.out_stride + column + j * LANES, sums[i][j]);
}

INLINE void state_by_floats(const gemm_args *g, Rows r, void (*strip)(const Strip *), const int type) {
    Strip s = {.a = (const char *)r.x,
               .a_stride_bytes = 4 * r.x_stride,
               .depth = g->depth,
               .rows = r.rows,
               .columns = PANEL,
               .out_stride = r.out_stride};
    const i64 count = r.rows <= 2 ? FEW_SUMS / TILE_VECTORS / r.rows : 0;
    FOR_PANELS(g, r, count, r.rows == 1 ? few_floats(g, r, column, 1, type) : few_floats(g, r, column, 2, type),
               (aim_state(&s, g, r, column, type_bytes(type) * PANEL * g->depth), strip(&s)))
}

/* Rounds a row to 16-bit integers, as large as keeps any sum with int8 weights within int32, and gives their scale.
 * They are stored whole for the paired tile. For a dot product, their high bytes are stored, and their low ones
 * `low_bytes` further on. */
INLINE float stage_state(const float *x, i64 depth, char *to, i64 low_bytes, int32_t *term) {
    const float top = (float)min(127 * 256, INT32_MAX / (128 * depth));
    const i64 padded = round_up(depth, 2 * LANES);
    vi sizes = (vi)splat(0x1p-100f); /* as integers, among which NaN is the largest */
    for (i64 k = 0; k < padded; k += LANES) sizes = larger(sizes, (vi)magnitude(load(x + k)));
    FOLD(sizes, larger);
    const vf inverse = top / (vf)sizes;
    for (i64 k = 0; k < padded; k += LANES) {
        const vi whole = nearest(load(x + k) * inverse);
#if PAIRED
        typedef int16_t words __attribute__((vector_size(VECTOR_BYTES / 2), aligned(1), may_alias));
        *(words *)(to + 2 * k) = __builtin_convertvector(whole, words);
#else
        const i64 at = INTERLEAVED ? k + k / 8 * 8 : k;
        narrow(to + at, ((whole + 128) >> 8) ^ 128 * UNSIGNED_CODES);
        narrow(to + low_bytes + at, whole ^ 128 * UNSIGNED_CODES);
#endif
    }
#if PAIRED
    vi own = {0};
    for (i64 k = 0; k < padded; k += 2 * LANES) own = own_products(own, (vh)load(to + 2 * k));
    *term = -own_sum(own);
#else
    *term = -128 * UNSIGNED_CODES;
#endif
    return ((vf)sizes)[0] / top;
}

#if PAIRED
DEFINE_STRIP(wide_to_floats_strip, CODE_TILE_ROWS, s->depth / 4, 8 * PANEL, integer_tile, WIDE_WEIGHTS | TO_FLOATS)

/* So that the tiles need not, for each few rows of each step. */
static const char *widen_panels(const gemm_args *g, char *to) {
    const char *from = g->weight;
    for (i64 at = 0; at < round_up(g->columns, PANEL) * round_up(g->depth, 4); at += 4 * PANEL)
        UNROLLED_FOR (int j = 0; j < TILE_VECTORS; j++) {
            const vh word = (vh)load(from + at + j * VECTOR_BYTES);
            store(to + 2 * at + j * VECTOR_BYTES, (vf)low_bytes_of(word));
            store(to + 2 * at + 4 * PANEL + j * VECTOR_BYTES, (vf)(word >> 8));
        }
    return to;
}

/* One row by several panels at once. The sums are those of integer_tile. */
INLINE void few_codes(const gemm_args *g, const Strip *s, float *out, i64 column) {
    const i64 panel_bytes = PANEL * s->depth;
    const char *b = (const char *)g->weight + column * s->depth;
    vi sums[FEW_SUMS];
    UNROLLED_FOR (int j = 0; j < FEW_SUMS; j++)
        sums[j] = load_int((const int32_t *)g->initial + column + j * LANES) + *s->row_terms;
    for (const char *a = s->a, *end = a + 2 * s->depth; a < end; a += 8, b += 4 * PANEL)
        UNROLLED_FOR (int j = 0; j < FEW_SUMS; j++) {
            const vh word = (vh)load_once(b + j / TILE_VECTORS * panel_bytes + j % TILE_VECTORS * VECTOR_BYTES);
            sums[j] =
                four_products(sums[j], (vh)splat_word(a), (vh)splat_word(a + 4), low_bytes_of(word), word >> 8, PAIRED);
        }
    UNROLLED_FOR (int j = 0; j < FEW_SUMS; j++) {
        const i64 at = column + j * LANES;
        const vf scale = load((const float *)g->scale + at), bias = load((const float *)g->bias + at);
        store(out + at, fused(to_float(sums[j]) * *s->row_scales, scale, bias));
    }
}
#else
/* One row's high and low bytes by a panel, which is then read once. The results are those of codes_panel. */
INLINE void few_codes(const gemm_args *g, const Strip *s, float *out, i64 column) {
    const int rows = 2, vectors = TILE_VECTORS;
    const char *b = (const char *)g->weight + column * s->depth;
    vi sums[2][TILE_VECTORS];
    FOR_TILE (i, j) sums[i][j] = load_int((const int32_t *)g->column_factor + column + j * LANES) * *s->row_factors;
    const i64 done = dots_in_turns(s, sums, s->a, b, b, 0, rows, vectors);
    b += done * PANEL;
    for (const char *a = s->a + done, *end = s->a + s->depth; a < end; a += 4, b += 4 * PANEL)
        UNROLLED_FOR (int j = 0; j < vectors; j++) {
            const vi weights = (vi)load_once(b + j * VECTOR_BYTES);
            UNROLLED_FOR (int i = 0; i < rows; i++)
                sums[i][j] = quad_products(sums[i][j], splat_word(a + i * s->a_stride_bytes), weights);
        }
    UNROLLED_FOR (int j = 0; j < vectors; j++) {
        const i64 at = column + j * LANES;
        const vf scale = load((const float *)g->scale + at), bias = load((const float *)g->bias + at);
        const vf high = fused(to_float(sums[0][j]) * s->row_scales[0], scale, bias);
        store(out + at, high + fused(to_float(sums[1][j]) * s->row_scales[1], scale, splat(0)));
    }
}
#endif

INLINE void codes_panel(Strip *s, const gemm_args *g, Rows r, i64 column) {
    aim_state(s, g, r, column, PANEL * s->depth);
    s->scale = (const float *)g->scale + column, s->initial = (const int32_t *)g->initial + column;
#if PAIRED
    if (!r.widened) return codes_to_floats_strip(s);
    s->b = r.widened + 2 * column * s->depth, s->next = stepped(s->b, (r.backward ? -2 : 2) * PANEL * s->depth);
    wide_to_floats_strip(s);
#elif INTERLEAVED
    state_strip(s);
#else
    s->column_factors = (const int32_t *)g->column_factor + column;
    codes_to_floats_strip(s);
    Strip low = *s; /* `initial` is all zeros here, so it serves as no bias */
    low.a += r.rows * s->a_stride_bytes, low.row_scales += r.rows, low.next = NULL;
    low.bias = (const float *)s->initial, low.residual = s->out;
    codes_to_floats_strip(&low);
#endif
}

INLINE i64 state_by_codes_scratch(i64 rows, i64 depth) { return 3 * 4 * round_up(rows, 16) + 2 * rows * spaced(depth); }

/* By symmetric int8 weights. The state keeps 14 to 16 bits, so the result is about that of a float product. */
static void state_by_codes(const gemm_args *g, Rows r, char *scratch) {
    int32_t *terms = (int32_t *)scratch;
    float *scales = (float *)terms + round_up(r.rows, 16);
    char *staged = (char *)(scales + 2 * round_up(r.rows, 16));
    const i64 stride = (1 + PAIRED) * spaced(g->depth);
    for (i64 i = 0; i < r.rows; i++) {
        char *to = staged + (1 + INTERLEAVED) * i * stride;
        const float scale =
            stage_state(r.x + i * r.x_stride, g->depth, to, INTERLEAVED ? 8 : r.rows * stride, terms + i);
        scales[i] = PAIRED ? scale : 256 * scale, scales[r.rows + i] = scale;
    }
    Strip s = {.a = staged,
               .a_stride_bytes = stride,
               .depth = round_up(g->depth, 4),
               .rows = r.rows,
               .columns = PANEL,
               .out_stride = r.out_stride,
               .row_terms = terms,
               .row_factors = terms,
               .row_scales = scales};
    const i64 count = r.rows > 1 || INTERLEAVED ? 0 : PAIRED ? FEW_SUMS / TILE_VECTORS : 1;
    FOR_PANELS(g, r, count, few_codes(g, &s, r.out, column), codes_panel(&s, g, r, column))
}

static void multiply_state(const gemm_args *g, Rows r, char *scratch) {
    if (g->bits) {
        gemm_args step = *g;
        step.x = (void *)r.x, step.x_stride = r.x_stride, step.out = r.out, step.out_stride = r.out_stride;
        step.rows = r.rows, step.down = step.across = step.row_unit = 1;
        weight_only_gemm(&step, 0, &(Worker){scratch, NULL});
    } else if (g->scale) state_by_codes(g, r, scratch);
    else if (g->weight_type == TYPE_float32) state_by_floats(g, r, f32_strip, TYPE_float32);
    else if (g->weight_type == TYPE_float16) state_by_floats(g, r, f16_strip, TYPE_float16);
    else state_by_floats(g, r, bf16_strip, TYPE_bfloat16);
}
