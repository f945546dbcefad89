/* Attention, as kernels that read their operands through their strides. */
#include "operators.h"

enum {
    FEW_QUERIES = 3,
    LEAST_ROWS = 96, /* each task packs its head's keys and values again */
    MOST_ROWS = 768, /* whose queries and sums the second-level cache holds */
    FEW_TASKS = 16, /* under this many, each query's keys are cut into parts, whatever the number of threads */
    PARTS = 4,
    SHORT_CACHE = 128
};

/* Links x, as [batch, heads, rows, columns] with a dense last axis. */
static void bind_matrices(Builder *b, Call *call, void **field, i64 *strides, View x, View stack, i64 rows,
                          i64 columns) {
    const i64 heads = stack.rank ? stack.size[stack.rank - 1] : 1;
    x = broadcast(b, x, appended(leading(x, x.rank ? x.rank - 1 : 0), columns));
    x = broadcast(b, as_rows(b, x, x), appended(appended(stack, rows), columns));
    x = as_rows(b, x, SHAPE(count_of(stack) / heads, heads, rows, columns));
    memcpy(strides, x.stride, 3 * sizeof(i64));
    bind(b, call, field, x);
}
#define BIND_MATRICES(name, ...) bind_matrices(b, call, &t->name, t->name##_strides, __VA_ARGS__)

/* `stack` is the queries' leading axes, and `shared` those of the keys and values. Returns NULL if the result is zeros.
 */
static Call *begin_attention(Builder *b, View stack, View shared, i64 mask_at, double scale) {
    const View query = float_operand(b, 0), key = operand(b, 1), value = operand(b, 2);
    const i64 queries = query.size[query.rank - 2], width = query.size[query.rank - 1];
    const i64 keys = key.size[key.rank - 2], value_width = value.size[value.rank - 1];
    require_sizes(b, key.size[key.rank - 1] == width && value.size[value.rank - 2] == keys, "the operands do not fit");
    const View shape = appended(appended(stack, queries), value_width);
    if (b->op->input_count > mask_at) broadcast(b, operand(b, mask_at), appended(appended(stack, queries), keys));
    if (!count_of(broadcast(b, scalar(b, &ZERO), shape)) || !keys)
        return give(b, 0, copy_into(b, scalar(b, &ZERO), fresh(b, TYPE_float32, shape, NATURAL))), NULL;
    Call *call = begin(b, queries <= FEW_QUERIES ? &b->isa->attend_few : &b->isa->attention);
    attention_args *t = &call->args.attention;
    *t = (attention_args){.heads = shared.rank ? shared.size[shared.rank - 1] : 1,
                          .group = count_of(stack) / count_of(shared),
                          .queries = queries,
                          .keys = keys,
                          .width = width,
                          .value_width = value_width,
                          .parts = 1,
                          .cache_type = key.type,
                          .scale = scale};
    BIND_MATRICES(query, query, stack, queries, width);
    BIND_MATRICES(key, key, shared, keys, width);
    BIND_MATRICES(value, value, shared, keys, value_width);
    if (b->op->input_count <= mask_at) return call;
    t->mask_type = operand(b, mask_at).type;
    require(b, t->mask_type == TYPE_bool || t->mask_type == TYPE_float32, "the mask is neither bool nor float32");
    BIND_MATRICES(mask, operand(b, mask_at), stack, queries, keys);
    return call;
}

static void add_attention(Builder *b, Call *call, View stack) {
    attention_args *t = &call->args.attention;
    const i64 matrices = count_of(stack) / t->group, rows = t->queries * t->group;
    const View out = fresh(b, TYPE_float32, SHAPE(matrices / t->heads, t->heads * t->group, t->queries, t->value_width),
                           (Order){{0, 2, 1, 3}});
    if (call->kernel == &b->isa->attention) {
        const i64 wanted =
            pieces(b, (double)(matrices * rows) * (double)t->keys * (double)(t->width + t->value_width) / 8);
        const i64 tasks = max(min(blocks(wanted, matrices), rows / LEAST_ROWS), blocks(rows, MOST_ROWS));
        t->block = round_up(blocks(rows, tasks), b->isa->query_run);
        bind(b, call, &t->out, out), add_call(b, call, matrices * blocks(rows, t->block));
    } else if (matrices * t->queries >= FEW_TASKS || t->keys <= SHORT_CACHE) {
        bind(b, call, &t->out, out), add_call(b, call, matrices * t->queries);
    } else {
        const View parts =
            fresh(b, TYPE_float32, SHAPE(matrices * rows, t->parts = PARTS, t->value_width + 2), NATURAL);
        bind(b, call, &t->out, parts), add_call(b, call, matrices * t->queries * PARTS);
        Call *join = begin(b, &b->isa->join_parts);
        rows_args *r = &join->args.rows;
        *r = (rows_args){.rows = matrices * rows, .size = t->value_width, .inner = PARTS};
        bind(b, join, &r->x, parts), bind(b, join, &r->out, out);
        add_split(b, join, &r->block, r->rows, (double)(PARTS * r->size), 1);
    }
    give(b, 0, reshaped(b, out, appended(appended(stack, t->queries), t->value_width)));
}

static void attention(Builder *b, const Operator *op) {
    const View query = float_operand(b, 0), key = float_operand(b, 1), value = float_operand(b, 2);
    require(b, query.rank >= 2 && key.rank >= 2 && value.rank >= 2, "the operands are not matrices");
    const View stack = joint_shape(b, joint_shape(b, leading(query, query.rank - 2), leading(key, key.rank - 2)),
                                   leading(value, value.rank - 2));
    Call *call = begin_attention(b, stack, stack, 3, Attention_scale(op->options));
    if (call) call->args.attention.causal = Attention_causal(op->options), add_attention(b, call, stack);
}

static void create_grouped_attention(Builder *b, Operator *op) {
    Tensor *const *x = op->inputs;
    const int type = x[1]->type, masks = (int)op->input_count - (type == TYPE_int8 ? 7 : 5);
    require(b, x[0]->rank == 4 && x[1]->rank == 4 && x[2]->rank == 4, "the operands do not have four axes");
    require(b, type == x[2]->type && (type == TYPE_float32 || is_half(type) || type == TYPE_int8),
            "the keys' type is wrong");
    require(b, x[3]->type == TYPE_int64 && x[4]->type == TYPE_int64, "the bounds are not int64");
    require(b, masks == 0 || masks == 1, "it has too many or too few operands");
}

static void grouped_attention(Builder *b, const Operator *op) {
    const View stack = leading(operand(b, 0), 2), shared = leading(operand(b, 1), 2);
    const int coded = op->inputs[1]->type == TYPE_int8;
    require_sizes(b, stack.size[0] == shared.size[0] && shared.size[1] && stack.size[1] % shared.size[1] == 0,
                  "the keys' heads do not divide the queries'");
    Call *call = begin_attention(b, stack, shared, coded ? 7 : 5, GroupedAttention_scale(op->options));
    if (!call) return;
    attention_args *t = &call->args.attention;
    BIND_MATRICES(start, operand(b, 3), resized(stack, 1, 1), t->queries, 1);
    BIND_MATRICES(end, operand(b, 4), resized(stack, 1, 1), t->queries, 1);
    for (int i = 0; i < 2 * coded; i++) { /* each head's scales, as one dense row */
        const View scales = broadcast(b, float_operand(b, 5 + i), appended(appended(shared, t->keys), 1));
        bind_matrices(b, call, i ? &t->value_scale : &t->key_scale, i ? t->value_scale_strides : t->key_scale_strides,
                      reshaped(b, scales, appended(appended(shared, 1), t->keys)), shared, 1, t->keys);
    }
    add_attention(b, call, stack);
}

/* Rotary position embedding: x * cos + (-x's second half, x's first half) * sin. */
static void rotate(Builder *b, const Operator *op) {
    const View x = float_operand(b, 0);
    require_sizes(b, x.rank && x.size[x.rank - 1] % 2 == 0, "the last axis has no halves");
    const int last = x.rank - 1;
    const Order order = moved_last(order_of(x), x.rank, 1u << last);
    const View out = fresh(b, TYPE_float32, x, order);
    Call *call = begin(b, &b->isa->rotate);
    map_args *m = &call->args.map;
    void **const pointers[] = {&m->a, &m->b, &m->c};
    i64 *const strides[] = {m->a_strides, m->b_strides, m->c_strides};
    for (int i = 0; i < 3; i++) {
        const View walk = permuted(as_rows(b, broadcast(b, float_operand(b, i), x), x), order);
        bind(b, call, pointers[i], walk);
        m->shape[0] = 1; /* so that there is an outer axis */
        for (int axis = 0; axis < last; axis++)
            m->shape[1 + axis] = walk.size[axis], strides[i][1 + axis] = walk.stride[axis];
    }
    m->rank = x.rank, m->size = x.size[last], m->count = span(x, 0, last);
    bind(b, call, &m->out, out);
    if (m->size) add_split(b, call, &m->block, m->count, (double)m->size, 1);
    give(b, 0, out);
}

static const OperatorKind Attention_kind = {3, 4, 1, 1, NULL, attention};
static const OperatorKind GroupedAttention_kind = {5, 8, 1, 1, create_grouped_attention, grouped_attention};
static const OperatorKind Rotate_kind = {3, 3, 1, 1, NULL, rotate};
