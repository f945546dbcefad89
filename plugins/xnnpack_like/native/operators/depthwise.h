/* Depthwise and narrowly grouped convolutions, alone or with the 1x1 one before them. See kernels/ring.h. */
#include "layers.h"

enum {
    EXACT_TAPS = (1 << 24) / (255 * 255), /* float32 sums of this many products of codes are exact */
    REFILL_PIXELS = 48, /* the ring takes at least this many at a time, so that a first layer's tiles are full */
    BAND_BYTES = 256 << 10 /* a band's input is read for each slice, so it should stay in the second-level cache */
};

/* See kernels/depthwise.h. Codes have their zero point off. */
static void pack_passes(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const i64 lanes = b->isa->lanes, group = w->size[1], taps = w->size[2] * w->size[3];
    const float *reals = layer->multipliers ? NULL : reals_of(b, w);
    float *out = result->weight = zeros(b, &b->machine->weights, round_up(w->size[0], lanes), 4 * group * taps);
    for (i64 channel = 0; channel < w->size[0]; channel++)
        for (i64 pass = 0; pass < group; pass++) {
            const i64 column = channel ^ pass ^ pass >> 1, from = (column * group + channel % group) * taps;
            float *to = out + (channel / lanes * group + pass) * taps * lanes + channel % lanes;
            for (i64 tap = 0; tap < taps; tap++)
                to[tap * lanes] = reals ? reals[from + tap]
                                        : (float)(code_at(w, from + tap) - zero_point_at(w, column % w->blocks[0]));
        }
}

/* The channel that interleaving puts at `lane`. See kernels/depthwise_dot.h. */
static i64 shuffled(const Layer *layer, i64 slice, i64 lane) {
    const i64 inside = lane % slice, quarter = slice / 4;
    return (lane - inside + inside % quarter / 4 * 16 + inside / quarter * 4 + inside % 4) % layer->columns;
}

static void pack_dots(Builder *b, const Layer *layer, Packed *result) {
    const i64 slice = b->isa->slice, lanes = round_up(layer->columns, slice);
    uint32_t *out = result->weight = lasting(b, lanes, 6 * 4);
    int32_t *sums = result->sums = zeros(b, &b->machine->weights, lanes, 4);
    for (i64 lane = 0; lane < lanes; lane++)
        for (i64 x = 0; x < 3; x++) {
            uint32_t column = 0, *to = out + (lane / slice * 6 + x) * slice + lane % slice;
            for (i64 y = 0; y < 3; y++) {
                const int code = code_at(&layer->weight, 9 * shuffled(layer, slice, lane) + 3 * y + x);
                column |= (uint32_t)(code & 255) << 8 * y, sums[lane] += code;
            }
            to[0] = column, to[3 * slice] = column << 8;
        }
}

static int takes_dot_products(Builder *b, const Conv *conv) {
    const Layer *layer = &conv->layer;
    const Weight *w = &layer->weight;
    const Window *window = &conv->window;
    const int plain = w->size[1] == 1 && w->size[2] == 3 && w->size[3] == 3 && window->dilation[0] == 1 &&
                      window->dilation[1] == 1 && window->stride[0] == window->stride[1] && window->stride[0] <= 2;
    return b->isa->codes != PAIRED_CODES && plain && layer->epilogue.out_type != TYPE_float32 && w->type == TYPE_int8 &&
           all_zero_points_are(w, 0);
}

static void create_dots(Builder *b, const Layer *layer, window_args *w) {
    const Packed *dots = packed(b, layer, (Form){DEPTHWISE_DOTS}, pack_dots);
    const i64 slice = b->isa->slice, lanes = round_up(layer->columns, slice);
    float *scale = w->scale = lasting(b, lanes, 4), *bias = w->bias = lasting(b, lanes, 4);
    int32_t *initial = w->initial = lasting(b, lanes, 4);
    w->weight = dots->weight, w->ring_zero = staged_zero(b, layer);
    for (i64 lane = 0; lane < lanes; lane++) {
        const i64 channel = shuffled(layer, slice, lane);
        scale[lane] = layer->multipliers[channel], bias[lane] = layer->bias[channel];
        initial[lane] = (int32_t)(-w->ring_zero * ((const int32_t *)dots->sums)[lane]);
    }
}

static int create_depthwise(Builder *b, Conv *conv) {
    Layer layer = conv->layer;
    const i64 group = layer.weight.size[1];
    const int codes = layer.multipliers != NULL;
    /* Past that, integer matrix products are faster. */
    const i64 widest = codes ? min(b->isa->lanes, 8) : b->isa->lanes;
    const int fits =
        layer.groups > 1 && layer.columns == layer.groups * group && group <= widest && !(group & (group - 1));
    if (!fits || (codes && row_length(&layer.weight) > EXACT_TAPS)) return 0;
    window_args *w = &conv->depthwise;
    *w = (window_args){.channels = layer.columns,
                       .group = group,
                       .x_type = layer.x_type,
                       .x_zero = layer.x_zero,
                       .epilogue = layer.epilogue};
    layer.groups = 1; /* its vectors run over all the channels */
    if (takes_dot_products(b, conv))
        return create_dots(b, &layer, w), conv->depthwise_kernel = &b->isa->qs8_depthwise, 1;
    w->weight = packed(b, &layer, (Form){codes ? DEPTHWISE_CODES : DEPTHWISE_FLOATS}, pack_passes)->weight;
    w->bias = column_vector(b, &layer, layer.bias),
    w->scale = codes ? column_vector(b, &layer, layer.multipliers) : NULL;
    return conv->depthwise_kernel = &b->isa->depthwise, 1;
}

/* The last call, if it is a plain 1x1 convolution that makes x for this operator alone. */
static const Call *feeding_call(Builder *b, View x) {
    const Call *call = b->last;
    const Tensor *input = b->op->inputs[0];
    if (!call || !call->op || call->op != input->maker || call->op->kind != &Conv_kind || input->readers != 1)
        return NULL;
    if (call->kernel != (is_code(x.type) ? &b->isa->qs8_gemm : &b->isa->f32_gemm) || call->op->input_count > 1)
        return NULL;
    const gemm_args *g = &call->args.gemm;
    return !is_half(g->weight_type) && !g->rounds_operands && !g->gathers && !g->doubled && !g->column_factor &&
                   g->depth == g->x_stride && call->links[call->link_count - 1].buffer == x.buffer
               ? call
               : NULL;
}

static void add_depthwise(Builder *b, const Conv *conv, View x, View out) {
    const Call *first = feeding_call(b, x);
    Call *call = begin(b, conv->depthwise_kernel);
    window_args *w = &call->args.window;
    *w = conv->depthwise, w->geometry = geometry_of(x, out, &conv->window);
    bind(b, call, &w->out, out);
    if (first) {
        const gemm_args *g = &first->args.gemm;
        w->first_weight = g->weight, w->first_bias = g->bias, w->first_scale = g->scale, w->first_initial = g->initial;
        w->first_sums = g->sums, w->first_balance = g->balance, w->first_depth = g->depth,
        w->first_activation = g->activation;
        w->first_low = g->low, w->first_high = g->high, w->x_type = g->x_type, w->x_zero = g->x_zero;
        x = image(b, b->views[first->op->inputs[0] - b->program->tensors]); /* its copy, if any, is made already */
        b->last = first->previous;
    }
    bind(b, call, &w->x, x);
    const int dots = call->kernel == &b->isa->qs8_depthwise, held = is_code(x.type) || first;
    const i64 depth = x.size[1], stride = w->stride_y, reach = (w->window_height - 1) * w->dilation_y + 1;
    w->refill = max(min(blocks(REFILL_PIXELS, max(w->in_width, 1)), w->in_height), 1);
    w->ring = held ? round_up(min(reach + dots + w->refill - 1, max(w->in_height, 1)), w->refill) : 0;
    require_sizes(b, w->in_height < INT32_MAX, "the image is too tall");
    /* The rows that neighbouring bands share are filled twice. */
    const double shared = held ? (double)max(reach - stride, 0) / (double)stride : 0;
    const i64 line_bytes = max(stride * w->in_width * depth * type_bytes(x.type), 1);
    const i64 most = max(max(BAND_BYTES / line_bytes, (i64)ceil(12 * shared)), 4);
    const double work = (double)count_of(out) * (3 * (double)w->group + (first ? (double)depth / 8 : 0));
    cut((Axis){w->out_height, 1, shared / 2}, (Axis){w->channels, b->isa->slice, 16}, out.size[0], most,
        threads_for(b, work), &w->down, &w->across);
    add_call(b, call, out.size[0] * w->down * w->across);
}
