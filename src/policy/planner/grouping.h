/* How a deployment's replicas are grouped into processes, by `replicas_per_process`. Pure.
 *
 * The planner starts, parks and stops whole processes, and knows each as one replica. A range of
 * counts is narrowed to whole processes. If it holds no such count, as a fixed one may not, its
 * minimum is spread evenly: ten at four a process are 4, 3 and 3. */
#pragma once

#include "policy/planner/scaling.h"

enum { GROUPING_SIZE_MAX = 64 };

struct grouping {
    uint32_t size;          /* Replicas in a full process. */
    uint32_t short_count;   /* Processes that have one fewer. */
    struct scaling scaling; /* In processes. */
};

struct grouping grouping_of(const struct scaling *replicas, uint32_t per_process);

/* What to multiply one replica's needs by, so that all the processes add up to all the replicas. */
double grouping_mean_size(const struct grouping *grouping);

/* The size of the next process, beside this many full ones. */
uint32_t grouping_next_size(const struct grouping *grouping, uint32_t full_count);

/* How many replicas there are in this many processes, started in that way. */
uint32_t grouping_count_replicas(const struct grouping *grouping, uint32_t processes);
