/* Stable sorting, top-k, and search in sorted rows. */
#include "extremes.h"

typedef struct {
    uint64_t key;
    i64 position;
} Ranked;

/* Each of these sorts has `spare` room for n more, and returns whichever of the two holds the result. */
static Ranked *merge_sort(Ranked *x, Ranked *spare, i64 n) {
    enum { FIRST_RUN = 8 };
    for (i64 start = 0; start < n; start += FIRST_RUN) { /* counting needs no branch that depends on the keys */
        const i64 end = min(start + FIRST_RUN, n);
        for (i64 i = start; i < end; i++) {
            i64 rank = start;
            for (i64 j = start; j < end; j++) rank += (x[j].key < x[i].key) | ((x[j].key == x[i].key) & (j < i));
            spare[rank] = x[i];
        }
    }
    Ranked *from = spare, *to = x;
    for (i64 width = FIRST_RUN; width < n; width *= 2) {
        for (i64 start = 0; start < n; start += 2 * width) {
            const i64 middle = min(start + width, n), end = min(middle + width, n);
            i64 left = start, right = middle, next = start;
            while (left < middle && right < end) {
                const i64 crosses = from[right].key < from[left].key;
                to[next++] = from[left + ((right - left) & -crosses)];
                right += crosses, left += 1 - crosses;
            }
            while (left < middle) to[next++] = from[left++];
            while (right < end) to[next++] = from[right++];
        }
        Ranked *const written = to;
        to = from, from = written;
    }
    return from;
}

/* From the lowest digit up, over only the bits in which some keys differ. */
static Ranked *radix_sort(Ranked *x, Ranked *spare, i64 n, uint64_t varying) {
    enum { DIGIT_BITS = 9, DIGITS = 1 << DIGIT_BITS };
    while (varying) {
        const int shift = __builtin_ctzll(varying);
        i64 starts[DIGITS + 1] = {0};
        for (i64 i = 0; i < n; i++) starts[(x[i].key >> shift) % DIGITS + 1]++;
        for (int digit = 1; digit < DIGITS; digit++) starts[digit] += starts[digit - 1];
        for (i64 i = 0; i < n; i++) spare[starts[(x[i].key >> shift) % DIGITS]++] = x[i];
        Ranked *const written = spare;
        spare = x, x = written, varying &= ~((uint64_t)(DIGITS - 1) << shift);
    }
    return x;
}

static Ranked *sorted(Ranked *x, Ranked *spare, i64 n) {
    enum { LEAST_FOR_RADIX = 200 };
    uint64_t varying = 0, unordered = 0;
    for (i64 i = 1; i < n; i++) varying |= x[i].key ^ x->key, unordered |= x[i].key < x[i - 1].key;
    return !unordered ? x : n < LEAST_FOR_RADIX ? merge_sort(x, spare, n) : radix_sort(x, spare, n, varying);
}

typedef struct {
    void *values, *positions, *x;
    i64 type, descending, rows, size, count, block;
} sort_args;

/* For the first `count` of a row, candidates pile up to this many. Then the pile is cut back to the best, and the
 * worst of those is the bar for later elements. A FEW are instead kept in order, by insertion. */
enum { FEW = 8 };
SMALL i64 pile_size(const sort_args *s) { return min(s->size, 2 * s->count + SKIPPED_GROUP); }
static i64 sort_scratch(const void *args) { return 2 * pile_size(args) * (i64)sizeof(Ranked); }

static void sort_rows(const sort_args *s, i64 task, const Worker *worker) {
    const i64 room = pile_size(s), bytes = element_bytes(s->type), size = s->size, count = s->count;
    const uint64_t flip = s->descending ? UINT64_MAX : 0;
    Ranked *const pile = (Ranked *)worker->scratch;
    FOR_BLOCK (row, s, s->rows) {
        Number run[SKIPPED_GROUP];
        Ranked bar = {0, -1};
        i64 held = 0;
        for (i64 done = 0, n; done < size; done += n) {
            if (room < size && held + SKIPPED_GROUP > room) {
                memmove(pile, sorted(pile, pile + room, held), sizeof(Ranked) * (size_t)count);
                held = count, bar = pile[count - 1];
            }
            if (bar.position >= 0 && s->type == TYPE_float32) {
                const float *x = (const float *)s->x + row * size;
                done = skip_worse(x, done, size, x[bar.position], s->descending);
            }
            n = min(SKIPPED_GROUP, size - done);
            read_keys(s->x, row * size + done, 1, s->type, n, run);
            for (i64 i = 0; count <= FEW && i < n; i++) {
                const Ranked next = {run[i].bits ^ flip, done + i};
                if (held == count && next.key >= bar.key) continue;
                i64 at = held < count ? held++ : count - 1;
                for (; at && next.key < pile[at - 1].key; at--) pile[at] = pile[at - 1];
                pile[at] = next;
                if (held == count) bar = pile[count - 1];
            }
            for (i64 i = 0; count > FEW && i < n; i++) {
                pile[held] = (Ranked){run[i].bits ^ flip, done + i};
                held += (bar.position < 0) | ((run[i].bits ^ flip) < bar.key);
            }
        }
        const Ranked *best = sorted(pile, pile + room, held);
        for (i64 i = 0; i < count; i++) {
            ((i64 *)s->positions)[row * count + i] = best[i].position;
            copy_element(s->values, row * count + i, s->x, row * size + best[i].position, bytes);
        }
    }
}
PLAIN_KERNEL_WITH_SCRATCH(sort_rows, sort_args, sort_scratch);

static void sort(Builder *b, const Operator *op) {
    const View given = operand(b, 0), wanted = result_type(b, 0);
    const int axis = checked_axis(b, Sort_axis(op->options), given);
    const Order order = moved_last(order_of(given), given.rank, 1u << axis);
    const i64 size = given.size[axis], count = wanted.size[checked_axis(b, axis, wanted)];
    require_sizes(b, count <= size, "the axis has too few elements");
    const View values = fresh(b, given.type, resized(given, axis, count), order);
    const View positions = fresh(b, TYPE_int64, values, order);
    give(b, 0, values), give(b, 1, positions);
    if (!count_of(values)) return;
    Call *call = begin(b, &sort_rows_kernel);
    sort_args *s = (sort_args *)&call->args;
    *s = (sort_args){.type = given.type,
                     .descending = Sort_descending(op->options),
                     .rows = count_of(values) / count,
                     .size = size,
                     .count = count};
    bind(b, call, &s->values, values), bind(b, call, &s->positions, positions);
    bind(b, call, &s->x, dense(b, given, order));
    add_split(b, call, &s->block, s->rows, (double)size + 64 * (double)count, 1);
}

typedef struct {
    void *out, *edges, *x;
    i64 type, right, size, row_length, count, block;
} search_args;

static void list_keys(const search_args *s, i64 task, const Worker *worker) {
    const i64 first = task * s->block;
    read_keys(s->x, first, 1, s->type, min(s->block, s->count - first), (Number *)s->out + first);
}
PLAIN_KERNEL(list_keys, search_args);

/* The edges are keys. */
static void search_rows(const search_args *s, i64 task, const Worker *worker) {
    Number *out = s->out;
    list_keys(s, task, worker);
    FOR_BLOCK (i, s, s->count) {
        const uint64_t *edges = (const uint64_t *)s->edges + i / s->row_length * s->size, key = out[i].bits;
        i64 low = 0;
        for (i64 left = s->size; left;) {
            const i64 half = left / 2, past = -(i64)(s->right ? edges[low + half] <= key : edges[low + half] < key);
            low += (half + 1) & past, left = half - (~left & past & 1);
        }
        out[i].integer = low;
    }
}
PLAIN_KERNEL(search_rows, search_args);

static void search(Builder *b, const Operator *op) {
    const View edges = dense(b, operand(b, 0), NATURAL), x = dense(b, operand(b, 1), NATURAL);
    require(b, edges.rank == 2 && x.rank == 2 && edges.type == x.type, "the operands are not matrices of one type");
    require_sizes(b, edges.size[0] == x.size[0], "the numbers of rows differ");
    const View out = fresh(b, TYPE_int64, x, NATURAL), keys = fresh(b, TYPE_uint64, edges, NATURAL);
    Call *first = begin(b, &list_keys_kernel), *call = begin(b, &search_rows_kernel);
    search_args *k = (search_args *)&first->args, *s = (search_args *)&call->args;
    *k = (search_args){.type = x.type, .count = count_of(edges)};
    bind(b, first, &k->out, keys), bind(b, first, &k->x, edges);
    add_split(b, first, &k->block, k->count, 2, 1);
    *s = (search_args){.type = x.type,
                       .right = Search_right(op->options),
                       .size = edges.size[1],
                       .row_length = x.size[1],
                       .count = count_of(x)};
    bind(b, call, &s->out, out), bind(b, call, &s->edges, keys), bind(b, call, &s->x, x);
    add_split(b, call, &s->block, s->count, 64, 1);
    give(b, 0, out);
}

static const OperatorKind Sort_kind = {1, 1, 2, 2, NULL, sort};
static const OperatorKind Search_kind = {2, 2, 1, 1, NULL, search};
