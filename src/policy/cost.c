#include "policy/cost.h"

/* Published restores take about half a second, and then run at 5 GB/s or more. */
#define COPY_SETUP_NS MS(500)
enum { COPY_BYTES_PER_NS = 5 };

#define SWAP_MIN_NS MS(100)

static uint64_t guess_copy_ns(const struct plan_deployment *deployment)
{
    return COPY_SETUP_NS + deployment->gpu_bytes / COPY_BYTES_PER_NS;
}

static uint64_t park_ns(const struct plan_deployment *deployment)
{
    return deployment->park_ns ? deployment->park_ns : guess_copy_ns(deployment);
}

uint64_t cost_wake_ns(const struct plan_deployment *deployment)
{
    return deployment->wake_ns ? deployment->wake_ns : park_ns(deployment);
}

/* An unmeasured park counts as free, so that it gets measured wherever it might pay. */
bool cost_favours_parking(const struct plan_deployment *deployment)
{
    return deployment->plan->can_park && !deployment->cannot_park && deployment->gpu_bytes &&
           deployment->park_ns + cost_wake_ns(deployment) < deployment->start_ns;
}

uint64_t cost_leave_ns(const struct plan_deployment *deployment)
{
    return cost_favours_parking(deployment) ? park_ns(deployment) : 0;
}

uint64_t cost_swap_ns(const struct plan_deployment *deployment)
{
    uint64_t swap_ns = cost_favours_parking(deployment)
                           ? park_ns(deployment) + cost_wake_ns(deployment)
                           : deployment->start_ns;
    return units_max(swap_ns, SWAP_MIN_NS);
}
