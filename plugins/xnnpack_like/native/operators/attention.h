/* Attention, as one kernel that reads its operands through their strides. */
#include "operators.h"

enum { LEAST_QUERIES = 96 }; /* each task packs its head's keys and values again */

/* Links x, as [batch, heads, rows, columns] with a dense last axis. */
static void bind_matrices(Builder *b, Call *call, void **field, i64 *strides, View x, View stack, i64 rows) {
    const i64 columns = x.size[x.rank - 1], heads = stack.rank ? stack.size[stack.rank - 1] : 1;
    x = broadcast(b, as_rows(b, x, x), appended(appended(stack, rows), columns));
    x = as_rows(b, x, SHAPE(count_of(stack) / heads, heads, rows, columns));
    memcpy(strides, x.stride, 3 * sizeof(i64));
    bind(b, call, field, x);
}

static void attention(Builder *b, const Operator *op) {
    const View query = float_operand(b, 0), key = float_operand(b, 1), value = float_operand(b, 2);
    require(b, query.rank >= 2 && key.rank >= 2 && value.rank >= 2, "the operands are not matrices");
    const View stack = joint_shape(b, joint_shape(b, leading(query, query.rank - 2), leading(key, key.rank - 2)),
                                   leading(value, value.rank - 2));
    const i64 queries = query.size[query.rank - 2], width = query.size[query.rank - 1];
    const i64 keys = key.size[key.rank - 2], value_width = value.size[value.rank - 1];
    require_sizes(b, key.size[key.rank - 1] == width && value.size[value.rank - 2] == keys, "the operands do not fit");
    const View shape = appended(appended(stack, queries), value_width);
    if (op->input_count > 3) broadcast(b, operand(b, 3), appended(appended(stack, queries), keys));
    if (!count_of(broadcast(b, scalar(b, &ZERO), shape)) || !keys)
        return give(b, 0, copy_into(b, scalar(b, &ZERO), fresh(b, TYPE_float32, shape, NATURAL)));

    const i64 heads = stack.rank ? stack.size[stack.rank - 1] : 1, matrices = count_of(stack);
    Call *call = begin(b, &b->isa->attention);
    attention_args *t = &call->args.attention;
    *t = (attention_args){.heads = heads, .queries = queries, .keys = keys, .width = width, .value_width = value_width,
                          .causal = Attention_causal(op->options), .scale = Attention_scale(op->options)};
    bind_matrices(b, call, &t->query, t->query_strides, query, stack, queries);
    bind_matrices(b, call, &t->key, t->key_strides, key, stack, keys);
    bind_matrices(b, call, &t->value, t->value_strides, value, stack, keys);
    if (op->input_count > 3) {
        const View mask = operand(b, 3), rows = appended(leading(mask, mask.rank ? mask.rank - 1 : 0), keys);
        require(b, mask.type == TYPE_bool || mask.type == TYPE_float32, "the mask is neither bool nor float32");
        t->mask_type = mask.type;
        bind_matrices(b, call, &t->mask, t->mask_strides, broadcast(b, mask, rows), stack, queries);
    }
    const View out = fresh(b, TYPE_float32, SHAPE(matrices / heads, heads, queries, value_width), (Order){{0, 2, 1, 3}});
    const i64 wanted = pieces(b, (double)(matrices * queries) * (double)keys * (double)(width + value_width) / 8);
    t->block = round_up(blocks(queries, max(min(blocks(wanted, matrices), queries / LEAST_QUERIES), 1)), b->isa->query_run);
    bind(b, call, &t->out, out);
    add_call(b, call, matrices * blocks(queries, t->block));
    give(b, 0, reshaped(b, out, shape));
}

static const OperatorKind Attention_kind = {3, 4, 1, 1, NULL, attention};
