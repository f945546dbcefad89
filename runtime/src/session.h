/* What session.c shares with flow.c, which runs the variants that have control. */
#pragma once
#include "model.h"

enum { MAX_PLANS = 32 }; /* for each method, or each step of one with control; the least recently used goes */

/* It only grows, so a shape that was seen allocates nothing. */
typedef struct {
    char *memory;
    uint64_t bytes;
} Block;

typedef struct {
    char *start;
    uint64_t bytes;
} Span;

struct dlg_session {
    dlg_model *model;
    Kept *kept;
    char *state;
    int torn; /* a call stopped while it was changing the state */
    Plan **plans; /* for each method, the most recent first */
    Block work, results, spare; /* the last two change places when a call takes the results of the one before */
    const char *warning; /* about the last call */
    uint64_t seed;
    struct Flow *flow;
    /* The call in progress. */
    atomic_int interrupted;
    int64_t *shapes;
    Span *arguments, *outputs;
};

int dlg_flow_create(dlg_session *session);
void dlg_flow_free(dlg_session *session);
/* Runs the steps, and gives the plan's results their shapes and places. */
int dlg_flow_run(dlg_session *session, Plan *plan);
/* Copies those results to the session's `outputs`, and replaces the state and the inputs that change. */
int dlg_flow_finish(dlg_session *session, const Plan *plan);
