/* The kinds of special_layers.fbs, and what several of them use. */
#pragma once
#include <stdio.h>

#include "layers.h"

#define SPECIAL_KINDS(X) X(Recurrent) X(Bags) X(Experts)

static Layer float_layer(Weight weight) {
    return (Layer){.weight = weight, .columns = weight.size[0], .groups = 1, .x_type = TYPE_float32,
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
    i64 type, count, size, omits_first, omits_last;
} edges_args;

static void check_offsets(const edges_args *e, i64 task, const Worker *worker) {
    i64 *out = e->out, last = 0;
    if (e->omits_first) *out++ = 0;
    for (i64 i = 0; i < e->count; i++) {
        const i64 edge = e->type == TYPE_int64 ? ((const i64 *)e->offsets)[i] : ((const int32_t *)e->offsets)[i];
        const i64 most = i || e->omits_first ? e->size : 0;
        if (edge < last) return (void)checked(last, max(edge, -1) + 1, 0, worker);
        if (checked(edge, most + 1, 0, worker) < 0) return;
        *out++ = last = edge;
    }
    if (e->omits_last) *out = e->count ? e->size : 0;
}
PLAIN_KERNEL(check_offsets, edges_args);

/* Where each group of `size` things starts, and the last one ends: int64, from 0, and known to be in order. The check
 * runs under a name that states the `rule`, since an error at run time gives only a name and an index. */
static View checked_edges(Builder *b, View offsets, i64 size, int omits_first, int omits_last, const Operator *rule) {
    const View out = fresh(b, TYPE_int64, SHAPE(offsets.size[0] + omits_first + omits_last), NATURAL);
    Call *call = begin(b, &check_offsets_kernel);
    edges_args *e = (edges_args *)&call->args;
    *e = (edges_args){NULL, NULL, offsets.type, offsets.size[0], size, omits_first, omits_last};
    call->op = rule;
    bind(b, call, &e->out, out), bind(b, call, &e->offsets, offsets);
    add_call(b, call, 1);
    return out;
}

static const Operator *named_rule(Builder *b, const char *rule) {
    enum { NAME_BYTES = 81 }; /* as much as an error shows */
    Operator *named = allocate(b, &b->program->memory, sizeof *named + NAME_BYTES);
    *named = *b->op, named->node = (char *)(named + 1);
    snprintf((char *)(named + 1), NAME_BYTES, "%.*s: %s", NAME_BYTES - 3 - (int)strlen(rule), b->op->node, rule);
    return named;
}

#include "bags.h"
#include "experts.h"
#include "recurrent.h"
