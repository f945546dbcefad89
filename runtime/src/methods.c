/* Reads a method, and checks that its parts fit each other. Sizes that vary are compared once they are known. */
#include "model.h"

#define KEEP(count, pointer) TRY(dlg_keep(model->host, &model->kept, count, sizeof *(pointer), &(pointer)))

/* Counts a tree's leaves; with `kinds`, also lists theirs. */
static int count_leaves(dlg_table tree, size_t *count, uint8_t *kinds) {
    static const char *const KINDS[] = {"tensor", "complex", "number",       "constant",  "tuple",
                                        "list",   "dict",    "ordered_dict", "namedtuple"};
    enum { CONSTANT = LEAF_NUMBER + 1, KIND_COUNT = sizeof KINDS / sizeof *KINDS };
    const dlg_vector children = Tree_children(tree);
    int kind = 0;
    while (kind < KIND_COUNT && strcmp(KINDS[kind], Tree_kind(tree))) kind++;
    REQUIRE(kind < KIND_COUNT, "a signature has an unknown kind");
    REQUIRE(kind > CONSTANT || !children.count, "a signature's leaf has children");
    if (kind < CONSTANT && kinds) kinds[*count] = (uint8_t)kind;
    *count += kind < CONSTANT;
    for (size_t i = 0; i < children.count; i++) TRY(count_leaves(dlg_item_table(children, i), count, kinds));
    return DLG_OK;
}

int dlg_may_match(const dlg_tensor *a, const dlg_tensor *b) {
    if (!dlg_same_dtype(a->dtype, b->dtype) || a->ndim != b->ndim) return 0;
    for (int axis = 0; axis < a->ndim; axis++)
        if (a->shape[axis] != b->shape[axis] && a->shape[axis] != NONE && b->shape[axis] != NONE) return 0;
    return 1;
}

static int may_match(const Value *a, const Value *b) { return dlg_may_match(&a->type, &b->type); }

/* The graph has a last axis of two floats where the caller has a complex number. */
static int make_complex(dlg_tensor *type) {
    REQUIRE(type->dtype.code == DLG_FLOAT && type->dtype.bits >= 32 && type->ndim && type->shape[type->ndim - 1] == 2,
            "a complex tensor is not pairs of floats");
    type->dtype = (dlg_dtype){DLG_COMPLEX, (uint8_t)(2 * type->dtype.bits), 1}, type->ndim--;
    return DLG_OK;
}

static int read_arguments(dlg_model *model, dlg_table table, Method *method) {
    dlg_signature *signature = &method->signature;
    dlg_tensor *types;
    const char **names;
    dlg_quantization *scales;
    size_t count = 0;
    TRY(count_leaves(Method_arguments(table), &signature->input_count, NULL));
    TRY(count_leaves(Method_result(table), &signature->output_count, NULL));
    REQUIRE(method->edges.input_count == signature->input_count + Method_reads(table).count,
            "a method's inputs do not fit its signature");
    KEEP(signature->input_count, method->kinds);
    TRY(count_leaves(Method_arguments(table), &count, method->kinds));
    KEEP(count, types);
    KEEP(count, names);
    KEEP(count, scales);
    for (size_t i = 0; i < count; i++) {
        const Value *input = method->edges.inputs[i];
        types[i] = input->type, names[i] = input->name, scales[i] = input->quantization;
        method->axes += (size_t)input->type.ndim;
        if (method->kinds[i] == LEAF_COMPLEX) TRY(make_complex(types + i));
        if (method->kinds[i] != LEAF_NUMBER) continue;
        REQUIRE(types[i].dtype.code == DLG_BOOL && types[i].ndim == 2 && !types[i].shape[1],
                "a number argument holds data");
        types[i].dtype = (dlg_dtype){DLG_INT, 64, 1}, types[i].ndim = 0;
    }
    signature->inputs = types, signature->input_names = names, signature->input_quantization = scales;
    return DLG_OK;
}

static size_t position_of(dlg_vector names, const char *name) {
    size_t found = 0;
    while (found < names.count && strcmp(dlg_item_string(names, found), name)) found++;
    return found;
}

static int read_changes(dlg_model *model, dlg_table table, Method *method) {
    const dlg_vector reads = Method_reads(table), writes = Method_writes(table), mutates = Method_mutates(table);
    const size_t arguments = method->signature.input_count;
    KEEP(reads.count, method->states);
    for (size_t i = 0; i < reads.count; i++) {
        const char *name = dlg_item_string(reads, i);
        size_t found = 0;
        while (found < model->state.output_count && strcmp(model->state.outputs[found]->name, name)) found++;
        REQUIRE(found < model->state.output_count, "a method uses state that the file lacks");
        REQUIRE(position_of(reads, name) == i, "a signature lists a state twice");
        const Value *input = method->edges.inputs[arguments + i], *state = model->state.outputs[found];
        REQUIRE(may_match(input, state) && Literal_kind(input->sizes) == LiteralKind_Ints,
                "a state is of another type");
        method->states[i] = found;
    }
    method->write_count = writes.count;
    KEEP(method->changed_count = writes.count + mutates.count, method->changed);
    for (size_t i = 0; i < method->changed_count; i++) {
        const int is_state = i < writes.count;
        const uint64_t input = is_state ? arguments + position_of(reads, dlg_item_string(writes, i))
                                        : dlg_item_uint(mutates, i - writes.count);
        REQUIRE(input < (is_state ? method->edges.input_count : arguments), "a method changes an input that it lacks");
        for (size_t j = 0; j < i; j++) REQUIRE(method->changed[j] != input, "a signature changes an input twice");
        method->changed[i] = (size_t)input;
    }
    return DLG_OK;
}

static int read_bucket(dlg_model *model, dlg_table table, const Method *method, Variant *variant) {
    const dlg_vector names = Variant_size_names(table), sizes = Variant_size_values(table);
    size_t named = 0;
    KEEP(method->dimension_count, variant->fixed);
    REQUIRE(names.count == sizes.count, "a variant's sizes have no names");
    for (size_t i = 0; i < method->dimension_count; i++) {
        const size_t found =
            i < method->shape_dimension_count ? position_of(names, method->dimension_names[i]) : names.count;
        variant->fixed[i] = found < names.count ? dlg_item_int(sizes, found) : NONE;
        named += variant->fixed[i] >= 0;
    }
    REQUIRE(named == names.count, "a variant fixes a dimension that its method lacks");
    return DLG_OK;
}

static int read_variant(dlg_model *model, dlg_table table, const Method *method, Variant *variant) {
    const size_t results = method->signature.output_count;
    Edges *edges = &variant->edges;
    TRY(read_bucket(model, table, method, variant));
    TRY(dlg_read_steps(model, method, variant, table, variant));
    REQUIRE(edges->input_count == method->edges.input_count, "a variant's inputs are not its method's");
    for (size_t i = 0; i < edges->input_count; i++)
        REQUIRE(may_match(edges->inputs[i], method->edges.inputs[i]), "a variant's inputs are not its method's");
    REQUIRE(edges->output_count == results + method->changed_count, "a variant's outputs do not fit its signature");
    for (size_t i = 0; i < method->changed_count; i++)
        REQUIRE(may_match(edges->outputs[results + i], edges->inputs[method->changed[i]]),
                "an output cannot replace its state or input");
    return DLG_OK;
}

/* A size of a result is fixed only if it is the same in every variant. */
static int describe_results(dlg_model *model, dlg_table tree, Method *method) {
    uint8_t *kinds;
    size_t count = 0;
    dlg_tensor *types;
    const char **names;
    dlg_quantization *scales;
    KEEP(method->signature.output_count, types);
    KEEP(method->signature.output_count, names);
    KEEP(method->signature.output_count, scales);
    KEEP(method->signature.output_count, kinds);
    TRY(count_leaves(tree, &count, kinds));
    for (size_t i = 0; i < method->signature.output_count; i++) {
        const Value *result = method->variants[method->variant_count - 1].edges.outputs[i];
        names[i] = result->name, scales[i] = result->quantization, types[i] = result->type, types[i].data = NULL;
        KEEP((size_t)result->type.ndim, types[i].shape);
        memcpy(types[i].shape, result->type.shape, sizeof(int64_t) * (size_t)result->type.ndim);
        for (size_t v = 0; v < method->variant_count; v++) {
            const dlg_tensor *other = &method->variants[v].edges.outputs[i]->type;
            REQUIRE(dlg_same_dtype(other->dtype, types[i].dtype) && other->ndim == types[i].ndim,
                    "a method's variants give results of different types");
            for (int axis = 0; axis < other->ndim; axis++)
                if (other->shape[axis] != types[i].shape[axis]) types[i].shape[axis] = NONE;
        }
        if (kinds[i] == LEAF_COMPLEX) TRY(make_complex(types + i));
    }
    method->signature.outputs = types, method->signature.output_names = names;
    method->signature.output_quantization = scales;
    return DLG_OK;
}

int dlg_read_method(dlg_model *model, dlg_table table, Method *method) {
    const dlg_vector variants = Method_variants(table);
    method->signature = (dlg_signature){.size = sizeof(dlg_signature), .name = Method_name(table)};
    TRY(dlg_find_dimensions(model, method, table));
    TRY(dlg_read_edges(model, method, Method_inputs(table), &method->edges));
    TRY(read_arguments(model, table, method));
    TRY(read_changes(model, table, method));
    method->guards = Method_guards(table);
    for (size_t i = 0; i < method->guards.count; i++)
        TRY(dlg_check_size(method, Guard_condition(dlg_item_table(method->guards, i))));
    method->cautions = Method_cautions(table);
    for (size_t i = 0; i < method->cautions.count; i++)
        TRY(dlg_check_size(method, Guard_condition(dlg_item_table(method->cautions, i))));
    REQUIRE(variants.count, "a method has no variant");
    KEEP(variants.count, method->variants);
    for (size_t i = 0; i < variants.count; i++)
        TRY(read_variant(model, dlg_item_table(variants, i), method, method->variants + method->variant_count++));
    return describe_results(model, Method_result(table), method);
}
