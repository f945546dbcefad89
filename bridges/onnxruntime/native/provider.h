/* What the provider's files share. provider.c answers ONNX Runtime, options.c reads the session's options, node.c opens
 * an EPContext node, and call.c runs it. */
#ifndef PROVIDER_H
#define PROVIDER_H

#define _XOPEN_SOURCE 700
#include <delegate.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>

#define PROVIDER_NAME "DelegateExecutionProvider"
#define BACKENDS_VARIABLE "DELEGATE_ONNXRUNTIME_BACKENDS"
enum { API_VERSION = 24 }; /* that of ONNX Runtime 1.24, whichever headers it is built with */
#if ORT_API_VERSION < 24
#error "This needs the headers of ONNX Runtime 1.24 or later"
#endif

extern const OrtApi *ort;

#define TRY(call)                    \
    do {                             \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)
/* Zeros, with one to spare, since calloc may give NULL for none. */
#define ALLOCATE(pointer, count)                                                       \
    do {                                                                               \
        if (!((pointer) = calloc((count) + 1, sizeof *(pointer)))) return no_memory(); \
    } while (0)

OrtStatus *fail(OrtErrorCode code, const char *format, ...) DLG_PRINTF(2);
OrtStatus *no_memory(void);
OrtStatus *checked(int status); /* NULL, or the runtime's error */

/* One for each of ONNX Runtime's sessions. */
typedef struct {
    OrtEp ep;
    const OrtLogger *logger;
    dlg_runtime *runtime;
    OrtStatus *fault; /* in the options; or NULL */
    uint64_t seed;
    char *model_path; /* for a session that was made from bytes; or NULL */
    _Atomic uint64_t resets; /* that were asked for; each node catches up in its next call */
} Provider;

OrtStatus *apply_options(Provider *provider, const OrtSessionOptions *session_options);

/* What one call needs to itself. */
typedef struct Caller {
    struct Caller *next;
    dlg_session *session;
    const char *warned;
    dlg_tensor tensors[]; /* the inputs, then the outputs */
} Caller;

typedef struct {
    OrtNodeComputeInfo info;
    Provider *provider;
    void *bytes; /* of an embedded model */
    dlg_model *model;
    const dlg_signature *signature;
    /* ONNX Runtime reorders a node's values, merges equal inputs and drops unread outputs. This is its position for
     * each of the signature's inputs, then outputs. */
    size_t *positions;
    int is_stateless; /* then calls that overlap each get a Caller; else they take turns with one */
    pthread_mutex_t lock;
    Caller *idle;
    uint64_t resets;
} Node;
#define UNREAD SIZE_MAX

OrtStatus *is_ours(const OrtNode *node, int *answer);
OrtStatus *open_node(Node *node, const OrtGraph *graph, const OrtNode *fused);
void free_node(Node *node);

OrtStatus *new_caller(const Node *node, Caller **caller);
OrtStatus *ORT_API_CALL compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context);
/* dlg_options.parallel, on the intra-op threads of the session whose call this thread is in. */
void on_host_threads(void *lanes, dlg_task task, void *context, int64_t count);

#endif
