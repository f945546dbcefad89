/* Resizing, adaptive pooling and padding by repetition, along one axis. A first call lists where each output comes
 * from, so that a plan holds nothing that grows with the sizes. The arithmetic is the reference's, in float32. */
#include "operators.h"

typedef struct {
    void *indices, *weights; /* each [outputs, taps]; an index of -1 ends a list */
    i64 sampling, inputs, outputs, taps, align_corners, before;
    double ratio;
} sample_args;

static i64 wrapped(i64 index, i64 period) { return (index % period + period) % period; }

/* `source` is not NaN. */
static i64 at_most_last(float source, i64 inputs) {
    return source < (float)inputs ? min((i64)floorf(source), inputs - 1) : inputs - 1;
}

static i64 single_source(const sample_args *s, i64 i) {
    const i64 n = s->inputs;
    const float out = (float)i, ratio = (float)s->ratio;
    switch (s->sampling) {
        case Sampling_nearest:
            return at_most_last(
                s->outputs == n || s->outputs == 2 * n ? out * (float)n / (float)s->outputs : out * ratio, n);
        case Sampling_nearest_exact: return at_most_last((out + 0.5f) * ratio, n);
        case Sampling_edge: return min(max(i - s->before, 0), n - 1);
        case Sampling_wrap: return wrapped(i - s->before, n);
        default: i = wrapped(i - s->before, max(2 * n - 2, 1)); return i < n ? i : 2 * n - 2 - i;
    }
}

/* Keys' cubic, with PyTorch's parameter, at a distance of up to 1 and of up to 2. */
static const float KEYS = -0.75f;
static float near_weight(float u) { return ((KEYS + 2) * u - (KEYS + 3)) * u * u + 1; }
static float far_weight(float u) { return ((KEYS * u - 5 * KEYS) * u + 8 * KEYS) * u - 4 * KEYS; }

static void interpolate(const sample_args *s, i64 i, i64 *indices, float *weights) {
    const i64 n = s->inputs;
    const int linear = s->sampling == Sampling_linear;
    const float out = (float)i;
    float source = s->align_corners ? out * ((float)(n - 1) / (float)max(s->outputs - 1, 1))
                                    : (out + 0.5f) * (float)s->ratio - 0.5f;
    if (linear) source = s->outputs == n ? out : fmaxf(source, 0);
    const i64 first = at_most_last(source, n);
    const float t = fminf(fmaxf(source - (float)first, 0), 1);
    for (i64 tap = 0; tap < s->taps; tap++) indices[tap] = min(max(first + tap - !linear, 0), n - 1);
    if (linear) weights[0] = 1 - t, weights[1] = t;
    else
        weights[0] = far_weight(t + 1), weights[1] = near_weight(t), weights[2] = near_weight(1 - t),
        weights[3] = far_weight(2 - t);
}

static void average(const sample_args *s, i64 i, i64 *indices, float *weights) {
    const i64 start = i * s->inputs / s->outputs, stop = blocks((i + 1) * s->inputs, s->outputs);
    for (i64 tap = 0; tap < s->taps; tap++)
        indices[tap] = start + tap < stop ? start + tap : -1, weights[tap] = (float)(1 / (double)(stop - start));
}

static int blends(i64 sampling) { return sampling >= Sampling_linear && sampling <= Sampling_average; }

static void list_samples(const sample_args *s, i64 task, const Worker *worker) {
    for (i64 i = 0; i < s->outputs; i++) {
        i64 *indices = (i64 *)s->indices + i * s->taps;
        if (!blends(s->sampling)) *indices = single_source(s, i);
        else
            (s->sampling == Sampling_average ? average : interpolate)(s, i, indices, (float *)s->weights + i * s->taps);
    }
}
PLAIN_KERNEL(list_samples, sample_args);

static View blend(Builder *b, View x, int axis, View indices, View weights) {
    const Split split = split_at(b, x, axis);
    const View out = fresh(b, TYPE_float32, resized(x, axis, indices.size[0]), split.order);
    Call *call = begin(b, &b->isa->blend);
    indexed_args *t = &call->args.indexed;
    *t = (indexed_args){.outer = split.outer,
                        .size = x.size[axis],
                        .count = indices.size[0],
                        .inner = split.inner,
                        .taps = indices.size[1]};
    bind(b, call, &t->out, out), bind(b, call, &t->x, split.x);
    bind(b, call, &t->indices, indices), bind(b, call, &t->scale, weights);
    if (count_of(out)) add_split(b, call, &t->block, t->outer * t->count, (double)t->inner * (double)t->taps, 1);
    return out;
}

static void blend_listed(Builder *b, const Operator *op) {
    const View x = float_operand(b, 0), indices = index_operand(b, 1), weights = dense(b, float_operand(b, 2), NATURAL);
    const int axis = checked_axis(b, Blend_axis(op->options), x);
    require(b, indices.rank == 2, "the indices are no matrix");
    require_sizes(b, same_shape(indices, weights), "the weights do not match the indices");
    add_bounds_check(b, indices, x.size[axis], 0);
    give(b, 0, blend(b, x, axis, indices, weights));
}

static void create_resample(Builder *b, Operator *op) {
    require(b, Resample_sampling(op->options) < Sampling_COUNT && isfinite(Resample_ratio(op->options)),
            "the sampling is unknown");
}

static void resample(Builder *b, const Operator *op) {
    static const float NOT_A_NUMBER = NAN;
    const dlg_table t = op->options;
    const i64 sampling = Resample_sampling(t);
    const View x = blends(sampling) ? float_operand(b, 0) : operand(b, 0), wanted = result_type(b, 0);
    const int axis = checked_axis(b, Resample_axis(t), x), pads = sampling >= Sampling_reflect;
    const i64 n = x.size[axis], size = wanted.size[checked_axis(b, axis, wanted)];
    const i64 before = pads ? size_at(b, Resample_before(t)) : 0;
    require_sizes(b, !pads || (before >= 0 && before <= size - n), "the padding is negative");
    require_sizes(b, n || sampling == Sampling_average || (pads && !size), "an axis has nothing to repeat");
    if (!n || !count_of(resized(x, axis, size))) {
        const View out = fresh(b, x.type, resized(x, axis, size), NATURAL);
        return give(b, 0, count_of(out) ? copy_into(b, scalar(b, &NOT_A_NUMBER), out) : out); /* a mean of nothing */
    }
    require_sizes(b, sampling != Sampling_average || (double)n * (double)size < 0x1p62, "the axis is too long");
    const i64 taps = sampling == Sampling_average ? blocks(n, size) + 1
                     : sampling == Sampling_cubic ? 4
                                                  : 1 + blends(sampling);
    const View indices = fresh(b, TYPE_int64, SHAPE(size, taps), NATURAL),
               weights = fresh(b, TYPE_float32, indices, NATURAL);
    Call *call = begin(b, &list_samples_kernel);
    sample_args *s = (sample_args *)&call->args;
    *s = (sample_args){.sampling = sampling,
                       .inputs = n,
                       .outputs = size,
                       .taps = taps,
                       .before = before,
                       .align_corners = Resample_align_corners(t),
                       .ratio = Resample_ratio(t) >= 0 ? Resample_ratio(t) : (float)n / (float)size};
    bind(b, call, &s->indices, indices);
    if (blends(sampling)) bind(b, call, &s->weights, weights);
    add_call(b, call, 1);
    give(b, 0, blends(sampling) ? blend(b, x, axis, indices, weights) : take(b, x, axis, indices, 0));
}

static const OperatorKind Blend_kind = {3, 3, 1, 1, NULL, blend_listed};
static const OperatorKind Resample_kind = {1, 1, 1, 1, create_resample, resample};
