/* Types, constants, and the values that cross steps. */
#include <stdio.h>

#include "model.h"

static const struct {
    const char *name;
    dlg_dtype dtype;
} DTYPES[] = {
    {"bool", {DLG_BOOL, 8, 1}},        {"int8", {DLG_INT, 8, 1}},       {"int16", {DLG_INT, 16, 1}},
    {"int32", {DLG_INT, 32, 1}},       {"int64", {DLG_INT, 64, 1}},     {"uint8", {DLG_UINT, 8, 1}},
    {"uint16", {DLG_UINT, 16, 1}},     {"uint32", {DLG_UINT, 32, 1}},   {"uint64", {DLG_UINT, 64, 1}},
    {"float16", {DLG_FLOAT, 16, 1}},   {"float32", {DLG_FLOAT, 32, 1}}, {"float64", {DLG_FLOAT, 64, 1}},
    {"bfloat16", {DLG_BFLOAT, 16, 1}},
};
enum { DTYPE_COUNT = sizeof DTYPES / sizeof *DTYPES };

int dlg_same_dtype(dlg_dtype a, dlg_dtype b) { return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes; }

const char *dlg_dtype_name(dlg_dtype dtype) {
    if (dtype.code == DLG_COMPLEX && dtype.lanes == 1 && (dtype.bits == 64 || dtype.bits == 128))
        return dtype.bits == 64 ? "complex64" : "complex128";
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (dlg_same_dtype(dtype, DTYPES[i].dtype)) return DTYPES[i].name;
    return "an unknown dtype";
}

TypeText dlg_type_text(const dlg_tensor *tensor) {
    TypeText result;
    size_t length = (size_t)snprintf(result.text, sizeof result.text, "%s[", dlg_dtype_name(tensor->dtype));
    for (int axis = 0; tensor->shape && axis < tensor->ndim && length + 28 < sizeof result.text; axis++) {
        const long long size = tensor->shape[axis];
        length += (size_t)snprintf(result.text + length, 24, size == -1 ? "%s?" : "%s%lld", axis ? ", " : "", size);
    }
    strcpy(result.text + length, "]");
    return result;
}

int dlg_bytes_of(const dlg_tensor *tensor, int64_t empty, uint64_t *bytes) {
    uint64_t extent = tensor->dtype.bits / 8, factor = 1;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] <= 0) factor = (uint64_t)empty;
        else if ((uint64_t)tensor->shape[axis] > ((uint64_t)1 << 60) / extent) return 0;
        else extent *= (uint64_t)tensor->shape[axis];
    }
    *bytes = extent * factor;
    return 1;
}

int dlg_check_constants(const dlg_model *model) {
    uint64_t end = 0;
    for (size_t i = 0; i < model->constants.count; i++) {
        const dlg_table entry = dlg_item_table(model->constants, i);
        const uint64_t offset = (uint64_t)Constant_offset(entry), bytes = (uint64_t)Constant_size(entry);
        REQUIRE(offset % DLG_ALIGNMENT == 0 && offset >= end, "constants overlap or are not aligned");
        REQUIRE(offset <= model->data_bytes && bytes <= model->data_bytes - offset, "a constant lies outside the file");
        end = offset + bytes;
    }
    return DLG_OK;
}

int dlg_read_blob(const dlg_model *model, dlg_table blob, dlg_blob *result) {
    REQUIRE((uint64_t)Blob_constant(blob) < model->constants.count, "a blob's constant is missing");
    const dlg_table entry = dlg_item_table(model->constants, (uint64_t)Blob_constant(blob));
    REQUIRE(Constant_encoding(entry) <= Encoding_Nibbles, "a blob's bytes are not stored");
    *result = (dlg_blob){Blob_name(blob), model->data + Constant_offset(entry), (size_t)Constant_size(entry)};
    return DLG_OK;
}

int dlg_claim(dlg_model *model, uint64_t bytes) {
    return dlg_check_limit(model->claimed += bytes, model->runtime->options.max_arena_bytes, "max_arena_bytes",
                           "the bytes of state, and of constants that are unpacked");
}

void dlg_unpack(const dlg_model *model, const Value *constant, void *to) {
    const dlg_table entry = dlg_item_table(model->constants, (uint64_t)constant->constant);
    const uint8_t *stored = model->data + Constant_offset(entry);
    const int64_t encoding = Constant_encoding(entry);
    const int sign = constant->type.dtype.code == DLG_INT ? 8 : 0;
    if (encoding == Encoding_Raw) memcpy(to, stored, (size_t)constant->bytes);
    else if (encoding == Encoding_Zeros) memset(to, 0, (size_t)constant->bytes);
    else
        for (size_t i = 0; i < constant->bytes; i++)
            ((uint8_t *)to)[i] = (uint8_t)(((stored[i / 2] >> i % 2 * 4 & 15) ^ sign) - sign);
}

static int read_constant(const dlg_model *model, Value *value) {
    const dlg_dtype dtype = value->type.dtype;
    REQUIRE((uint64_t)value->constant < model->constants.count, "a value's constant is missing");
    for (int axis = 0; axis < value->type.ndim; axis++)
        REQUIRE(value->type.shape[axis] >= 0, "a constant's size varies");
    const dlg_table entry = dlg_item_table(model->constants, (uint64_t)value->constant);
    const uint64_t encoding = (uint64_t)Constant_encoding(entry), sizes[] = {value->bytes, (value->bytes + 1) / 2, 0};
    REQUIRE(encoding < Encoding_COUNT && sizes[encoding] == (uint64_t)Constant_size(entry) &&
                (encoding != Encoding_Nibbles || (dtype.bits == 8 && dtype.code <= DLG_UINT)),
            "a constant's size or encoding does not fit its type");
    if (encoding == Encoding_Raw) value->type.data = (void *)(model->data + Constant_offset(entry));
    value->defined = 1;
    return DLG_OK;
}

static int read_type(dlg_model *model, const Method *method, dlg_table table, Value *value) {
    int found = 0;
    while (found < DTYPE_COUNT && strcmp(DTYPES[found].name, Type_dtype(table))) found++;
    if (found == DTYPE_COUNT)
        return dlg_fail(DLG_ERROR_FORMAT, "uses the dtype %.40s, which this runtime does not know; upgrade the runtime",
                        Type_dtype(table));
    const dlg_table sizes = value->sizes = Type_shape(table);
    const int plain = Literal_kind(sizes) == LiteralKind_Ints;
    const dlg_vector axes = plain ? Literal_ints(sizes) : Literal_items(sizes);
    REQUIRE(plain || Literal_kind(sizes) == LiteralKind_Tuple, "a shape is not made of sizes");
    TRY(dlg_check_limit(axes.count, model->runtime->options.max_rank, "max_rank", "a tensor's rank"));
    value->type = (dlg_tensor){.device = {DLG_CPU, 0}, .ndim = (int32_t)axes.count, .dtype = DTYPES[found].dtype};
    TRY(dlg_keep(model->host, &model->kept, axes.count, sizeof(int64_t), &value->type.shape));
    for (size_t axis = 0; axis < axes.count; axis++) {
        if (!plain) TRY(dlg_check_size(method, dlg_item_table(axes, axis)));
        const int fixed = plain || Literal_kind(dlg_item_table(axes, axis)) == LiteralKind_Int;
        const int64_t size = plain   ? dlg_item_int(axes, axis)
                             : fixed ? dlg_item_int(Literal_ints(dlg_item_table(axes, axis)), 0)
                                     : NONE;
        REQUIRE(size >= 0 || !fixed, "a size is negative");
        value->type.shape[axis] = size;
    }
    const dlg_table codes = Type_quantization(table);
    if (!Quantization_shape(codes).count)
        value->quantization =
            (dlg_quantization){(float)Quantization_only_scale(codes), (int32_t)Quantization_only_zero_point(codes)};
    REQUIRE(dlg_bytes_of(&value->type, 0, &value->bytes), "a tensor's size overflows 60 bits");
    return DLG_OK;
}

static int read_list(dlg_model *model, const Edges *edges, dlg_vector indices, Value ***list, size_t *count) {
    TRY(dlg_keep(model->host, &model->kept, *count = indices.count, sizeof(Value *), list));
    for (size_t i = 0; i < indices.count; i++) {
        REQUIRE(dlg_item_uint(indices, i) < edges->count, "a value's index is out of range");
        (*list)[i] = edges->values + dlg_item_uint(indices, i);
    }
    return DLG_OK;
}

int dlg_read_edges(dlg_model *model, const Method *method, dlg_table graph, Edges *edges) {
    const dlg_vector types = Graph_types(graph), values = Graph_values(graph);
    Value *typed;
    REQUIRE(!Graph_nodes(graph).count, "there are nodes outside any step");
    TRY(dlg_keep(model->host, &model->kept, types.count, sizeof *typed, &typed));
    for (size_t i = 0; i < types.count; i++) TRY(read_type(model, method, dlg_item_table(types, i), typed + i));
    TRY(dlg_keep(model->host, &model->kept, edges->count = values.count, sizeof(Value), &edges->values));
    for (size_t i = 0; i < values.count; i++) {
        const dlg_table table = dlg_item_table(values, i);
        Value *value = edges->values + i;
        REQUIRE((uint64_t)Value_type(table) < types.count, "a value's type is missing");
        *value = typed[Value_type(table)];
        value->name = Value_name(table), value->constant = Value_constant(table);
        if (value->constant != NONE) TRY(read_constant(model, value));
    }
    TRY(read_list(model, edges, Graph_inputs(graph), &edges->inputs, &edges->input_count));
    for (size_t i = 0; i < edges->input_count; i++) REQUIRE(!edges->inputs[i]->defined++, "a value is defined twice");
    return read_list(model, edges, Graph_outputs(graph), &edges->outputs, &edges->output_count);
}
