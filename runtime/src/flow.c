/* Runs a variant that branches, loops, or reads sizes from its data. Each step is planned when it is reached. */
#include "buffers.h"
#include "session.h"

/* A value while it is alive. */
typedef struct {
    char *data;
    Buffer *buffer; /* NULL for memory that is not the flow's: an argument, state or a constant */
    uint64_t bytes;
    int64_t *shape;
} Slot;

/* A step, prepared for one set of values of the dimensions that it mentions. */
typedef struct StepPlan {
    struct StepPlan *next;
    void *plan;
    int planned;
    size_t workspace_bytes;
    int64_t *dimensions;
    uint64_t *bytes; /* this and the next are for each edge */
    dlg_tensor edges[];
} StepPlan;

typedef struct Flow {
    dlg_session *session;
    const dlg_model *model;
    Slot *slots;
    StepPlan **plans; /* for each step, the most recent first */
    Buffers buffers;
    /* The call in progress. */
    const Method *method;
    int64_t *dimensions;
    Slot *replacements; /* of the state and the inputs that change */
    uint64_t iterations;
    int was_torn;
} Flow;

static Slot *slot_of(const Flow *flow, const Variant *variant, const Value *value) {
    return flow->slots + variant->first_slot + (value - variant->edges.values);
}

static int make_slots(Flow *flow, const Variant *variant) {
    const dlg_host *host = flow->model->host;
    size_t axes = 0;
    int64_t *shape;
    for (size_t i = 0; i < variant->edges.count; i++) axes += (size_t)variant->edges.values[i].type.ndim;
    TRY(dlg_keep(host, &flow->session->kept, axes, sizeof *shape, &shape));
    for (const Value *value = variant->edges.values; value < variant->edges.values + variant->edges.count; value++) {
        *slot_of(flow, variant, value) = (Slot){value->type.data, NULL, value->bytes, shape};
        memcpy(shape, value->type.shape, sizeof *shape * (size_t)value->type.ndim), shape += value->type.ndim;
    }
    for (const Step *step = variant->steps; step < variant->steps + variant->step_count; step++)
        for (size_t i = 0; i < step->body_count; i++) TRY(make_slots(flow, step->bodies + i));
    return DLG_OK;
}

int dlg_flow_create(dlg_session *session) {
    const dlg_model *model = session->model;
    size_t dimensions = 0, changed = 0;
    Flow *flow;
    TRY(dlg_keep(model->host, &session->kept, 1, sizeof *flow, &flow));
    flow->session = session, flow->model = model;
    TRY(dlg_keep(model->host, &session->kept, model->slot_count, sizeof *flow->slots, &flow->slots));
    TRY(dlg_keep(model->host, &session->kept, model->step_count, sizeof *flow->plans, &flow->plans));
    session->flow = flow;
    for (const Method *method = model->methods; method < model->methods + model->method_count; method++) {
        if (method->dimension_count > dimensions) dimensions = method->dimension_count;
        if (method->changed_count > changed) changed = method->changed_count;
        for (size_t i = 0; i < method->variant_count; i++)
            if (method->variants[i].has_control) TRY(make_slots(flow, method->variants + i));
    }
    TRY(dlg_keep(model->host, &session->kept, changed, sizeof *flow->replacements, &flow->replacements));
    return dlg_keep(model->host, &session->kept, dimensions, sizeof *flow->dimensions, &flow->dimensions);
}

static void free_plans(const Flow *flow, const Step *step, StepPlan *plan) {
    for (StepPlan *next; plan; plan = next) {
        if (plan->planned) dlg_backend_forget(step->backend, step->executable, plan->plan);
        next = plan->next, flow->model->host->release(flow->model->host, plan);
    }
}

void dlg_flow_free(dlg_session *session) {
    Flow *flow = session->flow;
    for (const Step *step = flow->model->steps; step; step = step->next)
        if (step->owner->has_control) free_plans(flow, step, flow->plans[step->number]);
    free_buffers(flow->model->host, &flow->buffers);
}

static void drop(Flow *flow, Slot *slot) { drop_buffer(&flow->buffers, slot->buffer), slot->buffer = NULL; }

static int allocate(Flow *flow, Slot *slot, uint64_t bytes) {
    TRY(take_buffer(flow->model, &flow->buffers, bytes, &slot->buffer));
    slot->data = bytes_in(slot->buffer), slot->bytes = bytes;
    return DLG_OK;
}

/* Gives `to`, which has no buffer, the same elements. */
static void share(Slot *to, const Slot *from, int rank) {
    to->data = from->data, to->bytes = from->bytes;
    if ((to->buffer = from->buffer)) to->buffer->users++;
    memcpy(to->shape, from->shape, sizeof *to->shape * (size_t)rank);
}

static int check_shape(const Value *value, const int64_t *found, const int64_t *wanted) {
    if (!memcmp(found, wanted, sizeof *found * (size_t)value->type.ndim)) return DLG_OK;
    return dlg_fail(DLG_ERROR_INPUT,
                    "the model cannot run on these inputs: %.80s has another shape than its place needs", value->name);
}

static int check_own_shape(const Flow *flow, const Value *value, const Slot *slot) {
    int64_t shape[MAX_RANK];
    uint64_t bytes;
    dlg_tensor wanted = value->type;
    wanted.shape = shape;
    TRY(dlg_size_value(flow->model, flow->method, flow->dimensions, value, &wanted, &bytes));
    return check_shape(value, slot->shape, shape);
}

static int fill_plan(Flow *flow, const Step *step, StepPlan *plan) {
    const size_t count = step->input_count + step->output_count;
    uint64_t held = flow->buffers.held;
    plan->bytes = (uint64_t *)(plan->edges + count), plan->dimensions = (int64_t *)(plan->bytes + count);
    int64_t *shape = plan->dimensions + step->dimension_count;
    for (size_t i = 0; i < step->dimension_count; i++)
        REQUIRE((plan->dimensions[i] = flow->dimensions[step->dimensions[i]]) != UNKNOWN,
                "a dimension is used before it has a value");
    for (size_t i = 0; i < count; shape += plan->edges[i++].ndim) {
        plan->edges[i] = step->edges[i]->type, plan->edges[i].shape = shape, plan->edges[i].data = NULL;
        TRY(dlg_size_value(flow->model, flow->method, flow->dimensions, step->edges[i], plan->edges + i,
                           plan->bytes + i));
        if (i >= step->input_count && step->updates[i - step->input_count] == NONE)
            TRY(dlg_check_arena(flow->model, held += plan->bytes[i]));
    }
    const dlg_shapes shapes = {sizeof shapes,         plan->edges,      plan->edges + step->input_count,
                               step->dimension_names, plan->dimensions, step->dimension_count};
    TRY(dlg_backend_reshape(step->backend, step->executable, &shapes, &plan->plan, &plan->workspace_bytes));
    plan->planned = 1;
    return dlg_check_arena(flow->model, plan->workspace_bytes);
}

static int make_plan(Flow *flow, const Step *step, StepPlan **plan) {
    const size_t count = step->input_count + step->output_count;
    uint64_t numbers = count + step->dimension_count;
    for (size_t i = 0; i < count; i++) numbers += (uint64_t)step->edges[i]->type.ndim;
    TRY(dlg_zeros(flow->model->host, sizeof **plan + count * sizeof(dlg_tensor) + numbers * sizeof(int64_t), 1, plan));
    const int status = fill_plan(flow, step, *plan);
    if (status) free_plans(flow, step, *plan);
    return status;
}

static int plan_fits(const Flow *flow, const Step *step, const StepPlan *plan) {
    size_t i = 0;
    while (i < step->dimension_count && plan->dimensions[i] == flow->dimensions[step->dimensions[i]]) i++;
    return i == step->dimension_count;
}

static int find_plan(Flow *flow, const Step *step, StepPlan **result) {
    StepPlan **first = flow->plans + step->number, **link = first, *plan;
    int count = 0;
    for (; *link && !plan_fits(flow, step, *link); link = &(*link)->next) count++;
    if ((plan = *link)) *link = plan->next;
    else TRY(make_plan(flow, step, &plan));
    plan->next = *first, *first = *result = plan;
    if (count < MAX_PLANS) return DLG_OK;
    for (link = first; (*link)->next;) link = &(*link)->next;
    free_plans(flow, step, *link);
    *link = NULL;
    return DLG_OK;
}

/* Whether the output is the new value of the state that it may overwrite. */
static int replaces_state(const Flow *flow, const Step *step, const Value *old, const Value *new) {
    const Method *method = flow->method;
    const Edges *edges = &step->owner->edges;
    for (size_t i = 0; i < method->write_count; i++)
        if (edges->outputs[method->signature.output_count + i] == new && edges->inputs[method->changed[i]] == old)
            return 1;
    return 0;
}

/* An output takes over an input's memory if nothing else reads that. So a loop updates what it carries in place. */
static int place_output(Flow *flow, const Variant *variant, const Step *step, size_t output, const StepPlan *plan,
                        int *changes_state) {
    const size_t edge = step->input_count + output;
    const Value *new = step->edges[edge],
                *old = step->updates[output] == NONE ? NULL : step->edges[step->updates[output]];
    const Slot *from = old && old->readers == 1 ? slot_of(flow, variant, old) : NULL;
    Slot *slot = slot_of(flow, variant, new);
    if (from && from->bytes == plan->bytes[edge] &&
        (from->buffer ? from->buffer->users == 1 && from->bytes == from->buffer->used
                      : replaces_state(flow, step, old, new))) {
        *changes_state |= !from->buffer;
        share(slot, from, 0);
    } else {
        TRY(allocate(flow, slot, plan->bytes[edge]));
    }
    memcpy(slot->shape, plan->edges[edge].shape, sizeof *slot->shape * (size_t)new->type.ndim);
    return DLG_OK;
}

static int run_call(Flow *flow, const Variant *variant, const Step *step) {
    dlg_session *session = flow->session;
    StepPlan *plan;
    Slot workspace;
    int changes_state = step->state_bytes > 0;
    TRY(find_plan(flow, step, &plan));
    for (size_t i = 0; i < step->input_count + step->output_count; i++) {
        const Slot *slot = slot_of(flow, variant, step->edges[i]);
        if (i < step->input_count) TRY(check_shape(step->edges[i], slot->shape, plan->edges[i].shape));
        else TRY(place_output(flow, variant, step, i - step->input_count, plan, &changes_state));
        plan->edges[i].data = slot->data;
    }
    TRY(allocate(flow, &workspace, plan->workspace_bytes));
    const dlg_call call = {.size = sizeof call,
                           .host = flow->model->host,
                           .plan = plan->plan,
                           .inputs = plan->edges,
                           .outputs = plan->edges + step->input_count,
                           .workspace = workspace.data,
                           .state = step->state_bytes ? session->state + step->state_at : NULL};
    const int torn_before = session->torn;
    session->torn |= changes_state;
    const int status = dlg_backend_run(step->backend, step->executable, &call);
    drop(flow, &workspace);
    return status == DLG_REFUSED ? (session->torn = torn_before, DLG_ERROR_INPUT) : status;
}

static int run_steps(Flow *flow, const Variant *variant);

static Slot *edge_of(const Flow *flow, const Variant *variant, const Step *step, size_t edge) {
    return slot_of(flow, variant, step->edges[edge]);
}

static void drop_all(Flow *flow, const Variant *variant) {
    for (size_t i = 0; i < variant->edges.count; i++) drop(flow, flow->slots + variant->first_slot + i);
}

static int define(Flow *flow, const Step *step, size_t which, int64_t size) {
    const Dimension *dimension = flow->method->dimensions + which;
    const int is_low = size < dimension->low;
    if (!is_low && size <= dimension->high) return flow->dimensions[which] = size, DLG_OK;
    return dlg_fail(DLG_ERROR_INPUT,
                    "%.80s: the data give %lld for the size %.80s, and the model takes only at %s %lld; "
                    "check the inputs",
                    step->edges[step->input_count]->name, (long long)size, dimension->name, is_low ? "least" : "most",
                    (long long)(is_low ? dimension->low : dimension->high));
}

static int run_measure(Flow *flow, const Variant *variant, const Step *step) {
    int64_t size;
    memcpy(&size, edge_of(flow, variant, step, 0)->data, sizeof size);
    share(edge_of(flow, variant, step, 1), edge_of(flow, variant, step, 0), 0);
    return define(flow, step, step->dimensions[0], size);
}

/* A result's axis that is one of the step's own dimensions gives it its value. */
static int define_by_shape(Flow *flow, const Step *step, const Value *value, const int64_t *shape) {
    for (int axis = 0; step->dimension_count && axis < value->type.ndim; axis++) {
        if (value->type.shape[axis] != NONE) continue;
        const size_t which =
            dlg_dimension_alone(flow->method, dlg_item_table(Literal_items(value->sizes), (size_t)axis));
        for (size_t i = 0; i < step->dimension_count; i++)
            if (step->dimensions[i] == which) TRY(define(flow, step, which, shape[axis]));
    }
    return DLG_OK;
}

static int run_cond(Flow *flow, const Variant *variant, const Step *step) {
    const Variant *body = step->bodies + !*edge_of(flow, variant, step, 0)->data;
    for (size_t i = 0; i < body->edges.input_count; i++)
        share(slot_of(flow, body, body->edges.inputs[i]), edge_of(flow, variant, step, i + 1),
              body->edges.inputs[i]->type.ndim);
    TRY(run_steps(flow, body));
    for (size_t i = 0; i < step->output_count; i++) {
        const Value *value = step->edges[step->input_count + i];
        share(slot_of(flow, variant, value), slot_of(flow, body, body->edges.outputs[i]), value->type.ndim);
        TRY(define_by_shape(flow, step, value, slot_of(flow, variant, value)->shape));
    }
    drop_all(flow, body);
    return DLG_OK;
}

static int count_iterations(Flow *flow, const Step *step, uint64_t more) {
    const char *name = step->edges[step->input_count]->name;
    const uint64_t limit = flow->model->runtime->options.max_iterations;
    if (flow->session->interrupted) return dlg_fail(DLG_ERROR_INPUT, "the loop %.80s was interrupted", name);
    if (more <= limit - flow->iterations) return flow->iterations += more, DLG_OK;
    return dlg_fail(DLG_ERROR_INPUT,
                    "the loop %.80s passes the limit of %llu iterations in one call; if it is meant to "
                    "run that long, raise the option max_iterations",
                    name, (unsigned long long)limit);
}

/* Between iterations, a loop holds what it carries in the slots of its results. */
static void start_loop(Flow *flow, const Variant *variant, const Step *step) {
    for (size_t i = 0; i < step->carried; i++)
        share(edge_of(flow, variant, step, step->input_count + i), edge_of(flow, variant, step, i),
              step->edges[i]->type.ndim);
}

static void enter(Flow *flow, const Variant *variant, const Step *step, const Variant *body, uint64_t row) {
    for (size_t i = 0; i < step->input_count; i++) {
        Slot given = *edge_of(flow, variant, step, i < step->carried ? step->input_count + i : i);
        if (i >= step->carried && i < step->carried + step->scanned)
            given.bytes /= (uint64_t)*given.shape++, given.data += row * given.bytes;
        share(slot_of(flow, body, body->edges.inputs[i]), &given, body->edges.inputs[i]->type.ndim);
    }
}

static int iterate(Flow *flow, const Variant *variant, const Step *step, const Variant *body, uint64_t row) {
    enter(flow, variant, step, body, row);
    for (size_t i = 0; i < step->carried; i++) drop(flow, edge_of(flow, variant, step, step->input_count + i));
    TRY(run_steps(flow, body));
    for (size_t i = 0; i < step->output_count; i++) {
        const Value *made = body->edges.outputs[i];
        const Slot *item = slot_of(flow, body, made);
        Slot *result = edge_of(flow, variant, step, step->input_count + i);
        TRY(check_shape(made, item->shape, result->shape + (i >= step->carried)));
        if (i < step->carried) share(result, item, 0);
        else if (item->bytes) memcpy(result->data + row * item->bytes, item->data, (size_t)item->bytes);
    }
    drop_all(flow, body);
    return DLG_OK;
}

static int run_while(Flow *flow, const Variant *variant, const Step *step) {
    const Variant *test = step->bodies;
    for (start_loop(flow, variant, step);;) {
        enter(flow, variant, step, test, 0);
        TRY(run_steps(flow, test));
        const int goes_on = *slot_of(flow, test, *test->edges.outputs)->data;
        drop_all(flow, test);
        if (!goes_on) return DLG_OK;
        TRY(count_iterations(flow, step, 1));
        TRY(iterate(flow, variant, step, step->bodies + 1, 0));
    }
}

static int run_scan(Flow *flow, const Variant *variant, const Step *step) {
    const int64_t length = *edge_of(flow, variant, step, step->carried)->shape;
    int fits = 1;
    TRY(count_iterations(flow, step, (uint64_t)length));
    start_loop(flow, variant, step);
    for (size_t i = step->carried; i < step->output_count; i++) {
        const Value *value = step->edges[step->input_count + i];
        Slot *stack = slot_of(flow, variant, value);
        dlg_tensor type = value->type;
        type.shape = stack->shape;
        TRY(dlg_size_value(flow->model, flow->method, flow->dimensions, value, &type, &stack->bytes));
        TRY(allocate(flow, stack, stack->bytes));
        fits &= *stack->shape == length;
    }
    for (size_t i = 0; i < step->scanned; i++)
        fits &= *edge_of(flow, variant, step, step->carried + i)->shape == length;
    if (!fits)
        return dlg_fail(DLG_ERROR_INPUT, "the model cannot run on these inputs: a scan's tensors differ in length");
    for (int64_t row = 0; row < length; row++) {
        TRY(count_iterations(flow, step, 0));
        TRY(iterate(flow, variant, step, step->bodies, (uint64_t)row));
    }
    return DLG_OK;
}

static int run_steps(Flow *flow, const Variant *variant) {
    static int (*const RUN[])(Flow *, const Variant *, const Step *) = {[ControlKind_measure] = run_measure,
                                                                        [ControlKind_cond] = run_cond,
                                                                        [ControlKind_while] = run_while,
                                                                        [ControlKind_scan] = run_scan};
    for (size_t s = 0; s < variant->step_count; s++) {
        const Step *step = variant->steps + s;
        TRY(step->control == NONE ? run_call(flow, variant, step) : RUN[step->control](flow, variant, step));
        for (size_t i = 0; i < step->input_count + step->output_count; i++) {
            Slot *slot = edge_of(flow, variant, step, i);
            if (step->control != NONE && i >= step->input_count) TRY(check_own_shape(flow, step->edges[i], slot));
            if (step->edges[i]->last_step == s) drop(flow, slot);
        }
    }
    return DLG_OK;
}

static int take_inputs(Flow *flow, const Plan *plan) {
    const Method *method = plan->method;
    const size_t arguments = method->signature.input_count;
    int64_t *shape = plan->shapes;
    for (size_t i = 0; i < method->edges.input_count; i++) {
        const Value *input = plan->variant->edges.inputs[i];
        Slot given;
        if (i < arguments) {
            given = (Slot){flow->session->arguments[i].start, NULL, flow->session->arguments[i].bytes, shape};
            shape += input->type.ndim;
            TRY(dlg_check_arena(flow->model, flow->buffers.held += given.bytes));
        } else {
            const size_t which = method->states[i - arguments];
            const Value *state = flow->model->state.outputs[which];
            given = (Slot){flow->session->state + flow->model->state_at[which], NULL, state->bytes, state->type.shape};
        }
        share(slot_of(flow, plan->variant, input), &given, input->type.ndim);
    }
    return DLG_OK;
}

int dlg_flow_run(dlg_session *session, Plan *plan) {
    Flow *flow = session->flow;
    const Method *method = flow->method = plan->method;
    const Edges *edges = &plan->variant->edges;
    flow->iterations = 0, flow->was_torn = session->torn, session->interrupted = 0;
    for (size_t i = 0; i < flow->model->slot_count; i++) flow->slots[i].buffer = NULL;
    drop_all_buffers(&flow->buffers);
    memcpy(flow->dimensions, plan->dimensions, sizeof *flow->dimensions * method->dimension_count);
    TRY(take_inputs(flow, plan));
    TRY(run_steps(flow, plan->variant));
    plan->results_bytes = 0;
    for (size_t i = 0; i < method->signature.output_count; i++) {
        const Slot *slot = slot_of(flow, plan->variant, edges->outputs[i]);
        TRY(check_own_shape(flow, edges->outputs[i], slot));
        memcpy(plan->results[i].shape, slot->shape, sizeof *slot->shape * (size_t)edges->outputs[i]->type.ndim);
        plan->result_at[i] = plan->results_bytes;
        TRY(dlg_check_arena(flow->model, plan->results_bytes += aligned(slot->bytes)));
    }
    return DLG_OK;
}

int dlg_flow_finish(dlg_session *session, const Plan *plan) {
    Flow *flow = session->flow;
    const Method *method = plan->method;
    const Edges *edges = &plan->variant->edges;
    Value *const *replacements = edges->outputs + method->signature.output_count;
    for (size_t i = 0; i < method->signature.output_count; i++) {
        const Slot *slot = slot_of(flow, plan->variant, edges->outputs[i]);
        if (slot->bytes) memcpy(session->outputs[i].start, slot->data, (size_t)slot->bytes);
    }
    for (size_t i = 0; i < method->changed_count; i++) {
        const Slot *old = slot_of(flow, plan->variant, edges->inputs[method->changed[i]]);
        const Slot *new = slot_of(flow, plan->variant, replacements[i]);
        Slot *kept = flow->replacements + i;
        TRY(check_shape(replacements[i], new->shape, old->shape));
        *kept = *new;
        if (new->buffer || new->data == old->data || !new->bytes) continue;
        TRY(allocate(flow, kept, new->bytes)); /* it may lie in another input, which replacing overwrites */
        memcpy(kept->data, new->data, (size_t)new->bytes);
    }
    for (size_t i = 0; i < method->changed_count; i++) {
        const Slot *old = slot_of(flow, plan->variant, edges->inputs[method->changed[i]]),
                   *new = flow->replacements + i;
        if (old->bytes && new->data != old->data) memcpy(old->data, new->data, (size_t)old->bytes);
    }
    session->torn = flow->was_torn;
    return DLG_OK;
}
