/* When a 3x3 convolution is worth transforming, and its transformed weights. See kernels/winograd.h. */
#include "layers.h"

/* G for the tiles 2 and 4: the filter at the points 0, 1, -1, 2, -2 and infinity. In integers it is scaled by 2 and by
 * 24, less a factor of 4 in three rows that the kernel restores. */
#define ROW(a, b, c, over) {(float)(a / over), (float)(b / over), (float)(c / over)}
static const float FLOAT_G[2][6][3] = {
    {ROW(2, 0, 0, 2.0), ROW(1, 1, 1, 2.0), ROW(1, -1, 1, 2.0), ROW(0, 0, 2, 2.0)},
    {ROW(6, 0, 0, 24.0), ROW(-4, -4, -4, 24.0), ROW(-4, 4, -4, 24.0), ROW(1, 2, 4, 24.0), ROW(1, -2, 4, 24.0), ROW(0, 0, 24, 24.0)}};
static const int16_t INTEGER_G[2][6][3] = {{{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}},
                                           {{6, 0, 0}, {-1, -1, -1}, {-1, 1, -1}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}}};

/* Products in the time of one float vector's, for direct and for transformed integer convolutions. */
static const struct {
    double direct, transformed;
} INTEGER_RATES[] = {[PAIRED_CODES] = {1.75, 1.5}, [UNSIGNED_DOTS] = {4, 2}, [SIGNED_DOTS] = {4, 0.7}};

enum { UNTRANSFORMED = 6 }; /* in place of a tile: 4, by kernels/winograd_few.h */

enum {
    TRANSFORM_COST = 5,        /* vector steps for one point of one vector of channels, going in or coming out */
    WEIGHT_BYTES_PER_STEP = 3, /* what memory delivers meanwhile; a Zen core draws twice that */
    BLOCK_BYTES = 256 << 10    /* of transformed inputs, which are read once for each panel, and their products */
};

static unsigned possible_tiles(Builder *b, const Conv *conv, dlg_vector allowed) {
    const Layer *layer = &conv->layer;
    const Window *w = &conv->window;
    const i64 channels = layer->weight.size[1], lanes = b->isa->lanes;
    int fits = layer->multipliers ? channels >= 2 * lanes && channels % 4 == 0
                                  : 2 * channels > lanes && layer->weight.type == TYPE_float32;
    unsigned tiles = 0;
    for (int i = 0; i < 2; i++) fits &= w->size[i] == 3 && w->stride[i] == 1 && w->dilation[i] == 1;
    require(b, allowed.count <= 3, "it has too many tiles");
    for (size_t i = 0; i < allowed.count; i++) {
        const i64 tile = dlg_item_int(allowed, i);
        require(b, tile == 0 || tile == 2 || tile == 4, "a tile is unknown");
        tiles |= 1u << tile;
    }
    if (tiles >> 4 & 1 && !layer->multipliers && channels % lanes == 0) tiles |= 1u << UNTRANSFORMED;
    return fits && layer->groups == 1 && tiles ? tiles : 1;
}

static i64 group_of_tiles(const Isa *isa) { return isa->panel / isa->lanes; }

/* Vector steps for one pair of input and output channels. */
static double tile_cost(const Isa *isa, const Layer *layer, i64 tile, View out) {
    const int codes = layer->multipliers != NULL;
    const i64 side = max(min(tile, 4), 1), tiles = out.size[0] * blocks(out.size[2], side) * blocks(out.size[3], side);
    const double vectors = (double)(tile == UNTRANSFORMED ? round_up(tiles, group_of_tiles(isa)) : tiles) / isa->lanes;
    /* A transform's gain must be worth its memory. */
    if (!tile) return 9 * vectors / (codes ? INTEGER_RATES[isa->codes].direct : 1) * 0.8;
    const double points = (double)((side + 2) * (side + 2)), steps = points * vectors;
    const double memory = (tile == UNTRANSFORMED ? 9 : points) * (codes ? 2 : 4) / WEIGHT_BYTES_PER_STEP / (isa->spare_adders ? 2 : 1);
    const double rate = codes         ? INTEGER_RATES[isa->codes].transformed * (isa->spare_adders ? 1.25 : 1)
                        : tile == UNTRANSFORMED ? 1 / (1 + 1.5 / (double)group_of_tiles(isa))
                                      : 1;
    return fmax(steps / rate, memory) + 0.3 * memory +
           steps * TRANSFORM_COST * (1 / (double)layer->weight.size[1] + 1 / (double)layer->columns);
}

static i64 choose_tile(Builder *b, const Conv *conv, View out) {
    i64 best = 0;
    double least = INFINITY;
    for (i64 tile = 0; tile <= UNTRANSFORMED && count_of(out) <= INT32_MAX; tile += 2) {
        const double its = conv->tiles >> tile & 1 ? tile_cost(b->isa, &conv->layer, tile, out) : INFINITY;
        if (its < least) least = its, best = tile;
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

static void transform(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const int codes = layer->multipliers != NULL, tile = result->form.details[0];
    const i64 lanes = round_up(layer->columns, b->isa->panel) * (tile + 2) * (tile + 2);
    result->weight = lasting(b, lanes, w->size[1] * (codes ? 2 : 4)), result->own = codes ? lasting(b, lanes, 4) : NULL;
    const pack_args args = {.out = result->weight, .own = result->own, .x = (void *)(codes ? centered_codes(b, w) : w->data),
                            .matrix = codes ? (void *)INTEGER_G[tile / 4] : (void *)FLOAT_G[tile / 4],
                            .columns = layer->columns, .channels = w->size[1], .taps = 9, .side = tile + 2,
                            .pairs = b->isa->spare_adders};
    run_now(b, codes ? &b->isa->pack_qs8_winograd : &b->isa->pack_f32_winograd, &args, blocks(layer->columns, b->isa->panel));
}

static void interleave(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    result->weight = lasting(b, round_up(layer->columns, b->isa->panel), 4 * row_length(w));
    const pack_args args = {.out = result->weight, .x = (void *)w->data, .columns = layer->columns, .channels = w->size[1], .taps = 9};
    run_now(b, &b->isa->pack_few_winograd, &args, blocks(layer->columns, b->isa->panel));
}

static winograd_args constants(Builder *b, const Layer *layer, i64 tile) {
    const Packed *transformed = packed(b, layer, (Form){TRANSFORMED, {(int32_t)tile}}, tile == UNTRANSFORMED ? interleave : transform);
    return (winograd_args){.weight = transformed->weight, .initial = transformed->own, .original = (void *)layer->weight.data,
                           .bias = column_vector(b, layer, layer->bias),
                           .scale = layer->multipliers ? column_vector(b, layer, layer->multipliers) : NULL,
                           .columns = layer->columns, .channels = layer->weight.size[1], .tile = min(tile, 4), .pairs = b->isa->spare_adders,
                           .x_type = layer->x_type, .x_zero = layer->x_zero, .epilogue = layer->epilogue};
}

static View add_winograd(Builder *b, Conv *conv, i64 method, View x, const View *residual, View out) {
    const Isa *isa = b->isa;
    const int codes = conv->layer.multipliers != NULL;
    winograd_args *fixed = conv->winograd + method / 2 - 1;
    const i64 tile = min(method, 4);
    if (!fixed->weight) {
        const winograd_args whole = constants(b, &conv->layer, method); /* a failure must leave no part of it behind */
        *fixed = whole;
    }
    Call *call = begin(b, codes ? &isa->qs8_winograd : method == UNTRANSFORMED ? &isa->few_winograd : &isa->f32_winograd);
    winograd_args *w = &call->args.winograd;
    *w = *fixed, w->geometry = geometry_of(x, out, &conv->window), w->images = out.size[0];
    bind(b, call, &w->x, x), bind(b, call, &w->out, out);
    if (residual) bind(b, call, &w->residual, *residual);
    const i64 tiles = w->images * blocks(w->out_height, tile) * blocks(w->out_width, tile);
    const i64 tile_bytes = (tile + 2) * (tile + 2) * (round_up(w->channels * (codes ? 2 : 4), 64) + 4 * isa->panel + 4);
    const i64 most = max(BLOCK_BYTES / tile_bytes, 4 * (codes ? isa->code_tile_rows : isa->tile_rows));
    /* A task streams its columns' weights, and transforms its tiles. */
    cut((Axis){tiles, method == UNTRANSFORMED ? group_of_tiles(isa) : 1, method == UNTRANSFORMED ? 1 : 4}, (Axis){w->columns, isa->panel, 24}, 1, most,
        threads_for(b, (double)count_of(out) * (double)w->channels / 4), &w->down, &w->across);
    add_call(b, call, w->down * w->across);
    return w->activation == OP_copy ? out : activated(b, out, w->activation);
}
