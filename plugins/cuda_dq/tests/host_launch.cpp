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
static struct { unsigned x; } blockIdx, threadIdx, blockDim;

template <typename To, typename From>
static To cast_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define __float_as_uint cast_bits<unsigned, float>
#define __uint_as_float cast_bits<float, unsigned>

#include "dequantize.cu"

static void take(void *into, u64 size) {
    if (fread(into, 1, size, stdin) != size) abort();
}

int main() {
    struct { u64 blocks, threads, pieces, buffers; } launch;
    struct Buffer { u64 address, size; u8 *bytes; };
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
    blockDim.x = launch.threads;
    for (blockIdx.x = 0; blockIdx.x < launch.blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < launch.threads; threadIdx.x++) dequantize(buffers[0].bytes, launch.pieces);
    for (Buffer &buffer : buffers) {
        if (&buffer != &buffers[0]) fwrite(buffer.bytes, 1, buffer.size, stdout);
        free(buffer.bytes);
    }
}
