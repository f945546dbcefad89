/* Kernels that run once, at load. A task packs one panel of one batch, from weights that are
 * [batch][column][channel][tap]. `flip` is 128 for unsigned codes. */

/* For qs8_gemm: the depth goes tap by tap. Also gives each column's sum, and its own term, negated.
 * Scratch: one column, in whole vectors. */
static void pack_codes(const pack_args *p, i64 task, const Worker *worker) {
    const i64 channels = p->channels, taps = p->taps, depth = channels * taps, words = blocks(depth, 4);
    const i64 panels = blocks(p->columns, PANEL), first = task % panels * PANEL, padded = round_up(depth, VECTOR_BYTES);
    uint8_t *restrict row = (uint8_t *)worker->scratch;
    int32_t *restrict panel = (int32_t *)p->out + task * words * PANEL;
    for (i64 lane = 0; lane < PANEL; lane++) {
        memset(row, (int)p->flip, (size_t)padded);
        if (first + lane < p->columns) {
            const uint8_t *from = (const uint8_t *)p->x + (task / panels * p->columns + first + lane) * depth;
            if (taps == 1) memcpy(row, from, (size_t)depth);
            else
                for (i64 tap = 0; tap < taps; tap++)
                    _Pragma("GCC unroll 4") for (i64 c = 0; c < channels; c++) row[tap * channels + c] =
                        from[c * taps + tap];
        }
        vi sum = {0}, own = {0};
        for (i64 k = 0; k < padded; k += VECTOR_BYTES) {
            vu word = (vu)((vb)load(row + k) ^ (uint8_t)p->flip);
            /* Bytes 0 and 2 become the first pair, and bytes 1 and 3 the second. */
            if (PAIRED) word = (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000);
            const vh low = (vh)(word << 8) >> 8, high = (vh)word >> 8;
            sum = pair_products(sum, low + high, (vh){0} + 1);
            if (PAIRED) own = pair_products(own, low, high);
            store(row + k, (vf)word);
        }
        _Pragma("GCC unroll 4") for (i64 k = 0; k < words; k++) panel[k * PANEL + lane] = ((const int32_t *)row)[k];
        ((int32_t *)p->sums)[task * PANEL + lane] = lane_sum_int(sum);
        ((int32_t *)p->own)[task * PANEL + lane] = -lane_sum_int(own);
    }
}

/* G g G^T for one vector of 3x3 filters, where `matrix` is G, with `side` rows. */
#define TRANSFORM_FILTER(type, scalar, g, result)                                                    \
    for (i64 y = 0; y < side; y++) {                                                                 \
        const scalar *matrix = p->matrix, *m = matrix + 3 * y;                                       \
        type row[3];                                                                                 \
        UNROLL for (int x = 0; x < 3; x++) row[x] = g[x] * m[0] + g[3 + x] * m[1] + g[6 + x] * m[2]; \
        for (i64 x = 0; m = matrix + 3 * x, x < side; x++)                                           \
            result[y * side + x] = row[0] * m[0] + row[1] * m[1] + row[2] * m[2];                    \
    }

static void pack_f32_winograd(const pack_args *p, i64 task, const Worker *worker) {
    const i64 side = p->side, channels = p->channels;
    float *panel = (float *)p->out + task * side * side * channels * PANEL;
    for (i64 c = 0; c < channels; c++)
        for (i64 j = 0, column = task * PANEL; j < PANEL; j += LANES, column += LANES) {
            vf g[9] = {{0}}, u[36];
            for (i64 lane = 0; lane < min(LANES, p->columns - column); lane++)
                UNROLL for (int tap = 0; tap < 9; tap++)
                    ((float *)g)[tap * LANES + lane] =
                        ((const float *)p->x)[((column + lane) * channels + c) * 9 + tap];
            TRANSFORM_FILTER(vf, float, g, u)
            for (i64 point = 0; point < side * side; point++)
                store(panel + (point * channels + c) * PANEL + j, u[point]);
        }
}

/* From int16 weights with the zero point off; the channels are a multiple of 4. `own` is [panel][point][PANEL]. */
static void pack_qs8_winograd(const pack_args *p, i64 task, const Worker *worker) {
    const i64 side = p->side, channels = p->channels, points = side * side;
    int16_t *panel = (int16_t *)p->out + task * points * channels * PANEL;
    vi own[36][TILE_VECTORS] = {{{0}}};
    for (i64 c = 0; c < channels; c += 4)
        for (i64 j = 0, column = task * PANEL; j < TILE_VECTORS; j++, column += LANES) {
            vh u[2][36];
            for (int pair = 0; pair < 2; pair++) {
                vh g[9] = {{0}};
                for (i64 lane = 0; lane < min(LANES, p->columns - column); lane++) {
                    const uint16_t *from = (const uint16_t *)p->x + ((column + lane) * channels + c + 2 * pair) * 9;
                    UNROLL for (int tap = 0; tap < 9; tap++)
                        ((uint32_t *)g)[tap * LANES + lane] = from[tap] | (uint32_t)from[9 + tap] << 16;
                }
                TRANSFORM_FILTER(vh, int16_t, g, u[pair])
            }
            for (i64 point = 0; point < points; point++) {
                int16_t *to = panel + (point * channels + c) * PANEL + 2 * j * LANES;
                store(to, (vf)u[0][point]), store(to + 2 * PANEL, (vf)u[1][point]);
                if (PAIRED) own[point][j] = pair_products(own[point][j], u[0][point], -u[1][point]);
            }
        }
    memcpy((int32_t *)p->own + task * points * PANEL, own, (size_t)points * sizeof own[0]);
}
