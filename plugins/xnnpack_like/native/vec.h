/* Vector types, and what is the same on every ISA. A file in isa/ defines VECTOR_BYTES and the tile sizes,
 * includes this, defines the primitives declared below, and then includes kernels/all.h. */
#pragma once
#include <math.h>
#include <string.h>

#include "kernels.h"

#if defined(COMPACT) /* the same code, unspecialized, which sanitizers and emulators compile in seconds */
#define INLINE static inline __attribute__((unused))
#define UNROLLED_FOR for
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED_FOR _Pragma("GCC unroll 36") for
#endif
#if !defined(WIDE_TILE_ROWS) /* of a tile with int16 weights */
#define WIDE_TILE_ROWS CODE_TILE_ROWS
#endif
enum { LANES = VECTOR_BYTES / 4, PANEL = LANES * TILE_VECTORS };

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vq __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vh __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vuh __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vb __attribute__((vector_size(VECTOR_BYTES)));

INLINE vf multiply_add(vf a, vf b, vf c); /* fused if that is faster */
INLINE vf fused(vf a, vf b, vf c); /* always rounded once, as the reference requantizes */
INLINE vf at_least(vf x, vf low); /* a NaN in x passes through */
INLINE vf at_most(vf x, vf high);
INLINE vf square_root(vf x);
INLINE vi nearest(vf x); /* ties to even, for |x| < 2^22 */
INLINE vi pair_products(vi sums, vh a, vh b); /* each lane += its two int16 products */
INLINE vi widen(const void *bytes, int is_signed); /* LANES bytes */
INLINE vh widen_half(const void *bytes, int is_signed); /* 2 * LANES bytes */
INLINE vi widen_words(const void *p); /* LANES unsigned 16-bit numbers */
#if FLOAT16_LOADS
INLINE vf widen_float16(const void *p);
#endif
INLINE void narrow(void *bytes, vi x); /* the low byte of each lane */
/* Sums of four products of 4-bit unsigned weights and int8 codes. A partial sum holds eight such steps. */
INLINE vi small_products(vi partial, vi weights, vi codes);
INLINE vi small_total(vi partial);
#if !PAIRED
INLINE vi quad_products(vi sums, vi codes, vi weights); /* each lane += four products with int8 weights */
#endif
#if INTERLEAVED /* see kernels/interleaved_tiles.h */
INLINE vi square_products(vi sums, vi rows, vi columns); /* lane 2i + j += row i's eight products with column j's */
INLINE vi zip_halves(vi a, vi b, int high); /* the first eight bytes of each, or the second */
#else
#define INTERLEAVED 0
#endif
#if BYTE_TILE_ROWS /* see kernels/byte_tiles.h */
INLINE vh byte_products(vi unsigned_bytes, vi signed_bytes); /* sums of two neighbouring products, saturated */
INLINE vb saturating_add(vb a, vb b);
INLINE vb saturating_sub(vb a, vb b);
INLINE vb swap_middle_bytes(vb x); /* of each lane */
INLINE uint64_t top_bits(vb x); /* one from each byte */
#endif
#if PACKS
/* These three work within each 16 bytes. `high` chooses which half of a and b is interleaved. */
INLINE vi zip_bytes(vi a, vi b, int high);
INLINE vi zip_pairs(vi a, vi b, int high);
INLINE vi pack_bytes(const vi x[4], int16_t zero, int8_t least); /* x + zero as int8, saturated, and at least `least` */
INLINE vi in_order(vi packed); /* x[0]'s bytes first, and so on */
INLINE vb looked_up(const uint8_t table[256], vb x);
#endif

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf clamp(vf x, vf low, vf high) { return at_most(at_least(x, low), high); }
INLINE vf maximum(vf a, vf b) { return choose(b != b, b, at_least(a, b)); }
INLINE vf minimum(vf a, vf b) { return choose(b != b, b, at_most(a, b)); }

typedef float unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
INLINE vf load(const void *p) { return *(const unaligned *)p; }
INLINE vi load_int(const void *p) { return (vi)load(p); }
INLINE void store(void *p, vf x) { *(unaligned *)p = x; }
/* Has a vector variable computed here and held in a register. */
#if defined(TARGET) && defined(__x86_64__)
#define PIN(x) __asm__("" : "+v"(x))
#else
#define PIN(x) (void)0
#endif
/* For a load with several uses, which the compiler would otherwise repeat as an operand of each. */
INLINE vf load_once(const void *p) {
    vf x = load(p);
    PIN(x);
    return x;
}
/* Keeps a walking pointer from being turned into one offset for each use, which would not fit the registers. */
INLINE void *stepped(const void *pointer, i64 bytes) {
    char *next = (char *)((uintptr_t)pointer + (uintptr_t)bytes);
    __asm__("" : "+r"(next));
    return next;
}
INLINE vi splat_word(const void *p) {
    int32_t word;
    memcpy(&word, p, 4);
    return splat_int(word);
}
INLINE vi splat_words(const void *p) { /* two, in turns */
    uint64_t words;
    memcpy(&words, p, 8);
    return (vi)(words + (vq){0});
}

/* Tails touch no byte past their end. Without masks they are out of line, to keep the loops around them small. */
#if MASKED_TAILS
INLINE vf load_tail(const void *p, i64 bytes);
INLINE void store_tail(void *p, vf x, i64 bytes);
INLINE void narrow_tail(void *p, vi x, i64 n);
#else
#define MASKED_TAILS 0
static __attribute__((noinline, unused)) vf load_tail(const void *p, i64 bytes) {
    vf x = {0};
    memcpy(&x, p, (size_t)bytes);
    return x;
}
static __attribute__((noinline, unused)) void store_tail(void *p, vf x, i64 bytes) { memcpy(p, &x, (size_t)bytes); }
#endif

/* These take the first n elements, or a whole vector if n is larger. */
INLINE vf load_n(const float *p, i64 n) { return __builtin_expect(n >= LANES, 1) ? load(p) : load_tail(p, 4 * n); }
INLINE void store_n(float *p, vf x, i64 n) {
    if (__builtin_expect(n >= LANES, 1)) store(p, x);
    else store_tail(p, x, 4 * n);
}
INLINE vi load_bytes(const void *p, i64 n) { return (vi)(n >= VECTOR_BYTES ? load(p) : load_tail(p, n)); }
INLINE void store_bytes(void *p, vi x, i64 n) {
    if (__builtin_expect(n >= VECTOR_BYTES, 1)) store(p, (vf)x);
    else store_tail(p, (vf)x, n);
}
INLINE vi widen_n(const uint8_t *p, int is_signed, i64 n) {
    if (__builtin_expect(n >= LANES, 1)) return widen(p, is_signed);
    const vf tail = load_tail(p, n);
    return widen(&tail, is_signed);
}
INLINE vh widen_half_n(const uint8_t *p, int is_signed, i64 n) {
    if (__builtin_expect(n >= 2 * LANES, 1)) return widen_half(p, is_signed);
    const vf tail = load_tail(p, n);
    return widen_half(&tail, is_signed);
}
INLINE void narrow_n(uint8_t *p, vi x, i64 n) {
    if (__builtin_expect(n >= LANES, 1)) return narrow(p, x);
#if MASKED_TAILS
    narrow_tail(p, x, n);
#else
    vf tail = {0};
    narrow(&tail, x);
    store_tail(p, tail, n);
#endif
}

INLINE vi lane_numbers(void) {
    static const int32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_int(indices);
}
INLINE vi first_lanes(i64 n) { return lane_numbers() < (int32_t)min(n, LANES); }

/* Folds the lanes of x in halves, with `step(a, b)`; the result is in every lane. */
#define SWAP_2(x, d, i) (x)[(i) ^ (d)], (x)[((i) + 1) ^ (d)]
#define SWAP_4(x, d, i) SWAP_2(x, d, i), SWAP_2(x, d, (i) + 2)
#if VECTOR_BYTES == 16
#define SWAPPED(x, d) ((__typeof__(x)){SWAP_4(x, d, 0)})
#elif VECTOR_BYTES == 32
#define SWAPPED(x, d) ((__typeof__(x)){SWAP_4(x, d, 0), SWAP_4(x, d, 4)})
#else
#define SWAPPED(x, d) ((__typeof__(x)){SWAP_4(x, d, 0), SWAP_4(x, d, 4), SWAP_4(x, d, 8), SWAP_4(x, d, 12)})
#endif
#define FOLD(x, step)                                      \
    do {                                                   \
        if (LANES > 8) x = step(x, SWAPPED(x, 8 % LANES)); \
        if (LANES > 4) x = step(x, SWAPPED(x, 4 % LANES)); \
        x = step(x, SWAPPED(x, 2));                        \
        x = step(x, SWAPPED(x, 1));                        \
    } while (0)
#define PLUS(a, b) ((a) + (b))
INLINE float lane_sum(vf x) {
    FOLD(x, PLUS);
    return x[0];
}
INLINE int32_t lane_sum_int(vi x) {
    FOLD(x, PLUS);
    return x[0];
}

#define ZIP_2(i) i, LANES + i, i + 1, LANES + i + 1
#define ZIP_4(i) ZIP_2(i), ZIP_2(i + 2)
#if VECTOR_BYTES == 16
#define ZIP(i) ZIP_2(i)
#elif VECTOR_BYTES == 32
#define ZIP(i) ZIP_4(i)
#else
#define ZIP(i) ZIP_4(i), ZIP_4(i + 4)
#endif
#if defined(__clang__)
#define SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif
/* Half of a's lanes and of b's, from lane i on, in turns. */
#define ZIPPED(a, b, i) SHUFFLED(a, b, ZIP(i))

#define EVERY_OTHER_4(i) i, i + 2, i + 4, i + 6
#if VECTOR_BYTES == 16
#define EVERY_OTHER(i) EVERY_OTHER_4(i)
#elif VECTOR_BYTES == 32
#define EVERY_OTHER(i) EVERY_OTHER_4(i), EVERY_OTHER_4(i + 8)
#else
#define EVERY_OTHER(i) EVERY_OTHER_4(i), EVERY_OTHER_4(i + 8), EVERY_OTHER_4(i + 16), EVERY_OTHER_4(i + 24)
#endif
/* The sums of neighbouring lanes: a's, and then b's. */
#define PAIR_SUMS(a, b) (SHUFFLED(a, b, EVERY_OTHER(0)) + SHUFFLED(a, b, EVERY_OTHER(1)))

/* Folds each of LANES vectors with `step(a, b)`, and leaves x[i]'s result in lane i of x[0]. That may be done in two
 * stages: first on each `count` vectors that lie LANES / count apart, and then on their results. */
#define FOLD_EACH(x, count, step)                              \
    UNROLLED_FOR (int half = (count) / 2; half > 0; half /= 2) \
        UNROLLED_FOR (int at = 0; at < half; at++)             \
    x[at] = step(ZIPPED(x[at], x[at + half], 0), ZIPPED(x[at], x[at + half], LANES / 2))
INLINE vi larger(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }

/* A square of LANES by LANES words. */
INLINE void transpose(vi x[LANES]) {
    UNROLLED_FOR (int size = 1; size < LANES; size *= 2) {
        vi y[LANES];
        UNROLLED_FOR (int i = 0; i < LANES / 2; i++)
            y[2 * i] = ZIPPED(x[i], x[i + LANES / 2], 0), y[2 * i + 1] = ZIPPED(x[i], x[i + LANES / 2], LANES / 2);
        UNROLLED_FOR (int i = 0; i < LANES; i++) x[i] = y[i];
    }
}
