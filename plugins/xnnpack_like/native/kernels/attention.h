/* Attention, on a block of keys at a time, so that the scores never leave the cache.
 *
 * Strides are for [batch, head, position]; the last axis is dense. `group` query heads in a row share one of the
 * `heads` of keys and values. A "row" is one of those heads at one query. Each row keeps a running softmax: its
 * largest score so far, and sums that are relative to that. The result is [batch, query, head, value_width], which is
 * what the next layer wants. Keys that no row at hand sees are not read. */

enum { QUERY_RUN = 4 * TILE_ROWS, KEY_BLOCK = 256, FEW_BLOCK = 128, MEMBERS = VECTOR_BYTES == 32 ? 3 : 4 };

typedef struct {
    const float *query;
    const char *mask;
    float *out;
    Part seen;
    float peak, total;
} Query;

/* One head's keys or values. */
typedef struct {
    const char *rows;
    const float *scales;
    i64 stride_bytes;
} Cached;

#define AT(name, head, position) \
    (batch * t->name##_strides[0] + (head) * t->name##_strides[1] + (position) * t->name##_strides[2])
#define CACHED(name)                                                                               \
    ((Cached){(const char *)t->name + AT(name, head, 0) * type_bytes(t->cache_type),               \
              t->name##_scale ? (const float *)t->name##_scale + AT(name##_scale, head, 0) : NULL, \
              t->name##_strides[2] * type_bytes(t->cache_type)})

INLINE Query row_at(const attention_args *t, i64 batch, i64 head, i64 query, i64 member) {
    const i64 own = head * t->group + member;
    const i64 start = t->start ? ((const i64 *)t->start)[AT(start, 0, query)] : 0;
    const i64 end = t->end ? ((const i64 *)t->end)[AT(end, 0, query)] : t->causal ? query + 1 : t->keys;
    const i64 first = min(max(start, 0), t->keys), place = (batch * t->queries + query) * t->heads * t->group + own;
    return (Query){(const float *)t->query + AT(query, own, query),
                   t->mask ? (const char *)t->mask + AT(mask, own, query) * type_bytes(t->mask_type) : NULL,
                   (float *)t->out + place * (t->parts > 1 ? t->parts * (t->value_width + 2) : t->value_width),
                   {first, min(max(end, first), t->keys)},
                   -INFINITY,
                   0};
}

/* Whether a mask blocks `count` keys from k on: one, or as many as fill 8 bytes. */
INLINE int is_blocked(const char *mask, i64 k, const int count, const int type) {
    static const float BLOCKED[2][2] = {{0, 0}, {-INFINITY, -INFINITY}};
    return !memcmp(mask + k * type_bytes(type), BLOCKED[type != TYPE_bool], (size_t)(count * type_bytes(type)));
}

INLINE Part trimmed(Part seen, const char *mask, const int count, const int type) {
    while (seen.end - seen.first >= count && is_blocked(mask, seen.end - count, count, type)) seen.end -= count;
    while (seen.end - seen.first >= count && is_blocked(mask, seen.first, count, type)) seen.first += count;
    return seen;
}

/* What a row sees of a block, less what its mask blocks at either end. */
static Part seen_in(const attention_args *t, const Query *row, Part block) {
    const Part seen = common(row->seen, block);
    if (!row->mask) return seen;
    if (t->mask_type == TYPE_bool) return trimmed(trimmed(seen, row->mask, 8, TYPE_bool), row->mask, 1, TYPE_bool);
    return trimmed(trimmed(seen, row->mask, 2, TYPE_float32), row->mask, 1, TYPE_float32);
}

/* Scores are indexed by key, and `span` starts at a whole vector of them. Those outside `seen` become minus infinity.
 * Returns the largest. With a NaN among them it may be any, since the row's result is then NaN. */
INLINE float apply_mask(float *scores, const char *mask, Part span, Part seen, const int type) {
    vf peak = splat(-INFINITY);
    i64 k = span.first;
    for (; type < 0 && seen.first <= k && k + 4 * LANES <= seen.end; k += 4 * LANES, scores += 4 * LANES)
        peak = at_least(peak, at_least(at_least(load(scores), load(scores + LANES)),
                                       at_least(load(scores + 2 * LANES), load(scores + 3 * LANES))));
    for (; k < span.end; k += LANES, scores += LANES) {
        vf x = load(scores);
        if (type == TYPE_bool)
            x += (vf)((widen_n((const uint8_t *)mask + k, 0, span.end - k) == 0) & (vi)splat(-INFINITY));
        if (type == TYPE_float32) x += load_n((const float *)mask + k, span.end - k);
        if (k < seen.first || seen.end - k < LANES)
            x = choose(first_lanes(max(seen.end - k, 0)) & ~first_lanes(max(seen.first - k, 0)), x, splat(-INFINITY));
        store(scores, x), peak = at_least(peak, x);
    }
    FOLD(peak, at_least);
    return peak[0];
}

/* Turns some rows' scores into weights, and makes their sums so far relative to their new peaks. Each pass goes over
 * all the rows, so that one row's work hides the latency of the last one's. */
static void weigh(const attention_args *t, Query *rows, i64 count, float *scores, Part span, float *sums, i64 stride) {
    float peaks[QUERY_RUN];
    int open = !t->mask;
    for (i64 i = 0; i < count; i++) {
        float *own = scores + i * KEY_BLOCK;
        const Part seen = common(rows[i].seen, span);
        if (t->mask && (!i || rows[i].mask != rows[i - 1].mask)) /* many masks only cut off the span's ends */
            open = t->mask_type == TYPE_bool && !memchr(rows[i].mask + span.first, 0, (size_t)(span.end - span.first));
        peaks[i] = open                        ? apply_mask(own, NULL, span, seen, -1)
                   : t->mask_type == TYPE_bool ? apply_mask(own, rows[i].mask, span, seen, TYPE_bool)
                                               : apply_mask(own, rows[i].mask, span, seen, TYPE_float32);
    }
    for (i64 i = 0; i < count; i++) {
        Query *row = rows + i;
        if (peaks[i] > row->peak && row->peak > -INFINITY) {
            const float shrink = exp_of_negative(splat(row->peak - peaks[i]))[0];
            row->total *= shrink, scale_row(sums + i * stride, stride, shrink);
        }
        row->peak = peaks[i] > row->peak ? peaks[i] : row->peak;
        row->total += exponentiate(scores + i * KEY_BLOCK, scores + i * KEY_BLOCK,
                                   round_up(span.end - span.first, LANES), row->peak == -INFINITY ? 0 : row->peak);
    }
}

INLINE void write_row(float *out, const float *sums, i64 width, float total) {
    const float factor = total == 0 ? 1 : 1 / total; /* a row that sees nothing gives zeros */
    for (i64 e = 0; e < width; e += LANES) store_n(out + e, load(sums + e) * factor, width - e);
}

#define BY_CACHE_TYPE(function, ...)                                   \
    switch (t->cache_type) {                                           \
        case TYPE_float32: function(__VA_ARGS__, TYPE_float32); break; \
        case TYPE_float16: function(__VA_ARGS__, TYPE_float16); break; \
        case TYPE_int8: function(__VA_ARGS__, TYPE_int8); break;       \
        default: function(__VA_ARGS__, TYPE_bfloat16);                 \
    }

/* Many rows: a block's keys and values become float panels, for the matrix tiles. */

INLINE vf cached_at(Cached c, i64 k, i64 e, i64 width, const int type) {
    const vf x = load_as_floats(c.rows + k * c.stride_bytes + e * type_bytes(type), width - e, type);
    return type == TYPE_int8 ? x * c.scales[k] : x;
}

INLINE void pack_block(const attention_args *t, Cached key, Cached value, i64 base, Part used, float *keys,
                       float *values, const int type) {
    for (i64 k = used.first / PANEL * PANEL; k < used.end; k += LANES)
        for (i64 e = 0; e < t->width; e += LANES) {
            float *to = keys + (k - base) / PANEL * PANEL * t->width + k % PANEL + e * PANEL;
            vi x[LANES];
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                x[i] = (vi)cached_at(key, min(max(k + i, used.first), used.end - 1), e, t->width, type);
            transpose(x);
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                if (e + i < t->width) store(to + i * PANEL, (vf)x[i]);
        }
    for (i64 k = used.first; k < used.end; k++)
        for (i64 e = 0; e < t->value_width; e += LANES)
            store(values + e / PANEL * PANEL * KEY_BLOCK + (k - base) * PANEL + e % PANEL,
                  cached_at(value, k, e, t->value_width, type));
}

/* A run of scores, the two kinds of panel, and then each row's query, sums and record. */
INLINE i64 attention_scratch(const attention_args *t) {
    const i64 width = round_up(t->width, LANES), value_width = round_up(t->value_width, PANEL);
    return 4 * KEY_BLOCK * (QUERY_RUN + width + value_width) +
           t->block * (4 * (width + value_width) + (i64)sizeof(Query));
}

INLINE void scale_query(const attention_args *t, const Query *row, float *to) {
    const float *from = row->query, scale = (float)t->scale;
    for (i64 e = 0, width = t->width; e < width; e += LANES) store(to + e, load_n(from + e, width - e) * scale);
}

/* A task is `block` rows of one head of keys. The block is whole runs, so the arithmetic does not depend on it. */
static void attention(const attention_args *t, i64 task, const Worker *worker) {
    const i64 per_head = blocks(t->queries * t->group, t->block), first = task % per_head * t->block;
    const i64 count = min(t->block, t->queries * t->group - first);
    const i64 head = task / per_head % t->heads, batch = task / per_head / t->heads;
    const i64 width = round_up(t->width, LANES), stride = round_up(t->value_width, LANES);
    float *scores = (float *)worker->scratch, *keys = scores + QUERY_RUN * KEY_BLOCK,
          *values = keys + KEY_BLOCK * width;
    float *queries = values + KEY_BLOCK * round_up(stride, PANEL), *sums = queries + t->block * width;
    Query *rows = (Query *)(sums + t->block * stride);
    Part all = {0, 0};
    for (i64 i = 0, query = first / t->group, member = first % t->group; i < count; i++) {
        rows[i] = row_at(t, batch, head, query, member), all = joined(all, rows[i].seen);
        /* Rows lie far apart. */
        for (i64 e = 0; e < width; e += 16) __builtin_prefetch(stepped(rows[i].query, 4 * e), 0, 2);
        if (++member == t->group) member = 0, query++;
    }
    memset(sums, 0, (size_t)(4 * count * stride));
    for (i64 i = 0; i < count; i++) scale_query(t, rows + i, queries + i * width);
    for (i64 base = all.first / KEY_BLOCK * KEY_BLOCK; base < all.end; base += KEY_BLOCK) {
        const Part block = common(all, (Part){base, base + KEY_BLOCK});
        for (i64 run = 0, packed = 0; run < count; run += QUERY_RUN) {
            const i64 n = min(QUERY_RUN, count - run);
            Part seen = {0, 0};
            for (i64 i = 0; i < n; i++) seen = joined(seen, seen_in(t, rows + run + i, block));
            if (is_empty(seen)) continue;
            if (!packed++) BY_CACHE_TYPE(pack_block, t, CACHED(key), CACHED(value), base, block, keys, values)
            const Part span = {seen.first / PANEL * PANEL, seen.end};
            Strip s = {.a = (const char *)(queries + run * width),
                       .a_stride_bytes = 4 * width,
                       .depth = t->width,
                       .rows = n,
                       .out_stride = KEY_BLOCK};
            for (i64 k = span.first; k < span.end; k += PANEL) {
                s.b = (const char *)(keys + (k - base) * t->width), s.out = scores + k - span.first;
                s.columns = min(PANEL, round_up(span.end - k, LANES));
                f32_strip(&s);
            }
            for (i64 i = 0; i < n && block.end == all.end; i++)
                for (i64 e = 0; e < stride; e += 16) __builtin_prefetch(stepped(rows[run + i].out, 4 * e), 1, 2);
            weigh(t, rows + run, n, scores, span, sums + run * stride, stride);
            s = (Strip){.a = (const char *)(scores + seen.first - span.first),
                        .a_stride_bytes = 4 * KEY_BLOCK,
                        .depth = seen.end - seen.first,
                        .rows = n,
                        .out_stride = stride};
            for (i64 e = 0; e < stride; e += PANEL) {
                s.b = (const char *)(values + e * KEY_BLOCK + (seen.first - base) * PANEL);
                s.residual = s.out = sums + run * stride + e, s.columns = min(PANEL, stride - e);
                f32_strip(&s);
            }
        }
    }
    for (i64 i = 0; i < count; i++) write_row(rows[i].out, sums + i * stride, t->value_width, rows[i].total);
}

/* Few rows, as in decoding: packing would cost more than the products, so up to MEMBERS rows share each load. */

/* The scores of LANES keys from k on, where any past `last` repeat it. Four keys are summed at a time. */
INLINE void score_keys(const attention_args *t, const float *queries, Cached key, Cached value, i64 k, i64 last,
                       float *scores, const int rows, const int type) {
    enum { QUADS = LANES / 4, vectors = 4 };
    const i64 width = t->width, padded = round_up(width, LANES), value_bytes = t->value_width * type_bytes(type);
    vf folded[MEMBERS][QUADS];
    for (int quad = 0; quad < QUADS; quad++) {
        vf sums[MEMBERS][4];
        const char *from[4], *ahead = value.rows + (k + 4 * quad) * value.stride_bytes;
        FOR_TILE (i, j) sums[i][j] = splat(0);
        UNROLLED_FOR (int j = 0; j < 4; j++)
            from[j] = stepped(key.rows, min(k + quad + j * QUADS, last) * key.stride_bytes);
        for (i64 line = 0; line < value_bytes; line += 64)
            UNROLLED_FOR (int j = 0; j < 4; j++)
                __builtin_prefetch(stepped(ahead, j * value.stride_bytes + line), 0, 2);
#define SCORE_STEP(n)                                                                 \
    UNROLLED_FOR (int j = 0; j < 4; j++) {                                            \
        const vf x = load_as_floats(from[j] + e * type_bytes(type), n, type);         \
        UNROLLED_FOR (int i = 0; i < rows; i++)                                       \
            sums[i][j] = multiply_add(x, load(queries + i * padded + e), sums[i][j]); \
    }
        i64 e = 0;
        for (; e + LANES <= width; e += LANES) SCORE_STEP(LANES)
        if (e < width) SCORE_STEP(width - e)
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            FOLD_EACH(sums[i], 4, PLUS);
            folded[i][quad] = sums[i][0];
        }
    }
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        FOLD_EACH(folded[i], QUADS, PLUS);
        store(scores + i * KEY_BLOCK,
              folded[i][0] * (type == TYPE_int8 ? load_n(key.scales + k, last + 1 - k) : splat(1)));
    }
}

INLINE void add_values(const float *weights, Cached value, Part span, i64 e, i64 n, float *sums, i64 stride,
                       const char *ahead, const int rows, const int vectors, const int type) {
    vf totals[MEMBERS][4];
    const char *from = value.rows + span.first * value.stride_bytes + e * type_bytes(type);
    FOR_TILE (i, j) totals[i][j] = load(sums + i * stride + e + j * LANES);
    for (i64 k = 0; k < span.end - span.first; k++, from += value.stride_bytes) {
        UNROLLED_FOR (int line = 0; line < vectors * LANES * type_bytes(type); line += 64)
            __builtin_prefetch(ahead + k * value.stride_bytes + e * type_bytes(type) + line, 0, 2);
        UNROLLED_FOR (int j = 0; j < vectors; j++) {
            const vf x = load_as_floats(from + j * LANES * type_bytes(type), n, type);
            UNROLLED_FOR (int i = 0; i < rows; i++)
                totals[i][j] = multiply_add(splat(weights[i * KEY_BLOCK + k]), x, totals[i][j]);
        }
    }
    FOR_TILE (i, j) store(sums + i * stride + e + j * LANES, totals[i][j]);
}

/* Each pass prefetches what the next one reads, so that memory is never idle. */
INLINE void attend_block(const attention_args *t, Query *records, Cached key, Cached value, Part span, float *scores,
                         const float *queries, float *sums, const int rows, const int type) {
    const i64 stride = round_up(t->value_width, LANES), count = span.end - span.first;
    for (i64 k = span.first; k < span.end; k += LANES)
        score_keys(t, queries, key, value, k, span.end - 1, scores + k - span.first, rows, type);
    weigh(t, records, rows, scores, span, sums, stride);
    for (i64 i = 0; type == TYPE_int8 && i < rows; i++)
        for (i64 k = 0; k < count; k += LANES) {
            float *weights = scores + i * KEY_BLOCK + k;
            store(weights, load(weights) * load_n(value.scales + span.first + k, count - k));
        }
    const char *ahead = key.rows + (span.end + count <= records->seen.end ? span.end : span.first) * key.stride_bytes;
    i64 e = 0;
    for (; e + 4 * LANES <= t->value_width; e += 4 * LANES)
        add_values(scores, value, span, e, LANES, sums, stride, ahead, rows, 4, type);
    for (; e < t->value_width; e += LANES)
        add_values(scores, value, span, e, t->value_width - e, sums, stride, ahead, rows, 1, type);
}

INLINE i64 attend_few_scratch(const attention_args *t) {
    return 4 * MEMBERS * (KEY_BLOCK + round_up(t->width, LANES) + round_up(t->value_width, LANES));
}

/* A task is one of the `parts` of the keys that one query sees in one head. With several parts, a row's result is its
 * sums, peak and total, which join_parts takes. */
static void attend_few(const attention_args *t, i64 task, const Worker *worker) {
    enum { LEAST_PART = 128 };
    const i64 part = task % t->parts, query = task / t->parts % t->queries, matrix = task / t->parts / t->queries;
    const i64 head = matrix % t->heads, batch = matrix / t->heads;
    const i64 width = round_up(t->width, LANES), stride = round_up(t->value_width, LANES);
    float *scores = (float *)worker->scratch, *queries = scores + MEMBERS * KEY_BLOCK,
          *sums = queries + MEMBERS * width;
    const Part whole = row_at(t, batch, head, query, 0).seen;
    const i64 length = max(round_up(blocks(whole.end - whole.first, t->parts), LANES), LEAST_PART);
    const Part own = common(whole, (Part){whole.first + part * length, whole.first + (part + 1) * length});
    for (i64 member = 0; member < t->group; member += MEMBERS) {
        const i64 count = min(MEMBERS, t->group - member);
        Query rows[MEMBERS];
        for (i64 i = 0; i < count; i++)
            rows[i] = row_at(t, batch, head, query, member + i), scale_query(t, rows + i, queries + i * width);
        memset(sums, 0, (size_t)(4 * count * stride));
        for (i64 base = own.first; base < own.end; base += FEW_BLOCK) {
            Part span = {0, 0};
            for (i64 i = 0; i < count; i++)
                span = joined(span, seen_in(t, rows + i, (Part){base, min(base + FEW_BLOCK, own.end)}));
#define MEMBERS_CASE(n)                                \
    if (n <= MEMBERS && count == n && !is_empty(span)) \
        BY_CACHE_TYPE(attend_block, t, rows, CACHED(key), CACHED(value), span, scores, queries, sums, min(n, MEMBERS))
            MEMBERS_CASE(1)
            MEMBERS_CASE(2)
            MEMBERS_CASE(3)
            MEMBERS_CASE(4)
        }
        for (i64 i = 0; i < count; i++) {
            float *out = rows[i].out + part * (t->value_width + 2);
            write_row(out, sums + i * stride, t->value_width, t->parts > 1 ? 1 : rows[i].total);
            if (t->parts > 1) out[t->value_width] = rows[i].peak, out[t->value_width + 1] = rows[i].total;
        }
    }
}

/* Each of `rows` has `inner` parts of `size` sums, as attend_few leaves them. */
static void join_parts(const rows_args *r, i64 task, const Worker *worker) {
    FOR_BLOCK (row, r, r->rows) {
        const float *parts = (const float *)r->x + row * r->inner * (r->size + 2);
        float *out = (float *)r->out + row * r->size, peak = -INFINITY, total = 0;
        for (i64 i = 0; i < r->inner; i++) peak = fmaxf(peak, parts[i * (r->size + 2) + r->size]);
        memset(out, 0, (size_t)(4 * r->size));
        for (i64 i = 0; i < r->inner; i++, parts += r->size + 2) {
            const vf share = exp_of_negative(splat(parts[r->size] - (peak == -INFINITY ? 0 : peak)));
            total += share[0] * parts[r->size + 1];
            for (i64 e = 0, n = r->size; e < r->size; e += LANES, n -= LANES)
                store_n(out + e, multiply_add(load_n(parts + e, n), share, load_n(out + e, n)), n);
        }
        if (total != 0) scale_row(out, r->size, 1 / total);
    }
}
