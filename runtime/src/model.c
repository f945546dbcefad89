/* Opens a file: checksums, then structure, then meaning, and only then the backends. */
#include "model.h"

#include <stdio.h>

int dlg_keep(const dlg_host *host, Kept **list, uint64_t count, size_t item_bytes, void *result) {
    Kept *block;
    const int overflows = count > (UINT64_MAX >> 4) / item_bytes;
    TRY(dlg_zeros(host, overflows ? UINT64_MAX : sizeof *block + count * item_bytes, 1, &block));
    block->next = *list, *list = block;
    const void *memory = block + 1;
    memcpy(result, &memory, sizeof memory);
    return DLG_OK;
}

void dlg_release_kept(const dlg_host *host, Kept *list) {
    for (Kept *next; list; list = next) next = list->next, host->release(host, list);
}

static int find_backend(dlg_model *model, Step *step) {
    const char *name = Step_backend(step->table);
    const dlg_vector ops = Step_ops(step->table);
    if (!*name)
        return dlg_fail(DLG_ERROR_BACKEND,
                        "has a host step (%.80s%s), which runs only under Python; lower with strict=True and a "
                        "backend that takes it. `delegate inspect` says why none did",
                        ops.count ? dlg_item_string(ops, 0) : "", ops.count > 1 ? ", ..." : "");
    if ((step->backend = dlg_backend_named(model->runtime, name))) return DLG_OK;
    if (!Step_native(step->table))
        return dlg_fail(DLG_ERROR_BACKEND,
                        "needs the backend %.80s, which runs only under Python; lower to a backend "
                        "that has a library, such as xnnpack_like",
                        name);
    return dlg_fail(DLG_ERROR_BACKEND,
                    "needs the backend %.80s; add it with dlg_runtime_load_backend first, "
                    "or with delegate-run's --backend. `delegate config` gives its library",
                    name);
}

static int shared_pointer(dlg_model *model, Backend *backend, void ***pointer) {
    Shared *shared = model->shared;
    while (shared && shared->backend != backend) shared = shared->next;
    if (!shared) {
        TRY(dlg_keep(model->host, &model->kept, 1, sizeof *shared, &shared));
        shared->backend = backend, shared->next = model->shared, model->shared = shared;
    }
    *pointer = &shared->pointer;
    return DLG_OK;
}

static int reserve_state(dlg_model *model, uint64_t bytes, size_t *at) {
    TRY(dlg_claim(model, bytes >> 60 ? (uint64_t)1 << 60 : bytes));
    REQUIRE(model->state_bytes + aligned(bytes) <= SIZE_MAX / 2, "its state is larger than the address space");
    *at = model->state_bytes, model->state_bytes += (size_t)aligned(bytes);
    return DLG_OK;
}

static int create_with(dlg_model *model, Step *step, Kept **scratch) {
    const dlg_vector nested = Step_payload(step->table);
    dlg_buffer buffer = {model->program.data + nested.at, nested.count, 0};
    const dlg_table payload = dlg_root(&buffer, NULL);
    const dlg_vector data = Payload_data(payload), listed = Payload_blobs(payload);
    dlg_blob *blobs;
    dlg_tensor *edges;
    void **shared;
    TRY(dlg_keep(model->host, scratch, listed.count, sizeof *blobs, &blobs));
    TRY(dlg_keep(model->host, scratch, step->input_count + step->output_count, sizeof *edges, &edges));
    TRY(shared_pointer(model, step->backend, &shared));
    for (size_t i = 0; i < listed.count; i++) TRY(dlg_read_blob(model, dlg_item_table(listed, i), blobs + i));
    for (size_t i = 0; i < step->input_count + step->output_count; i++)
        edges[i] = step->edges[i]->type, edges[i].data = NULL;
    for (size_t i = 0; i < step->output_count; i++)
        if (!(step->backend->table.flags & DLG_UPDATES_IN_PLACE)) step->updates[i] = NONE;
    const dlg_step given = {.size = sizeof given,
                            .host = model->host,
                            .data = buffer.data + data.at,
                            .data_bytes = data.count,
                            .target = Payload_target(payload),
                            .blobs = blobs,
                            .blob_count = listed.count,
                            .inputs = edges,
                            .outputs = edges + step->input_count,
                            .input_count = step->input_count,
                            .output_count = step->output_count,
                            .updates = step->updates,
                            .shared = shared};
    const int status = dlg_backend_create(step->backend, &given, &step->executable, &step->state_bytes);
    if (status) return dlg_fail_within(status, "does not load on %.80s: ", step->backend->table.name);
    step->created = 1;
    return reserve_state(model, step->state_bytes, &step->state_at);
}

static int create_step(dlg_model *model, Step *step) {
    Kept *scratch = NULL;
    const int status = create_with(model, step, &scratch);
    dlg_release_kept(model->host, scratch);
    step->owner->owns_state |= step->state_bytes > 0;
    return status;
}

static int read_state(dlg_model *model, dlg_table root) {
    TRY(dlg_read_edges(model, NULL, Program_state(root), &model->state));
    TRY(dlg_keep(model->host, &model->kept, model->state.output_count, sizeof(size_t), &model->state_at));
    model->generator = model->state.output_count;
    for (size_t i = 0; i < model->state.output_count; i++) {
        const Value *state = model->state.outputs[i];
        REQUIRE(state->constant != NONE, "a state has no initial value");
        for (size_t j = 0; j < i; j++)
            REQUIRE(strcmp(state->name, model->state.outputs[j]->name), "a name is repeated");
        TRY(reserve_state(model, state->bytes, model->state_at + i));
        if (strcmp(state->name, ".generator")) continue;
        REQUIRE(
            dlg_may_match(&state->type, &(dlg_tensor){.ndim = 1, .dtype = {DLG_INT, 64, 1}, .shape = (int64_t[]){2}}),
            "the generator is not int64[2]");
        model->generator = i;
    }
    return DLG_OK;
}

/* Planning a method whose sizes are fixed finds its faults and packs its weights now, and not at the first call. */
static int try_plan(dlg_model *model, const Method *method) {
    int64_t *shapes;
    Plan *plan;
    TRY(dlg_keep(model->host, &model->kept, method->axes, sizeof *shapes, &shapes));
    for (size_t i = 0, at = 0; i < method->signature.input_count; i++)
        for (int axis = 0; axis < method->edges.inputs[i]->type.ndim; axis++)
            REQUIRE((shapes[at++] = method->edges.inputs[i]->type.shape[axis]) >= 0, "no input's shape gives a size");
    const int status = dlg_plan_create(model, method, shapes, &plan);
    if (status) return dlg_fail_within(status == DLG_ERROR_INPUT ? DLG_ERROR_FORMAT : status, "cannot be planned: ");
    dlg_plan_free(model, plan);
    return DLG_OK;
}

static int load(dlg_model *model) {
    TRY(dlg_open_container(model));
    TRY(dlg_check_structure(&model->program, &model->runtime->options));
    const dlg_table root = dlg_root(&model->program, NULL);
    const dlg_vector methods = Program_methods(root);
    model->constants = Program_constants(root), model->attachments = Program_attachments(root);
    TRY(dlg_check_constants(model));
    for (size_t i = 0; i < model->attachments.count; i++)
        TRY(dlg_read_blob(model, dlg_item_table(model->attachments, i), &(dlg_blob){0}));
    TRY(read_state(model, root));
    REQUIRE(methods.count, "it has no methods");
    TRY(dlg_keep(model->host, &model->kept, methods.count, sizeof(Method), &model->methods));
    for (size_t i = 0; i < methods.count; i++) {
        TRY(dlg_read_method(model, dlg_item_table(methods, i), model->methods + model->method_count++));
        for (size_t j = 0; j < i; j++)
            REQUIRE(strcmp(model->methods[i].signature.name, model->methods[j].signature.name), "a name is repeated");
    }
    REQUIRE(!model->program.damaged, "an index is out of range");
    for (Step *step = model->steps; step; step = step->next) TRY(find_backend(model, step));
    for (Step *step = model->steps; step; step = step->next) TRY(create_step(model, step));
    for (size_t i = 0; i < methods.count; i++)
        if (!model->methods[i].shape_dimension_count) TRY(try_plan(model, model->methods + i));
    if (model->opened) dlg_platform_release_pages(&model->runtime->options, model->file, model->file_bytes);
    return DLG_OK;
}

/* With a `path`, the model owns the bytes from here on. */
static int open_bytes(dlg_runtime *runtime, const char *path, const void *data, size_t bytes, dlg_model **result) {
    dlg_model *model;
    int status = (uintptr_t)data % DLG_ALIGNMENT
                     ? dlg_fail(DLG_ERROR_USAGE, "a file's bytes must be aligned to %d in memory", DLG_ALIGNMENT)
                     : dlg_zeros(&runtime->host, 1, sizeof *model, &model);
    if (status && path) runtime->options.close_file(runtime->options.context, data, bytes);
    if (status) return status;
    runtime->users++;
    model->runtime = runtime, model->host = &runtime->host, model->last_step = &model->steps, model->users = 1;
    model->file = data, model->file_bytes = bytes, model->opened = path != NULL;
    if (!(status = load(model))) return *result = model, DLG_OK;
    dlg_model_free(model);
    return dlg_fail_within(status, status == DLG_ERROR_MEMORY ? "%.200s: " : "%.200s ", path ? path : "the file");
}

int dlg_model_open_memory(dlg_runtime *runtime, const void *data, size_t bytes, dlg_model **model) {
    if (model) *model = NULL;
    if (!runtime || !model || (!data && bytes))
        return dlg_fail(DLG_ERROR_USAGE, "dlg_model_open_memory needs a runtime, bytes, and a place for the model");
    return open_bytes(runtime, NULL, data, bytes, model);
}

int dlg_model_open(dlg_runtime *runtime, const char *path, dlg_model **model) {
    const void *data = NULL;
    size_t bytes = 0;
    if (model) *model = NULL;
    if (!runtime || !path || !model)
        return dlg_fail(DLG_ERROR_USAGE, "dlg_model_open needs a runtime, a path, and a place for the model");
    const dlg_options *options = &runtime->options;
    if (!options->open_file)
        return dlg_fail(DLG_ERROR_USAGE, "this build reads no files; use dlg_model_open_memory, or give open_file");
    const char *problem = options->open_file(options->context, path, &data, &bytes);
    if (problem)
        return dlg_fail(DLG_ERROR_FORMAT, "cannot read %.200s: %.200s; give the path of a saved .dlg file", path,
                        problem);
    return open_bytes(runtime, path, data, bytes, model);
}

void dlg_model_free(dlg_model *model) {
    if (!model || --model->users) return;
    dlg_runtime *runtime = model->runtime;
    for (const Step *step = model->steps; step; step = step->next)
        if (step->created) dlg_backend_destroy(step->backend, step->executable);
    dlg_release_kept(model->host, model->kept);
    if (model->opened) runtime->options.close_file(runtime->options.context, model->file, model->file_bytes);
    runtime->host.release(&runtime->host, model);
    dlg_runtime_free(runtime);
}

int dlg_find_method(const dlg_model *model, const char *name, const Method **method) {
    char names[256] = "";
    for (*method = model->methods; *method < model->methods + model->method_count; ++*method)
        if (name ? !strcmp((*method)->signature.name, name)
                 : model->method_count == 1 || !strcmp((*method)->signature.name, "forward"))
            return DLG_OK;
    for (size_t i = 0, length = 0; i < model->method_count && length < sizeof names; i++)
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%.80s", i ? ", " : "",
                                   model->methods[i].signature.name);
    return dlg_fail(DLG_ERROR_INPUT, "the program has no method %.80s; it has %s", name ? name : "forward", names);
}

const char *dlg_model_method_name(const dlg_model *model, size_t index) {
    return model && index < model->method_count ? model->methods[index].signature.name : NULL;
}

int dlg_model_signature(const dlg_model *model, const char *name, const dlg_signature **signature) {
    const Method *method;
    if (!model || !signature) return dlg_fail(DLG_ERROR_USAGE, "dlg_model_signature needs a model, and a place for it");
    TRY(dlg_find_method(model, name, &method));
    *signature = &method->signature;
    return DLG_OK;
}

int dlg_model_attachment(const dlg_model *model, const char *name, const void **data, size_t *bytes) {
    if (!model || !name || !data || !bytes)
        return dlg_fail(DLG_ERROR_USAGE, "dlg_model_attachment needs a model, a name, and places for the results");
    for (size_t i = 0; i < model->attachments.count; i++) {
        dlg_blob blob;
        TRY(dlg_read_blob(model, dlg_item_table(model->attachments, i), &blob));
        if (!strcmp(blob.name, name)) return *data = blob.data, *bytes = blob.bytes, DLG_OK;
    }
    return dlg_fail(DLG_ERROR_INPUT, "the file has no attachment %.80s; `delegate inspect` lists those it has", name);
}
