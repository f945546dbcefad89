/* exercise CHECK FILE: checks of the runtime and the linked backend that only C can make. It aborts if one fails. */
#include "calls.h"

#include <pthread.h>

static const char *path;

typedef struct {
    dlg_runtime *runtime;
    dlg_model *model;
    dlg_session *session;
} Opened;

static int open_all(dlg_options options, Opened *o) {
    *o = (Opened){0};
    int status = dlg_runtime_create(&options, &o->runtime);
    if (!status) status = dlg_runtime_add_backend(o->runtime, dlg_backend_entry);
    if (!status) status = dlg_model_open(o->runtime, path, &o->model);
    return status ? status : dlg_session_create(o->model, &o->session);
}

/* In the order that is least natural. */
static void free_all(Opened o) {
    dlg_runtime_free(o.runtime), dlg_model_free(o.model), dlg_session_free(o.session);
    EXPECT(live == 0);
}

static uint64_t digest_at(const dlg_model *model, dlg_session *session, int64_t size) {
    uint64_t digest = 0;
    EXPECT(!dlg_session_reset(session) && !call_all(model, session, size, &digest));
    return digest;
}

static void known_shapes_allocate_nothing(void) {
    Opened o;
    EXPECT(!open_all(counting(2), &o));
    for (int64_t size = 1; size <= 9; size += 4) digest_at(o.model, o.session, size);
    const long before = allocations;
    for (int64_t size = 9; size >= 1; size -= 4) digest_at(o.model, o.session, size);
    printf("%ld\n", allocations - before);
    free_all(o);
}

static void each_allocation_may_fail(void) {
    Opened o;
    EXPECT(!open_all(counting(2), &o));
    const uint64_t right = digest_at(o.model, o.session, 9);
    free_all(o);
    const long count = allocations;
    for (failing_at = 0; failing_at < count; failing_at++) {
        allocations = 0;
        int status = open_all(counting(2), &o);
        if (!status) status = call_all(o.model, o.session, 9, &(uint64_t){0});
        EXPECT(status == DLG_ERROR_MEMORY && strstr(dlg_error(), "out of memory"));
        EXPECT(!o.session || digest_at(o.model, o.session, 9) == right); /* and it goes on working */
        free_all(o);
    }
    printf("%ld\n", count);
}

enum { SIZES = 12, CALLERS = 4 };
static uint64_t alone[SIZES];

static void *use_own_session(void *model) {
    static atomic_int callers;
    dlg_session *session;
    EXPECT(!dlg_session_create(model, &session));
    for (int round = 0, i = 5 * callers++; round < SIZES; round++, i++)
        EXPECT(digest_at(model, session, 1 + i % SIZES) == alone[i % SIZES]);
    dlg_session_free(session);
    return NULL;
}

static void threads_share_a_model(void) {
    Opened o;
    pthread_t callers[CALLERS];
    EXPECT(!open_all(counting(1), &o));
    for (int i = 0; i < SIZES; i++) alone[i] = digest_at(o.model, o.session, 1 + i);
    free_all(o);
    EXPECT(!open_all(counting(3), &o)); /* anew, so that the callers pack what depends on the shape */
    for (int i = 0; i < CALLERS; i++) EXPECT(!pthread_create(callers + i, NULL, use_own_session, o.model));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    free_all(o);
    printf("%d\n", CALLERS * SIZES);
}

static void backwards(void *counter, dlg_task task, void *context, int64_t count) {
    for (int64_t i = count; i--; ++*(long *)counter) task(context, i, (int)(i % 3));
}

static const char *read_whole(void *context, const char *name, const void **data, size_t *bytes) {
    FILE *file = fopen(name, "rb");
    EXPECT(file && !fseek(file, 0, SEEK_END));
    void *memory = counted_allocate(NULL, *bytes = (size_t)ftell(file));
    rewind(file);
    EXPECT(fread(memory, 1, *bytes, file) == *bytes && !fclose(file));
    return *data = memory, NULL;
}

static void forget_whole(void *context, const void *data, size_t bytes) { counted_release(NULL, (void *)data); }

/* It needs nothing of the platform, so a bare build can do it. Prints how many tasks it was given. */
static void the_platform_is_replaceable(void) {
    Opened o;
    long tasks = 0;
    dlg_options options = counting(3);
    options.context = &tasks, options.parallel = backwards, options.open_file = read_whole,
    options.close_file = forget_whole;
    EXPECT(!open_all(options, &o));
    const uint64_t digest = digest_at(o.model, o.session, 9);
    free_all(o);
    options.threads = 1, options.parallel = NULL;
    EXPECT(!open_all(options, &o) && digest_at(o.model, o.session, 9) == digest);
    free_all(o);
    printf("%ld\n", tasks);
}

int main(int count, char **words) {
    static const struct {
        const char *name;
        void (*run)(void);
    } CHECKS[] = {{"allocations", known_shapes_allocate_nothing},
                  {"failures", each_allocation_may_fail},
                  {"threads", threads_share_a_model},
                  {"platform", the_platform_is_replaceable}};
    path = words[count - 1];
    for (size_t i = 0; i < sizeof CHECKS / sizeof *CHECKS; i++)
        if (count == 3 && !strcmp(words[1], CHECKS[i].name)) return CHECKS[i].run(), 0;
    return 2;
}
