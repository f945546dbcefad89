/* Reductions, scans and pools along the middle axis of [outer, size, inner], and the positions of their extremes. */
#include "extremes.h"

typedef struct {
    void *out, *x;
    i64 function, type, span, locates, outer, size, inner, count, window, stride, dilation, before, block;
    Number identity;
} fold_args;

typedef struct {
    i64 first, count, step;
} Taps;

static Taps taps_of(const fold_args *f, i64 output) {
    if (f->span == Span_adaptive) {
        const i64 first = output * f->size / f->count;
        return (Taps){first, blocks((output + 1) * f->size, f->count) - first, 1};
    }
    if (f->span != Span_sliding) return (Taps){0, f->size, 1};
    const i64 start = output * f->stride - f->before, step = f->dilation;
    if (start >= 0 && start + (f->window - 1) * step < f->size) return (Taps){start, f->window, step};
    const i64 skipped = blocks(max(-start, 0), step), end = min(f->window, blocks(max(f->size - start, 0), step));
    return (Taps){start + skipped * step, max(end - skipped, 0), step};
}

/* In these four, `from` is where the axis starts in x, and `to` is the first output. */
static void fold_row(const fold_args *f, i64 from, i64 to, Taps taps) {
    Number run[RUN], total = f->identity;
    if (f->type == TYPE_bool && f->span == Span_whole && (f->function == Function_and || f->function == Function_or)) {
        const uint8_t *x = (const uint8_t *)f->x + from; /* all are zeros if the first is, and each equals the next */
        const size_t n = (size_t)f->size;
        ((uint8_t *)f->out)[to] = f->function == Function_and ? !memchr(x, 0, n) : n && (*x || memcmp(x, x + 1, n - 1));
        return;
    }
    for (i64 done = 0, n; done < taps.count; done += n) {
        n = min(RUN, taps.count - done);
        read_numbers(f->x, from + taps.first + done * taps.step, taps.step, f->type, n, run);
        total = accumulate(f->function, f->type, total, run, n);
        if (f->span == Span_running) write_numbers(f->out, to + done, f->type, n, run);
    }
    if (f->span != Span_running) write_numbers(f->out, to, f->type, 1, &total);
}

static void fold_columns(const fold_args *f, i64 from, i64 to, Taps taps, i64 n) {
    Number run[RUN], totals[RUN];
    for (i64 i = 0; i < n; i++) totals[i] = f->identity;
    for (i64 tap = 0; tap < taps.count; tap++) {
        read_numbers(f->x, from + (taps.first + tap * taps.step) * f->inner, 1, f->type, n, run);
        combine(f->function, f->type, totals, run, n);
        if (f->span == Span_running) write_numbers(f->out, to + tap * f->inner, f->type, n, totals);
    }
    if (f->span != Span_running) write_numbers(f->out, to, f->type, n, totals);
}

/* Keys of which the larger is the better. */
static void read_merits(const fold_args *f, i64 first, i64 stride, i64 n, Number *to) {
    const int real = is_real(f->type);
    read_keys(f->x, first, stride, f->type, n, to);
    for (i64 i = 0; f->function == Function_minimum && i < n; i++)
        to[i].bits = real && to[i].bits == NAN_KEY ? NAN_KEY : ~to[i].bits;
}

/* plain.fbs gives the rules for equals. */
SMALL int beats(const fold_args *f, uint64_t merit, uint64_t best) {
    const int later_nan = f->span != Span_whole && merit == NAN_KEY && is_real(f->type);
    return (merit > best) | ((merit == best) & (f->span == Span_running)) | later_nan;
}

static void locate_in_row(const fold_args *f, i64 from, i64 to, Taps taps) {
    Number run[RUN];
    i64 *out = (i64 *)f->out + to, at = taps.count ? taps.first : -1;
    uint64_t best = 0;
    if (f->type == TYPE_float32 && f->span != Span_running && taps.count) {
        const float *x = (const float *)f->x + from + taps.first;
        *out = taps.first + taps.step * extreme_in_window(x, taps.count, taps.step, f->function == Function_maximum);
        return;
    }
    for (i64 done = 0, n; done < taps.count; done += n) {
        n = min(RUN, taps.count - done);
        read_merits(f, from + taps.first + done * taps.step, taps.step, n, run);
        for (i64 i = 0; i < n; i++) {
            const i64 wins = -(i64)beats(f, run[i].bits, best); /* a mask, since a branch would be unpredictable */
            at ^= (at ^ (taps.first + (done + i) * taps.step)) & wins, best = run[i].bits > best ? run[i].bits : best;
            if (f->span == Span_running) out[done + i] = at;
        }
    }
    if (f->span != Span_running) *out = at;
}

static void locate_in_columns(const fold_args *f, i64 from, i64 to, Taps taps, i64 n) {
    Number run[RUN], at[RUN];
    uint64_t best[RUN];
    if (f->type == TYPE_float32 && f->span != Span_running && taps.count && taps.count <= INT32_MAX && n >= 4) {
        FourInts found[RUN / 4];
        const i64 done = n / 4 * 4;
        extremes_in_columns((const float *)f->x + from + taps.first * f->inner, taps.count, taps.step * f->inner,
                            f->function == Function_maximum, f->span != Span_whole, done / 4, found);
        for (i64 i = 0; i < done; i++) ((i64 *)f->out)[to + i] = taps.first + taps.step * found[i / 4][i % 4];
        from += done, to += done, n -= done;
        if (!n) return;
    }
    for (i64 i = 0; i < n; i++) best[i] = 0, at[i].integer = taps.count ? taps.first : -1;
    for (i64 tap = 0, position = taps.first; tap < taps.count; tap++, position += taps.step) {
        read_merits(f, from + position * f->inner, 1, n, run);
        for (i64 i = 0; i < n; i++) {
            at[i].integer ^= (at[i].integer ^ position) & -(i64)beats(f, run[i].bits, best[i]);
            best[i] = run[i].bits > best[i] ? run[i].bits : best[i];
        }
        if (f->span == Span_running) write_numbers(f->out, to + tap * f->inner, TYPE_int64, n, at);
    }
    if (f->span != Span_running) write_numbers(f->out, to, TYPE_int64, n, at);
}

static void fold_axis(const fold_args *shared, i64 task, const Worker *worker) {
    const fold_args own = *shared, *f = &own; /* which no store can then change */
    const i64 runs = blocks(f->inner, RUN);
    FOR_BLOCK (item, f, f->outer * runs) {
        const i64 outer = runs == 1 ? item : item / runs, column = (item - outer * runs) * RUN;
        for (i64 output = 0; output < (f->span == Span_running ? 1 : f->count); output++) {
            const i64 from = outer * f->size * f->inner + column, to = (outer * f->count + output) * f->inner + column;
            const Taps taps = taps_of(f, output);
            if (f->inner == 1) (f->locates ? locate_in_row : fold_row)(f, from, to, taps);
            else (f->locates ? locate_in_columns : fold_columns)(f, from, to, taps, min(RUN, f->inner - column));
        }
    }
}
PLAIN_KERNEL(fold_axis, fold_args);

/* argmax and argmin along the last axis of float32. */
static void locate_in_rows(const fold_args *f, i64 task, const Worker *worker) {
    const i64 size = f->size, largest = f->function == Function_maximum;
    FOR_BLOCK (row, f, f->outer) {
        const float *x = (const float *)f->x + row * size;
        ((i64 *)f->out)[row] = largest ? extreme_in_row(x, size, 1) : extreme_in_row(x, size, 0);
    }
}
PLAIN_KERNEL(locate_in_rows, fold_args);

static Number identity_of(i64 function, int type) {
    const int is_signed = type == TYPE_int8 || type == TYPE_int16 || type == TYPE_int32 || type == TYPE_int64;
    const uint64_t ones = type == TYPE_bool ? 1 : UINT64_MAX >> (64 - 8 * element_bytes(type) + is_signed);
    const int real = is_real(type);
    switch (function) {
        case Function_add:
        case Function_or: return (Number){0};
        case Function_mul: return real ? (Number){.real = 1} : (Number){.integer = 1};
        case Function_and: return (Number){.integer = -1};
        case Function_minimum: return real ? (Number){.real = INFINITY} : (Number){.bits = ones};
        default: return real ? (Number){.real = -INFINITY} : (Number){.bits = is_signed ? ~ones : 0};
    }
}

static void fold(Builder *b, const Operator *op) {
    const dlg_table t = op->options;
    const View x = operand(b, 0), wanted = result_type(b, 0);
    const int axis = checked_axis(b, Fold_axis(t), x);
    const Split split = split_at(b, x, axis);
    Call *call = begin(b, &fold_axis_kernel);
    fold_args *f = (fold_args *)&call->args;
    *f = (fold_args){.function = Fold_function(t),
                     .type = x.type,
                     .span = Fold_span(t),
                     .locates = Fold_locates(t),
                     .outer = split.outer,
                     .size = x.size[axis],
                     .inner = split.inner,
                     .window = Fold_window(t),
                     .stride = Fold_stride(t),
                     .dilation = Fold_dilation(t),
                     .before = Fold_before(t),
                     .identity = identity_of(Fold_function(t), x.type)};
    const int extreme = f->function == Function_maximum || f->function == Function_minimum;
    require(b, (f->locates ? extreme : folds(f->function, x.type)) && f->span < Span_COUNT, "the fold is unknown");
    require_sizes(b, f->size || !extreme || f->span != Span_whole || Fold_may_be_empty(t), "an axis is empty");
    f->count = wanted.size[checked_axis(b, axis, wanted)];
    if (f->span == Span_whole || f->span == Span_running) f->count = f->span == Span_whole ? 1 : f->size;
    if (f->span == Span_sliding) {
        require(b, f->window > 0 && f->stride > 0 && f->dilation > 0, "a window or a step is not positive");
        times(b, f->window, f->dilation), times(b, f->count, f->stride), times(b, f->before, 1);
    }
    require_sizes(b, f->span != Span_adaptive || (double)f->size * (double)f->count < 0x1p62, "the axis is too long");
    const View out = fresh(b, f->locates ? TYPE_int64 : x.type, resized(x, axis, f->count), split.order);
    double cost = 4 * (double)max(f->size, f->count) * (double)min(f->inner, RUN);
    if (f->locates && f->span == Span_whole && x.type == TYPE_float32 && f->inner == 1 && f->size)
        call->kernel = &locate_in_rows_kernel, cost /= 16;
    bind(b, call, &f->out, out), bind(b, call, &f->x, split.x);
    if (count_of(out)) add_split(b, call, &f->block, f->outer * blocks(f->inner, RUN), cost, 1);
    give(b, 0, out);
}

static const OperatorKind Fold_kind = {1, 1, 1, 1, NULL, fold};
