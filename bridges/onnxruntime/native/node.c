/* Opens the model of an EPContext node. docs/onnxruntime.md lists the node's attributes. */
#include "provider.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#define WRAP_AGAIN "; make the file again with delegate_onnxruntime.wrap"

enum { CHECKSUM_AT = 56, CHECKSUM_BYTES = 8 }; /* that of a .dlg's header, which covers the rest: see docs/format.md */

/* What is needed only while a node opens. The strings are NULL where the node lacks them. */
typedef struct {
    const OrtGraph *graph;
    const OrtNode *context;
    char *method, *notes, *content;
    size_t content_bytes;
    const OrtValueInfo **values;
} Opening;

static const OrtOpAttr *attribute(const OrtNode *node, const char *name) {
    const OrtOpAttr *found = NULL;
    ort->ReleaseStatus(ort->Node_GetAttributeByName(node, name, &found));
    return found;
}

/* The text is aligned for dlg_model_open_memory, and a zero byte follows it. The caller frees it, whatever happens. */
static OrtStatus *read_string(const OrtNode *node, const char *name, char **text, size_t *bytes) {
    const OrtOpAttr *found = attribute(node, name);
    *bytes = 0;
    if (!found) return NULL;
    ort->ReleaseStatus(ort->ReadOpAttr(found, ORT_OP_ATTR_STRING, NULL, 0, bytes)); /* fails, and gives the length */
    if (!(*text = aligned_alloc(DLG_ALIGNMENT, (*bytes / DLG_ALIGNMENT + 1) * DLG_ALIGNMENT))) return no_memory();
    (*text)[*bytes] = 0;
    return ort->ReadOpAttr(found, ORT_OP_ATTR_STRING, *text, *bytes, bytes);
}

OrtStatus *is_ours(const OrtNode *node, int *answer) {
    const char *type, *domain;
    char *source = NULL;
    size_t bytes;
    *answer = 0;
    TRY(ort->Node_GetOperatorType(node, &type));
    TRY(ort->Node_GetDomain(node, &domain));
    if (strcmp(type, "EPContext") || strcmp(domain, "com.microsoft")) return NULL;
    OrtStatus *status = read_string(node, "source", &source, &bytes);
    *answer = !status && source && !strcmp(source, PROVIDER_NAME);
    free(source);
    return status;
}

static OrtStatus *opened(int status) {
    if (status != DLG_ERROR_BACKEND) return checked(status);
    return fail(ORT_FAIL,
                "%s. In ONNX Runtime, a backend comes from delegate_onnxruntime.register() once it is "
                "installed, from the provider option `backends`, or from " BACKENDS_VARIABLE,
                dlg_error());
}

static int lies_in(const char *path, const char *folder) {
    const size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (path[length] == '/' || length == 1);
}

/* A download cache links both files to one folder of its own, so that of the model's target counts too. */
static OrtStatus *find_beside(const char *model, const char *name, char found[PATH_MAX]) {
    char copy[PATH_MAX], folder[PATH_MAX], joined[2 * PATH_MAX];
    snprintf(copy, sizeof copy, "%s", model);
    if (!realpath(dirname(copy), folder)) return fail(ORT_NO_SUCHFILE, "cannot find the folder of %s", model);
    snprintf(joined, sizeof joined, "%s/%s", folder, name);
    const int exists = *name != '/' && realpath(joined, found);
    if (!exists && *name != '/')
        return fail(ORT_NO_SUCHFILE, "cannot find %s, which holds the model; keep it beside %s", joined, model);
    if (exists && (lies_in(found, folder) || (realpath(model, copy) && lies_in(found, dirname(copy))))) return NULL;
    return fail(ORT_INVALID_GRAPH, "the model is said to be in %s, which is no relative path within %s" WRAP_AGAIN,
                name, folder);
}

/* The node's types and notes describe one file, so another in its place must not run. */
static OrtStatus *check_identity(const char *path, const char *notes) {
    unsigned char checksum[CHECKSUM_BYTES] = {0};
    char text[2 * CHECKSUM_BYTES + 1];
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    const ssize_t got = pread(file, checksum, sizeof checksum, CHECKSUM_AT);
    if (file >= 0) close(file);
    for (int i = 0; i < CHECKSUM_BYTES; i++) snprintf(text + 2 * i, 3, "%02x", checksum[i]);
    if (got == CHECKSUM_BYTES && strstr(notes, text)) return NULL;
    return fail(ORT_INVALID_GRAPH, "%s is not the model that was wrapped" WRAP_AGAIN, path);
}

static OrtStatus *open_beside(Node *node, const Opening *opening) {
    const char *model;
    char path[PATH_MAX];
    TRY(ort->Graph_GetModelPath(opening->graph, &model));
    if (!model || !*model) model = node->provider->model_path;
    if (!model || !*model)
        return fail(ORT_INVALID_ARGUMENT,
                    "the model is in the file %s, and a session made from bytes has no folder "
                    "to look in; make it from the .onnx file's path, or give that path as the session's "
                    "ep.context_file_path, or wrap with embed=True",
                    opening->content);
    TRY(find_beside(model, opening->content, path));
    TRY(opened(dlg_model_open(node->provider->runtime, path, &node->model)));
    return check_identity(path, opening->notes);
}

static OrtStatus *open_model(Node *node, Opening *opening) {
    const OrtOpAttr *mode = attribute(opening->context, "embed_mode");
    int64_t is_embedded = 1;
    size_t bytes;
    if (mode) TRY(ort->ReadOpAttr(mode, ORT_OP_ATTR_INT, &is_embedded, sizeof is_embedded, &bytes));
    TRY(read_string(opening->context, "partition_name", &opening->method, &bytes));
    TRY(read_string(opening->context, "notes", &opening->notes, &bytes));
    TRY(read_string(opening->context, "ep_cache_context", &opening->content, &opening->content_bytes));
    if (!opening->method || !opening->notes || !opening->content)
        return fail(ORT_INVALID_GRAPH, "the node lacks its ep_cache_context, partition_name or notes" WRAP_AGAIN);
    node->is_stateless = strstr(opening->notes, "stateless") != NULL;
    if (!is_embedded) return open_beside(node, opening);
    node->bytes = opening->content, opening->content = NULL;
    return opened(dlg_model_open_memory(node->provider->runtime, node->bytes, opening->content_bytes, &node->model));
}

typedef struct {
    const char *name;
    OrtStatus *(ORT_API_CALL *count)(const OrtNode *, size_t *);
    OrtStatus *(ORT_API_CALL *list)(const OrtNode *, const OrtValueInfo **, size_t);
} Side;

static OrtStatus *match(Opening *opening, const OrtNode *fused, Side side, size_t wanted, size_t *positions) {
    size_t count, fused_count;
    TRY(side.count(opening->context, &count));
    TRY(side.count(fused, &fused_count));
    if (count != wanted)
        return fail(ORT_INVALID_GRAPH, "the node has %zu %s, and its model has %zu" WRAP_AGAIN, count, side.name,
                    wanted);
    free(opening->values);
    ALLOCATE(opening->values, count + fused_count);
    const OrtValueInfo **own = opening->values, **given = own + count;
    TRY(side.list(opening->context, own, count));
    TRY(side.list(fused, given, fused_count));
    for (size_t i = 0; i < count; i++) {
        const char *name, *other;
        positions[i] = UNREAD;
        if (own[i]) TRY(ort->GetValueInfoName(own[i], &name));
        for (size_t j = 0; own[i] && j < fused_count && positions[i] == UNREAD; j++) {
            if (given[j]) TRY(ort->GetValueInfoName(given[j], &other));
            if (given[j] && !strcmp(name, other)) positions[i] = j;
        }
    }
    return NULL;
}

static OrtStatus *fill(Node *node, Opening *opening, const OrtNode *fused) {
    TRY(ort->Graph_GetNodes(opening->graph, &opening->context, 1));
    TRY(open_model(node, opening));
    TRY(checked(dlg_model_signature(node->model, opening->method, &node->signature)));
    const size_t inputs = node->signature->input_count, outputs = node->signature->output_count;
    ALLOCATE(node->positions, inputs + outputs);
    TRY(match(opening, fused, (Side){"inputs", ort->Node_GetNumInputs, ort->Node_GetInputs}, inputs, node->positions));
    TRY(match(opening, fused, (Side){"outputs", ort->Node_GetNumOutputs, ort->Node_GetOutputs}, outputs,
              node->positions + inputs));
    for (size_t i = 0; i < inputs; i++)
        if (node->positions[i] == UNREAD)
            return fail(ORT_INVALID_GRAPH, "the node leaves out its input %s; connect it",
                        node->signature->input_names[i]);
    return new_caller(node, &node->idle);
}

OrtStatus *open_node(Node *node, const OrtGraph *graph, const OrtNode *fused) {
    Opening opening = {.graph = graph};
    OrtStatus *status = fill(node, &opening, fused);
    free(opening.method), free(opening.notes), free(opening.content), free(opening.values);
    return status;
}

void free_node(Node *node) {
    if (!node) return;
    for (Caller *caller = node->idle, *next; caller; caller = next)
        next = caller->next, dlg_session_free(caller->session), free(caller);
    dlg_model_free(node->model);
    pthread_mutex_destroy(&node->lock);
    free(node->bytes), free(node->positions), free(node);
}
