/* delegate-run. With -DDLG_LINKED_BACKEND, it has the backend that it is linked with. */
#define _POSIX_C_SOURCE 200809L
#include <time.h>
#include <unistd.h>

#include "npy.h"

static const char USAGE[] =
    "usage: delegate-run MODEL.dlg [INPUT.npy ...] --backend LIBRARY [options]\n"
    "\n"
    "Runs a .dlg file with no Python, and times it. Inputs are in the order that --list gives.\n"
    "\n"
    "  --backend LIBRARY   a backend's library, from `delegate config --backend NAME`; repeatable\n"
    "  --method NAME       the method to call (default: forward, or the only one)\n"
    "  --output PREFIX     write the first call's results as PREFIX0.npy, PREFIX1.npy, ...\n"
    "  --runs N            time N more calls, each from the exported state\n"
    "  --threads N         default: every CPU that the process may use\n"
    "  --seed N            for the model's random numbers (default: 0)\n"
    "  --max-iterations N  of all the loops in one call (default: 10000000)\n"
    "  --no-check-weights  skip the weights' checksum\n"
    "  --list              only list the methods, with their inputs and outputs\n"
    "  --pipe              take models from standard input, for `delegate verify --target`\n";

typedef struct {
    const char *model, *method, *output;
    char **backends, **files;
    size_t backend_count, file_count;
    int runs, lists, pipes;
    uint64_t seed;
    dlg_options options;
} Arguments;

static _Noreturn void quit(int status, const char *subject, const char *problem) {
    fprintf(stderr, "delegate-run: %s%s%s\n", subject, *subject ? ": " : "", problem);
    exit(status);
}

static void check(int status) {
    if (status) quit(1, "", dlg_error());
}

static void *items(size_t count, size_t bytes) {
    void *memory = calloc(count + 1, bytes);
    if (!memory) quit(1, "", "out of memory");
    return memory;
}

#include "pipe.h"

static int positive(const char *flag, const char *text) {
    char *end;
    const long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > 100000000) quit(2, flag, "it takes a positive integer, up to 100000000");
    return (int)number;
}

static uint64_t natural(const char *flag, const char *text, uint64_t least) {
    errno = 0;
    const unsigned long long number = strtoull(text, NULL, 10);
    if (errno || text[strspn(text, "0123456789")] || number < least)
        quit(2, flag, least ? "it takes a positive integer, under 2^64" : "it takes an integer from 0, under 2^64");
    return number;
}

static Arguments parse(int count, char **words) {
    Arguments a = {.backends = items((size_t)count, sizeof(char *)),
                   .files = items((size_t)count, sizeof(char *)),
                   .options = {.size = sizeof a.options}};
    for (int i = 1; i < count; i++) {
        const char *flag = words[i];
        if (!strcmp(flag, "--help") || !strcmp(flag, "-h")) fputs(USAGE, stdout), exit(0);
        else if (!strcmp(flag, "--list")) a.lists = 1;
        else if (!strcmp(flag, "--pipe")) a.pipes = 1;
        else if (!strcmp(flag, "--no-check-weights")) a.options.skip_weight_check = 1;
        else if (*flag != '-' && !a.model) a.model = flag;
        else if (*flag != '-') a.files[a.file_count++] = words[i];
        else if (++i == count || !*words[i]) quit(2, flag, "it is unknown or lacks its value; see --help");
        else if (!strcmp(flag, "--backend")) a.backends[a.backend_count++] = words[i];
        else if (!strcmp(flag, "--method")) a.method = words[i];
        else if (!strcmp(flag, "--output")) a.output = words[i];
        else if (!strcmp(flag, "--runs")) a.runs = positive(flag, words[i]);
        else if (!strcmp(flag, "--threads")) a.options.threads = positive(flag, words[i]);
        else if (!strcmp(flag, "--seed")) a.seed = natural(flag, words[i], 0);
        else if (!strcmp(flag, "--max-iterations")) a.options.max_iterations = natural(flag, words[i], 1);
        else quit(2, flag, "there is no such option; see --help");
    }
    if (a.model && a.pipes) quit(2, "--pipe", "it takes no file; see --help");
    if (!a.model && !a.pipes) fputs(USAGE, stderr), exit(2);
    return a;
}

/* A file's names must not steer the terminal. */
static void show_name(const char *name) {
    for (; *name; name++) putchar((unsigned char)*name < ' ' || *name == 127 ? '?' : *name);
}

static void show(const char *side, const char *const *names, const dlg_tensor *tensors, const dlg_quantization *scales,
                 size_t count) {
    static const char *const KINDS[] = {[DLG_INT] = "int",
                                        [DLG_UINT] = "uint",
                                        [DLG_FLOAT] = "float",
                                        [DLG_BFLOAT] = "bfloat",
                                        [DLG_COMPLEX] = "complex"};
    for (size_t i = 0; i < count; i++) {
        const dlg_tensor *tensor = tensors + i;
        printf("  %s ", side), show_name(names[i]);
        if (tensor->dtype.code == DLG_BOOL) printf(": bool[");
        else printf(": %s%d[", KINDS[tensor->dtype.code], tensor->dtype.bits);
        for (int axis = 0; axis < tensor->ndim; axis++)
            printf(tensor->shape[axis] < 0 ? "%s?" : "%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
        printf(scales[i].scale ? "], scale %.9g, zero point %d\n" : "]\n", scales[i].scale, (int)scales[i].zero_point);
    }
}

static void list_methods(const dlg_model *model) {
    const dlg_signature *method;
    for (size_t i = 0; dlg_model_method_name(model, i); i++) {
        check(dlg_model_signature(model, dlg_model_method_name(model, i), &method));
        show_name(method->name), putchar('\n');
        show("input", method->input_names, method->inputs, method->input_quantization, method->input_count);
        show("output", method->output_names, method->outputs, method->output_quantization, method->output_count);
    }
}

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void save(const char *prefix, const dlg_tensor *outputs, size_t count) {
    char *path = items(strlen(prefix) + 32, 1);
    for (size_t i = 0; i < count; i++) {
        sprintf(path, "%s%zu.npy", prefix, i);
        const char *problem = npy_write(path, outputs + i);
        if (problem) quit(1, path, problem);
    }
    free(path);
}

static void run(const Arguments *a, dlg_model *model, double load_ms) {
    dlg_tensor *inputs = items(a->file_count, sizeof *inputs);
    double *times = items((size_t)a->runs, sizeof *times);
    const dlg_signature *method;
    const dlg_tensor *outputs;
    dlg_session *session;
    size_t count;
    for (size_t i = 0; i < a->file_count; i++) {
        const char *problem = npy_read(a->files[i], inputs + i);
        if (problem) quit(1, a->files[i], problem);
    }
    check(dlg_model_signature(model, a->method, &method));
    check(dlg_session_create(model, &session));
    check(dlg_session_seed(session, a->seed));
    for (int call = 0; call <= a->runs; call++) {
        if (call) check(dlg_session_reset(session));
        const double start = now_ms();
        check(dlg_run(session, a->method, inputs, a->file_count, &outputs, &count));
        times[call] = now_ms() - start;
        if (!call && dlg_session_warning(session))
            fprintf(stderr, "delegate-run: warning: %s\n", dlg_session_warning(session));
        if (!call && a->output) save(a->output, outputs, count);
    }
    show("output", method->output_names, outputs, method->output_quantization, count);
    printf("load %.3f ms, first call %.3f ms", load_ms, times[0]);
    qsort(times + 1, (size_t)a->runs, sizeof *times, ascending);
    if (a->runs)
        printf(", then median %.3f ms and least %.3f ms over %d calls", times[1 + a->runs / 2], times[1], a->runs);
    putchar('\n');
    for (size_t i = 0; i < a->file_count; i++) free(inputs[i].data), free(inputs[i].shape);
    free(inputs), free(times), dlg_session_free(session);
}

/* dlopen looks for a bare name everywhere but in the current folder. */
static void load_backend(dlg_runtime *runtime, const char *library) {
    char *path = items(strlen(library) + 2, 1);
    sprintf(path, "%s%s", !strchr(library, '/') && !access(library, F_OK) ? "./" : "", library);
    check(dlg_runtime_load_backend(runtime, path));
    free(path);
}

int main(int count, char **words) {
    const Arguments a = parse(count, words);
    const double start = now_ms();
    dlg_runtime *runtime;
    dlg_model *model = NULL;
    if (a.pipes) pipe_open();
    check(dlg_runtime_create(&a.options, &runtime));
#if defined(DLG_LINKED_BACKEND)
    check(dlg_runtime_add_backend(runtime, dlg_backend_entry));
#endif
    for (size_t i = 0; i < a.backend_count; i++) load_backend(runtime, a.backends[i]);
    if (!a.pipes) check(dlg_model_open(runtime, a.model, &model));
    if (a.pipes) pipe_serve(runtime);
    else if (a.lists) list_methods(model);
    else run(&a, model, now_ms() - start);
    dlg_model_free(model), dlg_runtime_free(runtime), free(a.backends), free(a.files);
    if (fflush(stdout)) quit(1, "standard output", strerror(errno));
    return 0;
}
