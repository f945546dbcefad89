/* Convolutions: as matrix products over windows, depthwise, by Winograd's method, or transposed. */
#include "layers.h"

static Layer read_convolution(Builder *b, dlg_table table, i64 groups, int transposed) {
    const Layer layer = read_layer(b, table, 4, groups, transposed);
    require(b, layer.multipliers || layer.x_type == TYPE_float32, "its input is of the wrong type");
    return layer;
}

/* The form's details are the groups, and the doubled vectors. */
static void pack_direct(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    pack_panels(b, layer, filters_of(b, layer, layer->multipliers != NULL), w->size[1], w->size[2] * w->size[3],
                result);
    if (result->form.details[1]) double_panel(b->isa, result->weight, row_length(w));
}

static const Product *direct_product(Builder *b, Conv *conv) {
    const Layer *layer = &conv->layer;
    if (conv->direct.kernel || create_windows(b, conv)) return &conv->direct;
    const int floats = panel_layout(layer) == FLOAT_PANELS && panel_type(layer) == TYPE_float32;
    const Form form = {panel_layout(layer),
                       {(int32_t)layer->groups, floats ? (int32_t)doubled_vectors(b->isa, layer) : 0}};
    conv->direct = dense_product(b, layer, packed(b, layer, form, pack_direct), row_length(&layer->weight));
    conv->direct.args.doubled = form.details[1];
    return &conv->direct;
}

static void add_direct(Builder *b, const Product *product, i64 groups, const Window *window, View x,
                       const View *residual, View out) {
    const i64 channels = x.size[1] / groups, columns = out.size[1] / groups, taps = window->size[0] * window->size[1];
    const int pointwise = taps == 1 && x.size[2] == out.size[2] && x.size[3] == out.size[3] && !window->before[0] &&
                          !window->before[1] && window->stride[0] == 1 && window->stride[1] == 1;
    Call *call = begin_product(b, product);
    gemm_args *g = &call->args.gemm;
    g->geometry = geometry_of(x, out, window), g->gathers = !pointwise, g->channels = channels;
    g->x_stride = x.size[1], g->x_batch = channels, g->out_stride = out.size[1], g->out_batch = columns;
    bind(b, call, &g->x, x), bind(b, call, &g->out, out); /* add_depthwise expects the result's link last */
    if (residual) bind(b, call, &g->residual, *residual);
    add_product(b, call, count_of(out) / out.size[1], columns, channels * taps, groups);
}

static void create_conv(Builder *b, Operator *op) {
    Conv *conv = op->own = zeros(b, &b->program->memory, 1, sizeof *conv);
    conv->layer = read_convolution(b, Conv_layer(op->options), Conv_groups(op->options), 0);
    conv->window = read_window(b, Conv_window(op->options), conv->layer.weight.size + 2);
    require(b, op->input_count == 1 || conv->layer.epilogue.out_type == TYPE_float32, "codes have no residual");
    if (op->input_count == 1 && create_depthwise(b, conv)) return;
    /* Which of Winograd's forms pays, if any, depends on the image's size; the first reshape that chooses one packs it.
     */
    if ((conv->methods = possible_methods(b, conv, Conv_tiles(op->options))) == 1u << DIRECT) direct_product(b, conv);
}

static void convolve(Builder *b, const Operator *op) {
    Conv *conv = op->own;
    const Layer *layer = &conv->layer;
    const View x = image(b, operand(b, 0));
    require_sizes(b, x.size[1] == layer->weight.size[1] * layer->groups,
                  "the input's channels differ from the weight's");
    View out =
        fresh(b, (int)layer->epilogue.out_type, windows_over(b, x, &conv->window, layer->columns), CHANNELS_LAST);
    const View added = op->input_count > 1 ? image(b, float_operand(b, 1)) : out,
               *residual = op->input_count > 1 ? &added : NULL;
    require_sizes(b, same_shape(added, out), "the residual has another shape");
    if (!count_of(out)) return give_image(b, out);
    const int method = conv->depthwise_kernel ? DIRECT : choose_method(b, conv, x, out);
    if (conv->depthwise_kernel) add_depthwise(b, conv, x, out);
    else if (method != DIRECT) out = add_winograd(b, conv, method, x, residual, out);
    else if (direct_product(b, conv)->kernel == &b->isa->qs8_windows) add_windows(b, conv, x, out);
    else add_direct(b, &conv->direct, layer->groups, &conv->window, x, residual, out);
    give_image(b, out);
}

/* Along one axis, the outputs offset, offset + stride, ... of a transposed convolution are an ordinary one. Its taps
 * are `last`, `last - step`, ... of the weight's. */
typedef struct {
    i64 taps, last, step, dilation, before;
} Phase;

static Phase phase_of(const Window *w, int axis, i64 offset) {
    const i64 stride = w->stride[axis], dilation = w->dilation[axis];
    Phase phase = {.step = 1};
    while (phase.step * dilation % stride) phase.step++;
    for (phase.last = w->size[axis] - 1; phase.last >= max(w->size[axis] - phase.step, 0); phase.last--)
        if ((offset + w->before[axis] - phase.last * dilation) % stride == 0) {
            phase.taps = phase.last / phase.step + 1, phase.dilation = phase.step * dilation / stride;
            phase.before = (phase.last * dilation - offset - w->before[axis]) / stride;
            return phase;
        }
    return (Phase){0};
}

/* The form's details are the groups, and for each axis the taps, the last, and the step. */
static void pack_phase(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const int32_t *down = result->form.details + 1, *across = down + 3;
    const i64 item = layer->multipliers ? 1 : type_bytes(panel_type(layer)), channels = w->size[0] / layer->groups,
              taps = down[0] * across[0];
    char *filters = zeros(b, &b->brief, layer->columns * channels, max(taps, 1) * item), *to = filters;
    const char *all = taps ? filters_of(b, layer, layer->multipliers != NULL) : NULL;
    for (i64 column = 0; taps && column < layer->columns; column++)
        for (i64 channel = 0; channel < channels; channel++) {
            const i64 filter = (column / w->size[1] * channels + channel) * w->size[1] + column % w->size[1];
            for (i64 y = down[1]; y >= 0; y -= down[2])
                for (i64 x = across[1]; x >= 0; x -= across[2], to += item)
                    memcpy(to, all + ((filter * w->size[2] + y) * w->size[3] + x) * item, (size_t)item);
        }
    pack_panels(b, layer, filters, channels, max(taps, 1), result);
}

typedef struct {
    Layer layer;
    Window window;
    struct {
        Phase axes[2];
        Product product;
    } phases[];
} Transposed;

static void create_transposed(Builder *b, Operator *op) {
    enum { MAX_PHASES = 1024 };
    const Layer layer = read_convolution(b, ConvTranspose_layer(op->options), ConvTranspose_groups(op->options), 1);
    const Window w = read_window(b, ConvTranspose_window(op->options), layer.weight.size + 2);
    const i64 count = w.stride[0] * w.stride[1];
    require(b, count <= MAX_PHASES && w.size[0] * w.size[1] <= INT32_MAX, "its strides or its window are too large");
    Transposed *own = op->own = allocate(b, &b->program->memory, (i64)sizeof *own + count * (i64)sizeof *own->phases);
    own->layer = layer, own->window = w;
    for (i64 i = 0, bare = -1; i < count; i++) {
        Phase y = phase_of(&w, 0, i / w.stride[1]), x = phase_of(&w, 1, i % w.stride[1]);
        if (!y.taps || !x.taps) y = x = (Phase){0};
        own->phases[i].axes[0] = y, own->phases[i].axes[1] = x;
        if (!y.taps && bare >= 0) {
            own->phases[i].product = own->phases[bare].product;
            continue;
        }
        if (!y.taps) bare = i;
        const Form form = {layer.multipliers ? CODE_PANELS : FLOAT_PANELS,
                           {-(int32_t)layer.groups, (int32_t)y.taps, (int32_t)y.last, (int32_t)y.step, (int32_t)x.taps,
                            (int32_t)x.last, (int32_t)x.step}};
        const i64 depth = layer.weight.size[0] / layer.groups * max(y.taps * x.taps, 1);
        own->phases[i].product = dense_product(b, &layer, packed(b, &layer, form, pack_phase), depth);
        free_heap(b->machine->host, &b->brief);
    }
}

static void convolve_transposed(Builder *b, const Operator *op) {
    const Transposed *own = op->own;
    const Window *w = &own->window;
    const View x = image(b, operand(b, 0));
    View shape = resized(x, 1, own->layer.columns);
    require_sizes(b, x.size[1] == own->layer.weight.size[0], "the input's channels differ from the weight's");
    require_sizes(b, x.size[2] && x.size[3], "a spatial axis of the input is empty");
    for (int i = 0; i < 2; i++)
        shape.size[2 + i] =
            (x.size[2 + i] - 1) * w->stride[i] + w->dilation[i] * (w->size[i] - 1) + 1 - w->before[i] - w->after[i];
    const View out = fresh(b, (int)own->layer.epilogue.out_type, shape, CHANNELS_LAST);
    for (i64 i = 0; count_of(out) && i < w->stride[0] * w->stride[1]; i++) {
        const i64 offsets[2] = {i / w->stride[1], i % w->stride[1]};
        View target = out;
        Window window;
        if (offsets[0] >= out.size[2] || offsets[1] >= out.size[3]) continue;
        for (int axis = 0; axis < 2; axis++) {
            const Phase phase = own->phases[i].axes[axis];
            target = sliced(target, 2 + axis, offsets[axis],
                            blocks(out.size[2 + axis] - offsets[axis], w->stride[axis]), w->stride[axis]);
            /* Where no tap lands, one that reads only padding leaves the bias. */
            window.size[axis] = max(phase.taps, 1), window.stride[axis] = 1,
            window.dilation[axis] = max(phase.dilation, 1);
            window.before[axis] = phase.taps ? phase.before : -x.size[2 + axis];
        }
        const View part = same_shape(target, out) ? out : fresh(b, out.type, target, CHANNELS_LAST);
        add_direct(b, &own->phases[i].product, own->layer.groups, &window, x, NULL, part);
        if (part.buffer != out.buffer) copy_into(b, part, target);
    }
    give_image(b, out);
}

static const OperatorKind Conv_kind = {1, 2, 1, 1, create_conv, convolve};
static const OperatorKind ConvTranspose_kind = {1, 1, 1, 1, create_transposed, convolve_transposed};
