/* "How many GPUs do I need?": one trace replayed on each of several counts, and the answer printed.
 * It borrows the trace. */
#pragma once

#include "sim/replay.h"

#include <jansson.h>

struct sizing {
    /* Yours. */
    const struct trace *trace;
    struct replay_setup setup; /* All but its count of GPUs and its callback. */
    uint64_t goal_ns;          /* For the p99 wait. */
    bool as_json, shows_events;

    struct sizing_row {
        unsigned gpus;
        struct replay_result result;
    } rows[PLAN_GPUS_MAX];
    size_t row_count;
    json_t *events;
};

/* Replays on each count from `low` to `high` that a server would start on. A search ends early, at
 * the goal or once a seat is always free. Returns false, having said why, if there is no such
 * count. */
bool sizing_run(struct sizing *sizing, unsigned low, unsigned high, bool is_search);

void sizing_print(const struct sizing *sizing);
void sizing_fini(struct sizing *sizing);
