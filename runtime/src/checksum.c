/* XXH3, 64 bits, with seed 0, for the lengths that a file has: 0, or more than 16. */
#include "model.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

/* The algorithm's key and primes. */
static const uint64_t KEY[24] = {0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
                                 0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
                                 0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
                                 0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
                                 0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
                                 0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
static const uint64_t SMALL_PRIMES[3] = {0x9e3779b1, 0x85ebca77, 0xc2b2ae3d};
static const uint64_t PRIMES[5] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9, 0x85ebca77c2b2ae63,
                                   0x27d4eb2f165667c5};
enum { STRIPE = 64, STRIPES_IN_BLOCK = 16 };

static uint64_t word_at(const void *bytes, size_t at) {
    uint64_t word;
    memcpy(&word, (const char *)bytes + at, 8);
    return word;
}

/* The two halves of the 128-bit product of two keyed words, xored. */
static uint64_t fold(const void *bytes, size_t at, size_t key_at) {
    const uint64_t a = word_at(bytes, at) ^ word_at(KEY, key_at), b = word_at(bytes, at + 8) ^ word_at(KEY, key_at + 8);
    const uint64_t a0 = (uint32_t)a, a1 = a >> 32, b0 = (uint32_t)b, b1 = b >> 32;
    const uint64_t middle = (a0 * b0 >> 32) + (uint32_t)(a1 * b0) + a0 * b1;
    return a * b ^ (a1 * b1 + (a1 * b0 >> 32) + (middle >> 32));
}

static uint64_t avalanche(uint64_t hash) {
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    return hash ^ hash >> 32;
}

/* The key moves on by a word for each stripe. Opening a file spends most of its time here. */
static void add_stripes(uint64_t *restrict sums, const uint8_t *restrict data, size_t stripes, size_t key_at) {
    const char *key = (const char *)KEY + key_at;
#if defined(__SSE2__)
    __m128i held[4];
    memcpy(held, sums, sizeof held);
    for (; stripes--; data += STRIPE, key += 8) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            const __m128i words = _mm_loadu_si128((const __m128i *)data + i);
            const __m128i keyed = _mm_xor_si128(words, _mm_loadu_si128((const __m128i *)key + i));
            const __m128i products = _mm_mul_epu32(keyed, _mm_srli_epi64(keyed, 32));
            held[i] = _mm_add_epi64(held[i], _mm_add_epi64(products, _mm_shuffle_epi32(words, 0x4e)));
        }
    }
    memcpy(sums, held, sizeof held);
#else
    for (; stripes--; data += STRIPE, key += 8)
        for (size_t i = 0; i < 8; i++) {
            const uint64_t keyed = word_at(data, 8 * i) ^ word_at(key, 8 * i);
            sums[i] += (uint32_t)keyed * (keyed >> 32) + word_at(data, 8 * (i ^ 1));
        }
#endif
}

static uint64_t of_long(const uint8_t *data, size_t bytes) {
    uint64_t sums[8] = {SMALL_PRIMES[2], PRIMES[0],       PRIMES[1], PRIMES[2],
                        PRIMES[3],       SMALL_PRIMES[1], PRIMES[4], SMALL_PRIMES[0]};
    const uint8_t *last = data + bytes - STRIPE;
    size_t stripes = (bytes - 1) / STRIPE;
    for (; stripes >= STRIPES_IN_BLOCK; stripes -= STRIPES_IN_BLOCK, data += STRIPES_IN_BLOCK * STRIPE) {
        add_stripes(sums, data, STRIPES_IN_BLOCK, 0);
        for (int i = 0; i < 8; i++) sums[i] = (sums[i] ^ sums[i] >> 47 ^ KEY[16 + i]) * SMALL_PRIMES[0];
    }
    add_stripes(sums, data, stripes, 0);
    add_stripes(sums, last, 1, sizeof KEY - STRIPE - 7);
    uint64_t hash = bytes * PRIMES[0];
    for (size_t i = 0; i < 4; i++) hash += fold(sums, 16 * i, 11 + 16 * i);
    return avalanche(hash);
}

uint64_t dlg_checksum(const uint8_t *data, size_t bytes) {
    uint64_t hash = bytes * PRIMES[0];
    if (!bytes) return 0x2d06800538d394c2;
    if (bytes > 240) return of_long(data, bytes);
    if (bytes <= 128) {
        for (size_t i = 0; 32 * i < bytes; i++)
            hash += fold(data, 16 * i, 32 * i) + fold(data, bytes - 16 * (i + 1), 32 * i + 16);
        return avalanche(hash);
    }
    for (size_t i = 0; i < 8; i++) hash += fold(data, 16 * i, 16 * i);
    hash = avalanche(hash);
    for (size_t i = 8; i < bytes / 16; i++) hash += fold(data, 16 * i, 16 * (i - 8) + 3);
    return avalanche(hash + fold(data, bytes - 16, 119));
}
