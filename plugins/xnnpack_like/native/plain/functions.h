/* What each function means, in terms of its operands a, b and c and its parameters p. These follow numpy. */
#pragma once
#include "plain.h"

double lgamma_r(double x, int *sign); /* lgamma writes a global */
static double log_gamma(double x) { return lgamma_r(x, &(int){0}); }
static double mantissa_of(double x) { return frexp(x, &(int){0}); }

static double exponent_of(double x) {
    int exponent = 0;
    if (isfinite(x)) frexp(x, &exponent);
    return exponent;
}

/* Winitzki's approximation is within 0.4%, and each of Halley's steps triples the digits. */
static double inverse_erf(double y) {
    const double size = fabs(y), a = 0.147, log_rest = log1p(-size) + log1p(size), t = 2 / (M_PI * a) + log_rest / 2;
    if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
    double x = size < 0.01 ? size / M_2_SQRTPI : sqrt(sqrt(t * t - log_rest / a) - t);
    for (int step = 0; step < 3; step++) {
        const double miss = size < 0.5 ? erf(x) - size : 1 - size - erfc(x);
        x -= miss / (M_2_SQRTPI * exp(-x * x) + x * miss);
    }
    return copysign(x, y);
}

SMALL double larger(double a, double b) { return a > b || a != a ? a : b; }
SMALL double smaller(double a, double b) { return a < b || a != a ? a : b; }
SMALL double relu6(double a) { return smaller(larger(a, 0), 6); }
static double log_add_exp(double a, double b) { return a == b ? a + M_LN2 : larger(a, b) + log1p(exp(-fabs(a - b))); }

static double real_remainder(double a, double b) {
    const double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static double real_floor_divide(double a, double b) {
    if (b == 0) return a / b;
    const double rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return quotient == 0 ? copysign(0, a / b) : floor(quotient) + (quotient - floor(quotient) > 0.5);
}

/* `u` says that the bits are a uint64's. */
SMALL int below(i64 a, i64 b, int u) { return u ? (uint64_t)a < (uint64_t)b : a < b; }
SMALL uint64_t magnitude_of(i64 a, int u) { return (uint64_t)(below(a, 0, u) ? -a : a); }
SMALL i64 quotient_of(i64 a, i64 b, int u) { return u ? (i64)((uint64_t)a / (uint64_t)b) : b == -1 ? -a : a / b; }

static i64 floor_quotient(i64 a, i64 b, int u) {
    const i64 quotient = quotient_of(a, b, u);
    return quotient - (!u && quotient * b != a && (a < 0) != (b < 0));
}

static i64 integer_power(i64 a, i64 b, int u) {
    if (below(b, 0, u)) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
    i64 result = 1;
    for (uint64_t left = (uint64_t)b; left; left >>= 1, a *= a) result *= left & 1 ? a : 1;
    return result;
}

static i64 common_divisor(uint64_t a, uint64_t b) {
    for (uint64_t rest; b; a = b, b = rest) rest = a % b;
    return (i64)a;
}

SMALL i64 shifted_right(i64 a, i64 b, int u) {
    return (uint64_t)b > 63 ? -below(a, 0, u) : u ? (i64)((uint64_t)a >> b) : a >> b;
}

#define REAL_FOLDS(X)         \
    X(add, a + b)             \
    X(mul, (a * b))           \
    X(maximum, larger(a, b))  \
    X(minimum, smaller(a, b)) \
    X(logaddexp, log_add_exp(a, b))
#define INTEGER_FOLDS(X)               \
    X(add, a + b)                      \
    X(mul, (a * b))                    \
    X(maximum, below(a, b, u) ? b : a) \
    X(minimum, below(a, b, u) ? a : b) \
    X(and, (a & b))                    \
    X(or, a | b)

#define REAL_FUNCTIONS(X)                                                         \
    X(abs, fabs(a))                                                               \
    X(neg, -a)                                                                    \
    X(clamp, smaller(larger(a, p[0]), p[1]))                                      \
    X(leaky_relu, a > 0 ? a : a * p[0])                                           \
    X(elu, a > 0 ? a * p[1] : expm1(a * p[2]) * (p[0] * p[1]))                    \
    X(sigmoid, 1 / (1 + exp(-a)))                                                 \
    X(silu, a * (1 / (1 + exp(-a))))                                              \
    X(hardsigmoid, relu6(a + 3) / 6)                                              \
    X(hardswish, (a * relu6(a + 3) / 6))                                          \
    X(gelu, a * 0.5 * (1 + erf(a * M_SQRT1_2)))                                   \
    X(gelu_tanh, a * 0.5 * (1 + tanh(sqrt(M_2_PI) * (a + 0.044715 * a * a * a)))) \
    X(erf, erf(a))                                                                \
    X(erfc, erfc(a))                                                              \
    X(erfinv, inverse_erf(a))                                                     \
    X(lgamma, log_gamma(a))                                                       \
    X(exp, exp(a))                                                                \
    X(exp2, exp2(a))                                                              \
    X(expm1, expm1(a))                                                            \
    X(log, log(a))                                                                \
    X(log2, log2(a))                                                              \
    X(log10, log10(a))                                                            \
    X(log1p, log1p(a))                                                            \
    X(sqrt, sqrt(a))                                                              \
    X(rsqrt, 1 / sqrt(a))                                                         \
    X(reciprocal, 1 / a)                                                          \
    X(sin, sin(a))                                                                \
    X(cos, cos(a))                                                                \
    X(tan, tan(a))                                                                \
    X(asin, asin(a))                                                              \
    X(acos, acos(a))                                                              \
    X(atan, atan(a))                                                              \
    X(sinh, sinh(a))                                                              \
    X(cosh, cosh(a))                                                              \
    X(tanh, tanh(a))                                                              \
    X(asinh, asinh(a))                                                            \
    X(acosh, acosh(a))                                                            \
    X(atanh, atanh(a))                                                            \
    X(floor, floor(a))                                                            \
    X(ceil, ceil(a))                                                              \
    X(round, rint(a))                                                             \
    X(trunc, trunc(a))                                                            \
    X(mantissa, mantissa_of(a))                                                   \
    X(exponent, exponent_of(a))                                                   \
    X(sub, a - b)                                                                 \
    X(div, a / b)                                                                 \
    X(pow, pow(a, b))                                                             \
    X(floor_divide, real_floor_divide(a, b))                                      \
    X(remainder, real_remainder(a, b))                                            \
    X(fmod, fmod(a, b))                                                           \
    X(atan2, atan2(a, b))                                                         \
    X(hypot, hypot(a, b))                                                         \
    X(copysign, copysign(a, b))                                                   \
    X(eq, a == b)                                                                 \
    X(ne, a != b)                                                                 \
    X(lt, a < b)                                                                  \
    X(le, a <= b)                                                                 \
    X(gt, a > b)                                                                  \
    X(ge, a >= b)                                                                 \
    X(fma, type == TYPE_float64 ? fma(a, b, c) : fmaf((float)a, (float)b, (float)c))

#define INTEGER_FUNCTIONS(X)                                       \
    X(abs, (i64)magnitude_of(a, u))                                \
    X(neg, -a)                                                     \
    X(not, type == TYPE_bool ? !a : ~a)                            \
    X(sub, a - b)                                                  \
    X(pow, integer_power(a, b, u))                                 \
    X(floor_divide, floor_quotient(a, b, u))                       \
    X(trunc_divide, quotient_of(a, b, u))                          \
    X(remainder, a - floor_quotient(a, b, u) * b)                  \
    X(fmod, a - quotient_of(a, b, u) * b)                          \
    X(shift_left, (uint64_t)b > 63 ? 0 : (i64)((uint64_t)a << b))  \
    X(shift_right, shifted_right(a, b, u))                         \
    X(gcd, common_divisor(magnitude_of(a, u), magnitude_of(b, u))) \
    X(xor, a ^ b)                                                  \
    X(eq, a == b)                                                  \
    X(ne, a != b)                                                  \
    X(lt, below(a, b, u))                                          \
    X(le, !below(b, a, u))                                         \
    X(gt, below(b, a, u))                                          \
    X(ge, !below(a, b, u))
