/* What the operators of plain.fbs share. Their kernels widen a run of elements of any type, work on that, and narrow
 * it again. So each function has one loop for reals and one for integers. */
#pragma once
#include "../operators/operators.h"

enum { RUN = 256 };

SMALL int is_real(i64 type) { return type == TYPE_float64 || is_float((int)type); }

/* A real if its type is a float. Else an integer, which for uint64 has the same bits. */
typedef union {
    double real;
    i64 integer;
    uint64_t bits;
} Number;

typedef float FourFloats __attribute__((vector_size(16), aligned(4)));
typedef int32_t FourInts __attribute__((vector_size(16)));
typedef double TwoDoubles __attribute__((vector_size(16), aligned(8)));

/* elements.h */
static void read_numbers(const void *p, i64 first, i64 stride, i64 type, i64 n, Number *to);
static void write_numbers(void *p, i64 first, i64 type, i64 n, const Number *from);
/* Keys, whose `bits` are in the elements' order, with NaN last and the two zeros equal. */
static void read_keys(const void *p, i64 first, i64 stride, i64 type, i64 n, Number *to);
static const uint64_t NAN_KEY = 0xfff8000000000000;

SMALL void copy_element(void *out, i64 to, const void *x, i64 from, i64 bytes) {
    if (bytes == 4) ((uint32_t *)out)[to] = ((const uint32_t *)x)[from];
    else if (bytes == 8) ((uint64_t *)out)[to] = ((const uint64_t *)x)[from];
    else if (bytes == 2) ((uint16_t *)out)[to] = ((const uint16_t *)x)[from];
    else ((uint8_t *)out)[to] = ((const uint8_t *)x)[from];
}

SMALL int any_of(FourInts mask) {
    typedef i64 Halves __attribute__((vector_size(16)));
    return (((Halves)mask)[0] | ((Halves)mask)[1]) != 0;
}

/* Records a fault, for the call's complaint to describe. */
SMALL void refuse(const Worker *worker, i64 first, i64 second) {
    if (!atomic_exchange(&worker->fault->raised, 1)) worker->fault->index = first, worker->fault->size = second;
}

/* apply.h. For the functions that can fold an axis, on elements of this type. */
static int folds(i64 function, i64 type);
static void combine(i64 function, i64 type, Number *totals, const Number *x, i64 n); /* each with its own */
static Number accumulate(i64 function, i64 type, Number total, Number *x, i64 n); /* leaves running totals in x */
