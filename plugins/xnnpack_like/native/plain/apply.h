/* Elementwise functions and casts of any type. */
#include "functions.h"

#define IS_FUNCTION(name, meaning) || function == Function_##name
static int folds(i64 function, i64 type) {
    return is_real(type) ? 0 REAL_FOLDS(IS_FUNCTION) : 0 INTEGER_FOLDS(IS_FUNCTION);
}

static int is_defined(i64 function, int type) {
    const int own = is_real(type) ? 0 REAL_FUNCTIONS(IS_FUNCTION) : 0 INTEGER_FUNCTIONS(IS_FUNCTION);
    return own || folds(function, type) || function == Function_copy || function == Function_where;
}

#define EACH_CASE(Type, member, name, meaning)                                                    \
    case Function_##name:                                                                         \
        for (i64 i = 0; i < n; i++) {                                                             \
            __attribute__((unused)) const Type a = x[i].member, b = y[i].member, c = z[i].member; \
            x[i].member = meaning;                                                                \
        }                                                                                         \
        break;
#define EACH_REAL(name, meaning) EACH_CASE(double, real, name, meaning)
#define EACH_INTEGER(name, meaning) EACH_CASE(i64, integer, name, meaning)

static void compute(i64 function, i64 type, Number *x, const Number *y, const Number *z, const double *p, i64 n) {
    const int u = type == TYPE_uint64;
    if (function == Function_where)
        for (i64 i = 0; i < n; i++) x[i] = x[i].integer ? y[i] : z[i];
    else if (is_real(type)) switch (function) {
            REAL_FOLDS(EACH_REAL) REAL_FUNCTIONS(EACH_REAL)
        }
    else switch (function) {
            INTEGER_FOLDS(EACH_INTEGER) INTEGER_FUNCTIONS(EACH_INTEGER)
        }
}

static void combine(i64 function, i64 type, Number *totals, const Number *x, i64 n) {
    compute(function, type, totals, x, x, NULL, n);
}

#define RUNNING_CASE(Type, member, name, meaning) \
    case Function_##name: {                       \
        Type a = total.member;                    \
        for (i64 i = 0; i < n; i++) {             \
            const Type b = x[i].member;           \
            x[i].member = a = meaning;            \
        }                                         \
        return (Number){.member = a};             \
    }
#define RUNNING_REAL(name, meaning) RUNNING_CASE(double, real, name, meaning)
#define RUNNING_INTEGER(name, meaning) RUNNING_CASE(i64, integer, name, meaning)

static Number accumulate(i64 function, i64 type, Number total, Number *x, i64 n) {
    const int u = type == TYPE_uint64;
    if (is_real(type)) switch (function) {
            REAL_FOLDS(RUNNING_REAL)
        }
    else switch (function) {
            INTEGER_FOLDS(RUNNING_INTEGER)
        }
    return total;
}

/* Floats out of a type's range give its lowest value, as on x86; types narrower than that wrap. */
static i64 truncated(double x, i64 type) {
    if (type == TYPE_bool) return x != 0;
    if (type == TYPE_int32) return x > -0x1p31 && x < 0x1p31 ? (i64)x : INT32_MIN;
    if (type == TYPE_uint64 && x >= 0x1p63) return x < 0x1p64 ? (i64)(uint64_t)x : 0;
    return fabs(x) < 0x1p63 ? (i64)x : INT64_MIN;
}

/* An integer is rounded once, to the float that it becomes. */
static void convert(i64 from, i64 to, Number *x, i64 n) {
    if (is_real(from) == is_real(to)) return;
    for (i64 i = 0; i < n; i++) {
        if (is_real(from)) x[i].integer = truncated(x[i].real, to);
        else if (from == TYPE_uint64) x[i].real = to == TYPE_float64 ? (double)x[i].bits : (float)x[i].bits;
        else x[i].real = to == TYPE_float64 ? (double)x[i].integer : (float)x[i].integer;
    }
}

typedef struct {
    void *out, *operands[3];
    i64 function, arity, types[3], out_type, rank, count, block, shape[MAX_RANK], strides[3][MAX_RANK];
    double parameters[3];
} apply_args;

static void apply_function(const apply_args *m, i64 task, const Worker *worker) {
    const i64 end = min((task + 1) * m->block, m->count), last = m->rank - 1, type = m->types[m->arity - 1];
    const int divides = !is_real(type) && m->function >= Function_floor_divide && m->function <= Function_fmod;
    Number x[3][RUN];
    i64 at[MAX_RANK], done = task * m->block;
    for (i64 axis = last, left = done; axis >= 0; left /= m->shape[axis--]) at[axis] = left % m->shape[axis];
    for (i64 n; done < end; done += n) {
        n = min(min(RUN, end - done), m->shape[last] - at[last]);
        for (i64 k = 0; k < m->arity; k++) {
            i64 first = 0;
            for (i64 axis = 0; axis <= last; axis++) first += at[axis] * m->strides[k][axis];
            read_numbers(m->operands[k], first, m->strides[k][last], m->types[k], n, x[k]);
        }
        for (i64 i = 0; divides && i < n; i++)
            if (!x[1][i].integer) return refuse(worker, 0, 0);
        compute(m->function, type, x[0], x[m->arity > 1], x[m->arity - 1], m->parameters, n);
        convert(type, m->out_type, x[0], n);
        write_numbers(m->out, done, m->out_type, n, x[0]);
        at[last] += n;
        for (i64 axis = last; axis && at[axis] == m->shape[axis]; axis--) at[axis] = 0, at[axis - 1]++;
    }
}
PLAIN_KERNEL(apply_function, apply_args);

static void create_apply(Builder *b, Operator *op) {
    const i64 function = Apply_function(op->options);
    const int type = op->inputs[op->input_count - 1]->type;
    require(b, is_defined(function, type), "its function has no such kernel");
    require(b, op->input_count == 1 + (function >= Function_add) + (function >= Function_where),
            "its function does not take so many operands");
    for (i64 i = 0; i < op->input_count; i++)
        require(b, op->inputs[i]->type == (!i && function == Function_where ? TYPE_bool : type), "the types differ");
}

static void apply(Builder *b, const Operator *op) {
    const int count = (int)op->input_count;
    View walks[3] = {{0}}, shape = {0};
    for (int i = 0; i < count; i++) shape = joint_shape(b, shape, walks[i] = operand(b, i));
    const Order order = inherited_order(walks, count, shape);
    const View out = fresh(b, op->outputs[0]->type, shape, order);
    for (int i = 0; i < count; i++) walks[i] = permuted(broadcast(b, walks[i], out), order);
    coalesce(walks, count);
    Call *call = begin(b, &apply_function_kernel);
    apply_args *m = (apply_args *)&call->args;
    *m = (apply_args){.function = Apply_function(op->options),
                      .arity = count,
                      .out_type = out.type,
                      .rank = walks->rank,
                      .count = count_of(out)};
    call->complaint = (Complaint){"an integer is divided by zero"};
    memcpy(m->shape, walks->size, sizeof m->shape);
    for (size_t i = 0; i < 3; i++) m->parameters[i] = real_or(Apply_parameters(op->options), i, 0);
    for (int i = 0; i < count; i++) {
        bind(b, call, m->operands + i, walks[i]);
        memcpy(m->strides[i], walks[i].stride, sizeof walks[i].stride), m->types[i] = walks[i].type;
    }
    bind(b, call, &m->out, out);
    add_split(b, call, &m->block, m->count, 8, 64);
    give(b, 0, out);
}

static const OperatorKind Apply_kind = {1, 3, 1, 1, create_apply, apply};
