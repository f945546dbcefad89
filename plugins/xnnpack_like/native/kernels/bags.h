/* Pools rows of a table, which is read where it lies. A task is `block` bags.
 *
 * The time goes to waiting for memory, so rows are fetched well ahead. A row is read in chunks of LANES bytes, or of
 * LANES floats. Where a byte holds several codes, each place in it has a vector of sums, and those are interleaved
 * once the bag is done. A group's last chunk may reach into what follows it, which lands in lanes that are dropped. */

/* A row of codes is first touched twice as far ahead, so that its page is translated by the time that its other lines
 * are fetched. That takes a fifth off 8-bit rows on a Zen 3. Float rows are limited by bandwidth instead. */
enum { ROWS_AHEAD = 32 };

INLINE int per_byte(const int bits) { return bits ? 8 / bits : 1; }
INLINE i64 chunks_of(const bags_args *a, const int bits) {
    return blocks(a->width / a->groups, LANES * per_byte(bits));
}
INLINE i64 sum_vectors(const bags_args *a) { return a->groups * chunks_of(a, (int)a->bits) * per_byte((int)a->bits); }

/* The sums, and a copy of a row that is too near the table's end to read past. */
INLINE i64 pool_bags_scratch(const bags_args *a) { return (sum_vectors(a) + 1) * VECTOR_BYTES + a->row_bytes; }

INLINE i64 index_at(const bags_args *a, i64 i) {
    return !a->indices                   ? i
           : a->index_type == TYPE_int64 ? ((const i64 *)a->indices)[i]
                                         : ((const int32_t *)a->indices)[i];
}

INLINE float weight_at(const bags_args *a, i64 i) { return a->weights ? ((const float *)a->weights)[i] : 1; }

INLINE i64 first_scale(const bags_args *a, i64 row) {
    return (a->block_rows == 1 ? row : row / a->block_rows) * a->groups;
}

/* The row's first `bytes` and, if it may end in another line, its last. The index need not be in range. */
INLINE void fetch_row(const bags_args *a, i64 index, i64 bytes, int ragged, const int in_row) {
    const uintptr_t row = (uintptr_t)a->table + (uintptr_t)(index * a->row_bytes);
    _Pragma("GCC unroll 8") for (i64 at = 0; at < bytes; at += 64)
        __builtin_prefetch((const void *)(row + (uintptr_t)at));
    if (ragged) __builtin_prefetch((const void *)(row + (uintptr_t)a->row_bytes - 1));
    if (in_row || (uint64_t)index >= (uint64_t)a->rows) return;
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
    const float scale = a->scale_type == TYPE_float32 ? ((const float *)a->scales)[at]
                                                      : halves_in(((const uint16_t *)a->scales)[at])[0];
    return (Scaling){scale, -((float)(a->zero_points ? a->zero_points[at] : a->zero_point) + (float)flip) * scale};
}

/* A sum leaves the bias out. */
INLINE void pool_chunk(const char *from, vf *sums, i64 chunk, Scaling s, int32_t flips, const int type, const int bits,
                       const int largest) {
    const vf scale = splat(s.scale), bias = splat(s.bias);
    sums += chunk * per_byte(bits);
    if (!bits) {
        const vf x = load_as_floats(from + chunk * LANES * type_bytes(type), LANES, type);
        *sums = largest ? maximum(*sums, x) : multiply_add(x, scale, *sums);
        return;
    }
    const vi bytes = widen(from + chunk * LANES, 0) ^ flips;
    UNROLLED_FOR (int i = 0; i < per_byte(bits); i++) {
        const vi shifted = bytes >> i * bits;
        const vf codes = to_float(i == per_byte(bits) - 1 ? shifted : shifted & ((1 << bits) - 1));
        sums[i] = largest ? maximum(sums[i], fused(codes, scale, bias)) : multiply_add(codes, scale, sums[i]);
    }
}

/* Puts the sums in the columns' order. */
INLINE void store_bag(const bags_args *a, const vf *sums, float *out, float divisor, const int bits) {
    const i64 group = a->width / a->groups;
    const int places = per_byte(bits);
    for (const float *end = out + a->width; out < end; out += group)
        for (i64 k = 0; k < group; k += places * LANES, sums += places) {
            vf x[4], y[4];
            UNROLLED_FOR (int i = 0; i < places; i++) x[i] = divisor > 1 ? sums[i] / divisor : sums[i];
            UNROLLED_FOR (int size = 1; size < places; size *= 2) {
                UNROLLED_FOR (int i = 0; i < places / 2; i++)
                    y[2 * i] = ZIPPED(x[i], x[i + places / 2], 0),
                          y[2 * i + 1] = ZIPPED(x[i], x[i + places / 2], LANES / 2);
                UNROLLED_FOR (int i = 0; i < places; i++) x[i] = y[i];
            }
            UNROLLED_FOR (int i = 0; i < places; i++)
                if (k + i * LANES < group) store_n(out + k + i * LANES, x[i], group - k - i * LANES);
        }
}

/* What the loops are compiled for. */
typedef struct {
    int type, bits;
    int in_row; /* no scales lie apart from the table */
    int largest; /* or else the sum */
    int held; /* the number of sums, if they are to stay in registers; else 0 */
    int plain; /* the indices are int64, and have no weights */
} Pooling;

/* Sums that are held get no bias; it is returned. */
INLINE float pool_row(const bags_args *a, const char *row, i64 index, float weight, vf *sums, const Pooling p) {
    const i64 groups = p.in_row || p.held ? 1 : a->groups, chunks = chunks_of(a, p.bits);
    const int32_t flip = !p.in_row && a->type == TYPE_int8 ? 1 << (p.bits - 1) : 0;
    const int32_t flips = p.bits == 4 ? flip * 0x11 : flip;
    for (i64 group = 0; group < groups; group++, row += a->row_bytes / groups, sums += chunks * per_byte(p.bits)) {
        Scaling s = {1, 0};
        if (p.bits)
            s = p.in_row ? trailer_of(a, row + a->row_bytes) : scaling_at(a, first_scale(a, index) + group, flip);
        if (!p.plain) s.scale *= weight, s.bias *= weight;
        UNROLLED_FOR (int c = 0; c < p.held / per_byte(p.bits); c++)
            pool_chunk(row, sums, c, s, flips, p.type, p.bits, p.largest);
        if (p.held) return s.bias;
        _Pragma("GCC unroll 4") for (i64 c = 0; c < chunks; c++) {
            vf *own = sums + c * per_byte(p.bits);
            const int biased = p.bits && !p.largest ? per_byte(p.bits) : 0;
            UNROLLED_FOR (int i = 0; i < biased; i++) own[i] += s.bias;
            pool_chunk(row, sums, c, s, flips, p.type, p.bits, p.largest);
        }
    }
    return 0;
}

/* Pools rows from index i on, and stops at `stop`, or before one that needs care. The fewer instructions a row takes,
 * the more rows the CPU waits for at once. */
INLINE i64 pool_run(const bags_args *args, i64 i, i64 stop, i64 last, vf *sums, const Pooling p) {
    const bags_args own = *args, *a = &own; /* which no store can change */
    const i64 chunk_bytes = LANES * (p.bits ? 1 : type_bytes(p.type));
    const i64 fetched = p.held ? p.held / per_byte(p.bits) * chunk_bytes : min(a->row_bytes, 1024);
    const i64 safe_rows = max(a->rows - blocks(VECTOR_BYTES, max(a->row_bytes, 1)), 0);
    const int ragged = p.bits || ((uintptr_t)a->table | (uintptr_t)a->row_bytes) % 64;
    vf registers[16];
    float biases = 0;
    UNROLLED_FOR (int j = 0; j < p.held; j++) registers[j] = sums[j];
    for (; i < stop; i++) {
#define INDEX(i) (p.plain ? ((const i64 *)a->indices)[i] : index_at(a, i))
        const i64 index = INDEX(i);
        if (__builtin_expect((uint64_t)index >= (uint64_t)safe_rows || index == a->padding, 0)) break;
        if (p.bits && i < last - 2 * ROWS_AHEAD) fetch_row(a, INDEX(i + 2 * ROWS_AHEAD), 1, 0, 1);
        if (i < last - ROWS_AHEAD) fetch_row(a, INDEX(i + ROWS_AHEAD), fetched, ragged, p.in_row);
        const char *row = (const char *)a->table + index * a->row_bytes;
        biases += pool_row(a, row, index, weight_at(a, i), p.held ? registers : sums, p);
        if (!p.bits || i % 16) continue; /* biases cancel much of the sums, so those must not grow for long */
        UNROLLED_FOR (int j = 0; j < p.held; j++) registers[j] += biases;
        biases = 0;
#undef INDEX
    }
    UNROLLED_FOR (int j = 0; j < p.held; j++) sums[j] = registers[j] + biases;
    return i;
}

INLINE void pool_table(const bags_args *a, i64 task, const Worker *worker, const int type, const int bits,
                       const int in_row) {
    const i64 *edges = a->edges, first = task * a->block, end = min(first + a->block, a->bags);
    const i64 last = edges ? edges[end] : end, vectors = sum_vectors(a);
    const int largest = a->mode == OP_maximum, usual = in_row && !is_half(type) && bits != 2; /* each takes code */
    const int plain = usual && a->index_type == TYPE_int64 && !a->weights;
    const i64 held = a->groups == 1 && !largest ? vectors : 0;
    vf *sums = (vf *)worker->scratch;
#define AS(...) \
    (Pooling) { type, bits, in_row, __VA_ARGS__ }
#define RUN(...) pool_run(a, i, stop, last, sums, AS(__VA_ARGS__))
#define HELD_RUN(count) (plain ? RUN(0, count, 1) : RUN(0, count, 0))
    for (i64 bag = first, i = edges ? edges[first] : first; bag < end; bag++) {
        const i64 stop = edges ? edges[bag + 1] : bag + 1;
        i64 count = stop - i;
        for (i64 j = 0; j < vectors; j++) sums[j] = splat(largest ? -INFINITY : 0);
        for (;; i++) {
            i = held == 4    ? HELD_RUN(4)
                : held == 8  ? HELD_RUN(8)
                : held == 16 ? HELD_RUN(16)
                : largest    ? RUN(1)
                             : RUN(0);
            if (i == stop) break;
            const i64 index = index_at(a, i);
            if (a->padded && index == a->padding) {
                if (i < last - ROWS_AHEAD)
                    fetch_row(a, index_at(a, i + ROWS_AHEAD), min(a->row_bytes, 1024), 1, in_row);
                count--;
                continue;
            }
            if (checked(index, a->rows, 0, worker) < 0) return;
            const char *row =
                memcpy(sums + vectors, (const char *)a->table + index * a->row_bytes, (size_t)a->row_bytes);
            pool_row(a, row, index, weight_at(a, i), sums, AS(largest));
        }
        if (!count) memset(sums, 0, (size_t)vectors * VECTOR_BYTES);
        store_bag(a, sums, (float *)a->out + bag * a->width, a->mode == OP_mean ? (float)count : 1, bits);
    }
#undef AS
#undef RUN
#undef HELD_RUN
}

/* Without indices and edges, each row is a bag. */
static void pool_bags(const bags_args *a, i64 task, const Worker *worker) {
#define POOL(...) pool_table(a, task, worker, __VA_ARGS__)
    if (a->scales) a->bits == 8 ? POOL(TYPE_uint8, 8, 0) : POOL(TYPE_uint8, 4, 0);
    else if (a->bits)
        a->bits == 8 ? POOL(TYPE_uint8, 8, 1) : a->bits == 4 ? POOL(TYPE_uint8, 4, 1) : POOL(TYPE_uint8, 2, 1);
    else if (a->type == TYPE_float32) POOL(TYPE_float32, 0, 1);
    else a->type == TYPE_float16 ? POOL(TYPE_float16, 0, 1) : POOL(TYPE_bfloat16, 0, 1);
#undef POOL
    for (i64 i = task || !a->count ? a->count : ((const i64 *)a->edges)[a->bags]; i < a->count; i++)
        if (!a->padded || index_at(a, i) != a->padding) checked(index_at(a, i), a->rows, 0, worker);
}
