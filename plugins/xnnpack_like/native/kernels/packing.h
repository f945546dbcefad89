/* Kernels that run once, at load. A task packs one panel of one batch, from weights that are
 * [batch][column][channel][tap]. `flip` is 128 for unsigned codes.
 *
 * They work on a vector of columns at a time, whose words they first transpose into the scratch. */

INLINE i64 pack_bytes_scratch(const pack_args *p) { return round_up(p->channels * p->taps, VECTOR_BYTES) * LANES; }
INLINE i64 pack_floats_scratch(const pack_args *p) { return round_up(4 * p->channels * p->taps, VECTOR_BYTES) * LANES; }

/* For vector j of the task's panel: word k of each column goes to words[k]. Returns which lanes are columns. */
static vi transpose_columns(const pack_args *p, i64 task, i64 j, i64 item, vi *words) {
    const i64 panels = blocks(p->columns, PANEL), first = task % panels * PANEL + j * LANES;
    const i64 count = p->columns - first, bytes = p->channels * p->taps * item;
    for (i64 k = 0; k < bytes; k += VECTOR_BYTES, words += LANES) {
        const char *from = (const char *)p->x + (task / panels * p->columns + first) * bytes + k;
        vi x[LANES];
        UNROLLED_FOR (int i = 0; i < LANES; i++) x[i] = i < count ? load_bytes(from + i * bytes, bytes - k) : (vi){0};
        transpose(x);
        UNROLLED_FOR (int i = 0; i < LANES; i++) words[i] = x[i];
    }
    return first_lanes(count);
}

INLINE vu byte_at(const vi *words, uint64_t index) { return (vu)words[index / 4] >> (uint32_t)(index % 4 * 8) & 255; }

/* For f32_gemm and qs8_gemm, the depth goes tap by tap. */
static void pack_floats(const pack_args *p, i64 task, const Worker *worker) {
    const i64 channels = p->channels, taps = p->taps;
    vi *words = (vi *)worker->scratch;
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        float *to = (float *)p->out + task * channels * taps * PANEL + j * LANES;
        transpose_columns(p, task, j, 4, words);
        for (i64 tap = 0; tap < taps; tap++)
            for (i64 c = 0; c < channels; c++, to += PANEL) store(to, (vf)words[c * taps + tap]);
    }
}

/* Also gives each column's sum, and its own term, negated. */
static void pack_codes(const pack_args *p, i64 task, const Worker *worker) {
    const i64 taps = p->taps, depth = p->channels * taps;
    const uint32_t flip = (uint32_t)p->flip;
    vi *words = (vi *)worker->scratch;
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        int32_t *to = (int32_t *)p->out + task * blocks(depth, 4) * PANEL + j * LANES;
        const vu used = (vu)transpose_columns(p, task, j, 1, words);
        vi sum = {0}, own = {0};
        for (i64 k = 0, index = 0; k < depth; k += 4, to += PANEL) {
            vu word = {0};
            if (taps == 1 && k + 4 <= depth) word = (vu)words[k / 4] ^ flip * 0x01010101, index += 4;
            else
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    if (k + i < depth) word |= (byte_at(words, (uint64_t)index) ^ flip) << 8 * i;
                    index += index + taps < depth ? taps : taps - depth + 1;
                }
            word &= used;
            /* Bytes 0 and 2 become the first pair, and bytes 1 and 3 the second. */
            if (PAIRED) word = (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000);
            const vh low = (vh)(word << 8) >> 8, high = (vh)word >> 8;
            sum = pair_products(sum, low + high, (vh){0} + 1);
            if (PAIRED) own = pair_products(own, low, high);
            store(to, (vf)word);
        }
        store((int32_t *)p->sums + task * PANEL + j * LANES, (vf)sum);
        store((int32_t *)p->own + task * PANEL + j * LANES, (vf)-own);
    }
#if INTERLEAVED
    interleave_panel((char *)p->out + task * round_up(depth, 4) * PANEL, depth);
#endif
}

/* G g G^T for one vector of square filters, where `matrix` is G, with `side` rows of `width`. */
#define TRANSFORM_FILTER(type, scalar, width, g, result)                                                 \
    for (i64 y = 0; y < side; y++) {                                                                     \
        const scalar *matrix = p->matrix;                                                                \
        type row[5];                                                                                     \
        UNROLLED_FOR (int x = 0; x < width; x++) {                                                       \
            row[x] = g[x] * matrix[width * y];                                                           \
            UNROLLED_FOR (int k = 1; k < width; k++) row[x] += g[width * k + x] * matrix[width * y + k]; \
        }                                                                                                \
        for (i64 x = 0; x < side; x++) {                                                                 \
            type sum = row[0] * matrix[width * x];                                                       \
            UNROLLED_FOR (int k = 1; k < width; k++) sum += row[k] * matrix[width * x + k];              \
            result[y * side + x] = sum;                                                                  \
        }                                                                                                \
    }

static void pack_f32_winograd(const pack_args *p, i64 task, const Worker *worker) {
    const i64 side = p->side, channels = p->channels;
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        float *to = (float *)p->out + task * side * side * channels * PANEL + j * LANES;
        transpose_columns(p, task, j, 4, (vi *)worker->scratch);
        for (i64 c = 0; c < channels; c++) {
            const vf *g = (const vf *)worker->scratch + p->taps * c;
            vf u[36];
            if (p->taps == 9) TRANSFORM_FILTER(vf, float, 3, g, u)
            else if (p->taps == 16) TRANSFORM_FILTER(vf, float, 4, g, u)
            else TRANSFORM_FILTER(vf, float, 5, g, u)
            for (i64 point = 0; point < side * side; point++) store(to + (point * channels + c) * PANEL, u[point]);
        }
    }
}

/* From int8 weights; the channels are a multiple of 4. `own` is [panel][point][PANEL]. */
static void pack_qs8_winograd(const pack_args *p, i64 task, const Worker *worker) {
    const i64 side = p->side, channels = p->channels, points = side * side;
    vi *words = (vi *)worker->scratch, own[36][TILE_VECTORS] = {{{0}}};
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        transpose_columns(p, task, j, 1, words);
        for (i64 c = 0; c < channels; c += 4) {
            vh u[2][36];
            UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
                const vi *four = words + c / 4 * 9;
                vh g[9];
                UNROLLED_FOR (int tap = 0; tap < 9; tap++)
                    g[tap] = (vh)(byte_at(four, 18 * pair + tap) << 8 | byte_at(four, 18 * pair + 9 + tap) << 24) >> 8;
                TRANSFORM_FILTER(vh, int16_t, 3, g, u[pair])
            }
            for (i64 point = 0; point < points; point++) {
                int16_t *to = (int16_t *)p->out + ((task * points + point) * channels + c) * PANEL + 2 * j * LANES;
                store(to, (vf)u[0][point]), store(to + 2 * PANEL, (vf)u[1][point]);
                if (PAIRED || p->pairs) own[point][j] = pair_products(own[point][j], u[0][point], -u[1][point]);
            }
        }
    }
    memcpy((int32_t *)p->own + task * points * PANEL, own, (size_t)points * sizeof own[0]);
}
