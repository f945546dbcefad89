/* Elementwise operators. */
#include "operators.h"

#define BIT(op) ((uint64_t)1 << OP_##op)
_Static_assert(OP_COUNT <= 64, "a set of ops is one word");
static const uint64_t CHEAP =
    BIT(copy) | BIT(clamp) | BIT(add) | BIT(sub) | BIT(mul) | BIT(maximum) | BIT(minimum) | BIT(abs) | BIT(neg);
static const uint64_t INTEGERS_ONLY = BIT(not) | BIT(and) | BIT(or) | BIT(xor) | BIT(index);
static const uint64_t INTEGERS_TOO =
    (CHEAP & ~BIT(clamp)) | BIT(eq) | BIT(ne) | BIT(lt) | BIT(le) | BIT(gt) | BIT(ge) | BIT(where);

/* The kernels convert these to narrow integers. */
static void check_code_range(Builder *b, double low, double high, i64 zero_point) {
    require(b, fabs(low) < 1024 && fabs(high) < 1024 && zero_point >= -128 && zero_point < 256,
            "the codes' range is too wide");
}

static void create_map(Builder *b, Operator *op) {
    const i64 function = Map_op(op->options), integers = Map_integers(op->options);
    require(b, function < OP_mean && op->input_count == 1 + (function >= OP_add) + (function == OP_where),
            "its function does not take so many operands");
    require(b, (integers ? INTEGERS_ONLY | INTEGERS_TOO : ~INTEGERS_ONLY) >> function & 1,
            "its function has no such kernel");
    for (i64 i = 0; i <= op->input_count; i++) {
        const int type = (i ? op->inputs[i - 1] : op->outputs[0])->type;
        require(b, is_tuned(type) && !(integers && is_float(type)), "its kernel does not take such a type");
    }
    if (!integers && is_code(op->outputs[0]->type))
        check_code_range(b, Map_low(op->options), Map_high(op->options), Map_zero_point(op->options));
}

/* That of the first operand which is as large as the result, and is neither a constant nor broadcast. */
static Order inherited_order(const View *operands, int count, View shape) {
    for (const View *x = operands; x < operands + count; x++)
        if (same_shape(*x, shape) && !x->buffer->data && count_of(*x) * element_bytes(x->type) <= x->buffer->bytes)
            return order_of(*x);
    return NATURAL;
}

static void add_map(Builder *b, Call *call, const View *operands, int count, View out, Order order) {
    map_args *m = &call->args.map;
    void **const pointers[] = {&m->a, &m->b, &m->c};
    i64 *const strides[] = {m->a_strides, m->b_strides, m->c_strides}, *const types[] = {&m->a_type, &m->b_type,
                                                                                         &m->c_type};
    View walks[3];
    for (int i = 0; i < count; i++) walks[i] = permuted(broadcast(b, operands[i], out), order);
    coalesce(walks, count);
    for (int i = 0; i < count; i++) {
        bind(b, call, pointers[i], operands[i]);
        memcpy(strides[i], walks[i].stride, sizeof walks[i].stride), *types[i] = operands[i].type;
    }
    memcpy(m->shape, walks->size, sizeof m->shape);
    m->rank = walks->rank, m->count = count_of(out), m->out_type = out.type;
    bind(b, call, &m->out, out);
    add_split(b, call, &m->block, m->count, CHEAP >> m->op & 1 ? 1 : 4, 64);
}

static View activated(Builder *b, View x, i64 op) {
    const View out = fresh(b, TYPE_float32, x, order_of(x));
    Call *call = begin(b, &b->isa->f32_map);
    call->args.map = (map_args){.op = op, .low = -INFINITY, .high = INFINITY};
    add_map(b, call, &x, 1, out, order_of(x));
    return out;
}

static double real_or(dlg_vector listed, size_t index, double otherwise) {
    return index < listed.count ? dlg_item_real(listed, index) : otherwise;
}

static i64 integer_or_zero(dlg_vector listed, size_t index) {
    return index < listed.count ? dlg_item_int(listed, index) : 0;
}

static void map(Builder *b, const Operator *op) {
    const dlg_table t = op->options;
    const dlg_vector scales = Map_scales(t), zero_points = Map_zero_points(t), parameters = Map_parameters(t);
    const int count = (int)op->input_count;
    View operands[3], shape = {0};
    for (int i = 0; i < count; i++) shape = joint_shape(b, shape, operands[i] = operand(b, i));
    Order order = inherited_order(operands, count, shape);
    if (Map_order(t).count) axes_in(b, Map_order(t), shape, &order);
    const View out = fresh(b, op->outputs[0]->type, shape, order);
    Call *call = begin(b, Map_integers(t) ? &b->isa->i64_map : &b->isa->f32_map);
    call->args.map = (map_args){.op = Map_op(t),
                                .low = Map_low(t),
                                .high = Map_high(t),
                                .out_inverse = Map_inverse(t),
                                .out_zero = Map_zero_point(t),
                                .a_scale = real_or(scales, 0, 1),
                                .b_scale = real_or(scales, 1, 1),
                                .c_scale = real_or(scales, 2, 1),
                                .a_zero = integer_or_zero(zero_points, 0),
                                .b_zero = integer_or_zero(zero_points, 1),
                                .c_zero = integer_or_zero(zero_points, 2),
                                .alpha = real_or(parameters, 0, 0),
                                .beta = real_or(parameters, 1, 0),
                                .gamma = real_or(parameters, 2, 0)};
    map_args *m = &call->args.map;
    /* See kernels/gates.h. */
    if ((m->op == OP_add || m->op == OP_mul) && count_of(operands[0]) < count_of(operands[1])) {
        const View small = operands[0];
        const map_args given = *m;
        operands[0] = operands[1], operands[1] = small;
        m->a_scale = given.b_scale, m->b_scale = given.a_scale, m->a_zero = given.b_zero, m->b_zero = given.a_zero;
    }
    if (m->op == OP_index) m->size = size_at(b, Map_size(t)), m->step = size_at(b, Map_step(t)), m->wraps = 1;
    add_map(b, call, operands, count, out, order);
    give(b, 0, out);
}

static void create_lookup(Builder *b, Operator *op) {
    require(b,
            Lookup_entries(op->options).count == 256 && is_code(op->inputs[0]->type) && is_code(op->outputs[0]->type),
            "a table takes each of 256 codes to a code");
    op->own =
        memcpy(allocate(b, &b->program->memory, 256), b->program->buffer.data + Lookup_entries(op->options).at, 256);
}

static void lookup(Builder *b, const Operator *op) {
    const Order order = order_of(operand(b, 0));
    const View x = dense(b, operand(b, 0), order), out = fresh(b, op->outputs[0]->type, x, order);
    Call *call = begin(b, &b->isa->lookup);
    table_args *t = &call->args.table;
    t->table = op->own, t->count = count_of(x);
    bind(b, call, &t->x, x), bind(b, call, &t->out, out);
    add_split(b, call, &t->block, t->count, 2, 64);
    give(b, 0, out);
}

static const OperatorKind Map_kind = {1, 3, 1, 1, create_map, map};
static const OperatorKind Lookup_kind = {1, 1, 1, 1, create_lookup, lookup};
