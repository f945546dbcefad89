/* Makes a session's runtime from its options, and decides which backends' libraries are opened. */
#define _GNU_SOURCE
#include "provider.h"

#include <errno.h>
#include <sched.h>

/* ONNX Runtime stores provider options among the session's, under this. */
#define PREFIX "ep.delegateexecutionprovider."

enum { THREADS, SEED, SKIP_WEIGHT_CHECK, MAX_ARENA_BYTES, MAX_ITERATIONS, NUMBER_COUNT, MOST_THREADS = 1024 };
static const struct {
    const char *name;
    unsigned long long most;
} NUMBERS[NUMBER_COUNT] = {
    [THREADS] = {"threads", MOST_THREADS},
    [SEED] = {"seed", UINT64_MAX},
    [SKIP_WEIGHT_CHECK] = {"skip_weight_check", 1},
    [MAX_ARENA_BYTES] = {"max_arena_bytes", (1ull << 60) - 1},
    [MAX_ITERATIONS] = {"max_iterations", UINT64_MAX},
};

static OrtStatus *read_number(const char *name, const char *text, uint64_t *numbers) {
    for (int i = 0; i < NUMBER_COUNT; i++) {
        if (strcmp(name, NUMBERS[i].name)) continue;
        errno = 0, numbers[i] = strtoull(text, NULL, 10);
        if (*text && !text[strspn(text, "0123456789")] && !errno && numbers[i] <= NUMBERS[i].most) return NULL;
        return fail(ORT_INVALID_ARGUMENT, "the option %s is '%s'; give a whole number from 0 to %llu", name, text,
                    NUMBERS[i].most);
    }
    return fail(ORT_INVALID_ARGUMENT,
                PROVIDER_NAME " has no option '%s'; it has backends, threads, seed, "
                              "skip_weight_check, max_arena_bytes and max_iterations",
                name);
}

static pthread_mutex_t registered_lock = PTHREAD_MUTEX_INITIALIZER;
static char *registered;

/* For a language's wrapper: the default of the option `backends`, in place of the environment's. Returns 0, or -1 if
 * there is no memory. */
DLG_EXPORT int delegate_onnxruntime_set_backends(const char *libraries) {
    char *copy = strdup(libraries);
    if (!copy) return -1;
    pthread_mutex_lock(&registered_lock);
    free(registered);
    registered = copy;
    pthread_mutex_unlock(&registered_lock);
    return 0;
}

static OrtStatus *load_backends(dlg_runtime *runtime, const char *given) {
    pthread_mutex_lock(&registered_lock);
    const char *chosen = given ? given : registered ? registered : getenv(BACKENDS_VARIABLE);
    char *list = strdup(chosen ? chosen : ""), *rest;
    pthread_mutex_unlock(&registered_lock);
    if (!list) return no_memory();
    int status = DLG_OK;
    for (char *path = strtok_r(list, ":", &rest); path && !status; path = strtok_r(NULL, ":", &rest))
        status = dlg_runtime_load_backend(runtime, path);
    free(list);
    return checked(status);
}

static int usable_cpus(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? MOST_THREADS : CPU_COUNT(&allowed);
}

static OrtStatus *apply(Provider *provider, const OrtKeyValuePairs *entries) {
    const char *const *keys, *const *values;
    size_t count;
    uint64_t numbers[NUMBER_COUNT] = {0};
    ort->GetKeyValuePairs(entries, &keys, &values, &count);
    for (size_t i = 0; i < count; i++)
        if (!strncmp(keys[i], PREFIX, strlen(PREFIX)) && strcmp(keys[i], PREFIX "backends"))
            TRY(read_number(keys[i] + strlen(PREFIX), values[i], numbers));
    dlg_options options = {.size = sizeof options,
                           .threads = (int)numbers[THREADS],
                           .skip_weight_check = (int)numbers[SKIP_WEIGHT_CHECK],
                           .max_arena_bytes = numbers[MAX_ARENA_BYTES],
                           .max_iterations = numbers[MAX_ITERATIONS]};
    /* ONNX Runtime lends its threads, but does not tell their number. So plan for as many as there can usefully be. */
    if (!options.threads) {
        options.threads = usable_cpus();
        options.parallel = on_host_threads, options.context = (void *)(intptr_t)options.threads;
    }
    provider->seed = numbers[SEED];
    const char *model_path = ort->GetKeyValue(entries, "ep.context_file_path");
    if (model_path && !(provider->model_path = strdup(model_path))) return no_memory();
    TRY(checked(dlg_runtime_create(&options, &provider->runtime)));
    return load_backends(provider->runtime, ort->GetKeyValue(entries, PREFIX "backends"));
}

OrtStatus *apply_options(Provider *provider, const OrtSessionOptions *session_options) {
    OrtKeyValuePairs *entries;
    TRY(ort->GetSessionOptionsConfigEntries(session_options, &entries));
    OrtStatus *status = apply(provider, entries);
    ort->ReleaseKeyValuePairs(entries);
    return status;
}
