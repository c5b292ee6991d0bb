/* How a deployment's replicas are grouped into processes, by `replicas_per_process`. Pure.
 *
 * The planner starts, parks and stops whole processes, and treats each as one replica. The range
 * from minimum to maximum is narrowed to counts that fill whole processes. If there is no such
 * count, the minimum is spread evenly: ten replicas at four a process become 4, 3 and 3. */
#pragma once

#include "policy/planner/scaling.h"

enum { GROUPING_SIZE_MAX = 64 };

struct grouping {
    uint32_t size;          /* The number of replicas in a full process. */
    uint32_t short_count;   /* The number of processes that have one replica fewer. */
    struct scaling scaling; /* The limits, counted in processes. */
};

struct grouping grouping_of(const struct scaling *replicas, uint32_t per_process);

/* Returns the mean number of replicas in a process, by which declared resources are multiplied. */
double grouping_mean_size(const struct grouping *grouping);

/* Returns the size of the next process to start, given how many full ones there are. */
uint32_t grouping_next_size(const struct grouping *grouping, uint32_t full_count);

/* Returns how many replicas `processes` processes hold, if the full ones are started first. */
uint32_t grouping_count_replicas(const struct grouping *grouping, uint32_t processes);
