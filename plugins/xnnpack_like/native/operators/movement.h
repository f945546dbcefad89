/* Operators that rearrange or create elements. Most make only a view. */
#include "operators.h"

static void reshape_view(Builder *b, const Operator *op) { give(b, 0, reshaped(b, operand(b, 0), result_type(b, 0))); }
static void expand(Builder *b, const Operator *op) { give(b, 0, broadcast(b, operand(b, 0), result_type(b, 0))); }

static void permute(Builder *b, const Operator *op) {
    const View x = operand(b, 0);
    Order order = NATURAL;
    axes_in(b, Permute_axes(op->options), x, &order);
    give(b, 0, permuted(x, order));
}

/* As many elements of x's `axis` as `like` has there. */
static View part_like(Builder *b, View x, View like, i64 which, i64 start, i64 step) {
    const int axis = checked_axis(b, which, x);
    const i64 size = like.size[checked_axis(b, which, like)];
    require(b, step > 0, "the step is not positive");
    require_sizes(b, start >= 0 && (!size || (start < x.size[axis] && size - 1 <= (x.size[axis] - 1 - start) / step)),
                  "the slice lies outside the tensor");
    return sliced(x, axis, start, size, step);
}

static void slice(Builder *b, const Operator *op) {
    const i64 start = size_at(b, Slice_start(op->options));
    give(b, 0, part_like(b, operand(b, 0), result_type(b, 0), Slice_axis(op->options), start, Slice_step(op->options)));
}

static void unfold(Builder *b, const Operator *op) {
    const View x = operand(b, 0), wanted = result_type(b, 0);
    const int axis = checked_axis(b, Unfold_axis(op->options), x);
    const i64 stride = Unfold_stride(op->options), dilation = Unfold_dilation(op->options);
    require(b, wanted.rank == x.rank + 1 && stride > 0 && dilation > 0, "its rank or its steps are wrong");
    const i64 count = wanted.size[axis], window = wanted.size[x.rank];
    require_sizes(b, count && window && times(b, count - 1, stride) + times(b, window - 1, dilation) < x.size[axis],
                  "the window is empty or larger than the input");
    View result = appended(sliced(x, axis, 0, count, stride), window);
    result.stride[x.rank] = x.stride[axis] * (window > 1 ? dilation : 1);
    give(b, 0, result);
}

static View as_bytes(View x) {
    const i64 bytes = element_bytes(x.type);
    return (View){x.buffer, TYPE_uint8, 1, x.offset * bytes, {count_of(x) * bytes}, {1}};
}

/* A copy, since a view of a wider type might not be aligned. */
static void bitcast(Builder *b, const Operator *op) {
    const View x = as_bytes(dense(b, operand(b, 0), NATURAL));
    const View out = fresh(b, op->outputs[0]->type, result_type(b, 0), NATURAL);
    require_sizes(b, same_shape(x, as_bytes(out)), "the bytes do not fill whole elements");
    copy_into(b, x, as_bytes(out));
    give(b, 0, out);
}

/* For state, the copy's source is its target, and the kernel skips it. */
static void update(Builder *b, const Operator *op) {
    const View x = operand(b, 0), values = operand(b, 1), out = copy_into(b, x, fresh(b, x.type, x, NATURAL));
    const i64 start = size_at(b, Update_start(op->options));
    const View part = part_like(b, out, values, Update_axis(op->options), start, Update_step(op->options));
    require_sizes(b, same_shape(part, values), "the values do not fill the slice");
    copy_into(b, values, part);
    give(b, 0, out);
}

/* Room for the result, laid out as `model` is. */
static View room_like(Builder *b, View model) {
    const View shape = result_type(b, 0);
    require(b, model.rank == shape.rank, "the ranks differ");
    return fresh(b, model.type, shape, is_dense(model, order_of(model)) ? order_of(model) : NATURAL);
}

static void concat(Builder *b, const Operator *op) {
    i64 largest = 0, start = 0;
    for (i64 i = 1; i < op->input_count; i++)
        if (count_of(operand(b, i)) > count_of(operand(b, largest))) largest = i;
    const View out = room_like(b, operand(b, largest));
    const int axis = checked_axis(b, Concat_axis(op->options), out);
    for (i64 i = 0; i < op->input_count; i++) {
        const View part = operand(b, i), target = part_like(b, out, part, axis, start, 1);
        require_sizes(b, same_shape(part, target), "the other axes differ");
        copy_into(b, part, target);
        start += part.size[axis];
    }
    give(b, 0, resized(out, axis, start));
}

static void pad(Builder *b, const Operator *op) {
    const View x = operand(b, 0), fill = operand(b, 1), out = room_like(b, x);
    View inside = out;
    for (int axis = 0; axis < x.rank; axis++) {
        const i64 before = size_at(b, (i64)dlg_item_uint(Pad_before(op->options), (size_t)axis));
        require_sizes(b, before >= 0 && before <= out.size[axis] - x.size[axis], "the padding is negative");
        const i64 end = before + x.size[axis];
        copy_into(b, fill, sliced(inside, axis, 0, before, 1));
        copy_into(b, fill, sliced(inside, axis, end, out.size[axis] - end, 1));
        inside = sliced(inside, axis, before, x.size[axis], 1);
    }
    copy_into(b, x, inside);
    give(b, 0, out);
}

typedef struct {
    void *out;
    i64 first, count;
} count_args;

static void count_up(const count_args *c, i64 task, const Worker *worker) {
    for (i64 i = 0; i < c->count; i++) ((i64 *)c->out)[i] = c->first + i;
}
PLAIN_KERNEL(count_up, count_args);

static void make_count(Builder *b, const Operator *op) {
    const View out = fresh(b, TYPE_int64, result_type(b, 0), NATURAL);
    Call *call = begin(b, &count_up_kernel);
    count_args *c = (count_args *)&call->args;
    c->first = size_at(b, Count_first(op->options)), c->count = count_of(out);
    bind(b, call, &c->out, out);
    add_call(b, call, 1);
    give(b, 0, out);
}

static const OperatorKind Reshape_kind = {1, 1, 1, 1, NULL, reshape_view};
static const OperatorKind Permute_kind = {1, 1, 1, 1, NULL, permute};
static const OperatorKind Expand_kind = {1, 1, 1, 1, NULL, expand};
static const OperatorKind Slice_kind = {1, 1, 1, 1, NULL, slice};
static const OperatorKind Unfold_kind = {1, 1, 1, 1, NULL, unfold};
static const OperatorKind Bitcast_kind = {1, 1, 1, 1, NULL, bitcast};
static const OperatorKind Update_kind = {2, 2, 1, 1, NULL, update};
static const OperatorKind Concat_kind = {1, INT32_MAX, 1, 1, NULL, concat};
static const OperatorKind Pad_kind = {2, 2, 1, 1, NULL, pad};
static const OperatorKind Count_kind = {0, 0, 1, 1, NULL, make_count};
