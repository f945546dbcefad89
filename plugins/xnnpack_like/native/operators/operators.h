/* The kinds of operator, which delegate_xnnpack_like/operators.fbs describes, and what several of them use. */
#pragma once
#include "../planner/planner.h"

#define OPERATOR_KINDS(X) \
    X(Reshape)            \
    X(Permute)            \
    X(Expand)             \
    X(Slice)              \
    X(Concat)             \
    X(Pad)                \
    X(Update)             \
    X(Count)              \
    X(Map)                \
    X(Lookup)             \
    X(Take)               \
    X(Put)                \
    X(Gather)             \
    X(Embedding)          \
    X(Resample)           \
    X(Linear)             \
    X(MatMul)             \
    X(Conv)               \
    X(ConvTranspose)      \
    X(Pool)               \
    X(Reduce)             \
    X(Softmax)            \
    X(Normalize)          \
    X(ChooseScales)       \
    X(Attention)          \
    X(GroupedAttention)   \
    X(Rotate)
#define PLAIN_KINDS(X) \
    X(Apply)           \
    X(Fold)            \
    X(Sort)            \
    X(Search)          \
    X(Repeat)          \
    X(Scatter)         \
    X(Check)           \
    X(Unfold)          \
    X(Bitcast)         \
    X(Blend)           \
    X(Convolve)        \
    X(Multiply)        \
    X(Fft)             \
    X(Random)
#define DECLARE_KIND(name) static const OperatorKind name##_kind;
OPERATOR_KINDS(DECLARE_KIND)
PLAIN_KINDS(DECLARE_KIND)

static const float ZERO = 0;

/* A call to a kernel that is plain C, the same on every ISA. Its arguments are a struct of its own. */
#define PLAIN_KERNEL(name, Type) PLAIN_KERNEL_WITH_SCRATCH(name, Type, NULL)
#define PLAIN_KERNEL_WITH_SCRATCH(name, Type, scratch_bytes)                                               \
    _Static_assert(sizeof(Type) <= sizeof(Args) && sizeof(Type) % 8 == 0, "a call has room for these");    \
    static void run_##name(const void *args, i64 task, const Worker *worker) { name(args, task, worker); } \
    static const Kernel name##_kernel = {#name, sizeof(Type), run_##name, scratch_bytes}

/* map.h */
static Order inherited_order(const View *operands, int count, View shape);
static double real_or(dlg_vector listed, size_t index, double otherwise);
static View activated(Builder *b, View x, i64 op);
static void check_code_range(Builder *b, double low, double high, i64 zero_point);

/* indexing.h: x with no gaps, its axes' order in memory, and the sizes outside and inside one axis in that order. */
typedef struct {
    View x;
    Order order;
    i64 outer, inner;
} Split;
static Split split_at(Builder *b, View x, int axis);
static View index_operand(Builder *b, i64 index); /* int64, and dense */
/* The result has one axis for all the indices. */
static View take(Builder *b, View x, int axis, View indices, int wraps);

/* images.h: channels-last images of rank 4, and windows over them. */
typedef struct {
    i64 size[2], stride[2], dilation[2], before[2], after[2];
} Window;
static Window read_window(Builder *b, dlg_table table, const i64 *size /* NULL: the table's */);
static View image_shape(Builder *b, View x);
static View image(Builder *b, View x);
static View windows_over(Builder *b, View image, const Window *window, i64 channels); /* the result's shape */
static Geometry geometry_of(View x, View out, const Window *window);
static void give_image(Builder *b, View image);
