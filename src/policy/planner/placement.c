#include "policy/planner/placement.h"

#include "policy/planner/cost.h"

#include <math.h>

/* Traffic is expected to last as long again as a replica has lived with it, up to this long. */
#define HORIZON_MAX_S 3600

static const struct placement nowhere = {{PREEMPT_NEVER}};

struct amount placement_need(const struct placement *placement, const struct capacity_pool *pool,
                                  const struct plan_deployment *deployment)
{
    struct amount need = pool_need(pool, deployment);

    if (placement->is_optimistic)
        need.bytes = (int64_t)units_min(
            (uint64_t)need.bytes, units_max(PLACEMENT_CONTEXT_BYTES, deployment->failed_gpu_bytes));
    return need;
}

/* Minimums are packed, so that whole GPUs stay free for those who need them, and so is whatever
 * must fit beside its callers or callees. The rest are spread, to have more of a GPU's time. */
static bool packs(const struct plan_deployment *deployment)
{
    const struct plan_resources *resources = &deployment->resources;

    if (deployment->assured < resources->scaling.min_replicas)
        return resources->is_pinned || !resources->has_default_share;
    return !deployment->assured && plan_has_calls(deployment);
}

/* Between GPUs that cost the same, lowest first. It is far too little to outweigh a cost. One of a
 * family takes the smallest that will do, since the next may fit only on a larger. */
static double tie_break_ns(const struct capacity_pool *pool, const struct plan_deployment *deployment,
                           bool is_hinted)
{
    bool is_risky =
        !deployment->is_measured && pool->gpu->foreign_bytes > pool->gpu->total_bytes / 8;
    bool is_packed = packs(deployment);
    double share = (double)(is_packed ? pool->later.share : PLAN_WHOLE - pool->later.share);
    bool takes_smallest = is_packed && plan_has_calls(deployment) && !plan_is_guess(deployment);

    return PLAN_WHOLE * (4.0 * !is_hinted + 2.0 * is_risky) + share +
           takes_smallest * (double)plan_usable_bytes(pool->gpu) / (double)GIB(1024);
}

struct search {
    struct capacity *room;
    const struct bid *claim;
    struct placement_options options;
    struct traffic own;
    bool is_pressed; /* The claim has waited so long that only its own time counts. */
};

/* The waiting that comes of putting the replica on a GPU whose residents do not all fit at once.
 * Their requests wait while it loads or wakes. Then all take turns, unless those that leave are
 * stopped. */
static double sharing_ns(const struct search *search, const struct placement *placement,
                         const struct capacity_pool *pool)
{
    const struct plan_deployment *deployment = search->claim->deployment;
    struct traffic own = search->own, others = pool->residents;
    double come_s = units_seconds(placement->come_ns),
           swap_s = units_seconds(cost_swap_ns(deployment));
    double lived_s = units_seconds(search->room->now_ns - deployment->started_ns);

    if (plan_kept(deployment) > 1) /* Its requests go to whichever has a seat. */
        return 0;
    traffic_add(&others, own, placement->parked ? -1 : 0);
    double coming_s = own.size * come_s * (others.waiting + others.rate * come_s / 2);
    double swap_rate = 2 * own.rate * others.rate / (own.rate + others.rate + 1e-9);
    double turns_s =
        swap_rate * swap_s + own.rate * others.blocking_s + others.rate * own.blocking_s;
    double horizon_s = cost_expects_parking(deployment) ? fmin(lived_s, HORIZON_MAX_S) : 0;

    return 1e9 * fmin(fmax(others.size + own.size - 1, 0), 1) * (coming_s + turns_s * horizon_s);
}

/* Leaves its victims promised, since what a deployment loses on one GPU bears on the next. */
static void add_gpu(const struct search *search, struct placement *placement, unsigned index)
{
    const struct plan_deployment *deployment = search->claim->deployment;
    const struct capacity_pool *pool = &search->room->gpus[index];
    bool is_starved = search->claim->tier == BID_STARVED;
    /* Once started it counts as its whole guess, which would put back whoever awaits that GPU. */
    struct amount need = pool->is_awaited ? pool_need(pool, deployment)
                                               : placement_need(placement, pool, deployment);
    struct preemption yield = {PREEMPT_FREE};

    search->room->effort++;
    if (search->options.avoided_mask >> index & 1)
        yield.kind = PREEMPT_NEVER;
    else if (is_starved && deployment->is_measured && placement->hold_ns < pool->empty_ns &&
             amount_covers(pool->now, need))
        placement->is_backfill |= !amount_covers(pool->later, need);
    else
        yield = capacity_search(search->room, pool, search->claim, need, search->options.reach);
    if (yield.kind == PREEMPT_NEVER && is_starved && pool->booked_ns &&
        amount_covers(pool->unpinned, placement_need(placement, pool, deployment)))
        yield = (struct preemption){PREEMPT_QUEUED, .delay_ns = pool->booked_ns};
    if (search->is_pressed)
        yield.harm_ns = 0;
    else if (yield.kind != PREEMPT_NEVER)
        placement->sharing_ns += sharing_ns(search, placement, pool) +
                                 tie_break_ns(pool, deployment, deployment->gpu_hint >> index & 1);
    placement->yield = preemption_both(placement->yield, yield);
    placement->gpu_mask |= 1ULL << index;
}

/* The yield of a whole placement: its delay runs to the first answer, and its harm is all of it. */
static struct preemption total(const struct placement *placement)
{
    struct preemption yield = placement->yield;

    yield.delay_ns += placement->come_ns;
    yield.harm_ns += placement->sharing_ns;
    return yield;
}

/* Wakes `parked`, or else starts, on the cheapest GPUs of `allowed`. Its victims stay promised. */
static struct placement place(const struct search *search, struct plan_replica *parked,
                              uint64_t allowed)
{
    const struct plan_deployment *deployment = search->claim->deployment;
    struct capacity *room = search->room;
    struct placement placement = {.parked = parked, .is_optimistic = search->options.is_optimistic};

    placement.come_ns = parked ? cost_wake_ns(deployment) : cost_start_ns(deployment);
    placement.hold_ns = placement.come_ns + cost_turn_ns(deployment) + cost_leave_ns(deployment);
    if (parked && parked->state == PLAN_PARKING)
        placement.yield =
            (struct preemption){PREEMPT_IDLE, .delay_ns = cost_remaining_ns(parked, room->now_ns)};

    for (uint32_t left = deployment->resources.gpus; left; left--) {
        uint64_t rest = allowed & ~placement.gpu_mask;
        unsigned chosen = (unsigned)__builtin_ctzll(rest);
        bool has_choice = (uint32_t)__builtin_popcountll(rest) > left;
        size_t before = room->victim_count;

        for (double least = INFINITY; has_choice && rest; rest &= rest - 1) {
            struct placement trial = placement;
            add_gpu(search, &trial, (unsigned)__builtin_ctzll(rest));
            capacity_retract(room, before);
            double order = preemption_rank(total(&trial), search->claim);
            chosen = order < least ? (unsigned)__builtin_ctzll(rest) : chosen;
            least = fmin(least, order);
        }
        add_gpu(search, &placement, chosen);
    }
    return placement;
}

/* Promises nothing. */
static void consider(const struct search *search, struct plan_replica *parked, uint64_t allowed,
                     struct placement *best)
{
    size_t before = search->room->victim_count;
    struct placement placement = place(search, parked, allowed);
    struct preemption yield = total(&placement);

    capacity_retract(search->room, before);
    if (!parked && best->parked && plan_kept(search->claim->deployment) == 1)
        yield.harm_ns *= PLACEMENT_CAUTION;
    if (preemption_cost_ns(yield, search->claim) < preemption_cost_ns(total(best), search->claim))
        *best = placement;
}

/* A crowded machine has no free room, and most claims end here. */
static bool has_free_room(const struct capacity *room, const struct plan_deployment *deployment)
{
    for (const struct capacity_pool *pool = room->gpus; pool < room->gpus + room->plan->gpu_count;
         pool++)
        if (pool->later.share >= deployment->resources.share &&
            (plan_is_guess(deployment) || amount_covers(pool->later, pool_need(pool, deployment))))
            return true;
    return false;
}

/* Most claims are settled by room that is free or about to be, with no need to judge everyone. */
static struct placement choose(struct search *search, enum capacity_reach reach)
{
    const struct plan_deployment *deployment = search->claim->deployment;
    uint64_t all = plan_mask_of_all(search->room->plan->gpu_count);

    for (search->options.reach = reach == REACH_ALL ? REACH_GOING : reach;;
         search->options.reach++) {
        struct placement best = nowhere;
        uint64_t tried = 0;

        search->is_pressed = false;
        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            bool is_parked = replica->state == PLAN_PARKED && !replica->promise;
            bool is_parking = replica->state == PLAN_PARKING && !preemption_is_stuck(replica);
            if (!replica->is_chosen_to_wake && (is_parked || is_parking) && replica->gpu_mask & ~tried)
                consider(search, replica, replica->gpu_mask, &best);
            tried |= is_parked ? replica->gpu_mask : 0;
        }
        search->is_pressed = best.parked && best.yield.kind <= PREEMPT_BUSY &&
                             best.yield.delay_ns > cost_start_ns(deployment) &&
                             bid_is_overdue(search->claim, search->room->now_ns);
        if (search->options.may_start)
            consider(search, NULL, all, &best);
        bool could_wake = !best.parked && plan_kept(deployment) > plan_present(deployment);
        bool is_prompt = best.yield.kind <= PREEMPT_IDLE && best.yield.delay_ns <= best.come_ns;
        if (search->options.reach == reach || (is_prompt && !could_wake))
            return best;
    }
}

struct placement placement_choose(struct capacity *room, const struct bid *claim,
                                  struct placement_options options)
{
    const struct plan_deployment *deployment = claim->deployment;
    bool is_guess = plan_is_guess(deployment);

    if (!deployment->resources.gpus)
        return options.may_start ? (struct placement){.come_ns = deployment->start_ns} : nowhere;
    if (deployment->resources.gpus > room->plan->gpu_count ||
        (options.reach == REACH_FREE && !has_free_room(room, deployment)))
        return nowhere;
    options.is_optimistic &= is_guess;
    struct search search = {room, claim, options, traffic_of(deployment, room->now_ns)};
    struct placement best = choose(&search, options.reach);

    /* A guess is no reason to disturb anyone, or to wait. If it runs out, room is made then. */
    if (is_guess && !options.is_optimistic && best.yield.kind > PREEMPT_IDLE) {
        struct search squeezing = search;
        squeezing.options.is_optimistic = true;
        struct placement squeezed = choose(&squeezing, options.reach);
        if (squeezed.yield.kind < best.yield.kind)
            return place(&squeezing, squeezed.parked, squeezed.gpu_mask);
    }
    return best.yield.kind == PREEMPT_NEVER ? best : place(&search, best.parked, best.gpu_mask);
}
