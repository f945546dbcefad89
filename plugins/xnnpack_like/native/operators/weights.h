/* Weights as the file has them, and the model's list of their packed forms. */
#include "layers.h"

static float real_at(const void *floats, i64 index, i64 type) {
    if (type == TYPE_float32) return ((const float *)floats)[index];
    const uint32_t half = ((const uint16_t *)floats)[index], size = half & 0x7fff;
    if (type == TYPE_bfloat16) return (float)dlg_real(half << 16, 4);
    const float real = size < 0x7c00 ? (float)dlg_real(size << 13, 4) * 0x1p112f : size == 0x7c00 ? INFINITY : NAN;
    return half >> 15 ? -real : real;
}

static Weight read_weight(Builder *b, dlg_table table, int rank) {
    const dlg_vector shape = Weight_shape(table), counts = Weight_blocks(table);
    Weight w = {.type = Weight_type(table),
                .nibbles = Weight_nibbles(table) != 0,
                .size = {1, 1, 1, 1},
                .blocks = {1, 1, 1, 1}};
    const int codes = is_code((int)w.type);
    i64 count = 1;
    require(b, shape.count == (size_t)rank && (codes || (is_float((int)w.type) && !w.nibbles)),
            "the weight's type is wrong");
    for (size_t axis = 0; axis < shape.count; axis++) {
        w.size[axis] = dlg_item_int(shape, axis), w.blocks[axis] = codes ? dlg_item_int(counts, axis) : 1;
        require(b, w.size[axis] > 0 && w.blocks[axis] > 0 && w.size[axis] % w.blocks[axis] == 0,
                "the weight's sizes are wrong");
        count = times(b, count, w.size[axis]);
    }
    w.data = blob_of(b, Weight_blob(table), w.nibbles ? blocks(count, 2) : count * type_bytes(w.type));
    if (!codes) return w;
    w.scale_type = Weight_half_scales(table) ? TYPE_float16 : TYPE_float32;
    w.scales = blob_of(b, Weight_scales(table), type_bytes(w.scale_type) * scale_count(&w));
    if (Weight_zero_points(table) == -1) w.zero_point = Weight_zero_point(table);
    else w.zero_points = blob_of(b, Weight_zero_points(table), 4 * scale_count(&w));
    return w;
}

static int all_zero_points_are(const Weight *w, i64 value) {
    for (i64 i = 0; i < (w->zero_points ? scale_count(w) : 1); i++)
        if (zero_point_at(w, i) != value) return 0;
    return 1;
}

/* A run is elements that share a scale. Without blocks in the last axes, it spans them. */
static void dequantize_row(const Weight *w, i64 row, float *to) {
    const int last = w->blocks[3] > 1 ? 3 : w->blocks[2] > 1 ? 2 : 1;
    i64 run = w->size[last] / w->blocks[last];
    for (int axis = last + 1; axis < 4; axis++) run *= w->size[axis];
    for (i64 index = row * row_length(w), end = index + row_length(w); index < end;) {
        i64 block = 0, step = 1;
        for (i64 axis = 3, rest = index; axis >= 0; rest /= w->size[axis], step *= w->blocks[axis], axis--)
            if (w->blocks[axis] > 1) block += rest % w->size[axis] / (w->size[axis] / w->blocks[axis]) * step;
        const float scale = scale_at(w, block), zero = (float)zero_point_at(w, block);
        for (const i64 stop = index + run; index < stop; index++) *to++ = ((float)code_at(w, index) - zero) * scale;
    }
}

static const float *reals_of(Builder *b, const Weight *w) {
    if (w->type == TYPE_float32) return w->data;
    float *reals = allocate(b, &b->brief, times(b, w->size[0] * row_length(w), 4));
    for (i64 i = 0; is_half(w->type) && i < w->size[0] * row_length(w); i++) reals[i] = real_at(w->data, i, w->type);
    for (i64 row = 0; !is_half(w->type) && row < w->size[0]; row++) dequantize_row(w, row, reals + row * row_length(w));
    return reals;
}

static const void *codes_of(Builder *b, const Weight *w) {
    if (!w->nibbles) return w->data;
    const i64 count = w->size[0] * row_length(w);
    uint8_t *codes = allocate(b, &b->brief, count);
    for (i64 i = 0; i < count; i++) codes[i] = (uint8_t)code_at(w, i);
    return codes;
}

static void *lasting(Builder *b, i64 count, i64 item_bytes) {
    return allocate(b, &b->machine->weights, times(b, count, item_bytes));
}

static const Packed *packed(Builder *b, const Layer *layer, Form form,
                            void (*pack)(Builder *b, const Layer *layer, Packed *result)) {
    const uint64_t hash = (uintptr_t)layer->weight.data * 0x9e3779b97f4a7c15u; /* 2^64 over the golden ratio */
    Packed **list = b->machine->packed + (hash >> 32) % PACKED_LISTS, *found = *list;
    while (found &&
           (memcmp(&found->source, &layer->weight, sizeof(Weight)) || memcmp(&found->form, &form, sizeof form)))
        found = found->next;
    if (found) return found;
    found = lasting(b, 1, sizeof *found);
    *found = (Packed){.next = *list, .source = layer->weight, .form = form};
    pack(b, layer, found);
    return *list = found;
}
