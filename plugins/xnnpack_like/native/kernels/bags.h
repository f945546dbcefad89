/* Pools rows of a table, which is read where it lies. A task is `block` bags.
 *
 * The time goes to waiting for memory, so rows are fetched well ahead. A row is read in chunks of LANES bytes, or of
 * LANES floats. Where a byte holds several codes, each place in it has a vector of sums, and those are interleaved
 * once the bag is done. A group's last chunk may reach into what follows it, which lands in lanes that are dropped. */

enum { ROWS_AHEAD = 24 };

INLINE int per_byte(const int bits) { return bits ? 8 / bits : 1; }
INLINE i64 chunks_of(const bags_args *a, const int bits) { return blocks(a->width / a->groups, LANES * per_byte(bits)); }
INLINE i64 sum_vectors(const bags_args *a) { return a->groups * chunks_of(a, (int)a->bits) * per_byte((int)a->bits); }

/* The sums, and a copy of a row that is too near the table's end to read past. */
INLINE i64 pool_bags_scratch(const bags_args *a) { return (sum_vectors(a) + 1) * VECTOR_BYTES + a->row_bytes; }

INLINE i64 index_at(const bags_args *a, i64 i) {
    return !a->indices ? i : a->index_type == TYPE_int64 ? ((const i64 *)a->indices)[i] : ((const int32_t *)a->indices)[i];
}

INLINE i64 first_scale(const bags_args *a, i64 row) { return (a->block_rows == 1 ? row : row / a->block_rows) * a->groups; }

INLINE void fetch_row(const bags_args *a, i64 index, const int in_row) {
    if ((uint64_t)index >= (uint64_t)a->rows) return;
    const char *row = (const char *)a->table + index * a->row_bytes, *last = row + min(a->row_bytes, 1024) - 1;
    for (; row < last; row += 64) __builtin_prefetch(row);
    __builtin_prefetch(last);
    if (in_row) return;
    __builtin_prefetch((const char *)a->scales + first_scale(a, index) * type_bytes(a->scale_type));
    if (a->zero_points) __builtin_prefetch(a->zero_points + first_scale(a, index));
}

/* The two float16 numbers in a word are the first two lanes. */
INLINE vf halves_in(int32_t word) {
    const vi words = splat_int(word);
    return widen_float16(&words);
}

/* A code stands for code * scale + bias. */
typedef struct {
    float scale, bias;
} Scaling;

INLINE Scaling trailer_of(const bags_args *a, const char *end) {
    Scaling s;
    if (a->scale_type == TYPE_float32) return memcpy(&s, end - 8, 8), s;
    const vf both = halves_in(splat_word(end - 4)[0]);
    return (Scaling){both[0], both[1]};
}

/* For codes made unsigned by `flip`. */
INLINE Scaling scaling_at(const bags_args *a, i64 at, int32_t flip) {
    const float scale =
        a->scale_type == TYPE_float32 ? ((const float *)a->scales)[at] : halves_in(((const uint16_t *)a->scales)[at])[0];
    return (Scaling){scale, -((float)(a->zero_points ? a->zero_points[at] : a->zero_point) + (float)flip) * scale};
}

INLINE void pool_group(const char *from, vf *sums, i64 chunks, Scaling s, int32_t flips, const int type, const int bits,
                       const int largest) {
    const vf scale = splat(s.scale), bias = splat(s.bias);
    _Pragma("GCC unroll 4") for (i64 c = 0; c < chunks; c++, sums += per_byte(bits)) {
        if (!bits) {
            const vf x = load_as_floats(from + c * LANES * type_bytes(type), LANES, type);
            *sums = largest ? maximum(*sums, x) : multiply_add(x, scale, *sums);
            continue;
        }
        const vi bytes = widen(from + c * LANES, 0) ^ flips;
        UNROLL for (int place = 0; place < per_byte(bits); place++) {
            const vi shifted = bytes >> place * bits;
            const vf codes = to_float(place == per_byte(bits) - 1 ? shifted : shifted & ((1 << bits) - 1));
            sums[place] = largest ? maximum(sums[place], fused(codes, scale, bias)) : sums[place] + multiply_add(codes, scale, bias);
        }
    }
}

/* Puts the sums in the columns' order. */
INLINE void store_bag(const bags_args *a, const vf *sums, float *out, float divisor, const int bits) {
    const i64 group = a->width / a->groups;
    const int places = per_byte(bits);
    for (const float *end = out + a->width; out < end; out += group)
        for (i64 k = 0; k < group; k += places * LANES, sums += places) {
            vf x[4], y[4];
            UNROLL for (int i = 0; i < places; i++) x[i] = divisor > 1 ? sums[i] / divisor : sums[i];
            UNROLL for (int size = 1; size < places; size *= 2) {
                UNROLL for (int i = 0; i < places / 2; i++)
                    y[2 * i] = ZIPPED(x[i], x[i + places / 2], 0), y[2 * i + 1] = ZIPPED(x[i], x[i + places / 2], LANES / 2);
                UNROLL for (int i = 0; i < places; i++) x[i] = y[i];
            }
            UNROLL for (int i = 0; i < places; i++)
                if (k + i * LANES < group) store_n(out + k + i * LANES, x[i], group - k - i * LANES);
        }
}

/* `in_row`: no scales lie apart from the table. */
INLINE void pool_as(const bags_args *args, i64 task, const Worker *worker, const int type, const int bits,
                    const int in_row, const int largest) {
    const bags_args own = *args, *a = &own; /* which no store can change */
    const i64 *edges = a->edges, first = task * a->block, end = min(first + a->block, a->bags);
    const i64 chunks = chunks_of(a, bits), vectors = sum_vectors(a), group_bytes = a->row_bytes / a->groups;
    const i64 last = edges ? edges[end] : end, safe_rows = a->rows - blocks(VECTOR_BYTES, max(a->row_bytes, 1));
    const int32_t flip = !in_row && a->type == TYPE_int8 ? 1 << (bits - 1) : 0, flips = bits == 4 ? flip * 0x11 : flip;
    vf *sums = (vf *)worker->scratch;
    for (i64 bag = first, i = edges ? edges[first] : first; bag < end; bag++) {
        i64 count = 0;
        for (i64 j = 0; j < vectors; j++) sums[j] = splat(largest ? -INFINITY : 0);
        for (const i64 stop = edges ? edges[bag + 1] : bag + 1; i < stop; i++) {
            if (i + ROWS_AHEAD < last) fetch_row(a, index_at(a, i + ROWS_AHEAD), in_row);
            const i64 index = index_at(a, i);
            if (a->padded && index == a->padding) continue;
            const char *row = stepped(a->table, index * a->row_bytes);
            if (__builtin_expect(index < 0 || index >= safe_rows, 0)) {
                if (checked(index, a->rows, 0, worker) < 0) return;
                row = memcpy(sums + vectors, row, (size_t)a->row_bytes);
            }
            const float weight = a->weights ? ((const float *)a->weights)[i] : 1;
            for (i64 group = 0; group < (in_row ? 1 : a->groups); group++) {
                Scaling s = {weight, 0};
                if (bits) s = in_row ? trailer_of(a, row + a->row_bytes) : scaling_at(a, first_scale(a, index) + group, flip);
                if (bits && a->weights) s.scale *= weight, s.bias *= weight;
                pool_group(row + group * group_bytes, sums + group * chunks * per_byte(bits), chunks, s, flips, type, bits, largest);
            }
            count++;
        }
        if (!count) memset(sums, 0, (size_t)vectors * VECTOR_BYTES);
        store_bag(a, sums, (float *)a->out + bag * a->width, a->mode == OP_mean ? (float)count : 1, bits);
    }
}

/* Without indices and edges, each row is a bag. */
static void pool_bags(const bags_args *a, i64 task, const Worker *worker) {
#define POOL(...) (a->mode == OP_maximum ? pool_as(a, task, worker, __VA_ARGS__, 1) : pool_as(a, task, worker, __VA_ARGS__, 0))
    if (a->scales) a->bits == 8 ? POOL(TYPE_uint8, 8, 0) : POOL(TYPE_uint8, 4, 0);
    else if (a->bits) a->bits == 8 ? POOL(TYPE_uint8, 8, 1) : a->bits == 4 ? POOL(TYPE_uint8, 4, 1) : POOL(TYPE_uint8, 2, 1);
    else if (a->type == TYPE_float32) POOL(TYPE_float32, 0, 1);
    else a->type == TYPE_float16 ? POOL(TYPE_float16, 0, 1) : POOL(TYPE_bfloat16, 0, 1);
#undef POOL
    for (i64 i = task || !a->count ? a->count : ((const i64 *)a->edges)[a->bags]; i < a->count; i++)
        if (!a->padded || index_at(a, i) != a->padding) checked(index_at(a, i), a->rows, 0, worker);
}

INLINE float as_float16(float x) { return halves_in((int32_t)float16_bits(splat(x))[0])[0]; }

/* Float rows to rowwise bytes, in the very steps of the core's quantize_rowwise. A task is `block` rows. */
static void pack_rows(const bags_args *a, i64 task, const Worker *worker) {
    const i64 n = a->width, code_bytes = n * a->bits / 8;
    const float top = (float)((1 << a->bits) - 1);
    FOR_BLOCK (i, a, a->rows) {
        const float *x = (const float *)a->table + i * n;
        uint8_t *out = memset((char *)a->out + i * a->row_bytes, 0, (size_t)code_bytes);
        float low = 0x1.fffffep127f, high = -low;
        row_range(x, n, &low, &high);
        for (i64 k = 0; low == 0 && k < n; k++) low = signbit(x[k]) ? -0.0f : low;
        Scaling s = {(high - low + 0.0f) / top, low};
        float inverse = top / (high - low + 0.0f + 1e-8f);
        if (a->scale_type == TYPE_float16) {
            s.bias = as_float16(low), s.scale = as_float16((high - s.bias) / top);
            s.scale = s.scale == 0 ? 1 : s.scale, inverse = 1 / s.scale;
        }
        const int finite = isfinite(low) && isfinite(high);
        for (i64 k = 0; finite && k < n; k += LANES) {
            const vi codes = to_codes((load_n(x + k, n - k) - s.bias) * inverse, splat(0), splat(top), 0);
            if (a->bits == 8) narrow_n(out + k, codes, n - k);
            for (i64 j = k; a->bits < 8 && j < min(k + LANES, n); j++)
                out[j * a->bits >> 3] |= (uint8_t)(codes[j - k] << (j * a->bits & 7));
        }
        const vf trailer = finite ? (vf){s.scale, s.bias} : splat(NAN);
        if (a->scale_type == TYPE_float32) memcpy(out + code_bytes, &trailer, 8);
        else store_halves((void *)(out + code_bytes), trailer, 2, TYPE_float16);
    }
}
