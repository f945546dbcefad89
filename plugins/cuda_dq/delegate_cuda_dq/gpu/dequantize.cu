// Dequantizes a slab: a table of pieces, then the bytes that they refer to. slabs.py writes it.
//
// A thread turns groups of 8 codes into 16-byte stores, and neighbouring threads take neighbouring groups. It issues
// the loads of all its groups before it uses any, since bandwidth comes from the loads that are in flight.
// There are no barriers, shuffles or headers, so that the tests can run this very file on the host, where they supply
// the conversions. Compile it with --fmad=false.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Numbered as in delegate_cuda_dq/transfer.fbs.
enum Element { FLOAT32, FLOAT16, BFLOAT16 };
enum Codes { ROWS_8_F32, ROWS_8_F16, ROWS_4, ROWS_2, INT8, UINT8, INT16, UINT16, INT32 };

constexpr u32 THREADS = 256, GROUP = 8, GROUPS_PER_THREAD = 4, BLOCK_GROUPS = THREADS * GROUPS_PER_THREAD;

// Part of one tensor. The slab and its offsets are 16-byte aligned, and so is `target`.
struct alignas(16) Piece {
    u32 first_block, codes, element;
    u32 groups; // how many go the fast way: none, unless it, `run_groups` and `channels` are under 2^30
    u64 source; // offset in the slab
    u64 target; // address
    u64 count; // of elements
    u64 run; // how many elements in a row share a scale
    u64 run_inverse; // for `divide`, of `run_groups`
    u64 phase; // integer codes only: how far into its run the piece's first element is,
    u64 parameters; // the offset of the (scale, zero point) float pairs,
    u32 channels; // their number,
    u32 first_channel; // which of them the first element has,
    u64 channels_inverse; // and, for `divide`, the inverse of their number
    u32 run_groups; // run / GROUP
};

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T lane[N];
};

// n / d in two multiplications, given inverse = (2^64 - 1) / d. It is exact for any d, and n, under 2^32 - 1.
__device__ inline u32 divide(u32 n, u64 inverse) {
    const u64 next = n + 1;
    return (next * (u32)(inverse >> 32) + (next * (u32)inverse >> 32)) >> 32;
}

#ifdef __CUDA_ARCH__
__device__ inline float from_f16(u32 half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)half));
    return x;
}

__device__ inline u32 to_f16(float x) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
#endif

// Two 16-bit floats in a word, rounded with ties to even.
template <Element ELEMENT>
__device__ inline u32 pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    if (ELEMENT == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    auto narrow = [](float x) -> u32 {
        const u32 bits = __float_as_uint(x);
        return ELEMENT == FLOAT16 ? to_f16(x) : x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
#endif
}

// So that the compiler knows the address to be in global memory, and may put loads ahead of stores to it.
template <typename T>
__device__ inline T *target_of(const Piece &piece) {
#ifdef __CUDA_ARCH__
    return (T *)__cvta_global_to_generic(piece.target);
#else
    return (T *)piece.target;
#endif
}

template <Element ELEMENT>
__device__ inline Vector<u32, 4> pack_group(const float *x) {
    constexpr auto two = pack<ELEMENT>;
    return {{two(x[0], x[1]), two(x[2], x[3]), two(x[4], x[5]), two(x[6], x[7])}};
}

__device__ inline void store_group(const Piece &piece, u32 group, const float *x) {
    if (piece.element == FLOAT32) {
        Vector<float, 4> *halves = target_of<Vector<float, 4>>(piece) + 2 * (u64)group;
        halves[0] = {{x[0], x[1], x[2], x[3]}};
        halves[1] = {{x[4], x[5], x[6], x[7]}};
    } else {
        target_of<Vector<u32, 4>>(piece)[group] =
            piece.element == FLOAT16 ? pack_group<FLOAT16>(x) : pack_group<BFLOAT16>(x);
    }
}

// SIZE little-endian bytes, read in words of type Word.
template <typename Word, int SIZE>
__device__ inline u64 load(const u8 *p) {
    u64 bits = 0;
#pragma unroll
    for (int i = 0; i < SIZE / (int)sizeof(Word); i++) bits |= (u64)((const Word *)p)[i] << (8 * sizeof(Word) * i);
    return bits;
}

// A source of codes has `fetch`, which only loads a group; `value`, which only computes; and `one`, the slow way.

// `Word` is the widest type that rows are aligned for, when 8 divides their length.
template <int BITS, int TRAILER_BYTES, typename Word>
struct Rows {
    static constexpr u32 IN_FLIGHT = GROUPS_PER_THREAD;
    struct Group {
        u64 codes, trailer;
    };

    __device__ static Group fetch(const Piece &piece, const u8 *slab, u32 group) {
        const u32 row = divide(group, piece.run_inverse);
        const u8 *after_trailers = slab + piece.source + (u64)row * TRAILER_BYTES;
        return {load<Word, BITS>(after_trailers + (u64)group * BITS),
                load<Word, TRAILER_BYTES>(after_trailers + (u64)((row + 1) * piece.run_groups) * BITS)};
    }

    __device__ static float value(Group group, int place) {
        const u32 low = group.trailer, word = group.codes >> place * BITS / 32 * 32;
        const float scale = TRAILER_BYTES == 8 ? __uint_as_float(low) : from_f16(low & 0xffff);
        const float bias = TRAILER_BYTES == 8 ? __uint_as_float(group.trailer >> 32) : from_f16(low >> 16);
        // The bits of 2^23 + code: GPUs add several times faster than they convert integers.
        const u32 bits = BITS == 8 ? __byte_perm(0x4b000000, word, 0x3004 + place % 4)
                                   : 0x4b000000 | (word >> place * BITS % 32 & ((1 << BITS) - 1));
        return fmaf(__uint_as_float(bits) - 8388608.0f, scale, bias);
    }

    __device__ static float one(const Piece &piece, const u8 *slab, u64 index) {
        constexpr int PER_BYTE = 8 / BITS;
        const u64 row = index / piece.run;
        const u8 *after_trailers = slab + piece.source + row * TRAILER_BYTES;
        const u64 trailer = load<u8, TRAILER_BYTES>(after_trailers + (row + 1) * (piece.run / PER_BYTE));
        return value({(u64)after_trailers[index / PER_BYTE] >> index % PER_BYTE * BITS, trailer}, 0);
    }
};

template <typename Code>
struct Integers {
    // Wide codes keep as many bytes in flight with fewer groups, and more would take registers from every format.
    static constexpr u32 IN_FLIGHT = GROUPS_PER_THREAD / sizeof(Code);
    typedef Vector<float, 2> Pair;
    struct Group {
        Vector<Code, GROUP> codes;
        Pair pair;
    };

    __device__ static Group fetch(const Piece &piece, const u8 *slab, u32 group) {
        const u32 runs = piece.first_channel + divide(group + (u32)(piece.phase / GROUP), piece.run_inverse);
        const u32 channel = runs - divide(runs, piece.channels_inverse) * piece.channels;
        return {((const Vector<Code, GROUP> *)(slab + piece.source))[group],
                ((const Pair *)(slab + piece.parameters))[channel]};
    }

    __device__ static float scaled(Code code, Pair pair) { return ((float)code - pair.lane[1]) * pair.lane[0]; }

    __device__ static float value(const Group &group, int place) { return scaled(group.codes.lane[place], group.pair); }

    __device__ static float one(const Piece &piece, const u8 *slab, u64 index) {
        const u64 channel = (piece.first_channel + (piece.phase + index) / piece.run) % piece.channels;
        return scaled(((const Code *)(slab + piece.source))[index], ((const Pair *)(slab + piece.parameters))[channel]);
    }
};

template <typename Source>
__device__ inline void decode_groups(const Piece &piece, const u8 *slab, u32 first) {
#pragma unroll 1
    for (u32 done = 0; done < GROUPS_PER_THREAD; done += Source::IN_FLIGHT, first += Source::IN_FLIGHT * THREADS) {
        // Past the end, a turn does the last group again. With no branch, nothing can come between the loads.
        u32 groups[Source::IN_FLIGHT];
        typename Source::Group fetched[Source::IN_FLIGHT];
#pragma unroll
        for (u32 turn = 0; turn < Source::IN_FLIGHT; turn++) {
            groups[turn] = first + turn * THREADS < piece.groups ? first + turn * THREADS : piece.groups - 1;
            fetched[turn] = Source::fetch(piece, slab, groups[turn]);
        }
#pragma unroll
        for (u32 turn = 0; turn < Source::IN_FLIGHT; turn++) {
            float values[GROUP];
#pragma unroll
            for (int i = 0; i < GROUP; i++) values[i] = Source::value(fetched[turn], i);
            store_group(piece, groups[turn], values);
        }
    }
}

template <typename Source>
__device__ inline void decode(const Piece &piece, const u8 *slab) {
    const u64 first_group = (u64)(blockIdx.x - piece.first_block) * BLOCK_GROUPS;
    if (first_group + threadIdx.x < piece.groups) decode_groups<Source>(piece, slab, first_group + threadIdx.x);
    // Elements that fill no group, or whose group would have two scales.
    const u64 end = (first_group + BLOCK_GROUPS) * GROUP;
    u64 index = (piece.groups > first_group ? piece.groups : first_group) * GROUP + threadIdx.x;
#pragma unroll 1
    for (; index < end && index < piece.count; index += THREADS) {
        const float x = Source::one(piece, slab, index);
        if (piece.element == FLOAT32) target_of<float>(piece)[index] = x;
        else target_of<u16>(piece)[index] = piece.element == FLOAT16 ? pack<FLOAT16>(x, 0) : pack<BFLOAT16>(x, 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const u8 *__restrict__ slab, u64 piece_count) {
    const Piece *pieces = (const Piece *)slab;
    u32 low = 0, high = piece_count;
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (pieces[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Piece piece = pieces[low];
    switch (piece.codes) {
        case ROWS_8_F32: return decode<Rows<8, 8, u64>>(piece, slab);
        case ROWS_8_F16: return decode<Rows<8, 4, u32>>(piece, slab);
        case ROWS_4: return decode<Rows<4, 4, u32>>(piece, slab);
        case ROWS_2: return decode<Rows<2, 4, u16>>(piece, slab);
        case INT8: return decode<Integers<signed char>>(piece, slab);
        case UINT8: return decode<Integers<u8>>(piece, slab);
        case INT16: return decode<Integers<short>>(piece, slab);
        case UINT16: return decode<Integers<u16>>(piece, slab);
        case INT32: return decode<Integers<int>>(piece, slab);
    }
}
