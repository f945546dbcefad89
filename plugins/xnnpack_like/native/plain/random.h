/* The core's op `random`: Philox4x32-10, each of whose blocks depends only on its counter. */
#include "plain.h"

typedef struct {
    void *out, *generator;
    i64 type, count, block;
} random_args;

SMALL void philox(uint64_t key, uint64_t block, uint64_t stream, uint32_t *words) {
    uint32_t a = (uint32_t)block, b = (uint32_t)(block >> 32), c = (uint32_t)stream, d = (uint32_t)(stream >> 32);
    uint32_t low = (uint32_t)key, high = (uint32_t)(key >> 32);
    _Pragma("GCC unroll 10") for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
        const uint64_t first = a * (uint64_t)0xD2511F53, second = c * (uint64_t)0xCD9E8D57;
        a = (uint32_t)(second >> 32) ^ b ^ low, b = (uint32_t)second;
        c = (uint32_t)(first >> 32) ^ d ^ high, d = (uint32_t)first;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

/* A task's elements start on a whole block. */
static void draw_numbers(const random_args *r, i64 task, const Worker *worker) {
    const uint64_t seed = ((const uint64_t *)r->generator)[0], draws = ((const uint64_t *)r->generator)[1];
    const i64 each = r->type == TYPE_float32 ? 4 : 2, end = min((task + 1) * r->block, r->count);
    for (i64 first = task * r->block, block = first / each; first < end; first += each, block++) {
        uint32_t words[4];
        philox(seed, (uint64_t)block, draws, words);
        for (i64 i = 0; i < min(each, end - first); i++) {
            const uint64_t wide = each == 2 ? (uint64_t)words[2 * i + 1] << 32 | words[2 * i] : 0;
            if (r->type == TYPE_float32) ((float *)r->out)[first + i] = (float)(words[i] >> 8) * 0x1p-24f;
            else if (r->type == TYPE_float64) ((double *)r->out)[first + i] = (double)(i64)(wide >> 11) * 0x1p-53;
            else ((i64 *)r->out)[first + i] = (i64)(wide >> 1);
        }
    }
}
PLAIN_KERNEL(draw_numbers, random_args);

static void draw(Builder *b, const Operator *op) {
    const View generator = index_operand(b, 0), out = fresh(b, op->outputs[0]->type, result_type(b, 0), NATURAL);
    require(b, out.type == TYPE_float32 || out.type == TYPE_float64 || out.type == TYPE_int64, "its type is wrong");
    require_sizes(b, count_of(generator) == 2, "the generator is not a seed and a count");
    Call *call = begin(b, &draw_numbers_kernel);
    random_args *r = (random_args *)&call->args;
    *r = (random_args){.type = out.type, .count = count_of(out)};
    bind(b, call, &r->out, out), bind(b, call, &r->generator, generator);
    add_split(b, call, &r->block, r->count, 8, 4);
    give(b, 0, out);
}

static const OperatorKind Random_kind = {1, 1, 1, 1, NULL, draw};
