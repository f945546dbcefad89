/* Operators that follow indices, which the kernels check. */
#include "layers.h"

static Split split_at(Builder *b, View x, int axis) {
    const Order order = is_dense(x, order_of(x)) ? order_of(x) : NATURAL;
    int position = 0;
    while (order.axis[position] != axis) position++;
    const View in_memory = permuted(x, order);
    return (Split){dense(b, x, order), order, span(in_memory, 0, position), span(in_memory, position + 1, x.rank)};
}

static View index_operand(Builder *b, i64 index) {
    require(b, b->op->inputs[index]->type == TYPE_int64, "the indices are not int64");
    return dense(b, operand(b, index), NATURAL);
}

typedef struct {
    void *indices;
    i64 count, size, wraps, block;
} bounds_args;

static void check_bounds(const bounds_args *c, i64 task, const Worker *worker) {
    FOR_BLOCK (i, c, c->count) checked(((const i64 *)c->indices)[i], c->size, c->wraps, worker);
}
PLAIN_KERNEL(check_bounds, bounds_args);

/* For dense indices that no kernel checks. An index out of range is an error even if it selects no elements. */
static void add_bounds_check(Builder *b, View indices, i64 size, i64 wraps) {
    Call *call = begin(b, &check_bounds_kernel);
    bounds_args *c = (bounds_args *)&call->args;
    *c = (bounds_args){.count = count_of(indices), .size = size, .wraps = wraps};
    bind(b, call, &c->indices, indices);
    add_split(b, call, &c->block, c->count, 1, 1);
}

static View take(Builder *b, View x, int axis, View indices, int wraps) {
    const Split split = split_at(b, x, axis);
    const View out = fresh(b, x.type, resized(x, axis, count_of(indices)), split.order);
    Call *call = begin(b, &b->isa->take);
    indexed_args *t = &call->args.indexed;
    *t = (indexed_args){.outer = split.outer,
                        .size = x.size[axis],
                        .count = count_of(indices),
                        .inner = split.inner * element_bytes(x.type),
                        .wraps = wraps};
    bind(b, call, &t->out, out), bind(b, call, &t->x, split.x), bind(b, call, &t->indices, indices);
    if (count_of(out)) add_split(b, call, &t->block, t->outer * t->count, (double)split.inner + 4, 1);
    else add_bounds_check(b, indices, t->size, wraps);
    return out;
}

/* x's shape, with one axis replaced by those of the indices. */
static View taken_shape(Builder *b, View x, int axis, View indices) {
    View shape = leading(x, axis);
    require(b, x.rank - 1 + indices.rank <= MAX_RANK, "the result's rank is too high");
    for (int i = 0; i < indices.rank; i++) shape = appended(shape, indices.size[i]);
    for (int i = axis + 1; i < x.rank; i++) shape = appended(shape, x.size[i]);
    return shape;
}

static void take_along(Builder *b, const Operator *op) {
    const View x = operand(b, 0), indices = index_operand(b, 1);
    const int axis = checked_axis(b, Take_axis(op->options), x);
    give(b, 0, reshaped(b, take(b, x, axis, indices, (int)Take_wraps(op->options)), taken_shape(b, x, axis, indices)));
}

static void put(Builder *b, const Operator *op) {
    const View x = operand(b, 0), indices = index_operand(b, 1), values = dense(b, operand(b, 2), NATURAL);
    const int axis = checked_axis(b, Put_axis(op->options), x);
    require(b, indices.rank == 1 && values.type == x.type, "the indices are no vector, or the types differ");
    require_sizes(b, same_shape(values, resized(x, axis, indices.size[0])), "the values do not match the indices");
    const View out = copy_into(b, x, fresh(b, x.type, x, NATURAL));
    const i64 inner = span(x, axis + 1, x.rank);
    Call *call = begin(b, &b->isa->put);
    indexed_args *t = &call->args.indexed;
    *t = (indexed_args){.outer = span(x, 0, axis),
                        .size = x.size[axis],
                        .count = indices.size[0],
                        .inner = inner * element_bytes(x.type),
                        .wraps = Put_wraps(op->options)};
    bind(b, call, &t->out, out), bind(b, call, &t->x, values), bind(b, call, &t->indices, indices);
    if (count_of(values)) add_split(b, call, &t->block, t->outer, (double)(t->count * inner), 1);
    else add_bounds_check(b, indices, t->size, t->wraps);
    give(b, 0, out);
}

typedef struct {
    void *out, *x, *indices;
    i64 rows, count, size, inner, item_bytes, block; /* a row is `inner` indices; `count` of them share x's `size` */
} gather_args;

static void gather(const gather_args *g, i64 task, const Worker *worker) {
    FOR_BLOCK (row, g, g->rows) {
        const i64 first = row / g->count * g->size * g->inner;
        for (i64 i = 0, to = row * g->inner; i < g->inner; i++, to++) {
            const i64 index = checked(((const i64 *)g->indices)[to], g->size, 0, worker),
                      from = first + index * g->inner + i;
            if (index < 0) return;
            if (g->item_bytes == 1) ((uint8_t *)g->out)[to] = ((const uint8_t *)g->x)[from];
            else if (g->item_bytes == 2) ((uint16_t *)g->out)[to] = ((const uint16_t *)g->x)[from];
            else if (g->item_bytes == 4) ((uint32_t *)g->out)[to] = ((const uint32_t *)g->x)[from];
            else ((i64 *)g->out)[to] = ((const i64 *)g->x)[from];
        }
    }
}
PLAIN_KERNEL(gather, gather_args);

static void gather_along(Builder *b, const Operator *op) {
    const View x = dense(b, operand(b, 0), NATURAL), indices = index_operand(b, 1);
    const int axis = checked_axis(b, Gather_axis(op->options), x);
    require_sizes(b, same_shape(resized(x, axis, 0), resized(indices, axis, 0)), "the other axes differ");
    const View out = fresh(b, x.type, indices, NATURAL);
    Call *call = begin(b, &gather_kernel);
    gather_args *g = (gather_args *)&call->args;
    *g = (gather_args){.rows = span(indices, 0, axis + 1),
                       .count = indices.size[axis],
                       .size = x.size[axis],
                       .inner = span(x, axis + 1, x.rank),
                       .item_bytes = element_bytes(x.type)};
    bind(b, call, &g->out, out), bind(b, call, &g->x, x), bind(b, call, &g->indices, indices);
    if (count_of(out)) add_split(b, call, &g->block, g->rows, 4 * (double)g->inner, 1);
    give(b, 0, out);
}

typedef struct {
    void *out, *indices;
    const Weight *table;
    i64 count, wraps, block;
} embedding_args;

/* The table is read where it lies in the file, so only the rows that are used take memory. */
static void take_quantized(const embedding_args *e, i64 task, const Worker *worker) {
    FOR_BLOCK (i, e, e->count) {
        const i64 index = checked(((const i64 *)e->indices)[i], e->table->size[0], e->wraps, worker);
        if (index < 0) return;
        dequantize_row(e->table, index, (float *)e->out + i * e->table->size[1]);
    }
}
PLAIN_KERNEL(take_quantized, embedding_args);

static void create_embedding(Builder *b, Operator *op) {
    Weight *table = op->own = allocate(b, &b->program->memory, sizeof(Weight));
    *table = read_weight(b, Embedding_weight(op->options), 2);
    require(b, is_code((int)table->type), "the table is not quantized");
    require(b, op->inputs[0]->rank < MAX_RANK, "the result's rank is too high");
}

static void embedding(Builder *b, const Operator *op) {
    const Weight *table = op->own;
    const View indices = index_operand(b, 0), out = fresh(b, TYPE_float32, appended(indices, table->size[1]), NATURAL);
    Call *call = begin(b, &take_quantized_kernel);
    embedding_args *e = (embedding_args *)&call->args;
    *e = (embedding_args){.table = table, .count = count_of(indices), .wraps = Embedding_wraps(op->options)};
    bind(b, call, &e->out, out), bind(b, call, &e->indices, indices);
    add_split(b, call, &e->block, e->count, 4 * (double)table->size[1], 1);
    give(b, 0, out);
}

static const OperatorKind Take_kind = {2, 2, 1, 1, NULL, take_along};
static const OperatorKind Put_kind = {3, 3, 1, 1, NULL, put};
static const OperatorKind Gather_kind = {2, 2, 1, 1, NULL, gather_along};
static const OperatorKind Embedding_kind = {1, 1, 1, 1, create_embedding, embedding};
