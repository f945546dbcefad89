/* Matrix products in groups whose sizes are known only as a call runs. Each task finds its group, and hands that to a
 * linear layer's kernel, so the weights of a group with no rows are never read. */

enum { MOST_EXPERT_ROWS = 96 }; /* at a time, so that they stay in the second-level cache */

typedef struct {
    Product *products; /* one for each expert; or one for all, without its weight, if weights are operands */
    i64 count, columns, depth;
} Experts;

typedef struct {
    void *out, *x, *edges, *panels;
    const Product *products;
    i64 count, rows, columns, depth, x_stride, panel, slots, across;
} experts_args;

static gemm_args expert_call(const experts_args *e, const Product *product, i64 rows) {
    gemm_args g = product->args;
    g.rows = rows, g.columns = g.out_stride = e->columns, g.depth = e->depth, g.x_stride = e->x_stride;
    g.row_unit = g.layers = 1, g.down = blocks(rows, MOST_EXPERT_ROWS), g.across = e->across;
    return g;
}

/* Slot i is the i-th expert that has rows. The last task clears the rows that belong to none. */
static void run_experts(const void *args, i64 task, const Worker *worker) {
    const experts_args *e = args;
    const i64 *edges = e->edges;
    const i64 used = edges[e->count] * e->columns, rest = e->rows * e->columns - used;
    if (task == e->slots * e->across) return (void)memset((float *)e->out + used, 0, 4 * (size_t)rest);
    i64 expert = 0;
    for (i64 skipped = 0; expert < e->count; expert++)
        if (edges[expert] < edges[expert + 1] && skipped++ == task / e->across) break;
    if (expert == e->count) return;
    const Product *product = e->products + (e->panels ? 0 : expert);
    gemm_args g = expert_call(e, product, edges[expert + 1] - edges[expert]);
    g.x = (float *)e->x + edges[expert] * e->x_stride, g.out = (float *)e->out + edges[expert] * e->columns;
    if (e->panels) g.weight = (float *)e->panels + expert * round_up(e->columns, e->panel) * e->depth;
    if (g.rows > 12) g.layers = blocks(g.depth, LAYER_DEPTH);
    for (i64 block = 0; block < g.down; block++) product->kernel->run(&g, block * e->across + task % e->across, worker);
}

static i64 experts_scratch(const void *args) {
    const experts_args *e = args;
    const gemm_args g = expert_call(e, e->products, e->rows);
    return e->products->kernel->scratch_bytes(&g);
}

/* A task is one panel of one group. A panel's rows are the depth, so a run of them is a panel too. */
static void run_segments(const void *args, i64 task, const Worker *worker) {
    const experts_args *e = args;
    const i64 group = task / e->across, column = task % e->across * e->panel, *edges = (const i64 *)e->edges + group;
    gemm_args g = expert_call(e, e->products, e->rows);
    g.depth = edges[1] - edges[0], g.columns = min(e->panel, e->columns - column), g.down = g.across = 1;
    g.x = (float *)e->x + *edges, g.out = (float *)e->out + group * e->rows * e->columns + column;
    g.weight = (float *)e->panels + column * e->depth + *edges * e->panel;
    if (g.depth) e->products->kernel->run(&g, 0, worker);
    for (i64 row = 0; !g.depth && row < e->rows; row++)
        memset((float *)g.out + row * e->columns, 0, 4 * (size_t)g.columns);
}

_Static_assert(sizeof(experts_args) <= sizeof(Args), "a call has room for these");
static const Kernel experts_kernel = {"experts", sizeof(experts_args), run_experts, experts_scratch};
static const Kernel segments_kernel = {"segments", sizeof(experts_args), run_segments, NULL};

static Weight weight_of_expert(const Weight *all, i64 expert) {
    const i64 count = row_length(all),
              first = expert / (all->size[0] / all->blocks[0]) * all->blocks[1] * all->blocks[3];
    Weight w = *all;
    w.data = (const char *)w.data + expert * (w.nibbles ? count / 2 : count * type_bytes(w.type));
    if (w.scales) w.scales = (const char *)w.scales + first * type_bytes(w.scale_type);
    if (w.zero_points) w.zero_points += first;
    w.size[0] = all->size[1], w.size[1] = all->size[3], w.blocks[0] = all->blocks[1], w.blocks[1] = all->blocks[3];
    w.size[3] = w.blocks[3] = 1;
    return w;
}

static void create_experts(Builder *b, Operator *op) {
    const dlg_table matrix = Experts_matrix(op->options);
    Experts *own = op->own = zeros(b, &b->program->memory, 1, sizeof *own);
    require(b, op->input_count == (matrix.at ? 2 : 3) && !(matrix.at && Experts_segments(op->options)),
            "it has too many or too few operands");
    if (!matrix.at) {
        own->products = allocate(b, &b->program->memory, sizeof(Product));
        *own->products = (Product){&b->isa->f32_gemm, {.epilogue = {.low = -INFINITY, .high = INFINITY}}};
        return;
    }
    const Weight all = read_weight(b, Matrix_weight(matrix), 4);
    require(b, all.size[2] == 1 && (!all.nibbles || row_length(&all) % 2 == 0), "the weight's sizes are wrong");
    own->count = all.size[0], own->columns = all.size[1], own->depth = all.size[3];
    own->products = zeros(b, &b->program->memory, own->count, sizeof(Product));
    for (i64 expert = 0; expert < own->count; expert++) {
        const Layer layer = float_layer(weight_of_expert(&all, expert));
        own->products[expert] = float_product(b, &layer, Matrix_bits(matrix));
        free_heap(b->machine->host, &b->brief);
    }
}

static void experts(Builder *b, const Operator *op) {
    const Experts *own = op->own;
    const int segments = Experts_segments(op->options) != 0;
    const View given = float_operand(b, 0), ends = integer_vector(b, 1);
    require(b, given.rank == 2, "an operand is not a matrix");
    const View x = as_rows(b, given, given);
    const i64 count = ends.size[0], rows = x.size[0], depth = x.size[1];
    View weights = SHAPE(own->count, own->depth, own->columns);
    if (op->input_count == 3) {
        weights = float_operand(b, 2);
        require(b, weights.rank == 3 - segments, "the weights' rank is wrong");
        if (!segments) weights = permuted(weights, (Order){{0, 2, 1}});
    }
    const i64 columns = weights.size[weights.rank - 1], panels = blocks(columns, b->isa->panel);
    require_sizes(b, same_shape(weights, segments ? SHAPE(depth, columns) : SHAPE(count, depth, columns)),
                  "the weights do not fit");
    const View out = fresh(b, TYPE_float32, segments ? SHAPE(count, rows, columns) : SHAPE(rows, columns), NATURAL);
    const View edges = checked_edges(b, ends, segments ? depth : rows, 1, 0, 0);
    give(b, 0, out);
    if (!depth || !count) copy_into(b, scalar(b, &ZERO), out);
    if (!depth || !count || !count_of(out)) return;
    Call *call = begin(b, segments ? &segments_kernel : &experts_kernel);
    experts_args *e = (experts_args *)&call->args;
    /* One expert may get all the rows, so each is cut for all the threads. */
    const i64 threads = threads_for(b, (double)(max(rows, 4) * columns) * (double)depth / PRODUCTS_PER_ELEMENT);
    *e = (experts_args){.products = own->products,
                        .count = count,
                        .rows = rows,
                        .columns = columns,
                        .depth = depth,
                        .x_stride = x.stride[0],
                        .panel = b->isa->panel,
                        .slots = min(count, rows),
                        .across = segments ? panels : min(panels, threads)};
    if (op->input_count == 3) bind(b, call, &e->panels, as_panels(b, weights));
    bind(b, call, &e->x, x), bind(b, call, &e->edges, edges), bind(b, call, &e->out, out);
    add_call(b, call, segments ? count * panels : e->slots * e->across + 1);
}

static const OperatorKind Experts_kind = {2, 3, 1, 1, create_experts, experts};
