#include "built.h"
#if WITH_I8MM
#if defined(__clang__)
#define TARGET "dotprod,i8mm"
#else
#define TARGET "arch=armv8.2-a+dotprod+i8mm"
#endif
#define ISA i8mm
#define CODE_TILE_ROWS 6
#define WIDE_TILE_ROWS 5
#define INTERLEAVED 1
#include "neon.h"

INLINE vi square_products(vi sums, vi rows, vi columns) {
    return vmmlaq_s32(sums, (int8x16_t)rows, (int8x16_t)columns);
}
INLINE vi zip_halves(vi a, vi b, int high) {
    const int64x2_t x = (int64x2_t)a, y = (int64x2_t)b;
    return (vi)(high ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}

#include "../kernels/all.h"
END_TARGET
#endif
