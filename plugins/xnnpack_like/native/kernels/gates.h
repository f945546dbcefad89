/* A dense operand times or plus a short one that repeats along it, as a gate or a bias does over an image's pixels.
 * Going row by row would cost more than the arithmetic, so the short one is laid out several times over. */

enum { LONGEST_PERIOD = 1024, GATE_STEP = 4 * LANES };

INLINE int is_gate(const map_args *m) {
    const i64 last = m->rank - 1;
    if (last < 1 || (m->op != OP_mul && m->op != OP_add) || m->a_type != m->out_type) return 0;
    const int fits = m->shape[last] <= LONGEST_PERIOD && m->shape[last - 1] >= 4 && m->b_strides[last - 1] == 0;
    return fits && m->a_strides[last] == 1 && m->a_strides[last - 1] == m->shape[last] &&
           (m->a_type == TYPE_float32 || m->a_type == TYPE_int8 || m->a_type == TYPE_uint8);
}

/* `pattern` goes on for a step past its `length`. */
INLINE void gate_run(const map_args *m, const char *x, char *out, i64 n, const float *pattern, i64 length, i64 phase,
                     const int op, const int type) {
    const vf low = splat((float)m->low), high = splat((float)m->high);
    const float scale = (float)m->a_scale, inverse = (float)m->out_inverse;
    const int32_t zero = (int32_t)m->a_zero, out_zero = (int32_t)m->out_zero;
    const int is_signed = type == TYPE_int8;
#define GATED(at, count)                                                                                    \
    ({                                                                                                      \
        const vf a = type == TYPE_float32                                                                   \
                         ? load_n((const float *)x + i + at, count)                                         \
                         : to_float(widen_n((const uint8_t *)x + i + at, is_signed, count) - zero) * scale; \
        op == OP_mul ? a *load(pattern + phase + at) : a + load(pattern + phase + at);                      \
    })
    for (i64 i = 0; i < n; i += GATE_STEP, phase += phase + GATE_STEP < length ? GATE_STEP : GATE_STEP - length) {
        if (i + GATE_STEP <= n) {
            vf y[4];
            UNROLLED_FOR (int j = 0; j < 4; j++) y[j] = GATED(j * LANES, LANES);
            if (type != TYPE_float32) store_four_codes((uint8_t *)out + i, y, inverse, low, high, out_zero, is_signed);
            else
                UNROLLED_FOR (int j = 0; j < 4; j++) store((float *)out + i + j * LANES, clamp(y[j], low, high));
            continue;
        }
        for (i64 at = 0, left = n - i; left > 0; at += LANES, left -= LANES) {
            const vf y = GATED(at, left);
            if (type != TYPE_float32)
                narrow_n((uint8_t *)out + i + at, to_codes(y * inverse, low, high, out_zero), left);
            else store_n((float *)out + i + at, clamp(y, low, high), left);
        }
    }
}

static void gate(const map_args *m, i64 task) {
    _Alignas(64) float pattern[LONGEST_PERIOD + 3 * GATE_STEP], buffer[CHUNK];
    const i64 last = m->rank - 1, period = m->shape[last], plane = m->shape[last - 1] * period;
    const i64 length = round_up(GATE_STEP, period), item = type_bytes(m->a_type),
              end = min((task + 1) * m->block, m->count);
    for (i64 done = task * m->block, n; done < end; done += n) {
        const Cursor at = cursor_at(done - done % plane, m->shape, m->rank);
        for (i64 k = 0; k < period; k += CHUNK) {
            const i64 count = min(CHUNK, period - k),
                      first = offset_of(&at, m->b_strides, m->rank) + k * m->b_strides[last];
            memcpy(pattern + k,
                   read_floats(m->b, first, m->b_strides[last], m->b_type, count, (float)m->b_scale, m->b_zero, buffer),
                   4 * (size_t)count);
        }
        for (i64 k = period; k < length + GATE_STEP; k++) pattern[k] = pattern[k - period];
        const char *x = (const char *)m->a + (offset_of(&at, m->a_strides, m->rank) + done % plane) * item;
        n = min(end - done, plane - done % plane);
#define GATE_CASE(name, type)                           \
    if (m->op == OP_##name && m->a_type == TYPE_##type) \
        gate_run(m, x, (char *)m->out + done * item, n, pattern, length, done % period, OP_##name, TYPE_##type);
        GATE_CASE(mul, float32)
        GATE_CASE(mul, int8)
        GATE_CASE(mul, uint8)
        GATE_CASE(add, float32)
        GATE_CASE(add, int8)
        GATE_CASE(add, uint8)
    }
}
