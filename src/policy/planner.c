#include "policy/planner.h"

#include "base/alloc.h"
#include "policy/cost.h"
#include "policy/placement.h"
#include "policy/release.h"

#include <stdlib.h>

#define SLOW_TICK_NS SECONDS(1) /* For waits that keep no request waiting. */
#define RETELL_NS SECONDS(30)

struct planning {
    struct room room;
    struct plan_actions *actions;
    double busy_cpus;  /* Declared by the replicas of deployments that have requests, */
    size_t busy_count; /* and how many such deployments there are. */
};

/* Returns false, for the claim that ends with it. */
static bool hold(struct plan_deployment *deployment, enum plan_why why,
                 const struct plan_deployment *other)
{
    if (deployment->wait.why == WHY_NOTHING)
        deployment->wait = (struct plan_reason){why, other};
    return false;
}

/* ---- Whether to ask ---- */

static uint32_t minimum(const struct plan_deployment *deployment)
{
    const struct scaling *scaling = &deployment->needs.scaling;
    return deployment->has_launched ? scaling->min_replicas : scaling_first_count(scaling);
}

static enum claim_tier tier_of(const struct plan_deployment *deployment)
{
    uint32_t awake = (uint32_t)units_max(deployment->counts[PLAN_AWAKE], 1);

    if (deployment->is_closed || !deployment->needs.scaling.max_replicas)
        return CLAIM_NONE;
    if (!deployment->assured && deployment->starved_since_ns != NEVER)
        return CLAIM_STARVED;
    if (deployment->assured < minimum(deployment))
        return CLAIM_MINIMUM;
    if (deployment->assured && plan_wants_more(deployment) &&
        deployment->assured < demand_step_up(&deployment->demand, awake))
        return CLAIM_GROWTH;
    return CLAIM_NONE;
}

/* Idle replicas use no core, and a deployment is always good for its equal part of them. */
static bool has_cores(const struct planning *planning, const struct plan_deployment *deployment)
{
    double cores = planning->room.plan->cores + 1e-6, cpus = deployment->needs.cpus;

    return cpus == 0 || planning->busy_cpus + cpus <= cores ||
           (deployment->assured + 1) * cpus * (double)planning->busy_count <= cores;
}

static bool pays(const struct plan_deployment *deployment, uint64_t cost_ns)
{
    return demand_is_overdue(&deployment->demand) ||
           demand_pays(&deployment->demand, deployment->assured, cost_ns);
}

/* Why it may not start a new process now, or WHY_NOTHING. */
static enum plan_why bar_to_starting(const struct claim *claim, uint64_t now_ns)
{
    const struct plan_deployment *deployment = claim->deployment;

    if (now_ns < deployment->backoff.not_before_ns)
        return WHY_BACKING_OFF;
    if (deployment->assured && !deployment->is_measured)
        return WHY_UNMEASURED;
    if (claim->tier != CLAIM_GROWTH || demand_is_overdue(&deployment->demand))
        return WHY_NOTHING;
    if (!pays(deployment, deployment->start_ns))
        return WHY_WOULD_NOT_PAY;
    if (deployment->assured >=
        gain_next_count(&deployment->gain, deployment->needs.scaling.min_replicas))
        return WHY_UNMEASURED;
    return WHY_NOTHING;
}

static enum plan_why bar_to_growing(const struct planning *planning,
                                    const struct plan_deployment *deployment)
{
    if (deployment->assured >= deployment->needs.scaling.max_replicas)
        return WHY_AT_MAXIMUM;
    if (gain_is_flat(&deployment->gain))
        return WHY_NO_GAIN;
    if (!has_cores(planning, deployment))
        return WHY_NO_CORES;
    if (!pays(deployment, units_min(deployment->start_ns, cost_wake_ns(deployment))))
        return WHY_WOULD_NOT_PAY;
    return WHY_NOTHING;
}

/* ---- Callers and callees ---- */

static void mark_callees(struct plan_deployment *deployment, uint64_t family)
{
    deployment->mark = family;
    LIST_EACH (call, &deployment->callees, struct plan_call, of_caller)
        if (call->is_declared && call->callee->mark != family)
            mark_callees(call->callee, family);
}

static void mark_blocked_callers(struct plan_deployment *deployment, uint64_t family,
                                 size_t depth_left)
{
    LIST_EACH (call, &deployment->callers, struct plan_call, of_callee) {
        if (call->unanswered && depth_left) {
            call->caller->mark = family;
            mark_blocked_callers(call->caller, family, depth_left - 1);
        }
    }
}

/* Marks those whose last replica it would be pointless to take, since they wait for the claimant
 * or are needed along with it. */
static uint64_t mark_family(struct plan_deployment *claimant)
{
    enum { CALL_DEPTH_MAX = 8 }; /* Undeclared calls can go round in circles. */
    uint64_t family = ++claimant->plan->marks;
    struct plan_deployment *root = claimant;

    while (root->needed_by)
        root = root->needed_by;
    mark_callees(root, family);
    mark_blocked_callers(claimant, family, CALL_DEPTH_MAX);
    return family;
}

static bool make_claim(struct planning *planning, struct claim claim);

/* A first replica comes only with one of each deployment that it calls. */
static bool claim_callees(struct planning *planning, const struct claim *claim)
{
    LIST_EACH (call, &claim->deployment->callees, struct plan_call, of_caller) {
        struct plan_deployment *callee = call->callee;
        if (!call->is_declared)
            continue;
        if (!callee->assured) {
            callee->needed_by = claim->deployment;
            if (!make_claim(planning, (struct claim){callee, claim->tier, claim->since_ns}))
                return hold(claim->deployment,
                            callee->wait.why == WHY_NEVER_FITS ? WHY_NEVER_FITS
                                                               : WHY_AWAITING_CALLEE,
                            callee);
        } else if (callee->assured == 1 && claim->tier == CLAIM_STARVED) {
            LIST_EACH (replica, &callee->replicas, struct plan_replica, link)
                if (replica->state == PLAN_AWAKE && !replica->is_promised)
                    room_keep(&planning->room, replica);
        }
    }
    return true;
}

/* ---- When there is no room ---- */

static bool could_hold(const struct room_pool *pool, const struct claim *claim, bool by_bytes)
{
    struct room_amount free = pool->unpinned, need = room_need(pool, claim->deployment);

    for (size_t i = 0; !list_empty(&claim->deployment->callers) && i < pool->holder_count; i++) {
        const struct plan_replica *replica = pool->holders[i];
        const struct plan_deployment *holder = replica->deployment;
        if (holder != claim->deployment && holder->mark == claim->family &&
            !holder->needs.is_pinned && plan_present(holder) == 1 && replica->state == PLAN_AWAKE) {
            free.share -= room_held(pool, replica).share;
            free.bytes -= room_held(pool, replica).bytes;
        }
    }
    if (!by_bytes)
        need.bytes = 0;
    return room_covers(free, need);
}

static const struct plan_deployment *find_blocked_caller(const struct plan_deployment *deployment)
{
    LIST_EACH (call, &deployment->callers, struct plan_call, of_callee)
        if (!call->is_declared && call->unanswered)
            return call->caller;
    return NULL;
}

/* Shares will never change, but other programs may give back memory, so bytes get `max_wait`. */
static bool lack_room(struct planning *planning, const struct claim *claim, enum plan_why why)
{
    struct room *room = &planning->room;
    struct plan_deployment *deployment = claim->deployment;

    if (claim->tier != CLAIM_STARVED)
        return hold(deployment, why, NULL);

    bool by_bytes = room->now_ns - claim->since_ns >= room->plan->max_wait_ns;
    bool is_guess =
        !deployment->is_measured && !deployment->needs.gpu_bytes && !deployment->failed_gpu_bytes;
    uint32_t gpus = 0;
    for (unsigned i = 0; i < room->plan->gpu_count && gpus < deployment->needs.gpus; i++)
        gpus += could_hold(&room->gpus[i], claim, by_bytes && !is_guess) &&
                !(by_bytes && room->gpus[i].unpinned.bytes < (int64_t)PLACEMENT_CONTEXT_BYTES &&
                  is_guess);
    if (gpus == deployment->needs.gpus && could_hold(&room->host, claim, by_bytes))
        return hold(deployment, why, NULL);
    const struct plan_deployment *caller = find_blocked_caller(deployment);
    return hold(deployment, caller ? WHY_CIRCLE : WHY_NEVER_FITS, caller);
}

/* ---- Claims ---- */

static struct plan_reason reason_to_come(const struct claim *claim, uint64_t cost_ns)
{
    const struct plan_deployment *deployment = claim->deployment;
    const struct plan_deployment *caller =
        deployment->needed_by ? deployment->needed_by : plan_busy_caller(deployment, false);

    if (claim->tier == CLAIM_GROWTH)
        return (struct plan_reason){demand_pays(&deployment->demand, deployment->assured, cost_ns)
                                        ? WHY_BACKLOG
                                        : WHY_SUSTAINED};
    if (deployment->assured || (!deployment->demand.waiting && !caller))
        return (struct plan_reason){WHY_MINIMUM};
    return (struct plan_reason){deployment->demand.waiting ? WHY_FIRST_REQUEST : WHY_CALLED,
                                caller};
}

static void come(struct planning *planning, const struct claim *claim,
                 const struct placement *placement)
{
    struct plan_deployment *deployment = claim->deployment;
    struct plan_replica *replica = placement->parked;
    uint64_t now_ns = planning->room.now_ns;
    uint64_t cost_ns = replica ? cost_wake_ns(deployment) : deployment->start_ns;
    struct plan_reason reason = reason_to_come(claim, cost_ns);

    demand_spend(&deployment->demand, deployment->assured, cost_ns);
    if (replica) {
        plan_enter(replica, PLAN_WAKING, now_ns);
    } else {
        if (plan_present(deployment) + deployment->counts[PLAN_PARKED] >=
            deployment->needs.scaling.max_replicas)
            release_parked(&planning->room, deployment, planning->actions);
        replica = plan_add_replica(deployment, placement->gpu_mask, now_ns);
        replica->is_promised = true;
    }
    plan_actions_add(planning->actions,
                     (struct plan_action){placement->parked ? PLAN_WAKE : PLAN_START, deployment,
                                          replica, reason});
}

/* Takes the room, now if it is free and otherwise for later, and makes its holders leave. */
static void take_room(struct planning *planning, const struct claim *claim,
                      const struct placement *placement, struct yield host_yield)
{
    struct room *room = &planning->room;
    struct plan_deployment *deployment = claim->deployment;
    bool is_early = placement->yield.rank == YIELD_LATER || host_yield.rank == YIELD_LATER;
    bool is_now = placement->yield.rank == YIELD_FREE;
    const struct plan_deployment *holder = NULL, *another;
    struct room_amount host_need = {0};

    if (placement->parked && placement->parked->state == PLAN_PARKED)
        room_keep(room, placement->parked);
    if (!placement->parked)
        host_need = room_need(&room->host, deployment);
    if (host_yield.rank == YIELD_FREE) /* Before a victim can be parked in it. */
        room_take(&room->host, host_need, false);

    for (unsigned i = 0; i < room->plan->gpu_count; i++) {
        if (!(placement->gpu_mask >> i & 1))
            continue;
        struct room_amount need = placement_need(placement, &room->gpus[i], deployment);
        room_search(room, &room->gpus[i], claim, need);
        another = release_victims(room, claim, is_early, host_yield.rank > YIELD_LEAVING,
                                  planning->actions);
        holder = another ? another : holder;
        room_take(&room->gpus[i], need, false);
    }
    if (host_yield.rank != YIELD_FREE) {
        room_search(room, &room->host, claim, host_need);
        another = release_victims(room, claim, is_early, true, planning->actions);
        holder = holder ? holder : another;
        is_now &=
            room_covers(room->host.now, host_need) && room_covers(room->host.later, host_need);
        room_take(&room->host, host_need, false);
    }

    if (!is_now) {
        hold(deployment, is_early ? WHY_AWAITING_TURN : WHY_MAKING_WAY, holder);
        return;
    }
    room->host.now.bytes -= host_need.bytes;
    for (unsigned i = 0; i < room->plan->gpu_count; i++) {
        if (!(placement->gpu_mask >> i & 1))
            continue;
        struct room_amount need = placement_need(placement, &room->gpus[i], deployment);
        room->gpus[i].now.share -= need.share;
        room->gpus[i].now.bytes -= need.bytes;
    }
    come(planning, claim, placement);
}

/* Returns whether the deployment is now assured of one more replica. */
static bool make_claim(struct planning *planning, struct claim claim)
{
    struct room *room = &planning->room;
    struct plan_deployment *deployment = claim.deployment;

    enum plan_why bar = claim.tier == CLAIM_GROWTH ? bar_to_growing(planning, deployment) : 0;
    if (bar)
        return hold(deployment, bar, NULL);
    bar = bar_to_starting(&claim, room->now_ns);
    if (bar && !deployment->counts[PLAN_PARKED] && !deployment->counts[PLAN_PARKING])
        return hold(deployment, bar, NULL);
    if (!deployment->assured && !claim_callees(planning, &claim))
        return false;

    claim.family = mark_family(deployment);
    struct placement placement = placement_choose(room, &claim, !bar);
    struct yield host_yield = {.rank = YIELD_FREE};
    if (placement.yield.rank == YIELD_NEVER)
        return bar ? hold(deployment, bar, NULL) : lack_room(planning, &claim, WHY_NO_SEAT);
    if (!placement.parked)
        host_yield = room_search(room, &room->host, &claim, room_need(&room->host, deployment));
    if (host_yield.rank == YIELD_NEVER) {
        placement = placement_choose(room, &claim, false);
        host_yield.rank = YIELD_FREE;
        if (placement.yield.rank == YIELD_NEVER)
            return lack_room(planning, &claim, WHY_NO_HOST_MEMORY);
    }

    take_room(planning, &claim, &placement, host_yield);
    deployment->assured++;
    planning->busy_cpus += plan_has_requests(deployment) ? deployment->needs.cpus : 0;
    return true;
}

/* ---- The order of claims ---- */

struct claimant {
    struct plan_deployment *deployment;
    enum claim_tier tier;
    uint64_t order, position;
};

static struct claimant claimant_for(struct plan_deployment *deployment, uint64_t position)
{
    struct claimant claimant = {deployment, tier_of(deployment), 0, position};

    switch (claimant.tier) {
    case CLAIM_STARVED:
        claimant.order = deployment->starved_since_ns;
        break;
    case CLAIM_MINIMUM: /* The pinned; everyone's first before anyone's second; the largest. */
        claimant.order = (uint64_t)!deployment->needs.is_pinned << 63 |
                         (uint64_t)deployment->assured << 32 |
                         (UINT32_MAX - deployment->needs.share * deployment->needs.gpus);
        break;
    case CLAIM_GROWTH:
        claimant.order = deployment->assured * yield_weight(deployment, false);
        break;
    case CLAIM_NONE:
        break;
    }
    return claimant;
}

static int compare_claimants(const void *this, const void *that)
{
    const struct claimant *a = this, *b = that;

    if (a->tier != b->tier)
        return a->tier < b->tier ? -1 : 1;
    if (a->order != b->order)
        return a->order < b->order ? -1 : 1;
    return a->position < b->position ? -1 : 1;
}

static void hear_claims(struct planning *planning)
{
    struct plan *plan = planning->room.plan;
    struct claimant *line = alloc_resize(NULL, plan->deployment_count * sizeof *line);
    size_t count = 0;

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        line[count] = claimant_for(deployment, count);
        count += line[count].tier != CLAIM_NONE;
    }
    qsort(line, count, sizeof *line, compare_claimants);

    for (size_t first = 0; first < count;) {
        struct plan_deployment *deployment = line[first].deployment;
        enum claim_tier tier = tier_of(deployment);

        /* An earlier claim may have taken from it, or claimed for it as a callee. */
        if (tier == line[first].tier &&
            !make_claim(planning, (struct claim){deployment, tier, deployment->starved_since_ns})) {
            first++;
            continue;
        }
        struct claimant again = claimant_for(deployment, line[first].position);
        size_t place = first;
        if (again.tier == CLAIM_NONE) {
            first++;
            continue;
        }
        for (; place + 1 < count && compare_claimants(&line[place + 1], &again) < 0; place++)
            line[place] = line[place + 1];
        line[place] = again;
    }
    free(line);
}

/* ---- Before and after ---- */

static void prepare(struct planning *planning, struct plan_deployment *deployment, uint64_t now_ns)
{
    plan_note_demand(deployment, deployment->demand.waiting, deployment->demand.running, now_ns);
    release_unneeded(deployment, now_ns, planning->actions);

    /* A constructor that ran out of memory is owed another try, with room made for it. */
    bool is_needed = deployment->demand.waiting || plan_busy_caller(deployment, false) ||
                     (deployment->failed_gpu_bytes && !deployment->has_launched);
    deployment->starved_since_ns = is_needed && !plan_present(deployment)
                                       ? units_min(deployment->starved_since_ns, now_ns)
                                       : NEVER;
    deployment->wait = (struct plan_reason){WHY_NOTHING};
    if (plan_has_requests(deployment) && deployment->needs.cpus > 0) {
        planning->busy_cpus += plan_present(deployment) * deployment->needs.cpus;
        planning->busy_count++;
    }
}

static void tell_wait(struct plan_deployment *deployment, uint64_t now_ns,
                      struct plan_actions *actions)
{
    enum plan_why why = deployment->wait.why;

    if (now_ns - deployment->told_since_ns > RETELL_NS) {
        deployment->told_waits = 0;
        deployment->told_since_ns = now_ns;
    }
    if (why >= WHY_NEVER_FITS && deployment->demand.waiting)
        plan_actions_add(actions,
                         (struct plan_action){PLAN_REFUSE, deployment, NULL, deployment->wait});
    /* A wait that keeps no request waiting can last for days, and is told once. */
    if (!plan_has_requests(deployment) && deployment->told_waits >> why & 1)
        deployment->told_since_ns = now_ns;
    if (!(deployment->told_waits >> why & 1) && why != WHY_LOADING)
        plan_actions_add(actions,
                         (struct plan_action){PLAN_WAIT, deployment, NULL, deployment->wait});
    deployment->told_waits |= 1ULL << why;
}

static bool is_anyone_starting(const struct plan *plan)
{
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->counts[PLAN_STARTING])
            return true;
    return false;
}

static void conclude(struct plan_deployment *deployment, bool is_room_final, uint64_t now_ns,
                     struct plan_actions *actions)
{
    bool has_requests = plan_has_requests(deployment) || plan_busy_caller(deployment, false);

    if (deployment->demand.waiting && plan_present(deployment) > deployment->counts[PLAN_AWAKE])
        hold(deployment, WHY_LOADING, NULL);
    enum plan_why why = deployment->wait.why;
    bool lacks_room = why == WHY_NO_SEAT || why == WHY_NO_HOST_MEMORY ||
                      why == WHY_AWAITING_CALLEE || why >= WHY_NEVER_FITS;

    if (deployment->counts[PLAN_AWAKE] >= minimum(deployment) || (lacks_room && is_room_final))
        deployment->has_launched = true;
    deployment->is_watched = has_requests && (why || plan_wants_more(deployment));
    if (why)
        tell_wait(deployment, now_ns, actions);
    if (why == WHY_BACKING_OFF)
        plan_actions_again(actions, deployment->backoff.not_before_ns);
    if (why || deployment->is_watched || plan_present(deployment) < minimum(deployment)) {
        bool is_urgent = deployment->is_watched && why != WHY_AT_MAXIMUM;
        plan_actions_again(actions, now_ns + (is_urgent ? PLANNER_TICK_NS : SLOW_TICK_NS));
    }
}

void planner_run(struct plan *plan, uint64_t now_ns, struct plan_actions *actions)
{
    struct planning planning = {.actions = actions};

    actions->count = 0;
    actions->again_ns = NEVER;
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        prepare(&planning, deployment, now_ns);

    room_init(&planning.room, plan, now_ns);
    release_excess(&planning.room, actions);
    hear_claims(&planning);
    room_fini(&planning.room);

    bool is_room_final = !is_anyone_starting(plan); /* Guesses have given way to measurements. */
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        conclude(deployment, is_room_final, now_ns, actions);
}
