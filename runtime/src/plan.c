/* For one set of sizes: chooses the variant, has its backends plan, and gives each value a place. */
#include "model.h"

#define KEEP(count, pointer) TRY(dlg_keep(model->host, &plan->kept, count, sizeof *(pointer), &(pointer)))

static size_t index_of(const Plan *plan, const Value *value) { return (size_t)(value - plan->variant->edges.values); }

static int choose_variant(Plan *plan, const int64_t *dimensions) {
    const Method *method = plan->method;
    for (plan->variant = method->variants; plan->variant < method->variants + method->variant_count; plan->variant++) {
        size_t i = 0;
        while (i < method->dimension_count &&
               (plan->variant->fixed[i] == NONE || plan->variant->fixed[i] == dimensions[i]))
            i++;
        if (i == method->dimension_count) return DLG_OK;
    }
    plan->variant = NULL;
    return dlg_fail(DLG_ERROR_INPUT, "these sizes are in none of the file's buckets, which `delegate inspect` lists; "
                                     "lower it for these too");
}

static const char *warning_for(const Plan *plan, const int64_t *dimensions) {
    const Method *method = plan->method;
    size_t fixed = 0;
    int64_t holds;
    for (size_t i = 0; i < method->cautions.count; i++)
        if (!dlg_evaluate(method, dimensions, Guard_condition(dlg_item_table(method->cautions, i)), &holds) || !holds)
            return "export traced only sizes from 2, and this call has a 1; if the model tests that size, the result "
                   "is "
                   "that of the other branch. To be sure, export a method for this size";
    for (size_t i = 0; i < method->dimension_count; i++) fixed += plan->variant->fixed[i] != NONE;
    if (fixed || method->variant_count == 1) return NULL;
    return "these sizes are in none of the buckets, so the static-shape backends do not take them; lower it for these "
           "too";
}

int dlg_check_arena(const dlg_model *model, uint64_t bytes) {
    if (sizeof(size_t) < sizeof bytes && bytes > SIZE_MAX / 2) /* backends count in size_t, which would wrap */
        return dlg_fail(DLG_ERROR_MEMORY,
                        "a call at these sizes needs %llu bytes, more than this CPU can address; "
                        "use smaller inputs",
                        (unsigned long long)bytes);
    const int status = dlg_check_limit(bytes, model->runtime->options.max_arena_bytes, "max_arena_bytes",
                                       "the bytes that it holds at once");
    return status ? dlg_fail_within(status, "a call at these sizes ") : DLG_OK;
}

static int same_shape(const dlg_tensor *tensor, const int64_t *shape) {
    return !memcmp(tensor->shape, shape, sizeof *shape * (size_t)tensor->ndim);
}

int dlg_size_value(const dlg_model *model, const Method *method, const int64_t *dimensions, const Value *value,
                   dlg_tensor *tensor, uint64_t *bytes) {
    uint64_t extent; /* backends make tables as long as the other axes of an empty tensor */
    int possible = dlg_evaluate_shape(method, dimensions, value, tensor->shape);
    for (int axis = 0; possible && axis < tensor->ndim; axis++) possible = tensor->shape[axis] >= 0;
    if (!possible || !dlg_bytes_of(tensor, 0, bytes) || !dlg_bytes_of(tensor, 1, &extent))
        return dlg_fail(DLG_ERROR_INPUT, "the model cannot run with these sizes: %.80s would have no possible shape",
                        value->name);
    return tensor->ndim != 2 || tensor->shape[1] ? dlg_check_arena(model, extent) : DLG_OK; /* a number takes no room */
}

static int size_values(const dlg_model *model, Plan *plan, const int64_t *dimensions) {
    const Method *method = plan->method;
    const Edges *edges = &plan->variant->edges;
    int64_t *shape;
    uint64_t axes = 0;
    for (size_t i = 0; i < edges->count; i++) axes += (uint64_t)edges->values[i].type.ndim;
    KEEP(axes, shape);
    KEEP(edges->count, plan->tensors);
    KEEP(edges->count, plan->bytes);
    for (size_t i = 0; i < edges->count; shape += edges->values[i++].type.ndim) {
        plan->tensors[i] = edges->values[i].type, plan->tensors[i].shape = shape;
        TRY(dlg_size_value(model, method, dimensions, edges->values + i, plan->tensors + i, plan->bytes + i));
    }
    const int64_t *given = plan->shapes;
    int fits = 1;
    for (size_t i = 0; i < edges->input_count; i++) {
        const dlg_tensor *input = plan->tensors + index_of(plan, edges->inputs[i]);
        if (i < method->signature.input_count) fits &= same_shape(input, given), given += input->ndim;
        else fits &= same_shape(input, method->edges.inputs[i]->type.shape);
    }
    for (size_t i = 0; i < method->changed_count; i++)
        fits &= same_shape(plan->tensors + index_of(plan, edges->outputs[method->signature.output_count + i]),
                           plan->tensors[index_of(plan, edges->inputs[method->changed[i]])].shape);
    return fits ? DLG_OK
                : dlg_fail(DLG_ERROR_INPUT, "the model cannot run with these sizes: a result or an input "
                                            "would not have the shape of what it stands for");
}

/* An output is given its input's memory if that is the state which it replaces, and nothing else reads that. */
static int updates_in_place(const Plan *plan, const Step *step, size_t output) {
    const Method *method = plan->method;
    const Edges *edges = &plan->variant->edges;
    if (step->updates[output] == NONE) return 0;
    const Value *old = step->edges[step->updates[output]], *new = step->edges[step->input_count + output];
    for (size_t i = 0; i < method->write_count; i++)
        if (edges->outputs[method->signature.output_count + i] == new && edges->inputs[method->changed[i]] == old)
            return old->readers == 1;
    return 0;
}

/* The values that are alive in the working memory, from the lowest offset up. */
typedef struct Live {
    struct Live *next;
    uint64_t start, end;
    size_t last_step;
} Live;

static uint64_t lowest_gap(Live **link, Live *added, size_t step, uint64_t bytes) {
    uint64_t start = 0;
    while (*link && ((*link)->last_step < step || (*link)->start - start < bytes)) {
        if ((*link)->last_step < step) *link = (*link)->next;
        else start = (*link)->end, link = &(*link)->next;
    }
    added->next = *link, added->start = start, added->end = start + bytes, *link = added;
    return start;
}

static int place_made_values(const dlg_model *model, Plan *plan) {
    const Variant *variant = plan->variant;
    const Edges *edges = &variant->edges;
    Live *records, *live = NULL;
    KEEP(edges->count, records);
    for (size_t s = 0; s < variant->step_count; s++) {
        const Step *step = variant->steps + s;
        plan->steps[s].changes_state = step->state_bytes > 0;
        for (size_t output = 0; output < step->output_count; output++) {
            const Value *value = step->edges[step->input_count + output];
            const size_t i = index_of(plan, value);
            if (updates_in_place(plan, step, output)) {
                plan->places[i] = plan->places[index_of(plan, step->edges[step->updates[output]])];
                plan->steps[s].changes_state = 1;
            } else if (plan->places[i].home != IN_RESULT) {
                records[i].last_step = value->last_step;
                plan->places[i] = (Place){IN_WORK, lowest_gap(&live, records + i, s, aligned(plan->bytes[i]))};
                if (records[i].end > plan->workspace_at)
                    TRY(dlg_check_arena(model, plan->workspace_at = records[i].end));
            }
        }
    }
    return DLG_OK;
}

static int place_values(const dlg_model *model, Plan *plan) {
    const Method *method = plan->method;
    const Edges *edges = &plan->variant->edges;
    const size_t arguments = method->signature.input_count, results = method->signature.output_count;
    KEEP(edges->count, plan->places);
    KEEP(edges->output_count, plan->targets);
    for (size_t i = results; i--;) { /* a step writes a result where the caller gets it first */
        const size_t value = index_of(plan, edges->outputs[i]);
        plan->targets[i] = plan->places[value] = (Place){IN_RESULT, i};
        plan->result_at[i] = plan->results_bytes;
        TRY(dlg_check_arena(model, plan->results_bytes += aligned(plan->bytes[value])));
    }
    for (size_t i = 0; i < edges->count; i++)
        if (edges->values[i].constant != NONE) plan->places[i] = (Place){IN_CONSTANT, i};
    for (size_t i = 0; i < edges->input_count; i++)
        plan->places[index_of(plan, edges->inputs[i])] =
            i < arguments ? (Place){IN_ARGUMENT, i} : (Place){IN_STATE, method->states[i - arguments]};
    TRY(place_made_values(model, plan));
    for (size_t i = 0; i < method->changed_count; i++) {
        const size_t value = index_of(plan, edges->outputs[results + i]);
        const Place from = plan->places[value], to = plan->places[index_of(plan, edges->inputs[method->changed[i]])];
        plan->targets[results + i] = from;
        if (from.home > IN_STATE || (from.home == to.home && from.at == to.at)) continue;
        /* Replacing another input may overwrite this one, so it waits in the working memory. */
        plan->targets[results + i] = (Place){IN_WORK, plan->workspace_at};
        TRY(dlg_check_arena(model, plan->workspace_at += aligned(plan->bytes[value])));
    }
    return DLG_OK;
}

static int plan_steps(const dlg_model *model, Plan *plan, const int64_t *dimensions) {
    const Method *method = plan->method;
    uint64_t held = plan->results_bytes, most = 0;
    for (size_t i = 0; i < method->signature.input_count; i++)
        TRY(dlg_check_arena(model, held += plan->bytes[index_of(plan, plan->variant->edges.inputs[i])]));
    TRY(dlg_check_arena(model, held += plan->workspace_at));
    for (size_t s = 0; s < plan->variant->step_count; s++) {
        const Step *step = plan->variant->steps + s;
        PlannedStep *planned = plan->steps + s;
        size_t workspace;
        KEEP(step->input_count + step->output_count, planned->edges);
        for (size_t i = 0; i < step->input_count + step->output_count; i++)
            planned->edges[i] = plan->tensors[index_of(plan, step->edges[i])], planned->edges[i].data = NULL;
        const dlg_shapes shapes = {sizeof shapes,           planned->edges, planned->edges + step->input_count,
                                   method->dimension_names, dimensions,     method->dimension_count};
        TRY(dlg_backend_reshape(step->backend, step->executable, &shapes, &planned->plan, &workspace));
        planned->planned = 1;
        TRY(dlg_check_arena(model, workspace));
        if (workspace > most) most = workspace;
    }
    plan->work_bytes = plan->workspace_at + most;
    return dlg_check_arena(model, held + most);
}

/* As the caller sees them. A size that depends on the data is NONE, which each call replaces in `results`. */
static int describe_results(const dlg_model *model, Plan *plan) {
    const dlg_signature *signature = &plan->method->signature;
    KEEP(signature->output_count, plan->results);
    KEEP(signature->output_count, plan->result_types);
    KEEP(signature->output_count, plan->result_at);
    for (size_t i = 0; i < signature->output_count; i++) {
        const Value *value = plan->variant->edges.outputs[i];
        const size_t rank = (size_t)value->type.ndim;
        int64_t *shape;
        KEEP(2 * rank, shape);
        for (size_t axis = 0; axis < rank; axis++) {
            if ((shape[axis] = value->type.shape[axis]) == NONE &&
                !dlg_evaluate(plan->method, plan->dimensions, dlg_item_table(Literal_items(value->sizes), axis),
                              shape + axis))
                shape[axis] = NONE;
            shape[rank + axis] = shape[axis];
        }
        plan->results[i] = plan->result_types[i] = signature->outputs[i];
        plan->results[i].shape = shape, plan->result_types[i].shape = shape + rank;
    }
    return DLG_OK;
}

static int fill(const dlg_model *model, Plan *plan, const int64_t *shapes) {
    int64_t *dimensions;
    KEEP(plan->method->axes, plan->shapes);
    memcpy(plan->shapes, shapes, sizeof *shapes * plan->method->axes);
    KEEP(plan->method->dimension_count, dimensions);
    plan->dimensions = dimensions;
    TRY(dlg_bind_dimensions(plan->method, shapes, dimensions));
    TRY(choose_variant(plan, dimensions));
    plan->warning = warning_for(plan, dimensions);
    TRY(describe_results(model, plan));
    if (plan->variant->has_control) return DLG_OK;
    KEEP(plan->variant->step_count, plan->steps);
    TRY(size_values(model, plan, dimensions));
    TRY(place_values(model, plan));
    return plan_steps(model, plan, dimensions);
}

int dlg_plan_create(const dlg_model *model, const Method *method, const int64_t *shapes, Plan **plan) {
    TRY(dlg_zeros(model->host, 1, sizeof **plan, plan));
    (*plan)->method = method;
    const int status = fill(model, *plan, shapes);
    if (status) dlg_plan_free(model, *plan);
    return status;
}

void dlg_plan_free(const dlg_model *model, Plan *plan) {
    for (size_t s = 0; plan->steps && s < plan->variant->step_count; s++) {
        const Step *step = plan->variant->steps + s;
        if (plan->steps[s].planned) dlg_backend_forget(step->backend, step->executable, plan->steps[s].plan);
    }
    dlg_release_kept(model->host, plan->kept);
    model->host->release(model->host, plan);
}
