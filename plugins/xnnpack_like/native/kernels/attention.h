/* Attention, a few queries at a time, so that their scores never leave the cache.
 *
 * A task is `block` queries of one head. Strides are for [batch, head, position]; the last axis is dense.
 * The result is [batch, query, head, value_width], which is what the next layer wants. */

enum { QUERY_RUN = 4 * TILE_ROWS, FEW_QUERIES = 3 };

/* Turns one query's scores into unnormalized weights, and returns what normalizes them. */
static float weigh(const attention_args *t, float *scores, const char *mask, i64 seen) {
    if (mask && t->mask_type == TYPE_bool)
        for (i64 k = 0; k < seen; k += LANES)
            store(scores + k, load(scores + k) +
                                  (vf)((widen_n((const uint8_t *)mask + k, 0, seen - k) == 0) & (vi)splat(-INFINITY)));
    else if (mask)
        for (i64 k = 0; k < seen; k += LANES)
            store(scores + k, load(scores + k) + load_n((const float *)mask + k, seen - k));
    const float peak = largest(scores, seen), total = exponentiate(scores, scores, seen, peak == -INFINITY ? 0 : peak);
    return total == 0 ? 1 : 1 / total;
}

/* Scratch: a run of scores, then the keys and the values as panels. */
static void attention(const attention_args *t, i64 task, const Worker *worker) {
    const i64 per_head = blocks(t->queries, t->block), first = task % per_head * t->block,
              end = min(first + t->block, t->queries);
    const i64 head = task / per_head % t->heads, batch = task / per_head / t->heads, width = t->width,
              value_width = t->value_width;
#define START(name) (batch * t->name##_strides[0] + head * t->name##_strides[1])
    const float *query = (const float *)t->query + START(query), *key = (const float *)t->key + START(key);
    const float *value = (const float *)t->value + START(value), scale = (float)t->scale;
    const i64 key_stride = t->key_strides[2], value_stride = t->value_strides[2], out_stride = t->heads * value_width;
    const i64 keys = t->causal ? min(end, t->keys) : t->keys, padded = round_up(keys, PANEL),
              mask_item = t->mask_type == TYPE_bool ? 1 : 4;
    float *out = (float *)t->out + batch * t->queries * out_stride + head * value_width;
    float *scores = (float *)worker->scratch, *key_panels = scores + QUERY_RUN * padded,
          *value_panels = key_panels + padded * width;
#define MASK_ROW(q) (t->mask ? (const char *)t->mask + (START(mask) + (q) * t->mask_strides[2]) * mask_item : NULL)

    if (t->queries <= FEW_QUERIES) { /* decoding: packing would cost more than the products */
        for (i64 q = first; q < end; q++) {
            const i64 seen = t->causal ? min(q + 1, keys) : keys;
            for (i64 k = 0; k < seen; k++) {
                vf sum = {0};
                for (i64 e = 0; e < width; e += LANES)
                    sum = multiply_add(load_n(query + q * t->query_strides[2] + e, width - e),
                                       load_n(key + k * key_stride + e, width - e), sum);
                scores[k] = lane_sum(sum) * scale;
            }
            const float factor = weigh(t, scores, MASK_ROW(q), seen);
            for (i64 e = 0; e < value_width; e += 4 * LANES) {
                vf sums[4] = {{0}};
                for (i64 k = 0; k < seen; k++)
                    UNROLL for (int j = 0, c = 0; j < 4; j++, c += LANES)
                        if (e + c < value_width)
                            sums[j] =
                                multiply_add(splat(scores[k]),
                                             load_n(value + k * value_stride + e + c, value_width - e - c), sums[j]);
                for (i64 j = 0, c = e; j < 4 && c < value_width; j++, c += LANES)
                    store_n(out + q * out_stride + c, sums[j] * factor, value_width - c);
            }
        }
        return;
    }

    for (i64 k = 0; k < padded; k++) {
        float *to = key_panels + k / PANEL * PANEL * width + k % PANEL;
        for (i64 e = 0; e < width; e++) to[e * PANEL] = k < keys ? key[k * key_stride + e] * scale : 0;
        for (i64 e = 0; k < keys && e < value_width; e += LANES)
            store(value_panels + e / PANEL * PANEL * keys + k * PANEL + e % PANEL,
                  load_n(value + k * value_stride + e, value_width - e));
    }
    for (i64 q = first; q < end; q += QUERY_RUN) {
        const i64 rows = min(QUERY_RUN, end - q), visible = t->causal ? min(q + rows, keys) : keys;
        Strip s = {.a = (const char *)(query + q * t->query_strides[2]),
                   .a_stride_bytes = 4 * t->query_strides[2],
                   .depth = width,
                   .rows = rows,
                   .columns = PANEL,
                   .out_stride = padded};
        for (i64 k = 0; k < visible; k += PANEL)
            s.b = (const char *)(key_panels + k * width), s.out = scores + k, f32_strip(&s);
        float factors[QUERY_RUN];
        for (i64 i = 0; i < rows; i++) {
            const i64 seen = t->causal ? min(q + i + 1, keys) : keys;
            factors[i] = weigh(t, scores + i * padded, MASK_ROW(q + i), seen);
            if (seen < visible) memset(scores + i * padded + seen, 0, (size_t)(4 * (visible - seen)));
        }
        s = (Strip){.a = (const char *)scores,
                    .a_stride_bytes = 4 * padded,
                    .depth = visible,
                    .rows = rows,
                    .out_stride = out_stride};
        for (i64 e = 0; e < value_width; e += PANEL) {
            s.b = (const char *)(value_panels + e * keys), s.out = out + q * out_stride + e,
            s.columns = min(PANEL, value_width - e);
            f32_strip(&s);
        }
        for (i64 i = 0; i < rows; i++) scale_row(out + (q + i) * out_stride, value_width, factors[i]);
    }
}
