/* Places the calls' buffers in one arena, and runs the calls. */
#include "planner.h"

#if GUARDED
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) (void)0
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) (void)0
#endif
enum { GUARD_BYTES = GUARDED ? 1024 : 0 }; /* after each buffer, and after each thread's scratch */

typedef struct {
    size_t field;
    i64 edge, offset_bytes; /* from the start of that edge, or of the arena */
    i64 start, bytes; /* the buffer's, for the guards */
} Address;

typedef struct {
    const Kernel *kernel;
    const Operator *op;
    i64 tasks, scratch_bytes;
    int address_count;
    Address *addresses;
    void *args;
    Complaint complaint;
} Entry;

/* One allocation: this, the entries, and then each one's addresses and arguments. */
struct Schedule {
    i64 count, arena_bytes, scratch_bytes;
    Entry entries[];
};

static i64 room_for(const Buffer *buffer) { return round_up(max(buffer->bytes, 1), DLG_ALIGNMENT) + GUARD_BYTES; }

/* The lowest gap first, so that memory which was used lately is used again. */
static void place(Buffer **live, Buffer *buffer) {
    buffer->start = 0;
    while (*live && ((*live)->last_call < buffer->first_call || (*live)->start - buffer->start < room_for(buffer))) {
        if ((*live)->last_call < buffer->first_call) *live = (*live)->above;
        else buffer->start = (*live)->start + room_for(*live), live = &(*live)->above;
    }
    buffer->above = *live, *live = buffer;
}

static i64 place_all(Builder *b, Call *const *calls, i64 count) {
    Buffer *live = NULL;
    i64 total = 0;
    for (i64 i = 0; i < count; i++)
        for (int j = 0; j < calls[i]->link_count; j++) calls[i]->links[j].buffer->last_call = i;
    for (i64 i = 0; i < count;) {
        Buffer *largest = NULL;
        for (int j = 0; j < calls[i]->link_count; j++) {
            Buffer *buffer = calls[i]->links[j].buffer;
            if (buffer->edge == NO_EDGE && buffer->first_call < 0 && (!largest || buffer->bytes > largest->bytes))
                largest = buffer;
        }
        if (!largest) {
            i++;
            continue;
        }
        largest->first_call = i;
        place(&live, largest);
        total = times(b, 1, max(total, largest->start + room_for(largest)));
    }
    return total;
}

static i64 scratch_of(Builder *b, const Kernel *kernel, const void *args) {
    return times(b, 1, kernel->scratch_bytes ? kernel->scratch_bytes(args) : 0);
}

static Schedule *finish(Builder *b, size_t *workspace_bytes) {
    const dlg_host *host = b->machine->host;
    i64 count = 0, scratch_bytes = 0;
    size_t bytes = sizeof(Schedule);
    for (const Call *call = b->last; call; call = call->previous, count++) {
        bytes += sizeof(Entry) + sizeof(Address) * (size_t)call->link_count + call->kernel->args_bytes;
        scratch_bytes = max(scratch_bytes, scratch_of(b, call->kernel, &call->args));
    }
    Call **calls = zeros(b, &b->memory, count, sizeof *calls), **earliest = calls + count;
    for (Call *call = b->last; call; call = call->previous) *--earliest = call;
    const Schedule sizes = {count, place_all(b, calls, count), round_up(scratch_bytes, DLG_ALIGNMENT) + GUARD_BYTES};
    Schedule *schedule = host->allocate(host, bytes);
    if (!schedule)
        longjmp(b->failed, host->fail(DLG_ERROR_MEMORY, "out of memory for a plan in xnnpack_like; free some"));
    *schedule = sizes;
    char *next = (char *)(schedule->entries + count);
    for (i64 i = 0; i < count; i++) {
        const Call *call = calls[i];
        Address *addresses = (Address *)next;
        void *args = memcpy(addresses + call->link_count, &call->args, call->kernel->args_bytes);
        const i64 scratch = GUARDED ? scratch_of(b, call->kernel, args) : 0;
        schedule->entries[i] =
            (Entry){call->kernel, call->op, call->tasks, scratch, call->link_count, addresses, args, call->complaint};
        next = (char *)args + call->kernel->args_bytes;
        for (const Link *link = call->links; link < call->links + call->link_count; link++) {
            const Buffer *buffer = link->buffer;
            *addresses++ =
                (Address){link->field, buffer->edge, buffer->start + link->offset_bytes, buffer->start, buffer->bytes};
        }
    }
    *workspace_bytes = (size_t)(sizes.arena_bytes + sizes.scratch_bytes * host->threads);
    return schedule;
}

typedef struct {
    const Kernel *kernel;
    const void *args;
    char *scratch;
    i64 scratch_bytes;
    Fault *fault;
} Job;

static void run_task(void *context, int64_t index, int thread) {
    const Job *job = context;
    job->kernel->run(job->args, index, &(Worker){job->scratch + thread * job->scratch_bytes, job->fault});
}

static void run_now(Builder *b, const Kernel *kernel, const void *args, i64 tasks) {
    const dlg_host *host = b->machine->host;
    const i64 scratch_bytes = round_up(scratch_of(b, kernel, args), DLG_ALIGNMENT);
    Job job = {kernel, args, allocate(b, &b->brief, times(b, scratch_bytes, tasks > 1 ? host->threads : 1)),
               scratch_bytes};
    if (tasks > 1) host->parallel(host, run_task, &job, tasks);
    else run_task(&job, 0, 0);
}

/* Leaves open only what the entry may touch. */
static void guard(const Schedule *schedule, const Entry *entry, const dlg_call *call) {
    char *arena = call->workspace;
    ASAN_POISON_MEMORY_REGION(arena, (size_t)(schedule->arena_bytes + schedule->scratch_bytes * call->host->threads));
    for (int thread = 0; thread < call->host->threads; thread++)
        ASAN_UNPOISON_MEMORY_REGION(arena + schedule->arena_bytes + thread * schedule->scratch_bytes,
                                    (size_t)entry->scratch_bytes);
    for (const Address *address = entry->addresses; address < entry->addresses + entry->address_count; address++)
        if (address->edge == NO_EDGE) ASAN_UNPOISON_MEMORY_REGION(arena + address->start, (size_t)address->bytes);
    (void)arena;
}

static int complain(const dlg_host *host, int status, const char *node, Complaint complaint, const Fault *fault) {
    const char *text = complaint.text, *first = complaint.numbers > 0 ? strstr(text, "{}") : NULL;
    const char *second = first && complaint.numbers > 1 ? strstr(first + 2, "{}") : NULL;
    const long long a = fault->index, b = fault->size;
    if (!first) return host->fail(status, "%.80s: %s", node, text);
    if (!second) return host->fail(status, "%.80s: %.*s%lld%s", node, (int)(first - text), text, a, first + 2);
    return host->fail(status, "%.80s: %.*s%lld%.*s%lld%s", node, (int)(first - text), text, a,
                      (int)(second - first - 2), first + 2, b, second + 2);
}

static int run_schedule(const Program *program, const Schedule *schedule, const dlg_call *call) {
    const dlg_host *host = call->host;
    const size_t workspace_bytes = (size_t)(schedule->arena_bytes + schedule->scratch_bytes * host->threads);
    Args args;
    Fault fault = {0};
    int status_on_fault = DLG_REFUSED; /* until state is written; a kernel that does so checks its indices first */
    Job job = {NULL, &args, (char *)call->workspace + schedule->arena_bytes, schedule->scratch_bytes, &fault};
    if (GUARDED) memset(call->workspace, 0xff, workspace_bytes); /* NaN, if it is read before it is written */
    for (const Entry *entry = schedule->entries; entry < schedule->entries + schedule->count; entry++) {
        const char *node = entry->op ? entry->op->node : "outputs";
        int touches_state = 0;
        job.kernel = entry->kernel;
        memcpy(&args, entry->args, entry->kernel->args_bytes);
        for (const Address *address = entry->addresses; address < entry->addresses + entry->address_count; address++) {
            char *base = address->edge == NO_EDGE ? call->workspace
                         : address->edge < program->input_count
                             ? call->inputs[address->edge].data
                             : call->outputs[address->edge - program->input_count].data;
            touches_state |=
                address->edge >= program->input_count && program->updates[address->edge - program->input_count] >= 0;
            /* An empty input may have no memory, and the kernels take NULL for an operand that is absent. */
            *(void **)((char *)&args + address->field) =
                address->bytes ? base + address->offset_bytes : call->workspace;
        }
        if (GUARDED) guard(schedule, entry, call);
        if (entry->tasks > 1) host->parallel(host, run_task, &job, entry->tasks);
        else run_task(&job, 0, 0);
        ASAN_UNPOISON_MEMORY_REGION(call->workspace, workspace_bytes);
        if (call->mark) call->mark(call, node, entry->op ? entry->op->label : "copy", entry->kernel->name);
        if (atomic_load_explicit(&fault.raised, memory_order_relaxed))
            return complain(host, status_on_fault, node, entry->complaint, &fault);
        if (touches_state && !(entry->kernel == &program->machine->isa->copy && args.copy.x == args.copy.out))
            status_on_fault = DLG_ERROR_INPUT;
    }
    return DLG_OK;
}
