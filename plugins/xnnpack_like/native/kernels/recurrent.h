/* Recurrent layers. A task takes some rows of the batch through all the steps of one direction, so no step waits for
 * another thread. It has one row only if the batch has, so that results do not depend on the threads. */

/* tanh within 4e-7 of its size, in half the time of hyperbolic_tangent: a minimax fit of degrees 9 and 8. */
INLINE vf gate_tanh(vf x) {
    const vf s = x * x;
    enum { count = 1 };
    vf above, below;
    POLYNOMIALS(&above, &s, 1, 0.134158596f, 3.53707885e-3f, 2.12993909e-5f, 1.43330325e-8f);
    POLYNOMIALS(&below, &s, 1, 0.467491865f, 0.026034493f, 3.35377292e-4f, 8.17189175e-7f);
    return choose(s > 64, with_sign(splat(1), x), x * above / below);
}

INLINE vf gate_sigmoid(vf x) { return multiply_add(gate_tanh(0.5f * x), splat(0.5f), splat(0.5f)); }

/* One row's new state. Each loop's turns are short and independent, so that the CPU overlaps them. */
static void apply_cell(i64 cell, i64 hidden, const float *given, const float *own, float *h, float *c) {
#define FOR_UNITS(j, n) for (i64 j = 0, n = hidden; n > 0; j += LANES, n -= LANES)
#define GIVEN(gate) load_n(given + (gate) * hidden + j, n)
#define OWN(gate) load(own + (gate) * hidden + j)
#define GATE(gate) (GIVEN(gate) + OWN(gate))
    if (cell == Cell_lstm) {
        FOR_UNITS (j, n) {
            const vf entering = gate_sigmoid(GATE(0)) * gate_tanh(GATE(2));
            store(c + j, multiply_add(gate_sigmoid(GATE(1)), load(c + j), entering));
        }
        FOR_UNITS (j, n) store_n(h + j, gate_sigmoid(GATE(3)) * gate_tanh(load(c + j)), n);
    } else if (cell == Cell_gru) {
        FOR_UNITS (j, n) store(c + j, multiply_add(gate_sigmoid(GATE(0)), OWN(2), GIVEN(2)));
        FOR_UNITS (j, n) {
            const vf new = gate_tanh(load(c + j));
            store_n(h + j, multiply_add(gate_sigmoid(GATE(1)), load(h + j) - new, new), n);
        }
    } else if (cell == Cell_tanh)
        FOR_UNITS (j, n) store_n(h + j, gate_tanh(GATE(0)), n);
    else
        FOR_UNITS (j, n) store_n(h + j, at_least(GATE(0), splat(0)), n);
#undef FOR_UNITS
#undef GIVEN
#undef OWN
#undef GATE
}

INLINE i64 own_stride(const recur_args *r) { return spaced(max(r->matrices[0].columns, r->width)); }

/* Floats for each row: h, c, h before its projection, and the product. */
INLINE i64 state_floats(const recur_args *r) { return spaced(r->width) + 2 * spaced(r->hidden) + own_stride(r); }

/* Room for the weight as int16, where enough rows and steps use it to repay that. */
INLINE i64 widened_bytes(const recur_args *r, const gemm_args *g) {
    const int repays = PAIRED && g->scale && !g->bits && r->batch / r->down >= 2 * CODE_TILE_ROWS && r->steps >= 8;
    return repays ? round_up(2 * round_up(g->columns, PANEL) * round_up(g->depth, 4), 64) : 0;
}

INLINE i64 recur_scratch(const recur_args *r) {
    const i64 rows = largest_part(r->down, r->batch, 1), depth = max(r->width, r->hidden);
    const i64 widened = max(widened_bytes(r, r->matrices), widened_bytes(r, r->matrices + r->sides - 1));
    return 4 * rows * state_floats(r) + widened +
           max(state_by_codes_scratch(rows, depth), 4 * PANEL * round_up(depth, 8));
}

static void recur(const recur_args *r, i64 task, const Worker *worker) {
    const i64 side = task / r->down, width = r->width, hidden = r->hidden;
    const Part part = part_of(task % r->down, r->down, r->batch, 1);
    const i64 rows = part.end - part.first, first = side * r->batch + part.first;
    const i64 h_stride = spaced(width), c_stride = spaced(hidden), stride = own_stride(r);
    float *h = memset(worker->scratch, 0, (size_t)(4 * rows * state_floats(r))), *c = h + rows * h_stride;
    float *unprojected = r->projections ? c + rows * c_stride : h, *own = c + 2 * rows * c_stride;
    char *scratch = (char *)(own + rows * stride);
    const gemm_args *matrix = r->matrices + side;
    Rows state = {
        .x = h, .out = own, .rows = rows, .x_stride = h_stride, .out_stride = stride, .given_stride = r->given_row};
    Rows shown = {.x = unprojected, .out = own, .rows = rows, .x_stride = c_stride, .out_stride = stride};
#if PAIRED
    if (widened_bytes(r, matrix)) state.widened = widen_panels(matrix, scratch), scratch += widened_bytes(r, matrix);
#endif
    for (i64 i = 0; i < rows; i++) {
        memcpy(h + i * h_stride, (const float *)r->h + (first + i) * width, 4 * (size_t)width);
        if (r->c) memcpy(c + i * c_stride, (const float *)r->c + (first + i) * hidden, 4 * (size_t)hidden);
    }
    for (i64 turn = 0; turn < r->steps; turn++) {
        const i64 step = side ? r->steps - 1 - turn : turn;
        const float *given = (const float *)r->given[side] + step * r->given_step + part.first * r->given_row;
        float *y = (float *)r->y + step * r->y_step + part.first * r->y_row + side * width;
        state.given = given, state.backward = shown.backward = turn & 1;
        multiply_state(matrix, state, scratch);
        for (i64 i = 0; i < rows; i++)
            apply_cell(r->cell, hidden, given + i * r->given_row, own + i * stride, unprojected + i * c_stride,
                       c + i * c_stride);
        if (r->projections) multiply_state(r->projections + side, shown, scratch);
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
