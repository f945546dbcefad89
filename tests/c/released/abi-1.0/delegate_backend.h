/* The backend ABI of delegate_sdk. See docs/abi.md.
 *
 * A backend library exports one function, dlg_backend_entry, and links to nothing of ours. Copy this header into it.
 *
 * A struct that starts with `size` only ever gains fields at its end, with a new minor version: read a later field
 * only if DLG_HAS says that it is there. The other structs never change. */
#ifndef DELEGATE_BACKEND_H
#define DELEGATE_BACKEND_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLG_ABI_MAJOR 1
#define DLG_ABI_MINOR 0
#define DLG_ALIGNMENT 64 /* of allocations, blobs, workspaces and state */
#define DLG_HAS(pointer, field) \
    ((size_t)((const char *)(&(pointer)->field + 1) - (const char *)(pointer)) <= (pointer)->size)

#if defined(__GNUC__)
#define DLG_EXPORT __attribute__((visibility("default")))
#define DLG_PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))
#else
#define DLG_EXPORT
#define DLG_PRINTF(format_at)
#endif

/* For the FlatBuffers reader below. Inlined, it would double a small backend. */
#if defined(DLG_ONE_READER) /* a library of many files keeps one copy, if it is linked with --gc-sections */
#define DLG_LOCAL __attribute__((weak))
#elif defined(__GNUC__)
#define DLG_LOCAL static __attribute__((noinline, unused))
#else
#define DLG_LOCAL static inline
#endif

/* What functions return. */
enum {
    DLG_OK = 0,
    DLG_ERROR_INPUT = 1, /* a call's arguments do not fit the model */
    DLG_ERROR_FORMAT = 2, /* a file or a payload is damaged, too new, or past a limit */
    DLG_ERROR_BACKEND = 3, /* a backend is missing, does not fit, or failed */
    DLG_ERROR_MEMORY = 4,
    DLG_ERROR_USAGE = 5, /* a wrong option or handle, or a session that needs a reset */
    /* For a backend's `run`: as DLG_ERROR_INPUT, and it has changed no state, so the session needs no reset. */
    DLG_REFUSED = 6
};

/* These have the layouts and numbers of DLPack's DLDataType, DLDevice and DLTensor. */
enum { DLG_INT = 0, DLG_UINT = 1, DLG_FLOAT = 2, DLG_BFLOAT = 4, DLG_COMPLEX = 5, DLG_BOOL = 6 };
enum { DLG_CPU = 1 };
typedef struct {
    uint8_t code, bits;
    uint16_t lanes; /* 1 */
} dlg_dtype;
typedef struct {
    int32_t device_type, device_id;
} dlg_device;
typedef struct {
    void *data;
    dlg_device device;
    int32_t ndim;
    dlg_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for dense */
    uint64_t byte_offset;
} dlg_tensor;

/* One task of several. `thread` is below the host's `threads`, and tasks that run at once have different ones. */
typedef void (*dlg_task)(void *context, int64_t index, int thread);

/* What a backend may use. It lasts until the last executable is destroyed, and any thread may call it. */
typedef struct dlg_host dlg_host;
struct dlg_host {
    size_t size;
    int threads;
    void *(*allocate)(const dlg_host *host, size_t bytes); /* NULL if there is no memory */
    void (*release)(const dlg_host *host, void *memory); /* takes NULL */
    /* Runs tasks 0 to count - 1, and returns when all are done. */
    void (*parallel)(const dlg_host *host, dlg_task task, void *context, int64_t count);
    /* Records why this thread's call failed, and returns `status`. Call it from the entry, not from a task. */
    int (*fail)(int status, const char *format, ...) DLG_PRINTF(2);
};

typedef struct {
    const char *name;
    const void *data;
    size_t bytes;
} dlg_blob;

/* A step as it was lowered. The bytes of `data` and of the blobs last until `destroy`; the rest, only during `create`.
 * The host has checked none of them, since only the backend knows what they mean. */
typedef struct {
    size_t size;
    const dlg_host *host;
    const void *data; /* Payload.data */
    size_t data_bytes;
    const char *target;
    const dlg_blob *blobs; /* in the order of Payload.blobs */
    size_t blob_count;
    const dlg_tensor *inputs, *outputs; /* with no data; a size that varies is -1 */
    size_t input_count, output_count;
    /* With DLG_UPDATES_IN_PLACE: for each output, the input whose very memory it may be given, or -1. Else all -1. */
    const int32_t *updates;
    /* One pointer for all of this backend's steps in the model, at first NULL. The backend frees what it puts there. */
    void **shared;
} dlg_step;

/* One set of sizes. It lasts only during `reshape`. */
typedef struct {
    size_t size;
    const dlg_tensor *inputs, *outputs; /* with no data */
    const char *const *dimension_names; /* at least the named dimensions that the step mentions */
    const int64_t *dimensions;
    size_t dimension_count;
} dlg_shapes;

/* One call. Tensors are dense, are aligned to their elements, and have the shapes that `reshape` accepted. */
typedef struct dlg_call dlg_call;
struct dlg_call {
    size_t size;
    const dlg_host *host;
    void *plan;
    const dlg_tensor *inputs, *outputs;
    void *workspace; /* this call's alone, with no particular contents */
    void *state; /* the session's */
    /* Not NULL under a profiler: call it as each piece of work ends. The texts must last as long as the executable. */
    void (*mark)(const dlg_call *call, const char *node, const char *op, const char *kernel);
};

enum {
    DLG_THREAD_SAFE = 1, /* `run` and `reset` may be called beside any entry; else all calls take turns */
    DLG_UPDATES_IN_PLACE = 2 /* see dlg_step.updates */
};

/* An executable belongs to a model, and is shared by its sessions. `create`, `reshape`, `forget` and `destroy` are
 * never called at once in one runtime. An entry that fails frees what it made, and returns what host->fail does.
 * Results, which the host sets to zero first, may be left so. */
typedef struct {
    size_t size;
    uint32_t abi_major, abi_minor;
    const char *name;
    uint64_t flags;
    /* Checks the payload, and packs weights. Each session gets `state_bytes` of its own. */
    int (*create)(const dlg_step *step, void **executable, size_t *state_bytes);
    /* Checks the shapes, and plans for them. Ask for memory that grows with them as `workspace_bytes`. */
    int (*reshape)(void *executable, const dlg_shapes *shapes, void **plan, size_t *workspace_bytes);
    /* Fills the outputs. */
    int (*run)(void *executable, const dlg_call *call);
    /* From here on, an entry may be NULL, or be left out by a smaller `size`. */
    int (*reset)(void *executable, void *state); /* gives new state, which is zeros, its first contents */
    void (*destroy)(void *executable); /* without it, the host releases the executable */
    void (*forget)(void *executable, void *plan); /* without it, the host releases the plan */
    /* The nanoseconds that the device itself took for the plan's last run; negative if that is not known. */
    int64_t (*device_ns)(void *executable, void *plan);
} dlg_backend;

/* Given the host's version, returns a table that lasts for ever; or NULL, if that host is too old for it.
 * To link several backends into one program, give each its own name with -Ddlg_backend_entry=NAME. */
typedef const dlg_backend *(*dlg_entry)(uint32_t abi_major, uint32_t abi_minor);
DLG_EXPORT const dlg_backend *dlg_backend_entry(uint32_t abi_major, uint32_t abi_minor);

/* A checked reader for FlatBuffers. Nothing reads outside the buffer: an offset that leads there gives a default or
 * an empty result, and sets `damaged`, which the caller tests afterwards. A field's slot is its position in its
 * table, from 0; a union takes two, its kind and then its table. */
typedef struct {
    const uint8_t *data;
    size_t bytes;
    int damaged;
} dlg_buffer;
typedef struct {
    dlg_buffer *buffer;
    size_t at; /* 0 if the table is absent */
} dlg_table;
typedef struct {
    dlg_buffer *buffer;
    size_t at, count, item_bytes;
} dlg_vector;

static inline uint64_t dlg_read(dlg_buffer *buffer, uint64_t at, size_t bytes) {
    uint64_t value = 0;
    if (at > buffer->bytes || bytes > buffer->bytes - at) return buffer->damaged = 1, 0;
    while (bytes--) value = value << 8 | buffer->data[at + bytes];
    return value;
}

static inline int64_t dlg_signed(uint64_t value, size_t bytes) {
    const uint64_t sign = (uint64_t)1 << (8 * bytes - 1);
    return (int64_t)((value ^ sign) - sign);
}

static inline double dlg_real(uint64_t bits, size_t bytes) {
    const uint32_t half = (uint32_t)bits;
    float narrow;
    double wide;
    memcpy(&narrow, &half, 4), memcpy(&wide, &bits, 8);
    return bytes == 4 ? narrow : wide;
}

/* Where the offset at `at` leads. */
static inline size_t dlg_follow(dlg_buffer *buffer, size_t at) {
    const uint64_t to = at + dlg_read(buffer, at, 4);
    if (to + 4 > buffer->bytes || !to) return buffer->damaged = 1, 0;
    return (size_t)to;
}

/* `identifier` is the schema's four characters, or NULL. */
static inline dlg_table dlg_root(dlg_buffer *buffer, const char *identifier) {
    dlg_table root = {buffer, 0};
    if (buffer->bytes < 8 || (identifier && memcmp(buffer->data + 4, identifier, 4))) buffer->damaged = 1;
    else root.at = dlg_follow(buffer, 0);
    return root;
}

static inline uint64_t dlg_vtable(dlg_table table) {
    return (uint64_t)table.at - (uint64_t)dlg_signed(dlg_read(table.buffer, table.at, 4), 4);
}

/* Where a field is, or 0 if it is absent. */
DLG_LOCAL size_t dlg_field(dlg_table table, int slot) {
    if (!table.at) return 0;
    const uint64_t vtable = dlg_vtable(table), entry = 4 + 2 * (uint64_t)slot;
    const size_t offset =
        entry < dlg_read(table.buffer, vtable, 2) ? (size_t)dlg_read(table.buffer, vtable + entry, 2) : 0;
    return offset ? table.at + offset : 0;
}

DLG_LOCAL int64_t dlg_field_uint(dlg_table table, int slot, size_t bytes, int64_t otherwise) {
    const size_t at = dlg_field(table, slot);
    return at ? (int64_t)dlg_read(table.buffer, at, bytes) : otherwise;
}

DLG_LOCAL int64_t dlg_field_int(dlg_table table, int slot, size_t bytes, int64_t otherwise) {
    const size_t at = dlg_field(table, slot);
    return at ? dlg_signed(dlg_read(table.buffer, at, bytes), bytes) : otherwise;
}

DLG_LOCAL double dlg_field_real(dlg_table table, int slot, size_t bytes, double otherwise) {
    const size_t at = dlg_field(table, slot);
    return at ? dlg_real(dlg_read(table.buffer, at, bytes), bytes) : otherwise;
}

DLG_LOCAL dlg_table dlg_field_table(dlg_table table, int slot) {
    const size_t at = dlg_field(table, slot);
    table.at = at ? dlg_follow(table.buffer, at) : 0;
    return table;
}

/* The vector or string that starts at `start.at`. Tables and strings in a vector take 4 bytes each. */
DLG_LOCAL dlg_vector dlg_vector_at(dlg_table start, size_t item_bytes) {
    dlg_vector vector = {start.buffer, start.at ? start.at + 4 : 0, 0, item_bytes};
    const uint64_t count = start.at ? dlg_read(start.buffer, start.at, 4) : 0;
    if (count * item_bytes > start.buffer->bytes - vector.at) start.buffer->damaged = 1;
    else vector.count = (size_t)count;
    return vector;
}

DLG_LOCAL const char *dlg_string_at(dlg_table start) {
    const dlg_vector text = dlg_vector_at(start, 1);
    const size_t end = text.at + text.count;
    if (!start.at) return "";
    if (end >= start.buffer->bytes || start.buffer->data[end]) return start.buffer->damaged = 1, "";
    return (const char *)start.buffer->data + text.at;
}

DLG_LOCAL dlg_vector dlg_field_vector(dlg_table table, int slot, size_t item_bytes) {
    return dlg_vector_at(dlg_field_table(table, slot), item_bytes);
}

DLG_LOCAL const char *dlg_field_string(dlg_table table, int slot) {
    return dlg_string_at(dlg_field_table(table, slot));
}

/* An index past the end counts as damage. */
DLG_LOCAL uint64_t dlg_item_uint(dlg_vector vector, uint64_t index) {
    if (index >= vector.count) return vector.buffer->damaged = 1, 0;
    return dlg_read(vector.buffer, vector.at + index * vector.item_bytes, vector.item_bytes);
}

static inline int64_t dlg_item_int(dlg_vector vector, uint64_t index) {
    return dlg_signed(dlg_item_uint(vector, index), vector.item_bytes);
}

static inline double dlg_item_real(dlg_vector vector, uint64_t index) {
    return dlg_real(dlg_item_uint(vector, index), vector.item_bytes);
}

DLG_LOCAL dlg_table dlg_item_table(dlg_vector vector, uint64_t index) {
    dlg_table item = {vector.buffer, 0};
    if (index >= vector.count) vector.buffer->damaged = 1;
    else item.at = dlg_follow(vector.buffer, vector.at + 4 * (size_t)index);
    return item;
}

static inline const char *dlg_item_string(dlg_vector vector, uint64_t index) {
    return dlg_string_at(dlg_item_table(vector, index));
}

#ifdef __cplusplus
}
#endif
#endif
