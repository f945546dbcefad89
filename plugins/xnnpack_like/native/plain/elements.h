/* Reads and writes elements of any type. */
#include "plain.h"

#define C_TYPES(X)             \
    X(float32, float, real)    \
    X(float64, double, real)   \
    X(int8, int8_t, integer)   \
    X(int16, int16_t, integer) \
    X(int32, int32_t, integer) \
    X(int64, i64, integer)     \
    X(uint8, uint8_t, bits)    \
    X(uint16, uint16_t, bits)  \
    X(uint32, uint32_t, bits)  \
    X(uint64, uint64_t, bits)

/* For i below n; in groups of a fixed size if the elements are `dense`, which compilers turn into vector code. */
#define FOR_ELEMENTS(dense, grouped, single)                                                                \
    {                                                                                                       \
        i64 group = 0;                                                                                      \
        for (; (dense) && group + 8 <= n; group += 8) _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) { \
                const i64 i = group + k;                                                                    \
                grouped;                                                                                    \
            }                                                                                               \
        for (i64 i = group; i < n; i++) single;                                                             \
    }

static void read_numbers(const void *restrict p, i64 first, i64 stride, i64 type, i64 n, Number *restrict to) {
#define READ_CASE(name, Type, member)                                          \
    case TYPE_##name:                                                          \
        FOR_ELEMENTS(stride == 1, to[i].member = ((const Type *)p)[first + i], \
                     to[i].member = ((const Type *)p)[first + i * stride])     \
        break;
    switch (type) {
        C_TYPES(READ_CASE)
        case TYPE_bool:
            for (i64 i = 0; i < n; i++) to[i].integer = ((const uint8_t *)p)[first + i * stride] != 0;
            break;
        default:
            for (i64 i = 0; i < n; i++) to[i].real = real_at(p, first + i * stride, type);
    }
}

/* As in kernels/halves.h. */
static uint16_t half_bits(float x, i64 type) {
    union {
        float real;
        uint32_t bits;
    } given = {x}, subnormal = {fabsf(x) + 0.5f};
    const uint32_t size = given.bits & INT32_MAX;
    if (type == TYPE_bfloat16) return (uint16_t)(x == x ? (given.bits + 0x7fff + (size >> 16 & 1)) >> 16 : 0x7fc0);
    const uint32_t finite =
        fabsf(x) < 0x1p-14f ? subnormal.bits & 0xffff : (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    return (uint16_t)((fabsf(x) < 0x1p16f ? finite : x == x ? 0x7c00 : 0x7e00) | (given.bits >> 16 & 0x8000));
}

static void write_numbers(void *restrict p, i64 first, i64 type, i64 n, const Number *restrict from) {
#define WRITE_CASE(name, Type, member)                                                                                \
    case TYPE_##name:                                                                                                 \
        FOR_ELEMENTS(1, ((Type *)p)[first + i] = (Type)from[i].member, ((Type *)p)[first + i] = (Type)from[i].member) \
        break;
    switch (type) {
        C_TYPES(WRITE_CASE)
        case TYPE_bool:
            for (i64 i = 0; i < n; i++) ((uint8_t *)p)[first + i] = from[i].integer != 0;
            break;
        default:
            for (i64 i = 0; i < n; i++) ((uint16_t *)p)[first + i] = half_bits((float)from[i].real, type);
    }
}

static void read_keys(const void *p, i64 first, i64 stride, i64 type, i64 n, Number *to) {
    const uint64_t middle = (uint64_t)1 << 63;
    read_numbers(p, first, stride, type, n, to);
    if (is_real(type))
        for (i64 i = 0; i < n; i++) { /* the middle plus or minus the magnitude, which leaves low zero bits zero */
            const uint64_t sign = (uint64_t)(to[i].integer >> 63), magnitude = to[i].bits & ~middle;
            to[i].bits = to[i].real == to[i].real ? middle + ((magnitude ^ sign) - sign) : NAN_KEY;
        }
    else if (type != TYPE_uint64)
        for (i64 i = 0; i < n; i++) to[i].bits ^= middle;
}
