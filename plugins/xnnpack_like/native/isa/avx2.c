#if defined(__x86_64__)
#define ISA avx2
#define EXTENSIONS ""
#define CODE_TILE_ROWS 4
#define BYTE_TILE_ROWS 4
#define PAIRED 1
#include "avx2.h"

#define X86(name) _mm256_##name
INLINE uint64_t top_bits(vb x) { return (uint32_t)_mm256_movemask_epi8((raw)x); }
#include "without_vnni.h"

#include "../kernels/all.h"
END_TARGET
#endif
