/* Operators that write where the data says. */
#include "plain.h"

/* Along the middle axis of [outer, size, inner]. An item is a part of the columns, for one outer index. So each
 * element gets its values from one thread, in their order. */
typedef struct {
    void *out, *indices, *values;
    i64 function, type, outer, size, count, inner, parts, block, index_strides[3], value_strides[3];
} scatter_args;
enum { COLUMN_UNIT = 16 };

static void merge_any(const scatter_args *s, i64 to, i64 from, i64 step, i64 count) {
    Number totals[RUN], run[RUN];
    for (i64 done = 0, n; done < count; done += n) {
        n = min(RUN, count - done);
        read_numbers(s->out, to + done, 1, s->type, n, totals);
        read_numbers(s->values, from + done * step, step, s->type, n, run);
        combine(s->function, s->type, totals, run, n);
        write_numbers(s->out, to + done, s->type, n, totals);
    }
}

SMALL void merge(const scatter_args *s, i64 to, i64 from, i64 n, i64 bytes) {
    const i64 step = s->value_strides[2];
    if (s->function == Function_copy && n > 1 && step == 1)
        memcpy((char *)s->out + to * bytes, (const char *)s->values + from * bytes, (size_t)(n * bytes));
    else if (s->function == Function_copy)
        for (i64 i = 0; i < n; i++) copy_element(s->out, to + i, s->values, from + i * step, bytes);
    else if (s->function == Function_add && s->type == TYPE_int64)
        for (i64 i = 0; i < n; i++) ((i64 *)s->out)[to + i] += ((const i64 *)s->values)[from + i * step];
    else if (s->function == Function_add && s->type == TYPE_float32) {
        float *out = (float *)s->out + to;
        const float *x = (const float *)s->values + from;
        i64 i = 0;
        for (; step == 1 && i + 4 <= n; i += 4) *(FourFloats *)(out + i) += *(const FourFloats *)(x + i);
        for (; i < n; i++) out[i] += x[i * step];
    } else merge_any(s, to, from, step, n);
}

/* `n` columns share an index. */
SMALL void scatter_part(const scatter_args *s, i64 outer, Part part, i64 n, i64 bytes, const Worker *worker) {
    for (i64 j = 0; j < s->count; j++) {
        const i64 *indices = (const i64 *)s->indices + outer * s->index_strides[0] + j * s->index_strides[1];
        const i64 from = outer * s->value_strides[0] + j * s->value_strides[1];
        for (i64 column = part.first; column < part.end; column += n) {
            const i64 index = checked(indices[column * s->index_strides[2]], s->size, 0, worker);
            if (index < 0) return;
            merge(s, (outer * s->size + index) * s->inner + column, from + column * s->value_strides[2], n, bytes);
        }
    }
}

static void scatter_values(const scatter_args *shared, i64 task, const Worker *worker) {
    const scatter_args own = *shared, *s = &own; /* which no store can then change */
    const i64 bytes = element_bytes(s->type);
    FOR_BLOCK (item, s, s->outer * s->parts) {
        const i64 outer = item / s->parts;
        const Part part = part_of(item % s->parts, s->parts, s->inner, COLUMN_UNIT);
        if (s->inner == 1) scatter_part(s, outer, (Part){0, 1}, 1, bytes, worker);
        else if (s->index_strides[2]) scatter_part(s, outer, part, 1, bytes, worker);
        else scatter_part(s, outer, part, part.end - part.first, bytes, worker);
    }
}
PLAIN_KERNEL(scatter_values, scatter_args);

static View around(Builder *b, View x, int axis) {
    return reshaped(b, x, SHAPE(span(x, 0, axis), x.size[axis], span(x, axis + 1, x.rank)));
}

/* Where x is state, an earlier operator has checked the indices. */
static void scatter(Builder *b, const Operator *op) {
    const View x = operand(b, 0), indices = operand(b, 1), values = operand(b, 2);
    const int axis = checked_axis(b, Scatter_axis(op->options), x);
    const i64 function = Scatter_function(op->options), axes = Scatter_axes(op->options);
    require(b, function == Function_copy || folds(function, x.type), "its function has no such kernel");
    require(b, indices.type == TYPE_int64 && values.type == x.type, "the indices are not int64, or the types differ");
    require(b, axes > 0 && axes <= x.rank - axis && indices.rank == x.rank + 1 - axes, "the ranks do not fit");
    require_sizes(b, same_shape(indices, values), "the values do not match the indices");
    const View out = copy_into(b, x, fresh(b, x.type, x, NATURAL));
    View shape = appended(leading(x, axis), span(x, axis, axis + (int)axes));
    for (int i = axis + (int)axes; i < x.rank; i++) shape = appended(shape, x.size[i]);
    View target = reshaped(b, out, shape);
    give(b, 0, out);
    if (!count_of(values)) return;
    for (int i = 0; i < target.rank; i++) {
        require_sizes(b, i == axis || indices.size[i] <= target.size[i], "the indices have too long an axis");
        if (i != axis) target = sliced(target, i, 0, indices.size[i], 1);
    }
    const View work = dense(b, target, NATURAL), where = around(b, indices, axis), what = around(b, values, axis);
    const double cost = (double)where.size[1] * (double)where.size[2];
    Call *call = begin(b, &scatter_values_kernel);
    scatter_args *s = (scatter_args *)&call->args;
    *s = (scatter_args){.function = function,
                        .type = x.type,
                        .outer = where.size[0],
                        .size = target.size[axis],
                        .count = where.size[1],
                        .inner = where.size[2]};
    s->parts = min(blocks(threads_for(b, cost * (double)s->outer), s->outer), blocks(s->inner, COLUMN_UNIT));
    memcpy(s->index_strides, where.stride, sizeof s->index_strides);
    memcpy(s->value_strides, what.stride, sizeof s->value_strides);
    bind(b, call, &s->out, work), bind(b, call, &s->indices, where), bind(b, call, &s->values, what);
    add_split(b, call, &s->block, s->outer * s->parts, 2 * cost / (double)s->parts, 1);
    if (work.buffer != out.buffer) copy_into(b, work, target);
}

typedef struct {
    void *out, *counts, *fill;
    i64 type, size, total, rank, shape[MAX_RANK];
} repeat_args;

static void repeat_positions(const repeat_args *r, i64 task, const Worker *worker) {
    const i64 total = r->total;
    Number counts[RUN];
    i64 *out = r->out, next = 0;
    for (i64 done = 0, n; done < r->size && next < total; done += n) {
        read_numbers(r->counts, done, 1, r->type, n = min(RUN, r->size - done), counts);
        for (i64 i = 0; i < n && next < total; i++) {
            const i64 count = min(max(counts[i].integer, 0), total - next);
            out[next] = done + i; /* whatever the count, so that a mask takes no unpredictable branch */
            for (i64 k = 1; k < count; k++) out[next + k] = done + i;
            next += count;
        }
    }
    for (i64 i = next * r->rank; i < total * r->rank; i++) out[i] = *(const i64 *)r->fill;
    while (r->rank > 1 && next--) { /* from the end, since the flat positions lie at the start */
        i64 rest = out[next];
        for (i64 axis = r->rank - 1; axis; rest /= r->shape[axis--]) out[next * r->rank + axis] = rest % r->shape[axis];
        out[next * r->rank] = rest;
    }
}
PLAIN_KERNEL(repeat_positions, repeat_args);

static void repeat(Builder *b, const Operator *op) {
    const View counts = dense(b, operand(b, 0), NATURAL), out = fresh(b, TYPE_int64, result_type(b, 0), NATURAL);
    require(b, !is_real(counts.type) && out.rank == 2, "the counts are not integers, or the result is no matrix");
    require_sizes(b, out.size[1] == counts.rank && count_of(operand(b, 1)) == 1, "a size is wrong");
    Call *call = begin(b, &repeat_positions_kernel);
    repeat_args *r = (repeat_args *)&call->args;
    *r = (repeat_args){.type = counts.type, .size = count_of(counts), .total = out.size[0], .rank = counts.rank};
    memcpy(r->shape, counts.size, sizeof r->shape);
    bind(b, call, &r->out, out), bind(b, call, &r->counts, counts), bind(b, call, &r->fill, index_operand(b, 1));
    add_call(b, call, count_of(out) > 0);
    give(b, 0, out);
}

static const OperatorKind Scatter_kind = {3, 3, 1, 1, NULL, scatter};
static const OperatorKind Repeat_kind = {2, 2, 1, 1, NULL, repeat};
