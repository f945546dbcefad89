/* A layer's constants for the matrix kernels, and the call to one. kernels/tiles.h describes a panel. */
#include "layers.h"

enum {
    ROW_BLOCK_BYTES = 192 << 10, /* rows are read once for each panel, so they should stay in the second-level cache */
    LAYER_DEPTH = 512, /* of the parts in which a deep float product is done */
    PRODUCTS_PER_ELEMENT = 8 /* for weighing tasks against elementwise work */
};

/* Codes that go only from one layer to another get the type that the dot product takes, which saves a copy. */
static void prefer_codes(Builder *b, Tensor *codes) {
    const Operator *next = codes->reader;
    const int wanted = b->isa->codes == UNSIGNED_DOTS ? TYPE_uint8 : TYPE_int8;
    if (!is_code(codes->type) || codes->type == wanted || b->isa->codes == PAIRED_CODES) return;
    if (codes->readers != 1 || !next || next->inputs[0] != codes) return;
    if (next->kind == &Conv_kind || (next->kind == &Linear_kind && Linear_product(next->options) == Product_codes))
        codes->code_shift = signed_shift(codes->type) - signed_shift(wanted), codes->type = wanted;
}

static Layer read_layer(Builder *b, dlg_table t, int rank, i64 groups, int transposed) {
    const Weight weight = read_weight(b, Layer_weight(t), rank);
    const Tensor *x = b->op->inputs[0], *out = b->op->outputs[0];
    prefer_codes(b, b->op->outputs[0]);
    require(b, groups > 0 && weight.size[0] % groups == 0, "the groups do not divide the channels");
    Layer layer = {.weight = weight,
                   .groups = groups,
                   .columns = transposed ? weight.size[1] * groups : weight.size[0],
                   .x_type = x->type,
                   .x_zero = Layer_x_zero_point(t) + x->code_shift,
                   .epilogue = {out->type, Layer_out_zero_point(t) + out->code_shift, Layer_activation(t), Layer_low(t),
                                Layer_high(t)}};
    const Epilogue *e = &layer.epilogue;
    layer.bias = blob_of(b, Layer_bias(t), 4 * layer.columns);
    if (Layer_multipliers(t) != -1) {
        const i64 channels = weight.blocks[transposed];
        layer.multipliers = blob_of(b, Layer_multipliers(t), 4 * layer.columns);
        require(b,
                is_code((int)layer.x_type) && is_code((int)weight.type) && scale_count(&weight) == channels &&
                    (channels == 1 || channels == weight.size[transposed]),
                "integer sums need codes, and one scale for each channel");
        check_code_range(b, 0, 0, layer.x_zero);
    }
    const int balanced = Layer_input_sizes(t) != -1;
    require(b, (weight.type == TYPE_float32 && groups == 1 && !transposed) || !(balanced || Layer_rounds_operands(t)),
            "only a plain float weight is balanced or rounded");
    layer.rounds_operands = Layer_rounds_operands(t) && xnnpack_like_has_bfloat_products(b->isa);
    if (balanced && b->isa->spare_adders) {
        layer.input_sizes = blob_of(b, Layer_input_sizes(t), 4 * row_length(&weight));
        layer.column_sizes = blob_of(b, Layer_column_sizes(t), 4 * layer.columns);
    }
    require(b,
            e->out_type == TYPE_float32 ? e->activation < OP_not
                                        : layer.multipliers && is_code((int)e->out_type) && e->activation == OP_copy,
            "it has no kernel for its result");
    if (e->out_type != TYPE_float32) check_code_range(b, e->low, e->high, e->out_zero);
    return layer;
}

static i64 padded_columns(Builder *b, const Layer *layer) {
    return round_up(layer->columns / layer->groups, b->isa->panel);
}

static void *column_vector(Builder *b, const Layer *layer, const void *words) {
    const i64 columns = layer->columns / layer->groups, padded = padded_columns(b, layer);
    int32_t *vector = zeros(b, &b->machine->weights, layer->groups * padded, 4);
    for (i64 group = 0; words && group < layer->groups; group++)
        memcpy(vector + group * padded, (const int32_t *)words + group * columns, 4 * (size_t)columns);
    return vector;
}

static i64 staged_zero(Builder *b, const Layer *layer) {
    return layer->x_zero + signed_shift(layer->x_type) + 128 * (b->isa->codes == UNSIGNED_DOTS);
}

static const void *filters_of(Builder *b, const Layer *layer, int codes) {
    const Weight *w = &layer->weight;
    return codes ? codes_of(b, w) : is_half(w->type) ? w->data : reals_of(b, w);
}

typedef struct {
    pack_args args;
    i64 panel;
} half_args;

/* As pack_floats, in kernels/packing.h. A few inputs go at a time, so that both sides stay in the cache. */
static void pack_halves(const half_args *h, i64 task, const Worker *worker) {
    const pack_args *p = &h->args;
    const i64 panels = blocks(p->columns, h->panel), first = task % panels * h->panel, depth = p->channels * p->taps;
    const uint16_t *from = (const uint16_t *)p->x + (task / panels * p->columns + first) * depth;
    uint16_t *to = (uint16_t *)p->out + task * depth * h->panel;
    for (i64 tap = 0; tap < p->taps; tap++)
        for (i64 start = 0; start < p->channels; start += 32)
            for (i64 lane = 0; lane < h->panel; lane++)
                for (i64 c = start; c < min(start + 32, p->channels); c++)
                    to[(tap * p->channels + c) * h->panel + lane] =
                        first + lane < p->columns ? from[lane * depth + c * p->taps + tap] : 0;
}
PLAIN_KERNEL(pack_halves, half_args);

static void pack_balanced(Builder *b, const Layer *layer, const void *filters, i64 channels, i64 taps, Packed *result) {
    const i64 columns = padded_columns(b, layer), depth = channels * taps;
    result->weight = lasting(b, columns, 4 * round_up(depth, 4)), result->own = lasting(b, columns, 4);
    result->scale = column_vector(b, layer, layer->column_sizes);
    result->balance = zeros(b, &b->machine->weights, round_up(depth, b->isa->lanes), 4);
    memcpy(result->balance, layer->input_sizes, 4 * (size_t)depth);
    const pack_args args = {.out = result->weight,
                            .own = result->own,
                            .x = (void *)filters,
                            .matrix = result->balance,
                            .scale = result->scale,
                            .columns = layer->columns,
                            .channels = channels,
                            .taps = taps};
    run_now(b, &b->isa->pack_paired, &args, columns / b->isa->panel);
}

static int holds_codes(const Packed *panels) {
    return panels->form.layout == CODE_PANELS || panels->form.layout == RUN_PANELS;
}

static void pack_panels(Builder *b, const Layer *layer, const void *filters, i64 channels, i64 taps, Packed *result) {
    if (result->form.layout == PAIRED_PANELS) return pack_balanced(b, layer, filters, channels, taps, result);
    const int codes = holds_codes(result);
    const i64 columns = layer->groups * padded_columns(b, layer), depth = channels * taps;
    const int rounds = result->form.layout == BFLOAT_PANELS;
    result->weight = lasting(b, columns,
                             codes    ? round_up(depth, 4)
                             : rounds ? 2 * round_up(depth, 2)
                                      : type_bytes(panel_type(layer)) * depth);
    if (codes) result->sums = lasting(b, columns, 4), result->own = lasting(b, columns, 4);
    const pack_args args = {.out = result->weight,
                            .sums = result->sums,
                            .own = result->own,
                            .x = (void *)filters,
                            .columns = layer->columns / layer->groups,
                            .channels = channels,
                            .taps = taps,
                            .flip = -signed_shift(layer->weight.type)};
    if (is_half(layer->weight.type))
        run_now(b, &pack_halves_kernel, &(half_args){args, b->isa->panel}, columns / b->isa->panel);
    else
        run_now(b,
                codes    ? &b->isa->pack_codes
                : rounds ? &b->isa->pack_bfloats
                         : &b->isa->pack_floats,
                &args, columns / b->isa->panel);
}

/* The vectors that a layer's one panel takes if it is doubled, or 0 if it is too wide. See kernels/narrow_tiles.h. */
static i64 doubled_vectors(const Isa *isa, const Layer *layer) {
    const i64 vectors = blocks(2 * layer->columns, isa->lanes);
    return layer->groups == 1 && vectors <= min(3, isa->panel / isa->lanes) ? vectors : 0;
}

/* In place, for a panel of so many steps. */
static void double_panel(const Isa *isa, void *panel, i64 steps) {
    const i64 width = isa->panel;
    int32_t *words = panel, row[64];
    for (i64 step = 0; step < steps; step += 2) {
        for (i64 lane = 0; lane < width; lane++)
            row[lane] = step + lane % 2 < steps ? words[(step + lane % 2) * width + lane / 2] : 0;
        memcpy(words + step / 2 * width, row, 4 * (size_t)width);
    }
}

/* For activations with a fixed scale. Only the paired kernel takes their zero point off as it stages them. */
static void add_integer_constants(Builder *b, const Layer *layer, const Packed *panels, gemm_args *g) {
    const Weight *w = &layer->weight;
    g->scale = column_vector(b, layer, layer->multipliers), g->x_type = layer->x_type, g->x_zero = layer->x_zero;
    if (b->isa->codes == PAIRED_CODES) {
        g->initial = panels->own, g->sums = panels->sums;
    } else {
        int32_t *initial = g->initial = column_vector(b, layer, NULL);
        for (i64 i = 0; i < layer->groups * padded_columns(b, layer); i++)
            initial[i] = (int32_t)(-staged_zero(b, layer) * ((const int32_t *)panels->sums)[i]);
    }
    if (all_zero_points_are(w, -signed_shift(w->type))) return;
    int32_t *factors = zeros(b, &b->brief, layer->columns, 4);
    for (i64 i = 0; i < layer->columns; i++)
        factors[i] = (int32_t)-(zero_point_at(w, i % scale_count(w)) + signed_shift(w->type));
    g->column_factor = column_vector(b, layer, factors);
}

static Product dense_product(Builder *b, const Layer *layer, const Packed *panels, i64 depth) {
    const int codes = holds_codes(panels);
    Product product = {codes ? &b->isa->qs8_gemm : &b->isa->f32_gemm,
                       {.weight = panels->weight,
                        .bias = column_vector(b, layer, layer->bias),
                        .epilogue = layer->epilogue,
                        .weight_type = panel_type(layer),
                        .weight_batch_bytes = padded_columns(b, layer) *
                                              (codes ? round_up(depth, 4) : type_bytes(panel_type(layer)) * depth)}};
    if (layer->multipliers) add_integer_constants(b, layer, panels, &product.args);
    product.args.rounds_operands = panels->form.layout == BFLOAT_PANELS;
    if (panels->balance)
        product.args.balance = panels->balance, product.args.scale = panels->scale, product.args.initial = panels->own;
    return product;
}

static Call *begin_product(Builder *b, const Product *product) {
    Call *call = begin(b, product->kernel);
    call->args.gemm = product->args;
    return call;
}

static void add_product(Builder *b, Call *call, i64 rows, i64 columns, i64 depth, i64 batches) {
    const Isa *isa = b->isa;
    const Kernel *kernel = call->kernel;
    gemm_args *g = &call->args.gemm;
    if (!rows || !columns || !batches) return;
    i64 row_bytes = kernel == &isa->qs8_gemm                                   ? isa->staged_bytes(depth)
                    : kernel == &isa->qs4_gemm || kernel == &isa->grouped_gemm ? depth
                                                                               : 4 * depth;
    g->rows = rows, g->columns = columns, g->depth = depth, g->column_batch = round_up(columns, isa->panel);
    g->row_unit = kernel == &isa->qs8_gemm ? isa->code_tile_rows : isa->tile_rows;
    if (g->balance) {
        g->row_unit = PAIRED_ROWS;
    } else if (g->rounds_operands) {
        row_bytes /= 2;
    } else if (kernel == &isa->f32_gemm) {
        g->layers = rows > 2 * g->row_unit && !g->doubled ? blocks(depth, LAYER_DEPTH) : 1;
        row_bytes /= g->gathers ? 1 : g->layers;
    }
    /* Each block of rows streams all the weights, and decodes them if they are stored in few bits. */
    const i64 most = kernel == &isa->weight_only_gemm ? 256 : max(min(ROW_BLOCK_BYTES / row_bytes, 96), 48);
    const double work = (double)(batches * max(rows, 4) * columns) * (double)depth / PRODUCTS_PER_ELEMENT;
    /* A task streams its columns' weights, and stages its rows. */
    cut((Axis){rows, g->row_unit, 6}, (Axis){columns, isa->panel, g->gathers ? 32 : 16}, batches, most,
        threads_for(b, work), &g->down, &g->across);
    add_call(b, call, batches * g->down * g->across);
}
