/* Kernels that follow indices along the middle axis of [outer, size, inner]. Indices are int64, and are checked. */

/* `inner` counts bytes. */
static void take(const indexed_args *t, i64 task, const Worker *worker) {
    FOR_BLOCK (i, t, t->outer * t->count) {
        const i64 outer = t->outer == 1 ? 0 : i / t->count;
        const i64 index = checked(((const i64 *)t->indices)[i - outer * t->count], t->size, t->wraps, worker);
        if (index < 0) return;
        char *to = (char *)t->out + i * t->inner;
        const char *from = (const char *)t->x + (outer * t->size + index) * t->inner;
        if (t->inner == 4) memcpy(to, from, 4);
        else memcpy(to, from, (size_t)t->inner);
    }
}

/* `inner` counts bytes. Every index is checked before anything is written, and the last of equal ones wins. */
static void put(const indexed_args *t, i64 task, const Worker *worker) {
    const i64 *indices = t->indices;
    for (i64 i = 0; i < t->count; i++)
        if (checked(indices[i], t->size, t->wraps, worker) < 0) return;
    FOR_BLOCK (outer, t, t->outer)
        for (i64 i = 0, index; i < t->count && (index = checked(indices[i], t->size, t->wraps, worker)) >= 0; i++)
            memcpy((char *)t->out + (outer * t->size + index) * t->inner,
                   (const char *)t->x + (outer * t->count + i) * t->inner, (size_t)t->inner);
}

/* out[o, j] = sum over taps of scale[j, tap] * x[o, indices[j, tap]]. The planner made these indices; -1 is no tap. */
static void blend(const indexed_args *t, i64 task, const Worker *worker) {
    FOR_BLOCK (i, t, t->outer * t->count) {
        const i64 *indices = (const i64 *)t->indices + i % t->count * t->taps;
        const float *weights = (const float *)t->scale + i % t->count * t->taps,
                    *x = (const float *)t->x + i / t->count * t->size * t->inner;
        float *out = (float *)t->out + i * t->inner;
        i64 c = 0;
#define BLEND(type, width, read, write)                                  \
    for (; c + width <= t->inner; c += width) {                          \
        type sum = {0};                                                  \
        for (i64 tap = 0; tap < t->taps && indices[tap] >= 0; tap++)     \
            sum += read(x + indices[tap] * t->inner + c) * weights[tap]; \
        write;                                                           \
    }
        BLEND(vf, LANES, load, store(out + c, sum))
        BLEND(float, 1, *, out[c] = sum)
    }
}

/* An 8-bit function of an 8-bit code. */
static void lookup(const table_args *t, i64 task, const Worker *worker) {
    const uint8_t *restrict x = t->x, *restrict table = t->table;
    uint8_t *restrict out = t->out;
    const i64 end = min((task + 1) * t->block, t->count);
    i64 i = task * t->block;
#if PACKS
    for (; i + VECTOR_BYTES <= end; i += VECTOR_BYTES) store(out + i, (vf)looked_up(table, (vb)load(x + i)));
#endif
    _Pragma("GCC unroll 8") for (; i < end; i++) out[i] = table[x[i]];
}
