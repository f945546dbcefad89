/* The rowwise codec. Rows lie back to back with no alignment; a packed row is codes, scale, bias.
 * Every ISA gives the same bits, but for the payload of a NaN. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the packed formats are little-endian"
#endif

/* Numbered as in delegate_cuda_dq/transfer.fbs. */
enum element { F32, F16, BF16, ELEMENTS };
enum layout { ROWS_8_F32, ROWS_8_F16, ROWS_4, ROWS_2, LAYOUTS };

#define INLINE static inline __attribute__((always_inline))
#define QUIET_NAN 0x7fc00000u
#define INFINITY_BITS 0x7f800000u
#define RANGE_EPSILON 1e-8f /* FBGEMM's, on the CPU */

INLINE unsigned code_bits(enum layout layout) { return layout == ROWS_2 ? 2 : layout == ROWS_4 ? 4 : 8; }
INLINE size_t code_bytes(enum layout layout, size_t columns) { return columns / (8 / code_bits(layout)); }
INLINE size_t row_bytes(enum layout layout, size_t columns) {
    return code_bytes(layout, columns) + (layout == ROWS_8_F32 ? 8 : 4);
}
INLINE size_t element_bytes(enum element element) { return element == F32 ? 4 : 2; }

typedef void kernel(const uint8_t *in, uint8_t *out, size_t rows, size_t columns);
struct codec {
    kernel *quantize[LAYOUTS][ELEMENTS], *dequantize[LAYOUTS][ELEMENTS];
};

/* Specializes a file's quantize() and dequantize() for each layout and element. */
#define EACH_ELEMENT(X, layout) \
    X(layout, F32)              \
    X(layout, F16)              \
    X(layout, BF16)
#define EACH_FORMAT(X)          \
    EACH_ELEMENT(X, ROWS_8_F32) \
    EACH_ELEMENT(X, ROWS_8_F16) \
    EACH_ELEMENT(X, ROWS_4)     \
    EACH_ELEMENT(X, ROWS_2)
#define SPECIALIZE(name, layout, element)                                                                          \
    TARGET static void name##_##layout##_##element(const uint8_t *in, uint8_t *out, size_t rows, size_t columns) { \
        name(layout, element, in, out, rows, columns);                                                             \
    }
#define KERNELS(layout, element) SPECIALIZE(quantize, layout, element) SPECIALIZE(dequantize, layout, element)
#define ENTRIES(layout, element)                                \
    .quantize[layout][element] = quantize_##layout##_##element, \
    .dequantize[layout][element] = dequantize_##layout##_##element,
#define DEFINE_CODEC(name) EACH_FORMAT(KERNELS) const struct codec name = {EACH_FORMAT(ENTRIES)}

extern const struct codec portable_codec;
#ifdef __x86_64__
extern const struct codec avx2_codec;
#endif
