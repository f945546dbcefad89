/* The discrete Fourier transform, in float64. A length whose prime factors are small goes through Stockham's passes.
 * Any other is a convolution, by Bluestein's identity, whose own length is a power of two. A first call makes the
 * tables, so that a plan holds nothing that grows with the sizes. */
#include "plain.h"

typedef TwoDoubles Complex;
enum { MAX_RADIX = 31 };

SMALL Complex exchanged(Complex a) { return (Complex){a[1], a[0]}; } /* on both sides, it inverts a transform */
SMALL Complex conjugate(Complex a) { return a * (Complex){1, -1}; }
SMALL Complex times_minus_i(Complex a) { return conjugate(exchanged(a)); }
SMALL Complex rotated(Complex a, Complex by) { return a * by[0] + exchanged(a) * (Complex){-by[1], by[1]}; }

/* exp(-2 pi i t / n), exact at the quarter turns. */
static Complex root_of_unity(i64 t, i64 n) {
    const i64 quarters = (4 * t + n / 2) / n;
    const double angle = M_PI_2 * (double)(4 * t - quarters * n) / (double)n;
    Complex root = {cos(angle), -sin(angle)};
    for (i64 i = 0; i < quarters % 4; i++) root = times_minus_i(root);
    return root;
}

static i64 radix_for(i64 n) { /* or 0 */
    if (n % 4 == 0) return 4;
    for (i64 radix = 2; radix <= MAX_RADIX; radix++)
        if (n % radix == 0) return radix;
    return 0;
}

#define SHORT_LOOP _Pragma("GCC unroll 5") for

/* b is the transform of a, of length `radix`, whose roots are `own`. */
SMALL void butterfly(Complex *a, Complex *b, const Complex *own, const i64 radix) {
    if (radix == 2) {
        b[0] = a[0] + a[1], b[1] = a[0] - a[1];
    } else if (radix == 4) {
        const Complex sum = a[0] + a[2], difference = a[0] - a[2];
        const Complex odd = a[1] + a[3], turned = times_minus_i(a[1] - a[3]);
        b[0] = sum + odd, b[1] = difference + turned, b[2] = sum - odd, b[3] = difference - turned;
    } else { /* inputs j and radix - j meet conjugate roots, and so do those outputs */
        b[0] = a[0];
        SHORT_LOOP (i64 j = 1; j <= radix / 2; j++) {
            const Complex sum = a[j] + a[radix - j];
            a[radix - j] = times_minus_i(a[j] - a[radix - j]), a[j] = sum, b[0] += sum;
        }
        SHORT_LOOP (i64 r = 1; r <= radix / 2; r++) {
            Complex even = a[0], odd = {0, 0};
            i64 t = 0;
            SHORT_LOOP (i64 j = 1; j <= radix / 2; j++) {
                t += t + r < radix ? r : r - radix;
                even += a[j] * own[t][0], odd += a[radix - j] * own[t][1];
            }
            b[r] = even - odd, b[radix - r] = even + odd;
        }
    }
}

/* Splits each of `stride` interleaved transforms into `radix` of length `rest`. */
SMALL void fft_pass(const Complex *x, Complex *y, const Complex *roots, i64 rest, i64 stride, const i64 radix) {
    Complex own[MAX_RADIX], twiddles[MAX_RADIX], a[MAX_RADIX], b[MAX_RADIX];
    SHORT_LOOP (i64 j = 0; j < radix; j++) own[j] = roots[j * rest * stride];
    for (i64 q = 0; q < rest; q++) {
        SHORT_LOOP (i64 r = 1; r < radix; r++) twiddles[r] = roots[q * r * stride];
        for (i64 k = 0; k < stride; k++) {
            SHORT_LOOP (i64 j = 0; j < radix; j++) a[j] = x[k + stride * (q + rest * j)];
            butterfly(a, b, own, radix);
            SHORT_LOOP (i64 r = 0; r < radix; r++)
                y[k + stride * (radix * q + r)] = r && q ? rotated(b[r], twiddles[r]) : b[r];
        }
    }
}

/* Returns whichever of x and `spare` holds the result. */
static Complex *transformed(Complex *x, Complex *spare, const Complex *roots, i64 n) {
    for (i64 stride = 1, radix; n > 1; stride *= radix) {
        n /= radix = radix_for(n);
        if (radix == 4) fft_pass(x, spare, roots, n, stride, 4);
        else if (radix == 2) fft_pass(x, spare, roots, n, stride, 2);
        else if (radix == 3) fft_pass(x, spare, roots, n, stride, 3);
        else if (radix == 5) fft_pass(x, spare, roots, n, stride, 5);
        else fft_pass(x, spare, roots, n, stride, radix);
        Complex *const written = spare;
        spare = x, x = written;
    }
    return x;
}

/* `tables` has the roots of `padded`. If that is not `size`, the filter's spectrum and then the chirp follow. */
typedef struct {
    void *out, *x, *tables;
    i64 type, inverse, rows, size, padded, block;
} fft_args;

static i64 fft_scratch(const void *args) { return 2 * ((const fft_args *)args)->padded * (i64)sizeof(Complex); }

static void fft_tables(const fft_args *f, i64 task, const Worker *worker) {
    const i64 n = f->size, m = f->padded, computed = m % 4 ? m : m / 4;
    Complex *roots = f->tables, *work = (Complex *)worker->scratch;
    for (i64 t = 0; t < m; t++) roots[t] = t < computed ? root_of_unity(t, m) : times_minus_i(roots[t - computed]);
    if (m == n) return;
    Complex *filter = roots + m, *chirp = filter + m;
    memset(work, 0, sizeof(Complex) * (size_t)m);
    for (i64 j = 0, square = 0; j < n; square = (square + 2 * j + 1) % (2 * n), j++) {
        chirp[j] = root_of_unity(square, 2 * n);
        work[j] = work[j ? m - j : 0] = conjugate(chirp[j]) / (double)m;
    }
    memcpy(filter, transformed(work, work + m, roots, m), sizeof(Complex) * (size_t)m);
}
PLAIN_KERNEL_WITH_SCRATCH(fft_tables, fft_args, fft_scratch);

static Complex *chirp_transformed(const fft_args *f, Complex *work) {
    const i64 n = f->size, m = f->padded;
    const Complex *roots = f->tables, *filter = roots + m, *chirp = filter + m;
    for (i64 j = 0; j < m; j++) work[j] = j < n ? rotated(work[j], chirp[j]) : (Complex){0, 0};
    const Complex *spectrum = transformed(work, work + m, roots, m);
    for (i64 j = 0; j < m; j++) work[j] = exchanged(rotated(spectrum[j], filter[j]));
    Complex *y = transformed(work, work + m, roots, m);
    for (i64 j = 0; j < n; j++) y[j] = rotated(exchanged(y[j]), chirp[j]);
    return y;
}

static void fft_rows(const fft_args *f, i64 task, const Worker *worker) {
    const i64 n = f->size;
    Complex *work = (Complex *)worker->scratch;
    FOR_BLOCK (row, f, f->rows) {
        read_numbers(f->x, 2 * row * n, 1, f->type, 2 * n, (Number *)work);
        for (i64 j = 0; f->inverse && j < n; j++) work[j] = exchanged(work[j]);
        Complex *y = f->padded == n ? transformed(work, work + n, f->tables, n) : chirp_transformed(f, work);
        for (i64 j = 0; f->inverse && j < n; j++) y[j] = exchanged(y[j]);
        write_numbers(f->out, 2 * row * n, f->type, 2 * n, (const Number *)y);
    }
}
PLAIN_KERNEL_WITH_SCRATCH(fft_rows, fft_args, fft_scratch);

static i64 padded_length(i64 n) {
    i64 rest = n, padded = 1;
    while (radix_for(rest)) rest /= radix_for(rest);
    while (padded < 2 * n - 1) padded *= 2;
    return rest == 1 ? n : padded;
}

static void fft(Builder *b, const Operator *op) {
    const View x = dense(b, operand(b, 0), NATURAL), out = fresh(b, x.type, x, NATURAL);
    require(b, is_real(x.type) && x.rank >= 2, "the operand is not rows of complex numbers");
    require_sizes(b, x.size[x.rank - 1] == 2, "the last axis is not a real and an imaginary part");
    give(b, 0, out);
    if (!count_of(x)) return;
    const i64 n = x.size[x.rank - 2], m = padded_length(n);
    const View tables = fresh(b, TYPE_float64, SHAPE(m == n ? n : 2 * m + n, 2), NATURAL);
    Call *first = begin(b, &fft_tables_kernel), *call = begin(b, &fft_rows_kernel);
    fft_args *t = (fft_args *)&first->args, *f = (fft_args *)&call->args;
    *t = *f = (fft_args){
        .type = x.type, .inverse = Fft_inverse(op->options), .rows = span(x, 0, x.rank - 2), .size = n, .padded = m};
    bind(b, first, &t->tables, tables), add_call(b, first, 1);
    bind(b, call, &f->tables, tables), bind(b, call, &f->x, x), bind(b, call, &f->out, out);
    add_split(b, call, &f->block, f->rows, 16 * (double)m, 1);
}

static const OperatorKind Fft_kind = {1, 1, 1, 1, NULL, fft};
