/* Runs a model from flash, with no heap and no operating system.
 * It prints the output for each input in files.S, and then the memory that it used. See docs/embedding.md. */
#include <delegate.h>
#include <stdio.h>

extern const int8_t model_start[], model_end[], inputs_start[], inputs_end[]; /* files.S */
extern uint32_t __heap_start[], __stack[]; /* picolibc's linker script: the RAM that static data leave */

/* All that the runtime and the backend allocate comes from these blocks. */
enum { BLOCKS = 8192 / DLG_ALIGNMENT };
static _Alignas(DLG_ALIGNMENT) char arena[BLOCKS][DLG_ALIGNMENT];
static uint16_t lengths[BLOCKS]; /* in blocks, of the allocation that starts at each; else 0 */
static size_t most_blocks;
_Static_assert(BLOCKS <= UINT16_MAX, "an arena this large needs wider lengths");

/* Takes the first gap that is long enough. */
static void *allocate(void *context, size_t bytes) {
    for (size_t start = 0, end = 0; end < BLOCKS;) {
        if (lengths[end]) {
            start = end += lengths[end];
        } else if ((++end - start) * DLG_ALIGNMENT >= bytes) {
            lengths[start] = (uint16_t)(end - start);
            if (end > most_blocks) most_blocks = end;
            return arena[start];
        }
    }
    return NULL;
}

static void release(void *context, void *memory) { lengths[((char *)memory - (char *)arena) / DLG_ALIGNMENT] = 0; }

static size_t elements_of(const dlg_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

static int is_one_int8_tensor(const dlg_tensor *tensors, size_t count) {
    int fits = count == 1 && tensors->dtype.code == DLG_INT && tensors->dtype.bits == 8;
    for (int axis = 0; fits && axis < tensors->ndim; axis++) fits = tensors->shape[axis] > 0;
    return fits;
}

static int refuse(const char *problem) { return printf("%s\n", problem), 1; }

static int run_inputs(dlg_session *session, const dlg_signature *signature) {
    if (!is_one_int8_tensor(signature->inputs, signature->input_count) ||
        !is_one_int8_tensor(signature->outputs, signature->output_count))
        return refuse("main.c needs one int8 input and output of fixed sizes; quantize with integer_io=True");
    dlg_tensor input = signature->inputs[0];
    const size_t bytes = elements_of(&input);
    if (!bytes || (size_t)(inputs_end - inputs_start) % bytes) return refuse("inputs.bin must hold whole inputs");
    for (const int8_t *codes = inputs_start; codes < inputs_end; codes += bytes) {
        const dlg_tensor *outputs;
        size_t count;
        input.data = (void *)codes; /* the model only reads it */
        if (dlg_run(session, NULL, &input, 1, &outputs, &count)) return refuse(dlg_error());
        const int8_t *results = outputs[0].data;
        for (size_t i = 0; i < elements_of(outputs); i++) printf(i ? " %d" : "%d", results[i]);
        printf("\n");
    }
    return 0;
}

static int run_model(void) {
    const dlg_options options = {.size = sizeof options, .allocate = allocate, .release = release};
    dlg_runtime *runtime = NULL;
    dlg_model *model = NULL;
    dlg_session *session = NULL;
    const dlg_signature *signature;
    const int broken = dlg_runtime_create(&options, &runtime) || dlg_runtime_add_backend(runtime, dlg_backend_entry) ||
                       dlg_model_open_memory(runtime, model_start, (size_t)(model_end - model_start), &model) ||
                       dlg_model_signature(model, NULL, &signature) || dlg_session_create(model, &session);
    const int failed = broken ? refuse(dlg_error()) : run_inputs(session, signature);
    dlg_session_free(session);
    dlg_model_free(model);
    dlg_runtime_free(runtime);
    return failed;
}

/* The stack grows down over this pattern, so the lowest word that has changed shows how deep it went. */
static const uint32_t UNTOUCHED = 0x5aa5c33c;

int main(void) {
    volatile uint32_t *word, *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (word = __heap_start; word < top; word++) *word = UNTOUCHED;
    const int failed = run_model();
    for (word = __heap_start; *word == UNTOUCHED;) word++;
    printf("arena: %zu bytes\n", most_blocks * DLG_ALIGNMENT);
    printf("stack: %zu bytes\n", (size_t)(__stack - word) * sizeof *word);
    return failed;
}
