/* Kernels over dense float rows of `size` elements. A task is `block` rows. */

enum { SUM_BLOCK = 64 }; /* vectors summed in float before the total is carried in double */

/* The sum of (x - shift), or of its squares. */
INLINE double row_sum(const float *x, i64 n, float shift, const int squares) {
    double total = 0;
    for (i64 i = 0; i < n;) {
        vf sums[2] = {{0}, {0}};
        const i64 end = min(i + SUM_BLOCK * LANES, n);
        for (; i + 2 * LANES <= end; i += 2 * LANES)
            UNROLLED_FOR (int j = 0; j < 2; j++) {
                const vf d = load(x + i + j * LANES) - shift;
                sums[j] = squares ? multiply_add(d, d, sums[j]) : sums[j] + d;
            }
        for (; i < end; i += LANES) {
            const vf d = (vf)((vi)(load_n(x + i, end - i) - shift) & first_lanes(end - i));
            sums[0] += squares ? d * d : d;
        }
        total += lane_sum(sums[0] + sums[1]);
    }
    return total;
}

/* Widens [least, greatest] to hold the row. Both become NaN if any element is. */
INLINE void row_range(const float *x, i64 n, float *least, float *greatest) {
    vf low[2] = {splat(*least), splat(*least)}, high[2] = {splat(*greatest), splat(*greatest)};
    vi unordered = {0};
    i64 i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES)
        UNROLLED_FOR (int j = 0; j < 2; j++) {
            const vf v = load(x + i + j * LANES);
            low[j] = at_most(v, low[j]), high[j] = at_least(v, high[j]), unordered |= v != v;
        }
    for (; i < n; i += LANES) {
        const vf v = choose(first_lanes(n - i), load_n(x + i, n - i), splat(x[i]));
        low[0] = at_most(v, low[0]), high[0] = at_least(v, high[0]), unordered |= v != v;
    }
    low[0] = at_most(low[0], low[1]), high[0] = at_least(high[0], high[1]);
    FOLD(low[0], at_most);
    FOLD(high[0], at_least);
    const int any = lane_sum_int(unordered) != 0;
    *least = any ? NAN : low[0][0], *greatest = any ? NAN : high[0][0];
}

/* Reduces the middle axis of [rows, size, inner] by add, mean, maximum or minimum. With an inner axis, a "row"
 * of the task is one vector of it. */
static void reduce(const rows_args *r, i64 task, const Worker *worker) {
    const int sums = r->op == OP_add || r->op == OP_mean;
    const i64 across = blocks(r->inner, LANES), divisor = r->op == OP_mean ? r->size : 1;
    FOR_BLOCK (i, r, r->rows * across) {
        const i64 c = i % across * LANES, n = r->inner - c;
        const float *x = (const float *)r->x + i / across * r->size * r->inner + c;
        float *out = (float *)r->out + i / across * r->inner + c, least = INFINITY, greatest = -INFINITY;
        if (r->inner == 1 && sums) {
            *out = (float)(row_sum(x, r->size, 0, 0) / (double)divisor);
        } else if (r->inner == 1) {
            row_range(x, r->size, &least, &greatest);
            *out = r->op == OP_maximum ? greatest : least;
        } else if (sums) {
            double totals[LANES] = {0};
            for (i64 k = 0; k < r->size;) {
                vf sum = {0};
                for (const i64 end = min(k + SUM_BLOCK, r->size); k < end; k++) sum += load_n(x + k * r->inner, n);
                for (int lane = 0; lane < LANES; lane++) totals[lane] += sum[lane];
            }
            for (int lane = 0; lane < min(n, LANES); lane++) out[lane] = (float)(totals[lane] / (double)divisor);
        } else {
            vf kept = load_n(x, n);
            for (i64 k = 1; k < r->size; k++)
                kept = r->op == OP_maximum ? maximum(kept, load_n(x + k * r->inner, n))
                                           : minimum(kept, load_n(x + k * r->inner, n));
            store_n(out, kept, n);
        }
    }
}

static void softmax(const rows_args *r, i64 task, const Worker *worker) {
    FOR_BLOCK (i, r, r->rows) {
        const float *x = (const float *)r->x + i * r->size;
        float *out = (float *)r->out + i * r->size;
        scale_row(out, r->size, 1 / exponentiate(x, out, r->size, largest(x, r->size)));
    }
}

/* A pass over a row ends in a long wait for its sum, so each pass is made over a few rows before the next one starts.
 */
enum { ROW_RUN = 4 };
#define FOR_RUNS(first, count, start, end) \
    for (i64 first = start, count; (count = min(ROW_RUN, (end) - first)) > 0; first += count)

/* A layer norm; without a bias, an RMS norm. */
static void normalize(const rows_args *r, i64 task, const Worker *worker) {
    const i64 n = r->size, whole = n / LANES * LANES;
    const float *weight = r->weight, *bias = r->bias;
    FOR_RUNS (first, count, task * r->block, min((task + 1) * r->block, r->rows)) {
        const float *x = (const float *)r->x + first * n;
        float *out = (float *)r->out + first * n, means[ROW_RUN], rests[ROW_RUN], factors[ROW_RUN];
        /* The mean is found about the first element and kept in two parts, so that a large offset costs no digits. */
        for (i64 i = 0; i < count; i++) {
            const double exact = bias ? x[i * n] + row_sum(x + i * n, n, x[i * n], 0) / (double)n : 0;
            means[i] = (float)exact, rests[i] = (float)(exact - means[i]);
        }
        for (i64 i = 0; i < count; i++)
            factors[i] = (float)(1 / sqrt(row_sum(x + i * n, n, means[i], 1) / (double)n - (double)rests[i] * rests[i] +
                                          r->eps));
        for (i64 i = 0; i < count; i++, x += n, out += n) {
            const float mean = means[i], rest = rests[i], factor = factors[i];
#define NORMALIZE(k, m)                                                                 \
    do {                                                                                \
        const vf y = (load_n(x + k, m) - mean - rest) * factor * load_n(weight + k, m); \
        store_n(out + k, bias ? y + load_n(bias + k, m) : y, m);                        \
    } while (0)
            for (i64 k = 0; k < whole; k += LANES) NORMALIZE(k, LANES);
            if (whole < n) NORMALIZE(whole, n - whole);
        }
    }
}

/* The same as below, for LANES short rows of whole vectors at once, with a symmetric range. */
static void quantize_groups(const rows_args *r, i64 first) {
    const i64 n = r->size;
    const float *x = (const float *)r->x + first * n;
    const int32_t zero = (int32_t)((r->qmin + r->qmax + 1) / 2);
    vi sizes[LANES]; /* as integers, among which NaN is the largest */
    UNROLLED_FOR (int i = 0; i < LANES; i++) sizes[i] = (vi){0};
    for (i64 k = 0; k < n; k += LANES)
        UNROLLED_FOR (int i = 0; i < LANES; i++) sizes[i] = larger(sizes[i], (vi)magnitude(load(x + i * n + k)));
    FOLD_EACH(sizes, LANES, larger);
    const vf scales = at_least((vf)sizes[0] / (((float)r->qmax - (float)r->qmin) / 2), splat((float)r->eps));
    const vf inverses = 1 / scales, least = splat((float)r->qmin - (float)zero),
             most = splat((float)r->qmax - (float)zero);
    store((float *)r->scale + first, scales), store((int32_t *)r->zero + first, (vf)splat_int(zero));
    uint8_t *out = (uint8_t *)r->out + first * n;
    for (int i = 0; i < LANES; i++)
        for (i64 k = i * n; k < (i + 1) * n; k += LANES)
            narrow(out + k, to_codes(load(x + k) * inverses[i], least, most, zero));
}

static void choose_parameters(const rows_args *r, i64 i) {
    const float qmin = (float)r->qmin, qmax = (float)r->qmax, eps = (float)r->eps;
    float low = 0, high = 0;
    row_range((const float *)r->x + i * r->size, r->size, &low, &high);
    float scale = r->symmetric ? (-low > high ? -low : high) / ((qmax - qmin) / 2) : (high - low) / (qmax - qmin);
    scale = scale < eps ? eps : scale;
    const float shifted = qmin - round_even(splat(low / scale))[0];
    const float zero = shifted != shifted ? 0 : shifted < qmin ? qmin : shifted > qmax ? qmax : shifted;
    ((float *)r->scale)[i] = scale;
    ((int32_t *)r->zero)[i] = r->symmetric ? (int32_t)((r->qmin + r->qmax + 1) / 2) : (int32_t)zero;
}

static void quantize_row(const rows_args *r, i64 i) {
    const i64 n = r->size;
    const int32_t zero = ((const int32_t *)r->zero)[i];
    const float *x = (const float *)r->x + i * n, scale = ((const float *)r->scale)[i];
    const vf least = splat((float)r->qmin - (float)zero), most = splat((float)r->qmax - (float)zero),
             inverse = splat(1 / scale);
    uint8_t *out = (uint8_t *)r->out + i * n;
    i64 k = 0;
#if PACKS
    if (scale < INFINITY && scale > 0x1p-100f) { /* so every product is finite, and small */
        const Packer packer = packer_of(least[0], most[0], zero, r->qmin < 0);
        for (vf reals[4]; k + 4 * LANES <= n; k += 4 * LANES) {
            UNROLLED_FOR (int j = 0; j < 4; j++) reals[j] = load(x + k + j * LANES) * inverse;
            store(out + k, (vf)in_order(packed_reals(packer, reals, 4)));
        }
    }
#endif
    for (; k < n; k += LANES) narrow_n(out + k, to_codes(load_n(x + k, n - k) * inverse, least, most, zero), n - k);
}

/* Chooses each row's scale and zero point and, if there is an `out`, quantizes the row while it is in cache. */
static void quantize_rows(const rows_args *r, i64 task, const Worker *worker) {
    const i64 n = r->size, end = min((task + 1) * r->block, r->rows);
    i64 i = task * r->block;
    for (; r->out && r->symmetric && n % LANES == 0 && n <= 128 && i + LANES <= end; i += LANES) quantize_groups(r, i);
    FOR_RUNS (first, count, i, end) {
        for (i64 row = first; row < first + count; row++) choose_parameters(r, row);
        for (i64 row = first; r->out && row < first + count; row++) quantize_row(r, row);
    }
}
