/* Every kernel, compiled once for each ISA, and that ISA's table. */
#include "functions.h"
#include "halves.h"
#include "tiles.h"
#include "narrow_tiles.h"
#include "staging.h"
#include "interleaved_tiles.h"
#include "byte_tiles.h"
#include "packing.h"
#include "paired_floats.h"
#include "bfloat_products.h"
#include "pools.h"
#include "ring.h"
/* The rest build on those, and on those listed before them. */
#include "attention.h"
#include "depthwise.h"
#include "depthwise_dot.h"
#include "gemm.h"
#include "gemm_grouped.h"
#include "gemm_low_bit.h"
#include "indexed.h"
#include "map.h"
#include "gates.h"
#include "copy.h"
#include "state_products.h"
#include "recurrent.h"
#include "rows.h"
#include "bags.h"
#include "rowwise.h"
#include "windows.h"
#include "winograd.h"
#include "winograd_few.h"

/* The multiplier's own limit: one multiply-add instruction, or multiply and add, after another. */
static double peak(int codes, i64 rounds) {
    enum { CHAINS = 12 };
    static volatile float seed;
    vf sums[CHAINS], a = splat(seed), b = splat(seed);
    UNROLLED_FOR (int i = 0; i < CHAINS; i++) sums[i] = splat(seed);
    for (i64 round = 0; !codes && round < rounds; round++)
        UNROLLED_FOR (int i = 0; i < CHAINS; i++) sums[i] = multiply_add(sums[i], a, b);
    for (i64 round = 0; codes && round < rounds; round++)
        UNROLLED_FOR (int i = 0; i < CHAINS; i++)
#if PAIRED
            sums[i] = (vf)pair_products((vi)sums[i], (vh)sums[(i + CHAINS / 2) % CHAINS], (vh)b);
#elif INTERLEAVED
            sums[i] = (vf)square_products((vi)sums[i], (vi)a, (vi)b);
#else
            sums[i] = (vf)quad_products((vi)sums[i], (vi)a, (vi)b);
#endif
    UNROLLED_FOR (int i = 0; i < CHAINS; i++) seed = 0 * sums[i][0] == 1;
    return 2.0 * (double)rounds * CHAINS * LANES * (!codes ? 1 : PAIRED ? 2 : INTERLEAVED ? 8 : 4);
}

INLINE i64 no_scratch(const void *args) { return 0; }
static i64 staged_row_bytes(i64 depth) { return staged_bytes(depth); }

#define ENTRY_POINTS(name, list, scratch)                                      \
    static void run_##name(const void *args, i64 task, const Worker *worker) { \
        name((const list##_args *)args, task, worker);                         \
    }                                                                          \
    static i64 scratch_of_##name(const void *args) { return scratch((const list##_args *)args); }
#define TABLE_ROW(name, list, scratch) {#name, sizeof(list##_args), run_##name, scratch_of_##name},
KERNELS(ENTRY_POINTS)

#if PAIRED
#define CODES PAIRED_CODES
#elif UNSIGNED_CODES
#define CODES UNSIGNED_DOTS
#else
#define CODES SIGNED_DOTS
#endif
#define DEFINE_ISA(name, spare_adders)                        \
    const Isa xnnpack_like_##name = {#name,                   \
                                     spare_adders,            \
                                     LANES,                   \
                                     PANEL,                   \
                                     TILE_ROWS,               \
                                     CODE_TILE_ROWS,          \
                                     SLICE,                   \
                                     QUERY_RUN,               \
                                     CODES,                   \
                                     !PAIRED && !INTERLEAVED, \
                                     staged_row_bytes,        \
                                     peak,                    \
                                     KERNELS(TABLE_ROW)};
#define EXPAND_AND_DEFINE_ISA(name) DEFINE_ISA(name, 0)
EXPAND_AND_DEFINE_ISA(ISA)
