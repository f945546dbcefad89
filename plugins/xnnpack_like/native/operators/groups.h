/* Packs weights that stay in 4 or 8 bits, as kernels/gemm_low_bit.h and kernels/gemm_grouped.h read them. */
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
    else if (count >= 8 && index % 2 == 0 && bits == 4)
        memcpy(&codes, (const char *)w->data + index / 2, 4), codes = spread(codes);
    else {
        for (i64 i = 0; i < min(count, 8); i++) codes |= (((uint64_t)code_at(w, index + i) ^ sign) & mask) << 8 * i;
        return codes;
    }
    return (codes ^ sign * EACH_BYTE) & mask * EACH_BYTE;
}

/* Writes eight codes to a lane, and returns where its next ones go. */
static uint32_t *put_codes(uint32_t *to, uint64_t codes, const group_args *a) {
    if (a->bits == 4) return *to = (uint32_t)(codes | codes >> 28), to + a->panel;
    return to[0] = (uint32_t)codes, to[a->panel] = (uint32_t)(codes >> 32), to + 2 * a->panel;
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
            const i64 block = column / (w->size[0] / w->blocks[0]) * groups + group,
                      at = (task * groups + group) * panel + lane;
            const i64 zero = zero_point_at(w, block) + shift;
            i64 sum = 0;
            for (i64 k = group * a->group, end = k + a->group; k < end; k += 8) {
                const uint64_t codes = unsigned_codes(w, column * depth + k, end - k, a->bits);
                to = put_codes(to, codes, a);
                sum += (i64)(codes * EACH_BYTE >> 56); /* of the bytes, if they are 4 bits each */
            }
            ((float *)a->result->scale)[at] = scale_at(w, block);
            if (a->result->zero) ((uint8_t *)a->result->zero)[at] = (uint8_t)zero;
            /* Rounded group by group as the kernel's own sum is, so that a row of zeros cancels exactly. */
            total = (float)(total + (double)(sum - zero * a->group) * scale_at(w, block));
        }
        if (a->with_sums) ((float *)a->result->sums)[column] = total;
    }
}
PLAIN_KERNEL(pack_groups, group_args);

static void pack_grouped(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const group_args args = {
        w, result, b->isa->panel, result->form.details[0], w->size[1] / w->blocks[1], result->form.details[1]};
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
                     {.weight = panels->weight,
                      .scale = panels->scale,
                      .weight_zero = panels->zero,
                      .column_factor = panels->sums,
                      .bias = column_vector(b, layer, layer->bias),
                      .bits = bits,
                      .group = round_up(group, 8),
                      .epilogue = layer->epilogue}};
}

/* A task is one panel. */
static void pack_chunks(const group_args *a, i64 task, const Worker *worker) {
    const Weight *w = a->w;
    const i64 panel = a->panel, depth = w->size[1], chunk_bytes = grouped_chunk_bytes(panel, a->bits);
    const i64 count = min(panel, w->size[0] - task * panel), per_group = a->group / GROUP_CHUNK;
    char *const out = (char *)a->result->weight + task * (depth / GROUP_CHUNK) * chunk_bytes;
    if (count < panel) memset(out, 0, (size_t)(depth / GROUP_CHUNK * chunk_bytes));
    for (i64 lane = 0, column = task * panel; lane < count; lane++, column++) {
        const uint16_t *scale = (const uint16_t *)w->scales + column / (w->size[0] / w->blocks[0]) * w->blocks[1];
        for (i64 chunk = 0, within = 0; chunk < depth / GROUP_CHUNK; chunk++) {
            uint32_t *to = (uint32_t *)(out + chunk * chunk_bytes) + lane;
            ((uint16_t *)(out + (chunk + 1) * chunk_bytes) - panel)[lane] = *scale;
            if (++within == per_group) within = 0, scale++;
            for (i64 k = 0; k < GROUP_CHUNK; k += 8)
                to = put_codes(to, unsigned_codes(w, column * depth + chunk * GROUP_CHUNK + k, 8, a->bits), a);
        }
    }
}
PLAIN_KERNEL(pack_chunks, group_args);

static void pack_chunked(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    const group_args args = {w, result, b->isa->panel, result->form.details[0], w->size[1] / w->blocks[1]};
    const i64 panels = blocks(w->size[0], args.panel);
    result->weight = lasting(b, panels * (w->size[1] / GROUP_CHUNK), grouped_chunk_bytes(args.panel, args.bits));
    run_now(b, &pack_chunks_kernel, &args, panels);
}

static Product chunked_product(Builder *b, const Layer *layer, i64 bits) {
    const Weight *w = &layer->weight;
    require(b,
            w->type == TYPE_int8 && w->scale_type == TYPE_float16 && (bits == 4 || bits == 8) &&
                all_zero_points_are(w, 0) && w->size[1] / w->blocks[1] % GROUP_CHUNK == 0,
            "its weight has no such kernel");
    const Packed *panels = packed(b, layer, (Form){CHUNK_PANELS, {(int32_t)bits}}, pack_chunked);
    return (Product){&b->isa->grouped_gemm,
                     {.weight = panels->weight,
                      .bias = column_vector(b, layer, layer->bias),
                      .bits = bits,
                      .epilogue = layer->epilogue}};
}
