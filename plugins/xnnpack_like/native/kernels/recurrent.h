/* Recurrent layers. A task takes some rows of the batch through all the steps of one direction, so no step waits for
 * another thread. A step multiplies the state by a weight, which is packed as for a linear layer, and applies the cell.
 *
 * A row's arithmetic does not depend on the rows beside it, but for weight_only_gemm's way with a single one. So a
 * task has one row only if the batch has. */

enum { FEW_SUMS = 8 }; /* vectors: enough to hide a multiply-add's latency */

/* Rows in the scratch end in zeros, and lie so that they do not all fall in one set of the cache. */
INLINE i64 spaced(i64 width) { return round_up(width, 64) + 16; }

/* Floats, in rows that are `spaced`. */
typedef struct {
    const float *x;
    float *out;
    i64 rows, x_stride, out_stride;
    int backward; /* every other step takes the panels from the end, where the cache still holds them */
} Rows;

/* Calls `whole` for each run of `count` panels, and `single` for each of the rest, with the first panel's `column`. */
#define FOR_PANELS(g, r, count, whole, single)                                                   \
    for (i64 panels = blocks(g->columns, PANEL), runs = (count) ? panels / max(count, 1) : 0,    \
             turns = panels - runs * ((count) - 1), turn = 0; turn < turns; turn++) {            \
        const i64 at = r.backward ? turns - 1 - turn : turn;                                     \
        const i64 column = (at < runs ? at * (count) : at + runs * ((count) - 1)) * PANEL;       \
        if (at < runs) whole;                                                                    \
        else single;                                                                             \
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
    FOR_TILE sums[i][j] = load((const float *)g->bias + column + j * LANES);
    for (i64 k = 0; k < g->depth; k++, b += item * PANEL)
        UNROLL for (int j = 0; j < vectors; j++) {
            const vf w = load_as_floats(b + j / TILE_VECTORS * panel_bytes + j % TILE_VECTORS * LANES * item, LANES, type);
            UNROLL for (int i = 0; i < rows; i++) sums[i][j] = multiply_add(splat(r.x[i * r.x_stride + k]), w, sums[i][j]);
        }
    FOR_TILE store(r.out + i * r.out_stride + column + j * LANES, sums[i][j]);
}

INLINE void state_by_floats(const gemm_args *g, Rows r, void (*strip)(const Strip *), const int type) {
    Strip s = {.a = (const char *)r.x, .a_stride_bytes = 4 * r.x_stride, .depth = g->depth, .rows = r.rows,
               .columns = PANEL, .out_stride = r.out_stride};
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
        narrow(to + k, ((whole + 128) >> 8) ^ 128 * UNSIGNED_CODES);
        narrow(to + low_bytes + k, whole ^ 128 * UNSIGNED_CODES);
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
/* One row by several panels at once. The sums are those of integer_tile. */
INLINE void few_codes(const gemm_args *g, const Strip *s, float *out, i64 column) {
    const i64 panel_bytes = PANEL * s->depth;
    const char *b = (const char *)g->weight + column * s->depth;
    vi sums[FEW_SUMS];
    UNROLL for (int j = 0; j < FEW_SUMS; j++)
        sums[j] = load_int((const int32_t *)g->initial + column + j * LANES) + *s->row_terms;
    for (const char *a = s->a, *end = a + 2 * s->depth; a < end; a += 8, b += 4 * PANEL)
        UNROLL for (int j = 0; j < FEW_SUMS; j++) {
            const vh word = (vh)load_once(b + j / TILE_VECTORS * panel_bytes + j % TILE_VECTORS * VECTOR_BYTES);
            sums[j] = four_products(sums[j], (vh)splat_word(a), (vh)splat_word(a + 4), low_bytes_of(word), word >> 8);
        }
    UNROLL for (int j = 0; j < FEW_SUMS; j++) {
        const i64 at = column + j * LANES;
        const vf scale = load((const float *)g->scale + at), bias = load((const float *)g->bias + at);
        store(out + at, fused(to_float(sums[j]) * *s->row_scales, scale, bias));
    }
}
#endif

INLINE void codes_panel(Strip *s, const gemm_args *g, Rows r, i64 column) {
    aim_state(s, g, r, column, PANEL * s->depth);
    s->scale = (const float *)g->scale + column, s->initial = (const int32_t *)g->initial + column;
    if (!PAIRED) s->column_factors = (const int32_t *)g->column_factor + column;
    codes_to_floats_strip(s);
    if (PAIRED) return;
    Strip low = *s; /* `initial` is all zeros here, so it serves as no bias */
    low.a += r.rows * s->a_stride_bytes, low.row_scales += r.rows, low.next = NULL;
    low.bias = (const float *)s->initial, low.residual = s->out;
    codes_to_floats_strip(&low);
}

INLINE i64 state_by_codes_scratch(i64 rows, i64 depth) { return 3 * 4 * round_up(rows, 16) + 2 * rows * spaced(depth); }

/* By symmetric int8 weights. The state keeps 14 to 16 bits, so the result is about that of a float product. */
static void state_by_codes(const gemm_args *g, Rows r, char *scratch) {
    int32_t *terms = (int32_t *)scratch;
    float *scales = (float *)terms + round_up(r.rows, 16);
    char *staged = (char *)(scales + 2 * round_up(r.rows, 16));
    const i64 stride = (1 + PAIRED) * spaced(g->depth);
    for (i64 i = 0; i < r.rows; i++) {
        const float scale = stage_state(r.x + i * r.x_stride, g->depth, staged + i * stride, r.rows * stride, terms + i);
        scales[i] = PAIRED ? scale : 256 * scale, scales[r.rows + i] = scale;
    }
    Strip s = {.a = staged, .a_stride_bytes = stride, .depth = round_up(g->depth, 4), .rows = r.rows, .columns = PANEL,
               .out_stride = r.out_stride, .row_terms = terms, .row_factors = terms, .row_scales = scales};
#if PAIRED
    const i64 count = r.rows == 1 ? FEW_SUMS / TILE_VECTORS : 0;
    FOR_PANELS(g, r, count, few_codes(g, &s, r.out, column), codes_panel(&s, g, r, column))
#else
    FOR_PANELS(g, r, 0, (void)0, codes_panel(&s, g, r, column))
#endif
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

/* tanh within 4e-7 of its size, in half the time of hyperbolic_tangent: a minimax fit of degrees 9 and 8. */
INLINE vf gate_tanh(vf x) {
    const vf s = x * x;
    const vf above = POLYNOMIAL(s, 1, 0.134158596f, 3.53707885e-3f, 2.12993909e-5f, 1.43330325e-8f);
    const vf below = POLYNOMIAL(s, 1, 0.467491865f, 0.026034493f, 3.35377292e-4f, 8.17189175e-7f);
    return choose(s > 64, with_sign(splat(1), x), x * above / below);
}

INLINE vf gate_sigmoid(vf x) { return multiply_add(gate_tanh(0.5f * x), splat(0.5f), splat(0.5f)); }

/* One row's new state. Each loop's turns are short and independent, so that the CPU overlaps them. */
static void apply_cell(i64 cell, i64 hidden, const float *given, const float *own, float *h, float *c) {
#define FOR_UNITS for (i64 j = 0, n = hidden; n > 0; j += LANES, n -= LANES)
#define GIVEN(gate) load_n(given + (gate) * hidden + j, n)
#define OWN(gate) load(own + (gate) * hidden + j)
#define GATE(gate) (GIVEN(gate) + OWN(gate))
    if (cell == Cell_lstm) {
        FOR_UNITS store(c + j, multiply_add(gate_sigmoid(GATE(1)), load(c + j), gate_sigmoid(GATE(0)) * gate_tanh(GATE(2))));
        FOR_UNITS store_n(h + j, gate_sigmoid(GATE(3)) * gate_tanh(load(c + j)), n);
    } else if (cell == Cell_gru) {
        FOR_UNITS store(c + j, multiply_add(gate_sigmoid(GATE(0)), OWN(2), GIVEN(2)));
        FOR_UNITS {
            const vf new = gate_tanh(load(c + j));
            store_n(h + j, multiply_add(gate_sigmoid(GATE(1)), load(h + j) - new, new), n);
        }
    } else if (cell == Cell_tanh) FOR_UNITS store_n(h + j, gate_tanh(GATE(0)), n);
    else FOR_UNITS store_n(h + j, at_least(GATE(0), splat(0)), n);
#undef FOR_UNITS
#undef GIVEN
#undef OWN
#undef GATE
}

INLINE i64 own_stride(const recur_args *r) { return spaced(max(r->matrices[0].columns, r->width)); }

/* Floats for each row: h, c, h before its projection, and the product. */
INLINE i64 state_floats(const recur_args *r) { return spaced(r->width) + 2 * spaced(r->hidden) + own_stride(r); }

INLINE i64 recur_scratch(const recur_args *r) {
    const i64 rows = largest_part(r->down, r->batch, 1), depth = max(r->width, r->hidden);
    return 4 * rows * state_floats(r) + max(state_by_codes_scratch(rows, depth), 4 * PANEL * round_up(depth, 8));
}

static void recur(const recur_args *r, i64 task, const Worker *worker) {
    const i64 side = task / r->down, width = r->width, hidden = r->hidden;
    const Part part = part_of(task % r->down, r->down, r->batch, 1);
    const i64 rows = part.end - part.first, first = side * r->batch + part.first;
    const i64 h_stride = spaced(width), c_stride = spaced(hidden), stride = own_stride(r);
    float *h = memset(worker->scratch, 0, (size_t)(4 * rows * state_floats(r))), *c = h + rows * h_stride;
    float *unprojected = r->projections ? c + rows * c_stride : h, *own = c + 2 * rows * c_stride;
    char *scratch = (char *)(own + rows * stride);
    for (i64 i = 0; i < rows; i++) {
        memcpy(h + i * h_stride, (const float *)r->h + (first + i) * width, 4 * (size_t)width);
        if (r->c) memcpy(c + i * c_stride, (const float *)r->c + (first + i) * hidden, 4 * (size_t)hidden);
    }
    for (i64 turn = 0; turn < r->steps; turn++) {
        const i64 step = side ? r->steps - 1 - turn : turn;
        const float *given = (const float *)r->given[side] + step * r->given_step + part.first * r->given_row;
        float *y = (float *)r->y + step * r->y_step + part.first * r->y_row + side * width;
        multiply_state(r->matrices + side, (Rows){h, own, rows, h_stride, stride, turn & 1}, scratch);
        for (i64 i = 0; i < rows; i++)
            apply_cell(r->cell, hidden, given + i * r->given_row, own + i * stride, unprojected + i * c_stride, c + i * c_stride);
        if (r->projections)
            multiply_state(r->projections + side, (Rows){unprojected, own, rows, c_stride, stride, turn & 1}, scratch);
        for (i64 i = 0; i < rows; i++) {
            if (r->projections) memcpy(h + i * h_stride, own + i * stride, 4 * (size_t)width);
            memcpy(y + i * r->y_row, h + i * h_stride, 4 * (size_t)width);
        }
    }
    for (i64 i = 0; i < rows; i++) {
        memcpy((float *)r->last_h + (first + i) * width, h + i * h_stride, 4 * (size_t)width);
        if (r->c) memcpy((float *)r->last_c + (first + i) * hidden, c + i * c_stride, 4 * (size_t)hidden);
    }
}
