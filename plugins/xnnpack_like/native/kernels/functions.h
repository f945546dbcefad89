/* Elementwise float functions, good to a few ulp or 3e-7 absolute. NaN and infinities behave as in libm. */

INLINE vf magnitude(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf with_sign(vf size, vf sign) { return (vf)((vi)size | ((vi)sign & INT32_MIN)); }

/* e^r - 1 for |r| <= ln(2) / 2, by Taylor's series; the first term left out is under 1.3e-7 of e^r. */
INLINE vf small_expm1(vf r) {
    vf p = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
    p = multiply_add(p, r, splat(1.0f / 24));
    p = multiply_add(p, r, splat(1.0f / 6));
    p = multiply_add(p, r, splat(0.5f));
    return multiply_add(p, r * r, r);
}

/* For x <= 0. Gives 0 where the result would be subnormal. */
INLINE vf exp_of_negative(vf x) {
    const vf shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f + 127)), n = shifted - (0x1.8p23f + 127);
    const vf r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const vf power = (vf)((vu)shifted << 23);
    return (vf)((vi)multiply_add(small_expm1(r), power, power) & ~(x < -87.3f));
}

INLINE vf exponential(vf x) {
    /* The power of two is applied in halves, so that overflow and subnormal results come out right. */
    x = clamp(x, splat(-104), splat(89));
    const vi n = nearest(x * 1.44269504f), half = n >> 1;
    const vf r = multiply_add(to_float(n), splat(2.12194440e-4f), multiply_add(to_float(n), splat(-0.693359375f), x));
    return (small_expm1(r) + 1) * (vf)((vu)(half + 127) << 23) * (vf)((vu)(n - half + 127) << 23);
}

INLINE vf expm1_of(vf x) { return choose(magnitude(x) < 0.25f, small_expm1(x), exponential(x) - 1); }

INLINE vf sigmoid(vf x) {
    const vf e = exp_of_negative(-magnitude(x));
    return choose(x < 0, e, splat(1)) / (1 + e);
}

INLINE vf hyperbolic_tangent(vf x) {
    const vf m = expm1_of(-2 * magnitude(x));
    return with_sign(magnitude(m / (2 + m)), x);
}

/* erfc(z) for z >= 0: Abramowitz and Stegun's formula 7.1.26. */
INLINE vf erfc_of_positive(vf z) {
    const vf t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
    vf p = multiply_add(t, splat(1.061405429f), splat(-1.453152027f));
    p = multiply_add(p, t, splat(1.421413741f));
    p = multiply_add(p, t, splat(-0.284496736f));
    p = multiply_add(p, t, splat(0.254829592f));
    return p * t * exp_of_negative(-z * z);
}

INLINE vf error_function(vf x) {
    const vf s = x * x,
             series = x * 1.12837917f * (1 + s * (-1.0f / 3 + s * (0.1f + s * (-1.0f / 42 + s * (1.0f / 216)))));
    return choose(s < 0.16f, series, with_sign(1 - erfc_of_positive(magnitude(x)), x));
}

/* c[0] + c[1] x + ... */
#define POLYNOMIAL(x, ...) \
    polynomial(x, (const float[]){__VA_ARGS__}, sizeof(const float[]){__VA_ARGS__} / sizeof(float))
INLINE vf polynomial(vf x, const float *c, const int count) {
    vf p = splat(c[count - 1]);
    UNROLL for (int i = count - 2; i >= 0; i--) p = multiply_add(p, x, splat(c[i]));
    return p;
}

/* The normal distribution's tail is 2^e, which needs no division. Both polynomials are minimax fits: that of e is
 * weighted by the result's size, and falls for ever; that of 2^r is for |r| <= 1/2. */
INLINE vf gelu(vf x) {
    const vf e = at_least(POLYNOMIAL(magnitude(x), -1, -1.15110669f, -0.459190748f, -0.0525615442f, 7.17365894e-3f,
                                     -2.31913082e-4f, -1.42993831e-4f, 2.95627664e-5f, -1.96076115e-6f),
                          splat(-127));
    const vf shifted = e + (0x1.8p23f + 127), r = e - (shifted - (0x1.8p23f + 127));
    const vf tail = POLYNOMIAL(r, 1, 0.693146978f, 0.24022242f, 0.0555073376f, 9.67151798e-3f, 1.32647423e-3f) *
                    (vf)((vu)shifted << 23);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE vf round_even(vf x) {
    const vf size = magnitude(x);
    return choose(size < 0x1p23f, with_sign(size + 0x1p23f - 0x1p23f, x), x);
}

INLINE vf round_down(vf x) {
    const vf near = round_even(x);
    return choose(near > x, near - 1, near);
}

#define LANE_BY_LANE(name, call) \
    INLINE vf name(vf x) { for (int i = 0; i < LANES; i++) x[i] = call(x[i]); return x; }
LANE_BY_LANE(logarithm, logf)
LANE_BY_LANE(logarithm_past_one, log1pf)
LANE_BY_LANE(sine, sinf)
LANE_BY_LANE(cosine, cosf)

#define UNARY_MEANINGS(X)                                                                           \
    X(copy, x) X(clamp, clamp(x, alpha, beta)) X(sigmoid, sigmoid(x)) X(silu, x * sigmoid(x))       \
    X(hardsigmoid, clamp(x + 3, splat(0), splat(6)) * (1.0f / 6))                                   \
    X(hardswish, x * (clamp(x + 3, splat(0), splat(6)) * (1.0f / 6))) X(gelu, gelu(x))              \
    X(gelu_tanh, x * sigmoid(x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f))))    \
    X(tanh, hyperbolic_tangent(x)) X(erf, error_function(x)) X(exp, exponential(x))                 \
    X(log, logarithm(x)) X(sqrt, square_root(x)) X(rsqrt, 1 / square_root(x)) X(reciprocal, 1 / x)  \
    X(sin, sine(x)) X(cos, cosine(x)) X(floor, round_down(x)) X(ceil, -round_down(-x))              \
    X(round, round_even(x)) X(trunc, with_sign(round_down(magnitude(x)), x)) X(abs, magnitude(x))   \
    X(neg, -x) X(leaky_relu, choose(x > 0, x, x * alpha))                                           \
    X(expm1, expm1_of(x)) X(log1p, logarithm_past_one(x))                                           \
    X(elu, choose(x > 0, x * beta, expm1_of(x * gamma) * (alpha * beta)))

/* out[i] = op(in[i]) for i < n, in rows that are `stride` apart; the two may be the same. */
static void unary_rows(i64 op, const float *in, float *out, i64 n, i64 rows, i64 stride, const float parameters[3]) {
    const vf alpha = splat(parameters[0]), beta = splat(parameters[1]), gamma = splat(parameters[2]);
#define UNARY_CASE(name, meaning)                                                        \
    case OP_##name:                                                                      \
        for (i64 i = 0; rows > 0; rows--, in += stride, out += stride, i = 0) {          \
            for (; i + 2 * LANES <= n; i += 2 * LANES) { /* two chains hide latency */   \
                vf x = load(in + i), next = load(in + i + LANES);                        \
                const vf y = meaning;                                                    \
                x = next, next = meaning;                                                \
                store(out + i, y), store(out + i + LANES, next);                         \
            }                                                                            \
            for (; i < n; i += LANES) {                                                  \
                const vf x = load_n(in + i, n - i);                                      \
                store_n(out + i, meaning, n - i);                                        \
            }                                                                            \
        }                                                                                \
        break;
    switch (op) { UNARY_MEANINGS(UNARY_CASE) }
}

INLINE void unary(i64 op, const float *in, float *out, i64 n, float alpha, float beta, float gamma) {
    unary_rows(op, in, out, n, 1, 0, (const float[]){alpha, beta, gamma});
}

/* Applies an epilogue's activation, in place, to a block of results that is still in cache. */
INLINE void activate(i64 op, float *out, i64 rows, i64 columns, i64 stride) {
    if (columns == stride) columns *= rows, rows = 1;
    if (op != OP_copy) unary_rows(op, out, out, columns, rows, stride, (const float[]){0, 0, 0});
}

/* x is divided by its scale already. NaN gets code 0, as in the reference. */
INLINE vi to_codes(vf x, vf low, vf high, int32_t zero) { return (nearest(clamp(x, low, high)) + zero) & (x == x); }

/* out[i] = exp(x[i] - peak). Returns their sum. */
INLINE float exponentiate(const float *x, float *out, i64 n, float peak) {
    vf sums[2] = {{0}, {0}};
    i64 i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES)
        UNROLL for (int j = 0; j < 2; j++) {
            const vf power = exp_of_negative(load(x + i + j * LANES) - peak);
            store(out + i + j * LANES, power), sums[j] += power;
        }
    for (; i < n; i += LANES) {
        const vf power = (vf)((vi)exp_of_negative(load_n(x + i, n - i) - peak) & first_lanes(n - i));
        store_n(out + i, power, n - i), sums[0] += power;
    }
    return lane_sum(sums[0] + sums[1]);
}

/* The largest element that is not NaN, or perhaps NaN if there is one; exponentiate finds any that this misses. */
INLINE float largest(const float *x, i64 n) {
    vf peak = splat(-INFINITY);
    i64 i = 0;
    for (; i + LANES <= n; i += LANES) peak = at_least(peak, load(x + i));
    if (i < n) peak = at_least(peak, choose(first_lanes(n - i), load_n(x + i, n - i), peak));
    FOLD(peak, at_least);
    return peak[0];
}

INLINE void scale_row(float *x, i64 n, float factor) {
    for (i64 i = 0; i < n; i += LANES) store_n(x + i, load_n(x + i, n - i) * factor, n - i);
}
