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

static bool has_family(const struct plan_deployment *deployment)
{
    return !list_empty(&deployment->callers) || !list_empty(&deployment->callees);
}

/* Minimums are packed, so that whole GPUs stay free for those who need them, and so is whatever
 * must fit beside its callers or callees. The rest are spread, to have more of a GPU's time. */
static bool packs(const struct plan_deployment *deployment)
{
    const struct plan_needs *needs = &deployment->needs;

    if (deployment->assured < needs->scaling.min_replicas)
        return needs->is_pinned || !needs->is_token;
    return !deployment->assured && has_family(deployment);
}

/* Among GPUs with free room, lowest first. One of a family takes the smallest that will do, since
 * the next may fit only on a larger. */
static uint64_t order_free(const struct room_pool *pool, const struct plan_deployment *deployment,
                           bool is_hinted, bool is_packed)
{
    bool is_risky =
        !deployment->is_measured && pool->gpu->foreign_bytes > pool->gpu->total_bytes / 8;
    uint64_t share = (uint64_t)pool->later.share;
    bool takes_smallest = is_packed && has_family(deployment) && !plan_is_guess(deployment);
    uint64_t size = takes_smallest ? units_min(plan_usable_bytes(pool->gpu) >> 30, UINT16_MAX) : 0;

    return (uint64_t)!is_hinted << 49 | (uint64_t)is_risky << 48 |
           (is_packed ? share : PLAN_WHOLE - share) << 16 | size;
}

struct search {
    struct room *room;
    const struct claim *claim;
    struct placement manner; /* Only `is_squeezed` and `reach`. */
    bool is_packed;
    const struct room_amount *needs; /* On each GPU. */
    uint64_t gpu_mask;               /* Those that are worth a look. */
};

/* On a crowded machine there are none, and most claims end here. */
static uint64_t hopeful_gpus(const struct search *search)
{
    enum room_reach reach = search->manner.reach;
    uint64_t mask = 0;

    for (unsigned i = 0; i < search->room->plan->gpu_count; i++) {
        const struct room_pool *pool = &search->room->gpus[i];
        struct room_amount most = room_within_reach(pool, reach) ? pool->unpinned : pool->later;
        mask |= (uint64_t)room_covers(most, search->needs[i]) << i;
    }
    return mask;
}

/* Leaves its victims promised, since what a deployment loses on one GPU bears on the next. */
static struct yield search_gpu(const struct search *search, unsigned index)
{
    const struct plan_deployment *deployment = search->claim->deployment;
    const struct room_pool *pool = &search->room->gpus[index];
    struct yield yield =
        room_search(search->room, pool, search->claim, search->needs[index], search->manner.reach);

    if (yield.rank == YIELD_FREE)
        yield.order =
            order_free(pool, deployment, deployment->gpu_hint >> index & 1, search->is_packed);
    return yield;
}

static struct placement choose_start(const struct search *search)
{
    struct room *room = search->room;
    struct placement placement = {.is_squeezed = search->manner.is_squeezed,
                                  .reach = search->manner.reach};
    size_t before_all = room->victim_count;

    for (uint32_t left = search->claim->deployment->needs.gpus; left; left--) {
        struct yield best = nowhere.yield;
        size_t before = room->victim_count;
        unsigned chosen = 0;

        for (uint64_t rest = search->gpu_mask & ~placement.gpu_mask; rest; rest &= rest - 1) {
            unsigned i = (unsigned)__builtin_ctzll(rest);
            struct yield yield = search_gpu(search, i);
            room_retract(room, before);
            if (yield_is_better(yield, best)) {
                best = yield;
                chosen = i;
            }
        }
        placement.yield = yield_both(placement.yield, best);
        placement.gpu_mask |= 1ULL << chosen;
        if (best.rank == YIELD_NEVER)
            break;
        if (left > 1)
            search_gpu(search, chosen);
    }
    room_retract(room, before_all);
    return placement;
}

static struct placement choose_wake(const struct search *search)
{
    struct placement best = nowhere;
    size_t before = search->room->victim_count;
    uint64_t last_mask = 0;
    struct yield yield = {0};

    LIST_EACH (replica, &search->claim->deployment->replicas, struct plan_replica, link) {
        bool is_parked = replica->state == PLAN_PARKED && !replica->promise;
        bool is_parking = replica->state == PLAN_PARKING && !yield_is_stuck(replica);
        if (replica->is_recalled || !(is_parked || is_parking) ||
            replica->gpu_mask & ~search->gpu_mask)
            continue;
        if (replica->gpu_mask != last_mask) {
            yield = (struct yield){.rank = YIELD_FREE};
            for (uint64_t rest = last_mask = replica->gpu_mask; rest; rest &= rest - 1)
                yield = yield_both(yield, search_gpu(search, (unsigned)__builtin_ctzll(rest)));
            room_retract(search->room, before);
        }
        struct placement placement = {is_parked ? yield
                                                : yield_both(yield, yield_of_leaver(replica)),
                                      replica->gpu_mask, replica, .reach = search->manner.reach};
        if (yield_is_better(placement.yield, best.yield))
            best = placement;
    }
    return best;
}

/* Whichever is ready first. But two deployments must not take turns for ever beside a seat that
 * neither is parked on, so the turns that one has sat out count against waking for another. */
static bool prefers_wake(const struct plan_deployment *deployment, struct yield wake,
                         struct yield start)
{
    uint64_t wake_ns = wake.delay_ns + cost_wake_ns(deployment);

    if (wake.rank >= YIELD_DRAINING && start.rank <= YIELD_IDLE)
        wake_ns += deployment->turn_waits_ns;
    return wake_ns <= start.delay_ns + deployment->start_ns;
}

static struct placement choose_within_reach(const struct search *search, bool may_start)
{
    const struct plan_deployment *deployment = search->claim->deployment;
    struct placement wake = choose_wake(search);

    if (!may_start || (wake.yield.rank != YIELD_NEVER &&
                       prefers_wake(deployment, wake.yield, (struct yield){.rank = YIELD_FREE})))
        return wake;
    struct placement start = choose_start(search);
    if (wake.yield.rank == YIELD_NEVER || start.yield.rank == YIELD_NEVER)
        return wake.yield.rank == YIELD_NEVER ? start : wake;
    return prefers_wake(deployment, wake.yield, start.yield) ? wake : start;
}

/* Most claims are settled by room that is free or about to be, with no need to judge everyone. */
static struct placement choose(struct room *room, const struct claim *claim,
                               struct placement_options options, bool is_squeezed)
{
    const uint32_t *counts = claim->deployment->counts;
    struct room_amount needs[PLAN_GPUS_MAX] = {0};
    struct search search = {room,
                            claim,
                            {.is_squeezed = is_squeezed, .reach = REACH_FREE},
                            packs(claim->deployment),
                            needs};

    /* Once started it counts as its whole guess, which would put back whoever awaits that GPU. */
    for (unsigned i = 0; i < room->plan->gpu_count; i++) {
        const struct room_pool *pool = &room->gpus[i];
        needs[i] = pool->is_awaited ? room_need(pool, claim->deployment)
                                    : placement_need(&search.manner, pool, claim->deployment);
    }
    for (;; search.manner.reach++) {
        search.gpu_mask = hopeful_gpus(&search);
        struct placement placement =
            search.gpu_mask ? choose_within_reach(&search, options.may_start) : nowhere;
        bool could_wake = !placement.parked && counts[PLAN_PARKED] + counts[PLAN_PARKING];
        if (search.manner.reach == options.reach ||
            (placement.yield.rank <= YIELD_LEAVING && !could_wake))
            return placement;
    }
}

struct placement placement_choose(struct room *room, const struct claim *claim,
                                  struct placement_options options)
{
    bool is_guess = plan_is_guess(claim->deployment);

    if (!claim->deployment->needs.gpus)
        return options.may_start ? (struct placement){0} : nowhere;
    struct placement first = choose(room, claim, options, is_guess && options.must_squeeze);
    if (first.yield.rank <= YIELD_IDLE || !is_guess || options.must_squeeze)
        return first;

    /* A guess is no reason to disturb anyone, or to wait. If it runs out, room is made then. */
    struct placement squeezed = choose(room, claim, options, true);
    return squeezed.yield.rank < first.yield.rank ? squeezed : first;
}
