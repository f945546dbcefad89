// Runs one launch of dequantize.cu on the host, thread by thread. Every buffer is allocated at its exact size,
// so that the sanitizers see any stray or misaligned access.
//
// stdin: blocks, threads, pieces, buffers; then each buffer's device address, size and bytes, the slab first.
// stdout: the buffers after the slab.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
static struct {
    unsigned x;
} blockIdx, threadIdx;

template <typename To, typename From>
static To cast_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define __float_as_uint cast_bits<unsigned, float>
#define __uint_as_float cast_bits<float, unsigned>

// What the GPU has instructions for.
static unsigned __byte_perm(unsigned low, unsigned high, unsigned places) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (unsigned)(bytes >> 8 * (places >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

static float from_f16(unsigned half) {
    unsigned magnitude = (half & 0x7fff) << 13;
    unsigned bits = magnitude >= 0x0f800000 ? magnitude | 0x7f800000
                                            : __float_as_uint(__uint_as_float(magnitude) * __uint_as_float(239u << 23));
    return __uint_as_float(bits | (half & 0x8000) << 16);
}

static unsigned to_f16(float x) {
    unsigned magnitude = __float_as_uint(x) & 0x7fffffff;
    // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
    unsigned half = magnitude > 0x7f800000      ? 0x7e00
                    : magnitude >= (143u << 23) ? 0x7c00
                    : magnitude < (113u << 23)  ? __float_as_uint(__uint_as_float(magnitude) + 0.5f) - (126u << 23)
                                                : (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return half | (__float_as_uint(x) >> 16 & 0x8000);
}

#include "dequantize.cu"

static void take(void *into, u64 size) {
    if (fread(into, 1, size, stdin) != size) abort();
}

int main() {
    struct {
        u64 blocks, threads, pieces, buffers;
    } launch;
    struct Buffer {
        u64 address, size;
        u8 *bytes;
    };
    take(&launch, sizeof launch);
    std::vector<Buffer> buffers(launch.buffers);
    for (Buffer &buffer : buffers) {
        take(&buffer, 16);
        take(buffer.bytes = (u8 *)malloc(buffer.size), buffer.size);
    }
    for (Piece *piece = (Piece *)buffers[0].bytes; piece < (Piece *)buffers[0].bytes + launch.pieces; piece++) {
        for (Buffer &buffer : buffers) {
            if (piece->target - buffer.address < buffer.size) {
                piece->target += (u64)buffer.bytes - buffer.address;
                break;
            }
        }
    }
    if (launch.threads != THREADS) abort();
    for (blockIdx.x = 0; blockIdx.x < launch.blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < launch.threads; threadIdx.x++) dequantize(buffers[0].bytes, launch.pieces);
    for (Buffer &buffer : buffers) {
        if (&buffer != &buffers[0]) fwrite(buffer.bytes, 1, buffer.size, stdout);
        free(buffer.bytes);
    }
}
