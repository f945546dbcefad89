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
        {"kind", SCALAR, 1, 0}, \
        {"ints", NUMBERS, 8, 0}, \
        {"floats", NUMBERS, 8, 0}, \
        {"text", STRING, 1, 0}, \
        {"items", TABLES, Literal_TABLE, 0}, \
        {"graph", TABLE, Graph_TABLE, 0}, \
        {0}}}, \
    {"Quantization", (const Row[]){ \
        {"shape", NUMBERS, 8, 0}, \
        {"scale", SCALAR, 4, 0}, \
        {"zero_point", SCALAR, 4, 0}, \
        {"uniform", SCALAR, 1, 0}, \
        {"only_scale", SCALAR, 4, 0}, \
        {"reciprocal", SCALAR, 4, 0}, \
        {"only_zero_point", SCALAR, 4, 0}, \
        {"qmin", SCALAR, 8, 0}, \
        {"qmax", SCALAR, 8, 0}, \
        {"half_scale", SCALAR, 1, 0}, \
        {0}}}, \
    {"Type", (const Row[]){ \
        {"dtype", STRING, 1, 1}, \
        {"shape", TABLE, Literal_TABLE, 1}, \
        {"quantization", TABLE, Quantization_TABLE, 0}, \
        {0}}}, \
    {"Op", (const Row[]){ \
        {"name", STRING, 1, 1}, \
        {"version", SCALAR, 4, 0}, \
        {"attribute_names", STRINGS, 4, 0}, \
        {"attribute_values", TABLES, Literal_TABLE, 0}, \
        {0}}}, \
    {"Value", (const Row[]){ \
        {"name", STRING, 1, 1}, \
        {"type", SCALAR, 4, 0}, \
        {"constant", SCALAR, 4, 0}, \
        {0}}}, \
    {"Node", (const Row[]){ \
        {"op", SCALAR, 4, 0}, \
        {"inputs", NUMBERS, 4, 0}, \
        {"outputs", NUMBERS, 4, 0}, \
        {"source_names", STRINGS, 4, 0}, \
        {"source_lines", NUMBERS, 4, 0}, \
        {0}}}, \
    {"Graph", (const Row[]){ \
        {"types", TABLES, Type_TABLE, 0}, \
        {"ops", TABLES, Op_TABLE, 0}, \
        {"lines", STRINGS, 4, 0}, \
        {"values", TABLES, Value_TABLE, 0}, \
        {"nodes", TABLES, Node_TABLE, 0}, \
        {"inputs", NUMBERS, 4, 0}, \
        {"outputs", NUMBERS, 4, 0}, \
        {0}}}, \
    {"Blob", (const Row[]){ \
        {"name", STRING, 1, 1}, \
        {"constant", SCALAR, 4, 0}, \
        {0}}}, \
    {"Payload", (const Row[]){ \
        {"graph", TABLE, Graph_TABLE, 1}, \
        {"opaque", SCALAR, 1, 0}, \
        {"data", BYTES, 1, 0}, \
        {"blobs", TABLES, Blob_TABLE, 0}, \
        {"target", STRING, 1, 0}, \
        {0}}}, \
    {"Constant", (const Row[]){ \
        {"offset", SCALAR, 8, 0}, \
        {"size", SCALAR, 8, 0}, \
        {"encoding", SCALAR, 1, 0}, \
        {0}}}, \
    {"Control", (const Row[]){ \
        {"kind", SCALAR, 1, 0}, \
        {"bodies", TABLES, Variant_TABLE, 0}, \
        {"carried", SCALAR, 4, 0}, \
        {"scanned", SCALAR, 4, 0}, \
        {"defines", STRINGS, 4, 0}, \
        {0}}}, \
    {"Step", (const Row[]){ \
        {"backend", STRING, 1, 0}, \
        {"backend_version", STRING, 1, 0}, \
        {"package", STRING, 1, 0}, \
        {"ops", STRINGS, 4, 0}, \
        {"inputs", NUMBERS, 4, 0}, \
        {"outputs", NUMBERS, 4, 0}, \
        {"payload", NESTED, Payload_TABLE, 0}, \
        {"native", SCALAR, 1, 0}, \
        {"updates", NUMBERS, 4, 0}, \
        {"arithmetic", TABLE, Literal_TABLE, 0}, \
        {"dimensions", STRINGS, 4, 0}, \
        {"control", TABLE, Control_TABLE, 0}, \
        {0}}}, \
    {"Declined", (const Row[]){ \
        {"node", STRING, 1, 1}, \
        {"op", STRING, 1, 1}, \
        {"backend", STRING, 1, 1}, \
        {"reason", STRING, 1, 1}, \
        {"line", STRING, 1, 0}, \
        {0}}}, \
    {"Variant", (const Row[]){ \
        {"size_names", STRINGS, 4, 0}, \
        {"size_values", NUMBERS, 8, 0}, \
        {"values", TABLE, Graph_TABLE, 1}, \
        {"steps", TABLES, Step_TABLE, 0}, \
        {"declined", TABLES, Declined_TABLE, 0}, \
        {0}}}, \
    {"Tree", (const Row[]){ \
        {"kind", STRING, 1, 1}, \
        {"children", TABLES, Tree_TABLE, 0}, \
        {"keys", TABLE, Literal_TABLE, 1}, \
        {"value", TABLE, Literal_TABLE, 1}, \
        {0}}}, \
    {"Guard", (const Row[]){ \
        {"condition", TABLE, Literal_TABLE, 1}, \
        {"text", STRING, 1, 1}, \
        {0}}}, \
    {"Dimension", (const Row[]){ \
        {"size", TABLE, Literal_TABLE, 1}, \
        {"formula", TABLE, Literal_TABLE, 0}, \
        {0}}}, \
    {"Method", (const Row[]){ \
        {"name", STRING, 1, 1}, \
        {"inputs", TABLE, Graph_TABLE, 1}, \
        {"arguments", TABLE, Tree_TABLE, 1}, \
        {"positional", SCALAR, 4, 0}, \
        {"result", TABLE, Tree_TABLE, 1}, \
        {"reads", STRINGS, 4, 0}, \
        {"writes", STRINGS, 4, 0}, \
        {"mutates", NUMBERS, 4, 0}, \
        {"guards", TABLES, Guard_TABLE, 0}, \
        {"variants", TABLES, Variant_TABLE, 0}, \
        {"cautions", TABLES, Guard_TABLE, 0}, \
        {"dimensions", TABLES, Dimension_TABLE, 0}, \
        {0}}}, \
    {"Program", (const Row[]){ \
        {"constants", TABLES, Constant_TABLE, 0}, \
        {"state", TABLE, Graph_TABLE, 1}, \
        {"methods", TABLES, Method_TABLE, 0}, \
        {"attachments", TABLES, Blob_TABLE, 0}, \
        {0}}}, \

