/* Turns a payload's operators into kernel calls.
 *
 * `create` runs once, at load: it checks an operator's constants, and packs them. `reshape` runs for each set of sizes:
 * it checks the operands against each other and against the result, and writes the calls. The kernels trust both.
 * A check that fails jumps back to the entry point, which frees the builder's memory. */
#pragma once
#include <setjmp.h>

#include "../kernels.h"

enum { MAX_LINKS = 9 };
#define MAX_BYTES ((i64)1 << 40) /* of one tensor or of the arena, so that a product of a few sizes fits 64 bits */

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define GUARDED 1
#endif
#endif
#if defined(__SANITIZE_ADDRESS__)
#define GUARDED 1
#elif !defined(GUARDED)
#define GUARDED 0 /* with 1, AddressSanitizer sees the ends of every buffer */
#endif

/* Memory that is handed out in pieces, and freed all at once. */
typedef struct {
    void *blocks;
    char *next;
    i64 left, total;
} Heap;

typedef struct Packed Packed;
enum { PACKED_LISTS = 256 };

/* What a model's steps share. */
typedef struct {
    const dlg_host *host;
    const Isa *isa;
    int users;
    void **shared;
    Heap weights;
    Packed *packed[PACKED_LISTS];
} Machine;

typedef struct {
    int type, rank;
    i64 shape[MAX_RANK]; /* indices of sizes */
    const dlg_blob *constant;
    i64 readers; /* operators and outputs */
    const struct Operator *maker, *reader; /* the last reader, if that is an operator */
    i64 code_shift; /* what its codes have more than the payload says; see prefer_codes */
    int defined;
} Tensor;

typedef struct Operator {
    const struct OperatorKind *kind;
    dlg_table options;
    const char *node, *label;
    i64 input_count, output_count;
    Tensor **inputs, **outputs;
    void *own; /* what `create` made */
} Operator;

typedef struct {
    Machine *machine;
    Heap memory;
    dlg_buffer buffer;
    dlg_vector sizes;
    dlg_blob *blobs;
    Tensor *tensors, **outputs;
    Operator *operators;
    int32_t *updates;
    i64 blob_count, tensor_count, operator_count, input_count, output_count, least_task;
} Program;

/* Part of the arena, unless it is a constant's `data`, or the step's input or output number `edge`. */
typedef struct Buffer {
    i64 bytes, edge;
    const void *data;
    i64 first_call, last_call, start;
    struct Copy *copies; /* dense ones, of views of it */
    struct Buffer *above; /* among those that are alive */
} Buffer;
enum { NO_EDGE = -1 };

/* Where a tensor's elements are. Permuting, slicing, broadcasting and most reshaping only change a view, which is how
 * images stay channels-last between convolutions. With no buffer, it is only a type and a shape. */
typedef struct {
    Buffer *buffer;
    int type, rank;
    i64 offset, size[MAX_RANK], stride[MAX_RANK]; /* in elements */
} View;

/* Axes, from the outermost in memory to the innermost. */
typedef struct {
    int axis[MAX_RANK];
} Order;
static const Order NATURAL = {{0, 1, 2, 3, 4, 5, 6, 7}}, CHANNELS_LAST = {{0, 2, 3, 1}};

typedef union {
    gemm_args gemm;
    winograd_args winograd;
    window_args window;
    map_args map;
    copy_args copy;
    table_args table;
    indexed_args indexed;
    rows_args rows;
    attention_args attention;
} Args;

/* A pointer among a call's arguments that is known only as the call runs. */
typedef struct {
    size_t field; /* its offset in the arguments */
    Buffer *buffer;
    i64 offset_bytes;
} Link;

/* What a kernel's fault means. The fault's first `numbers` numbers replace "{}" in the text. */
typedef struct {
    const char *text;
    i64 numbers;
} Complaint;

typedef struct Call {
    struct Call *previous;
    const Kernel *kernel;
    const Operator *op;
    i64 tasks;
    Complaint complaint;
    int link_count;
    Link links[MAX_LINKS];
    Args args;
} Call;

typedef struct {
    Program *program;
    Machine *machine;
    const Isa *isa;
    const Operator *op; /* the one at hand */
    jmp_buf failed;
    Heap memory, brief; /* the second is freed after each operator */
    i64 *sizes;
    View *views; /* for each tensor */
    Call *last;
} Builder;

typedef struct OperatorKind {
    int least_inputs, most_inputs, least_outputs, most_outputs;
    void (*create)(Builder *b, Operator *op); /* may be NULL */
    void (*reshape)(Builder *b, const Operator *op);
} OperatorKind;

/* builder.h */
static _Noreturn void malformed(Builder *b, const char *problem);
static _Noreturn void misfit(Builder *b, const char *problem); /* of these sizes */
static inline void require(Builder *b, int condition, const char *problem) {
    if (!condition) malformed(b, problem);
}
static inline void require_sizes(Builder *b, int condition, const char *problem) {
    if (!condition) misfit(b, problem);
}
static void *allocate(Builder *b, Heap *heap, i64 bytes); /* aligned; not cleared */
static void *zeros(Builder *b, Heap *heap, i64 count, i64 item_bytes);
static void free_heap(const dlg_host *host, Heap *heap);
static i64 times(Builder *b, i64 a, i64 c); /* of sizes, refused past MAX_BYTES */
static i64 size_at(Builder *b, i64 index);
static const void *blob_of(Builder *b, i64 index, i64 bytes);

static View declared(Builder *b, const Tensor *tensor);
static View operand(Builder *b, i64 index);
static View float_operand(Builder *b, i64 index);
static View result_type(Builder *b, i64 index);
static void give(Builder *b, i64 index, View result); /* checks it against the declared type */
static int checked_axis(Builder *b, i64 axis, View x);

static View fresh(Builder *b, int type, View shape, Order order);
static View scalar(Builder *b, const float *value);
static View dense(Builder *b, View x, Order order);
static View reshaped(Builder *b, View x, View shape);
static View as_rows(Builder *b, View x, View shape); /* with a dense last axis */
static View broadcast(Builder *b, View x, View shape);
static View copy_into(Builder *b, View source, View target);

/* A call is begun, given its arguments and links, and then added. Work that feeds it must be added before it is. */
static Call *begin(Builder *b, const Kernel *kernel);
static void bind(Builder *b, Call *call, void **field, View view);
static void add_call(Builder *b, Call *call, i64 tasks);
/* For a call whose tasks are each a `block` of `items`, where an item is worth `cost` elements. */
static void add_split(Builder *b, Call *call, i64 *block, i64 items, double cost, i64 multiple);
static i64 pieces(Builder *b, double work);
static i64 threads_for(Builder *b, double work);

/* Cuts a result into `down` by `across` tasks. */
typedef struct {
    i64 size, unit; /* cuts fall on multiples of the unit */
    double repeated; /* what a task does again for each step along the other axis, in steps along this one */
} Axis;
static void cut(Axis rows, Axis columns, i64 batches, i64 most_rows, i64 threads, i64 *down, i64 *across);

/* views.h */
#define SHAPE(...) ((View){.rank = sizeof((i64[]){__VA_ARGS__}) / sizeof(i64), .size = {__VA_ARGS__}})
static inline int is_code(int type) { return type == TYPE_int8 || type == TYPE_uint8; }
static inline int is_float(int type) { return type == TYPE_float32 || is_half(type); }
static inline int is_tuned(int type) { return type <= TYPE_bfloat16; } /* the vector kernels know only these */
static inline i64 element_bytes(i64 type) {
    return is_tuned((int)type) ? type_bytes(type) : type >= TYPE_uint64 ? 8 : type == TYPE_uint32 ? 4 : 2;
}
static i64 span(View x, int first, int end); /* the product of those axes' sizes */
static inline i64 count_of(View x) { return span(x, 0, x.rank); }
static int same_shape(View a, View c);
static View resized(View x, int axis, i64 size);
static View appended(View x, i64 size); /* x has fewer than MAX_RANK axes */
static View leading(View x, int rank);
static View with_dense_strides(View x, Order order);
static Order order_of(View x);
static Order moved_last(Order order, int rank, unsigned axes); /* one bit for each axis */
static int is_dense(View x, Order order);
static View permuted(View x, Order order);
static View sliced(View x, int axis, i64 start, i64 size, i64 step);
static int try_reshape(View x, View shape, View *result);
/* The same walk over several views of one shape, in as few axes as possible, and at least one. */
static void coalesce(View *views, int count);
static View joint_shape(Builder *b, View a, View c);
static unsigned axes_in(Builder *b, dlg_vector listed, View x, Order *order); /* distinct; `order` may be NULL */

/* schedule.h */
typedef struct Schedule Schedule;
static Schedule *finish(Builder *b, size_t *workspace_bytes);
static int run_schedule(const Program *program, const Schedule *schedule, const dlg_call *call);
static void run_now(Builder *b, const Kernel *kernel, const void *args, i64 tasks);
