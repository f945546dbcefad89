/* Memory for values whose sizes are known only as they are made. It is kept, so repeated calls allocate nothing. */
#pragma once
#include "model.h"

/* Its bytes follow, at DLG_ALIGNMENT. */
typedef struct Buffer {
    struct Buffer *next;
    uint64_t room, used;
    size_t users;
} Buffer;

typedef struct {
    Buffer *first;
    uint64_t held; /* the bytes in use, with the call's arguments */
} Buffers;

static inline char *bytes_in(Buffer *buffer) { return (char *)buffer + DLG_ALIGNMENT; }

/* Takes the smallest free buffer that has room. Failing that, the largest free one makes way for a new one. */
static inline int take_buffer(const dlg_model *model, Buffers *buffers, uint64_t bytes, Buffer **result) {
    Buffer *best = NULL, **largest = NULL;
    TRY(dlg_check_arena(model, buffers->held + bytes));
    for (Buffer **link = &buffers->first, *buffer; (buffer = *link); link = &buffer->next) {
        if (buffer->users) continue;
        if (buffer->room >= bytes && (!best || buffer->room < best->room)) best = buffer;
        if (!largest || buffer->room > (*largest)->room) largest = link;
    }
    if (!best && largest) {
        Buffer *small = *largest;
        *largest = small->next, model->host->release(model->host, small);
    }
    if (!best) {
        TRY(dlg_allocate(model->host, DLG_ALIGNMENT + aligned(bytes), &best));
        best->next = buffers->first, best->room = aligned(bytes), buffers->first = best;
    }
    best->users = 1, buffers->held += best->used = bytes, *result = best;
    return DLG_OK;
}

static inline void drop_buffer(Buffers *buffers, Buffer *buffer) {
    if (buffer && !--buffer->users) buffers->held -= buffer->used;
}

/* Also after a call that failed, and dropped nothing. */
static inline void drop_all_buffers(Buffers *buffers) {
    for (Buffer *buffer = buffers->first; buffer; buffer = buffer->next) buffer->users = 0;
    buffers->held = 0;
}

static inline void free_buffers(const dlg_host *host, Buffers *buffers) {
    for (Buffer *buffer = buffers->first, *next; buffer; buffer = next)
        next = buffer->next, host->release(host, buffer);
}
