/* What linear layers and convolutions share: their weights, packed forms of those, and the call to a matrix kernel. */
#pragma once
#include "operators.h"

/* Floats, or codes with a scale and a zero point for each block. Unused axes have size 1. Two are compared bytewise. */
typedef struct {
    const void *data;
    const void *scales;
    const int32_t *zero_points; /* NULL if all are `zero_point` */
    i64 type, scale_type, nibbles, zero_point, size[4], blocks[4];
} Weight;

/* weights.h */
static Weight read_weight(Builder *b, dlg_table table, int rank);
static inline i64 row_length(const Weight *w) { return w->size[1] * w->size[2] * w->size[3]; }
static inline i64 scale_count(const Weight *w) { return w->blocks[0] * w->blocks[1] * w->blocks[2] * w->blocks[3]; }
static inline i64 zero_point_at(const Weight *w, i64 block) {
    return w->zero_points ? w->zero_points[block] : w->zero_point;
}
static float real_at(const void *floats, i64 index, i64 type);
static inline float scale_at(const Weight *w, i64 block) { return real_at(w->scales, block, w->scale_type); }
static inline i64 signed_shift(i64 type) { return type == TYPE_int8 ? 0 : -128; } /* makes codes and zero points int8 */
static inline int code_at(const Weight *w, i64 index) {
    const uint8_t *data = w->data;
    const int bits = w->nibbles ? 4 : 8, sign = (w->type == TYPE_int8) << (bits - 1);
    return ((w->nibbles ? data[index / 2] >> index % 2 * 4 & 15 : data[index]) ^ sign) - sign;
}
static int all_zero_points_are(const Weight *w, i64 value);
static void dequantize_row(const Weight *w, i64 row, float *to);
/* Every element, as a float or as a byte. The memory may be brief. */
static const float *reals_of(Builder *b, const Weight *w);
static const void *codes_of(Builder *b, const Weight *w);

/* A form of a weight is packed once in a model, whatever the method or the shape. */
typedef struct {
    enum {
        FLOAT_PANELS,
        CODE_PANELS,
        GROUP_PANELS,
        CHUNK_PANELS,
        DEPTHWISE_FLOATS,
        DEPTHWISE_CODES,
        DEPTHWISE_DOTS,
        TRANSFORMED,
        PAIRED_PANELS,
        BFLOAT_PANELS,
        RUN_PANELS
    } layout;
    int32_t details[7];
} Form;

struct Packed {
    Packed *next;
    Weight source;
    Form form;
    void *weight, *scale, *zero, *balance;
    void *sums; /* of each column's codes, or of its real weights */
    void *own; /* each column's term in the inner-product identity, negated; zeros on ISAs that do not pair */
};

typedef struct Layer Layer;
static const Packed *packed(Builder *b, const Layer *layer, Form form,
                            void (*pack)(Builder *b, const Layer *layer, Packed *result));
static void *lasting(Builder *b, i64 count, i64 item_bytes); /* for as long as the model; not cleared */

struct Layer {
    Weight weight;
    i64 columns, groups, x_type, x_zero;
    const float *bias, *multipliers; /* with the second, sums are exact integers */
    const float *input_sizes, *column_sizes; /* if it is for kernels/paired_floats.h */
    int rounds_operands; /* if it is for kernels/bfloat_products.h */
    Epilogue epilogue;
};

/* gemm.h */
static Layer read_layer(Builder *b, dlg_table table, int rank, i64 groups, int transposed);
static void *column_vector(Builder *b, const Layer *layer, const void *words); /* each group's padded to whole panels */
/* x's zero point, once it is of the type that dot products take. */
static i64 staged_zero(Builder *b, const Layer *layer);
static const void *filters_of(Builder *b, const Layer *layer, int codes); /* as bytes, 16-bit floats, or else float32 */
static inline i64 panel_type(const Layer *layer) {
    return is_half(layer->weight.type) ? layer->weight.type : TYPE_float32;
}
static inline int panel_layout(const Layer *layer) {
    return layer->multipliers       ? CODE_PANELS
           : layer->rounds_operands ? BFLOAT_PANELS
           : layer->input_sizes     ? PAIRED_PANELS
                                    : FLOAT_PANELS;
}
/* These pack [group][column][channel][tap] for f32_gemm and qs8_gemm. */
static void pack_panels(Builder *b, const Layer *layer, const void *filters, i64 channels, i64 taps, Packed *result);
static i64 doubled_vectors(const Isa *isa, const Layer *layer);
static void double_panel(const Isa *isa, void *panel, i64 steps);
/* A kernel with its constants and its epilogue, which no shape changes. */
typedef struct {
    const Kernel *kernel;
    gemm_args args;
} Product;
static Product dense_product(Builder *b, const Layer *layer, const Packed *panels, i64 depth);
static Call *begin_product(Builder *b, const Product *product);
static void add_product(Builder *b, Call *call, i64 rows, i64 columns, i64 depth, i64 batches);

/* conv.h, windows.h, depthwise.h and winograd.h */
enum { DIRECT, METHOD_COUNT = 6 }; /* the rest are Winograd's */
typedef struct {
    Layer layer;
    Window window;
    unsigned methods; /* one bit for each that may be chosen */
    /* Each method's constants, once it has been chosen. */
    Product direct;
    const Kernel *depthwise_kernel;
    window_args depthwise;
    winograd_args winograd[METHOD_COUNT - 1];
} Conv;

static int create_windows(Builder *b, Conv *conv); /* makes `direct`, or returns 0 */
static void add_windows(Builder *b, const Conv *conv, View x, View out);
static int create_depthwise(Builder *b, Conv *conv); /* returns 0 if it does not take the convolution */
static void add_depthwise(Builder *b, const Conv *conv, View x, View out);
static unsigned possible_methods(Builder *b, const Conv *conv, dlg_vector allowed);
static int choose_method(Builder *b, const Conv *conv, View x, View out);
static View add_winograd(Builder *b, Conv *conv, int method, View x, const View *residual, View out);

/* groups.h: weights that stay in 4 or 8 bits */
static Product grouped_product(Builder *b, const Layer *layer, i64 bits, int dynamic);
static Product chunked_product(Builder *b, const Layer *layer, i64 bits);
