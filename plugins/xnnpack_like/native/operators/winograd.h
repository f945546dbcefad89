/* When a convolution is worth transforming, and its transformed weights. See kernels/winograd.h. */
#include "layers.h"

typedef struct {
    int tile, side;
    int in_registers; /* the weights stay as they are; see kernels/winograd_few.h */
} Method;
static const Method METHODS[METHOD_COUNT] = {[DIRECT] = {1, 0}, {2, 4}, {4, 6}, {4, 6, 1}, {3, 6}, {2, 6}};

/* G, for sides of 4 and 6, gives the filter at these points and at infinity, each with a factor. */
static const struct {
    double at, factor;
} POINTS[2][5] = {{{0, 1}, {1, 0.5}, {-1, 0.5}},
                  {{0, 1.0 / 4}, {1, -1.0 / 6}, {-1, -1.0 / 6}, {2, 1.0 / 24}, {-2, 1.0 / 24}}};
/* In integers it is scaled by 2 and by 24, less a factor of 4 in three rows that the kernel restores. */
static const int16_t INTEGER_G[2][6][3] = {{{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}},
                                           {{6, 0, 0}, {-1, -1, -1}, {-1, 1, -1}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}}};

/* In the time of one float vector's products: so many direct and transformed integer ones, and bytes from memory. */
typedef struct {
    double direct, transformed, bytes;
} Rates;
static const Rates RATES[] = {
    [PAIRED_CODES] = {1.75, 1.5, 3}, [UNSIGNED_DOTS] = {4, 2, 3}, [SIGNED_DOTS] = {4, 0.7, 3}};
static const Rates ZEN_RATES = {4, 2.5, 6};

enum {
    TRANSFORM_COST = 5, /* vector steps for one point of one vector of channels, going in or coming out */
    MOST_GROWTH = 4, /* of a weight by its transform, unless that has under SMALL_FLOATS */
    SMALL_FLOATS = 2 << 20,
    BLOCK_BYTES = 256 << 10 /* of transformed inputs, which are read once for each panel, and their products */
};

/* At stride 2, each two by two pixels are joined, and the window is about half as wide. These are for that image. */
static i64 skew_of(const Window *w, int axis) { return w->before[axis] % w->stride[axis]; }
static i64 joined_window(const Window *w, int axis) {
    return blocks(w->size[axis] + skew_of(w, axis), w->stride[axis]);
}
static i64 joined_channels(const Conv *conv) {
    return conv->layer.weight.size[1] * conv->window.stride[0] * conv->window.stride[1];
}

static unsigned possible_methods(Builder *b, const Conv *conv, dlg_vector allowed) {
    const Layer *layer = &conv->layer;
    const Window *w = &conv->window;
    const i64 lanes = b->isa->lanes, width = joined_window(w, 0), stride = w->stride[0];
    const unsigned direct = 1u << DIRECT;
    unsigned sides = 0, methods = 0;
    require(b, allowed.count <= 3, "it has too many tiles");
    for (size_t i = 0; i < allowed.count; i++) {
        const i64 tile = dlg_item_int(allowed, i);
        require(b, tile == 0 || tile == 2 || tile == 4, "a tile is unknown");
        if (tile) sides |= 1u << (tile + 2); /* the payload names a side by its tile for a 3x3 window */
        else methods |= direct;
    }
    const int square = stride <= 2 && w->stride[1] == stride && joined_window(w, 1) == width;
    if (!square || w->dilation[0] != 1 || w->dilation[1] != 1 || layer->groups != 1) return direct;
    const i64 channels = joined_channels(conv);
    const int plain = stride == 1 && width == 3;
    if (layer->multipliers ? !plain || channels < 2 * lanes || channels % 4
                           : 2 * channels <= lanes || layer->weight.type != TYPE_float32)
        return direct;
    for (int i = DIRECT + 1; i < METHOD_COUNT; i++) {
        const Method *m = METHODS + i;
        const int fits = !m->in_registers || (plain && !layer->multipliers && channels % lanes == 0);
        const i64 floats = m->side * m->side * channels; /* for each column */
        const int lean = floats <= max(MOST_GROWTH * row_length(&layer->weight), SMALL_FLOATS / layer->columns);
        methods |= (unsigned)(fits && lean && sides >> m->side & 1 && m->side - m->tile + 1 == width) << i;
    }
    return methods ? methods : direct;
}

static i64 group_of_tiles(const Isa *isa) { return isa->panel / isa->lanes; }

/* Vector steps for one output channel. */
static double cost_of(const Isa *isa, const Conv *conv, const Method *m, View out) {
    const Layer *layer = &conv->layer;
    const Rates *rates = isa->spare_adders ? &ZEN_RATES : RATES + isa->codes;
    const int codes = layer->multipliers != NULL;
    const i64 tiles = out.size[0] * blocks(out.size[2], m->tile) * blocks(out.size[3], m->tile);
    const double vectors = (double)(m->in_registers ? round_up(tiles, group_of_tiles(isa)) : tiles) / isa->lanes;
    /* A transform's gain must be worth its memory. */
    if (m == METHODS + DIRECT) return (double)row_length(&layer->weight) * vectors / (codes ? rates->direct : 1) * 0.8;
    const double channels = (double)joined_channels(conv), points = m->side * m->side, steps = points * vectors;
    const double memory = (m->in_registers ? 9 : points) * (codes ? 2 : 4) / rates->bytes;
    const double rate = codes ? rates->transformed : m->in_registers ? 1 / (1 + 1.5 / (double)group_of_tiles(isa)) : 1;
    return channels * (fmax(steps / rate, memory) + 0.3 * memory) +
           steps * TRANSFORM_COST * (1 + channels / (double)layer->columns);
}

static int choose_method(Builder *b, const Conv *conv, View x, View out) {
    int best = DIRECT;
    double least = INFINITY;
    if (count_of(out) > INT32_MAX || x.size[2] % conv->window.stride[0] || x.size[3] % conv->window.stride[1])
        return DIRECT;
    for (int i = 0; i < METHOD_COUNT; i++) {
        const double its = conv->methods >> i & 1 ? cost_of(b->isa, conv, METHODS + i, out) : INFINITY;
        if (its < least) least = its, best = i;
    }
    return best;
}

/* With their zero point off, which lowering has found them to fit. */
static const void *centered_codes(Builder *b, const Weight *w) {
    if (w->type == TYPE_int8 && all_zero_points_are(w, 0)) return codes_of(b, w);
    const i64 length = row_length(w);
    uint8_t *codes = allocate(b, &b->brief, w->size[0] * length);
    for (i64 row = 0; row < w->size[0]; row++)
        for (i64 i = row * length, zero = zero_point_at(w, row % w->blocks[0]); i < (row + 1) * length; i++)
            codes[i] = (uint8_t)(code_at(w, i) - zero);
    return codes;
}

/* The weight for an image whose pixels are joined, with zeros where the window does not fill them. */
static const float *joined_filters(Builder *b, const Weight *w, i64 width, i64 skew_y, i64 skew_x) {
    const i64 channels = w->size[1];
    const float *from = w->data;
    float *filters = zeros(b, &b->brief, w->size[0] * channels, 4 * 4 * width * width);
    for (i64 column = 0; column < w->size[0]; column++)
        for (i64 c = 0; c < channels; c++)
            for (i64 y = skew_y; y < skew_y + w->size[2]; y++)
                for (i64 x = skew_x; x < skew_x + w->size[3]; x++)
                    filters[(((4 * column + y % 2 * 2 + x % 2) * channels + c) * width + y / 2) * width + x / 2] =
                        *from++;
    return filters;
}

/* The form's details are the method, the stride, and the two skews. */
static void transform(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const int32_t *details = result->form.details;
    const int codes = layer->multipliers != NULL, side = METHODS[details[0]].side,
              width = side - METHODS[details[0]].tile + 1;
    const i64 lanes = round_up(layer->columns, b->isa->panel) * side * side,
              channels = w->size[1] * details[1] * details[1];
    const void *filters = codes             ? centered_codes(b, w)
                          : details[1] == 1 ? w->data
                                            : joined_filters(b, w, width, details[2], details[3]);
    float matrix[6 * 5] = {0};
    for (int i = 0; i < (side - 1) * width; i++)
        matrix[i] = (float)(POINTS[side / 6][i / width].factor * pow(POINTS[side / 6][i / width].at, i % width));
    matrix[side * width - 1] = 1;
    result->weight = lasting(b, lanes, channels * (codes ? 2 : 4)), result->own = codes ? lasting(b, lanes, 4) : NULL;
    const pack_args args = {.out = result->weight,
                            .own = result->own,
                            .x = (void *)filters,
                            .matrix = codes ? (void *)INTEGER_G[side / 6] : matrix,
                            .columns = layer->columns,
                            .channels = channels,
                            .taps = width * width,
                            .side = side,
                            .pairs = b->isa->spare_adders};
    run_now(b, codes ? &b->isa->pack_qs8_winograd : &b->isa->pack_f32_winograd, &args,
            blocks(layer->columns, b->isa->panel));
    for (i64 point = 0; !codes && doubled_vectors(b->isa, layer) && point < side * side; point++)
        double_panel(b->isa, (float *)result->weight + point * channels * b->isa->panel, channels);
}

static void interleave(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    result->weight = lasting(b, round_up(layer->columns, b->isa->panel), 4 * row_length(w));
    const pack_args args = {
        .out = result->weight, .x = (void *)w->data, .columns = layer->columns, .channels = w->size[1], .taps = 9};
    run_now(b, &b->isa->pack_few_winograd, &args, blocks(layer->columns, b->isa->panel));
}

static winograd_args constants(Builder *b, const Conv *conv, int method) {
    const Layer *layer = &conv->layer;
    const Method *m = METHODS + method;
    const int32_t skew_y = (int32_t)skew_of(&conv->window, 0), skew_x = (int32_t)skew_of(&conv->window, 1);
    const Form form = {TRANSFORMED, {method, (int32_t)conv->window.stride[0], skew_y, skew_x}};
    const Packed *transformed = packed(b, layer, form, m->in_registers ? interleave : transform);
    return (winograd_args){.weight = transformed->weight,
                           .initial = transformed->own,
                           .original = (void *)layer->weight.data,
                           .bias = column_vector(b, layer, layer->bias),
                           .scale = layer->multipliers ? column_vector(b, layer, layer->multipliers) : NULL,
                           .columns = layer->columns,
                           .channels = joined_channels(conv),
                           .tile = m->tile,
                           .side = m->side,
                           .pairs = b->isa->spare_adders,
                           .skew_y = skew_y,
                           .skew_x = skew_x,
                           .x_type = layer->x_type,
                           .x_zero = layer->x_zero,
                           .epilogue = layer->epilogue,
                           .doubled = layer->multipliers ? 0 : doubled_vectors(b->isa, layer)};
}

/* Each two by two pixels as one. The upper pairs are copied, and then the lower ones. */
static View joined_pixels(Builder *b, View x) {
    const i64 images = x.size[0], pair = 2 * x.size[1], height = x.size[2] / 2, width = x.size[3] / 2;
    const View pairs = reshaped(b, permuted(x, CHANNELS_LAST), SHAPE(images * height, 2, width, pair));
    const View out = fresh(b, x.type, SHAPE(images, 2 * pair, height, width), CHANNELS_LAST);
    const View pixels = reshaped(b, permuted(out, CHANNELS_LAST), SHAPE(images * height, 1, width, 2 * pair));
    for (i64 y = 0; y < 2; y++) copy_into(b, sliced(pairs, 1, y, 1, 1), sliced(pixels, 3, y * pair, pair, 1));
    return out;
}

static View add_winograd(Builder *b, Conv *conv, int method, View x, const View *residual, View out) {
    const Isa *isa = b->isa;
    const int codes = conv->layer.multipliers != NULL, in_registers = METHODS[method].in_registers;
    winograd_args *fixed = conv->winograd + method - 1;
    if (!fixed->weight) {
        const winograd_args whole = constants(b, conv, method); /* a failure must leave no part of it behind */
        *fixed = whole;
    }
    if (conv->window.stride[0] == 2) x = joined_pixels(b, x);
    Call *call = begin(b, codes ? &isa->qs8_winograd : in_registers ? &isa->few_winograd : &isa->f32_winograd);
    winograd_args *w = &call->args.winograd;
    *w = *fixed, w->geometry = geometry_of(x, out, &conv->window), w->images = out.size[0];
    w->top = blocks(w->top, w->stride_y), w->left = blocks(w->left, w->stride_x);
    bind(b, call, &w->x, x), bind(b, call, &w->out, out);
    if (residual) bind(b, call, &w->residual, *residual);
    const i64 tiles = w->images * blocks(w->out_height, w->tile) * blocks(w->out_width, w->tile);
    const i64 tile_bytes = w->side * w->side * (round_up(w->channels * (codes ? 2 : 4), 64) + 4 * isa->panel + 4);
    const i64 most = max(BLOCK_BYTES / tile_bytes, 4 * (codes ? isa->code_tile_rows : isa->tile_rows));
    /* A task streams its columns' weights, and transforms its tiles. */
    cut((Axis){tiles, in_registers ? group_of_tiles(isa) : 1, in_registers ? 1 : 4}, (Axis){w->columns, isa->panel, 24},
        1, most, threads_for(b, (double)count_of(out) * (double)w->channels / 4), &w->down, &w->across);
    add_call(b, call, w->down * w->across);
    return w->activation == OP_copy ? out : activated(b, out, w->activation);
}
