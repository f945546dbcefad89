/* Runs .dlg files from C or C++. See docs/embedding.md.
 *
 * Each int is 0 for success, or else a DLG_ERROR_ status, and dlg_error then says why. Nothing aborts or prints.
 * A runtime and a model may be shared by threads; a session has one caller at a time. */
#ifndef DELEGATE_H
#define DELEGATE_H

#include "delegate_backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dlg_runtime dlg_runtime; /* backends, threads, the allocator and limits */
typedef struct dlg_model dlg_model; /* a checked file, and its packed weights */
typedef struct dlg_session dlg_session; /* state, working memory and results */

/* Start from `dlg_options options = {sizeof options};`. Zero or NULL means the default. */
typedef struct {
    size_t size;
    int threads; /* with the caller's, up to 1,024; the default is the CPUs in the process's affinity */
    int skip_weight_check; /* leaves damaged weights unnoticed */
    uint64_t max_nodes, max_rank, max_nesting, max_arena_bytes, max_iterations; /* as LoadLimits in Python */

    void *context; /* given to each function below, which any thread may call */
    /* Both or neither. Memory is aligned to DLG_ALIGNMENT. */
    void *(*allocate)(void *context, size_t bytes);
    void (*release)(void *context, void *memory);
    /* Stands in for the runtime's own threads, and needs `threads`. See dlg_task. */
    void (*parallel)(void *context, dlg_task task, void *task_context, int64_t count);
    /* Both or neither. Gives a file's bytes, aligned to DLG_ALIGNMENT; or returns why it cannot, else NULL. */
    const char *(*open_file)(void *context, const char *path, const void **data, size_t *bytes);
    void (*close_file)(void *context, const void *data, size_t bytes);
} dlg_options;

DLG_EXPORT int dlg_runtime_create(const dlg_options *options /* NULL: the defaults */, dlg_runtime **runtime);
/* Add backends before opening the models that need them. */
DLG_EXPORT int dlg_runtime_load_backend(dlg_runtime *runtime, const char *library);
DLG_EXPORT int dlg_runtime_add_backend(dlg_runtime *runtime, dlg_entry entry); /* one that is linked in */

DLG_EXPORT int dlg_model_open(dlg_runtime *runtime, const char *path, dlg_model **model);
/* The bytes are aligned to DLG_ALIGNMENT, and stay as they are until the model and its sessions are freed. */
DLG_EXPORT int dlg_model_open_memory(dlg_runtime *runtime, const void *data, size_t bytes, dlg_model **model);

/* A quantized value stands for (value - zero_point) * scale. `scale` is 0 for a tensor that has no one scale. */
typedef struct {
    float scale;
    int32_t zero_point;
} dlg_quantization;

/* A method's inputs and outputs: the tensor leaves of its arguments and result, in export's order. They have no data,
 * and a size that varies is -1. An integer argument that export left dynamic is an int64 tensor with no axes. */
typedef struct {
    size_t size;
    const char *name;
    size_t input_count, output_count;
    const dlg_tensor *inputs, *outputs;
    const char *const *input_names, *const *output_names;
    const dlg_quantization *input_quantization, *output_quantization;
} dlg_signature;

/* What these give lasts as long as the model. */
DLG_EXPORT const char *dlg_model_method_name(const dlg_model *model, size_t index); /* NULL after the last */
DLG_EXPORT int dlg_model_signature(const dlg_model *model, const char *method, const dlg_signature **signature);
DLG_EXPORT int dlg_model_attachment(const dlg_model *model, const char *name, const void **data, size_t *bytes);

DLG_EXPORT int dlg_session_create(dlg_model *model, dlg_session **session);
/* Restores the state that was exported, and the seed's numbers. */
DLG_EXPORT int dlg_session_reset(dlg_session *session);
/* Starts random numbers again; the default is 0. */
DLG_EXPORT int dlg_session_seed(dlg_session *session, uint64_t seed);
/* Stops the loop of the call in progress, which then fails. Any thread or signal handler may call this. */
DLG_EXPORT void dlg_session_interrupt(dlg_session *session);

/* `method` NULL is forward, or the only method. Inputs are dense and on the CPU; one that the model changes is changed
 * where it lies. Outputs are dense, belong to the session, and last until its next call, which may take them. */
DLG_EXPORT int dlg_run(dlg_session *session, const char *method, const dlg_tensor *inputs, size_t input_count,
                       const dlg_tensor **outputs, size_t *output_count);
/* The same, into the caller's own tensors. No output's size may depend on the data. */
DLG_EXPORT int dlg_run_into(dlg_session *session, const char *method, const dlg_tensor *inputs, size_t input_count,
                            const dlg_tensor *outputs, size_t output_count);
/* Plans and allocates for these shapes, and gives those of the outputs. No data is read or given, and the
 * results of the last dlg_run stay. A size that depends on the data is -1. A method that has such sizes, branches or
 * loops plans each step only when a call reaches it. */
DLG_EXPORT int dlg_prepare(dlg_session *session, const char *method, const dlg_tensor *inputs, size_t input_count,
                           const dlg_tensor **outputs, size_t *output_count);
/* NULL; or why the last call's sizes, though allowed, may give a wrong result or a slow one. */
DLG_EXPORT const char *dlg_session_warning(const dlg_session *session);

/* These take NULL, and any order: a model lasts until its sessions are freed, and a runtime until its models are. */
DLG_EXPORT void dlg_session_free(dlg_session *session);
DLG_EXPORT void dlg_model_free(dlg_model *model);
DLG_EXPORT void dlg_runtime_free(dlg_runtime *runtime);

DLG_EXPORT const char *dlg_error(void); /* why this thread's last call failed */

#ifdef __cplusplus
}
#endif
#endif
