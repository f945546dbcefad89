/* Size expressions, and the named dimensions that a call's shapes give. */
#include <stdio.h>

#include "model.h"

enum { FLOORDIV, MOD, MIN, MAX, EQ, LE, FUNCTION_COUNT };
static const char *const FUNCTIONS[] = {"floordiv", "mod", "min", "max", "eq", "le"};

static int function_of(dlg_table call) {
    int found = 0;
    while (found < FUNCTION_COUNT && strcmp(FUNCTIONS[found], Literal_text(call))) found++;
    return found;
}

size_t dlg_dimension_named(const Method *method, const char *name) {
    size_t found = 0;
    while (found < method->dimension_count && strcmp(method->dimensions[found].name, name)) found++;
    return found;
}

static size_t dimension_of(const Method *method, dlg_table symbol) {
    return dlg_dimension_named(method, Literal_text(symbol));
}

static Dimension bounds_of(dlg_table symbol) {
    const dlg_vector bounds = Literal_ints(symbol);
    return (Dimension){Literal_text(symbol),
                       bounds.count ? dlg_item_int(bounds, 0) : 0,
                       bounds.count > 1 ? dlg_item_int(bounds, 1) : INT64_MAX,
                       {0}};
}

int dlg_check_size(const Method *method, dlg_table size) {
    const dlg_vector numbers = Literal_ints(size), items = Literal_items(size);
    const int64_t kind = Literal_kind(size);
    if (kind == LiteralKind_Symbol) {
        REQUIRE(method && dimension_of(method, size) < method->dimension_count, "no input's shape gives a dimension");
        const Dimension known = method->dimensions[dimension_of(method, size)], here = bounds_of(size);
        REQUIRE(known.low == here.low && known.high == here.high, "a dimension has two different bounds");
    } else if (kind == LiteralKind_Call) {
        REQUIRE(function_of(size) < FUNCTION_COUNT && items.count == 2, "a size calls no known function");
        for (size_t i = 0; i < 2; i++) TRY(dlg_check_size(method, dlg_item_table(items, i)));
    } else if (kind == LiteralKind_Sum) {
        REQUIRE(numbers.count == items.count, "a size's terms and factors differ in number");
        for (size_t i = 0; i < items.count; i++) {
            const dlg_table term = dlg_item_table(items, i);
            const dlg_vector atoms = Literal_items(term);
            const int constant = Literal_kind(term) == LiteralKind_Ints && !Literal_ints(term).count && !atoms.count;
            REQUIRE(constant || Literal_kind(term) == LiteralKind_Tuple, "a term of a size is not a product");
            for (size_t j = 0; j < atoms.count; j++) TRY(dlg_check_size(method, dlg_item_table(atoms, j)));
        }
    } else {
        REQUIRE((kind == LiteralKind_Int || kind == LiteralKind_Bool) && numbers.count, "a size is not a number");
    }
    return DLG_OK;
}

static int add(int64_t a, int64_t b, int64_t *sum) {
    if (b > 0 ? a > INT64_MAX - b : a < -INT64_MAX - b) return 0;
    return *sum = a + b, 1;
}

static int multiply(int64_t a, int64_t b, int64_t *product) {
    if (a == INT64_MIN || b == INT64_MIN || (b && (a < 0 ? -a : a) > INT64_MAX / (b < 0 ? -b : b))) return 0;
    return *product = a * b, 1;
}

/* Division rounds down, as in Python. */
static int apply(int function, int64_t a, int64_t b, int64_t *result) {
    if (function <= MOD && (!b || a == INT64_MIN)) return 0;
    const int rounds_up = function <= MOD && a % b && (a < 0) != (b < 0);
    switch (function) {
        case FLOORDIV: return *result = a / b - rounds_up, 1;
        case MOD: return *result = a % b + (rounds_up ? b : 0), 1;
        case MIN: return *result = a < b ? a : b, 1;
        case MAX: return *result = a > b ? a : b, 1;
        default: return *result = function == EQ ? a == b : a <= b, 1;
    }
}

int dlg_evaluate(const Method *method, const int64_t *dimensions, dlg_table size, int64_t *result) {
    const dlg_vector numbers = Literal_ints(size), items = Literal_items(size);
    int64_t a, b;
    switch (Literal_kind(size)) {
        case LiteralKind_Symbol: return (*result = dimensions[dimension_of(method, size)]) != UNKNOWN;
        case LiteralKind_Call:
            return dlg_evaluate(method, dimensions, dlg_item_table(items, 0), &a) &&
                   dlg_evaluate(method, dimensions, dlg_item_table(items, 1), &b) &&
                   apply(function_of(size), a, b, result);
        case LiteralKind_Sum:
            *result = 0;
            for (size_t i = 0; i < items.count; i++) {
                const dlg_vector atoms = Literal_items(dlg_item_table(items, i));
                a = dlg_item_int(numbers, i);
                for (size_t j = 0; j < atoms.count; j++)
                    if (!dlg_evaluate(method, dimensions, dlg_item_table(atoms, j), &b) || !multiply(a, b, &a))
                        return 0;
                if (!add(*result, a, result)) return 0;
            }
            return 1;
        default: return *result = dlg_item_int(numbers, 0), 1;
    }
}

int dlg_evaluate_shape(const Method *method, const int64_t *dimensions, const Value *value, int64_t *shape) {
    for (int axis = 0; axis < value->type.ndim; axis++)
        if ((shape[axis] = value->type.shape[axis]) == NONE &&
            !dlg_evaluate(method, dimensions, dlg_item_table(Literal_items(value->sizes), (size_t)axis), shape + axis))
            return 0;
    return 1;
}

/* A size that is step * symbol + offset, with a positive step, fixes the symbol. For any other, `step` is 0. */
typedef struct {
    dlg_table symbol;
    int64_t step, offset;
} Line;

static Line line_of(dlg_table size) {
    const dlg_vector factors = Literal_ints(size), terms = Literal_items(size);
    Line line = {size, Literal_kind(size) == LiteralKind_Symbol, 0};
    if (Literal_kind(size) != LiteralKind_Sum || terms.count > 2 || factors.count != terms.count) return line;
    for (size_t i = 0; i < terms.count; i++) {
        const dlg_vector atoms = Literal_items(dlg_item_table(terms, i));
        const int64_t factor = dlg_item_int(factors, i);
        if (!atoms.count && factor != INT64_MIN) line.offset = factor;
        else if (line.step || atoms.count != 1 || factor <= 0) return (Line){size, 0, 0};
        else if (Literal_kind(dlg_item_table(atoms, 0)) != LiteralKind_Symbol) return (Line){size, 0, 0};
        else line.symbol = dlg_item_table(atoms, 0), line.step = factor;
    }
    return line;
}

size_t dlg_dimension_alone(const Method *method, dlg_table size) {
    const Line line = line_of(size);
    return line.step == 1 && !line.offset ? dimension_of(method, line.symbol) : method->dimension_count;
}

static void add_dimension(Method *method, Dimension dimension) {
    method->dimension_names[method->dimension_count] = dimension.name;
    method->dimensions[method->dimension_count++] = dimension;
}

static int add_listed_dimensions(Method *method, dlg_vector listed) {
    for (size_t i = 0; i < listed.count; i++) {
        const dlg_table size = Dimension_size(dlg_item_table(listed, i));
        Dimension found = bounds_of(size);
        REQUIRE(Literal_kind(size) == LiteralKind_Symbol, "a dimension has no name");
        REQUIRE(dimension_of(method, size) == method->dimension_count, "a dimension is given twice");
        REQUIRE(found.low > UNKNOWN && found.low <= found.high, "a dimension has impossible bounds");
        if ((found.formula = Dimension_formula(dlg_item_table(listed, i))).at)
            TRY(dlg_check_formula(method, found.formula));
        add_dimension(method, found);
    }
    return DLG_OK;
}

/* The state's sizes are fixed, so every type of the method's inputs that varies is an argument's. */
int dlg_find_dimensions(dlg_model *model, Method *method, dlg_table table) {
    const dlg_vector types = Graph_types(Method_inputs(table)), listed = Method_dimensions(table);
    size_t most = listed.count;
    for (size_t i = 0; i < types.count; i++) most += Literal_items(Type_shape(dlg_item_table(types, i))).count;
    TRY(dlg_keep(model->host, &model->kept, most, sizeof(Dimension), &method->dimensions));
    TRY(dlg_keep(model->host, &model->kept, most, sizeof(char *), &method->dimension_names));
    for (size_t i = 0; i < types.count; i++) {
        const dlg_vector axes = Literal_items(Type_shape(dlg_item_table(types, i)));
        for (size_t axis = 0; axis < axes.count; axis++) {
            const Line line = line_of(dlg_item_table(axes, axis));
            if (!line.step || dimension_of(method, line.symbol) < method->dimension_count) continue;
            const Dimension found = bounds_of(line.symbol);
            REQUIRE(found.low >= 0 && found.low <= found.high, "a dimension has impossible bounds");
            add_dimension(method, found);
        }
    }
    method->shape_dimension_count = method->dimension_count;
    return add_listed_dimensions(method, listed);
}

static int bind_argument(const Method *method, const Value *input, const int64_t *shape, int64_t *dimensions) {
    for (int axis = 0; axis < input->type.ndim; axis++) {
        if (input->type.shape[axis] != NONE) continue;
        const Line line = line_of(dlg_item_table(Literal_items(input->sizes), (size_t)axis));
        const size_t which = line.step ? dimension_of(method, line.symbol) : 0;
        if (!line.step || dimensions[which] != NONE) continue;
        const Dimension bounds = method->dimensions[which];
        int64_t steps = NONE;
        if (add(shape[axis], -line.offset, &steps) && steps % line.step == 0) dimensions[which] = steps / line.step;
        if (dimensions[which] >= bounds.low && dimensions[which] <= bounds.high) continue;
        char most[32] = " up", rule[64] = "";
        if (bounds.high < INT64_MAX) snprintf(most, sizeof most, " to %lld", (long long)bounds.high);
        if (line.step > 1 || line.offset)
            snprintf(rule, sizeof rule, "%lld + %lld * ", (long long)line.offset, (long long)line.step);
        return dlg_fail(DLG_ERROR_INPUT,
                        "the input %.80s has size %lld on axis %d, which must be %s%.80s, with %.80s from %lld%s; "
                        "export with wider bounds to allow it",
                        input->name, (long long)shape[axis], axis, rule, bounds.name, bounds.name,
                        (long long)bounds.low, most);
    }
    return DLG_OK;
}

static int check_argument(const Method *method, const Value *input, const int64_t *shape, const int64_t *dimensions) {
    int64_t wanted[MAX_RANK];
    if (!dlg_evaluate_shape(method, dimensions, input, wanted))
        return dlg_fail(DLG_ERROR_INPUT, "the input %.80s can have no shape at these sizes; use others", input->name);
    for (int axis = 0; axis < input->type.ndim; axis++)
        if (wanted[axis] != shape[axis])
            return dlg_fail(DLG_ERROR_INPUT, "the input %.80s has size %lld on axis %d, which must be %lld%s",
                            input->name, (long long)shape[axis], axis, (long long)wanted[axis],
                            input->type.shape[axis] == NONE ? ", to match the other sizes"
                                                            : "; export with dynamic_shapes to vary it");
    return DLG_OK;
}

int dlg_bind_dimensions(const Method *method, const int64_t *shapes, int64_t *dimensions) {
    Value *const *inputs = method->edges.inputs;
    for (size_t i = 0; i < method->dimension_count; i++)
        dimensions[i] = i < method->shape_dimension_count ? NONE : UNKNOWN;
    for (size_t i = 0, at = 0; i < method->signature.input_count; at += (size_t)inputs[i++]->type.ndim)
        TRY(bind_argument(method, inputs[i], shapes + at, dimensions));
    for (size_t i = 0; i < method->shape_dimension_count; i++)
        if (dimensions[i] == NONE)
            return dlg_fail(DLG_ERROR_FORMAT, "no input's shape gives the dimension %.80s; lower the model again",
                            method->dimensions[i].name);
    for (size_t i = 0, at = 0; i < method->signature.input_count; at += (size_t)inputs[i++]->type.ndim)
        TRY(check_argument(method, inputs[i], shapes + at, dimensions));
    TRY(dlg_derive_dimensions(method, dimensions));
    for (size_t i = 0; i < method->guards.count; i++) {
        const dlg_table guard = dlg_item_table(method->guards, i);
        int64_t holds;
        if (!dlg_evaluate(method, dimensions, Guard_condition(guard), &holds) || !holds)
            return dlg_fail(DLG_ERROR_INPUT,
                            "the model was exported for sizes where %.400s; use other sizes, or export it again for "
                            "these if PyTorch takes them",
                            Guard_text(guard));
    }
    return DLG_OK;
}
