/* Convolutions of codes that gather no windows. See kernels/windows.h. */
#include "layers.h"

/* The form's details are the bytes of a run, and the doubled vectors. */
static void pack_runs(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const i64 run = result->form.details[0], channels = w->size[1], height = w->size[2], width = w->size[3];
    const uint8_t *from = codes_of(b, w);
    if (run == width * channels) {
        pack_panels(b, layer, from, channels, height * width, result);
    } else { /* each byte of a run is a channel, and each row of the window a tap */
        const i64 bytes = times(b, layer->columns, run * height);
        uint8_t *filters = memset(allocate(b, &b->brief, bytes), (int)-signed_shift(w->type), (size_t)bytes);
        for (i64 column = 0; column < layer->columns; column++)
            for (i64 c = 0; c < channels; c++)
                for (i64 y = 0; y < height; y++)
                    for (i64 x = 0; x < width; x++) filters[(column * run + x * channels + c) * height + y] = *from++;
        pack_panels(b, layer, filters, run, height, result);
    }
    if (result->form.details[1]) double_panel(b->isa, result->weight, run * height / 4);
}

/* Whether its windows cover the input, and the padding is small, so that a padded copy wastes little. */
static int is_compact(const Window *w) {
    int compact = 1;
    for (int i = 0; i < 2; i++)
        compact &= w->dilation[i] == 1 && w->stride[i] <= w->size[i] && max(w->before[i], w->after[i]) < w->size[i];
    return compact;
}

static int create_windows(Builder *b, Conv *conv) {
    const Layer *layer = &conv->layer;
    const Weight *w = &layer->weight;
    /* A doubled run is padded to 8 bytes, which would cost a short one more than doubling saves. */
    const i64 bytes = w->size[3] * w->size[1],
              doubled = bytes % 8 && bytes % 8 <= 4 && bytes < 24 ? 0 : doubled_vectors(b->isa, layer);
    const i64 run = round_up(bytes, doubled ? 8 : 4);
    if (!b->isa->reads_windows || layer->epilogue.out_type == TYPE_float32 || layer->groups != 1 ||
        !is_compact(&conv->window))
        return 0;
    /* A 1x1 window is in place already, and zeros would take too much of a tiny run. */
    if (w->size[2] * w->size[3] == 1 || 2 * run > 3 * bytes || run > INT32_MAX) return 0;
    if (!all_zero_points_are(w, -signed_shift(w->type))) return 0;
    const Packed *panels = packed(b, layer, (Form){RUN_PANELS, {(int32_t)run, (int32_t)doubled}}, pack_runs);
    conv->direct = dense_product(b, layer, panels, run * w->size[2]);
    conv->direct.kernel = &b->isa->qs8_windows, conv->direct.args.doubled = doubled,
    conv->direct.args.depth = run * w->size[2];
    return 1;
}

static void add_windows(Builder *b, const Conv *conv, View x, View out) {
    enum { PART_BYTES = 32 << 10, LEAST_ROWS = 96 };
    Call *call = begin_product(b, &conv->direct);
    gemm_args *g = &call->args.gemm;
    g->geometry = geometry_of(x, out, &conv->window), g->channels = x.size[1];
    g->columns = g->out_stride = out.size[1], g->rows = count_of(out) / g->columns,
    g->row_unit = b->isa->code_tile_rows;
    bind(b, call, &g->x, x), bind(b, call, &g->out, out);
    /* Neighbouring tasks copy some lines twice, so each takes a whole one at least. */
    const i64 line = g->window_height > 1 ? g->out_width : 0;
    const i64 most = max(max(PART_BYTES / (g->channels * g->stride_y * g->stride_x + g->columns), line), LEAST_ROWS);
    cut((Axis){g->rows, g->row_unit, 6}, (Axis){g->columns, b->isa->panel, 4}, 1, most,
        threads_for(b, (double)count_of(out) * (double)g->depth / PRODUCTS_PER_ELEMENT), &g->down, &g->across);
    add_call(b, call, g->down * g->across);
}
