/* Every kernel, compiled once for each ISA, and that ISA's table. */
#include "functions.h"
#include "tiles.h"
#include "staging.h"
#include "byte_tiles.h"
#include "pools.h"
#include "ring.h"
/* The rest build on those, and on those listed before them. */
#include "attention.h"
#include "depthwise.h"
#include "depthwise_dot.h"
#include "gemm.h"
#include "gemm_low_bit.h"
#include "indexed.h"
#include "map.h"
#include "copy.h"
#include "packing.h"
#include "rows.h"
#include "winograd.h"

/* The multiplier's own limit: one multiply-add instruction, or multiply and add, after another. */
static double peak(int codes, i64 rounds) {
    enum { CHAINS = 12 };
    static volatile float seed;
    vf sums[CHAINS], a = splat(seed), b = splat(seed);
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(seed);
    for (i64 round = 0; !codes && round < rounds; round++)
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = multiply_add(sums[i], a, b);
    for (i64 round = 0; codes && round < rounds; round++)
        UNROLL for (int i = 0; i < CHAINS; i++)
#if PAIRED
            sums[i] = (vf)pair_products((vi)sums[i], (vh)sums[(i + CHAINS / 2) % CHAINS], (vh)b);
#else
            sums[i] = (vf)quad_products((vi)sums[i], (vi)a, (vi)b);
#endif
    UNROLL for (int i = 0; i < CHAINS; i++) seed = 0 * sums[i][0] == 1;
    return 2.0 * (double)rounds * CHAINS * LANES * (!codes ? 1 : PAIRED ? 2 : 4);
}

#define ENTRY_POINT(name, list)                                                \
    static void run_##name(const void *args, i64 task, const Worker *worker) { \
        name((const list##_args *)args, task, worker);                         \
    }
#define TABLE_ROW(name, list) run_##name,
KERNELS(ENTRY_POINT)
static const Kernel kernels[] = {KERNELS(TABLE_ROW)};

#if PAIRED
#define CODES "paired"
#elif UNSIGNED_CODES
#define CODES "unsigned"
#else
#define CODES "signed"
#endif
#define DEFINE_ISA(name) const Isa isa_##name = {#name, LANES, PANEL, TILE_ROWS, CODE_TILE_ROWS, CODES, kernels, peak};
#define EXPAND_AND_DEFINE_ISA(name) DEFINE_ISA(name)
EXPAND_AND_DEFINE_ISA(ISA)
