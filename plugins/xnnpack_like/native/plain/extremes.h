/* Finds the largest or the smallest of float32 numbers, four at a time, for argmax and top-k. */
#pragma once
#include "plain.h"

SMALL FourFloats four_at(const float *x) { return *(const FourFloats *)x; }
SMALL float better_of(float a, float b, const int largest) { return (largest ? a > b : a < b) ? a : b; }

SMALL FourFloats better_four(FourFloats a, FourFloats b, const int largest) {
#ifdef __SSE__ /* which every x86-64 has; compilers do not find these in the lines below */
    return largest ? __builtin_ia32_maxps(a, b) : __builtin_ia32_minps(a, b);
#else
    const FourInts first = largest ? a > b : a < b;
    return (FourFloats)(((FourInts)a & first) | ((FourInts)b & ~first));
#endif
}

/* The best of n numbers, or NaN if one is. */
SMALL float best_of(const float *x, i64 n, const int largest) {
    float best = x[0];
    int unordered = 0;
    if (n < 16) {
        for (i64 i = 0; i < n; i++) best = better_of(best, x[i], largest), unordered |= x[i] != x[i];
        return unordered ? NAN : best;
    }
    FourFloats all = four_at(x);
    FourInts nans = {0};
    for (i64 done = 0; done < n; done += 16) {
        const float *some = x + min(done, n - 16); /* the last group overlaps the one before */
        const FourFloats a = four_at(some), b = four_at(some + 4), c = four_at(some + 8), d = four_at(some + 12);
        nans |= ((a != a) | (b != b)) | ((c != c) | (d != d));
        all = better_four(all, better_four(better_four(a, b, largest), better_four(c, d, largest), largest), largest);
    }
    best = better_of(better_of(all[0], all[1], largest), better_of(all[2], all[3], largest), largest);
    return any_of(nans) ? NAN : best;
}

/* A bit for each of up to 32 numbers, found with no branch on them. */
SMALL uint32_t equal_bits(const float *x, int n, float wanted) {
    typedef uint32_t Words __attribute__((vector_size(16)));
    Words found = {0}, bits = {1, 2, 4, 8};
    int i = 0;
    for (; i + 4 <= n; i += 4, bits <<= 4) found |= bits & (Words)(four_at(x + i) == wanted);
    uint32_t all = found[0] | found[1] | found[2] | found[3];
    for (; i < n; i++) all |= (uint32_t)(x[i] == wanted) << i;
    return all;
}

/* The position of the first NaN, or else of the first best. Only the winning part of the row is read twice. */
SMALL i64 extreme_in_row(const float *x, i64 n, const int largest) {
    enum { PART = 128 };
    float best = x[0];
    i64 at = 0;
    for (i64 first = 0; first < n; first += PART) {
        const float own = best_of(x + first, min(PART, n - first), largest);
        if (own != own) {
            while (first < n - 1 && x[first] == x[first]) first++;
            return first;
        }
        if (largest ? own > best : own < best) best = own, at = first;
    }
    for (; at < n; at += 32) {
        const uint32_t matches = equal_bits(x + at, (int)min(n - at, 32), best);
        if (matches) return at + __builtin_ctz(matches);
    }
    return 0;
}

/* Here the last NaN wins. */
static i64 extreme_in_window(const float *x, i64 count, i64 step, int largest) {
    const float sign = largest ? 1 : -1;
    i64 at = 0;
    for (i64 i = 1; i < count; i++) {
        const float next = sign * x[i * step];
        at ^= (at ^ i) & -(i64)((next > sign * x[at * step]) | (next != next));
    }
    return at;
}

/* For each column of `count` rows that lie `step` apart, the row of its best. */
static void extremes_in_columns(const float *x, i64 count, i64 step, int largest, int last_nan, i64 vectors,
                                FourInts *found) {
    const float sign = largest ? 1 : -1;
    FourFloats best[RUN / 4];
    for (i64 i = 0; i < vectors; i++) best[i] = sign * four_at(x + 4 * i), found[i] = (FourInts){0};
    for (int32_t row = 1; row < count; row++)
        for (i64 i = 0; i < vectors; i++) {
            const FourFloats next = sign * four_at(x + row * step + 4 * i);
            const FourInts wins = (next > best[i]) | ((next != next) & ((best[i] == best[i]) | -last_nan));
            best[i] = (FourFloats)(((FourInts)next & wins) | ((FourInts)best[i] & ~wins));
            found[i] = (row & wins) | (found[i] & ~wins);
        }
}

enum { SKIPPED_GROUP = 32 };

SMALL int may_beat(const float *x, float bar, const int largest) {
    FourInts within = {-1, -1, -1, -1};
    _Pragma("GCC unroll 8") for (int i = 0; i < SKIPPED_GROUP; i += 4) within &=
        largest ? four_at(x + i) <= bar : four_at(x + i) >= bar;
    return any_of(~within);
}

/* The start of the first group from x[first] on that may hold NaN, or a number better than `bar`. */
static i64 skip_worse(const float *x, i64 first, i64 end, float bar, i64 largest) {
    while (first + SKIPPED_GROUP <= end && !(largest ? may_beat(x + first, bar, 1) : may_beat(x + first, bar, 0)))
        first += SKIPPED_GROUP;
    return first;
}
