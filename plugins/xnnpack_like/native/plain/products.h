/* Matrix products in float64 and int64, and convolutions whose weights are computed. */
#include "../operators/layers.h"
#include "plain.h"

typedef struct {
    void *out, *left, *right;
    i64 type, batches, rows, columns, depth, block, left_strides[2], right_strides[2];
} multiply_args;
enum { ROW_GROUP = 16 }; /* rows share each run of the right matrix while it is in the first-level cache */

/* out += x[0] * y[0] + ... for `depth` rows of y, four at a time. */
#define DEFINE_ADD_PRODUCTS(name, Type, Pair, width)                                                                   \
    SMALL void name(Type *out, const Type *x, const Type *y, i64 step, i64 depth, i64 n) {                             \
        i64 i = 0;                                                                                                     \
        if (depth == 4) {                                                                                              \
            const Type a = x[0], b = x[1], c = x[2], d = x[3];                                                         \
            for (; i + width <= n; i += width)                                                                         \
                *(Pair *)(out + i) += (a * *(const Pair *)(y + i) + b * *(const Pair *)(y + step + i)) +               \
                                      (c * *(const Pair *)(y + 2 * step + i) + d * *(const Pair *)(y + 3 * step + i)); \
        }                                                                                                              \
        for (; i < n; i++)                                                                                             \
            for (i64 k = 0; k < depth; k++) out[i] += x[k] * y[k * step + i];                                          \
    }
DEFINE_ADD_PRODUCTS(add_real_products, double, TwoDoubles, 2)
DEFINE_ADD_PRODUCTS(add_integer_products, i64, i64, 1)

static void multiply_matrices(const multiply_args *m, i64 task, const Worker *worker) {
    const i64 groups = blocks(m->rows, ROW_GROUP), step = m->right_strides[1];
    FOR_BLOCK (item, m, m->batches * groups) {
        const i64 batch = item / groups, first = item % groups * ROW_GROUP, end = min(first + ROW_GROUP, m->rows);
        const Number *left = (const Number *)m->left + batch * m->left_strides[0];
        const Number *right = (const Number *)m->right + batch * m->right_strides[0];
        Number *out = (Number *)m->out + batch * m->rows * m->columns;
        memset(out + first * m->columns, 0, sizeof(Number) * (size_t)((end - first) * m->columns));
        for (i64 column = 0; column < m->columns; column += RUN)
            for (i64 k = 0; k < m->depth; k += 4)
                for (i64 row = first; row < end; row++) {
                    const Number *x = left + row * m->left_strides[1] + k, *y = right + k * step + column;
                    Number *sums = out + row * m->columns + column;
                    const i64 depth = min(4, m->depth - k), n = min(RUN, m->columns - column);
                    if (m->type == TYPE_float64) add_real_products(&sums->real, &x->real, &y->real, step, depth, n);
                    else add_integer_products(&sums->integer, &x->integer, &y->integer, step, depth, n);
                }
    }
}
PLAIN_KERNEL(multiply_matrices, multiply_args);

static View stacked(Builder *b, View x, View stack) {
    const i64 rows = x.size[x.rank - 2], columns = x.size[x.rank - 1];
    x = broadcast(b, as_rows(b, x, x), appended(appended(stack, rows), columns));
    return as_rows(b, x, SHAPE(count_of(stack), rows, columns));
}

static void multiply(Builder *b, const Operator *op) {
    View left = operand(b, 0), right = operand(b, 1);
    require(b, left.rank >= 2 && right.rank >= 2, "the operands are not matrices");
    require(b, left.type == right.type && (left.type == TYPE_float64 || left.type == TYPE_int64), "a type is wrong");
    const View stack = joint_shape(b, leading(left, left.rank - 2), leading(right, right.rank - 2));
    const i64 rows = left.size[left.rank - 2], depth = left.size[left.rank - 1], columns = right.size[right.rank - 1];
    require_sizes(b, right.size[right.rank - 2] == depth, "the inner sizes differ");
    const View out = fresh(b, left.type, appended(appended(stack, rows), columns), NATURAL);
    give(b, 0, out);
    if (!count_of(out)) return;
    left = stacked(b, left, stack), right = stacked(b, right, stack);
    Call *call = begin(b, &multiply_matrices_kernel);
    multiply_args *m = (multiply_args *)&call->args;
    *m = (multiply_args){.type = out.type,
                         .batches = count_of(stack),
                         .rows = rows,
                         .columns = columns,
                         .depth = depth,
                         .left_strides = {left.stride[0], left.stride[1]},
                         .right_strides = {right.stride[0], right.stride[1]}};
    bind(b, call, &m->out, out), bind(b, call, &m->left, left), bind(b, call, &m->right, right);
    const double cost = (double)(min(rows, ROW_GROUP) * columns) * (double)depth;
    add_split(b, call, &m->block, m->batches * blocks(rows, ROW_GROUP), cost, 1);
}

/* The direct method of conv.h, with the weight packed on each call. */
static void convolve_computed(Builder *b, const Operator *op) {
    const View x = image(b, float_operand(b, 0)), given = float_operand(b, 1);
    const View weight = reshaped(b, given, image_shape(b, given));
    const i64 groups = Convolve_groups(op->options), columns = weight.size[0], channels = weight.size[1];
    require_sizes(b, groups > 0 && columns % groups == 0, "the groups do not divide the channels");
    require_sizes(b, x.size[1] == times(b, channels, groups), "the input's channels differ from the weight's");
    require_sizes(b, weight.size[2] && weight.size[3], "the window is empty");
    const Window window = read_window(b, Convolve_window(op->options), weight.size + 2);
    const View out = fresh(b, TYPE_float32, windows_over(b, x, &window, columns), CHANNELS_LAST);
    if (!count_of(out) || !channels) return give_image(b, copy_into(b, scalar(b, &ZERO), out));
    const View filters =
        reshaped(b, permuted(weight, CHANNELS_LAST), SHAPE(groups, columns / groups, span(weight, 1, 4)));
    const View panels = as_panels(b, permuted(filters, (Order){{0, 2, 1}}));
    const Product product = {
        &b->isa->f32_gemm,
        {.weight_batch_bytes = 4 * count_of(panels) / groups, .epilogue = {.low = -INFINITY, .high = INFINITY}}};
    add_direct(b, &product, groups, &window, x, NULL, out);
    bind(b, b->last, &b->last->args.gemm.weight, panels);
    give_image(b, out);
}

static const OperatorKind Multiply_kind = {2, 2, 1, 1, NULL, multiply};
static const OperatorKind Convolve_kind = {2, 2, 1, 1, NULL, convolve_computed};
