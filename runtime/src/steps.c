/* Reads the steps of a variant or a body, and checks that each fits the values around it. */
#include "model.h"

#define KEEP(count, pointer) TRY(dlg_keep(model->host, &model->kept, count, sizeof *(pointer), &(pointer)))

static int read_edges(dlg_model *model, Variant *variant, size_t index) {
    Step *step = variant->steps + index;
    const dlg_vector inputs = Step_inputs(step->table), outputs = Step_outputs(step->table);
    step->input_count = inputs.count, step->output_count = outputs.count;
    REQUIRE(outputs.count, "a step has no outputs");
    KEEP(inputs.count + outputs.count, step->edges);
    for (size_t i = 0; i < inputs.count + outputs.count; i++) {
        const int reads = i < inputs.count;
        const uint64_t which = reads ? dlg_item_uint(inputs, i) : dlg_item_uint(outputs, i - inputs.count);
        REQUIRE(which < variant->edges.count, "a value's index is out of range");
        Value *value = step->edges[i] = variant->edges.values + which;
        REQUIRE(!reads || value->defined, "a step reads a value before it is made");
        REQUIRE(reads || !value->defined, "a step makes a value that exists already");
        value->defined = 1, value->readers += reads, value->last_step = index;
    }
    return DLG_OK;
}

static int read_dimensions(dlg_model *model, const Method *method, dlg_vector names, Step *step) {
    KEEP(step->dimension_count = names.count, step->dimensions);
    KEEP(names.count, step->dimension_names);
    for (size_t i = 0; i < names.count; i++) {
        step->dimensions[i] = dlg_dimension_named(method, step->dimension_names[i] = dlg_item_string(names, i));
        REQUIRE(step->dimensions[i] < method->dimension_count, "a step names a dimension that its method lacks");
    }
    return DLG_OK;
}

static int read_call(dlg_model *model, const Method *method, const Variant *variant, Step *step) {
    const dlg_vector updates = Step_updates(step->table);
    Value *const *outputs = step->edges + step->input_count;
    REQUIRE(!updates.count || updates.count == step->output_count, "a step's updates do not fit its outputs");
    KEEP(step->output_count, step->updates);
    for (size_t i = 0; i < step->output_count; i++) {
        const int64_t input = updates.count ? dlg_item_int(updates, i) : NONE;
        REQUIRE(input == NONE || ((uint64_t)input < step->input_count &&
                                  dlg_may_match(&step->edges[input]->type, &outputs[i]->type)),
                "a step updates an input that it lacks, or of another type");
        step->updates[i] = (int32_t)input;
    }
    *model->last_step = step, model->last_step = &step->next;
    if (!variant->has_control) return DLG_OK;
    step->number = model->step_count++;
    return read_dimensions(model, method, Step_dimensions(step->table), step);
}

/* From `first_row` to `end_row`, the outer value is a stack of the inner ones. */
static int all_fit(Value *const *inner, size_t count, Value *const *outer, size_t outer_count, size_t first_row,
                   size_t end_row) {
    int fit = count == outer_count;
    for (size_t i = 0; fit && i < count; i++) {
        dlg_tensor type = outer[i]->type;
        if (i >= first_row && i < end_row && type.ndim--) type.shape++;
        fit = dlg_may_match(&inner[i]->type, &type);
    }
    return fit;
}

static int is_scalar(Value *const *values, size_t count, int code, int bits) {
    return count == 1 && !(*values)->type.ndim && (*values)->type.dtype.code == code &&
           (*values)->type.dtype.bits == bits;
}

static int control_fits(const Step *step) {
    Value *const *inputs = step->edges, *const *outputs = inputs + step->input_count;
    const size_t carried = step->carried, skipped = step->control == ControlKind_cond;
    if (step->control == ControlKind_measure)
        return is_scalar(inputs, step->input_count, DLG_INT, 64) &&
               is_scalar(outputs, step->output_count, DLG_INT, 64) && step->dimension_count == 1;
    int fits = skipped ? step->input_count && is_scalar(inputs, 1, DLG_BOOL, 8) : !step->dimension_count;
    fits = fits && carried <= step->output_count && all_fit(outputs, carried, inputs, carried, 0, 0);
    for (size_t i = 0; fits && i < step->body_count; i++) {
        const Edges *body = &step->bodies[i].edges;
        fits = all_fit(body->inputs, body->input_count, inputs + skipped, step->input_count - skipped, carried,
                       carried + step->scanned);
        if (step->control == ControlKind_while && !i) fits &= is_scalar(body->outputs, body->output_count, DLG_BOOL, 8);
        else
            fits &= all_fit(body->outputs, body->output_count, outputs, step->output_count, carried,
                            step->scanned ? SIZE_MAX : 0);
    }
    return fits && (step->control != ControlKind_while || carried == step->output_count);
}

static int read_control(dlg_model *model, const Method *method, Step *step, dlg_table table) {
    static const size_t BODIES[] = {[ControlKind_cond] = 2, [ControlKind_while] = 2, [ControlKind_scan] = 1};
    const dlg_vector bodies = Control_bodies(table);
    const uint64_t carried = (uint64_t)Control_carried(table), scanned = (uint64_t)Control_scanned(table);
    REQUIRE(Control_kind(table) < ControlKind_COUNT, "a step's control is of an unknown kind");
    step->control = (int)Control_kind(table), step->carried = (size_t)carried, step->scanned = (size_t)scanned;
    REQUIRE(bodies.count == BODIES[step->control], "a branch or a loop lacks bodies");
    REQUIRE(carried + scanned <= step->input_count && !scanned == (step->control != ControlKind_scan) &&
                (!carried || step->control >= ControlKind_while),
            "a loop lacks operands");
    TRY(read_dimensions(model, method, Control_defines(table), step));
    for (size_t i = 0; i < step->dimension_count; i++)
        REQUIRE(
            step->dimensions[i] >= method->shape_dimension_count && !method->dimensions[step->dimensions[i]].formula.at,
            "a dimension is given twice");
    KEEP(step->body_count = bodies.count, step->bodies);
    for (size_t i = 0; i < bodies.count; i++)
        TRY(dlg_read_steps(model, method, step->owner, dlg_item_table(bodies, i), step->bodies + i));
    REQUIRE(control_fits(step), "a branch or a loop does not fit its bodies");
    return DLG_OK;
}

int dlg_read_steps(dlg_model *model, const Method *method, Variant *owner, dlg_table table, Variant *variant) {
    const dlg_vector steps = Variant_steps(table);
    Edges *edges = &variant->edges;
    TRY(dlg_read_edges(model, method, Variant_values(table), edges));
    variant->has_control = variant != owner;
    for (size_t i = 0; i < steps.count; i++) variant->has_control |= Step_control(dlg_item_table(steps, i)).at != 0;
    if (variant->has_control) variant->first_slot = model->slot_count, model->slot_count += edges->count;
    KEEP(steps.count, variant->steps);
    for (size_t i = 0; i < steps.count; i++) {
        Step *step = variant->steps + variant->step_count++;
        *step = (Step){.table = dlg_item_table(steps, i), .owner = owner, .control = NONE};
        const dlg_table control = Step_control(step->table);
        REQUIRE(!control.at != !Step_payload(step->table).count, "a step needs a payload or a control, and not both");
        TRY(read_edges(model, variant, i));
        TRY(control.at ? read_control(model, method, step, control) : read_call(model, method, variant, step));
    }
    for (size_t i = 0; i < edges->output_count; i++) {
        REQUIRE(edges->outputs[i]->defined, "no step makes one of the outputs");
        edges->outputs[i]->readers++, edges->outputs[i]->last_step = steps.count;
    }
    for (Value *value = edges->values; value < edges->values + edges->count; value++) {
        if (value->constant == NONE || value->type.data || !value->readers) continue;
        TRY(dlg_claim(model, value->bytes));
        TRY(dlg_keep(model->host, &model->kept, value->bytes, 1, &value->type.data));
        dlg_unpack(model, value, value->type.data);
    }
    return DLG_OK;
}
