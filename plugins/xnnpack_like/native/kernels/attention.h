/* Attention, a few queries at a time, so that their scores never leave the cache.
 *
 * A task is `block` queries of one head. Strides are for [batch, head, position]; the last axis is dense.
 * The result is [batch, query, head, value_width], which is what the next layer wants. */

enum { QUERY_RUN = 4 * TILE_ROWS, FEW_QUERIES = 3 };

/* Masks one query's scores, and gives them whole vectors, ending in -infinity. Returns the largest that is not NaN. */
INLINE float apply_mask(float *scores, const char *mask, i64 seen, const int type) {
    vf peak = splat(-INFINITY);
    for (i64 k = 0; k < seen; k += LANES) {
        vf x = load(scores + k);
        if (type == TYPE_bool) x += (vf)((widen_n((const uint8_t *)mask + k, 0, seen - k) == 0) & (vi)splat(-INFINITY));
        if (type == TYPE_float32) x += load_n((const float *)mask + k, seen - k);
        if (seen - k < LANES) x = choose(first_lanes(seen - k), x, splat(-INFINITY));
        store(scores + k, x), peak = at_least(peak, x);
    }
    FOLD(peak, at_least);
    return peak[0];
}

/* Turns the scores of some queries into unnormalized weights, and gives what normalizes them. Each pass goes over
 * all the rows, so that one row's work hides the latency of the last one's. */
static void weigh(const attention_args *t, float *scores, i64 stride, const char *mask, i64 first, i64 rows, i64 keys,
                  float *factors) {
    const i64 mask_step = t->mask_strides[2] * (t->mask_type == TYPE_bool ? 1 : 4);
#define SEEN(i) (t->causal ? min(first + (i) + 1, keys) : keys)
    for (i64 i = 0; i < rows; i++) {
        float *row = scores + i * stride;
        const char *own = mask ? mask + (first + i) * mask_step : NULL;
        const float peak = !mask                       ? apply_mask(row, own, SEEN(i), -1)
                           : t->mask_type == TYPE_bool ? apply_mask(row, own, SEEN(i), TYPE_bool)
                                                       : apply_mask(row, own, SEEN(i), TYPE_float32);
        factors[i] = peak == -INFINITY ? 0 : peak;
    }
    for (i64 i = 0; i < rows; i++) {
        float *row = scores + i * stride;
        const i64 whole = round_up(SEEN(i), LANES);
        const float total = exponentiate(row, row, whole, factors[i]);
        factors[i] = total == 0 ? 1 : 1 / total;
        for (i64 k = whole; k < keys; k += LANES) store(row + k, splat(0));
    }
}

/* Up to LANES keys become as many columns of a panel, scaled. */
static void pack_keys(float *to, const float *key, i64 stride, i64 count, i64 width, float scale) {
    for (i64 e = 0; e < width; e += LANES) {
        vi x[LANES];
        UNROLL for (int k = 0; k < LANES; k++)
            x[k] = k < count ? (vi)(load_n(key + k * stride + e, width - e) * scale) : (vi){0};
        transpose(x);
        UNROLL for (int i = 0; i < LANES; i++)
            if (e + i < width) store(to + (e + i) * PANEL, (vf)x[i]);
    }
}

/* A run of scores, then the keys and the values as panels. */
INLINE i64 attention_scratch(const attention_args *t) {
    return 4 * round_up(t->keys, PANEL) * (QUERY_RUN + t->width + round_up(t->value_width, PANEL));
}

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
    const char *mask = t->mask ? (const char *)t->mask + START(mask) * mask_item : NULL;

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
            float factor;
            weigh(t, scores, 0, mask, q, 1, seen, &factor);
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

    for (i64 k = 0; k < keys; k += LANES)
        pack_keys(key_panels + k / PANEL * PANEL * width + k % PANEL, key + k * key_stride, key_stride, keys - k, width,
                  scale);
    for (i64 k = 0; k < keys; k++)
        for (i64 e = 0; e < value_width; e += LANES)
            store(value_panels + e / PANEL * PANEL * keys + k * PANEL + e % PANEL,
                  load_n(value + k * value_stride + e, value_width - e));
    for (i64 q = first; q < end; q += QUERY_RUN) {
        const i64 rows = min(QUERY_RUN, end - q), visible = t->causal ? min(q + rows, keys) : keys;
        Strip s = {.a = (const char *)(query + q * t->query_strides[2]),
                   .a_stride_bytes = 4 * t->query_strides[2],
                   .depth = width,
                   .rows = rows,
                   .out_stride = padded};
        for (i64 k = 0; k < visible; k += PANEL) {
            s.b = (const char *)(key_panels + k * width), s.out = scores + k;
            s.columns = min(PANEL, round_up(visible - k, LANES));
            f32_strip(&s);
        }
        float factors[QUERY_RUN];
        weigh(t, scores, padded, mask, q, rows, visible, factors);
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
