#include "policy/release.h"

#include "policy/cost.h"

/* For a last replica that only its framework's own tasks, or its callers, are keeping. */
#define RECHECK_NS SECONDS(1)

static void leave(struct plan_replica *replica, enum plan_verb verb, struct plan_reason reason,
                  uint64_t now_ns, struct plan_actions *actions)
{
    plan_enter(replica, verb == PLAN_PARK ? PLAN_PARKING : PLAN_STOPPING, now_ns);
    plan_actions_add(actions, (struct plan_action){verb, replica->deployment, replica, reason});
}

/* ---- What no one needs ---- */

static struct plan_replica *least_used(struct plan_deployment *deployment, enum plan_state state)
{
    struct plan_replica *least = NULL;

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->state == state && !(state == PLAN_PARKED && replica->is_promised) &&
            (!least || replica->running < least->running ||
             (replica->running == least->running && replica->used_ns < least->used_ns)))
            least = replica;
    return least;
}

static void shrink(struct plan_deployment *deployment, uint64_t now_ns,
                   struct plan_actions *actions)
{
    const struct scaling *scaling = &deployment->needs.scaling;
    uint32_t floor =
        deployment->has_launched ? scaling->min_replicas : scaling_first_count(scaling);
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
            deployment->next_shrink_ns = units_after(now_ns, scaling->down_delay_ns);
            plan_actions_again(actions, deployment->next_shrink_ns);
            break;
        }
        if (!replica || (deployment->counts[PLAN_AWAKE] == 1 &&
                         (replica->running || plan_has_requests(deployment) ||
                          plan_busy_caller(deployment, false)))) {
            plan_actions_again(actions, now_ns + RECHECK_NS);
            break;
        }
        leave(replica, PLAN_STOP, (struct plan_reason){WHY_UNNEEDED}, now_ns, actions);
    }
}

void release_unneeded(struct plan_deployment *deployment, uint64_t now_ns,
                      struct plan_actions *actions)
{
    const struct scaling *scaling = &deployment->needs.scaling;
    bool awaits_return =
        plan_present(deployment) < scaling->min_replicas || plan_wants_more(deployment);

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
        uint64_t expires_ns = units_after(replica->used_ns, scaling->parked_ns);
        replica->is_promised = false;
        if (deployment->is_closed && replica->state != PLAN_STOPPING)
            leave(replica, PLAN_STOP, (struct plan_reason){WHY_CLOSED}, now_ns, actions);
        else if (replica->state == PLAN_PARKED && !awaits_return && expires_ns <= now_ns)
            leave(replica, PLAN_STOP, (struct plan_reason){WHY_PARKED_TOO_LONG}, now_ns, actions);
        else if (replica->state == PLAN_PARKED && !awaits_return)
            plan_actions_again(actions, expires_ns);
    }
    shrink(deployment, now_ns, actions);
}

/* ---- Parked replicas ---- */

static void drop(struct room *room, struct plan_replica *parked, struct plan_reason reason,
                 struct plan_actions *actions)
{
    room_promise(room, parked, true);
    leave(parked, PLAN_STOP, reason, room->now_ns, actions);
}

void release_parked(struct room *room, struct plan_deployment *deployment,
                    struct plan_actions *actions)
{
    struct plan_replica *parked = least_used(deployment, PLAN_PARKED);
    if (parked)
        drop(room, parked, (struct plan_reason){WHY_REPLACED}, actions);
}

static int64_t spare_host_bytes(const struct room *room)
{
    const struct room_pool *host = &room->host;
    return host->now.bytes < host->later.bytes ? host->now.bytes : host->later.bytes;
}

/* Drops parked replicas last used before `before_ns`, oldest first, until `bytes` are free. Unless
 * `even_in_vain`, it drops none if that cannot be reached. Returns whether it was. */
static bool free_host_memory(struct room *room, int64_t bytes, uint64_t before_ns,
                             bool even_in_vain, struct plan_actions *actions)
{
    while (spare_host_bytes(room) < bytes) {
        struct plan_replica *oldest = NULL;
        int64_t within_reach = spare_host_bytes(room);

        for (size_t i = 0; i < room->host.holder_count; i++) {
            struct plan_replica *replica = room->host.holders[i];
            if (replica->state != PLAN_PARKED || replica->is_promised ||
                replica->used_ns >= before_ns)
                continue;
            within_reach += room_held(&room->host, replica).bytes;
            if (!oldest || replica->used_ns < oldest->used_ns)
                oldest = replica;
        }
        if (!oldest || (within_reach < bytes && !even_in_vain))
            return false;
        drop(room, oldest, (struct plan_reason){WHY_HOST_MEMORY}, actions);
    }
    return true;
}

/* ---- Victims ---- */

static void evict(struct room *room, struct plan_replica *replica, struct plan_reason reason,
                  bool must_stop, struct plan_actions *actions)
{
    const struct plan_deployment *deployment = replica->deployment;
    struct room_amount image = {0, (int64_t)(deployment->gpu_bytes * deployment->needs.gpus)};
    bool parks = !must_stop && replica->state == PLAN_AWAKE && cost_favours_parking(deployment) &&
                 free_host_memory(room, image.bytes, replica->used_ns, false, actions);

    room_promise(room, replica, !parks);
    if (parks)
        room_take(&room->host, image, true);
    leave(replica, parks ? PLAN_PARK : PLAN_STOP, reason, room->now_ns, actions);
}

/* A callee's room is not lent while its callers have requests running, so they must end first. */
static void evict_callers(struct room *room, const struct plan_deployment *callee,
                          const struct claim *claim, struct plan_actions *actions)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        struct plan_deployment *caller = call->caller;
        if (!call->is_declared || !caller->demand.running || caller->needs.is_pinned ||
            caller->mark == claim->family)
            continue;
        if (plan_busy_caller(caller, true)) {
            evict_callers(room, caller, claim, actions);
            continue;
        }
        LIST_EACH (replica, &caller->replicas, struct plan_replica, link) {
            if (replica->state == PLAN_AWAKE && !replica->is_promised)
                evict(room, replica, (struct plan_reason){WHY_CALLEE_MUST_GO, claim->deployment},
                      false, actions);
        }
    }
}

const struct plan_deployment *release_victims(struct room *room, const struct claim *claim,
                                              bool is_early, bool must_stop,
                                              struct plan_actions *actions)
{
    const struct plan_deployment *one = NULL;

    for (size_t i = 0; i < room->victim_count; i++) {
        struct room_victim victim = room->victims[i];
        struct plan_replica *replica = victim.replica;
        bool is_leaving = replica->state == PLAN_PARKING || replica->state == PLAN_STOPPING;

        if (!one || victim.yield.rank == YIELD_LATER)
            one = replica->deployment;
        if (replica->is_promised)
            continue;
        if (is_leaving || (is_early && replica->state != PLAN_PARKED))
            room_promise(room, replica, is_leaving ? replica->state == PLAN_STOPPING : must_stop);
        else
            evict(room, replica, (struct plan_reason){victim.yield.why, claim->deployment},
                  must_stop, actions);
        if (victim.yield.why == WHY_CALLEE_MUST_GO)
            evict_callers(room, replica->deployment, claim, actions);
    }
    return one;
}

/* ---- Excess ---- */

static void relieve(struct room *room, const struct room_pool *pool, struct plan_actions *actions)
{
    for (;;) {
        struct plan_replica *chosen = NULL;
        int64_t free_bytes = (int64_t)plan_usable_bytes(pool->gpu);
        size_t staying = 0;

        for (size_t i = 0; i < pool->holder_count; i++) {
            struct plan_replica *replica = pool->holders[i];
            const struct plan_deployment *deployment = replica->deployment;
            if (replica->state == PLAN_PARKING || replica->state == PLAN_STOPPING)
                continue;
            staying++;
            free_bytes -= room_held(pool, replica).bytes;
            if (replica->state == PLAN_AWAKE &&
                !(deployment->needs.is_pinned &&
                  deployment->assured <= deployment->needs.scaling.min_replicas) &&
                (!chosen || replica->used_ns < chosen->used_ns))
                chosen = replica;
        }
        if (free_bytes >= 0 || staying < 2 || !chosen)
            return;
        evict(room, chosen, (struct plan_reason){WHY_OVERFLOW}, false, actions);
    }
}

void release_excess(struct room *room, struct plan_actions *actions)
{
    free_host_memory(room, 0, NEVER, true, actions);
    for (unsigned i = 0; i < room->plan->gpu_count; i++) {
        if (room->plan->gpus[i].has_overflowed)
            relieve(room, &room->gpus[i], actions);
        room->plan->gpus[i].has_overflowed = false;
    }
}
