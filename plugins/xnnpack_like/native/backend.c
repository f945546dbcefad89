/* The backend's table: reads a payload, and has each operator create and reshape itself.
 * The planner is one unit of static functions, so that a program which links it meets none of their short names. */
#include "planner/builder.h"
#include "planner/schedule.h"
#include "planner/views.h"
#include "operators/attention.h"
#include "operators/conv.h"
#include "operators/depthwise.h"
#include "operators/gemm.h"
#include "operators/groups.h"
#include "operators/images.h"
#include "operators/indexing.h"
#include "operators/linear.h"
#include "operators/map.h"
#include "operators/movement.h"
#include "operators/resample.h"
#include "operators/rows.h"
#include "operators/special_layers.h"
#include "operators/weights.h"
#include "operators/windows.h"
#include "operators/winograd.h"
#include "plain/apply.h"
#include "plain/check.h"
#include "plain/elements.h"
#include "plain/fft.h"
#include "plain/fold.h"
#include "plain/products.h"
#include "plain/random.h"
#include "plain/scatter.h"
#include "plain/sort.h"

enum { PAYLOAD_VERSION = 1 };

#define ALL_KINDS(X)  \
    OPERATOR_KINDS(X) \
    PLAIN_KINDS(X)    \
    SPECIAL_KINDS(X)
#define KIND_ROW(name) [Kind_##name] = &name##_kind,
static const OperatorKind *const KINDS[Kind_COUNT] = {ALL_KINDS(KIND_ROW)};
static const dlg_dtype DTYPES[TYPE_COUNT] = {
    [TYPE_float32] = {DLG_FLOAT, 32, 1}, [TYPE_int8] = {DLG_INT, 8, 1},         [TYPE_uint8] = {DLG_UINT, 8, 1},
    [TYPE_bool] = {DLG_BOOL, 8, 1},      [TYPE_int32] = {DLG_INT, 32, 1},       [TYPE_int64] = {DLG_INT, 64, 1},
    [TYPE_float16] = {DLG_FLOAT, 16, 1}, [TYPE_bfloat16] = {DLG_BFLOAT, 16, 1}, [TYPE_int16] = {DLG_INT, 16, 1},
    [TYPE_uint16] = {DLG_UINT, 16, 1},   [TYPE_uint32] = {DLG_UINT, 32, 1},     [TYPE_uint64] = {DLG_UINT, 64, 1},
    [TYPE_float64] = {DLG_FLOAT, 64, 1}};

static void read_tensors(Builder *b, dlg_vector listed) {
    Program *p = b->program;
    p->tensors = zeros(b, &p->memory, p->tensor_count = (i64)listed.count, sizeof(Tensor));
    require(b, p->tensor_count >= p->input_count, "it lacks some inputs");
    for (i64 i = 0; i < p->tensor_count; i++) {
        const dlg_table table = dlg_item_table(listed, (size_t)i);
        const dlg_vector shape = Tensor_shape(table);
        const i64 blob = Tensor_blob(table);
        Tensor *tensor = p->tensors + i;
        require(b, Tensor_type(table) < TYPE_COUNT && shape.count <= MAX_RANK, "a tensor's type is unknown");
        require(b, blob == -1 || (blob >= 0 && blob < p->blob_count && i >= p->input_count), "a blob is missing");
        tensor->type = (int)Tensor_type(table), tensor->rank = (int)shape.count;
        tensor->constant = blob < 0 ? NULL : p->blobs + blob, tensor->defined = blob >= 0 || i < p->input_count;
        for (size_t axis = 0; axis < shape.count; axis++)
            require(b, (tensor->shape[axis] = (i64)dlg_item_uint(shape, axis)) < (i64)p->sizes.count,
                    "a size is missing");
    }
}

/* `budget` is in indices. Vectors that share their bytes could otherwise ask for far more than the payload's size. */
static Tensor **read_list(Builder *b, dlg_vector listed, int reads, i64 *budget) {
    Program *p = b->program;
    require(b, (*budget -= (i64)listed.count) >= 0, "its vectors share their bytes");
    Tensor **list = zeros(b, &p->memory, (i64)listed.count, sizeof *list);
    for (size_t i = 0; i < listed.count; i++) {
        require(b, dlg_item_uint(listed, i) < (uint64_t)p->tensor_count, "a tensor is missing");
        list[i] = p->tensors + dlg_item_uint(listed, i);
        require(b, list[i]->defined == reads, "a tensor is read before it is made, or is made twice");
        if (reads) list[i]->readers++, list[i]->reader = b->op;
        else list[i]->defined = 1, list[i]->maker = b->op;
    }
    return list;
}

static void read_operator(Builder *b, dlg_table table, Operator *op, i64 *budget) {
    const dlg_vector inputs = Operator_inputs(table), outputs = Operator_outputs(table);
    op->node = Operator_node(table), op->label = Operator_label(table), op->options = Operator_kind(table);
    op->input_count = (i64)inputs.count, op->output_count = (i64)outputs.count;
    b->op = op;
    require(b, Operator_kind_type(table) < Kind_COUNT && (op->kind = KINDS[Operator_kind_type(table)]),
            "its kind is unknown");
    require(b,
            op->input_count >= op->kind->least_inputs && op->input_count <= op->kind->most_inputs &&
                op->output_count >= op->kind->least_outputs && op->output_count <= op->kind->most_outputs,
            "it has too many or too few operands or results");
    op->inputs = read_list(b, inputs, 1, budget), op->outputs = read_list(b, outputs, 0, budget);
}

static void check_edge(Builder *b, const Tensor *tensor, const dlg_tensor *edge) {
    require(b, !memcmp(&edge->dtype, DTYPES + tensor->type, sizeof(dlg_dtype)) && edge->ndim == tensor->rank,
            "its inputs or outputs are not the step's");
}

/* Sharing memory is safe if the input is only copied, whole, to that output, which then gets its changes. */
static void check_update(Builder *b, const Tensor *input, const Tensor *output) {
    const Operator *op = output->maker;
    const int updates = op && (op->kind == &Update_kind || op->kind == &Put_kind || op->kind == &Scatter_kind);
    require(b, updates && op->inputs[0] == input && input->readers == 1,
            "an output cannot overwrite the input that it is said to");
}

static void read_program(Builder *b, const dlg_step *step) {
    Program *p = b->program;
    p->buffer = (dlg_buffer){step->data, step->data_bytes, 0};
    const dlg_table root = dlg_root(&p->buffer, "XNNO");
    const dlg_vector operators = Operators_operators(root), outputs = Operators_outputs(root);
    i64 budget = (i64)step->data_bytes / 4;
    require(b, root.at != 0, "it lacks its identifier");
    if (Operators_version(root) > PAYLOAD_VERSION)
        longjmp(b->failed,
                step->host->fail(DLG_ERROR_FORMAT, "the payload has version %lld; upgrade delegate-xnnpack-like",
                                 (long long)Operators_version(root)));
    p->sizes = Operators_sizes(root), p->least_task = max(Operators_least_task(root), 1);
    p->input_count = (i64)step->input_count, p->output_count = (i64)step->output_count;
    p->blobs = zeros(b, &p->memory, p->blob_count = (i64)step->blob_count, sizeof(dlg_blob));
    for (i64 i = 0; i < p->blob_count; i++) p->blobs[i] = step->blobs[i];
    read_tensors(b, Operators_tensors(root));
    p->operators = zeros(b, &p->memory, p->operator_count = (i64)operators.count, sizeof(Operator));
    for (i64 i = 0; i < p->operator_count; i++)
        read_operator(b, dlg_item_table(operators, (size_t)i), p->operators + i, &budget);
    b->op = NULL;
    require(b, outputs.count == step->output_count, "its inputs or outputs are not the step's");
    p->outputs = read_list(b, outputs, 1, &budget);
    p->updates = zeros(b, &p->memory, p->output_count, sizeof(int32_t));
    for (i64 i = 0; i < p->input_count; i++) check_edge(b, p->tensors + i, step->inputs + i);
    for (i64 i = 0; i < p->output_count; i++) {
        check_edge(b, p->outputs[i], step->outputs + i);
        if ((p->updates[i] = step->updates[i]) >= 0) check_update(b, p->tensors + p->updates[i], p->outputs[i]);
    }
    for (Operator *op = p->operators; op < p->operators + p->operator_count; op++) {
        b->op = op;
        if (op->kind->create) op->kind->create(b, op);
        free_heap(step->host, &b->brief);
    }
    require(b, !p->buffer.damaged, "an offset leads outside it");
}

static i64 find_dimension(Builder *b, const dlg_shapes *shapes, const char *name) {
    for (size_t i = 0; i < shapes->dimension_count; i++)
        if (!strcmp(shapes->dimension_names[i], name)) return shapes->dimensions[i];
    malformed(b, "it names a dimension that the method lacks");
}

/* Division rounds down, as in Python. */
static i64 evaluate(Builder *b, i64 function, i64 x, i64 y) {
    i64 result = 0;
    int fits = 1;
    switch (function) {
        case Arithmetic_add: fits = !__builtin_add_overflow(x, y, &result); break;
        case Arithmetic_mul: fits = !__builtin_mul_overflow(x, y, &result); break;
        case Arithmetic_floordiv:
        case Arithmetic_mod:
            require_sizes(b, y != 0 && x != INT64_MIN, "a size is divided by zero");
            result = x / y - (x % y && (x < 0) != (y < 0));
            return function == Arithmetic_mod ? x - result * y : result;
        case Arithmetic_min: return min(x, y);
        case Arithmetic_max: return max(x, y);
        case Arithmetic_eq: return x == y;
        case Arithmetic_le: return x <= y;
        default: malformed(b, "a size calls no known function");
    }
    require_sizes(b, fits, "a size overflows 64 bits");
    return result;
}

static void evaluate_sizes(Builder *b, const dlg_shapes *shapes) {
    const dlg_vector listed = b->program->sizes;
    b->sizes = zeros(b, &b->memory, (i64)listed.count, sizeof(i64));
    for (size_t i = 0; i < listed.count; i++) {
        const dlg_table size = dlg_item_table(listed, i);
        const i64 function = Size_function(size), left = Size_left(size), right = Size_right(size);
        if (function == Arithmetic_number) b->sizes[i] = left;
        else if (function == Arithmetic_dimension) b->sizes[i] = find_dimension(b, shapes, Size_name(size));
        else if ((uint64_t)left >= i || (uint64_t)right >= i) malformed(b, "a size comes before its operands");
        else b->sizes[i] = evaluate(b, function, b->sizes[left], b->sizes[right]);
    }
}

static View edge_view(Builder *b, const Tensor *tensor, const dlg_tensor *given, i64 number) {
    const View x = fresh(b, tensor->type, declared(b, tensor), NATURAL);
    for (int axis = 0; axis < x.rank; axis++)
        require_sizes(b, x.size[axis] == given->shape[axis], "an input or an output has another shape");
    x.buffer->edge = number;
    return x;
}

static void deliver(Builder *b, i64 index, const dlg_shapes *shapes) {
    const Program *p = b->program;
    const View view = b->views[p->outputs[index] - p->tensors];
    const View output = edge_view(b, p->outputs[index], shapes->outputs + index, p->input_count + index);
    Buffer *buffer = view.buffer;
    if (buffer->edge == NO_EDGE && !buffer->data && buffer->bytes == output.buffer->bytes && is_dense(view, NATURAL))
        buffer->edge = output.buffer->edge; /* its kernel writes the caller's memory */
    else copy_into(b, view, output);
}

static void plan(Builder *b, const dlg_shapes *shapes) {
    const Program *p = b->program;
    evaluate_sizes(b, shapes);
    b->views = allocate(b, &b->memory, times(b, p->tensor_count, sizeof(View)));
    for (i64 i = 0; i < p->tensor_count; i++) {
        const Tensor *tensor = p->tensors + i;
        if (i < p->input_count) b->views[i] = edge_view(b, tensor, shapes->inputs + i, i);
        if (!tensor->constant) continue;
        b->views[i] = fresh(b, tensor->type, declared(b, tensor), NATURAL);
        require(b, (size_t)b->views[i].buffer->bytes == tensor->constant->bytes, "a blob has the wrong size");
        b->views[i].buffer->data = tensor->constant->data;
    }
    for (b->op = p->operators; b->op < p->operators + p->operator_count; b->op++) {
        b->op->kind->reshape(b, b->op);
        free_heap(b->machine->host, &b->brief);
    }
    b->op = NULL;
    require(b, !p->buffer.damaged, "an offset leads outside it");
    for (int updates = 1; updates >= 0; updates--) /* state first, so that no other output takes its buffer */
        for (i64 i = 0; i < p->output_count; i++)
            if ((p->updates[i] >= 0) == updates) deliver(b, i, shapes);
}

/* With `step`, reads it; else plans for `shapes`. The builder is the caller's, so that a jump leaves it whole. */
static int attempt(Builder *b, const dlg_step *step, const dlg_shapes *shapes, void **schedule,
                   size_t *workspace_bytes) {
    switch (setjmp(b->failed)) {
        case 0: break;
        case DLG_ERROR_MEMORY: return DLG_ERROR_MEMORY;
        case DLG_ERROR_INPUT: return step ? DLG_ERROR_FORMAT : DLG_ERROR_INPUT;
        default: return DLG_ERROR_FORMAT;
    }
    if (step) read_program(b, step);
    else plan(b, shapes), *schedule = finish(b, workspace_bytes);
    return DLG_OK;
}

static int build(Program *p, const dlg_step *step, const dlg_shapes *shapes, void **schedule, size_t *workspace_bytes) {
    Builder b = {.program = p, .machine = p->machine, .isa = p->machine->isa};
    const int status = attempt(&b, step, shapes, schedule, workspace_bytes);
    free_heap(p->machine->host, &b.memory), free_heap(p->machine->host, &b.brief);
    return status;
}

static void destroy(void *executable) {
    Program *p = executable;
    Machine *machine = p->machine;
    const dlg_host *host = machine->host;
    free_heap(host, &p->memory);
    host->release(host, p);
    if (--machine->users) return;
    *machine->shared = NULL;
    free_heap(host, &machine->weights);
    host->release(host, machine);
}

static int create(const dlg_step *step, void **executable, size_t *state_bytes) {
    const dlg_host *host = step->host;
    const Isa *isa = xnnpack_like_choose();
    if (!isa)
        return host->fail(DLG_ERROR_USAGE, ISA_VARIABLE " names no instruction set; unset it, or use one of portable, "
                                                        "neon, i8mm, avx2, avxvnni, avx512bw, avx512, zen");
    Program *p = host->allocate(host, sizeof *p);
    Machine *machine = *step->shared;
    if (p && !machine && (machine = host->allocate(host, sizeof *machine)))
        *machine = (Machine){.host = host, .isa = isa, .shared = step->shared}, *step->shared = machine;
    if (!p || !machine)
        return host->release(host, p), host->fail(DLG_ERROR_MEMORY, "out of memory in xnnpack_like; free some");
    *p = (Program){.machine = machine}, machine->users++;
    const int status = build(p, step, NULL, NULL, NULL);
    if (status) destroy(p);
    else *executable = p;
    return status;
}

static int reshape(void *executable, const dlg_shapes *shapes, void **schedule, size_t *workspace_bytes) {
    return build(executable, NULL, shapes, schedule, workspace_bytes);
}

static int run(void *executable, const dlg_call *call) { return run_schedule(executable, call->plan, call); }

const dlg_backend *dlg_backend_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const dlg_backend backend = {.size = sizeof backend,
                                        .abi_major = DLG_ABI_MAJOR,
                                        .abi_minor = DLG_ABI_MINOR,
                                        .name = "xnnpack_like",
                                        .flags = DLG_THREAD_SAFE | DLG_UPDATES_IN_PLACE,
                                        .create = create,
                                        .reshape = reshape,
                                        .run = run,
                                        .destroy = destroy};
    return &backend;
}
