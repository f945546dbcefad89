/* Recurrent layers, for kernels/recurrent.h. */

enum {
    DEEPEST_STATE_CODES = 1024, /* past this, sums in int32 would leave the state under 14 bits */
    MOST_STATE_ROWS = 48 /* of a task, so that its gates stay in the second-level cache */
};
_Static_assert(sizeof(recur_args) <= sizeof(Args), "a call has room for these");

static gemm_args state_product(Builder *b, dlg_table matrix, i64 cell) {
    Layer layer = float_layer(read_weight(b, Matrix_weight(matrix), 2));
    const Weight *w = &layer.weight;
    if (Matrix_bias(matrix) != -1) layer.bias = blob_of(b, Matrix_bias(matrix), 4 * layer.columns);
    /* A fixed point suits a state whose elements are bounded alike, which relu's are not. */
    const int in_integers = is_code((int)w->type) && w->blocks[1] == 1 && w->size[1] <= DEEPEST_STATE_CODES &&
                            all_zero_points_are(w, -signed_shift(w->type)) && cell != Cell_relu;
    gemm_args g = (in_integers ? dynamic_product(b, &layer) : float_product(b, &layer, Matrix_bits(matrix))).args;
    g.columns = w->size[0], g.depth = w->size[1];
    return g;
}

static void create_recurrent(Builder *b, Operator *op) {
    static const i64 GATES[Cell_COUNT] = {[Cell_lstm] = 4, [Cell_gru] = 3, [Cell_tanh] = 1, [Cell_relu] = 1};
    const dlg_vector matrices = Recurrent_matrices(op->options), projections = Recurrent_projections(op->options);
    const i64 cell = Recurrent_cell(op->options), sides = (i64)matrices.count, states = 1 + (cell == Cell_lstm);
    require(b, cell < Cell_COUNT && (sides == 1 || sides == 2), "its cell or its directions are unknown");
    require(b, op->input_count == states + sides && op->output_count == 1 + states,
            "it has too many or too few operands");
    require(b, !projections.count || (cell == Cell_lstm && projections.count == matrices.count),
            "its projections do not fit");
    gemm_args *products = zeros(b, &b->program->memory, 2 * sides, sizeof *products);
    recur_args *r = op->own = zeros(b, &b->program->memory, 1, sizeof *r);
    for (i64 side = 0; side < sides; side++) {
        const gemm_args *g = products + side, *projection = products + sides + side;
        products[side] = state_product(b, dlg_item_table(matrices, (size_t)side), cell);
        if (projections.count)
            products[sides + side] = state_product(b, dlg_item_table(projections, (size_t)side), cell);
        r->width = products->depth, r->hidden = products->columns / GATES[cell];
        require(b,
                g->depth == r->width && g->columns == GATES[cell] * r->hidden &&
                    (projections.count ? projection->columns == r->width && projection->depth == r->hidden
                                       : r->width == r->hidden),
                "its weights do not fit each other");
    }
    r->cell = cell, r->sides = sides, r->matrices = products,
    r->projections = projections.count ? products + sides : NULL;
}

static void recurrent(Builder *b, const Operator *op) {
    static const Order BATCH_FIRST = {{1, 0, 2}};
    Call *call = begin(b, &b->isa->recur);
    recur_args *r = memcpy(&call->args, op->own, sizeof *r);
    const i64 states = op->output_count - 1, sides = r->sides, columns = r->matrices->columns;
    const View first = float_operand(b, states);
    require(b, first.rank == 3, "the gates do not have three axes");
    r->steps = first.size[0], r->batch = first.size[1];
    /* The result is laid out as the gates are, so that a batch_first layer copies nothing. */
    const Order order = is_dense(first, BATCH_FIRST) && !is_dense(first, NATURAL) ? BATCH_FIRST : NATURAL;
    const View gates = with_dense_strides(SHAPE(r->steps, r->batch, columns), order);
    const View y = fresh(b, TYPE_float32, resized(gates, 2, sides * r->width), order);
    r->given_step = gates.stride[0], r->given_row = gates.stride[1], r->y_step = y.stride[0], r->y_row = y.stride[1];
    bind(b, call, &r->y, y), give(b, 0, y);
    for (i64 side = 0; side < sides; side++) {
        const View given = float_operand(b, states + side);
        require_sizes(b, same_shape(given, gates), "the gates do not fit the weights");
        bind(b, call, r->given + side, dense(b, given, order));
    }
    for (i64 i = 0; i < states; i++) {
        const View state = float_operand(b, i), last = fresh(b, TYPE_float32, state, NATURAL);
        require_sizes(b, same_shape(state, SHAPE(sides, r->batch, i ? r->hidden : r->width)), "a state does not fit");
        bind(b, call, i ? &r->c : &r->h, dense(b, state, NATURAL)), bind(b, call, i ? &r->last_c : &r->last_h, last);
        give(b, 1 + i, last);
    }
    const double work = (double)(sides * count_of(gates)) * (double)r->width / PRODUCTS_PER_ELEMENT;
    const i64 shares = blocks(min(pieces(b, work), b->machine->host->threads), sides);
    r->down = max(min(round_up(blocks(r->batch, MOST_STATE_ROWS), shares), r->batch / 2), 1);
    if (r->batch) add_call(b, call, sides * r->down);
}

static const OperatorKind Recurrent_kind = {2, 4, 2, 3, create_recurrent, recurrent};
