/* The kernels, their arguments, and the table of them that each instruction set has. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "operators_generated.h"

typedef int64_t i64;
_Static_assert(sizeof(void *) == 8, "sizes are i64 throughout");
enum { MAX_RANK = 8, MAX_ISAS = 8 };

#define SMALL static inline __attribute__((always_inline, unused))
SMALL i64 min(i64 a, i64 b) { return a < b ? a : b; }
SMALL i64 max(i64 a, i64 b) { return a > b ? a : b; }
SMALL i64 blocks(i64 n, i64 size) { return (n + size - 1) / size; }
SMALL i64 round_up(i64 n, i64 size) { return blocks(n, size) * size; }

SMALL int is_half(i64 type) { return type == TYPE_float16 || type == TYPE_bfloat16; }
SMALL i64 type_bytes(i64 type) {
    return type == TYPE_int64 ? 8 : type == TYPE_float32 || type == TYPE_int32 ? 4 : is_half(type) ? 2 : 1;
}

enum { PAIRED_ROWS = 8 }; /* see kernels/paired_floats.h */
enum { GROUP_CHUNK = 32 }; /* see kernels/gemm_grouped.h */
SMALL i64 grouped_chunk_bytes(i64 panel, i64 bits) { return panel * (2 + GROUP_CHUNK * bits / 8); }

/* Part i of `size` things, cut into `parts` as evenly as whole units allow. */
typedef struct {
    i64 first, end;
} Part;

SMALL Part part_of(i64 i, i64 parts, i64 size, i64 unit) {
    if (parts == 1) return (Part){0, size};
    const i64 units = blocks(size, unit);
    return (Part){i * units / parts * unit, min((i + 1) * units / parts * unit, size)};
}

SMALL int is_empty(Part part) { return part.first >= part.end; }
SMALL Part common(Part a, Part b) { return (Part){max(a.first, b.first), min(a.end, b.end)}; }
SMALL Part joined(Part a, Part b) {
    return is_empty(a) ? b : is_empty(b) ? a : (Part){min(a.first, b.first), max(a.end, b.end)};
}

SMALL i64 largest_part(i64 parts, i64 size, i64 unit) { return min(blocks(blocks(size, unit), parts) * unit, size); }

/* Strides count elements unless they are called bytes. A result is cut into tasks `down` its rows and `across` its
 * columns, or into runs of `block`. The two groups below can be set whole, and read by their fields' own names. */
#define GROUP(Type, name, FIELDS) \
    union {                       \
        Type name;                \
        struct {                  \
            FIELDS                \
        };                        \
    }
#define GEOMETRY_FIELDS                                                                                          \
    i64 in_height, in_width, out_height, out_width, window_height, window_width, stride_y, stride_x, dilation_y, \
        dilation_x, top, left;
/* A float result gets its residual, is clamped, then activated. For codes, low and high have the zero point off. */
#define EPILOGUE_FIELDS                 \
    i64 out_type, out_zero, activation; \
    double low, high;
typedef struct {
    GEOMETRY_FIELDS
} Geometry;
typedef struct {
    EPILOGUE_FIELDS
} Epilogue;

typedef struct {
    void *x, *out, *residual, *row_scale, *row_zero;
    void *weight, *bias, *scale, *weight_zero, *initial, *sums, *column_factor;
    void *balance; /* each input's factor, if the panels are those of kernels/paired_floats.h */
    i64 rows, columns, depth, x_stride, out_stride, down, across, row_unit, layers;
    i64 x_batch, weight_batch_bytes, column_batch, out_batch;
    i64 x_type, weight_type, x_zero, per_row, bits, group, gathers, channels, rounds_operands;
    i64 doubled; /* see Strip */
    GROUP(Geometry, geometry, GEOMETRY_FIELDS);
    GROUP(Epilogue, epilogue, EPILOGUE_FIELDS);
} gemm_args;

typedef struct {
    void *x, *out, *residual, *weight, *original, *bias, *scale, *initial;
    i64 images, columns, channels, tile, side, down, across, x_type, x_zero, pairs, doubled;
    i64 skew_y, skew_x; /* at stride 2: whether the window starts in the second half of a joined pixel */
    GROUP(Geometry, geometry, GEOMETRY_FIELDS);
    GROUP(Epilogue, epilogue, EPILOGUE_FIELDS);
} winograd_args;

typedef struct {
    void *x, *out, *weight, *bias, *scale, *initial;
    i64 channels, group, down, across, x_type, x_zero, ring, refill, ring_zero;
    GROUP(Geometry, geometry, GEOMETRY_FIELDS);
    GROUP(Epilogue, epilogue, EPILOGUE_FIELDS);
    void *first_weight, *first_bias, *first_scale, *first_initial, *first_sums, *first_balance;
    i64 first_depth, first_activation;
    double first_low, first_high;
    i64 counts_padding, fixed_divisor, divisor;
} window_args;

typedef struct {
    void *out, *a, *b, *c;
    i64 op, rank, count, block, shape[MAX_RANK], a_strides[MAX_RANK], b_strides[MAX_RANK], c_strides[MAX_RANK];
    i64 a_type, b_type, c_type, out_type, a_zero, b_zero, c_zero, out_zero, size, wraps, step;
    double a_scale, b_scale, c_scale, out_inverse, low, high, alpha, beta, gamma;
} map_args;

typedef struct {
    void *out, *x;
    i64 item_bytes, rank, count, block, shape[MAX_RANK], x_strides[MAX_RANK], out_strides[MAX_RANK];
} copy_args;

typedef struct {
    void *out, *x, *table;
    i64 count, block;
} table_args;

typedef struct {
    void *out, *x, *indices, *scale;
    i64 outer, size, count, inner, block, wraps, taps;
} indexed_args;

typedef struct {
    void *out, *x, *weight, *bias, *scale, *zero;
    i64 rows, size, inner, block, op, qmin, qmax, symmetric;
    double eps;
} rows_args;

typedef struct {
    void *out, *query, *key, *value, *mask, *start, *end, *key_scale, *value_scale;
    i64 heads, group, queries, keys, width, value_width, block, parts, cache_type, mask_type, causal;
    i64 query_strides[3], key_strides[3], value_strides[3], mask_strides[3], start_strides[3], end_strides[3];
    i64 key_scale_strides[3], value_scale_strides[3];
    double scale;
} attention_args;

typedef struct {
    void *given[2], *h, *c, *y, *last_h, *last_c;
    const gemm_args *matrices, *projections; /* for each direction: a packed weight, with its columns and depth */
    i64 cell, sides, steps, batch, width, hidden, down, given_step, given_row, y_step, y_row;
} recur_args;

/* With `bits`, the table is codes. Their `scales` are for blocks of rows and groups of columns, or else end each row.
 */
typedef struct {
    void *out, *table, *indices, *edges, *weights;
    const void *scales;
    const int32_t *zero_points; /* NULL if all are `zero_point` */
    i64 type, bits, rows, row_bytes, width, scale_type, zero_point, block_rows, groups;
    i64 bags, block, mode, index_type, padded, padding;
    i64 count; /* of the indices, if those past the last bag are checked too; else 0 */
} bags_args;

typedef struct {
    void *out, *sums, *own, *x, *matrix, *scale;
    i64 columns, channels, taps, flip, side, pairs;
} pack_args;

/* Name, arguments, and the function beside the kernel that says how much scratch a task needs. */
#define KERNELS(X)                                  \
    X(f32_gemm, gemm, f32_gemm_scratch)             \
    X(qs8_gemm, gemm, qs8_gemm_scratch)             \
    X(qs4_gemm, gemm, qs4_gemm_scratch)             \
    X(weight_only_gemm, gemm, weight_only_scratch)  \
    X(f32_winograd, winograd, winograd_scratch)     \
    X(qs8_winograd, winograd, winograd_scratch)     \
    X(depthwise, window, depthwise_scratch)         \
    X(qs8_depthwise, window, qs8_depthwise_scratch) \
    X(max_pool, window, no_scratch)                 \
    X(avg_pool, window, no_scratch)                 \
    X(f32_map, map, no_scratch)                     \
    X(i64_map, map, no_scratch)                     \
    X(copy, copy, no_scratch)                       \
    X(lookup, table, no_scratch)                    \
    X(take, indexed, no_scratch)                    \
    X(put, indexed, no_scratch)                     \
    X(blend, indexed, no_scratch)                   \
    X(reduce, rows, no_scratch)                     \
    X(softmax, rows, no_scratch)                    \
    X(normalize, rows, no_scratch)                  \
    X(quantize_rows, rows, no_scratch)              \
    X(attention, attention, attention_scratch)      \
    X(attend_few, attention, attend_few_scratch)    \
    X(join_parts, rows, no_scratch)                 \
    X(rotate, map, no_scratch)                      \
    X(grouped_gemm, gemm, grouped_gemm_scratch)     \
    X(recur, recur, recur_scratch)                  \
    X(pool_bags, bags, pool_bags_scratch)           \
    X(pack_rows, bags, no_scratch)                  \
    X(pack_codes, pack, pack_bytes_scratch)         \
    X(pack_qs8_winograd, pack, pack_bytes_scratch)  \
    X(pack_floats, pack, pack_floats_scratch)       \
    X(pack_f32_winograd, pack, pack_floats_scratch) \
    X(few_winograd, winograd, few_winograd_scratch) \
    X(pack_few_winograd, pack, no_scratch)          \
    X(pack_paired, pack, pack_floats_scratch)       \
    X(pack_bfloats, pack, pack_floats_scratch)      \
    X(qs8_windows, gemm, qs8_windows_scratch)

/* The first index out of range that a run met. */
typedef struct {
    atomic_int raised;
    i64 index, size;
} Fault;

typedef struct {
    char *scratch;
    Fault *fault;
} Worker;

/* The index, counted from the start; or -1, with the fault recorded. */
SMALL i64 checked(i64 index, i64 size, i64 wraps, const Worker *worker) {
    const i64 from_start = wraps && index < 0 ? index + size : index;
    if (from_start >= 0 && from_start < size) return from_start;
    if (!atomic_exchange(&worker->fault->raised, 1)) worker->fault->index = index, worker->fault->size = size;
    return -1;
}

#define FOR_BLOCK(i, args, total) for (i64 i = task * (args)->block; i < min((task + 1) * (args)->block, total); i++)

/* A kernel does one task of its call. Each output element belongs to one task, and its arithmetic does not
 * depend on how the call was cut, so results are the same on any number of threads. */
typedef struct {
    const char *name;
    size_t args_bytes;
    void (*run)(const void *args, i64 task, const Worker *worker);
    i64 (*scratch_bytes)(const void *args); /* may be NULL */
} Kernel;

#define KERNEL_FIELD(name, list, scratch) Kernel name;
typedef struct {
    const char *name;
    int spare_adders; /* whether trading a multiply for two additions pays even where the instructions do not need it */
    int lanes, panel, tile_rows, code_tile_rows;
    int slice, query_run; /* see kernels/ring.h and kernels/attention.h */
    enum { PAIRED_CODES, UNSIGNED_DOTS, SIGNED_DOTS } codes; /* how qs8_gemm takes activations */
    int reads_windows; /* whether it has qs8_windows */
    i64 (*staged_bytes)(i64 depth);
    double (*peak)(int codes, i64 rounds); /* a register-only loop; returns its number of operations */
    KERNELS(KERNEL_FIELD)
} Isa;

/* The best that this CPU has, up to the one that the environment names; NULL if it names none of them. */
#define ISA_VARIABLE "DELEGATE_XNNPACK_ISA"
const Isa *xnnpack_like_choose(void);
int xnnpack_like_has_bfloat_products(const Isa *isa);
