#include "policy/planner/scaling_efficiency.h"

#include "base/units.h"

#include <math.h>

#define TRIED_NS MS(500)
#define REVIEW_NS SECONDS(60) /* A result is reviewed after this much saturated time. */
#define WORKLOAD_CHANGE 0.25  /* A change of rate this large means different requests. */

/* With fewer requests, or a smaller ratio between the two counts, a comparison shows only noise. */
enum { FINISHED_MIN = 16 };
#define STEP_MIN 1.5

/* Added replicas must bring this fraction of the throughput that linear scaling would. */
#define WORTHWHILE 0.2

static bool has_enough_data(const struct throughput *measured)
{
    return measured->finished >= FINISHED_MIN && measured->saturated_ns >= TRIED_NS;
}

double efficiency_rate(const struct throughput *measured)
{
    return (double)measured->finished / units_seconds(measured->saturated_ns);
}

/* Returns whether the count has risen far enough for a comparison. */
static bool has_stepped(const struct scaling_efficiency *efficiency)
{
    return efficiency->earlier.replicas &&
           efficiency->present.replicas >= efficiency->earlier.replicas * STEP_MIN;
}

static void review(struct scaling_efficiency *efficiency)
{
    double rate = efficiency_rate(&efficiency->present);
    bool has_changed = efficiency->reviewed_rate > 0 &&
                       fabs(rate / efficiency->reviewed_rate - 1) > WORKLOAD_CHANGE;
    /* Recheck a first "no gain": requests may have become heavier just as the count rose. */
    bool must_retry = efficiency_is_flat(efficiency) && !efficiency->was_retried;

    if (has_changed || has_stepped(efficiency))
        efficiency->was_retried = efficiency_is_flat(efficiency) && !has_changed;
    if (has_changed || must_retry || efficiency->earlier.saturated_ns < REVIEW_NS / 2)
        efficiency->earlier = (struct throughput){0};
    if (has_changed || efficiency->reviewed_rate == 0)
        efficiency->reviewed_rate = rate;
    efficiency->present.saturated_ns /= 2;
    efficiency->present.finished /= 2;
}

void efficiency_observe(struct scaling_efficiency *efficiency, uint32_t awake, bool is_saturated,
                        uint64_t now_ns)
{
    struct throughput *present = &efficiency->present;

    if (efficiency->is_saturated)
        present->saturated_ns += now_ns - efficiency->observed_ns;
    if (present->saturated_ns >= TRIED_NS)
        efficiency->tried_replicas = present->replicas;
    efficiency->was_flat &= !has_enough_data(present);
    if (awake != present->replicas) {
        efficiency->was_retried &= awake > present->replicas;
        efficiency->was_flat = awake > present->replicas && efficiency_is_flat(efficiency);
        if (has_enough_data(present) &&
            present->replicas >= efficiency->earlier.replicas * STEP_MIN)
            efficiency->earlier = *present;
        if (efficiency->earlier.replicas >= awake)
            efficiency->earlier = (struct throughput){0};
        efficiency->tried_replicas = (uint32_t)units_min(efficiency->tried_replicas, awake);
        *present = (struct throughput){.replicas = awake};
        efficiency->reviewed_rate = 0;
    } else if (present->saturated_ns > REVIEW_NS) {
        review(efficiency);
    }
    efficiency->observed_ns = now_ns;
    efficiency->is_saturated = is_saturated && awake;
}

void efficiency_on_finished(struct scaling_efficiency *efficiency)
{
    efficiency->present.finished += efficiency->is_saturated;
}

bool efficiency_is_flat(const struct scaling_efficiency *efficiency)
{
    if (!efficiency->earlier.replicas)
        return false;
    if (!has_enough_data(&efficiency->present))
        return efficiency->was_flat;
    double step = (double)efficiency->present.replicas / efficiency->earlier.replicas;
    double gained = efficiency_rate(&efficiency->present) / efficiency_rate(&efficiency->earlier);
    return has_stepped(efficiency) && gained - 1 < WORTHWHILE * (step - 1);
}

uint32_t efficiency_next_count(const struct scaling_efficiency *efficiency, uint32_t min_replicas)
{
    return 2 * (uint32_t)units_max(units_max(efficiency->tried_replicas, min_replicas), 1);
}
