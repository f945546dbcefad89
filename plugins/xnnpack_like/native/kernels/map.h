/* Elementwise ops over strided operands. A task is a run of `block` elements of the dense result.
 * Operands that are not dense floats pass through small buffers, so one loop for each op serves every type. */

enum { CHUNK = 256 };

typedef struct {
    i64 index[MAX_RANK];
} Cursor;

INLINE Cursor cursor_at(i64 flat, const i64 *shape, i64 rank) {
    Cursor at = {{0}};
    for (i64 axis = rank - 1; flat && axis >= 0; axis--) at.index[axis] = flat % shape[axis], flat /= shape[axis];
    return at;
}

INLINE i64 offset_of(const Cursor *at, const i64 *strides, i64 rank) {
    i64 offset = 0;
    for (i64 axis = 0; axis < rank; axis++) offset += at->index[axis] * strides[axis];
    return offset;
}

INLINE void advance(Cursor *at, i64 n, const i64 *shape, i64 rank) {
    at->index[rank - 1] += n;
    for (i64 axis = rank - 1; axis > 0 && at->index[axis] == shape[axis]; axis--)
        at->index[axis] = 0, at->index[axis - 1]++;
}

#define FOR_CHUNKS(m, most)                                                                      \
    i64 done = task * m->block;                                                                  \
    const i64 end = min(done + m->block, m->count), last = m->rank - 1;                          \
    Cursor at = cursor_at(done, m->shape, m->rank);                                              \
    for (i64 n; done < end && (n = min(min(most, end - done), m->shape[last] - at.index[last])); \
         done += n, advance(&at, n, m->shape, m->rank))
#define OPERAND(m, x) m->x, offset_of(&at, m->x##_strides, m->rank), m->x##_strides[last], m->x##_type, n

INLINE i64 integer_at(const void *p, i64 i, i64 type) {
    return type == TYPE_int64   ? ((const i64 *)p)[i]
           : type == TYPE_int32 ? ((const int32_t *)p)[i]
           : type == TYPE_int8  ? ((const int8_t *)p)[i]
           : type == TYPE_bool  ? ((const uint8_t *)p)[i] != 0
                                : ((const uint8_t *)p)[i];
}

static const float *read_floats(const void *p, i64 first, i64 stride, i64 type, i64 n, float scale, i64 zero,
                                float *buffer) {
    if (!p) return NULL;
    if (type == TYPE_float32 && stride == 1) return (const float *)p + first;
    if (stride == 1 && (type == TYPE_int8 || type == TYPE_uint8)) {
        const uint8_t *codes = (const uint8_t *)p + first;
        if (type == TYPE_int8)
            for (i64 i = 0; i < n; i += LANES)
                store(buffer + i, to_float(widen_n(codes + i, 1, n - i) - (int32_t)zero) * scale);
        else
            for (i64 i = 0; i < n; i += LANES)
                store(buffer + i, to_float(widen_n(codes + i, 0, n - i) - (int32_t)zero) * scale);
        return buffer;
    }
    if (is_half(type)) {
        uint16_t gathered[CHUNK];
        const uint16_t *halves = stride == 1 ? (const uint16_t *)p + first : gathered;
        for (i64 i = 0; stride != 1 && i < n; i++) gathered[i] = ((const uint16_t *)p)[first + i * stride];
        for (i64 i = 0; i < n; i += LANES)
            store(buffer + i, type == TYPE_float16 ? load_as_floats(halves + i, n - i, TYPE_float16)
                                                   : load_as_floats(halves + i, n - i, TYPE_bfloat16));
        return buffer;
    }
    for (i64 i = 0; i < (stride ? n : 1); i++)
        buffer[i] = type == TYPE_float32 ? ((const float *)p)[first + i * stride]
                                         : (float)(integer_at(p, first + i * stride, type) - zero) * scale;
    const vf same = splat(buffer[0]);
    for (i64 i = 0; !stride && i < n; i += LANES) store(buffer + i, same);
    return buffer;
}

/* to_codes(y * inverse) for four vectors. */
INLINE void store_four_codes(uint8_t *out, const vf y[4], float inverse, vf low, vf high, int32_t zero, int is_signed) {
#if PACKS
    vi codes[4];
    UNROLLED_FOR (int j = 0; j < 4; j++) {
        const vf x = y[j] * inverse;
        codes[j] = nearest(at_most(x, high)), codes[j] = (vi)choose(x == x, (vf)codes[j], (vf)splat_int(-zero));
    }
    const Packer packer = packer_of(low[0], high[0], zero, is_signed);
    if (low[0] + (float)zero <= 0) /* or else the lower clamp would move NaN's code */
        return store(out, (vf)(in_order(pack_bytes(codes, packer.zero, packer.least)) ^ packer.flip));
#endif
    UNROLLED_FOR (int j = 0; j < 4; j++) narrow(out + j * LANES, to_codes(y[j] * inverse, low, high, zero));
}

/* Floats out of an integer type's range give its lowest value, as on x86. */
static void write_floats(const map_args *m, const float *y, i64 first, i64 n) {
    const vf low = splat((float)m->low), high = splat((float)m->high), inverse = splat((float)m->out_inverse);
    const int32_t zero = (int32_t)m->out_zero;
    void *out = m->out;
    switch (m->out_type) {
        case TYPE_bool:
            for (i64 i = 0; i < n; i += LANES)
                narrow_n((uint8_t *)out + first + i, (load_n(y + i, n - i) != 0) & 1, n - i);
            break;
        case TYPE_float16:
        case TYPE_bfloat16:
            for (i64 i = 0; i < n; i += LANES)
                store_halves((uint16_t *)out + first + i, load_n(y + i, n - i), n - i, (int)m->out_type);
            break;
        case TYPE_int32:
            for (i64 i = 0; i < n; i++) ((int32_t *)out)[first + i] = fabsf(y[i]) < 0x1p31f ? (int32_t)y[i] : INT32_MIN;
            break;
        case TYPE_int64:
            for (i64 i = 0; i < n; i++) ((i64 *)out)[first + i] = fabsf(y[i]) < 0x1p63f ? (i64)y[i] : INT64_MIN;
            break;
        default: {
            i64 i = 0;
            for (vf four[4]; i + 4 * LANES <= n; i += 4 * LANES) {
                UNROLLED_FOR (int j = 0; j < 4; j++) four[j] = load(y + i + j * LANES);
                store_four_codes((uint8_t *)out + first + i, four, inverse[0], low, high, zero,
                                 m->out_type == TYPE_int8);
            }
            for (; i < n; i += LANES)
                narrow_n((uint8_t *)out + first + i, to_codes(load_n(y + i, n - i) * inverse, low, high, zero), n - i);
        }
    }
}

INLINE vf truth(vi mask) { return (vf)(mask & (vi)splat(1)); }
INLINE vf power(vf a, vf b) {
    for (int i = 0; i < LANES; i++) a[i] = powf(a[i], b[i]);
    return a;
}

#define FLOAT_MEANINGS(X)     \
    X(add, a + b)             \
    X(sub, a - b)             \
    X(mul, (a * b))           \
    X(div, a / b)             \
    X(maximum, maximum(a, b)) \
    X(minimum, minimum(a, b)) \
    X(pow, power(a, b))       \
    X(eq, truth(a == b))      \
    X(ne, truth(a != b))      \
    X(lt, truth(a < b))       \
    X(le, truth(a <= b))      \
    X(gt, truth(a > b))       \
    X(ge, truth(a >= b))      \
    X(where, choose(a != 0, b, load_n(third + i, n - i)))

/* The residual add of a quantized network, in one pass. */
static void add_codes(const map_args *m, const uint8_t *a, const uint8_t *b, uint8_t *out, i64 n) {
    const vf low = splat((float)m->low), high = splat((float)m->high);
    const float a_scale = (float)m->a_scale, b_scale = (float)m->b_scale, inverse = (float)m->out_inverse;
    const int32_t a_zero = (int32_t)m->a_zero, b_zero = (int32_t)m->b_zero, zero = (int32_t)m->out_zero;
    i64 i = 0;
#if PACKS
    const Packer packer = packer_of(low[0], high[0], zero, 1);
    const int never_nan = isfinite(256 * a_scale + 256 * b_scale) && isnormal(inverse);
    for (; never_nan && i + 4 * LANES <= n; i += 4 * LANES) {
        vi x[4];
        UNROLLED_FOR (int j = 0; j < 4; j++) {
            const vf sum = to_float(widen(a + i + j * LANES, 1) - a_zero) * a_scale +
                           to_float(widen(b + i + j * LANES, 1) - b_zero) * b_scale;
            x[j] = nearest(at_most(sum * inverse, high));
        }
        store(out + i, (vf)in_order(pack_bytes(x, packer.zero, packer.least)));
    }
#endif
    for (; i < n; i += LANES) {
        const vf sum = to_float(widen_n(a + i, 1, n - i) - a_zero) * a_scale +
                       to_float(widen_n(b + i, 1, n - i) - b_zero) * b_scale;
        narrow_n(out + i, to_codes(sum * inverse, low, high, zero), n - i);
    }
}

static void gate(const map_args *m, i64 task); /* gates.h */
INLINE int is_gate(const map_args *m);

static void f32_map(const map_args *m, i64 task, const Worker *worker) {
    if (is_gate(m)) return gate(m, task);
    _Alignas(64) float buffers[4][CHUNK];
    const int floats = m->out_type == TYPE_float32;
    const int adds_codes = m->op == OP_add && m->a_type == TYPE_int8 && m->b_type == TYPE_int8 &&
                           m->out_type == TYPE_int8 && m->a_strides[m->rank - 1] == 1 && m->b_strides[m->rank - 1] == 1;
    FOR_CHUNKS (m, adds_codes ? m->block : CHUNK) {
        if (adds_codes) {
            add_codes(m, (const uint8_t *)m->a + offset_of(&at, m->a_strides, m->rank),
                      (const uint8_t *)m->b + offset_of(&at, m->b_strides, m->rank), (uint8_t *)m->out + done, n);
            continue;
        }
        const float *first = read_floats(OPERAND(m, a), (float)m->a_scale, m->a_zero, buffers[0]);
        const float *second = read_floats(OPERAND(m, b), (float)m->b_scale, m->b_zero, buffers[1]);
        const float *third = read_floats(OPERAND(m, c), (float)m->c_scale, m->c_zero, buffers[2]);
        float *out = floats ? (float *)m->out + done : buffers[3];
        if (m->op == OP_copy && !floats) {
            write_floats(m, first, done, n);
            continue;
        }
#define FLOAT_CASE(name, meaning)                                                 \
    case OP_##name:                                                               \
        for (i64 i = 0; i < n; i += LANES) {                                      \
            const vf a = load_n(first + i, n - i), b = load_n(second + i, n - i); \
            store_n(out + i, meaning, n - i);                                     \
        }                                                                         \
        break;
        switch (m->op) {
            FLOAT_MEANINGS(FLOAT_CASE)
            default: unary(m->op, first, out, n, (float)m->alpha, (float)m->beta, (float)m->gamma);
        }
        if (!floats) write_floats(m, out, done, n);
        else if (m->low > -INFINITY || m->high < INFINITY)
            unary(OP_clamp, out, out, n, (float)m->low, (float)m->high, 0);
    }
}

/* Here `count` and `block` are in rows of `size`, and the shape and strides are those of the rows. */
static void rotate(const map_args *m, i64 task, const Worker *worker) {
    const i64 half = m->size / 2;
    Cursor at = cursor_at(task * m->block, m->shape, m->rank);
    FOR_BLOCK (row, m, m->count) {
        const float *x = (const float *)m->a + offset_of(&at, m->a_strides, m->rank);
        const float *cosines = (const float *)m->b + offset_of(&at, m->b_strides, m->rank);
        const float *sines = (const float *)m->c + offset_of(&at, m->c_strides, m->rank);
        float *out = (float *)m->out + row * m->size;
        for (i64 i = 0, j = half, n = half; i < half; i += LANES, j += LANES, n -= LANES) {
            const vf first = load_n(x + i, n), second = load_n(x + j, n);
            store_n(out + i, first * load_n(cosines + i, n) - second * load_n(sines + i, n), n);
            store_n(out + j, second * load_n(cosines + j, n) + first * load_n(sines + j, n), n);
        }
        advance(&at, 1, m->shape, m->rank);
    }
}

static void read_integers(const void *p, i64 first, i64 stride, i64 type, i64 n, i64 *buffer) {
#define READ_CASE(name)           \
    if (p && type == TYPE_##name) \
        for (i64 i = 0; i < n; i++) buffer[i] = integer_at(p, first + i * stride, TYPE_##name);
    READ_CASE(int8)
    READ_CASE(uint8)
    READ_CASE(bool)
    READ_CASE(int32)
    READ_CASE(int64)
}

/* Attention masks are made of these, and are large. Each operand is dense or broadcast. */
static void and_bools(const uint8_t *a, i64 a_step, const uint8_t *b, i64 b_step, uint8_t *out, i64 n) {
    for (i64 i = 0; i < n; i += VECTOR_BYTES) {
        const vb x = a_step ? (vb)load_bytes(a + i, n - i) : (vb){0} + *a;
        const vb y = b_step ? (vb)load_bytes(b + i, n - i) : (vb){0} + *b;
        store_bytes(out + i, (vi)((x != 0) & (y != 0) & 1), n - i);
    }
}

/* `index` makes flat offsets: a + step * (b, checked against `size`). */
#define INTEGER_MEANINGS(X)                          \
    X(add, a[i] + b[i])                              \
    X(sub, a[i] - b[i])                              \
    X(mul, a[i] * b[i])                              \
    X(maximum, max(a[i], b[i]))                      \
    X(minimum, min(a[i], b[i]))                      \
    X(eq, a[i] == b[i])                              \
    X(ne, a[i] != b[i])                              \
    X(lt, a[i] < b[i])                               \
    X(le, a[i] <= b[i])                              \
    X(gt, a[i] > b[i])                               \
    X(ge, a[i] >= b[i])                              \
    X(where, a[i] ? b[i] : c[i])                     \
    X(and, a[i] & b[i])                              \
    X(or, a[i] | b[i])                               \
    X(xor, a[i] ^ b[i])                              \
    X(not, m->out_type == TYPE_bool ? !a[i] : ~a[i]) \
    X(neg, -a[i])                                    \
    X(abs, max(a[i], -a[i]))                         \
    X(index, a[i] + m->step * checked(b[i], m->size, m->wraps, worker))

static void i64_map(const map_args *m, i64 task, const Worker *worker) {
    i64 a[CHUNK], b[CHUNK], c[CHUNK];
    FOR_CHUNKS (m, CHUNK) {
        if (m->op == OP_and && m->out_type == TYPE_bool && (m->a_strides[last] | m->b_strides[last]) <= 1) {
            and_bools((const uint8_t *)m->a + offset_of(&at, m->a_strides, m->rank), m->a_strides[last],
                      (const uint8_t *)m->b + offset_of(&at, m->b_strides, m->rank), m->b_strides[last],
                      (uint8_t *)m->out + done, n);
            continue;
        }
        read_integers(OPERAND(m, a), a), read_integers(OPERAND(m, b), b), read_integers(OPERAND(m, c), c);
#define INTEGER_CASE(name, meaning)                 \
    case OP_##name:                                 \
        for (i64 i = 0; i < n; i++) a[i] = meaning; \
        break;
        switch (m->op) { INTEGER_MEANINGS(INTEGER_CASE) }
        for (i64 i = 0; i < n; i++) {
            if (m->out_type == TYPE_int64) ((i64 *)m->out)[done + i] = a[i];
            else if (m->out_type == TYPE_int32) ((int32_t *)m->out)[done + i] = (int32_t)a[i];
            else ((uint8_t *)m->out)[done + i] = m->out_type == TYPE_bool ? a[i] != 0 : (uint8_t)a[i];
        }
    }
}
