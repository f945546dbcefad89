/* The engine runs a list of kernel calls that the Python planner wrote. It knows nothing of Python. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef int64_t i64;
enum { MAX_RANK = 8, MAX_WORDS = 64, MAX_ISAS = 4 };

/* Each kernel's arguments, listed once: Pointer, Integer, Float, or Array of MAX_RANK integers.
 * The planner fills them by name. Strides count elements unless they are called bytes. A result is cut into tasks
 * `down` its rows and `across` its columns. */
#define GEOMETRY(I)                                                                                           \
    I(in_height) I(in_width) I(out_height) I(out_width) I(channels) I(window_height) I(window_width)          \
    I(stride_y) I(stride_x) I(dilation_y) I(dilation_x) I(top) I(left)
/* A float result gets its residual, is clamped, then activated. For codes, low and high have the zero point off. */
#define EPILOGUE(P, I, F) P(out) P(residual) I(out_type) I(out_zero) F(low) F(high) I(activation)

#define GEMM_ARGS(P, I, F, A)                                                                                 \
    P(x) P(weight) P(bias) P(scale) P(weight_zero) P(initial) P(sums) P(column_factor) P(row_scale)           \
    P(row_zero) I(rows) I(columns) I(depth) I(x_stride) I(out_stride) I(down) I(across) I(row_unit) I(layers) \
    I(x_batch) I(weight_batch_bytes) I(column_batch) I(out_batch) I(x_type) I(x_zero) I(per_row) I(bits)      \
    I(group) I(gathers) GEOMETRY(I) EPILOGUE(P, I, F)
#define WINOGRAD_ARGS(P, I, F, A)                                                                             \
    P(x) P(weight) P(original) P(bias) P(scale) P(initial) I(images) I(columns) I(tile) I(down) I(across)     \
    I(x_type) I(x_zero) GEOMETRY(I) EPILOGUE(P, I, F)
#define WINDOW_ARGS(P, I, F, A)                                                                               \
    P(x) P(weight) P(bias) P(scale) P(initial) P(divisors) I(down) I(across) I(x_type) I(x_zero) GEOMETRY(I)  \
    EPILOGUE(P, I, F) I(ring) I(refill) I(ring_zero) P(first_weight) P(first_bias) P(first_scale)             \
    P(first_initial) P(first_sums) I(first_depth) F(first_low) F(first_high) I(first_activation) I(group)
#define MAP_ARGS(P, I, F, A)                                                                                  \
    P(out) P(a) P(b) P(c) I(op) I(rank) I(count) I(block) A(shape) A(a_strides) A(b_strides) A(c_strides)     \
    I(a_type) I(b_type) I(c_type) I(out_type) F(a_scale) F(b_scale) F(c_scale) F(out_inverse) I(a_zero)       \
    I(b_zero) I(c_zero) I(out_zero) F(low) F(high) F(alpha) F(beta) F(gamma) I(size) I(wraps) I(step)
#define COPY_ARGS(P, I, F, A) P(out) P(x) I(item_bytes) I(rank) I(count) I(block) A(shape) A(x_strides) A(out_strides)
#define TABLE_ARGS(P, I, F, A) P(out) P(x) P(table) I(count) I(block)
#define INDEXED_ARGS(P, I, F, A)                                                                              \
    P(out) P(x) P(indices) P(scale) P(zero) I(outer) I(size) I(count) I(inner) I(block) I(wraps) I(bits)  \
    I(group) I(taps)
#define ROWS_ARGS(P, I, F, A)                                                                                 \
    P(out) P(x) P(weight) P(bias) P(scale) P(zero) I(rows) I(size) I(inner) I(block) I(op) F(eps)       \
    I(qmin) I(qmax) I(symmetric)
#define ATTENTION_ARGS(P, I, F, A)                                                                            \
    P(out) P(query) P(key) P(value) P(mask) I(heads) I(queries) I(keys) I(width) I(value_width) I(block)      \
    A(query_strides) A(key_strides) A(value_strides) A(mask_strides) I(mask_type) I(causal) F(scale)
#define PACK_ARGS(P, I, F, A) P(out) P(sums) P(own) P(x) P(matrix) I(columns) I(channels) I(taps) I(flip) I(side)

#define ARGUMENT_LISTS(X)                                                                                     \
    X(gemm, GEMM_ARGS) X(winograd, WINOGRAD_ARGS) X(window, WINDOW_ARGS) X(map, MAP_ARGS) X(copy, COPY_ARGS)  \
    X(table, TABLE_ARGS) X(indexed, INDEXED_ARGS) X(rows, ROWS_ARGS) X(attention, ATTENTION_ARGS)  \
    X(pack, PACK_ARGS)
#define KERNELS(X)                                                                                            \
    X(f32_gemm, gemm) X(qs8_gemm, gemm) X(weight_only_gemm, gemm) X(qs4_gemm, gemm)                           \
    X(f32_winograd, winograd) X(qs8_winograd, winograd) X(depthwise, window) X(max_pool, window)              \
    X(avg_pool, window) X(f32_map, map) X(i64_map, map) X(copy, copy) X(lookup, table) X(take, indexed)       \
    X(put, indexed) X(take_quantized, indexed) X(blend, indexed) X(reduce, rows) X(softmax, rows)             \
    X(normalize, rows) X(quantize_rows, rows) X(attention, attention) X(pack_codes, pack)                     \
    X(pack_f32_winograd, pack) X(pack_qs8_winograd, pack) X(pack_floats, pack) X(qs8_depthwise, window)

#define TYPES(X) X(float32) X(int8) X(uint8) X(bool) X(int32) X(int64)
#define UNARY_OPS(X)                                                                                          \
    X(copy) X(clamp) X(sigmoid) X(silu) X(hardsigmoid) X(hardswish) X(gelu) X(gelu_tanh) X(tanh) X(erf)       \
    X(exp) X(log) X(sqrt) X(rsqrt) X(reciprocal) X(sin) X(cos) X(floor) X(ceil) X(round) X(trunc) X(abs)      \
    X(neg) X(leaky_relu) X(elu) X(expm1) X(log1p)
#define OTHER_OPS(X)                                                                                          \
    X(add) X(sub) X(mul) X(div) X(maximum) X(minimum) X(pow) X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(where)     \
    X(and) X(or) X(xor) X(not) X(index) X(mean)

#define TYPE_CONSTANT(name) TYPE_##name,
#define OP_CONSTANT(name) OP_##name,
enum { TYPES(TYPE_CONSTANT) };
enum { UNARY_OPS(OP_CONSTANT) OTHER_OPS(OP_CONSTANT) };

#define POINTER_FIELD(name) void *name;
#define INTEGER_FIELD(name) i64 name;
#define FLOAT_FIELD(name) double name;
#define ARRAY_FIELD(name) i64 name[MAX_RANK];
#define DECLARE_ARGS(name, LIST)                                                                              \
    typedef struct { LIST(POINTER_FIELD, INTEGER_FIELD, FLOAT_FIELD, ARRAY_FIELD) } name##_args;              \
    _Static_assert(sizeof(name##_args) <= 8 * MAX_WORDS && sizeof(void *) == 8, "arguments are 64-bit words");
ARGUMENT_LISTS(DECLARE_ARGS)

/* The first index out of range that a run met. */
typedef struct { atomic_int raised; i64 index, size, call; } Fault;
typedef struct { char *scratch; Fault *fault; } Worker;

/* A kernel does one task of its call. Each output element belongs to one task, and its arithmetic does not
 * depend on how the call was cut, so results are the same on any number of threads. */
typedef void (*Kernel)(const void *args, i64 task, const Worker *worker);

typedef struct {
    const char *name;
    int lanes, panel, tile_rows, code_tile_rows;
    const char *codes; /* how qs8_gemm takes activations: "paired", "unsigned" or "signed" */
    const Kernel *kernels;
    double (*peak)(int codes, i64 rounds); /* a register-only loop; returns its number of operations */
} Isa;

/* The ISAs that this CPU has, best first. Returns their number. */
int available_isas(const Isa **found);
/* JSON: the kernels' argument lists, and the names of types and ops. */
const char *engine_layout(void);

typedef struct Pool Pool;
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);
/* Runs tasks 0 to count - 1 and returns when all are done. Thread t's scratch is t * scratch_bytes further on. */
void pool_run(Pool *pool, Kernel kernel, const void *args, i64 count, Worker first, i64 scratch_bytes);

/* `code` holds, for each call: kernel, tasks, the number of words, a mask of those that are pointers, the words.
 * A pointer is base << 40 | offset. Bases below `moving` change with each run: null, the arena, inputs, outputs. */
typedef struct { const Isa *isa; const i64 *code; i64 words, moving, scratch_bytes; char *const *constants; } Code;

/* Stops at the first fault. `pool` may be NULL; so may `stamps`, which gets the time at which each call ended. */
void engine_run(const Code *code, char *const *bases, Pool *pool, Worker worker, i64 *stamps);
