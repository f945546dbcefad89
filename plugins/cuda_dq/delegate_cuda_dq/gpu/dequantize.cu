// Dequantizes a slab: a table of pieces, then the bytes that they refer to. slabs.py writes it.
//
// A thread turns groups of 8 codes into 16-byte stores, and neighbouring threads take neighbouring groups.
// There are no barriers, shuffles, headers or conversion instructions, so that the tests can run this very
// file on the host. Compile it with --fmad=false.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Numbered as in schema/transfer.fbs.
enum Element { FLOAT32, FLOAT16, BFLOAT16 };
enum Codes { ROWS_8_F32, ROWS_8_F16, ROWS_4, ROWS_2, INT8, UINT8, INT16, UINT16, INT32 };

constexpr int GROUP = 8, GROUPS_PER_THREAD = 4;

// Part of one tensor. The slab and its offsets are 16-byte aligned, and so is `target`.
struct Piece {
    u64 first_block;
    u64 codes, element;
    u64 source;      // offset in the slab
    u64 target;      // address
    u64 count;       // of elements
    u64 run;         // how many elements in a row share a scale
    u64 first;       // integer codes only: the index in its tensor of this piece's first element,
    u64 parameters;  // the offset of the (scale, zero point) float pairs,
    u64 channels;    // and their number
};

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T lane[N];
};

__device__ inline float from_f16(u32 half) {
    u32 magnitude = (half & 0x7fff) << 13;
    u32 bits = magnitude >= 0x0f800000 ? magnitude | 0x7f800000
                                       : __float_as_uint(__uint_as_float(magnitude) * __uint_as_float(239u << 23));
    return __uint_as_float(bits | (half & 0x8000) << 16);
}

__device__ inline u32 to_f16(float x) {
    u32 magnitude = __float_as_uint(x) & 0x7fffffff;
    // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
    u32 half = magnitude > 0x7f800000      ? 0x7e00
               : magnitude >= (143u << 23) ? 0x7c00
               : magnitude < (113u << 23)  ? __float_as_uint(__uint_as_float(magnitude) + 0.5f) - (126u << 23)
                                           : (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    return half | (__float_as_uint(x) >> 16 & 0x8000);
}

__device__ inline u32 to_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ inline void store_one(const Piece &piece, u64 index, float x) {
    if (piece.element == FLOAT32) ((float *)piece.target)[index] = x;
    else ((u16 *)piece.target)[index] = (u16)(piece.element == FLOAT16 ? to_f16(x) : to_bf16(x));
}

__device__ inline void store_group(const Piece &piece, u64 group, const float *x) {
    if (piece.element == FLOAT32) {
        ((Vector<float, 4> *)piece.target)[2 * group] = {{x[0], x[1], x[2], x[3]}};
        ((Vector<float, 4> *)piece.target)[2 * group + 1] = {{x[4], x[5], x[6], x[7]}};
        return;
    }
    Vector<u32, 4> words;
    if (piece.element == FLOAT16) {
#pragma unroll
        for (int i = 0; i < 4; i++) words.lane[i] = to_f16(x[2 * i]) | to_f16(x[2 * i + 1]) << 16;
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++) words.lane[i] = to_bf16(x[2 * i]) | to_bf16(x[2 * i + 1]) << 16;
    }
    ((Vector<u32, 4> *)piece.target)[group] = words;
}

// SIZE little-endian bytes, read in words of type Word.
template <typename Word, int SIZE>
__device__ inline u64 load(const u8 *p) {
    u64 bits = 0;
#pragma unroll
    for (int i = 0; i < SIZE / (int)sizeof(Word); i++) bits |= (u64)((const Word *)p)[i] << (8 * sizeof(Word) * i);
    return bits;
}

// `Word` is the widest type that rows are aligned for, when 8 divides their length.
template <int BITS, int TRAILER_BYTES, typename Word>
struct Rows {
    __device__ static bool has_groups(const Piece &piece) { return piece.run % GROUP == 0; }

    __device__ static const u8 *row(const Piece &piece, const u8 *slab, u64 index) {
        return slab + piece.source + index * (piece.run / (8 / BITS) + TRAILER_BYTES);
    }

    __device__ static float value(u64 codes, int place, u64 trailer) {
        float scale = TRAILER_BYTES == 8 ? __uint_as_float((u32)trailer) : from_f16((u32)trailer & 0xffff);
        float bias = TRAILER_BYTES == 8 ? __uint_as_float((u32)(trailer >> 32)) : from_f16((u32)trailer >> 16);
        // 2^23 + code, less 2^23: GPUs add several times faster than they convert.
        float code = __uint_as_float(0x4b000000 | ((u32)(codes >> place * BITS) & ((1 << BITS) - 1))) - 8388608.0f;
        return fmaf(code, scale, bias);
    }

    __device__ static float one(const Piece &piece, const u8 *slab, u64 index) {
        const u8 *start = row(piece, slab, index / piece.run);
        u64 column = index % piece.run, trailer = load<u8, TRAILER_BYTES>(start + piece.run / (8 / BITS));
        return value(start[column / (8 / BITS)], column % (8 / BITS), trailer);
    }

    __device__ static void group(const Piece &piece, const u8 *slab, u64 index, float *values) {
        const u8 *start = row(piece, slab, index / piece.run);
        u64 codes = load<Word, BITS>(start + index % piece.run / (8 / BITS));
        u64 trailer = load<Word, TRAILER_BYTES>(start + piece.run / (8 / BITS));
#pragma unroll
        for (int i = 0; i < GROUP; i++) values[i] = value(codes, i, trailer);
    }
};

template <typename Code>
struct Integers {
    typedef Vector<float, 2> Pair;

    __device__ static bool has_groups(const Piece &piece) { return piece.channels == 1 || piece.run % GROUP == 0; }

    __device__ static Pair parameters(const Piece &piece, const u8 *slab, u64 index) {
        u64 channel = piece.channels == 1 ? 0 : (piece.first + index) / piece.run % piece.channels;
        return ((const Pair *)(slab + piece.parameters))[channel];
    }

    __device__ static float value(Code code, Pair pair) { return ((float)code - pair.lane[1]) * pair.lane[0]; }

    __device__ static float one(const Piece &piece, const u8 *slab, u64 index) {
        return value(((const Code *)(slab + piece.source))[index], parameters(piece, slab, index));
    }

    __device__ static void group(const Piece &piece, const u8 *slab, u64 index, float *values) {
        Vector<Code, GROUP> codes = ((const Vector<Code, GROUP> *)(slab + piece.source))[index / GROUP];
        Pair pair = parameters(piece, slab, index);
#pragma unroll
        for (int i = 0; i < GROUP; i++) values[i] = value(codes.lane[i], pair);
    }
};

// Decodes this thread's groups into `values`, and returns how many groups the piece has. Elements that fill no
// group, or whose group would have two scales, are decoded and stored here, one at a time.
template <typename Source>
__device__ inline u64 decode(const Piece &piece, const u8 *slab, u64 first_group, float (*values)[GROUP]) {
    const u64 groups = Source::has_groups(piece) ? piece.count / GROUP : 0;
#pragma unroll
    for (int turn = 0; turn < GROUPS_PER_THREAD; turn++) {
        u64 group = first_group + turn * blockDim.x + threadIdx.x;
        if (group < groups) Source::group(piece, slab, group * GROUP, values[turn]);
    }
    const u64 end = (first_group + GROUPS_PER_THREAD * blockDim.x) * GROUP;
    u64 index = (groups > first_group ? groups : first_group) * GROUP + threadIdx.x;
#pragma unroll 1
    for (; index < end && index < piece.count; index += blockDim.x)
        store_one(piece, index, Source::one(piece, slab, index));
    return groups;
}

extern "C" __global__ void __launch_bounds__(256) dequantize(const u8 *__restrict__ slab, u64 piece_count) {
    const Piece *pieces = (const Piece *)slab;
    u64 low = 0, high = piece_count;
    while (high - low > 1) {
        u64 middle = (low + high) / 2;
        if (pieces[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Piece piece = pieces[low];
    const u64 first_group = (blockIdx.x - piece.first_block) * blockDim.x * GROUPS_PER_THREAD;
    // A thread loads all its groups before it stores any, so that the loads can be in flight together.
    float values[GROUPS_PER_THREAD][GROUP];
    u64 groups = 0;
    switch (piece.codes) {
        case ROWS_8_F32: groups = decode<Rows<8, 8, u64>>(piece, slab, first_group, values); break;
        case ROWS_8_F16: groups = decode<Rows<8, 4, u32>>(piece, slab, first_group, values); break;
        case ROWS_4: groups = decode<Rows<4, 4, u32>>(piece, slab, first_group, values); break;
        case ROWS_2: groups = decode<Rows<2, 4, u16>>(piece, slab, first_group, values); break;
        case INT8: groups = decode<Integers<signed char>>(piece, slab, first_group, values); break;
        case UINT8: groups = decode<Integers<u8>>(piece, slab, first_group, values); break;
        case INT16: groups = decode<Integers<short>>(piece, slab, first_group, values); break;
        case UINT16: groups = decode<Integers<u16>>(piece, slab, first_group, values); break;
        case INT32: groups = decode<Integers<int>>(piece, slab, first_group, values); break;
    }
#pragma unroll
    for (int turn = 0; turn < GROUPS_PER_THREAD; turn++) {
        u64 group = first_group + turn * blockDim.x + threadIdx.x;
        if (group < groups) store_group(piece, group, values[turn]);
    }
}
