/* F(4x4, 3x3) in float for few tiles, where reading transformed weights would take longer than using them.
 *
 * The weights stay 3x3, as [vector of columns][channel][tap][LANES], and are transformed in registers, a row of points
 * at a time. The channels are whole vectors. Tiles go in groups: a group's inputs are
 * [vector of channels][point][tile][LANES], and its products [point][tile][LANES]. */

enum { FEW_TILES = TILE_VECTORS, GROUP_FLOATS = 36 * FEW_TILES * LANES, FEW_DEPTH = 32 };

static void pack_few_winograd(const pack_args *p, i64 task, const Worker *worker) {
    for (i64 j = 0, count = 9 * p->channels; j < TILE_VECTORS; j++)
        transpose_columns(p, task, j, 4, (vi *)p->out + (task * TILE_VECTORS + j) * count);
}

/* Row `point` of G, without its factor, times (a, b, c). */
INLINE vf filter_point(const int point, vf a, vf b, vf c, vf four) {
    if (point == 0 || point == 5) return point ? c : a;
    if (point < 3) return point == 1 ? a + c + b : a + c - b;
    const vf even = multiply_add(c, four, a);
    return point == 3 ? even + (b + b) : even - (b + b);
}

INLINE void add_point_row(const float *inputs, const float *weight, i64 depth, int first, int last, float *products,
                          const int y) {
    static const float FACTORS[6] = {1.0f / 4, -1.0f / 6, -1.0f / 6, 1.0f / 24, 1.0f / 24, 1};
    enum { rows = 6, vectors = FEW_TILES };
    const char *ahead = (const char *)(weight + 18 * LANES * FEW_DEPTH) + y * FEW_DEPTH * 6 * LANES; /* a sixth each */
    vf sums[6][FEW_TILES], four = splat(4);
    PIN(four); /* the loads are the limit */
    inputs += y * 6 * FEW_TILES * LANES, products += y * 6 * FEW_TILES * LANES;
    if (first)
        FOR_TILE (i, j) sums[i][j] = splat(0);
    else
        FOR_TILE (i, j) sums[i][j] = load(products + (i * FEW_TILES + j) * LANES);
    for (; depth > 0; depth -= LANES, inputs += GROUP_FLOATS - LANES)
        for (int c = 0; c < LANES; c++, inputs++, weight += 9 * LANES, ahead += 6 * LANES) {
            vf g[3];
            UNROLLED_FOR (int line = 0; line < 6 * LANES; line += 64) __builtin_prefetch(ahead + line, 0, 2);
            UNROLLED_FOR (int x = 0; x < 3; x++)
                g[x] = filter_point(y, load(weight + x * LANES), load(weight + (3 + x) * LANES),
                                    load(weight + (6 + x) * LANES), four);
            UNROLLED_FOR (int i = 0; i < 6; i++) {
                vf u = filter_point(i, g[0], g[1], g[2], four);
                PIN(u);
                UNROLLED_FOR (int j = 0; j < FEW_TILES; j++)
                    sums[i][j] = multiply_add(splat(inputs[(i * FEW_TILES + j) * LANES]), u, sums[i][j]);
            }
        }
    if (last)
        FOR_TILE (i, j) sums[i][j] *= FACTORS[y] * FACTORS[i];
    FOR_TILE (i, j) store(products + (i * FEW_TILES + j) * LANES, sums[i][j]);
}

/* A padding pixel, each group's inputs, and each group's products. */
INLINE i64 few_winograd_scratch(const winograd_args *w) {
    const i64 tiles = w->images * blocks(w->out_height, 4) * blocks(w->out_width, 4);
    const i64 groups = blocks(largest_part(w->down, tiles, FEW_TILES), FEW_TILES);
    return 4 * (w->channels + groups * GROUP_FLOATS * (w->channels / LANES + 1));
}

static void few_winograd(const winograd_args *w, i64 task, const Worker *worker) {
    const i64 total = w->images * blocks(w->out_height, 4) * blocks(w->out_width, 4), channels = w->channels;
    const Part tiles = part_of(task / w->across, w->down, total, FEW_TILES);
    const Part columns = part_of(task % w->across, w->across, w->columns, PANEL);
    const i64 count = tiles.end - tiles.first, groups = blocks(count, FEW_TILES), point_bytes = 4 * FEW_TILES * LANES;
    const i64 group_inputs = channels / LANES * GROUP_FLOATS;
    float *inputs = (float *)worker->scratch + channels, *products = inputs + groups * group_inputs;
    memset(worker->scratch, 0, 4 * (size_t)channels);
    for (i64 t = 0; t < groups * FEW_TILES; t++) /* the last tile fills its group */
        transform_tile(w, corner_of(w, tiles.first + min(t, count - 1), 4), worker->scratch,
                       (char *)(inputs + t / FEW_TILES * group_inputs + t % FEW_TILES * LANES), point_bytes,
                       4 * GROUP_FLOATS / LANES);
    for (i64 column = columns.first; column < columns.end; column += LANES) {
        for (i64 c = 0; c < channels; c += FEW_DEPTH)
            for (i64 group = 0; group < groups; group++)
                UNROLLED_FOR (int y = 0; y < 6; y++)
                    add_point_row(inputs + group * group_inputs + c / LANES * GROUP_FLOATS,
                                  (const float *)w->weight + 9 * (column * channels + c * LANES),
                                  min(FEW_DEPTH, channels - c), c == 0, c + FEW_DEPTH >= channels,
                                  products + group * GROUP_FLOATS, y);
        for (i64 t = 0; t < count; t++)
            finish_tile(w, corner_of(w, tiles.first + t, 4), column,
                        (const char *)(products + t / FEW_TILES * GROUP_FLOATS + t % FEW_TILES * LANES), point_bytes, 4,
                        6, 0);
    }
}
