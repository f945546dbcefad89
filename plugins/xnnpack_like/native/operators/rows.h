/* Operators along axes: reductions, softmax, norms, and the choice of quantization parameters. */
#include "operators.h"

static View without(View x, unsigned axes) {
    for (int axis = 0; axis < x.rank; axis++)
        if (axes >> axis & 1) x.size[axis] = 1;
    return x;
}

static void reduce(Builder *b, const Operator *op) {
    View x = float_operand(b, 0);
    const unsigned axes = axes_in(b, Reduce_axes(op->options), x, NULL);
    const i64 function = Reduce_op(op->options), size = count_of(without(x, ~axes)), lanes = b->isa->lanes;
    const int sums = function == OP_add || function == OP_mean;
    require(b, sums || function == OP_maximum || function == OP_minimum, "the reduction is unknown");
    require_sizes(b, sums || size || Reduce_may_be_empty(op->options), "an axis is empty");
    if (!sums && !size) {
        static const float IDENTITIES[] = {INFINITY, -INFINITY};
        const View identity = scalar(b, IDENTITIES + (function == OP_maximum));
        return give(b, 0, copy_into(b, identity, fresh(b, TYPE_float32, without(x, axes), NATURAL)));
    }
    Order order = order_of(x);
    int runs = 0, inside = 0;
    for (int i = 0; i < x.rank; i++) {
        if (x.size[order.axis[i]] == 1) continue;
        const int reduced = axes >> order.axis[i] & 1;
        runs += reduced && !inside, inside = reduced;
    }
    if (runs > 1) order = moved_last(order, x.rank, axes); /* the kernel reduces one run of axes */
    x = dense(b, x, order);
    i64 inner = 1;
    for (int i = x.rank; runs && i-- && !(axes >> order.axis[i] & 1 && x.size[order.axis[i]] != 1);)
        inner *= x.size[order.axis[i]];
    const View out = fresh(b, TYPE_float32, without(x, axes), order);
    give(b, 0, out);
    if (!count_of(out)) return;
    Call *call = begin(b, &b->isa->reduce);
    rows_args *r = &call->args.rows;
    *r = (rows_args){.rows = count_of(out) / inner, .size = size, .inner = inner, .op = function};
    bind(b, call, &r->out, out), bind(b, call, &r->x, x);
    add_split(b, call, &r->block, r->rows * blocks(inner, lanes), (double)(size * min(inner, lanes)), 1);
}

/* A call over the first operand, as dense rows that are made of `axes`. */
static Call *over_rows(Builder *b, const Kernel *kernel, unsigned axes) {
    const View x = dense(b, float_operand(b, 0), moved_last(NATURAL, operand(b, 0).rank, axes));
    Call *call = begin(b, kernel);
    call->args.rows = (rows_args){.rows = count_of(without(x, axes)), .size = count_of(without(x, ~axes))};
    bind(b, call, &call->args.rows.x, x);
    return call;
}

static void add_result(Builder *b, Call *call, void **field, i64 index, int type, View shape, unsigned axes) {
    const View out = fresh(b, type, shape, moved_last(NATURAL, shape.rank, axes));
    bind(b, call, field, out);
    give(b, index, out);
}

static void softmax(Builder *b, const Operator *op) {
    const unsigned axes = 1u << checked_axis(b, Softmax_axis(op->options), operand(b, 0));
    Call *call = over_rows(b, &b->isa->softmax, axes);
    rows_args *r = &call->args.rows;
    add_result(b, call, &r->out, 0, TYPE_float32, operand(b, 0), axes);
    if (r->size) add_split(b, call, &r->block, r->rows, 4 * (double)r->size, 1);
}

static void normalize(Builder *b, const Operator *op) {
    const View x = operand(b, 0);
    const int rank = operand(b, 1).rank;
    require(b, rank <= x.rank, "the weight's rank is too high");
    const unsigned axes = ~0u << (x.rank - rank);
    Call *call = over_rows(b, &b->isa->normalize, axes);
    rows_args *r = &call->args.rows;
    for (i64 i = 1; i < op->input_count; i++) {
        const View parameter = dense(b, float_operand(b, i), NATURAL);
        require_sizes(
            b, parameter.rank == rank && !memcmp(parameter.size, x.size + x.rank - rank, sizeof(i64) * (size_t)rank),
            "the parameters' shape is not the end of the input's");
        bind(b, call, i == 1 ? &r->weight : &r->bias, parameter);
    }
    r->eps = Normalize_eps(op->options);
    add_result(b, call, &r->out, 0, TYPE_float32, x, axes);
    if (r->size) add_split(b, call, &r->block, r->rows, 2 * (double)r->size, 1);
}

static void choose_scales(Builder *b, const Operator *op) {
    const dlg_table t = op->options;
    const View x = operand(b, 0);
    const unsigned axes = axes_in(b, ChooseScales_axes(t), x, NULL);
    Call *call = over_rows(b, &b->isa->quantize_rows, axes);
    rows_args *r = &call->args.rows;
    r->qmin = ChooseScales_qmin(t), r->qmax = ChooseScales_qmax(t);
    r->eps = ChooseScales_eps(t), r->symmetric = ChooseScales_symmetric(t);
    require(b, -UINT16_MAX <= r->qmin && r->qmin < r->qmax && r->qmax <= UINT16_MAX,
            "the codes' range is empty or too wide");
    add_result(b, call, &r->scale, 0, TYPE_float32, without(x, axes), axes);
    add_result(b, call, &r->zero, 1, TYPE_int32, without(x, axes), axes);
    if (op->output_count > 2) {
        require(b, is_code(op->outputs[2]->type), "the codes are not bytes");
        add_result(b, call, &r->out, 2, op->outputs[2]->type, x, axes);
    }
    add_split(b, call, &r->block, r->rows, 2 * (double)r->size, 1);
}

static const OperatorKind Reduce_kind = {1, 1, 1, 1, NULL, reduce};
static const OperatorKind Softmax_kind = {1, 1, 1, 1, NULL, softmax};
static const OperatorKind Normalize_kind = {2, 3, 1, 1, NULL, normalize};
static const OperatorKind ChooseScales_kind = {1, 1, 2, 3, NULL, choose_scales};
