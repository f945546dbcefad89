/* Arithmetic on shapes and strides. */
#include "planner.h"

static i64 span(View x, int first, int end) {
    i64 count = 1;
    for (int axis = first; axis < end; axis++) count *= x.size[axis];
    return count;
}

static int same_shape(View a, View c) {
    return a.rank == c.rank && !memcmp(a.size, c.size, sizeof(i64) * (size_t)a.rank);
}
static View resized(View x, int axis, i64 size) { return x.size[axis] = size, x; }
static View appended(View x, i64 size) { return x.size[x.rank++] = size, x; }
static View leading(View x, int rank) { return x.rank = rank, x; }

static View with_dense_strides(View x, Order order) {
    i64 step = 1;
    for (int i = x.rank; i--; step *= x.size[order.axis[i]]) x.stride[order.axis[i]] = step;
    return x;
}

static Order order_of(View x) {
    Order order = NATURAL;
    for (int axis = 1, i; axis < x.rank; axis++) {
        for (i = axis; i && x.stride[order.axis[i - 1]] < x.stride[axis]; i--) order.axis[i] = order.axis[i - 1];
        order.axis[i] = axis;
    }
    return order;
}

static Order moved_last(Order order, int rank, unsigned axes) {
    Order result = NATURAL;
    for (unsigned last = 0, next = 0; last < 2; last++)
        for (int i = 0; i < rank; i++)
            if ((axes >> order.axis[i] & 1) == last) result.axis[next++] = order.axis[i];
    return result;
}

static int is_dense(View x, Order order) {
    i64 step = 1;
    for (int i = x.rank; i--; step *= x.size[order.axis[i]])
        if (x.size[order.axis[i]] != 1 && x.stride[order.axis[i]] != step) return 0;
    return 1;
}

static View permuted(View x, Order order) {
    View result = x;
    for (int i = 0; i < x.rank; i++) result.size[i] = x.size[order.axis[i]], result.stride[i] = x.stride[order.axis[i]];
    return result;
}

static View sliced(View x, int axis, i64 start, i64 size, i64 step) {
    if (size > 0) x.offset += start * x.stride[axis];
    if (size > 1) x.stride[axis] *= step;
    return resized(x, axis, size);
}

static void coalesce(View *views, int count) {
    int rank = 0;
    for (int axis = 0; axis < views->rank; axis++) {
        const i64 size = views->size[axis];
        int joins = rank > 0;
        if (size == 1) continue;
        for (int i = 0; joins && i < count; i++) joins = views[i].stride[rank - 1] == views[i].stride[axis] * size;
        rank += !joins;
        for (View *view = views; view < views + count; view++)
            view->size[rank - 1] = size * (joins ? view->size[rank - 1] : 1),
                              view->stride[rank - 1] = view->stride[axis];
    }
    for (View *view = views; view < views + count; view++)
        if (!(view->rank = rank)) view->rank = 1, view->size[0] = view->stride[0] = 1;
}

/* Returns 0 if the elements would have to move. */
static int try_reshape(View x, View shape, View *result) {
    *result = x;
    if (same_shape(x, shape)) return 1;
    result->rank = shape.rank;
    memcpy(result->size, shape.size, sizeof shape.size);
    if (!count_of(x)) return *result = with_dense_strides(*result, NATURAL), 1;
    coalesce(&x, 1);
    i64 used = 1;
    for (int axis = shape.rank, run = x.rank - 1; axis--;) {
        if (used == x.size[run] && run) run--, used = 1;
        result->stride[axis] = x.stride[run] * used;
        if (x.size[run] % (used *= shape.size[axis])) return 0;
    }
    return 1;
}

static View joint_shape(Builder *b, View a, View c) {
    View longer = a.rank >= c.rank ? a : c;
    const View shorter = a.rank >= c.rank ? c : a;
    for (int i = 0, axis = longer.rank - shorter.rank; i < shorter.rank; i++, axis++) {
        if (longer.size[axis] == 1) longer.size[axis] = shorter.size[i];
        require_sizes(b, shorter.size[i] == 1 || shorter.size[i] == longer.size[axis], "the shapes do not broadcast");
    }
    return longer;
}

static unsigned axes_in(Builder *b, dlg_vector listed, View x, Order *order) {
    unsigned axes = 0;
    require(b, !order || listed.count == (size_t)x.rank, "the axes are not a permutation");
    for (size_t i = 0; i < listed.count; i++) {
        const int axis = checked_axis(b, dlg_item_int(listed, i), x);
        require(b, !(axes >> axis & 1), "an axis is listed twice");
        axes |= 1u << axis;
        if (order) order->axis[i] = axis;
    }
    return axes;
}
