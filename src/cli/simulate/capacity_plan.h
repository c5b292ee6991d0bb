/* "How many GPUs do I need?": one trace replayed on each of several counts. It borrows the trace.
 */
#pragma once

#include "sim/replay.h"

struct capacity_plan {
    /* Yours. */
    const struct trace *trace;
    struct replay_setup setup; /* All but its count of GPUs. */
    uint64_t goal_ns;          /* For the p99 wait. */

    struct capacity_plan_row {
        unsigned gpus;
        struct replay_result result;
    } rows[PLAN_GPUS_MAX];
    size_t row_count;
};

/* Replays on each count from `low` to `high` that a server would start on. A search ends early, at
 * the goal or once a seat is always free. Returns false, having said why, if there is no such
 * count. */
bool capacity_plan_run(struct capacity_plan *plan, unsigned low, unsigned high, bool is_search);

bool capacity_plan_meets_goal(const struct capacity_plan *plan,
                              const struct capacity_plan_row *row);

/* The row to look into: the first that meets the goal, or else the last. */
const struct capacity_plan_row *capacity_plan_chosen_row(const struct capacity_plan *plan);

void capacity_plan_fini(struct capacity_plan *plan);
