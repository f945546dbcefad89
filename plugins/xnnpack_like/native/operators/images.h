/* Channels-last images, the geometry of a window over one, and pools. */
#include "operators.h"

enum { MAX_STEP = 1 << 17 }; /* lowering allows half of it, and a pool's last window may add a stride */

static void read_pair(Builder *b, dlg_vector listed, i64 least, i64 *pair) {
    for (size_t i = 0; i < 2; i++) {
        pair[i] = dlg_item_int(listed, i);
        require(b, pair[i] >= least && pair[i] <= MAX_STEP, "a window, stride, dilation or padding is out of range");
    }
}

static Window read_window(Builder *b, dlg_table table, const i64 *size) {
    Window w;
    if (size) memcpy(w.size, size, sizeof w.size);
    else read_pair(b, Window_size(table), 1, w.size);
    read_pair(b, Window_stride(table), 1, w.stride), read_pair(b, Window_dilation(table), 1, w.dilation);
    read_pair(b, Window_before(table), 0, w.before), read_pair(b, Window_after(table), -MAX_STEP, w.after);
    for (int i = 0; i < 2; i++) times(b, w.size[i], w.dilation[i]);
    return w;
}

static View image_shape(Builder *b, View x) {
    require(b, x.rank == 3 || x.rank == 4, "an image has one or two spatial axes");
    return x.rank == 4 ? x : SHAPE(x.size[0], x.size[1], 1, x.size[2]);
}

static View image(Builder *b, View x) { return dense(b, reshaped(b, x, image_shape(b, x)), CHANNELS_LAST); }

static View windows_over(Builder *b, View image, const Window *w, i64 channels) {
    View out = resized(image, 1, channels);
    for (int i = 0; i < 2; i++) {
        const i64 room = image.size[2 + i] + w->before[i] + w->after[i] - w->dilation[i] * (w->size[i] - 1) - 1;
        require(b, w->after[i] >= 0, "the padding is negative");
        require_sizes(b, room >= 0, "the window is larger than the input");
        out.size[2 + i] = room / w->stride[i] + 1;
    }
    return out;
}

static Geometry geometry_of(View x, View out, const Window *w) {
    return (Geometry){x.size[2],    x.size[3],    out.size[2],    out.size[3],    w->size[0],   w->size[1],
                      w->stride[0], w->stride[1], w->dilation[0], w->dilation[1], w->before[0], w->before[1]};
}

static void give_image(Builder *b, View image) {
    const View wanted = result_type(b, 0);
    require_sizes(b, same_shape(image, image_shape(b, wanted)), "the result would have another shape");
    give(b, 0, reshaped(b, image, wanted));
}

static void create_pool(Builder *b, Operator *op) {
    const int type = op->inputs[0]->type;
    require(b, type == TYPE_float32 || (is_code(type) && !Pool_average(op->options)), "there is no pool for its type");
    *(Window *)(op->own = allocate(b, &b->program->memory, sizeof(Window))) =
        read_window(b, Pool_window(op->options), NULL);
}

static void pool(Builder *b, const Operator *op) {
    const dlg_table t = op->options;
    const Window *window = op->own;
    const View x = image(b, operand(b, 0)),
               out = fresh(b, x.type, windows_over(b, x, window, x.size[1]), CHANNELS_LAST);
    if (count_of(out)) {
        const i64 taps = min(window->size[0], x.size[2]) * min(window->size[1], x.size[3]);
        const i64 wanted = pieces(b, (double)count_of(out) * fmax((double)taps / 4, 1));
        Call *call = begin(b, Pool_average(t) ? &b->isa->avg_pool : &b->isa->max_pool);
        window_args *w = &call->args.window;
        *w = (window_args){.x_type = x.type,
                           .channels = x.size[1],
                           .geometry = geometry_of(x, out, window),
                           .down = min(blocks(wanted, out.size[0]), out.size[2]),
                           .counts_padding = Pool_counts_padding(t) != 0,
                           .fixed_divisor = Pool_fixed_divisor(t),
                           .divisor = Pool_divisor(t)};
        bind(b, call, &w->x, x), bind(b, call, &w->out, out);
        add_call(b, call, out.size[0] * w->down);
    }
    give_image(b, out);
}

static const OperatorKind Pool_kind = {1, 1, 1, 1, create_pool, pool};
