/* Checks a call's arguments, and runs its plan. */
#include "session.h"

static int has_room(Block block, uint64_t bytes) { return block.memory && block.bytes >= bytes; }

static int grow(const dlg_host *host, Block *block, uint64_t bytes) {
    if (has_room(*block, bytes)) return DLG_OK;
    host->release(host, block->memory);
    block->bytes = 0;
    TRY(dlg_allocate(host, bytes, &block->memory));
    block->bytes = bytes;
    return DLG_OK;
}

int dlg_session_reset(dlg_session *session) {
    if (!session) return dlg_fail(DLG_ERROR_USAGE, "dlg_session_reset needs a session");
    const dlg_model *model = session->model;
    session->torn = 1;
    for (size_t i = 0; i < model->state.output_count; i++)
        dlg_unpack(model, model->state.outputs[i], session->state + model->state_at[i]);
    for (const Step *step = model->steps; step; step = step->next)
        TRY(dlg_backend_reset(step->backend, step->executable, session->state + step->state_at, step->state_bytes));
    session->torn = 0;
    return dlg_session_seed(session, session->seed);
}

int dlg_session_seed(dlg_session *session, uint64_t seed) {
    if (!session) return dlg_fail(DLG_ERROR_USAGE, "dlg_session_seed needs a session");
    const dlg_model *model = session->model;
    const uint64_t generator[2] = {session->seed = seed, 0};
    if (model->generator < model->state.output_count)
        memcpy(session->state + model->state_at[model->generator], generator, sizeof generator);
    return DLG_OK;
}

void dlg_session_interrupt(dlg_session *session) {
    if (session) session->interrupted = 1;
}

static int fill(dlg_session *session, const dlg_model *model) {
    size_t axes = 0, arguments = 0, outputs = 0;
    for (const Method *method = model->methods; method < model->methods + model->method_count; method++) {
        if (method->axes > axes) axes = method->axes;
        if (method->signature.input_count > arguments) arguments = method->signature.input_count;
        if (method->signature.output_count > outputs) outputs = method->signature.output_count;
    }
    TRY(dlg_keep(model->host, &session->kept, model->method_count, sizeof(Plan *), &session->plans));
    TRY(dlg_keep(model->host, &session->kept, axes, sizeof(int64_t), &session->shapes));
    TRY(dlg_keep(model->host, &session->kept, arguments, sizeof(Span), &session->arguments));
    TRY(dlg_keep(model->host, &session->kept, outputs, sizeof(Span), &session->outputs));
    TRY(dlg_allocate(model->host, model->state_bytes, &session->state));
    if (model->slot_count) TRY(dlg_flow_create(session));
    return dlg_session_reset(session);
}

int dlg_session_create(dlg_model *model, dlg_session **result) {
    dlg_session *session;
    if (result) *result = NULL;
    if (!model || !result) return dlg_fail(DLG_ERROR_USAGE, "dlg_session_create needs a model, and a place for it");
    TRY(dlg_zeros(model->host, 1, sizeof *session, &session));
    session->model = model, model->users++;
    const int status = fill(session, model);
    if (status) dlg_session_free(session);
    else *result = session;
    return status;
}

void dlg_session_free(dlg_session *session) {
    if (!session) return;
    dlg_model *model = session->model;
    const dlg_host *host = model->host;
    for (size_t i = 0; session->plans && i < model->method_count; i++)
        for (Plan *plan = session->plans[i], *next; plan; plan = next) next = plan->next, dlg_plan_free(model, plan);
    if (session->flow) dlg_flow_free(session);
    void *const blocks[] = {session->state, session->work.memory, session->results.memory, session->spare.memory};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) host->release(host, blocks[i]);
    dlg_release_kept(host, session->kept);
    host->release(host, session);
    dlg_model_free(model);
}

static int wrong(const char *side, const char *name, const char *problem) {
    return dlg_fail(DLG_ERROR_INPUT, "the %s %.80s %s", side, name, problem);
}

static int wrong_type(const char *side, const char *name, const dlg_tensor *wanted, const dlg_tensor *given) {
    return dlg_fail(DLG_ERROR_INPUT, "the %s %.80s must be %s, and got %s", side, name, dlg_type_text(wanted).text,
                    dlg_type_text(given).text);
}

/* Everything but the sizes. Without `needs_data`, only the type counts. */
static int check_tensor(const char *side, const char *name, const dlg_tensor *wanted, const dlg_tensor *given,
                        int needs_data, Span *span) {
    if (given->ndim > 0 && !given->shape) return wrong(side, name, "has no shape; set it");
    if (!dlg_same_dtype(given->dtype, wanted->dtype) || given->ndim != wanted->ndim)
        return wrong_type(side, name, wanted, given);
    for (int axis = 0; axis < given->ndim; axis++)
        if (given->shape[axis] < 0) return wrong(side, name, "has a negative size");
    if (!dlg_bytes_of(given, 0, &span->bytes)) return wrong(side, name, "is larger than any memory");
    span->start = (char *)((uintptr_t)given->data + (uintptr_t)given->byte_offset);
    if (!needs_data || !span->bytes) return DLG_OK;
    if (!given->data) return wrong(side, name, "has no data; set it");
    if (given->device.device_type != DLG_CPU)
        return wrong(side, name, "must be on the CPU; set its device to {DLG_CPU, 0}");
    if ((uintptr_t)span->start % (given->dtype.bits / (given->dtype.code == DLG_COMPLEX ? 16 : 8)))
        return wrong(side, name, "is not aligned to its elements; copy it");
    int64_t stride = 1;
    for (int axis = given->ndim; given->strides && axis--; stride *= given->shape[axis])
        if (given->shape[axis] > 1 && given->strides[axis] != stride)
            return wrong(side, name, "has gaps or permuted axes; make it contiguous");
    return DLG_OK;
}

static int read_arguments(dlg_session *session, const Method *method, const dlg_tensor *inputs, size_t count,
                          int needs_data) {
    const dlg_signature *signature = &method->signature;
    int64_t *shape = session->shapes;
    if (count != signature->input_count || (count && !inputs))
        return dlg_fail(DLG_ERROR_INPUT, "%.80s takes %llu inputs, and got %llu; dlg_model_signature lists them",
                        signature->name, (unsigned long long)signature->input_count,
                        (unsigned long long)(inputs ? count : 0));
    for (size_t i = 0; i < count; i++) {
        const char *name = signature->input_names[i];
        const int is_number = method->kinds[i] == LEAF_NUMBER;
        Span *span = session->arguments + i;
        TRY(check_tensor("input", name, signature->inputs + i, inputs + i, needs_data || is_number, span));
        for (int axis = 0; axis < inputs[i].ndim; axis++) *shape++ = inputs[i].shape[axis];
        if (method->kinds[i] == LEAF_COMPLEX) *shape++ = 2;
        if (!is_number) continue;
        memcpy(shape, span->start, sizeof *shape);
        if (*shape < 0 || *shape >> 60) return wrong("input", name, "must be an integer from 0 up");
        shape[1] = 0, shape += 2, span->bytes = 0;
    }
    return DLG_OK;
}

static int find_plan(dlg_session *session, const Method *method, Plan **result) {
    Plan **first = session->plans + (method - session->model->methods), **link = first, *plan;
    int count = 0;
    for (; *link && memcmp((*link)->shapes, session->shapes, sizeof(int64_t) * method->axes); link = &(*link)->next)
        count++;
    if ((plan = *link)) *link = plan->next;
    else TRY(dlg_plan_create(session->model, method, session->shapes, &plan));
    plan->next = *first, *first = *result = plan;
    if (count < MAX_PLANS) return DLG_OK;
    for (link = first; (*link)->next;) link = &(*link)->next;
    dlg_plan_free(session->model, *link);
    *link = NULL;
    return DLG_OK;
}

static int begin(dlg_session *session, const char *name, const dlg_tensor *inputs, size_t count, int needs_data,
                 Plan **plan) {
    const Method *method;
    if (!session) return dlg_fail(DLG_ERROR_USAGE, "a call needs a session");
    session->warning = NULL;
    TRY(dlg_find_method(session->model, name, &method));
    TRY(read_arguments(session, method, inputs, count, needs_data));
    TRY(find_plan(session, method, plan));
    session->warning = (*plan)->warning;
    return grow(session->model->host, &session->work, (*plan)->work_bytes);
}

static int overlap(Span a, Span b) {
    const uintptr_t first = (uintptr_t)a.start, second = (uintptr_t)b.start;
    return a.bytes && b.bytes && (first < second ? second - first < a.bytes : first - second < b.bytes);
}

/* The first of `count` spans, `own` aside, that shares memory with `span`; or `count`. */
static size_t first_overlap(Span span, const Span *others, size_t count, const Span *own) {
    size_t found = 0;
    while (found < count && (others + found == own || !overlap(span, others[found]))) found++;
    return found;
}

static char *address(const dlg_session *session, const Plan *plan, Place place) {
    switch (place.home) {
        case IN_ARGUMENT: return session->arguments[place.at].start;
        case IN_STATE: return session->state + session->model->state_at[place.at];
        case IN_CONSTANT: return plan->variant->edges.values[place.at].type.data;
        case IN_WORK: return session->work.memory + place.at;
        default: return session->outputs[place.at].start;
    }
}

static void copy(const dlg_session *session, const Plan *plan, Place to, Place from, uint64_t bytes) {
    if (bytes && (to.home != from.home || to.at != from.at))
        memcpy(address(session, plan, to), address(session, plan, from), (size_t)bytes);
}

static int check_changes(const dlg_session *session, const Plan *plan) {
    const Method *method = plan->method;
    const size_t count = method->signature.input_count;
    if (session->torn && (method->edges.input_count > count || plan->variant->owns_state))
        return dlg_fail(DLG_ERROR_USAGE,
                        "an earlier call stopped while it was changing the state; call dlg_session_reset");
    for (size_t i = method->write_count; i < method->changed_count; i++) {
        const Span *changed = session->arguments + method->changed[i];
        const size_t other = first_overlap(*changed, session->arguments, count, changed);
        if (other < count)
            return dlg_fail(DLG_ERROR_INPUT,
                            "the model changes its input %.80s, which shares memory with %.80s; pass a copy",
                            method->signature.input_names[method->changed[i]], method->signature.input_names[other]);
    }
    return DLG_OK;
}

/* With control, the steps run first, since only then are the results' sizes known. */
static int run_control(dlg_session *session, Plan *plan) {
    if (!plan->variant->has_control) return DLG_OK;
    TRY(check_changes(session, plan));
    return dlg_flow_run(session, plan);
}

static int execute(dlg_session *session, const Plan *plan) {
    const Method *method = plan->method;
    const Variant *variant = plan->variant;
    const Edges *edges = &variant->edges;
    const int was_torn = session->torn;
    if (variant->has_control) return dlg_flow_finish(session, plan);
    TRY(check_changes(session, plan));
    for (size_t s = 0; s < variant->step_count; s++) {
        const Step *step = variant->steps + s;
        dlg_tensor *tensors = plan->steps[s].edges;
        for (size_t i = 0; i < step->input_count + step->output_count; i++)
            tensors[i].data = address(session, plan, plan->places[step->edges[i] - edges->values]);
        const dlg_call call = {.size = sizeof call,
                               .host = session->model->host,
                               .plan = plan->steps[s].plan,
                               .inputs = tensors,
                               .outputs = tensors + step->input_count,
                               .workspace = session->work.memory + plan->workspace_at,
                               .state = step->state_bytes ? session->state + step->state_at : NULL};
        const int torn_before = session->torn;
        session->torn |= plan->steps[s].changes_state;
        const int status = dlg_backend_run(step->backend, step->executable, &call);
        if (status == DLG_REFUSED) return session->torn = torn_before, DLG_ERROR_INPUT;
        TRY(status);
    }
    for (size_t i = 0; i < edges->output_count; i++) {
        const ptrdiff_t value = edges->outputs[i] - edges->values;
        copy(session, plan, plan->targets[i], plan->places[value], plan->bytes[value]);
    }
    for (size_t i = 0; i < method->changed_count; i++) {
        const ptrdiff_t old = edges->inputs[method->changed[i]] - edges->values;
        copy(session, plan, plan->places[old], plan->targets[method->signature.output_count + i], plan->bytes[old]);
    }
    session->torn = was_torn;
    return DLG_OK;
}

static int holds_an_argument(const dlg_session *session, const Plan *plan, Block block) {
    const size_t count = plan->method->signature.input_count;
    return first_overlap((Span){block.memory, block.bytes}, session->arguments, count, NULL) < count;
}

static int clear_outputs(const dlg_tensor **outputs, size_t *output_count) {
    if (!outputs || !output_count)
        return dlg_fail(DLG_ERROR_USAGE, "a call needs places for its outputs and their count");
    *outputs = NULL, *output_count = 0;
    return DLG_OK;
}

int dlg_run(dlg_session *session, const char *method, const dlg_tensor *inputs, size_t input_count,
            const dlg_tensor **outputs, size_t *output_count) {
    Plan *plan;
    TRY(clear_outputs(outputs, output_count));
    TRY(begin(session, method, inputs, input_count, 1, &plan));
    const Block last = session->results, spare = session->spare;
    const int last_is_read = holds_an_argument(session, plan, last),
              spare_is_read = holds_an_argument(session, plan, spare);
    if (last_is_read && spare_is_read)
        return dlg_fail(DLG_ERROR_INPUT, "an input is a result from before the last call; copy a result to keep it");
    TRY(run_control(session, plan));
    if (last_is_read ||
        (!spare_is_read && !has_room(last, plan->results_bytes) && has_room(spare, plan->results_bytes)))
        session->results = spare, session->spare = last;
    TRY(grow(session->model->host, &session->results, plan->results_bytes));
    const size_t count = plan->method->signature.output_count;
    for (size_t i = 0; i < count; i++)
        plan->results[i].data = session->outputs[i].start = session->results.memory + plan->result_at[i];
    TRY(execute(session, plan));
    *outputs = plan->results, *output_count = count;
    return DLG_OK;
}

/* It leaves the last results as they are, since they may be what the next call takes. */
int dlg_prepare(dlg_session *session, const char *method, const dlg_tensor *inputs, size_t input_count,
                const dlg_tensor **outputs, size_t *output_count) {
    Plan *plan;
    TRY(clear_outputs(outputs, output_count));
    TRY(begin(session, method, inputs, input_count, 0, &plan));
    if (!has_room(session->results, plan->results_bytes))
        TRY(grow(session->model->host, &session->spare, plan->results_bytes));
    *outputs = plan->result_types, *output_count = plan->method->signature.output_count;
    return DLG_OK;
}

const char *dlg_session_warning(const dlg_session *session) { return session ? session->warning : NULL; }

int dlg_run_into(dlg_session *session, const char *method, const dlg_tensor *inputs, size_t input_count,
                 const dlg_tensor *outputs, size_t count) {
    Plan *plan;
    TRY(begin(session, method, inputs, input_count, 1, &plan));
    const dlg_signature *signature = &plan->method->signature;
    if (count != signature->output_count || (count && !outputs))
        return dlg_fail(DLG_ERROR_INPUT, "%.80s gives %llu outputs, and got room for %llu; dlg_prepare lists them",
                        signature->name, (unsigned long long)signature->output_count,
                        (unsigned long long)(outputs ? count : 0));
    for (size_t i = 0; i < count; i++) {
        const dlg_tensor *wanted = plan->result_types + i;
        const char *name = signature->output_names[i];
        Span *span = session->outputs + i;
        for (int axis = 0; axis < wanted->ndim; axis++)
            if (wanted->shape[axis] < 0)
                return wrong("output", name, "has a size that depends on the data; use dlg_run");
        TRY(check_tensor("output", name, wanted, outputs + i, 1, span));
        for (int axis = 0; axis < wanted->ndim; axis++)
            if (outputs[i].shape[axis] != wanted->shape[axis]) return wrong_type("output", name, wanted, outputs + i);
        if (first_overlap(*span, session->arguments, input_count, NULL) < input_count ||
            first_overlap(*span, session->outputs, i, NULL) < i)
            return wrong("output", name, "shares memory with an input or another output; give it its own");
    }
    TRY(run_control(session, plan));
    return execute(session, plan);
}
