/* A checked file, as sessions need it. docs/format.md says what the parts mean. */
#pragma once
#include "runtime.h"
#include "schema_generated.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "weights are used where they lie, and are little-endian"
#endif

enum { FORMAT_VERSION = 2, NONE = -1 };
#define UNKNOWN INT64_MIN /* a dimension that no step has given a value yet */

/* Memory that is freed all at once. */
typedef struct Kept {
    _Alignas(max_align_t) struct Kept *next; /* the items follow; DLG_ALIGNMENT would waste a small chip's RAM */
} Kept;
int dlg_keep(const dlg_host *host, Kept **list, uint64_t count, size_t item_bytes, void *result); /* zeros */
void dlg_release_kept(const dlg_host *host, Kept *list);

typedef struct {
    const char *name;
    int64_t low, high;
    dlg_table formula; /* of a derived one */
} Dimension;

typedef struct {
    const char *name;
    dlg_tensor type; /* a size that varies is -1; `data` is a constant's, if it has been unpacked */
    dlg_table sizes; /* the Literal of its shape */
    dlg_quantization quantization;
    int64_t constant;
    uint64_t bytes; /* of a constant */
    int defined, readers;
    size_t last_step; /* that needs it; the number of steps, for an output */
} Value;

/* A graph with no nodes. */
typedef struct {
    Value *values;
    size_t count, input_count, output_count;
    Value **inputs, **outputs;
} Edges;

typedef struct Step {
    dlg_table table;
    size_t input_count, output_count;
    Value **edges; /* the inputs, then the outputs */
    /* For a step that computes: */
    struct Step *next; /* among the model's */
    struct Variant *owner; /* the method's variant, even for a step in a body */
    Backend *backend;
    void *executable;
    int created;
    size_t state_bytes, state_at;
    int32_t *updates;
    size_t number; /* among those of variants with control */
    /* For one that the runtime runs by itself: */
    int control; /* its ControlKind, or NONE */
    struct Variant *bodies;
    size_t body_count, carried, scanned;
    /* Where there is control, the dimensions that the first kind mentions, or that the second defines. */
    size_t *dimensions, dimension_count;
    const char **dimension_names;
} Step;

/* A body is one too. */
typedef struct Variant {
    Edges edges;
    int64_t *fixed; /* for each dimension, its size or NONE */
    Step *steps;
    size_t step_count;
    int owns_state; /* a backend does */
    int has_control; /* or is a body */
    size_t first_slot; /* if so, where its values start among those of all such variants */
} Variant;

enum { LEAF_TENSOR, LEAF_COMPLEX, LEAF_NUMBER }; /* the graph has a number n as the shape [n, 0] */

typedef struct {
    dlg_signature signature;
    Edges edges; /* its inputs: the arguments, then the state that it reads */
    uint8_t *kinds; /* of the arguments' leaves */
    size_t axes; /* of all the arguments together */
    Dimension *dimensions;
    const char **dimension_names;
    size_t dimension_count, shape_dimension_count; /* the second are those that the arguments give, and come first */
    size_t *states; /* for each input after the arguments */
    size_t *changed; /* for each output after the results, the input that it replaces */
    size_t changed_count, write_count;
    dlg_vector guards, cautions;
    Variant *variants;
    size_t variant_count;
} Method;

typedef struct Shared {
    struct Shared *next;
    Backend *backend;
    void *pointer;
} Shared;

struct dlg_model {
    dlg_runtime *runtime;
    const dlg_host *host;
    atomic_int users;
    const uint8_t *file, *data;
    size_t file_bytes, data_bytes;
    int opened; /* by path */
    dlg_buffer program;
    dlg_vector constants, attachments;
    Kept *kept;
    uint64_t claimed; /* memory that the file asks for without holding its bytes */
    Edges state; /* its outputs */
    size_t *state_at, state_bytes; /* in a session's block, which also holds the backends' */
    Method *methods;
    size_t method_count;
    Shared *shared;
    Step *steps, **last_step; /* those that compute */
    size_t slot_count, step_count; /* the values and those steps of variants with control */
    size_t generator; /* among the state; or past its end */
};

#define REQUIRE(condition, problem)                      \
    do {                                                 \
        if (!(condition)) return dlg_malformed(problem); \
    } while (0)
int dlg_malformed(const char *problem);
int dlg_check_limit(uint64_t found, uint64_t limit, const char *option, const char *what);

static inline uint64_t aligned(uint64_t bytes) { return (bytes + DLG_ALIGNMENT - 1) / DLG_ALIGNMENT * DLG_ALIGNMENT; }

/* container.c, checksum.c and structure.c: the checks before meaning. */
int dlg_open_container(dlg_model *model);
uint64_t dlg_checksum(const uint8_t *data, size_t bytes);
int dlg_check_structure(dlg_buffer *program, const dlg_options *limits);

/* values.c */
int dlg_check_constants(const dlg_model *model);
int dlg_read_blob(const dlg_model *model, dlg_table blob, dlg_blob *result);
/* `method` has the dimensions that its shapes may use; NULL allows none. */
int dlg_read_edges(dlg_model *model, const Method *method, dlg_table graph, Edges *edges);
int dlg_claim(dlg_model *model, uint64_t bytes);
void dlg_unpack(const dlg_model *model, const Value *constant, void *to);
/* Returns 0 if they are past 2^60. An empty axis counts as `empty`. */
int dlg_bytes_of(const dlg_tensor *tensor, int64_t empty, uint64_t *bytes);
int dlg_same_dtype(dlg_dtype a, dlg_dtype b);
const char *dlg_dtype_name(dlg_dtype dtype);
typedef struct {
    char text[160];
} TypeText;
TypeText dlg_type_text(const dlg_tensor *tensor);

/* sizes.c */
int dlg_find_dimensions(dlg_model *model, Method *method, dlg_table table);
size_t dlg_dimension_named(const Method *method, const char *name); /* or their count */
size_t dlg_dimension_alone(const Method *method, dlg_table size); /* the one that the size is, or their count */
int dlg_check_size(const Method *method, dlg_table size);
/* These return 0 on an overflow, a division by zero, or a dimension that is UNKNOWN. */
int dlg_evaluate(const Method *method, const int64_t *dimensions, dlg_table size, int64_t *result);
int dlg_evaluate_shape(const Method *method, const int64_t *dimensions, const Value *value, int64_t *shape);
/* Finds the dimensions from the arguments' shapes, one after another, and holds them to their bounds and guards. */
int dlg_bind_dimensions(const Method *method, const int64_t *shapes, int64_t *dimensions);

/* formulas.c */
int dlg_check_formula(const Method *method, dlg_table formula);
int dlg_derive_dimensions(const Method *method, int64_t *dimensions);

/* methods.c, steps.c and model.c */
int dlg_may_match(const dlg_tensor *a, const dlg_tensor *b);
int dlg_read_steps(dlg_model *model, const Method *method, Variant *owner, dlg_table table, Variant *variant);
int dlg_read_method(dlg_model *model, dlg_table table, Method *method);
int dlg_find_method(const dlg_model *model, const char *name, const Method **method);

/* plan.c: a variant, prepared for one set of sizes. One with control gets only its dimensions and results' types. */
typedef struct {
    enum { IN_ARGUMENT, IN_STATE, IN_CONSTANT, IN_WORK, IN_RESULT } home;
    uint64_t at; /* an index; or, in the working memory, an offset */
} Place;

typedef struct {
    void *plan;
    dlg_tensor *edges;
    int planned, changes_state;
} PlannedStep;

typedef struct Plan {
    struct Plan *next;
    Kept *kept;
    const Method *method;
    const Variant *variant;
    int64_t *shapes; /* the arguments', one after another */
    int64_t *dimensions;
    dlg_tensor *tensors; /* this and the next two are for each value */
    uint64_t *bytes;
    Place *places;
    Place *targets; /* for each output: where it is once the steps have run, and copies are made */
    PlannedStep *steps;
    dlg_tensor *results, *result_types; /* the second have no data */
    const char *warning;
    uint64_t *result_at, results_bytes, workspace_at, work_bytes;
} Plan;

int dlg_plan_create(const dlg_model *model, const Method *method, const int64_t *shapes, Plan **plan);
void dlg_plan_free(const dlg_model *model, Plan *plan);
int dlg_check_arena(const dlg_model *model, uint64_t bytes);
/* Fills in the tensor's shape, for which it has room. */
int dlg_size_value(const dlg_model *model, const Method *method, const int64_t *dimensions, const Value *value,
                   dlg_tensor *tensor, uint64_t *bytes);
