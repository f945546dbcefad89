/* What operators plan with: checks, memory, buffers, copies and calls. */
#include "planner.h"

static const char *node_at_hand(const Builder *b) { return b->op ? b->op->node : "the step"; }

static void malformed(Builder *b, const char *problem) {
    longjmp(b->failed, b->machine->host->fail(DLG_ERROR_FORMAT,
                                              "the xnnpack_like payload is malformed (%.80s: %s); "
                                              "lower the model again",
                                              node_at_hand(b), problem));
}

static void misfit(Builder *b, const char *problem) {
    if (b->program->buffer.damaged) malformed(b, "an offset leads outside it");
    longjmp(b->failed, b->machine->host->fail(DLG_ERROR_INPUT, "the model cannot run with these sizes: %.80s: %s",
                                              node_at_hand(b), problem));
}

/* Blocks grow with the heap, so that a large model's are large enough for huge pages, and a small one wastes little. */
static void *allocate(Builder *b, Heap *heap, i64 bytes) {
    enum { LEAST_BLOCK = 16 << 10, MOST_BLOCK = 32 << 20 };
    const dlg_host *host = b->machine->host;
    const i64 size = GUARDED ? bytes : round_up(bytes, DLG_ALIGNMENT);
    heap->total += size;
    if (size <= heap->left && heap->next && !GUARDED) return heap->left -= size, (heap->next += size) - size;
    const i64 usual = min(max(heap->total, LEAST_BLOCK), MOST_BLOCK), room = GUARDED || size > usual / 2 ? size : usual;
    void **block = host->allocate(host, (size_t)(DLG_ALIGNMENT + room));
    if (!block)
        longjmp(b->failed, host->fail(DLG_ERROR_MEMORY, "out of memory for %lld bytes in xnnpack_like; free some",
                                      (long long)room));
    *block = heap->blocks, heap->blocks = block;
    if (room > size) heap->next = (char *)block + DLG_ALIGNMENT + size, heap->left = room - size;
    return (char *)block + DLG_ALIGNMENT;
}

static void *zeros(Builder *b, Heap *heap, i64 count, i64 item_bytes) {
    const i64 bytes = times(b, count, item_bytes);
    return memset(allocate(b, heap, bytes), 0, (size_t)bytes);
}

static void free_heap(const dlg_host *host, Heap *heap) {
    for (void *block = heap->blocks, *next; block; block = next) next = *(void **)block, host->release(host, block);
    *heap = (Heap){0};
}

static i64 times(Builder *b, i64 a, i64 c) {
    i64 product;
    require_sizes(b, a >= 0 && c >= 0, "a size is negative");
    if (__builtin_mul_overflow(a, c, &product) || product >= MAX_BYTES)
        longjmp(b->failed, b->machine->host->fail(DLG_ERROR_MEMORY, "out of memory: %.80s needs a terabyte or more",
                                                  node_at_hand(b)));
    return product;
}

static i64 size_at(Builder *b, i64 index) {
    require(b, index < (i64)b->program->sizes.count, "a size is missing");
    return b->sizes[index];
}

static const void *blob_of(Builder *b, i64 index, i64 bytes) {
    require(b, index >= 0 && index < b->program->blob_count, "a blob is missing");
    require(b, b->program->blobs[index].bytes == (size_t)bytes, "a blob has the wrong size");
    return b->program->blobs[index].data;
}

/* An empty axis counts as one, so that no product of the others overflows either. */
static View bounded(Builder *b, View x) {
    i64 bytes = element_bytes(x.type);
    for (int axis = 0; axis < x.rank; axis++) bytes = times(b, bytes, x.size[axis] ? x.size[axis] : 1);
    return x;
}

static View declared(Builder *b, const Tensor *tensor) {
    View x = {.type = tensor->type, .rank = tensor->rank};
    for (int axis = 0; axis < x.rank; axis++) x.size[axis] = b->sizes[tensor->shape[axis]];
    return bounded(b, x);
}

static View operand(Builder *b, i64 index) { return b->views[b->op->inputs[index] - b->program->tensors]; }
static View result_type(Builder *b, i64 index) { return declared(b, b->op->outputs[index]); }

static View float_operand(Builder *b, i64 index) {
    require(b, b->op->inputs[index]->type == TYPE_float32, "an operand is not float32");
    return operand(b, index);
}

static void give(Builder *b, i64 index, View result) {
    require(b, result.type == b->op->outputs[index]->type, "the result is of another type");
    require_sizes(b, same_shape(result, result_type(b, index)), "the result would have another shape");
    b->views[b->op->outputs[index] - b->program->tensors] = result;
}

static int checked_axis(Builder *b, i64 axis, View x) {
    require(b, axis >= 0 && axis < x.rank, "an axis does not fit the rank");
    return (int)axis;
}

static View fresh(Builder *b, int type, View shape, Order order) {
    shape.type = type, shape.offset = 0;
    View x = with_dense_strides(bounded(b, shape), order);
    x.buffer = allocate(b, &b->memory, sizeof(Buffer));
    *x.buffer = (Buffer){.bytes = count_of(x) * element_bytes(type), .edge = NO_EDGE, .first_call = -1};
    return x;
}

static View scalar(Builder *b, const float *value) {
    const View x = fresh(b, TYPE_float32, (View){0}, NATURAL);
    x.buffer->data = value;
    return x;
}

typedef struct Copy {
    struct Copy *next;
    View source, result;
} Copy;

static int same_view(View a, View c) {
    return same_shape(a, c) && a.offset == c.offset && !memcmp(a.stride, c.stride, sizeof(i64) * (size_t)a.rank);
}

static View dense(Builder *b, View x, Order order) {
    if (is_dense(x, order)) return x;
    for (const Copy *made = x.buffer->copies; made; made = made->next)
        if (same_view(made->source, x) && is_dense(made->result, order)) return made->result;
    Copy *made = allocate(b, &b->memory, sizeof *made);
    *made = (Copy){x.buffer->copies, x, copy_into(b, x, fresh(b, x.type, x, order))};
    x.buffer->copies = made;
    return made->result;
}

static View reshaped(Builder *b, View x, View shape) {
    View result;
    shape.type = x.type;
    require_sizes(b, count_of(bounded(b, shape)) == count_of(x), "the element counts differ");
    if (!try_reshape(x, shape, &result)) try_reshape(dense(b, x, NATURAL), shape, &result);
    return result;
}

static View as_rows(Builder *b, View x, View shape) {
    x = reshaped(b, x, shape);
    return x.stride[x.rank - 1] == 1 || x.size[x.rank - 1] == 1 ? x : dense(b, x, NATURAL);
}

static View broadcast(Builder *b, View x, View shape) {
    View result = shape;
    require_sizes(b, x.rank <= shape.rank, "the shapes do not broadcast");
    result.buffer = x.buffer, result.type = x.type, result.offset = x.offset;
    for (int axis = 0, own = x.rank - shape.rank; axis < shape.rank; axis++, own++) {
        const int repeats = own < 0 || x.size[own] == 1;
        require_sizes(b, repeats || x.size[own] == shape.size[axis], "the shapes do not broadcast");
        result.stride[axis] = repeats ? 0 : x.stride[own];
    }
    return bounded(b, result);
}

static View copy_into(Builder *b, View source, View target) {
    const Order order = order_of(target);
    View walks[2] = {permuted(broadcast(b, source, target), order), permuted(target, order)};
    require(b, source.type == target.type, "the operands' types differ");
    if (!count_of(target)) return target;
    coalesce(walks, 2);
    /* The kernel works in blocks of the last two axes. The one along which the source is dense goes next to last. */
    const int last = walks->rank - 1, lead = last == 0;
    unsigned source_dense = 1u << last;
    for (int axis = 0; axis < last; axis++) source_dense |= (unsigned)(walks->stride[axis] == 1) << axis;
    const Order axes = moved_last(NATURAL, walks->rank, source_dense);
    Call *call = begin(b, &b->isa->copy);
    copy_args *c = &call->args.copy;
    c->item_bytes = element_bytes(target.type), c->rank = walks->rank + lead, c->shape[0] = 1;
    for (int i = 0; i <= last; i++) {
        c->shape[lead + i] = walks->size[axes.axis[i]];
        c->x_strides[lead + i] = walks[0].stride[axes.axis[i]],
                            c->out_strides[lead + i] = walks[1].stride[axes.axis[i]];
    }
    c->count = span(*walks, 0, last);
    bind(b, call, &c->x, source), bind(b, call, &c->out, target);
    add_split(b, call, &c->block, c->count, (double)walks->size[last], 16);
    return target;
}

static Call *begin(Builder *b, const Kernel *kernel) {
    Call *call = zeros(b, &b->memory, 1, sizeof *call);
    call->kernel = kernel, call->op = b->op;
    call->complaint = (Complaint){"index {} is out of range for an axis of size {}", 2};
    return call;
}

static void bind(Builder *b, Call *call, void **field, View view) {
    const i64 offset_bytes = view.offset * element_bytes(view.type);
    if (view.buffer->data) *field = (char *)view.buffer->data + offset_bytes;
    else
        call->links[call->link_count++] =
            (Link){(size_t)((char *)field - (char *)&call->args), view.buffer, offset_bytes};
}

static void add_call(Builder *b, Call *call, i64 tasks) {
    if (tasks) call->tasks = tasks, call->previous = b->last, b->last = call;
}

static void add_split(Builder *b, Call *call, i64 *block, i64 items, double cost, i64 multiple) {
    if (!items) return;
    *block = round_up(blocks(items, pieces(b, (double)items * cost)), multiple);
    add_call(b, call, blocks(items, *block));
}

/* How many tasks to make of `work`, in elements: several for each thread, so that a slow one takes fewer. */
static i64 pieces(Builder *b, double work) {
    const i64 threads = b->machine->host->threads;
    const i64 wanted = (i64)fmin(work / (double)b->program->least_task, 4 * (double)threads);
    if (threads == 1 || wanted < 2) return 1;
    return wanted < threads ? wanted : wanted - wanted % threads;
}

/* For kernels where each cut costs. Long work is cut for twice the threads, in case one of them is slow. */
static i64 threads_for(Builder *b, double work) {
    enum { LONG_TASK = 1 << 22 };
    const i64 threads = b->machine->host->threads;
    return min(pieces(b, work), work > (double)(LONG_TASK * threads) ? 2 * threads : threads);
}

/* So that the last of `threads` finishes soonest. A task has about `most_rows` at most, which the cache holds. */
static void cut(Axis rows, Axis columns, i64 batches, i64 most_rows, i64 threads, i64 *down, i64 *across) {
    const i64 least = max((i64)nearbyint((double)rows.size / (double)most_rows), 1);
    double best = INFINITY;
    for (i64 tall = 1; tall <= threads; tall++)
        for (i64 wide = 1; threads % tall == 0 && tall * wide <= threads; wide++) {
            if (threads % wide) continue;
            const i64 d = min(round_up(least, tall), blocks(rows.size, rows.unit));
            const i64 a = min(wide, blocks(columns.size, columns.unit));
            const double height = (double)rows.size / (double)d, width = (double)columns.size / (double)a;
            const double turns = (double)blocks(batches * d * a, threads);
            const double largest =
                (double)largest_part(d, rows.size, rows.unit) * (double)largest_part(a, columns.size, columns.unit);
            const double time =
                (turns - 1) * height * width + largest + turns * (rows.repeated * width + columns.repeated * height);
            if (time < best) best = time, *down = d, *across = a;
        }
}
