/* Puts a matrix product's rows in the form that the tiles read: windows side by side, and codes of the ISA's type. */

typedef int32_t piece __attribute__((vector_size(32), aligned(1), may_alias));
enum { PIECE = sizeof(piece) };

/* Runs are short, so they go in whole pieces. What lands past a run's end is overwritten by the next one. */
INLINE void copy_pieces(char *to, const char *from, i64 n, int32_t flip) {
    *(piece *)to = *(const piece *)from ^ flip;
    for (i64 i = PIECE; i < n; i += PIECE) *(piece *)(to + i) = *(const piece *)(from + i) ^ flip;
}

static void copy_runs(char *to, i64 to_step, const char *from, i64 from_step, i64 count, i64 n, int32_t flip) {
#define IN_PIECES(most)                                                                                \
    if (n <= most) {                                                                                   \
        _Pragma("GCC unroll 2") for (; count > 0; count--, to += to_step, from += from_step)           \
            UNROLLED_FOR (int i = 0; i < most; i += PIECE) copy_pieces(to + i, from + i, PIECE, flip); \
        return;                                                                                        \
    }
    IN_PIECES(PIECE)
    IN_PIECES(2 * PIECE)
    IN_PIECES(3 * PIECE)
    for (; count > 0; count--, to += to_step, from += from_step) copy_pieces(to, from, n, flip);
}

INLINE i64 gathered_bytes(i64 window_bytes) { return round_up(window_bytes + PIECE - 1, 64); }

/* One window, tap by tap, for where it meets the padding or the end of the input. */
static void gather_edge(const gemm_args *g, const char *image, const char *limit, i64 top, i64 left, i64 item,
                        int32_t fill, int32_t flip, char *to) {
    const i64 run = g->channels * item, pixel = g->x_stride * item;
    for (i64 ky = 0, y = top; ky < g->window_height; ky++, y += g->dilation_y)
        for (i64 kx = 0, x = left; kx < g->window_width; kx++, x += g->dilation_x, to += run) {
            if ((uint64_t)y >= (uint64_t)g->in_height || (uint64_t)x >= (uint64_t)g->in_width) {
                for (i64 i = 0; i < run; i += PIECE) *(piece *)(to + i) = (piece){0} + (fill ^ flip);
                continue;
            }
            const char *from = image + (y * g->in_width + x) * pixel;
            if (limit - from >= run + PIECE) copy_pieces(to, from, run, flip);
            else
                for (i64 i = 0; i < run; i++) to[i] = (char)(from[i] ^ flip);
        }
}

/* Copies the windows of `rows` output pixels, from `row` on, to rows gathered_bytes apart.
 * Padding is words of `fill`, and every word is xored with `flip`. */
static void gather(const gemm_args *g, const char *image, i64 row, i64 rows, i64 item, int32_t fill, int32_t flip,
                   char *to) {
    const i64 stride = gathered_bytes(g->depth * item);
    const i64 pixel = g->x_stride * item, line = g->in_width * pixel, plane = g->in_height * line;
    const i64 joined = g->dilation_x == 1 && g->channels == g->x_stride ? g->window_width : 1; /* adjacent taps */
    const i64 run = joined * g->channels * item, across = g->window_width / joined, down = g->window_height;
    const i64 reach_y = (down - 1) * g->dilation_y, reach_x = (g->window_width - 1) * g->dilation_x;
    const i64 pixels = g->out_height * g->out_width, step_y = g->dilation_y * line, step_x = g->dilation_x * pixel;
    const char *limit = image + g->rows / pixels * plane - pixel + g->channels * item;
    image += row / pixels * plane;
    for (i64 ox = row % g->out_width, oy = row % pixels / g->out_width, count; rows; rows -= count, ox = 0) {
        count = min(rows, g->out_width - ox);
        const i64 top = oy * g->stride_y - g->top, step = g->stride_x;
        const i64 left = ox * step - g->left, room = limit - image - (top + reach_y) * line - PIECE;
        const i64 end = (room >= line ? g->in_width : room / pixel) - reach_x;
        i64 first = 0, last = top >= 0 && top + reach_y < g->in_height ? count : 0; /* the plain windows */
        while (first < last && left + first * step < 0) first++;
        while (first < last && left + (last - 1) * step >= end) last--;
        for (i64 ky = 0; ky < down && first < last; ky++)
            for (i64 kx = 0; kx < across; kx++)
                copy_runs(to + first * stride + (ky * across + kx) * run, stride,
                          image + top * line + (left + first * step) * pixel + ky * step_y + kx * step_x, step * pixel,
                          last - first, run, flip);
        for (i64 i = first ? 0 : last; i < count; i = i + 1 == first ? last : i + 1)
            gather_edge(g, image, limit, top, left + i * step, item, fill, flip, to + i * stride);
        to += count * stride;
        if (++oy == g->out_height) oy = 0, image += plane;
    }
}

/* Rows of floats that are to be balanced or rounded. They are then an odd number of cache lines apart. */
typedef struct {
    const char *first;
    i64 stride_bytes, count, depth;
} FloatRows;

INLINE i64 float_row_bytes(i64 depth) { return round_up(4 * depth, 64) | 64; }

/* Rows of `depth` codes. What follows a row meets zero weights, so it may be read, as far as `limit`. */
typedef struct {
    const uint8_t *first, *limit;
    i64 stride, rows, depth;
    int is_signed;
    const int32_t *zeros; /* row i's is zeros[i * zero_step] */
    i64 zero_step;
} Codes;

INLINE i64 staged_bytes(i64 depth) { return round_up(PAIRED ? 2 * depth + 64 : depth, VECTOR_BYTES); }

#if PAIRED
INLINE int32_t flip_for(int is_signed) { return 0; }

/* As int16, with the zero point off; `terms` gets the row terms. */
INLINE void stage_pairs(Codes c, const int is_signed, char *to, int32_t *terms) {
    const i64 width = 2 * LANES, last = (c.depth - 1) / width * width;
    const vh used = (vh)first_lanes((c.depth - last + 3) / 4 * 2);
    for (i64 i = 0; i < c.rows; i++, to += staged_bytes(c.depth)) {
        const uint8_t *x = c.first + i * c.stride;
        const int16_t zero = (int16_t)c.zeros[i * c.zero_step];
        const vh end = (widen_half_n(x + last, is_signed, c.limit - x - last) - zero) & used;
        vi own = own_products((vi){0}, end);
        store(to + 2 * last, (vf)end);
        for (i64 k = 0; k < last; k += width) {
            const vh part = widen_half(x + k, is_signed) - zero;
            own = own_products(own, part);
            store(to + 2 * k, (vf)part);
        }
        terms[i] = -own_sum(own);
    }
}
#else
INLINE int32_t flip_for(int is_signed) { return is_signed == UNSIGNED_CODES ? (int32_t)0x80808080u : 0; }

/* As bytes of the type that the dot product takes: where they are, if they have it already. */
INLINE void stage_flipped(Strip *s, Codes c, char *to) {
    const int32_t flip = flip_for(c.is_signed);
    s->a = (const char *)c.first, s->a_stride_bytes = c.stride;
    if (!flip && c.limit - c.first >= (c.rows - 1) * c.stride + s->depth) return;
    s->a = to;
    if (c.stride == c.depth) c.depth *= c.rows, c.rows = 1;
    else s->a_stride_bytes = staged_bytes(c.depth);
    const i64 last = (c.depth - 1) / VECTOR_BYTES * VECTOR_BYTES;
    for (i64 i = 0; i < c.rows; i++, to += last + VECTOR_BYTES) {
        const uint8_t *x = c.first + i * c.stride;
        for (i64 k = 0; k < last; k += VECTOR_BYTES) store(to + k, (vf)(load_int(x + k) ^ flip));
        store(to + last, (vf)(load_bytes(x + last, c.limit - x - last) ^ flip));
    }
}
#endif

/* Images of codes, one after another, with as much padding around each as the windows meet. */
INLINE i64 padded_line_bytes(const Geometry *g, i64 channels) {
    return ((g->out_width - 1) * g->stride_x + g->window_width) * channels;
}
INLINE i64 padded_height(const Geometry *g) { return (g->out_height - 1) * g->stride_y + g->window_height; }

/* Copies some bytes of them, as the type that the dot product takes. */
static __attribute__((unused)) void pad_lines(const char *x, i64 type, i64 zero_point, const Geometry *g, i64 channels,
                                              Part wanted, char *to) {
    const i64 line_bytes = padded_line_bytes(g, channels), height = padded_height(g), margin = g->left * channels;
    const i64 image_line = g->in_width * channels;
    const int32_t flip = flip_for(type == TYPE_int8), zero = ((int32_t)zero_point ^ flip) & 255;
    for (i64 line = wanted.first / line_bytes; line * line_bytes < wanted.end; line++) {
        const i64 origin = line * line_bytes, y = line % height - g->top;
        const Part part = common(wanted, (Part){origin, origin + line_bytes});
        const Part inside = common(part, (Part){origin + margin, origin + margin + image_line});
        if (y < 0 || y >= g->in_height || is_empty(inside)) {
            memset(to + part.first - wanted.first, zero, (size_t)(part.end - part.first));
            continue;
        }
        const char *from = x + (line / height * g->in_height + y) * image_line + (inside.first - origin - margin);
        char *into = to + (inside.first - wanted.first);
        for (i64 i = 0, n = inside.end - inside.first; i < n; i += VECTOR_BYTES)
            store_bytes(into + i, load_bytes(from + i, n - i) ^ flip, n - i);
        if (part.first < inside.first)
            memset(to + part.first - wanted.first, zero, (size_t)(inside.first - part.first));
        if (inside.end < part.end) memset(to + inside.end - wanted.first, zero, (size_t)(part.end - inside.end));
    }
}
