/* Written by `make generate` from graph.fbs, payload.fbs, program.fbs. */
#pragma once
#include <math.h>

#include "delegate_backend.h"

enum {
    LiteralKind_Nothing = 0,
    LiteralKind_Bool = 1,
    LiteralKind_Int = 2,
    LiteralKind_Float = 3,
    LiteralKind_Text = 4,
    LiteralKind_DType = 5,
    LiteralKind_Ints = 6,
    LiteralKind_Tuple = 7,
    LiteralKind_Symbol = 8,
    LiteralKind_Call = 9,
    LiteralKind_Sum = 10,
    LiteralKind_Graph = 11,
    LiteralKind_COUNT
};
enum {
    Encoding_Raw = 0,
    Encoding_Nibbles = 1,
    Encoding_Zeros = 2,
    Encoding_COUNT
};
enum {
    ControlKind_measure = 0,
    ControlKind_cond = 1,
    ControlKind_while = 2,
    ControlKind_scan = 3,
    ControlKind_COUNT
};

static inline int64_t Literal_kind(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Literal_ints(dlg_table t) { return dlg_field_vector(t, 1, 8); }
static inline dlg_vector Literal_floats(dlg_table t) { return dlg_field_vector(t, 2, 8); }
static inline const char *Literal_text(dlg_table t) { return dlg_field_string(t, 3); }
static inline dlg_vector Literal_items(dlg_table t) { return dlg_field_vector(t, 4, 4); }
static inline dlg_table Literal_graph(dlg_table t) { return dlg_field_table(t, 5); }

static inline dlg_vector Quantization_shape(dlg_table t) { return dlg_field_vector(t, 0, 8); }
static inline int64_t Quantization_scale(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }
static inline int64_t Quantization_zero_point(dlg_table t) { return dlg_field_uint(t, 2, 4, 0); }
static inline int64_t Quantization_uniform(dlg_table t) { return dlg_field_uint(t, 3, 1, 0); }
static inline double Quantization_only_scale(dlg_table t) { return dlg_field_real(t, 4, 4, 0.0); }
static inline double Quantization_reciprocal(dlg_table t) { return dlg_field_real(t, 5, 4, 0.0); }
static inline int64_t Quantization_only_zero_point(dlg_table t) { return dlg_field_int(t, 6, 4, 0); }
static inline int64_t Quantization_qmin(dlg_table t) { return dlg_field_int(t, 7, 8, 0); }
static inline int64_t Quantization_qmax(dlg_table t) { return dlg_field_int(t, 8, 8, 0); }
static inline int64_t Quantization_half_scale(dlg_table t) { return dlg_field_uint(t, 9, 1, 0); }

static inline const char *Type_dtype(dlg_table t) { return dlg_field_string(t, 0); }
static inline dlg_table Type_shape(dlg_table t) { return dlg_field_table(t, 1); }
static inline dlg_table Type_quantization(dlg_table t) { return dlg_field_table(t, 2); }

static inline const char *Op_name(dlg_table t) { return dlg_field_string(t, 0); }
static inline int64_t Op_version(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }
static inline dlg_vector Op_attribute_names(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Op_attribute_values(dlg_table t) { return dlg_field_vector(t, 3, 4); }

static inline const char *Value_name(dlg_table t) { return dlg_field_string(t, 0); }
static inline int64_t Value_type(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }
static inline int64_t Value_constant(dlg_table t) { return dlg_field_int(t, 2, 4, -1); }

static inline int64_t Node_op(dlg_table t) { return dlg_field_uint(t, 0, 4, 0); }
static inline dlg_vector Node_inputs(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline dlg_vector Node_outputs(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Node_source_names(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline dlg_vector Node_source_lines(dlg_table t) { return dlg_field_vector(t, 4, 4); }

static inline dlg_vector Graph_types(dlg_table t) { return dlg_field_vector(t, 0, 4); }
static inline dlg_vector Graph_ops(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline dlg_vector Graph_lines(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Graph_values(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline dlg_vector Graph_nodes(dlg_table t) { return dlg_field_vector(t, 4, 4); }
static inline dlg_vector Graph_inputs(dlg_table t) { return dlg_field_vector(t, 5, 4); }
static inline dlg_vector Graph_outputs(dlg_table t) { return dlg_field_vector(t, 6, 4); }

static inline const char *Blob_name(dlg_table t) { return dlg_field_string(t, 0); }
static inline int64_t Blob_constant(dlg_table t) { return dlg_field_uint(t, 1, 4, 0); }

static inline dlg_table Payload_graph(dlg_table t) { return dlg_field_table(t, 0); }
static inline int64_t Payload_opaque(dlg_table t) { return dlg_field_uint(t, 1, 1, 0); }
static inline dlg_vector Payload_data(dlg_table t) { return dlg_field_vector(t, 2, 1); }
static inline dlg_vector Payload_blobs(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline const char *Payload_target(dlg_table t) { return dlg_field_string(t, 4); }

static inline int64_t Constant_offset(dlg_table t) { return dlg_field_uint(t, 0, 8, 0); }
static inline int64_t Constant_size(dlg_table t) { return dlg_field_uint(t, 1, 8, 0); }
static inline int64_t Constant_encoding(dlg_table t) { return dlg_field_uint(t, 2, 1, 0); }

static inline int64_t Control_kind(dlg_table t) { return dlg_field_uint(t, 0, 1, 0); }
static inline dlg_vector Control_bodies(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline int64_t Control_carried(dlg_table t) { return dlg_field_uint(t, 2, 4, 0); }
static inline int64_t Control_scanned(dlg_table t) { return dlg_field_uint(t, 3, 4, 0); }
static inline dlg_vector Control_defines(dlg_table t) { return dlg_field_vector(t, 4, 4); }

static inline const char *Step_backend(dlg_table t) { return dlg_field_string(t, 0); }
static inline const char *Step_backend_version(dlg_table t) { return dlg_field_string(t, 1); }
static inline const char *Step_package(dlg_table t) { return dlg_field_string(t, 2); }
static inline dlg_vector Step_ops(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline dlg_vector Step_inputs(dlg_table t) { return dlg_field_vector(t, 4, 4); }
static inline dlg_vector Step_outputs(dlg_table t) { return dlg_field_vector(t, 5, 4); }
static inline dlg_vector Step_payload(dlg_table t) { return dlg_field_vector(t, 6, 1); }
static inline int64_t Step_native(dlg_table t) { return dlg_field_uint(t, 7, 1, 0); }
static inline dlg_vector Step_updates(dlg_table t) { return dlg_field_vector(t, 8, 4); }
static inline dlg_table Step_arithmetic(dlg_table t) { return dlg_field_table(t, 9); }
static inline dlg_vector Step_dimensions(dlg_table t) { return dlg_field_vector(t, 10, 4); }
static inline dlg_table Step_control(dlg_table t) { return dlg_field_table(t, 11); }
static inline const char *Step_rounding(dlg_table t) { return dlg_field_string(t, 12); }

static inline const char *Declined_node(dlg_table t) { return dlg_field_string(t, 0); }
static inline const char *Declined_op(dlg_table t) { return dlg_field_string(t, 1); }
static inline const char *Declined_backend(dlg_table t) { return dlg_field_string(t, 2); }
static inline const char *Declined_reason(dlg_table t) { return dlg_field_string(t, 3); }
static inline const char *Declined_line(dlg_table t) { return dlg_field_string(t, 4); }

static inline dlg_vector Variant_size_names(dlg_table t) { return dlg_field_vector(t, 0, 4); }
static inline dlg_vector Variant_size_values(dlg_table t) { return dlg_field_vector(t, 1, 8); }
static inline dlg_table Variant_values(dlg_table t) { return dlg_field_table(t, 2); }
static inline dlg_vector Variant_steps(dlg_table t) { return dlg_field_vector(t, 3, 4); }
static inline dlg_vector Variant_declined(dlg_table t) { return dlg_field_vector(t, 4, 4); }

static inline const char *Tree_kind(dlg_table t) { return dlg_field_string(t, 0); }
static inline dlg_vector Tree_children(dlg_table t) { return dlg_field_vector(t, 1, 4); }
static inline dlg_table Tree_keys(dlg_table t) { return dlg_field_table(t, 2); }
static inline dlg_table Tree_value(dlg_table t) { return dlg_field_table(t, 3); }

static inline dlg_table Guard_condition(dlg_table t) { return dlg_field_table(t, 0); }
static inline const char *Guard_text(dlg_table t) { return dlg_field_string(t, 1); }

static inline dlg_table Dimension_size(dlg_table t) { return dlg_field_table(t, 0); }
static inline dlg_table Dimension_formula(dlg_table t) { return dlg_field_table(t, 1); }

static inline const char *Method_name(dlg_table t) { return dlg_field_string(t, 0); }
static inline dlg_table Method_inputs(dlg_table t) { return dlg_field_table(t, 1); }
static inline dlg_table Method_arguments(dlg_table t) { return dlg_field_table(t, 2); }
static inline int64_t Method_positional(dlg_table t) { return dlg_field_uint(t, 3, 4, 0); }
static inline dlg_table Method_result(dlg_table t) { return dlg_field_table(t, 4); }
static inline dlg_vector Method_reads(dlg_table t) { return dlg_field_vector(t, 5, 4); }
static inline dlg_vector Method_writes(dlg_table t) { return dlg_field_vector(t, 6, 4); }
static inline dlg_vector Method_mutates(dlg_table t) { return dlg_field_vector(t, 7, 4); }
static inline dlg_vector Method_guards(dlg_table t) { return dlg_field_vector(t, 8, 4); }
static inline dlg_vector Method_variants(dlg_table t) { return dlg_field_vector(t, 9, 4); }
static inline dlg_vector Method_cautions(dlg_table t) { return dlg_field_vector(t, 10, 4); }
static inline dlg_vector Method_dimensions(dlg_table t) { return dlg_field_vector(t, 11, 4); }

static inline dlg_vector Program_constants(dlg_table t) { return dlg_field_vector(t, 0, 4); }
static inline dlg_table Program_state(dlg_table t) { return dlg_field_table(t, 1); }
static inline dlg_vector Program_methods(dlg_table t) { return dlg_field_vector(t, 2, 4); }
static inline dlg_vector Program_attachments(dlg_table t) { return dlg_field_vector(t, 3, 4); }

enum {
    Literal_TABLE,
    Quantization_TABLE,
    Type_TABLE,
    Op_TABLE,
    Value_TABLE,
    Node_TABLE,
    Graph_TABLE,
    Blob_TABLE,
    Payload_TABLE,
    Constant_TABLE,
    Control_TABLE,
    Step_TABLE,
    Declined_TABLE,
    Variant_TABLE,
    Tree_TABLE,
    Guard_TABLE,
    Dimension_TABLE,
    Method_TABLE,
    Program_TABLE,
};
#define LAYOUTS \
    {"Literal", (const Row[]){ \
        {NULL, SCALAR, 1}, \
        {NULL, NUMBERS, 8}, \
        {NULL, NUMBERS, 8}, \
        {NULL, STRING, 1}, \
        {NULL, TABLES, Literal_TABLE}, \
        {NULL, TABLE, Graph_TABLE}, \
        {0}}}, \
    {"Quantization", (const Row[]){ \
        {NULL, NUMBERS, 8}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 1}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 8}, \
        {NULL, SCALAR, 8}, \
        {NULL, SCALAR, 1}, \
        {0}}}, \
    {"Type", (const Row[]){ \
        {"dtype", STRING, 1}, \
        {"shape", TABLE, Literal_TABLE}, \
        {NULL, TABLE, Quantization_TABLE}, \
        {0}}}, \
    {"Op", (const Row[]){ \
        {"name", STRING, 1}, \
        {NULL, SCALAR, 4}, \
        {NULL, STRINGS, 4}, \
        {NULL, TABLES, Literal_TABLE}, \
        {0}}}, \
    {"Value", (const Row[]){ \
        {"name", STRING, 1}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 4}, \
        {0}}}, \
    {"Node", (const Row[]){ \
        {NULL, SCALAR, 4}, \
        {NULL, NUMBERS, 4}, \
        {NULL, NUMBERS, 4}, \
        {NULL, STRINGS, 4}, \
        {NULL, NUMBERS, 4}, \
        {0}}}, \
    {"Graph", (const Row[]){ \
        {NULL, TABLES, Type_TABLE}, \
        {NULL, TABLES, Op_TABLE}, \
        {NULL, STRINGS, 4}, \
        {NULL, TABLES, Value_TABLE}, \
        {NULL, TABLES, Node_TABLE}, \
        {NULL, NUMBERS, 4}, \
        {NULL, NUMBERS, 4}, \
        {0}}}, \
    {"Blob", (const Row[]){ \
        {"name", STRING, 1}, \
        {NULL, SCALAR, 4}, \
        {0}}}, \
    {"Payload", (const Row[]){ \
        {"graph", TABLE, Graph_TABLE}, \
        {NULL, SCALAR, 1}, \
        {NULL, BYTES, 1}, \
        {NULL, TABLES, Blob_TABLE}, \
        {NULL, STRING, 1}, \
        {0}}}, \
    {"Constant", (const Row[]){ \
        {NULL, SCALAR, 8}, \
        {NULL, SCALAR, 8}, \
        {NULL, SCALAR, 1}, \
        {0}}}, \
    {"Control", (const Row[]){ \
        {NULL, SCALAR, 1}, \
        {NULL, TABLES, Variant_TABLE}, \
        {NULL, SCALAR, 4}, \
        {NULL, SCALAR, 4}, \
        {NULL, STRINGS, 4}, \
        {0}}}, \
    {"Step", (const Row[]){ \
        {NULL, STRING, 1}, \
        {NULL, STRING, 1}, \
        {NULL, STRING, 1}, \
        {NULL, STRINGS, 4}, \
        {NULL, NUMBERS, 4}, \
        {NULL, NUMBERS, 4}, \
        {NULL, NESTED, Payload_TABLE}, \
        {NULL, SCALAR, 1}, \
        {NULL, NUMBERS, 4}, \
        {NULL, TABLE, Literal_TABLE}, \
        {NULL, STRINGS, 4}, \
        {NULL, TABLE, Control_TABLE}, \
        {NULL, STRING, 1}, \
        {0}}}, \
    {"Declined", (const Row[]){ \
        {"node", STRING, 1}, \
        {"op", STRING, 1}, \
        {"backend", STRING, 1}, \
        {"reason", STRING, 1}, \
        {NULL, STRING, 1}, \
        {0}}}, \
    {"Variant", (const Row[]){ \
        {NULL, STRINGS, 4}, \
        {NULL, NUMBERS, 8}, \
        {"values", TABLE, Graph_TABLE}, \
        {NULL, TABLES, Step_TABLE}, \
        {NULL, TABLES, Declined_TABLE}, \
        {0}}}, \
    {"Tree", (const Row[]){ \
        {"kind", STRING, 1}, \
        {NULL, TABLES, Tree_TABLE}, \
        {"keys", TABLE, Literal_TABLE}, \
        {"value", TABLE, Literal_TABLE}, \
        {0}}}, \
    {"Guard", (const Row[]){ \
        {"condition", TABLE, Literal_TABLE}, \
        {"text", STRING, 1}, \
        {0}}}, \
    {"Dimension", (const Row[]){ \
        {"size", TABLE, Literal_TABLE}, \
        {NULL, TABLE, Literal_TABLE}, \
        {0}}}, \
    {"Method", (const Row[]){ \
        {"name", STRING, 1}, \
        {"inputs", TABLE, Graph_TABLE}, \
        {"arguments", TABLE, Tree_TABLE}, \
        {NULL, SCALAR, 4}, \
        {"result", TABLE, Tree_TABLE}, \
        {NULL, STRINGS, 4}, \
        {NULL, STRINGS, 4}, \
        {NULL, NUMBERS, 4}, \
        {NULL, TABLES, Guard_TABLE}, \
        {NULL, TABLES, Variant_TABLE}, \
        {NULL, TABLES, Guard_TABLE}, \
        {NULL, TABLES, Dimension_TABLE}, \
        {0}}}, \
    {"Program", (const Row[]){ \
        {NULL, TABLES, Constant_TABLE}, \
        {"state", TABLE, Graph_TABLE}, \
        {NULL, TABLES, Method_TABLE}, \
        {NULL, TABLES, Blob_TABLE}, \
        {0}}}, \

