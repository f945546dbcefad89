/* Float rows to rowwise bytes, in the very steps of the core's quantize_rowwise. */

INLINE float as_float16(float x) { return halves_in((int32_t)float16_bits(splat(x))[0])[0]; }

/* A task is `block` rows. */
static void pack_rows(const bags_args *a, i64 task, const Worker *worker) {
    const i64 n = a->width, code_bytes = n * a->bits / 8;
    const float top = (float)((1 << a->bits) - 1);
    FOR_BLOCK (i, a, a->rows) {
        const float *x = (const float *)a->table + i * n;
        uint8_t *out = memset((char *)a->out + i * a->row_bytes, 0, (size_t)code_bytes);
        float low = 0x1.fffffep127f, high = -low;
        row_range(x, n, &low, &high);
        for (i64 k = 0; low == 0 && k < n; k++) low = signbit(x[k]) ? -0.0f : low;
        Scaling s = {(high - low + 0.0f) / top, low};
        float inverse = top / (high - low + 0.0f + 1e-8f);
        if (a->scale_type == TYPE_float16) {
            s.bias = as_float16(low), s.scale = as_float16((high - s.bias) / top);
            s.scale = s.scale == 0 ? 1 : s.scale, inverse = 1 / s.scale;
        }
        const int finite = isfinite(low) && isfinite(high);
        for (i64 k = 0; finite && k < n; k += LANES) {
            const vi codes = to_codes((load_n(x + k, n - k) - s.bias) * inverse, splat(0), splat(top), 0);
            if (a->bits == 8) narrow_n(out + k, codes, n - k);
            for (i64 j = k; a->bits < 8 && j < min(k + LANES, n); j++)
                out[j * a->bits >> 3] |= (uint8_t)(codes[j - k] << (j * a->bits & 7));
        }
        const vf trailer = finite ? (vf){s.scale, s.bias} : splat(NAN);
        if (a->scale_type == TYPE_float32) memcpy(out + code_bytes, &trailer, 8);
        else store_halves((void *)(out + code_bytes), trailer, 2, TYPE_float16);
    }
}
