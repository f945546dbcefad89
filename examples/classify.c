/* Classifies an image with no Python. `make demo` builds and runs it.
 *
 *     classify MODEL.dlg BACKEND_LIBRARY PIXELS LOGITS
 *
 * PIXELS holds the model's input as raw float32, and LOGITS gets its output so. The labels are in the model's file. */
#include <delegate.h>
#include <stdio.h>
#include <stdlib.h>

static void fail(const char *problem) {
    fprintf(stderr, "classify: %s\n", problem);
    exit(1);
}

static void check(int status) {
    if (status) fail(dlg_error());
}

static size_t elements(const dlg_tensor *tensor) {
    size_t count = 1;
    if (tensor->dtype.code != DLG_FLOAT || tensor->dtype.bits != 32) fail("the model must take and give float32");
    for (int axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] < 1) fail("the model must have fixed sizes");
        count *= (size_t)tensor->shape[axis];
    }
    return count;
}

/* The attachment "labels" has one on each line. */
static void print_label(const dlg_model *model, size_t index) {
    const void *data;
    size_t bytes;
    check(dlg_model_attachment(model, "labels", &data, &bytes));
    const char *text = data;
    for (size_t at = 0, line = 0; at < bytes; line += text[at++] == '\n')
        if (line == index && text[at] != '\n') putchar(text[at]);
    putchar('\n');
}

int main(int count, char **words) {
    dlg_runtime *runtime;
    dlg_model *model;
    dlg_session *session;
    const dlg_signature *forward;
    if (count != 5) fail("give MODEL.dlg BACKEND_LIBRARY PIXELS LOGITS");
    check(dlg_runtime_create(NULL, &runtime));
    check(dlg_runtime_load_backend(runtime, words[2]));
    check(dlg_model_open(runtime, words[1], &model));
    check(dlg_session_create(model, &session));
    check(dlg_model_signature(model, NULL, &forward));
    if (forward->input_count != 1 || forward->output_count != 1) fail("the model must have one input and one output");

    dlg_tensor image = forward->inputs[0];
    const size_t pixels = elements(&image);
    FILE *file = fopen(words[3], "rb");
    if (!(image.data = calloc(pixels, sizeof(float)))) fail("out of memory");
    if (!file || fread(image.data, sizeof(float), pixels, file) != pixels || fgetc(file) != EOF)
        fail("PIXELS is missing, or is not of the input's size");
    fclose(file);

    const dlg_tensor *outputs;
    size_t output_count, best = 0;
    check(dlg_run(session, NULL, &image, 1, &outputs, &output_count));
    const float *logits = outputs[0].data;
    const size_t classes = elements(outputs);
    for (size_t i = 1; i < classes; i++)
        if (logits[i] > logits[best]) best = i;
    print_label(model, best);
    if (!(file = fopen(words[4], "wb")) || fwrite(logits, sizeof(float), classes, file) != classes || fclose(file))
        fail("cannot write LOGITS");

    free(image.data);
    dlg_session_free(session);
    dlg_model_free(model);
    dlg_runtime_free(runtime);
    return 0;
}
