/* Answers "how many GPUs do I need?" by replaying one trace on each of several counts of GPUs. */
#pragma once

#include "sim/replay.h"

struct capacity_plan {
    /* The caller sets these three. */
    const struct trace *trace;
    struct replay_setup setup; /* Each run overrides the count of GPUs. */
    uint64_t goal_ns;          /* The p99 wait to meet. */

    struct capacity_plan_row {
        unsigned gpus;
        struct replay_result result;
    } rows[PLAN_GPUS_MAX];
    size_t row_count;
};

/* Replays on each count from `low` to `high` that a server could start on. A search stops once the
 * goal is met or a seat is always free. Returns false after logging why if no count would start. */
bool capacity_plan_run(struct capacity_plan *plan, unsigned low, unsigned high, bool is_search);

bool capacity_plan_meets_goal(const struct capacity_plan *plan,
                              const struct capacity_plan_row *row);

/* Returns the row to show in detail: the first that meets the goal, or else the last. */
const struct capacity_plan_row *capacity_plan_chosen_row(const struct capacity_plan *plan);

void capacity_plan_fini(struct capacity_plan *plan);
