/* Written by `make generate` from operands.fbs, operators.fbs, plain.fbs, special_layers.fbs. */
#pragma once
#include <math.h>

#include "delegate_backend.h"

enum {
    TYPE_float32 = 0,
    TYPE_int8 = 1,
    TYPE_uint8 = 2,
    TYPE_bool = 3,
    TYPE_int32 = 4,
    TYPE_int64 = 5,
    TYPE_float16 = 6,
    TYPE_bfloat16 = 7,
    TYPE_int16 = 8,
    TYPE_uint16 = 9,
    TYPE_uint32 = 10,
    TYPE_uint64 = 11,
    TYPE_float64 = 12,
    TYPE_COUNT
};
enum {
    OP_copy = 0,
    OP_clamp = 1,
    OP_sigmoid = 2,
    OP_silu = 3,
    OP_hardsigmoid = 4,
    OP_hardswish = 5,
    OP_gelu = 6,
    OP_gelu_tanh = 7,
    OP_tanh = 8,
    OP_erf = 9,
    OP_exp = 10,
    OP_log = 11,
    OP_sqrt = 12,
    OP_rsqrt = 13,
    OP_reciprocal = 14,
    OP_sin = 15,
    OP_cos = 16,
    OP_floor = 17,
    OP_ceil = 18,
    OP_round = 19,
    OP_trunc = 20,
    OP_abs = 21,
    OP_neg = 22,
    OP_leaky_relu = 23,
    OP_elu = 24,
    OP_expm1 = 25,
    OP_log1p = 26,
    OP_not = 27,
    OP_add = 28,
    OP_sub = 29,
    OP_mul = 30,
    OP_div = 31,
    OP_maximum = 32,
    OP_minimum = 33,
    OP_pow = 34,
    OP_eq = 35,
    OP_ne = 36,
    OP_lt = 37,
    OP_le = 38,
    OP_gt = 39,
    OP_ge = 40,
    OP_and = 41,
    OP_or = 42,
    OP_xor = 43,
    OP_index = 44,
    OP_where = 45,
    OP_mean = 46,
    OP_COUNT
};
enum {
    Arithmetic_number = 0,
    Arithmetic_dimension = 1,
    Arithmetic_add = 2,
    Arithmetic_mul = 3,
    Arithmetic_floordiv = 4,
    Arithmetic_mod = 5,
    Arithmetic_min = 6,
    Arithmetic_max = 7,
    Arithmetic_eq = 8,
    Arithmetic_le = 9,
    Arithmetic_COUNT
};
enum {
    Sampling_nearest = 0,
    Sampling_nearest_exact = 1,
    Sampling_linear = 2,
    Sampling_cubic = 3,
    Sampling_average = 4,
    Sampling_reflect = 5,
    Sampling_edge = 6,
    Sampling_wrap = 7,
    Sampling_COUNT
};
enum {
    Product_floats = 0,
    Product_codes = 1,
    Product_weight_only = 2,
    Product_dynamic_codes = 3,
    Product_dynamic_nibbles = 4,
    Product_grouped = 5,
    Product_COUNT
};
enum {
    Kind_Reshape = 1,
    Kind_Permute = 2,
    Kind_Expand = 3,
    Kind_Slice = 4,
    Kind_Concat = 5,
    Kind_Pad = 6,
    Kind_Update = 7,
    Kind_Count = 8,
    Kind_Map = 9,
    Kind_Lookup = 10,
    Kind_Take = 11,
    Kind_Put = 12,
    Kind_Gather = 13,
    Kind_Embedding = 14,
    Kind_Resample = 15,
    Kind_Linear = 16,
    Kind_MatMul = 17,
    Kind_Conv = 18,
    Kind_ConvTranspose = 19,
    Kind_Pool = 20,
    Kind_Reduce = 21,
    Kind_Softmax = 22,
    Kind_Normalize = 23,
    Kind_ChooseScales = 24,
    Kind_Attention = 25,
    Kind_GroupedAttention = 26,
    Kind_Rotate = 27,
    Kind_Recurrent = 28,
    Kind_Bags = 29,
    Kind_Experts = 30,
    Kind_Apply = 31,
    Kind_Fold = 32,
    Kind_Sort = 33,
    Kind_Search = 34,
    Kind_Repeat = 35,
    Kind_Scatter = 36,
    Kind_Check = 37,
    Kind_Unfold = 38,
    Kind_Bitcast = 39,
    Kind_Blend = 40,
    Kind_Convolve = 41,
    Kind_Multiply = 42,
    Kind_Fft = 43,
    Kind_Random = 44,
    Kind_COUNT
};
enum {
    Function_copy = 0,
    Function_abs = 1,
    Function_neg = 2,
    Function_not = 3,
    Function_clamp = 4,
    Function_leaky_relu = 5,
    Function_elu = 6,
    Function_sigmoid = 7,
    Function_silu = 8,
    Function_hardsigmoid = 9,
    Function_hardswish = 10,
    Function_gelu = 11,
    Function_gelu_tanh = 12,
    Function_erf = 13,
    Function_erfc = 14,
    Function_erfinv = 15,
    Function_lgamma = 16,
    Function_exp = 17,
    Function_exp2 = 18,
    Function_expm1 = 19,
    Function_log = 20,
    Function_log2 = 21,
    Function_log10 = 22,
    Function_log1p = 23,
    Function_sqrt = 24,
    Function_rsqrt = 25,
    Function_reciprocal = 26,
    Function_sin = 27,
    Function_cos = 28,
    Function_tan = 29,
    Function_asin = 30,
    Function_acos = 31,
    Function_atan = 32,
    Function_sinh = 33,
    Function_cosh = 34,
    Function_tanh = 35,
    Function_asinh = 36,
    Function_acosh = 37,
    Function_atanh = 38,
    Function_floor = 39,
    Function_ceil = 40,
    Function_round = 41,
    Function_trunc = 42,
    Function_mantissa = 43,
    Function_exponent = 44,
    Function_add = 45,
    Function_sub = 46,
    Function_mul = 47,
    Function_div = 48,
    Function_maximum = 49,
    Function_minimum = 50,
    Function_pow = 51,
    Function_floor_divide = 52,
    Function_trunc_divide = 53,
    Function_remainder = 54,
    Function_fmod = 55,
    Function_atan2 = 56,
    Function_hypot = 57,
    Function_copysign = 58,
    Function_logaddexp = 59,
    Function_shift_left = 60,
    Function_shift_right = 61,
    Function_gcd = 62,
    Function_and = 63,
    Function_or = 64,
    Function_xor = 65,
    Function_eq = 66,
    Function_ne = 67,
    Function_lt = 68,
    Function_le = 69,
    Function_gt = 70,
    Function_ge = 71,
    Function_where = 72,
    Function_fma = 73,
    Function_COUNT
};
enum {
    Span_whole = 0,
    Span_running = 1,
    Span_sliding = 2,
    Span_adaptive = 3,
    Span_COUNT
};
enum {
    Cell_lstm = 0,
    Cell_gru = 1,
    Cell_tanh = 2,
    Cell_relu = 3,
    Cell_COUNT
};
enum {
    TableJob_pool = 0,
    TableJob_pack = 1,
    TableJob_unpack = 2,
    TableJob_COUNT
};

static inline int64_t Size_function(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline int64_t Size_left(dlg_table t) { return dlg_field_int(t, 1, 8, 0); }
static inline int64_t Size_right(dlg_table t) { return dlg_field_int(t, 2, 8, 0); }
static inline const char *Size_name(dlg_table t) { return dlg_field_string(t, 3); }

static inline int64_t Tensor_type(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Tensor_shape(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline int64_t Tensor_blob(dlg_table t) { return dlg_field_int(t, 2, 4, -1); }

static inline int64_t Weight_type(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Weight_shape(dlg_table t) { return dlg_field_vector(t, 1, 8); }
static inline int64_t Weight_blob(dlg_table t) { return dlg_field_uint(t, 2, 4, 0); }
static inline int64_t Weight_nibbles(dlg_table t) { return dlg_field_uint(t, 3, 1, 0); }
static inline dlg_vector Weight_blocks(dlg_table t) { return dlg_field_vector(t, 4, 8); }
static inline int64_t Weight_scales(dlg_table t) { return dlg_field_uint(t, 5, 4, 0); }
static inline int64_t Weight_zero_points(dlg_table t) { return dlg_field_int(t, 6, 4, -1); }
static inline int64_t Weight_zero_point(dlg_table t) { return dlg_field_int(t, 7, 4, 0); }
static inline int64_t Weight_half_scales(dlg_table t) { return dlg_field_uint(t, 8, 1, 0); }

static inline dlg_table Layer_weight(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Layer_bias(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }
static inline int64_t Layer_multipliers(dlg_table t) { return dlg_field_int(t, 2, 4, -1); }
static inline int64_t Layer_x_zero_point(dlg_table t) { return dlg_field_int(t, 3, 4, 0); }
static inline int64_t Layer_out_zero_point(dlg_table t) { return dlg_field_int(t, 4, 4, 0); }
static inline double Layer_low(dlg_table t) { return dlg_field_real(t, 5, 8, -INFINITY); }
static inline double Layer_high(dlg_table t) { return dlg_field_real(t, 6, 8, INFINITY); }
static inline int64_t Layer_activation(dlg_table t) { return dlg_field_uint(t, 7, 1, 0); }
static inline int64_t Layer_input_sizes(dlg_table t) { return dlg_field_int(t, 8, 4, -1); }
static inline int64_t Layer_column_sizes(dlg_table t) { return dlg_field_int(t, 9, 4, -1); }
static inline int64_t Layer_rounds_operands(dlg_table t) { return dlg_field_uint(t, 10, 1, 0); }

static inline dlg_vector Window_size(dlg_table t) { return dlg_field_vector(t, 0, 8); }
static inline dlg_vector Window_stride(dlg_table t) { return dlg_field_vector(t, 1, 8); }
static inline dlg_vector Window_dilation(dlg_table t) { return dlg_field_vector(t, 2, 8); }
static inline dlg_vector Window_before(dlg_table t) { return dlg_field_vector(t, 3, 8); }
static inline dlg_vector Window_after(dlg_table t) { return dlg_field_vector(t, 4, 8); }


static inline dlg_vector Permute_axes(dlg_table t) { return dlg_field_vector(t, 0, 4); }


static inline int64_t Slice_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Slice_start(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }
static inline int64_t Slice_step(dlg_table t) { return dlg_field_int(t, 2, 8, 0); }

static inline int64_t Concat_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }

static inline dlg_vector Pad_before(dlg_table t) { return dlg_field_vector(t, 0, 4); }

static inline int64_t Update_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Update_start(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }
static inline int64_t Update_step(dlg_table t) { return dlg_field_int(t, 2, 8, 0); }

static inline int64_t Count_first(dlg_table t) { return dlg_field_uint(t, 0, 4, 0); }

static inline int64_t Map_op(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline int64_t Map_integers(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }
static inline dlg_vector Map_scales(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Map_zero_points(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline double Map_inverse(dlg_table t) { return dlg_field_real(t, 4, 4, 1.0); }
static inline int64_t Map_zero_point(dlg_table t) { return dlg_field_int(t, 5, 4, 0); }
static inline double Map_low(dlg_table t) { return dlg_field_real(t, 6, 8, -INFINITY); }
static inline double Map_high(dlg_table t) { return dlg_field_real(t, 7, 8, INFINITY); }
static inline dlg_vector Map_parameters(dlg_table t) { return dlg_field_vector(t, 8, 8); }
static inline dlg_vector Map_order(dlg_table t) { return dlg_field_vector(t, 9, 4); }
static inline int64_t Map_size(dlg_table t) { return dlg_field_uint(t, 10, 4, 0); }
static inline int64_t Map_step(dlg_table t) { return dlg_field_uint(t, 11, 4, 0); }

static inline dlg_vector Lookup_entries(dlg_table t) { return dlg_field_vector(t, 0, 1); }

static inline int64_t Take_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Take_wraps(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }

static inline int64_t Put_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Put_wraps(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }

static inline int64_t Gather_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }

static inline dlg_table Embedding_weight(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Embedding_wraps(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }

static inline int64_t Resample_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Resample_sampling(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }
static inline double Resample_ratio(dlg_table t) { return dlg_field_real(t, 2, 4, -1.0); }
static inline int64_t Resample_align_corners(dlg_table t) { return dlg_field_uint(t, 3, 1, 0); }
static inline int64_t Resample_before(dlg_table t) { return dlg_field_uint(t, 4, 4, 0); }

static inline dlg_table Linear_layer(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Linear_product(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }
static inline int64_t Linear_bits(dlg_table t) { return dlg_field_int(t, 2, 4, 0); }


static inline dlg_table Conv_layer(dlg_table t) { return dlg_field_table(t, 0); }
static inline dlg_table Conv_window(dlg_table t) { return dlg_field_table(t, 1); }
static inline int64_t Conv_groups(dlg_table t) { return dlg_field_int(t, 2, 8, 0); }
static inline dlg_vector Conv_tiles(dlg_table t) { return dlg_field_vector(t, 3, 4); }

static inline dlg_table ConvTranspose_layer(dlg_table t) { return dlg_field_table(t, 0); }
static inline dlg_table ConvTranspose_window(dlg_table t) { return dlg_field_table(t, 1); }
static inline int64_t ConvTranspose_groups(dlg_table t) { return dlg_field_int(t, 2, 8, 0); }

static inline dlg_table Pool_window(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Pool_average(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }
static inline int64_t Pool_counts_padding(dlg_table t) { return dlg_field_uint(t, 2, 1, 0); }
static inline int64_t Pool_fixed_divisor(dlg_table t) { return dlg_field_uint(t, 3, 1, 0); }
static inline int64_t Pool_divisor(dlg_table t) { return dlg_field_int(t, 4, 8, 0); }

static inline int64_t Reduce_op(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Reduce_axes(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline int64_t Reduce_may_be_empty(dlg_table t) { return dlg_field_uint(t, 2, 1, 0); }

static inline int64_t Softmax_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }

static inline double Normalize_eps(dlg_table t) { return dlg_field_real(t, 0, 8, 0.0); }

static inline dlg_vector ChooseScales_axes(dlg_table t) { return dlg_field_vector(t, 0, 4); }
static inline int64_t ChooseScales_qmin(dlg_table t) { return dlg_field_int(t, 1, 4, 0); }
static inline int64_t ChooseScales_qmax(dlg_table t) { return dlg_field_int(t, 2, 4, 0); }
static inline double ChooseScales_eps(dlg_table t) { return dlg_field_real(t, 3, 8, 0.0); }
static inline int64_t ChooseScales_symmetric(dlg_table t) { return dlg_field_uint(t, 4, 1, 0); }

static inline double Attention_scale(dlg_table t) { return dlg_field_real(t, 0, 8, 0.0); }
static inline int64_t Attention_causal(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }

static inline double GroupedAttention_scale(dlg_table t) { return dlg_field_real(t, 0, 8, 0.0); }


static inline int64_t Operator_kind_type(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_table Operator_kind(dlg_table t) { return dlg_field_table(t, 1); }
static inline dlg_vector Operator_inputs(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Operator_outputs(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline const char *Operator_node(dlg_table t) { return dlg_field_string(t, 4); }
static inline const char *Operator_label(dlg_table t) { return dlg_field_string(t, 5); }

static inline int64_t Operators_version(dlg_table t) { return dlg_field_uint(t, 0, 4, 0); }
static inline dlg_vector Operators_sizes(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline dlg_vector Operators_tensors(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Operators_operators(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline dlg_vector Operators_outputs(dlg_table t) { return dlg_field_vector(t, 4, 4); }
static inline int64_t Operators_least_task(dlg_table t) { return dlg_field_uint(t, 5, 4, 0); }

static inline int64_t Apply_function(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Apply_parameters(dlg_table t) { return dlg_field_vector(t, 1, 8); }

static inline int64_t Fold_function(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline int64_t Fold_axis(dlg_table t) { return dlg_field_int(t, 1, 4, 0); }
static inline int64_t Fold_span(dlg_table t) { return dlg_field_uint(t, 2, 1, 0); }
static inline int64_t Fold_locates(dlg_table t) { return dlg_field_uint(t, 3, 1, 0); }
static inline int64_t Fold_may_be_empty(dlg_table t) { return dlg_field_uint(t, 4, 1, 0); }
static inline int64_t Fold_window(dlg_table t) { return dlg_field_int(t, 5, 8, 0); }
static inline int64_t Fold_stride(dlg_table t) { return dlg_field_int(t, 6, 8, 0); }
static inline int64_t Fold_dilation(dlg_table t) { return dlg_field_int(t, 7, 8, 0); }
static inline int64_t Fold_before(dlg_table t) { return dlg_field_int(t, 8, 8, 0); }

static inline int64_t Sort_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Sort_descending(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }

static inline int64_t Search_right(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }


static inline int64_t Scatter_function(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline int64_t Scatter_axis(dlg_table t) { return dlg_field_int(t, 1, 4, 0); }
static inline int64_t Scatter_axes(dlg_table t) { return dlg_field_int(t, 2, 4, 1); }

static inline const char *Check_message(dlg_table t) { return dlg_field_string(t, 0); }

static inline int64_t Unfold_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }
static inline int64_t Unfold_stride(dlg_table t) { return dlg_field_int(t, 1, 8, 0); }
static inline int64_t Unfold_dilation(dlg_table t) { return dlg_field_int(t, 2, 8, 0); }


static inline int64_t Blend_axis(dlg_table t) { return dlg_field_int(t, 0, 4, 0); }

static inline dlg_table Convolve_window(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Convolve_groups(dlg_table t) { return dlg_field_int(t, 1, 8, 0); }


static inline int64_t Fft_inverse(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }


static inline dlg_table Matrix_weight(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Matrix_bits(dlg_table t) { return dlg_field_int(t, 1, 4, 0); }
static inline int64_t Matrix_bias(dlg_table t) { return dlg_field_int(t, 2, 4, -1); }

static inline int64_t Recurrent_cell(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Recurrent_matrices(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline dlg_vector Recurrent_projections(dlg_table t) { return dlg_field_vector(t, 2, 4); }

static inline int64_t Bags_job(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_table Bags_codes(dlg_table t) { return dlg_field_table(t, 1); }
static inline int64_t Bags_bits(dlg_table t) { return dlg_field_int(t, 2, 4, 0); }
static inline int64_t Bags_half_trailer(dlg_table t) { return dlg_field_uint(t, 3, 1, 0); }
static inline int64_t Bags_mode(dlg_table t) { return dlg_field_uint(t, 4, 1, 0); }
static inline int64_t Bags_last_offset(dlg_table t) { return dlg_field_uint(t, 5, 1, 0); }
static inline int64_t Bags_checks_all(dlg_table t) { return dlg_field_uint(t, 6, 1, 0); }
static inline int64_t Bags_padded(dlg_table t) { return dlg_field_uint(t, 7, 1, 0); }
static inline int64_t Bags_padding(dlg_table t) { return dlg_field_int(t, 8, 8, 0); }

static inline dlg_table Experts_matrix(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Experts_segments(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }
