/* Dimensions that are computed in floating point, such as int(0.7 * height), and rounded as Python rounds them. */
#include "model.h"

enum { FLOOR, CEIL, TRUNC, ROUND, ADD, MUL, DIV, MINIMUM, MAXIMUM, EQ, LE, FUNCTION_COUNT };
static const char *const FUNCTIONS[] = {"floor", "ceil",    "trunc",   "round", "add", "mul",
                                        "div",   "minimum", "maximum", "eq",    "le"};
static const double LARGEST = 0x1p62;

static int function_of(dlg_vector items) {
    int found = 0;
    while (found < FUNCTION_COUNT && strcmp(FUNCTIONS[found], Literal_text(dlg_item_table(items, 0)))) found++;
    return found;
}

int dlg_check_formula(const Method *method, dlg_table formula) {
    const dlg_vector items = Literal_items(formula);
    if (Literal_kind(formula) == LiteralKind_Float) {
        REQUIRE(Literal_floats(formula).count, "a formula's number is missing");
        return DLG_OK;
    }
    if (Literal_kind(formula) != LiteralKind_Tuple) return dlg_check_size(method, formula);
    REQUIRE(
        items.count && function_of(items) < FUNCTION_COUNT && items.count == (function_of(items) <= ROUND ? 2u : 3u),
        "a formula calls no known function");
    for (size_t i = 1; i < items.count; i++) TRY(dlg_check_formula(method, dlg_item_table(items, i)));
    return DLG_OK;
}

/* Operands are under LARGEST, so a cast rounds toward zero, and no maths library is needed. */
static double apply(int function, double a, double b) {
    const double down = (double)(int64_t)a - ((double)(int64_t)a > a), rest = a - down;
    switch (function) {
        case FLOOR: return down;
        case CEIL: return down + (down < a);
        case TRUNC: return (double)(int64_t)a;
        case ROUND: return down + (rest > 0.5 || (rest == 0.5 && (int64_t)down % 2));
        case ADD: return a + b;
        case MUL: return a * b;
        case DIV: return b != 0 ? a / b : LARGEST;
        case MINIMUM: return a < b ? a : b;
        case MAXIMUM: return a > b ? a : b;
        default: return function == EQ ? a == b : a <= b;
    }
}

static int evaluate(const Method *method, const int64_t *dimensions, dlg_table formula, double *result) {
    const dlg_vector items = Literal_items(formula);
    double operands[2] = {0, 0};
    int64_t size;
    if (Literal_kind(formula) == LiteralKind_Float) {
        *result = dlg_item_real(Literal_floats(formula), 0);
    } else if (Literal_kind(formula) == LiteralKind_Tuple) {
        for (size_t i = 1; i < items.count; i++)
            if (!evaluate(method, dimensions, dlg_item_table(items, i), operands + i - 1)) return 0;
        *result = apply(function_of(items), operands[0], operands[1]);
    } else {
        if (!dlg_evaluate(method, dimensions, formula, &size)) return 0;
        *result = (double)size;
    }
    return *result > -LARGEST && *result < LARGEST;
}

int dlg_derive_dimensions(const Method *method, int64_t *dimensions) {
    for (size_t i = method->shape_dimension_count; i < method->dimension_count; i++) {
        const Dimension *dimension = method->dimensions + i;
        double value;
        if (!dimension->formula.at) continue;
        if (!evaluate(method, dimensions, dimension->formula, &value) ||
            (dimensions[i] = (int64_t)value) < dimension->low || dimensions[i] > dimension->high)
            return dlg_fail(DLG_ERROR_INPUT,
                            "the model cannot run with these sizes: %.80s would have no possible value",
                            dimension->name);
    }
    return DLG_OK;
}
