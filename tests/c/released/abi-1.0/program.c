/* A program as its author built it for release 0.2, which calls every function of delegate.h and prints what it sees.
 * Nothing in this folder may change.
 *
 * program MODEL [BACKEND]: with no BACKEND, it uses the one that is linked in, and opens the model from memory. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "delegate.h"

static void check(int status) {
    if (status) fprintf(stderr, "status %d: %s\n", status, dlg_error()), exit(1);
}

static void *allocate(void *live, size_t bytes) {
    ++*(atomic_int *)live;
    return aligned_alloc(DLG_ALIGNMENT, (bytes / DLG_ALIGNMENT + 1) * DLG_ALIGNMENT);
}

static void release(void *live, void *memory) {
    if (memory) --*(atomic_int *)live;
    free(memory);
}

static void print(const char *label, const dlg_tensor *tensor, int with_data) {
    printf("%s %d/%d %dx%d", label, tensor->dtype.code, tensor->dtype.bits, (int)tensor->shape[0], (int)tensor->shape[1]);
    for (int64_t i = 0; with_data && i < tensor->shape[0] * tensor->shape[1]; i++)
        printf(" %g", ((const float *)tensor->data)[i]);
    printf("\n");
}

static dlg_model *open_model(dlg_runtime *runtime, const char *path, const char *backend) {
    static _Alignas(DLG_ALIGNMENT) char bytes[1 << 14];
    dlg_model *model;
    if (backend) {
        check(dlg_runtime_load_backend(runtime, backend));
        check(dlg_model_open(runtime, path, &model));
        return model;
    }
    FILE *file = fopen(path, "rb");
    if (!file) perror(path), exit(1);
    check(dlg_runtime_add_backend(runtime, dlg_backend_entry));
    check(dlg_model_open_memory(runtime, bytes, fread(bytes, 1, sizeof bytes, file), &model));
    fclose(file);
    return model;
}

int main(int argc, char **argv) {
    atomic_int live = 0;
    const dlg_options options = {
        .size = sizeof options, .threads = 2, .context = &live, .allocate = allocate, .release = release};
    dlg_runtime *runtime;
    if (argc < 2) return 2;
    check(dlg_runtime_create(&options, &runtime));
    dlg_model *model = open_model(runtime, argv[1], argv[2]);

    const dlg_signature *signature;
    const void *note;
    size_t note_bytes, count;
    check(dlg_model_signature(model, dlg_model_method_name(model, 0), &signature));
    check(dlg_model_attachment(model, "note", &note, &note_bytes));
    printf("%s: %zu in, %zu out; %.*s\n", signature->name, signature->input_count, signature->output_count,
           (int)note_bytes, (const char *)note);
    print(signature->input_names[0], signature->inputs, 0);

    float x[] = {1, 2, 3, 4, 5, 6}, y[6];
    int64_t shape[] = {2, 3};
    const dlg_tensor input = {.data = x, .device = {DLG_CPU, 0}, .ndim = 2, .dtype = {DLG_FLOAT, 32, 1}, .shape = shape};
    dlg_tensor own = input;
    const dlg_tensor *outputs;
    dlg_session *session;
    own.data = y;
    check(dlg_session_create(model, &session));
    check(dlg_session_seed(session, 7));
    check(dlg_prepare(session, NULL, &input, 1, &outputs, &count));
    print("prepare", outputs, 0);
    check(dlg_run(session, NULL, &input, 1, &outputs, &count));
    print("run", outputs, 1);
    x[0] = -4;
    printf("refused %d\n", dlg_run(session, NULL, &input, 1, &outputs, &count) == DLG_ERROR_INPUT &&
                               strstr(dlg_error(), "cannot start with -4"));
    x[0] = 1;
    check(dlg_run_into(session, "forward", &input, 1, &own, 1));
    print("into", &own, 1);
    check(dlg_session_reset(session));
    check(dlg_run(session, "forward", &input, 1, &outputs, &count));
    print("reset", outputs, 1);
    printf("warning %d, allocated %d\n", dlg_session_warning(session) != NULL, live > 0);

    dlg_session_interrupt(session);
    dlg_runtime_free(runtime), dlg_model_free(model), dlg_session_free(session);
    printf("leaked %d\n", live);
    return 0;
}
