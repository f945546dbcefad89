/* Linear layers and matrix products. */
#include "layers.h"

typedef struct {
    Product product;
    i64 columns, depth;
    int parameters; /* operands after x: a scale, or that and a zero point */
} Linear;

static void pack_matrix(Builder *b, const Layer *layer, Packed *result) {
    const Weight *w = &layer->weight;
    pack_panels(b, layer, filters_of(b, layer, result->form.layout == CODE_PANELS), w->size[1], 1, result);
}

static Product matrix_product(Builder *b, const Layer *layer, const Packed **panels, int codes) {
    *panels = packed(b, layer, (Form){codes ? CODE_PANELS : panel_layout(layer)}, pack_matrix);
    return dense_product(b, layer, *panels, layer->weight.size[1]);
}

/* Codes that are quantized at run time, by symmetric weights with one scale for each column. */
static Product dynamic_product(Builder *b, const Layer *layer) {
    const Weight *w = &layer->weight;
    const Packed *panels;
    require(b, is_code((int)w->type) && w->blocks[1] == 1, "its weight has no such kernel");
    Product product = matrix_product(b, layer, &panels, 1);
    gemm_args *g = &product.args;
    float *scales = g->scale = column_vector(b, layer, NULL);
    for (i64 i = 0; i < layer->columns; i++) scales[i] = scale_at(w, i / (w->size[0] / w->blocks[0]));
    g->initial = panels->own, g->x_type = layer->x_type;
    *(b->isa->codes == PAIRED_CODES ? &g->sums : &g->column_factor) = panels->sums;
    return product;
}

static void create_linear(Builder *b, Operator *op) {
    const Layer layer = read_layer(b, Linear_layer(op->options), 2, 1, 0);
    const i64 kind = Linear_product(op->options);
    const int parameters = kind == Product_grouped ? 1 : kind >= Product_dynamic_codes ? 2 : 0;
    const int takes_codes = parameters || kind == Product_codes;
    const Packed *panels;
    Linear *linear = op->own = allocate(b, &b->program->memory, sizeof *linear);
    require(b, kind < Product_COUNT && !layer.multipliers == (kind != Product_codes), "its product is unknown");
    require(b,
            kind == Product_grouped ? layer.x_type == TYPE_int8
            : takes_codes           ? is_code((int)layer.x_type)
                                    : layer.x_type == TYPE_float32,
            "its input is of the wrong type");
    const i64 residuals = op->input_count - 1 - parameters;
    require(b, !residuals || (residuals == 1 && layer.epilogue.out_type == TYPE_float32),
            "it has too many or too few operands");
    for (int i = 1; i <= parameters; i++)
        require(b, op->inputs[i]->type == (i == 1 ? TYPE_float32 : TYPE_int32),
                "the scale is float32 and the zero point int32");
    *linear = (Linear){.columns = layer.columns, .depth = layer.weight.size[1], .parameters = parameters};
    if (kind == Product_grouped) linear->product = chunked_product(b, &layer, Linear_bits(op->options));
    else if (kind == Product_dynamic_codes) linear->product = dynamic_product(b, &layer);
    else if (kind <= Product_codes) linear->product = matrix_product(b, &layer, &panels, takes_codes);
    else linear->product = grouped_product(b, &layer, Linear_bits(op->options), parameters != 0);
}

/* Links the scales of codes [..., groups, size], and returns those as rows. */
static View joined_groups(Builder *b, Call *call, View codes) {
    gemm_args *g = &call->args.gemm;
    require(b, codes.rank >= 2, "the codes have no groups");
    g->group = codes.size[codes.rank - 1];
    require_sizes(b, g->group % GROUP_CHUNK == 0, "a group is not a multiple of 32 long");
    bind(b, call, &g->row_scale, dense(b, broadcast(b, operand(b, 1), resized(codes, codes.rank - 1, 1)), NATURAL));
    return reshaped(b, codes, appended(leading(codes, codes.rank - 2), span(codes, codes.rank - 2, codes.rank)));
}

static void linear(Builder *b, const Operator *op) {
    const Linear *own = op->own;
    Call *call = begin_product(b, &own->product);
    const View x = own->parameters == 1 ? joined_groups(b, call, operand(b, 0)) : operand(b, 0);
    require_sizes(b, x.rank && x.size[x.rank - 1] == own->depth, "the input's width differs from the weight's");
    const View out = fresh(b, op->outputs[0]->type, resized(x, x.rank - 1, own->columns), NATURAL);
    const i64 rows = span(x, 0, x.rank - 1);
    gemm_args *g = &call->args.gemm;
    if (own->parameters == 2) {
        g->per_row = count_of(operand(b, 1)) > 1 || count_of(operand(b, 2)) > 1;
        for (int i = 1; i <= 2; i++) {
            const View parameter = broadcast(b, operand(b, i), resized(x, x.rank - 1, 1));
            bind(b, call, i == 1 ? &g->row_scale : &g->row_zero, g->per_row ? dense(b, parameter, NATURAL) : parameter);
        }
    }
    const View source = as_rows(b, x, SHAPE(rows, own->depth));
    g->x_stride = source.stride[0], g->out_stride = own->columns;
    bind(b, call, &g->x, source), bind(b, call, &g->out, out);
    if (op->input_count > 1 + own->parameters) {
        const View residual = float_operand(b, op->input_count - 1);
        require_sizes(b, count_of(residual) == count_of(out), "the residual has another size");
        bind(b, call, &g->residual, dense(b, residual, NATURAL));
    }
    add_product(b, call, rows, own->columns, own->depth, 1);
    give(b, 0, reshaped(b, out, result_type(b, 0))); /* reshapes may lie between the layer and what is fused to it */
}

/* [..., depth, columns] as [..., panels, depth, panel], with zeros past the last column. */
static View as_panels(Builder *b, View right) {
    const int axis = right.rank - 2;
    const i64 panel = b->isa->panel, depth = right.size[axis], columns = right.size[axis + 1];
    const i64 whole = columns / panel, rest = columns % panel;
    const View stack = leading(right, axis);
    const View panels =
        fresh(b, TYPE_float32, appended(appended(appended(stack, blocks(columns, panel)), depth), panel), NATURAL);
    Order swapped = NATURAL;
    swapped.axis[axis] = axis + 1, swapped.axis[axis + 1] = axis;
    if (rest) copy_into(b, scalar(b, &ZERO), sliced(panels, axis, whole, 1, 1));
    for (int ragged = 0; ragged < 2; ragged++) {
        const i64 first = ragged ? whole : 0, count = ragged ? 1 : whole, width = ragged ? rest : panel;
        if (!count || !width) continue;
        const View part = reshaped(b, sliced(right, axis + 1, first * panel, count * width, 1),
                                   appended(appended(appended(stack, depth), count), width));
        copy_into(b, permuted(part, swapped), sliced(sliced(panels, axis, first, count, 1), axis + 2, 0, width, 1));
    }
    return panels;
}

static void matmul(Builder *b, const Operator *op) {
    View left = float_operand(b, 0), right = float_operand(b, 1);
    require(b, left.rank >= 2 && right.rank >= 2, "the operands are not matrices");
    require(b, left.rank < MAX_RANK && right.rank < MAX_RANK, "the rank leaves no axis for panels");
    View stack = joint_shape(b, leading(left, left.rank - 2), leading(right, right.rank - 2));
    i64 rows = left.size[left.rank - 2];
    const i64 depth = left.size[left.rank - 1], columns = right.size[right.rank - 1];
    require_sizes(b, right.size[right.rank - 2] == depth, "the inner sizes differ");
    const View out = fresh(b, TYPE_float32, appended(appended(stack, rows), columns), NATURAL);
    give(b, 0, out);
    if (!depth) copy_into(b, scalar(b, &ZERO), out);
    if (!depth || !count_of(out)) return;
    if (span(right, 0, right.rank - 2) == 1) { /* one matrix for all: a single tall product */
        rows *= count_of(stack), stack.rank = 0;
        left = reshaped(b, left, SHAPE(rows, depth)), right = reshaped(b, right, SHAPE(depth, columns));
    }
    const i64 batches = count_of(stack);
    left = as_rows(b, broadcast(b, left, appended(appended(stack, rows), depth)), SHAPE(batches, rows, depth));
    const View panels = as_panels(b, broadcast(b, right, appended(appended(stack, depth), columns)));
    Call *call = begin(b, &b->isa->f32_gemm);
    gemm_args *g = &call->args.gemm;
    *g = (gemm_args){.x_batch = left.stride[0],
                     .x_stride = left.stride[1],
                     .out_stride = columns,
                     .out_batch = rows * columns,
                     .weight_batch_bytes = 4 * count_of(panels) / batches,
                     .epilogue = {.low = -INFINITY, .high = INFINITY}};
    bind(b, call, &g->x, left), bind(b, call, &g->weight, panels), bind(b, call, &g->out, out);
    add_product(b, call, rows, columns, depth, batches);
}

static const OperatorKind Linear_kind = {1, 4, 1, 1, create_linear, linear};
static const OperatorKind MatMul_kind = {2, 2, 1, 1, NULL, matmul};
