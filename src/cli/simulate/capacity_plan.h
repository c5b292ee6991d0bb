/* Answers "how many GPUs do I need?": replays one trace on each of several counts of GPUs, and
 * prints the results as tables or as JSON. */
#pragma once

#include "sim/replay.h"

struct capacity_query {
    const struct trace *trace;
    struct replay_setup setup; /* Each run overrides the count of GPUs. */
    uint64_t goal_ns;          /* The p99 wait to meet. */
    unsigned low, high; /* The counts to try. One that no server could start on is skipped. */
    bool is_search;     /* Stop once the goal is met or a seat is always free. */
    bool as_json, shows_events;
};

/* Returns false, after logging why, if no count would start. */
bool capacity_plan_print(const struct capacity_query *query);
