/* delegate-run --pipe: models and inputs come on standard input, and results go to standard output. So
 * `delegate verify --target` needs no files on the target. Every number is a little-endian int64.
 *
 *   it sends    "DLGPIPE1"
 *   it gets     a model: the number of its bytes, and those. It answers with a status.
 *   it gets     calls: the number of inputs, and those; or -1, after which another model may come.
 *               It answers each with a status, and if that is 0, the number of outputs, and those.
 *
 * A tensor is its type code, bits, rank, sizes and bytes. A status other than 0 is followed by a message's length and
 * text; for a model, no calls then follow. */
#pragma once

static FILE *pipe_out;

static void pipe_get(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) quit(1, "standard input", "it ended in the middle of a request");
}

static int64_t pipe_get_number(int64_t least, int64_t most) {
    int64_t number;
    pipe_get(&number, sizeof number);
    if (number < least || number > most) quit(1, "standard input", "it is not what `delegate verify --target` sends");
    return number;
}

static void *pipe_get_bytes(uint64_t bytes) {
    void *data = NULL;
    /* None to spare, so that a sanitizer sees a read past the end. */
    if (bytes >= SIZE_MAX || posix_memalign(&data, DLG_ALIGNMENT, (size_t)bytes + !bytes)) quit(1, "", "out of memory");
    return pipe_get(data, (size_t)bytes), data;
}

static void pipe_put_number(int64_t number) { fwrite(&number, sizeof number, 1, pipe_out); }

static int pipe_put_status(int status) {
    pipe_put_number(status);
    if (status) pipe_put_number((int64_t)strlen(dlg_error())), fputs(dlg_error(), pipe_out);
    return status;
}

static uint64_t pipe_bytes_of(const dlg_tensor *tensor) {
    uint64_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        const uint64_t size = (uint64_t)tensor->shape[axis];
        if (size && bytes > UINT64_MAX / size) quit(1, "standard input", "a tensor's size overflows");
        bytes *= size;
    }
    return bytes;
}

static dlg_tensor pipe_get_tensor(void) {
    dlg_tensor tensor = {.device = {DLG_CPU, 0}, .dtype.lanes = 1};
    tensor.dtype.code = (uint8_t)pipe_get_number(0, 255), tensor.dtype.bits = (uint8_t)pipe_get_number(8, 128);
    tensor.ndim = (int32_t)pipe_get_number(0, 1024), tensor.shape = items((size_t)tensor.ndim, sizeof(int64_t));
    for (int axis = 0; axis < tensor.ndim; axis++) tensor.shape[axis] = pipe_get_number(0, INT64_MAX);
    tensor.data = pipe_get_bytes(pipe_bytes_of(&tensor));
    return tensor;
}

static void pipe_put_tensor(const dlg_tensor *tensor) {
    pipe_put_number(tensor->dtype.code), pipe_put_number(tensor->dtype.bits), pipe_put_number(tensor->ndim);
    for (int axis = 0; axis < tensor->ndim; axis++) pipe_put_number(tensor->shape[axis]);
    if (pipe_bytes_of(tensor)) fwrite(tensor->data, 1, (size_t)pipe_bytes_of(tensor), pipe_out);
}

static void pipe_calls(dlg_session *session) {
    for (int64_t count; fflush(pipe_out), (count = pipe_get_number(-1, 1 << 20)) >= 0;) {
        dlg_tensor *inputs = items((size_t)count, sizeof *inputs);
        const dlg_tensor *outputs;
        size_t results;
        for (int64_t i = 0; i < count; i++) inputs[i] = pipe_get_tensor();
        if (!pipe_put_status(dlg_run(session, NULL, inputs, (size_t)count, &outputs, &results))) {
            pipe_put_number((int64_t)results);
            for (size_t i = 0; i < results; i++) pipe_put_tensor(outputs + i);
        }
        for (int64_t i = 0; i < count; i++) free(inputs[i].data), free(inputs[i].shape);
        free(inputs);
    }
}

static void pipe_serve(dlg_runtime *runtime) {
    fputs("DLGPIPE1", pipe_out);
    for (int next; fflush(pipe_out), (next = getchar()) != EOF;) {
        ungetc(next, stdin);
        const int64_t bytes = pipe_get_number(0, INT64_MAX);
        void *file = pipe_get_bytes((uint64_t)bytes);
        dlg_model *model = NULL;
        dlg_session *session = NULL;
        const int status = dlg_model_open_memory(runtime, file, (size_t)bytes, &model);
        if (!pipe_put_status(status ? status : dlg_session_create(model, &session))) pipe_calls(session);
        dlg_session_free(session), dlg_model_free(model), free(file);
    }
}

/* From here on, what a backend prints goes to standard error. */
static void pipe_open(void) {
    if (!(pipe_out = fdopen(dup(1), "wb")) || dup2(2, 1) < 0) quit(1, "standard output", strerror(errno));
}
