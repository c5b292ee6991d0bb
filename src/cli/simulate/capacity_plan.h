/* Answers "how many GPUs do I need?": replays one trace on each of several counts of GPUs, and
 * prints the results as tables or as JSON. */
#pragma once

#include "sim/replay.h"

struct capacity_query {
    const struct trace *trace;
    struct replay_setup setup; /* Each run overrides the count of GPUs. */
    uint64_t goal_ns;          /* The p99 wait to meet. */
    unsigned low, high;        /* The GPU counts to try. Any too small to start on is skipped. */
    bool is_search; /* Stop adding GPUs once the goal is met or they were never all full. */
    bool as_json, shows_events;
};

/* Runs the replays and prints them. Returns false, after logging why, if no GPU count can start. */
bool capacity_plan_print(const struct capacity_query *query);
