/* Generates token ids with no Python, taking the likeliest each time. See docs/text.md.
 *
 *     generate MODEL.dlg BACKEND_LIBRARY COUNT TOKEN...
 *
 * The model comes from `delegate lower hf:NAME`. The TOKENs are the prompt's ids, and the next COUNT are printed. */
#include <delegate.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHUNK = 512 }; /* tokens in a call; working memory grows with it */

static void fail(const char *problem) {
    fprintf(stderr, "generate: %s\n", problem);
    exit(1);
}

static void check(int status) {
    if (status) fail(dlg_error());
}

static int64_t number(const char *word) {
    char *end;
    errno = 0;
    const long long value = strtoll(word, &end, 10);
    if (errno || end == word || *end || value < 0) fail("COUNT and each TOKEN must be an integer, 0 or more");
    return value;
}

/* Reads `count` tokens, the first of them at the position `start`, and gives the likeliest one after them. */
static int64_t next_token(dlg_session *session, const dlg_signature *forward, int64_t *ids, int64_t count,
                          int64_t start) {
    int64_t positions[CHUNK], shape[] = {1, count};
    for (int64_t i = 0; i < count; i++) positions[i] = start + i;
    dlg_tensor inputs[] = {forward->inputs[0], forward->inputs[1]};
    inputs[0].data = ids, inputs[0].shape = shape;
    inputs[1].data = positions, inputs[1].shape = shape + 1;

    const dlg_tensor *outputs;
    size_t output_count;
    check(dlg_run(session, NULL, inputs, 2, &outputs, &output_count));
    const float *logits = outputs[0].data;
    int64_t best = 0;
    for (int64_t i = 1; i < outputs[0].shape[2]; i++)
        if (logits[i] > logits[best]) best = i;
    return best;
}

static int has_type(const dlg_tensor *tensor, int code, int bits, int rank) {
    return tensor->dtype.code == code && tensor->dtype.bits == bits && tensor->ndim == rank;
}

int main(int count, char **words) {
    dlg_runtime *runtime;
    dlg_model *model;
    dlg_session *session;
    const dlg_signature *forward;
    if (count < 5) fail("give MODEL.dlg BACKEND_LIBRARY COUNT TOKEN...");
    const int64_t wanted = number(words[3]);
    check(dlg_runtime_create(NULL, &runtime));
    check(dlg_runtime_load_backend(runtime, words[2]));
    check(dlg_model_open(runtime, words[1], &model));
    check(dlg_session_create(model, &session));
    check(dlg_model_signature(model, NULL, &forward));
    if (forward->input_count != 2 || forward->output_count != 1 || !has_type(forward->inputs, DLG_INT, 64, 2) ||
        !has_type(forward->inputs + 1, DLG_INT, 64, 1) || !has_type(forward->outputs, DLG_FLOAT, 32, 3))
        fail("the model must take token ids and their positions, and give logits");

    int64_t ids[CHUNK], position = 0, token = 0;
    for (int word = 4; word < count;) {
        int64_t length = 0;
        while (word < count && length < CHUNK) ids[length++] = number(words[word++]);
        token = next_token(session, forward, ids, length, position);
        position += length;
    }
    for (int64_t i = 0; i < wanted; i++) {
        if (i) token = next_token(session, forward, &token, 1, position++);
        if (printf("%lld\n", (long long)token) < 0 || fflush(stdout)) fail("cannot write to standard output");
    }

    dlg_session_free(session);
    dlg_model_free(model);
    dlg_runtime_free(runtime);
    return 0;
}
