#include "policy/planner/scaling_efficiency.h"

#include "base/units.h"

#include <math.h>

#define TRIED_NS MS(500)
#define VERDICT_NS SECONDS(60) /* Of saturation, after which a verdict is reviewed. */
#define OTHER_WORK 0.25 /* A change of rate that says that the requests are of another kind. */

/* Fewer requests than this, or a smaller step than half as many again, shows only noise. */
enum { FINISHED_MIN = 16 };
#define STEP_MIN 1.5

/* The part of the ideal gain below which the replicas were not worth having. */
#define WORTHWHILE 0.2

static bool is_telling(const struct throughput *sample)
{
    return sample->finished >= FINISHED_MIN && sample->saturated_ns >= TRIED_NS;
}

double efficiency_rate(const struct throughput *sample)
{
    return (double)sample->finished / units_seconds(sample->saturated_ns);
}

/* Whether the count has risen far enough for a verdict. */
static bool has_stepped(const struct scaling_efficiency *gain)
{
    return gain->earlier.replicas && gain->present.replicas >= gain->earlier.replicas * STEP_MIN;
}

static void review(struct scaling_efficiency *gain)
{
    double rate = efficiency_rate(&gain->present);
    bool has_changed = gain->settled_rate > 0 && fabs(rate / gain->settled_rate - 1) > OTHER_WORK;
    /* The work may have grown heavier just as the count did, which looks the same as no gain. */
    bool is_doubtful = efficiency_is_flat(gain) && !gain->was_doubted;

    if (has_changed || has_stepped(gain))
        gain->was_doubted = efficiency_is_flat(gain) && !has_changed;
    if (has_changed || is_doubtful || gain->earlier.saturated_ns < VERDICT_NS / 2)
        gain->earlier = (struct throughput){0};
    if (has_changed || gain->settled_rate == 0)
        gain->settled_rate = rate;
    gain->present.saturated_ns /= 2;
    gain->present.finished /= 2;
}

void efficiency_observe(struct scaling_efficiency *gain, uint32_t awake, bool is_saturated, uint64_t now_ns)
{
    struct throughput *present = &gain->present;

    if (gain->is_saturated)
        present->saturated_ns += now_ns - gain->observed_ns;
    if (present->saturated_ns >= TRIED_NS)
        gain->tried_replicas = present->replicas;
    gain->was_flat &= !is_telling(present);
    if (awake != present->replicas) {
        gain->was_doubted &= awake > present->replicas;
        gain->was_flat = awake > present->replicas && efficiency_is_flat(gain);
        if (is_telling(present) && present->replicas >= gain->earlier.replicas * STEP_MIN)
            gain->earlier = *present;
        if (gain->earlier.replicas >= awake)
            gain->earlier = (struct throughput){0};
        gain->tried_replicas = (uint32_t)units_min(gain->tried_replicas, awake);
        *present = (struct throughput){.replicas = awake};
        gain->settled_rate = 0;
    } else if (present->saturated_ns > VERDICT_NS) {
        review(gain);
    }
    gain->observed_ns = now_ns;
    gain->is_saturated = is_saturated && awake;
}

void efficiency_on_finished(struct scaling_efficiency *gain)
{
    gain->present.finished += gain->is_saturated;
}

bool efficiency_is_flat(const struct scaling_efficiency *gain)
{
    if (!gain->earlier.replicas)
        return false;
    if (!is_telling(&gain->present))
        return gain->was_flat;
    double step = (double)gain->present.replicas / gain->earlier.replicas;
    double gained = efficiency_rate(&gain->present) / efficiency_rate(&gain->earlier);
    return has_stepped(gain) && gained - 1 < WORTHWHILE * (step - 1);
}

uint32_t efficiency_next_count(const struct scaling_efficiency *gain, uint32_t min_replicas)
{
    return 2 * (uint32_t)units_max(units_max(gain->tried_replicas, min_replicas), 1);
}
