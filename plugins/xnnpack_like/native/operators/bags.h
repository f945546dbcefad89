/* Embedding bags and rowwise tables, for kernels/bags.h. */

_Static_assert(sizeof(bags_args) <= sizeof(Args), "a call has room for these");

static void hold_codes(Builder *b, bags_args *a, Weight w) {
    require(b, is_code((int)w.type) && (!w.nibbles || w.size[1] / w.blocks[1] % 2 == 0),
            "its table has no such kernel");
    a->table = (void *)w.data, a->type = w.type, a->bits = w.nibbles ? 4 : 8;
    a->rows = w.size[0], a->width = w.size[1], a->row_bytes = w.size[1] * a->bits / 8;
    a->scales = w.scales, a->scale_type = w.scale_type, a->zero_points = w.zero_points, a->zero_point = w.zero_point;
    a->groups = w.blocks[1], a->block_rows = w.size[0] / w.blocks[0];
}

static void create_bags(Builder *b, Operator *op) {
    const dlg_table t = op->options;
    const i64 job = Bags_job(t), bits = Bags_bits(t), held = Bags_codes(t).at != 0;
    const i64 mode = job == TableJob_pool ? Bags_mode(t) : OP_maximum, weights = op->input_count + held - 3;
    bags_args *a = op->own = allocate(b, &b->program->memory, sizeof *a);
    *a = (bags_args){.bits = bits,
                     .scale_type = Bags_half_trailer(t) ? TYPE_float16 : TYPE_float32,
                     .groups = 1,
                     .mode = mode,
                     .padded = Bags_padded(t),
                     .padding = Bags_padded(t) ? Bags_padding(t) : -1};
    require(b, job < TableJob_COUNT && (mode == OP_add || mode == OP_mean || mode == OP_maximum), "its job is unknown");
    require(b, bits ? !held && (bits == 2 || bits == 4 || bits == 8) : job == TableJob_pool, "its bits are wrong");
    require(b, job == TableJob_pool ? !weights || (weights == 1 && mode == OP_add) : op->input_count == 1,
            "it has too many or too few operands");
    if (held) hold_codes(b, a, read_weight(b, Bags_codes(t), 2));
}

static i64 trailer_bytes(const bags_args *a) { return 2 * type_bytes(a->scale_type); }

static View table_operand(Builder *b, Call *call, int rowwise) {
    bags_args *a = (bags_args *)&call->args;
    const View table = operand(b, 0);
    require(b, table.rank == 2 && (rowwise ? table.type == TYPE_uint8 : is_float(table.type)),
            "the table's type is wrong");
    a->type = table.type, a->rows = table.size[0], a->row_bytes = table.size[1] * type_bytes(table.type);
    a->width = rowwise ? (a->row_bytes - trailer_bytes(a)) * 8 / a->bits : table.size[1];
    require_sizes(b, a->width >= 0, "a row cannot hold its scale and bias");
    bind(b, call, &a->table, dense(b, table, NATURAL));
    return table;
}

static void pack_table(Builder *b, Call *call) {
    bags_args *a = (bags_args *)&call->args;
    require(b, table_operand(b, call, 0).type == TYPE_float32, "an operand is not float32");
    require_sizes(b, a->width * a->bits % 8 == 0, "a row's codes are not whole bytes");
    a->row_bytes = a->width * a->bits / 8 + trailer_bytes(a);
    const View out = fresh(b, TYPE_uint8, SHAPE(a->rows, a->row_bytes), NATURAL);
    bind(b, call, &a->out, out), give(b, 0, out);
    add_split(b, call, &a->block, a->rows, 4 * (double)a->width + 16, 1);
}

/* Returns the number of indices. */
static i64 link_indices(Builder *b, Call *call, i64 first) {
    bags_args *a = (bags_args *)&call->args;
    const Operator *op = b->op;
    const View indices = integer_vector(b, first), offsets = integer_vector(b, first + 1);
    const int closed = Bags_last_offset(op->options) != 0;
    require_sizes(b, offsets.size[0] >= closed, "there is no last offset");
    a->bags = offsets.size[0] - closed, a->index_type = indices.type;
    a->count = Bags_checks_all(op->options) ? indices.size[0] : 0;
    bind(b, call, &a->indices, indices);
    bind(b, call, &a->edges,
         checked_edges(b, offsets, indices.size[0], 0, !closed, closed && (a->mode != OP_add || a->padded)));
    if (op->input_count > first + 2) {
        const View weights = float_operand(b, first + 2);
        require_sizes(b, same_shape(weights, indices), "the weights do not fit the indices");
        bind(b, call, &a->weights, dense(b, weights, NATURAL));
    }
    return indices.size[0];
}

static void bags(Builder *b, const Operator *op) {
    const i64 job = Bags_job(op->options);
    Call *call = begin(b, job == TableJob_pack ? &b->isa->pack_rows : &b->isa->pool_bags);
    bags_args *a = memcpy(&call->args, op->own, sizeof *a);
    if (job == TableJob_pack) return pack_table(b, call);
    if (!a->scales) table_operand(b, call, a->bits != 0);
    a->bags = a->rows;
    const i64 count = job == TableJob_pool ? link_indices(b, call, !a->scales) : a->rows;
    const View out = fresh(b, TYPE_float32, SHAPE(a->bags, a->width), NATURAL);
    bind(b, call, &a->out, out), give(b, 0, out);
    const double row_cost = (double)a->width + 64; /* with its wait for memory */
    add_split(b, call, &a->block, a->bags, ((double)count / (double)max(a->bags, 1) + 1) * row_cost, 1);
}

static const OperatorKind Bags_kind = {1, 4, 1, 1, create_bags, bags};
