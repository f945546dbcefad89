/* Copies between strided views. */

/* Planes to pixels, for the few channels of an image. Fixed counts let the compiler use its shuffles. */
#define DEFINE_INTERLEAVE(name, type, PLANES)                                                       \
    static void name(type *restrict to, const type *restrict from, i64 plane, i64 n) {              \
        for (; n >= 64; n -= 64, from += 64, to += 64 * PLANES)                                     \
            for (int r = 0; r < 64; r++)                                                            \
                UNROLLED_FOR (int i = 0; i < PLANES; i++) to[r * PLANES + i] = from[i * plane + r]; \
        for (i64 r = 0; r < n; r++)                                                                 \
            UNROLLED_FOR (int i = 0; i < PLANES; i++) to[r * PLANES + i] = from[i * plane + r];     \
    }
DEFINE_INTERLEAVE(interleave_bytes, uint8_t, 3)
DEFINE_INTERLEAVE(interleave_words, uint32_t, 3)

/* n <= LANES rows of `size` words or bytes, from a source that is dense across the rows. */
INLINE void transpose_rows(char *to, i64 to_row, const char *from, i64 from_step, i64 n, i64 size, const int item) {
    for (i64 i = 0; i < size; i += LANES, from += LANES * from_step * item, to += LANES * item) {
        vi x[LANES];
        UNROLLED_FOR (int k = 0; k < LANES; k++) {
            const void *p = from + min(k, size - i - 1) * from_step * item;
            x[k] = item == 1 ? widen_n(p, 0, n) : (vi)load_n(p, n);
        }
        transpose(x);
        for (i64 r = 0; r < n; r++) {
            if (item == 1) narrow_n((uint8_t *)to + r * to_row, x[r], size - i);
            else store_n((float *)to + r * to_row, (vf)x[r], size - i);
        }
    }
}

/* Here the last axis is a row of its own, done whole, and `block` and `count` are in rows. Rows go several
 * at a time, so that a transposition uses the whole of each cache line that it touches. */
static void copy(const copy_args *c, i64 task, const Worker *worker) {
    if (c->x == c->out) return; /* state that is updated in place */
    const i64 outer = c->rank - 1;
    const i64 size = c->shape[outer], from_step = c->x_strides[outer], to_step = c->out_strides[outer];
    const i64 bytes = size * c->item_bytes, last = outer - 1, from_row = c->x_strides[last],
              to_row = c->out_strides[last];
    const int interleaves = size == 3 && from_row == 1 && to_row == 3 && to_step == 1;
    const int transposes = from_row == 1 && to_step == 1 && from_step != 1 &&
                           (c->item_bytes == 1 || c->item_bytes == 4) && 2 * min(size, c->shape[last]) > LANES;
    i64 done = task * c->block;
    const i64 end = min(done + c->block, c->count);
    Cursor at = cursor_at(done, c->shape, outer);
    for (i64 n; done < end; done += n, advance(&at, n, c->shape, outer)) {
        n = min(min(interleaves  ? c->block
                    : transposes ? LANES
                    : size < 16  ? 256
                                 : 16,
                    end - done),
                c->shape[last] - at.index[last]);
        const char *from = (const char *)c->x + offset_of(&at, c->x_strides, outer) * c->item_bytes;
        char *to = (char *)c->out + offset_of(&at, c->out_strides, outer) * c->item_bytes;
#define COPY_ITEMS(type)            \
    for (i64 i = 0; i < size; i++)  \
        for (i64 r = 0; r < n; r++) \
    ((type *)to)[r * to_row + i * to_step] = ((const type *)from)[r * from_row + i * from_step]
        if (MASKED_TAILS && from_step == 1 && to_step == 1 && bytes <= VECTOR_BYTES)
            for (i64 r = 0; r < n; r++)
                store_bytes(to + r * to_row * c->item_bytes, load_bytes(from + r * from_row * c->item_bytes, bytes),
                            bytes);
        else if (from_step == 1 && to_step == 1)
            for (i64 r = 0; r < n; r++)
                memcpy(to + r * to_row * c->item_bytes, from + r * from_row * c->item_bytes, (size_t)bytes);
        else if (interleaves && c->item_bytes == 1)
            interleave_bytes((uint8_t *)to, (const uint8_t *)from, from_step, n);
        else if (interleaves && c->item_bytes == 4)
            interleave_words((uint32_t *)to, (const uint32_t *)from, from_step, n);
        else if (transposes && c->item_bytes == 1) transpose_rows(to, to_row, from, from_step, n, size, 1);
        else if (transposes) transpose_rows(to, to_row, from, from_step, n, size, 4);
        else if (c->item_bytes == 1) COPY_ITEMS(uint8_t);
        else if (c->item_bytes == 2) COPY_ITEMS(uint16_t);
        else if (c->item_bytes == 4) COPY_ITEMS(uint32_t);
        else COPY_ITEMS(uint64_t);
    }
}
