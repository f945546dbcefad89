#if defined(__aarch64__)
#if defined(__clang__)
#define TARGET "dotprod"
#else
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#define ISA neon
#define CODE_TILE_ROWS 5
#include "neon.h"

#include "../kernels/all.h"
END_TARGET
#endif
