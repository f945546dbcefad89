/* Elementwise float functions, good to a few ulp or 3e-7 absolute. NaN and infinities behave as in libm. */

INLINE vf magnitude(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf with_sign(vf size, vf sign) { return (vf)((vi)size | ((vi)sign & INT32_MIN)); }

/* A long chain of dependent steps leaves the multiplier idle. So some functions take several vectors, in place,
 * and do each step for all of them. The simplest have registers for the larger number. */
enum { CHAINED = VECTOR_BYTES == 32 ? 3 : 4, MOST_CHAINED = VECTOR_BYTES == 32 ? 4 : 8 };
#define EACH_CHAIN(v) UNROLLED_FOR (int v = 0; v < count; v++)

/* c[0] + c[1] x + ... */
#define POLYNOMIALS(p, x, ...) \
    polynomials(p, x, count, (const float[]){__VA_ARGS__}, sizeof(const float[]){__VA_ARGS__} / sizeof(float))
INLINE void polynomials(vf *p, const vf *x, const int count, const float *c, const int terms) {
    EACH_CHAIN (v) p[v] = splat(c[terms - 1]);
    UNROLLED_FOR (int i = terms - 2; i >= 0; i--)
        EACH_CHAIN (v) p[v] = multiply_add(p[v], x[v], splat(c[i]));
}

/* e^r - 1 for |r| <= ln(2) / 2, by Taylor's series; the first term left out is under 1.3e-7 of e^r. */
INLINE void small_expm1s(vf *r, const int count) {
    vf p[MOST_CHAINED];
    POLYNOMIALS(p, r, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720);
    EACH_CHAIN (v) r[v] = multiply_add(p[v], r[v] * r[v], r[v]);
}

/* For x <= 0. Gives 0 below about -87.7, where the exponent's bits become zeros. */
INLINE void exps_of_negatives(vf *x, const int count) {
    vf powers[MOST_CHAINED];
    EACH_CHAIN (v) x[v] = at_least(x[v], splat(-88));
    EACH_CHAIN (v) powers[v] = multiply_add(x[v], splat(1.44269504f), splat(0x1.8p23f + 127));
    EACH_CHAIN (v) {
        const vf n = powers[v] - (0x1.8p23f + 127);
        x[v] = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x[v]));
        powers[v] = (vf)((vu)powers[v] << 23);
    }
    small_expm1s(x, count);
    EACH_CHAIN (v) x[v] = multiply_add(x[v], powers[v], powers[v]);
}

INLINE vf small_expm1(vf r) { return small_expm1s(&r, 1), r; }
INLINE vf exp_of_negative(vf x) { return exps_of_negatives(&x, 1), x; }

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

#if FLOAT_TABLES
/* The normal distribution's tail, by a polynomial around each multiple of 0.4, which meets it at Chebyshev's points.
 * A row has one power's coefficients. The last piece, from 5.8 on, is zero. */
INLINE void gelus(vf *x, const int count) {
    static const float PIECES[6][16] = {
        {5.e-1f, 3.4457827e-1f, 2.1185541e-1f, 1.1506967e-1f, 5.479929e-2f, 2.275013e-2f, 8.197535e-3f, 2.5551303e-3f,
         6.871383e-4f, 1.5910891e-4f, 3.1671407e-5f, 5.412604e-6f, 7.93345e-7f, 9.9648005e-8f, 1.0718263e-8f},
        {-1.5957691e-1f, -1.4730805e-1f, -1.1587662e-1f, -7.7674426e-2f, -4.4368334e-2f, -2.1596387e-2f, -8.957812e-3f,
         -3.1661806e-3f, -9.5363526e-4f, -2.447608e-4f, -5.3532112e-5f, -9.976999e-6f, -1.584523e-6f, -2.1444228e-7f,
         -2.4730657e-8f},
        {-7.1891e-8f, 1.1784252e-2f, 1.8539844e-2f, 1.8641736e-2f, 1.4198009e-2f, 8.638748e-3f, 4.299851e-3f,
         1.7730702e-3f, 6.1030017e-4f, 1.762043e-4f, 4.2813757e-5f, 8.775413e-6f, 1.519926e-6f, 2.2274968e-7f,
         2.7649754e-8f},
        {4.2559667e-3f, 3.299666e-3f, 1.1124415e-3f, -9.11332e-4f, -1.845699e-3f, -1.7277176e-3f, -1.1370608e-3f,
         -5.775206e-4f, -2.3497721e-4f, -7.806081e-5f, -2.1411368e-5f, -4.884022e-6f, -9.3103404e-7f, -1.4884621e-7f,
         -2.0009274e-8f},
        {-2.017651e-6f, -4.4204845e-4f, -5.78964e-4f, -3.8641942e-4f, -8.481314e-5f, 1.1311543e-4f, 1.571499e-4f,
         1.1432665e-4f, 5.919892e-5f, 2.3653452e-5f, 7.5501493e-6f, 1.9613408e-6f, 4.193547e-7f, 7.43488e-8f,
         1.0987422e-8f},
        {-9.9414996e-5f, -6.454694e-5f, 1.0361877e-5f, 5.8586043e-5f, 5.4706677e-5f, 2.3107525e-5f, -2.9216749e-6f,
         -1.1671452e-5f, -9.427576e-6f, -4.883275e-6f, -1.8771468e-6f, -5.644887e-7f, -1.3629243e-7f, -2.6822892e-8f,
         -4.3448365e-9f}};
    EACH_CHAIN (v) {
        const vf steps = at_most(magnitude(x[v]) * 2.5f, splat(15)), shifted = steps + 0x1.8p23f;
        const vf rest = steps - (shifted - 0x1.8p23f);
        vf tail = entries_at(PIECES[5], (vi)shifted);
        UNROLLED_FOR (int power = 4; power >= 0; power--)
            tail = multiply_add(tail, rest, entries_at(PIECES[power], (vi)shifted));
        x[v] *= choose(x[v] < 0, tail, 1 - tail);
    }
}
#else
/* The normal distribution's tail is 2^e, which needs no division. Both polynomials are minimax fits: that of e is
 * weighted by the result's size, and falls for ever; that of 2^r is for |r| <= 1/2. */
INLINE void gelus(vf *x, const int count) {
    vf e[CHAINED], r[CHAINED], shifted[CHAINED];
    EACH_CHAIN (v) r[v] = magnitude(x[v]);
    POLYNOMIALS(e, r, -1, -1.15110669f, -0.459190748f, -0.0525615442f, 7.17365894e-3f, -2.31913082e-4f, -1.42993831e-4f,
                2.95627664e-5f, -1.96076115e-6f);
    EACH_CHAIN (v) e[v] = at_least(e[v], splat(-127)), shifted[v] = e[v] + (0x1.8p23f + 127);
    EACH_CHAIN (v) r[v] = e[v] - (shifted[v] - (0x1.8p23f + 127));
    POLYNOMIALS(e, r, 1, 0.693146978f, 0.24022242f, 0.0555073376f, 9.67151798e-3f, 1.32647423e-3f);
    EACH_CHAIN (v) {
        const vf tail = e[v] * (vf)((vu)shifted[v] << 23);
        x[v] *= choose(x[v] < 0, tail, 1 - tail);
    }
}
#endif

INLINE vf gelu(vf x) { return gelus(&x, 1), x; }

INLINE vf round_even(vf x) {
    const vf size = magnitude(x);
    return choose(size < 0x1p23f, with_sign(size + 0x1p23f - 0x1p23f, x), x);
}

INLINE vf round_down(vf x) {
    const vf near = round_even(x);
    return choose(near > x, near - 1, near);
}

#define LANE_BY_LANE(name, call)                           \
    INLINE vf name(vf x) {                                 \
        for (int i = 0; i < LANES; i++) x[i] = call(x[i]); \
        return x;                                          \
    }
LANE_BY_LANE(logarithm, logf)
LANE_BY_LANE(logarithm_past_one, log1pf)
LANE_BY_LANE(sine, sinf)
LANE_BY_LANE(cosine, cosf)

#define UNARY_MEANINGS(X)                                                                          \
    X(copy, x)                                                                                     \
    X(clamp, clamp(x, alpha, beta))                                                                \
    X(sigmoid, sigmoid(x))                                                                         \
    X(silu, (x * sigmoid(x)))                                                                      \
    X(hardsigmoid, clamp(x + 3, splat(0), splat(6)) * (1.0f / 6))                                  \
    X(hardswish, (x * (clamp(x + 3, splat(0), splat(6)) * (1.0f / 6))))                            \
    X(gelu, gelu(x))                                                                               \
    X(gelu_tanh, (x * sigmoid(x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f))))) \
    X(tanh, hyperbolic_tangent(x))                                                                 \
    X(erf, error_function(x))                                                                      \
    X(exp, exponential(x))                                                                         \
    X(log, logarithm(x))                                                                           \
    X(sqrt, square_root(x))                                                                        \
    X(rsqrt, 1 / square_root(x))                                                                   \
    X(reciprocal, 1 / x)                                                                           \
    X(sin, sine(x))                                                                                \
    X(cos, cosine(x))                                                                              \
    X(floor, round_down(x))                                                                        \
    X(ceil, -round_down(-x))                                                                       \
    X(round, round_even(x))                                                                        \
    X(trunc, with_sign(round_down(magnitude(x)), x))                                               \
    X(abs, magnitude(x))                                                                           \
    X(neg, -x)                                                                                     \
    X(leaky_relu, choose(x > 0, x, x * alpha))                                                     \
    X(expm1, expm1_of(x))                                                                          \
    X(log1p, logarithm_past_one(x))                                                                \
    X(elu, choose(x > 0, x * beta, expm1_of(x * gamma) * (alpha * beta)))

/* Returns how many it did. */
INLINE i64 leading_gelus(const float *in, float *out, i64 n) {
    enum { count = CHAINED };
    i64 i = 0;
    for (vf x[count]; i + count * LANES <= n; i += count * LANES) {
        EACH_CHAIN (v) x[v] = load(in + i + v * LANES);
        gelus(x, count);
        EACH_CHAIN (v) store(out + i + v * LANES, x[v]);
    }
    return i;
}

/* out[i] = op(in[i]) for i < n, in rows that are `stride` apart; the two may be the same. */
static void unary_rows(i64 op, const float *in, float *out, i64 n, i64 rows, i64 stride, const float parameters[3]) {
    const vf alpha = splat(parameters[0]), beta = splat(parameters[1]), gamma = splat(parameters[2]);
#define UNARY_CASE(name, meaning)                                                      \
    case OP_##name:                                                                    \
        for (i64 i = 0; rows > 0; rows--, in += stride, out += stride, i = 0) {        \
            if (OP_##name == OP_gelu) i = leading_gelus(in, out, n);                   \
            for (; i + 2 * LANES <= n; i += 2 * LANES) { /* two chains hide latency */ \
                vf x = load(in + i), next = load(in + i + LANES);                      \
                const vf y = meaning;                                                  \
                x = next, next = meaning;                                              \
                store(out + i, y), store(out + i + LANES, next);                       \
            }                                                                          \
            for (; i < n; i += LANES) {                                                \
                const vf x = load_n(in + i, n - i);                                    \
                store_n(out + i, meaning, n - i);                                      \
            }                                                                          \
        }                                                                              \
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

/* Does so many vectors at a time, from element i on, while they fit. Returns where it stopped. */
INLINE i64 exponentiate_chains(const float *x, float *out, i64 i, i64 n, float peak, vf sums[2], const int count) {
    for (vf powers[MOST_CHAINED]; i + count * LANES <= n; i += count * LANES) {
        EACH_CHAIN (v) powers[v] = load(x + i + v * LANES) - peak;
        exps_of_negatives(powers, count);
        EACH_CHAIN (v) store(out + i + v * LANES, powers[v]), sums[v % 2] += powers[v];
    }
    return i;
}

/* out[i] = exp(x[i] - peak). Returns their sum. */
INLINE float exponentiate(const float *x, float *out, i64 n, float peak) {
    vf sums[2] = {{0}, {0}};
    i64 i = exponentiate_chains(x, out, 0, n, peak, sums, MOST_CHAINED);
    i = exponentiate_chains(x, out, i, n, peak, sums, MOST_CHAINED / 2);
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
