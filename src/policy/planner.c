#include "policy/planner.h"

uint32_t plan_target(const struct plan_scaling *scaling)
{
    uint64_t wanted = units_max(units_max(scaling->min_replicas, scaling->initial_replicas), 1);
    return (uint32_t)units_min(wanted, scaling->max_replicas);
}

struct plan_action plan_next(const struct plan_deployment *deployment, uint64_t now_ns)
{
    uint32_t target = deployment->closed ? 0 : plan_target(&deployment->scaling);
    uint32_t present = deployment->starting + deployment->awake;

    if (present > target)
        return (struct plan_action){.verb = PLAN_DRAIN};
    if (present == target)
        return (struct plan_action){PLAN_WAIT, NEVER};
    if (now_ns < deployment->backoff.not_before_ns)
        return (struct plan_action){PLAN_WAIT, deployment->backoff.not_before_ns};
    return (struct plan_action){.verb = PLAN_START};
}
