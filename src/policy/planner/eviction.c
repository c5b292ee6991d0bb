#include "policy/planner/eviction.h"

#include "policy/memory/pressure.h"
#include "policy/planner/cost.h"
#include "policy/planner/protection.h"
#include "policy/planner/planner.h"

#include <float.h>
#include <math.h>

/* For a replica that is no longer needed, and cannot go yet. */
#define RECHECK_NS SECONDS(1)

/* To be parked in place of another, a replica must be worth this many times as much. */
#define DISPLACING 1.5

static void leave(struct plan_replica *replica, enum plan_verb verb, struct plan_reason reason,
                  uint64_t now_ns, struct plan_actions *actions)
{
    enum plan_state state = verb == PLAN_PARK ? PLAN_PARKING : PLAN_STOPPING;

    if (reason.why == WHY_CLOSED)
        plan_on_stopping(replica, now_ns);
    else if (replica->state == PLAN_AWAKE)
        plan_begin_drain(replica, state, now_ns);
    else
        plan_enter(replica, state, now_ns);
    replica->is_surplus = reason.why == WHY_UNNEEDED;
    replica->ignores_background_work |= verb == PLAN_STOP && reason.why == WHY_UPDATED;
    plan_actions_add(actions, (struct plan_action){verb, replica->deployment, replica, reason});
}

/* Whether parking it would be quicker than stopping, and it would then be kept. */
static bool is_worth_parking(const struct plan_replica *replica, uint64_t now_ns)
{
    const struct scaling *scaling = &replica->deployment->resources.scaling;

    return replica->state == PLAN_AWAKE && cost_favours_parking(replica->deployment) &&
           protection_can_park(replica->deployment) &&
           (plan_present(replica->deployment) <= scaling->min_replicas ||
            now_ns < units_after(replica->used_ns, scaling->parked_ns));
}

/* ---- What no one needs ---- */

static struct plan_replica *least_used(struct plan_deployment *deployment, enum plan_state state)
{
    struct plan_replica *least = NULL;

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->state == state && !(state == PLAN_PARKED && replica->promise) &&
            !replica->has_background_work &&
            (!least || replica->running < least->running ||
             (replica->running == least->running && replica->used_ns < least->used_ns)))
            least = replica;
    return least;
}

/* Replicas that are still coming cannot stand in for it yet, nor can any come to a silent GPU. */
static bool is_relied_on(const struct plan_replica *awake, uint32_t needed)
{
    const struct plan_deployment *deployment = awake->deployment;

    if (deployment->counts[PLAN_AWAKE] <= needed ||
        awake->gpu_mask & plan_unresponsive_mask(deployment->plan))
        return true;
    return deployment->counts[PLAN_AWAKE] == 1 &&
           (awake->running || plan_has_requests(deployment) ||
            plan_busy_caller(deployment, BUSY_AT_ALL));
}

static void shrink(struct plan_deployment *deployment, uint64_t now_ns,
                   struct plan_actions *actions)
{
    const struct scaling *scaling = &deployment->resources.scaling;
    uint32_t floor = plan_minimum(deployment);
    uint32_t present = plan_present(deployment), surplus = 0;

    while (present - surplus > floor) {
        uint64_t due_ns = units_max(demand_surplus_at(&deployment->demand, present - surplus),
                                    deployment->next_shrink_ns);
        if (due_ns > now_ns) {
            /* Demand that still holds has just been noted, so a delay of 0 would make this spin. */
            plan_actions_again(actions, units_max(due_ns, now_ns + PLANNER_TICK_NS));
            break;
        }
        surplus++;
    }
    for (uint32_t gone = 0; gone < surplus; gone++) {
        struct plan_replica *replica = least_used(deployment, PLAN_AWAKE);
        if (gone >= surplus * scaling->down_factor) {
            deployment->next_shrink_ns =
                units_after(now_ns, units_max(scaling->down_delay_ns, PLANNER_TICK_NS));
            plan_actions_again(actions, deployment->next_shrink_ns);
            break;
        }
        if (!replica || is_relied_on(replica, present - surplus)) {
            plan_actions_again(actions, now_ns + RECHECK_NS);
            break;
        }
        bool parks = plan_kept(deployment) == 1 && is_worth_parking(replica, now_ns) &&
                     plan_parked_bytes(deployment) <= plan_free_host_bytes(deployment->plan);
        leave(replica, parks ? PLAN_PARK : PLAN_STOP, (struct plan_reason){WHY_UNNEEDED}, now_ns,
              actions);
    }
}

void evict_unneeded(struct plan_deployment *deployment, uint64_t now_ns,
                      struct plan_actions *actions)
{
    const struct scaling *scaling = &deployment->resources.scaling;
    bool awaits_return =
        plan_present(deployment) < scaling->min_replicas || plan_wants_more(deployment);

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
        uint64_t expires_ns = units_after(replica->used_ns, scaling->parked_ns);
        bool expires =
            replica->state == PLAN_PARKED && !awaits_return && !protection_must_keep(replica);
        if (protection_has_paused_work(replica))
            continue;
        if (deployment->is_closed && (replica->state != PLAN_STOPPING || replica->may_reopen))
            leave(replica, PLAN_STOP, (struct plan_reason){WHY_CLOSED}, now_ns, actions);
        else if (expires && expires_ns <= now_ns)
            leave(replica, PLAN_STOP, (struct plan_reason){WHY_PARKED_TOO_LONG}, now_ns, actions);
        else if (expires)
            plan_actions_again(actions, expires_ns);
    }
    shrink(deployment, now_ns, actions);
}

/* ---- Parked replicas ---- */

static void drop(struct capacity *room, struct plan_replica *parked, struct plan_reason reason,
                 struct plan_actions *actions)
{
    capacity_set_fate(room, parked, FATE_LOSES_ALL);
    amount_add(&room->host.now, pool_held(&room->host, parked), +1);
    leave(parked, PLAN_STOP, reason, room->now_ns, actions);
}

void evict_parked(struct capacity *room, struct plan_deployment *deployment,
                    struct plan_actions *actions)
{
    struct plan_replica *parked = least_used(deployment, PLAN_PARKED);
    struct plan_replica *parking = least_used(deployment, PLAN_PARKING);

    if (parked)
        drop(room, parked, (struct plan_reason){WHY_REPLACED}, actions);
    else if (parking && parking->since_ns < room->now_ns && !parking->is_chosen_to_wake)
        leave(parking, PLAN_STOP, (struct plan_reason){WHY_REPLACED}, room->now_ns, actions);
}

/* Drops parked replicas that are worth less than `worth_ns`, least first, until `bytes` are free.
 * Returns whether they are. If they cannot be, it drops none, unless `worth_ns` is infinite. */
static bool free_host_memory(struct capacity *room, int64_t bytes, double worth_ns,
                             struct plan_actions *actions)
{
    const struct capacity_pool *host = &room->host;

    for (;;) {
        int64_t spare = capacity_free_host_bytes(room);
        struct plan_replica *least = NULL;
        double least_ns = worth_ns;

        if (spare >= bytes)
            return true;
        for (size_t i = 0; i < host->going_count; i++) {
            struct plan_replica *replica = host->holders[i];
            if (!capacity_may_drop(replica))
                continue;
            double its_ns = preemption_parked_worth_ns(replica, room->now_ns);
            spare += its_ns < worth_ns ? pool_held(host, replica).bytes : 0;
            least = its_ns < least_ns ? replica : least;
            least_ns = fmin(least_ns, its_ns);
        }
        if (!least || (spare < bytes && worth_ns < INFINITY))
            return false;
        drop(room, least, (struct plan_reason){WHY_HOST_MEMORY}, actions);
    }
}

/* ---- Victims ---- */

/* Promises its seat, and takes the host memory to park it. Returns whether it is to be parked:
 * because it must be kept, or because that is quicker. */
static bool prepare_to_park(struct capacity *room, struct plan_replica *replica,
                            struct plan_actions *actions)
{
    struct amount image = {0, (int64_t)plan_parked_bytes(replica->deployment)};
    double worth_ns = preemption_parked_worth_ns(replica, room->now_ns) / DISPLACING;

    capacity_set_fate(room, replica, FATE_LOSES_SEAT);
    if (protection_must_keep(replica))
        return protection_can_park(replica->deployment) && free_host_memory(room, 0, DBL_MAX, actions);
    if (!is_worth_parking(replica, room->now_ns) ||
        !free_host_memory(room, image.bytes, worth_ns, actions))
        return false;
    amount_add(&room->host.now, image, -1);
    amount_add(&room->host.later, image, -1);
    return true;
}

/* For one that is awake or starting. If its hold keeps it where it is, it is promised to stay. */
static void evict(struct capacity *room, struct plan_replica *replica, struct plan_reason reason,
                  struct plan_actions *actions)
{
    struct plan_deployment *deployment = replica->deployment;
    bool may_stop = replica->promise == FATE_LOSES_ALL || !protection_forbids_stop(replica, room->now_ns);
    /* A park would wait for a lasting stream, and an old version has no later turn to work in. */
    bool may_park = !protection_has_long_stream(replica, room->now_ns) &&
                    !(replica->has_background_work && reason.why == WHY_UPDATED);
    bool parks = may_park && prepare_to_park(room, replica, actions);

    if (!parks && !may_stop) {
        capacity_set_fate(room, replica, FATE_STAYS);
        return;
    }
    capacity_set_fate(room, replica, parks ? FATE_LOSES_SEAT : FATE_LOSES_ALL);
    leave(replica, parks ? PLAN_PARK : PLAN_STOP, reason, room->now_ns, actions);
    deployment->assured--;
    deployment->is_suspended |= reason.why == WHY_UPDATED;
    if (!deployment->assured && deployment->demand.waiting)
        deployment->wait = (struct plan_reason){WHY_AWAITING_TURN, reason.other};
}

/* A callee's room is not lent while its callers sit running requests, so they must end first, from
 * the top down. Those that call one of them undeclared go too, or they would bring it back. */
static void evict_callers(struct capacity *room, const struct plan_deployment *callee, bool has_gone,
                          const struct bid *claim, struct plan_actions *actions)
{
    struct plan_reason reason = {WHY_CALLEE_MUST_GO, claim->deployment};

    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        struct plan_deployment *caller = call->caller;
        bool is_top = !plan_busy_caller(caller, BUSY_ON_A_SEAT);
        uint32_t before = caller->assured;

        if (!(has_gone ? call->unanswered && is_top : call->is_declared) ||
            !plan_is_busy(caller, BUSY_ON_A_SEAT))
            continue;
        LIST_EACH (replica, &caller->replicas, struct plan_replica, link)
            if (is_top && replica->state == PLAN_AWAKE && replica->promise != FATE_STAYS &&
                room->now_ns >= preemption_turn_ends_ns(caller, replica->since_ns, claim))
                evict(room, replica, reason, actions);
        if (!is_top || caller->assured < before)
            evict_callers(room, caller, is_top, claim, actions);
    }
}

const struct plan_deployment *evict_victims(struct capacity *room, const struct bid *claim,
                                              bool is_early, struct plan_actions *actions)
{
    const struct victim *end = room->victims + room->victim_count, *slowest = NULL;
    bool are_all_due = true;

    for (const struct victim *victim = room->victims; victim < end; victim++) {
        are_all_due &= victim->yield.kind != PREEMPT_LATER || victim->yield.why;
        if (!slowest || victim->yield.delay_ns > slowest->yield.delay_ns)
            slowest = victim;
        victim->replica->deployment->is_next_victim |= is_early;
        for (uint64_t mask = victim->replica->gpu_mask; mask;) {
            struct capacity_pool *pool = capacity_next_gpu(room, &mask);
            pool->clear_ns = units_max(pool->clear_ns, victim->yield.delay_ns);
        }
        /* These go first, since their memory is what lets the others be parked. */
        if (!is_early && victim->replica->state == PLAN_PARKED)
            drop(room, victim->replica, (struct plan_reason){WHY_HOST_MEMORY, claim->deployment},
                 actions);
    }
    for (const struct victim *victim = room->victims; victim < end; victim++) {
        if (!is_early && plan_is_present(victim->replica))
            evict(room, victim->replica, (struct plan_reason){victim->yield.why, claim->deployment},
                  actions);
        if (are_all_due && victim->yield.why == WHY_CALLEE_MUST_GO)
            evict_callers(room, victim->replica->deployment, false, claim, actions);
    }
    /* No other claim may count on what stuck replicas would leave over. */
    for (size_t i = 0; claim->takes_stuck && i < room->victim_count; i++)
        capacity_set_fate(room, room->victims[i].replica, FATE_STAYS);
    room->victim_count = 0;
    return slowest ? slowest->replica->deployment : NULL;
}

/* ---- Excess ---- */

static void relieve(struct capacity *room, const struct capacity_pool *pool, struct plan_actions *actions)
{
    for (bool has_met_hold = false;;) {
        struct plan_replica *chosen = NULL;
        int64_t free_bytes = (int64_t)plan_usable_bytes(pool->gpu);
        size_t staying = 0, movable = 0;

        for (size_t i = 0; i < pool->holder_count; i++) {
            struct plan_replica *replica = pool->holders[i];
            if (replica->state == PLAN_PARKING || replica->state == PLAN_STOPPING)
                continue;
            staying++;
            free_bytes -= pool_held(pool, replica).bytes;
            if (replica->state != PLAN_AWAKE || replica->promise)
                continue;
            movable++;
            chosen = !chosen || replica->used_ns < chosen->used_ns ? replica : chosen;
        }
        /* The last is the one that ran out. Beside a hold it might never get back in. */
        if (free_bytes >= 0 || staying < 2 || !chosen || (has_met_hold && movable < 2))
            return;
        evict(room, chosen, (struct plan_reason){WHY_OVERFLOW}, actions);
        has_met_hold |= chosen->state == PLAN_AWAKE;
    }
}

void evict_excess(struct capacity *room, struct plan_actions *actions)
{
    free_host_memory(room, 0, INFINITY, actions);
    for (unsigned i = 0; i < room->plan->gpu_count; i++) {
        if (room->plan->gpus[i].has_overflowed)
            relieve(room, &room->gpus[i], actions);
        room->plan->gpus[i].has_overflowed = false;
    }
}
