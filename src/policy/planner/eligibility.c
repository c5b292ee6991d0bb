#include "policy/planner/eligibility.h"

#include "policy/planner/cost.h"

enum bid_tier eligibility_tier(const struct plan_deployment *deployment)
{
    uint32_t awake = (uint32_t)units_max(deployment->counts[PLAN_AWAKE], 1);
    bool resumes_work = deployment->has_paused_work && deployment->assured < plan_kept(deployment);

    if (deployment->is_closed || !deployment->resources.scaling.max_replicas)
        return resumes_work ? BID_MINIMUM : BID_NONE;
    /* A suspended callee may still bid if a caller needs its answer in order to drain. */
    if (deployment->is_suspended && !plan_blocks_update(deployment))
        return BID_NONE;
    if (!deployment->assured && deployment->starved_since_ns != NEVER)
        return BID_STARVED;
    if (deployment->assured < plan_minimum(deployment) || resumes_work)
        return BID_MINIMUM;
    if (deployment->assured && plan_wants_more(deployment) &&
        deployment->assured < demand_step_up(&deployment->demand, awake))
        return BID_GROWTH;
    return BID_NONE;
}

/* Returns whether there are cores for one more replica. Idle deployments use none, and each busy
 * deployment is always allowed an equal part. */
static bool has_cores(const struct bids *bids, const struct plan_deployment *deployment)
{
    double cores = bids->capacity.plan->cores + 1e-6, cpus = deployment->resources.cpus;

    return cpus == 0 || bids->busy_cpus + cpus <= cores ||
           (deployment->assured + 1) * cpus * (double)bids->busy_count <= cores;
}

bool eligibility_pays(const struct plan_deployment *deployment, uint64_t cost_ns)
{
    return demand_is_overdue(&deployment->demand) ||
           demand_pays(&deployment->demand, deployment->assured, cost_ns);
}

enum plan_why eligibility_check_start(const struct bid *bid, uint64_t now_ns)
{
    const struct plan_deployment *deployment = bid->deployment;

    if (now_ns < deployment->backoff.not_before_ns)
        return WHY_BACKING_OFF;
    if (!deployment->assured)
        return WHY_NOTHING;
    if (!deployment->is_measured)
        return WHY_UNMEASURED;
    /* Its first replica still waits for room, and a slower second must not take its place. */
    if (!plan_present(deployment))
        return WHY_AWAITING_EVICTION;
    if (bid->tier != BID_GROWTH)
        return WHY_NOTHING;
    if ((bid->pass == PASS_WAKE_FIRST && deployment->counts[PLAN_PARKED]) ||
        !eligibility_pays(deployment, deployment->start_ns))
        return WHY_WOULD_NOT_PAY;
    uint32_t most = efficiency_next_count(&deployment->efficiency, deployment->min_replicas);
    bool may_start = deployment->assured < most || demand_is_overdue(&deployment->demand);
    return may_start ? WHY_NOTHING : WHY_UNMEASURED;
}

enum plan_why eligibility_check_growth(const struct bids *bids,
                                       const struct plan_deployment *deployment)
{
    if (deployment->assured >= deployment->resources.scaling.max_replicas)
        return WHY_AT_MAXIMUM;
    if (!deployment->is_measured)
        return WHY_UNMEASURED;
    if (efficiency_is_flat(&deployment->efficiency))
        return WHY_NO_GAIN;
    if (!has_cores(bids, deployment))
        return WHY_NO_CORES;
    if (!eligibility_pays(deployment, units_min(deployment->start_ns, cost_wake_ns(deployment))))
        return WHY_WOULD_NOT_PAY;
    return WHY_NOTHING;
}
