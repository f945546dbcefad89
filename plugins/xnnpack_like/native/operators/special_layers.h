/* The kinds of special_layers.fbs, and what several of them use. */
#pragma once
#include "../plain/plain.h"
#include "layers.h"

#define SPECIAL_KINDS(X) \
    X(Recurrent)         \
    X(Bags)              \
    X(Experts)

static Layer float_layer(Weight weight) {
    return (Layer){.weight = weight,
                   .columns = weight.size[0],
                   .groups = 1,
                   .x_type = TYPE_float32,
                   .epilogue = {TYPE_float32, 0, OP_copy, -INFINITY, INFINITY}};
}

/* Floats by a weight that keeps its few bits, if its groups allow. */
static Product float_product(Builder *b, const Layer *layer, i64 bits) {
    const Weight *w = &layer->weight;
    const Packed *panels;
    const int stays = is_code((int)w->type) && (w->blocks[1] == 1 || w->size[1] / w->blocks[1] % 8 == 0);
    return stays ? grouped_product(b, layer, bits, 0) : matrix_product(b, layer, &panels, 0);
}

static View integer_vector(Builder *b, i64 index) {
    const View x = operand(b, index);
    require(b, x.rank == 1 && (x.type == TYPE_int32 || x.type == TYPE_int64), "an operand is not a vector of integers");
    return dense(b, x, NATURAL);
}

typedef struct {
    void *out, *offsets;
    i64 type, count, size, omits_first, omits_last, spares_none;
} edges_args;

static void check_offsets(const edges_args *e, i64 task, const Worker *worker) {
    i64 *out = e->out, last = 0;
    if (e->omits_first) *out++ = 0;
    for (i64 i = 0; i < e->count; i++) {
        const i64 edge = e->type == TYPE_int64 ? ((const i64 *)e->offsets)[i] : ((const int32_t *)e->offsets)[i];
        const i64 most = i || e->omits_first ? e->size : 0;
        if (edge < last || edge > most || (e->spares_none && i == e->count - 1 && edge != e->size))
            return refuse(worker, e->size, edge);
        *out++ = last = edge;
    }
    if (e->omits_last) *out = e->count ? e->size : 0;
}
PLAIN_KERNEL(check_offsets, edges_args);

/* Where each group of `size` things starts, and the last one ends: int64, from 0, and known to be in order. */
static View checked_edges(Builder *b, View offsets, i64 size, int omits_first, int omits_last, int spares_none) {
    const View out = fresh(b, TYPE_int64, SHAPE(offsets.size[0] + omits_first + omits_last), NATURAL);
    Call *call = begin(b, &check_offsets_kernel);
    edges_args *e = (edges_args *)&call->args;
    *e = (edges_args){NULL, NULL, offsets.type, offsets.size[0], size, omits_first, omits_last, spares_none};
    call->complaint.text = omits_first ? "offsets must never fall, and stay between 0 and {}; got {} among them"
                           : spares_none
                               ? "offsets must start at 0, never fall, and end with the number of indices, {}; got {} "
                                 "among them"
                               : "offsets must start at 0, never fall, and stay within the {} indices; got {} "
                                 "among them";
    bind(b, call, &e->out, out), bind(b, call, &e->offsets, offsets);
    add_call(b, call, 1);
    return out;
}

#include "bags.h"
#include "experts.h"
#include "recurrent.h"
