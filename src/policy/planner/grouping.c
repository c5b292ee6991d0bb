#include "policy/planner/grouping.h"

#include <assert.h>
#include <stdbool.h>

static uint32_t divide_up(uint32_t count, uint32_t by)
{
    assert(by > 0);
    return (count + by - 1) / by;
}

struct grouping grouping_of(const struct scaling *replicas, uint32_t per_process)
{
    uint32_t size = (uint32_t)units_min(per_process, units_max(replicas->max_replicas, 1));
    struct grouping grouping = {.size = size, .scaling = *replicas};
    struct scaling *processes = &grouping.scaling;

    processes->min_replicas = divide_up(replicas->min_replicas, size);
    processes->max_replicas = replicas->max_replicas / size;
    processes->initial_replicas = divide_up(replicas->initial_replicas, size);
    if (processes->max_replicas < processes->min_replicas) {
        processes->max_replicas = processes->min_replicas;
        grouping.size = divide_up(replicas->min_replicas, processes->min_replicas);
        grouping.short_count = grouping.size * processes->min_replicas - replicas->min_replicas;
    }
    processes->target *= grouping_mean_size(&grouping);
    return grouping;
}

double grouping_mean_size(const struct grouping *grouping)
{
    if (!grouping->short_count)
        return grouping->size;
    return grouping->size - (double)grouping->short_count / grouping->scaling.max_replicas;
}

uint32_t grouping_next_size(const struct grouping *grouping, uint32_t full_count)
{
    bool is_short = grouping->short_count &&
                    full_count + grouping->short_count >= grouping->scaling.max_replicas;
    return grouping->size - is_short;
}

uint32_t grouping_count_replicas(const struct grouping *grouping, uint32_t processes)
{
    uint64_t full = units_min(processes, grouping->scaling.max_replicas - grouping->short_count);
    return processes * grouping->size - (grouping->short_count ? processes - (uint32_t)full : 0);
}
