#if defined(__x86_64__) || defined(EMULATE_AVX512)
#define ISA avx512bw
#define EXTENSIONS ""
#define CODE_TILE_ROWS 4
#define BYTE_TILE_ROWS 4
#define PAIRED 1
#include "avx512.h"

#define X86(name) _mm512_##name
INLINE uint64_t top_bits(vb x) { return _mm512_movepi8_mask((raw)x); }
#include "without_vnni.h"

#include "../kernels/all.h"
END_TARGET
#endif
