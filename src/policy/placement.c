#include "policy/placement.h"

#include "policy/cost.h"

static const struct placement nowhere = {.yield.rank = YIELD_NEVER};

struct room_amount placement_need(const struct placement *placement, const struct room_pool *pool,
                                  const struct plan_deployment *deployment)
{
    struct room_amount need = room_need(pool, deployment);

    if (placement->is_squeezed)
        need.bytes = (int64_t)units_min(
            (uint64_t)need.bytes, units_max(PLACEMENT_CONTEXT_BYTES, deployment->failed_gpu_bytes));
    return need;
}

/* Among GPUs with free room, lowest first. Minimums are packed, so that whole GPUs stay free for
 * those who need them; the rest are spread, so that they have more of a GPU's time. */
static uint64_t order_free(const struct room_pool *pool, const struct claim *claim, bool is_hinted)
{
    const struct plan_deployment *deployment = claim->deployment;
    bool packs = deployment->assured < deployment->needs.scaling.min_replicas &&
                 deployment->needs.share != PLAN_TOKEN_SHARE;
    bool is_risky =
        !deployment->is_measured && pool->gpu->foreign_bytes > pool->gpu->total_bytes / 8;
    uint64_t share = (uint64_t)pool->later.share;

    return (uint64_t)!is_hinted << 33 | (uint64_t)is_risky << 32 |
           (packs ? share : PLAN_WHOLE - share);
}

static void include(struct placement *placement, unsigned index, struct yield yield)
{
    uint64_t delay_ns = units_max(placement->yield.delay_ns, yield.delay_ns);

    placement->gpu_mask |= 1ULL << index;
    if (yield_is_better(placement->yield, yield))
        placement->yield = yield;
    placement->yield.delay_ns = delay_ns;
}

static struct placement choose_start(const struct room *room, const struct claim *claim,
                                     const struct yield *yields)
{
    struct placement placement = {0};

    for (uint32_t chosen = 0; chosen < claim->deployment->needs.gpus; chosen++) {
        unsigned best = PLAN_GPUS_MAX;
        for (unsigned i = 0; i < room->plan->gpu_count; i++)
            if (!(placement.gpu_mask >> i & 1) &&
                (best == PLAN_GPUS_MAX || yield_is_better(yields[i], yields[best])))
                best = i;
        if (best == PLAN_GPUS_MAX)
            return nowhere;
        include(&placement, best, yields[best]);
    }
    return placement;
}

static struct placement choose_wake(const struct room *room, const struct claim *claim,
                                    const struct yield *yields)
{
    struct placement best = nowhere;

    LIST_EACH (replica, &claim->deployment->replicas, struct plan_replica, link) {
        bool is_parked = replica->state == PLAN_PARKED && !replica->is_promised;
        if (!is_parked && replica->state != PLAN_PARKING)
            continue;
        struct placement placement = {.yield.rank = is_parked ? YIELD_FREE : YIELD_LEAVING,
                                      .parked = replica};
        for (unsigned i = 0; i < room->plan->gpu_count; i++)
            if (replica->gpu_mask >> i & 1)
                include(&placement, i, yields[i]);
        if (yield_is_better(placement.yield, best.yield))
            best = placement;
    }
    return best;
}

static struct placement choose(struct room *room, const struct claim *claim, bool may_start,
                               bool is_squeezed)
{
    const struct plan_deployment *deployment = claim->deployment;
    struct placement manner = {.is_squeezed = is_squeezed};
    struct yield yields[PLAN_GPUS_MAX];

    for (unsigned i = 0; i < room->plan->gpu_count; i++) {
        const struct room_pool *pool = &room->gpus[i];
        yields[i] = room_search(room, pool, claim, placement_need(&manner, pool, deployment));
        if (yields[i].rank == YIELD_FREE)
            yields[i].order = order_free(pool, claim, deployment->gpu_hint >> i & 1);
    }
    struct placement wake = choose_wake(room, claim, yields);
    struct placement start = may_start ? choose_start(room, claim, yields) : nowhere;
    start.is_squeezed = is_squeezed;
    if (wake.yield.rank == YIELD_NEVER || start.yield.rank == YIELD_NEVER)
        return wake.yield.rank == YIELD_NEVER ? start : wake;
    return wake.yield.delay_ns + cost_wake_ns(deployment) <=
                   start.yield.delay_ns + deployment->start_ns
               ? wake
               : start;
}

struct placement placement_choose(struct room *room, const struct claim *claim, bool may_start)
{
    const struct plan_deployment *deployment = claim->deployment;

    if (!deployment->needs.gpus)
        return may_start ? (struct placement){0} : nowhere;
    struct placement roomy = choose(room, claim, may_start, false);
    if (roomy.yield.rank <= YIELD_IDLE || deployment->is_measured || deployment->needs.gpu_bytes)
        return roomy;

    /* A guess is no reason to disturb anyone, or to wait. If it runs out, room is made then. */
    struct placement squeezed = choose(room, claim, may_start, true);
    return squeezed.yield.rank < roomy.yield.rank ? squeezed : roomy;
}
