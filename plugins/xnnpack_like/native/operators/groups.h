/* Packs weights that stay in 4 or 8 bits, as kernels/gemm_low_bit.h reads them. */
#include "layers.h"

typedef struct {
    const Weight *w;
    Packed *result;
    i64 panel, bits, group;
    int with_sums;
} group_args;

static const uint64_t EACH_BYTE = 0x0101010101010101;

/* Moves each of eight nibbles into a byte of its own. */
static uint64_t spread(uint64_t x) {
    x = (x | x << 16) & 0x0000ffff0000ffff;
    x = (x | x << 8) & 0x00ff00ff00ff00ff;
    return (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
}

/* Up to eight codes from `index` on, as unsigned numbers of `bits` bits, one in each byte. */
static uint64_t unsigned_codes(const Weight *w, i64 index, i64 count, i64 bits) {
    const uint64_t mask = ((uint64_t)1 << bits) - 1, sign = (uint64_t)(w->type == TYPE_int8) << (bits - 1);
    uint64_t codes = 0;
    if (count >= 8 && !w->nibbles) memcpy(&codes, (const char *)w->data + index, 8);
    else if (count >= 8 && index % 2 == 0 && bits == 4) memcpy(&codes, (const char *)w->data + index / 2, 4), codes = spread(codes);
    else {
        for (i64 i = 0; i < min(count, 8); i++) codes |= (((uint64_t)code_at(w, index + i) ^ sign) & mask) << 8 * i;
        return codes;
    }
    return (codes ^ sign * EACH_BYTE) & mask * EACH_BYTE;
}

/* A task is one panel. */
static void pack_groups(const group_args *a, i64 task, const Worker *worker) {
    const Weight *w = a->w;
    const i64 panel = a->panel, depth = w->size[1], groups = w->blocks[1], words = round_up(depth, 8) * a->bits / 32;
    const i64 shift = (i64)(w->type == TYPE_int8) << (a->bits - 1), count = min(panel, w->size[0] - task * panel);
    uint32_t *out = (uint32_t *)a->result->weight + task * words * panel;
    if (count < panel) memset(out, 0, (size_t)(4 * words * panel));
    for (i64 lane = 0, column = task * panel; lane < count; lane++, column++) {
        uint32_t *to = out + lane;
        float total = 0;
        for (i64 group = 0; group < groups; group++) {
            const i64 block = column / (w->size[0] / w->blocks[0]) * groups + group, at = (task * groups + group) * panel + lane;
            const i64 zero = zero_point_at(w, block) + shift;
            i64 sum = 0;
            for (i64 k = group * a->group, end = k + a->group; k < end; k += 8) {
                const uint64_t codes = unsigned_codes(w, column * depth + k, end - k, a->bits);
                if (a->bits == 8) to[0] = (uint32_t)codes, to[panel] = (uint32_t)(codes >> 32), to += 2 * panel;
                else *to = (uint32_t)(codes | codes >> 28), to += panel;
                sum += (i64)(codes * EACH_BYTE >> 56); /* of the bytes, if they are 4 bits each */
            }
            ((float *)a->result->scale)[at] = w->scales[block];
            if (a->result->zero) ((uint8_t *)a->result->zero)[at] = (uint8_t)zero;
            /* Rounded group by group as the kernel's own sum is, so that a row of zeros cancels exactly. */
            total = (float)(total + (double)(sum - zero * a->group) * w->scales[block]);
        }
        if (a->with_sums) ((float *)a->result->sums)[column] = total;
    }
}
PLAIN_KERNEL(pack_groups, group_args);

static void pack_grouped(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const group_args args = {w, result, b->isa->panel, result->form.details[0], w->size[1] / w->blocks[1], result->form.details[1]};
    const i64 columns = round_up(w->size[0], args.panel), middle = w->type == TYPE_int8 ? 0 : (i64)1 << (args.bits - 1);
    result->weight = lasting(b, columns, round_up(w->size[1], 8) * args.bits / 8);
    result->scale = zeros(b, &b->machine->weights, columns, 4 * w->blocks[1]);
    if (!all_zero_points_are(w, middle)) result->zero = zeros(b, &b->machine->weights, columns, w->blocks[1]);
    if (args.with_sums) result->sums = column_vector(b, layer, NULL);
    run_now(b, &pack_groups_kernel, &args, columns / args.panel);
}

static Product grouped_product(Builder *b, const Layer *layer, i64 bits, int dynamic) {
    const Weight *w = &layer->weight;
    const i64 group = w->size[1] / w->blocks[1];
    require(b, is_code((int)w->type) && (bits == 4 || (bits == 8 && !dynamic)), "its codes have no such kernel");
    require(b, group % 8 == 0 || (w->blocks[1] == 1 && !dynamic), "a group is not a multiple of 8 long");
    const Packed *panels = packed(b, layer, (Form){GROUP_PANELS, {(int32_t)bits, dynamic}}, pack_grouped);
    return (Product){dynamic ? &b->isa->qs4_gemm : &b->isa->weight_only_gemm,
                     {.weight = panels->weight, .scale = panels->scale, .weight_zero = panels->zero,
                      .column_factor = panels->sums, .bias = column_vector(b, layer, layer->bias), .bits = bits,
                      .group = round_up(group, 8), .epilogue = layer->epilogue}};
}
