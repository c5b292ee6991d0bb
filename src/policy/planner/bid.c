#include "policy/planner/bid.h"

#include "base/alloc.h"
#include "policy/planner/eligibility.h"
#include "policy/planner/eviction.h"
#include "policy/planner/protection.h"
#include "policy/planner/placement.h"

#include <math.h>
#include <stdlib.h>

/* Memory can be late to come free, so one sample of it refuses no request. */
#define MISFIT_MIN_NS SECONDS(2)

struct booking {
    struct bid claim;
    const struct plan_deployment *caller; /* NULL for the claimant itself. */
    struct placement placement;
    struct preemption memory;
};

static void mark_stuck_callers(struct bids *claims, const struct plan_deployment *callee)
{
    LIST_EACH (call, &callee->callers, struct plan_call, of_callee) {
        if (call->unanswered && !call->caller->is_stuck) {
            call->caller->is_stuck = claims->has_stuck = true;
            mark_stuck_callers(claims, call->caller);
        }
    }
}

void bids_init(struct bids *claims, struct plan *plan, uint64_t now_ns,
                 struct plan_actions *actions)
{
    *claims = (struct bids){.actions = actions};
    claims->bookings = alloc_resize(NULL, plan->deployment_count * sizeof *claims->bookings);
    capacity_init(&claims->room, plan, now_ns);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        if (deployment->demand.waiting && !deployment->assured)
            mark_stuck_callers(claims, deployment);
        claims->has_guesses |= plan_present(deployment) && !deployment->is_measured &&
                               (plan_pinned_count(deployment) || plan_has_calls(deployment));
        if (deployment->resources.cpus > 0 && plan_has_requests(deployment)) {
            claims->busy_cpus += deployment->assured * deployment->resources.cpus;
            claims->busy_count++;
        }
    }
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        claims->has_parking |= deployment->counts[PLAN_PARKING] && !deployment->is_stuck;
}

void bids_fini(struct bids *claims)
{
    capacity_fini(&claims->room);
    free(claims->bookings);
}

/* ---- Who comes along ---- */

static void mark_callees(struct plan_deployment *deployment, uint64_t family)
{
    deployment->mark = family;
    LIST_EACH (call, &deployment->callees, struct plan_call, of_caller)
        if (call->is_declared && call->callee->mark != family)
            mark_callees(call->callee, family);
}

/* Lists the deployment and its callees that have no replica, largest first, as feasibility.h packs
 * them. Returns NULL, or a callee that an earlier claim has yet to bring, or is about to take away.
 */
static const struct plan_deployment *gather(struct bids *claims, struct booking booking)
{
    struct plan_deployment *deployment = booking.claim.deployment;

    deployment->mark = booking.claim.family;
    if (!booking.caller || !deployment->assured) {
        struct booking *place = &claims->bookings[claims->booking_count++];
        for (; place > claims->bookings && plan_is_larger(deployment, place[-1].claim.deployment);
             place--)
            *place = place[-1];
        *place = booking;
    } else if (!deployment->staying) {
        return deployment;
    }
    LIST_EACH (call, &deployment->callees, struct plan_call, of_caller) {
        if (!call->is_declared || call->callee->mark == booking.claim.family)
            continue;
        struct booking next = {booking.claim, deployment};
        next.claim.deployment = call->callee;
        const struct plan_deployment *lost = gather(claims, next);
        if (lost)
            return lost;
    }
    return NULL;
}

static void keep_one(struct capacity *room, const struct plan_deployment *deployment)
{
    struct plan_replica *kept = NULL;

    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
        if (replica->promise == FATE_STAYS)
            return;
        if (!replica->promise && plan_is_present(replica) &&
            (!kept || replica->state == PLAN_AWAKE))
            kept = replica;
    }
    if (kept)
        capacity_set_fate(room, kept, FATE_STAYS);
}

/* So that the claims behind this one do not take away what it is about to call. */
static void keep_callees(struct capacity *room, const struct plan_deployment *caller, uint64_t visit)
{
    LIST_EACH (call, &caller->callees, struct plan_call, of_caller) {
        if (call->is_declared && call->callee->mark != visit) {
            call->callee->mark = visit;
            keep_one(room, call->callee);
            keep_callees(room, call->callee, visit);
        }
    }
}

/* ---- Booking ---- */

static struct amount host_need(struct capacity *room, const struct booking *booking)
{
    return booking->placement.parked ? (struct amount){0}
                                     : pool_need(&room->host, booking->claim.deployment);
}

/* Takes what a booking needs from the room: `now` and `later` are 1 to take, -1 to give back. */
static void charge(struct capacity *room, const struct booking *booking, int now, int later)
{
    for (uint64_t mask = booking->placement.gpu_mask; mask;) {
        struct capacity_pool *pool = capacity_next_gpu(room, &mask);
        struct amount need =
            placement_need(&booking->placement, pool, booking->claim.deployment);
        amount_add(&pool->now, need, -now);
        amount_add(&pool->later, need, -later);
    }
    amount_add(&room->host.now, host_need(room, booking), -now);
    amount_add(&room->host.later, host_need(room, booking), -later);
}

static void recall(struct capacity *room, struct plan_replica *parked, bool is_chosen_to_wake)
{
    if (parked)
        parked->is_chosen_to_wake = is_chosen_to_wake;
    if (parked && parked->state == PLAN_PARKED)
        capacity_set_fate(room, parked, is_chosen_to_wake ? FATE_STAYS : FATE_UNDECIDED);
}

/* Returns what there is no room of, or WHY_NOTHING. */
static enum plan_why find_room(struct capacity *room, struct booking *booking,
                               struct placement_options options)
{
    size_t before = room->victim_count;

    booking->placement = placement_choose(room, &booking->claim, options);
    bool has_seat = booking->placement.yield.kind < PREEMPT_QUEUED;
    if (has_seat)
        booking->memory = capacity_search(room, &room->host, &booking->claim, host_need(room, booking),
                                      options.reach);
    if (has_seat && booking->memory.kind != PREEMPT_NEVER)
        return WHY_NOTHING;
    capacity_retract(room, before);
    return has_seat ? WHY_NO_HOST_MEMORY : WHY_NO_SEAT;
}

/* Tells the claims behind this one how long its GPUs are taken for. */
static void join_line(struct capacity *room, const struct booking *booking, uint64_t delay_ns)
{
    for (uint64_t mask = booking->placement.gpu_mask; mask;) {
        struct capacity_pool *pool = capacity_next_gpu(room, &mask);
        uint64_t share = (uint64_t)pool_need(pool, booking->claim.deployment).share;
        pool->booked_ns =
            units_max(pool->booked_ns, delay_ns) + booking->placement.hold_ns / PLAN_WHOLE * share;
    }
}

/* Returns why it cannot be booked, or WHY_NOTHING. */
static enum plan_why book(struct bids *claims, struct booking *booking, enum capacity_reach reach)
{
    struct capacity *room = &claims->room;
    enum plan_why bar = eligibility_check_start(&booking->claim, room->now_ns);
    struct placement_options options = {
        !bar && !protection_forbids_start(&booking->claim), claims->booking_count > 1, reach,
        booking == claims->bookings ? booking->claim.avoided_mask : 0};
    enum plan_why lack = find_room(room, booking, options);

    options.may_start = false; /* Waking takes no host memory. */
    if (lack == WHY_NO_HOST_MEMORY && !find_room(room, booking, options))
        lack = WHY_NOTHING;
    if (booking->placement.yield.kind == PREEMPT_QUEUED)
        join_line(room, booking, 0);
    if (lack)
        return bar ? bar : lack;
    /* Growth that puts another replica out must pay for its leaving, and unless it is idle, for
     * what its deployment loses. */
    struct preemption yield = booking->placement.yield;
    double harm_ns = yield.kind > PREEMPT_IDLE ? PLACEMENT_CAUTION * yield.harm_ns : 0;
    if (booking->claim.tier == BID_GROWTH && !booking->caller && yield.harm_ns > 0 &&
        !eligibility_pays(booking->claim.deployment,
                  yield.delay_ns + booking->placement.come_ns + units_ns(fmin(harm_ns / 1e9, 1e9))))
        return WHY_WOULD_NOT_PAY;
    charge(room, booking, 1, 1);
    recall(room, booking->placement.parked, true);
    return WHY_NOTHING;
}

/* Takes back the first `count` bookings, and all victims. */
static void cancel(struct bids *claims, size_t count)
{
    capacity_retract(&claims->room, 0);
    for (const struct booking *booking = claims->bookings; count--; booking++) {
        charge(&claims->room, booking, -1, -1);
        recall(&claims->room, booking->placement.parked, false);
    }
}

/* Returns why it fails, or WHY_NOTHING. */
static struct plan_reason book_all(struct bids *claims, struct bid claim, enum capacity_reach reach)
{
    claim.family = ++claims->room.plan->marks;
    claims->booking_count = 0;
    const struct plan_deployment *lost = gather(claims, (struct booking){claim});
    if (lost)
        return (struct plan_reason){WHY_AWAITING_CALLEE, lost};
    /* It would be pointless to take the last replica of its callers, or of another that they call.
     */
    for (struct plan_deployment *caller = claim.deployment;
         (caller = plan_busy_caller(caller, BUSY_AT_ALL));)
        mark_callees(caller, claim.family);

    for (size_t i = 0; i < claims->booking_count; i++) {
        struct booking *booking = &claims->bookings[i];
        enum plan_why why = book(claims, booking, reach);
        if (!why)
            continue;
        cancel(claims, i);
        return (struct plan_reason){booking->caller ? WHY_AWAITING_CALLEE : why,
                                    booking->caller ? booking->claim.deployment : NULL, why,
                                    booking->placement.parked &&
                                            booking->placement.yield.kind == PREEMPT_QUEUED
                                        ? booking->placement.gpu_mask
                                        : 0};
    }
    return (struct plan_reason){WHY_NOTHING};
}

/* ---- Carrying it out ---- */

static struct plan_reason reason_to_come(const struct booking *booking)
{
    const struct plan_deployment *deployment = booking->claim.deployment;
    const struct plan_deployment *caller =
        booking->caller ? booking->caller : plan_busy_caller(deployment, BUSY_AT_ALL);

    if (!deployment->assured && deployment->demand.waiting)
        return (struct plan_reason){WHY_FIRST_REQUEST};
    if (!deployment->assured && caller)
        return (struct plan_reason){WHY_CALLED, caller};
    if (booking->placement.parked && booking->placement.parked->has_background_work)
        return (struct plan_reason){WHY_PAUSED_WORK};
    if (booking->claim.tier != BID_GROWTH)
        return (struct plan_reason){WHY_MINIMUM};
    bool is_backlog =
        demand_pays(&deployment->demand, deployment->assured, booking->placement.come_ns);
    return (struct plan_reason){is_backlog ? WHY_BACKLOG : WHY_SUSTAINED};
}

static void come(struct bids *claims, const struct booking *booking)
{
    struct plan_deployment *deployment = booking->claim.deployment;
    struct plan_replica *replica = booking->placement.parked;
    uint64_t now_ns = claims->room.now_ns;
    struct plan_action action = {replica ? PLAN_WAKE : PLAN_START, deployment, replica,
                                 reason_to_come(booking)};

    demand_spend(&deployment->demand, deployment->assured, booking->placement.come_ns);
    deployment->last_wait_ns = units_less(now_ns, deployment->starved_since_ns);
    if (replica) {
        plan_enter(replica, PLAN_WAKING, now_ns);
    } else {
        if (plan_kept(deployment) >= deployment->resources.scaling.max_replicas)
            evict_parked(&claims->room, deployment, claims->actions);
        action.replica = plan_add_replica(deployment, booking->placement.gpu_mask, now_ns);
        action.replica->promise = FATE_STAYS;
        deployment->started_ns = now_ns;
    }
    action.replica->is_backfill = booking->placement.is_backfill;
    deployment->staying++;
    plan_actions_add(claims->actions, action);
}

/* No one leaves before all can, and no one comes before all can. Returns why it must wait. */
static struct plan_reason carry_out(struct bids *claims, const struct bid *claim)
{
    struct capacity *room = &claims->room;
    struct booking *first = claims->bookings, *end = first + claims->booking_count;
    struct preemption all = {PREEMPT_FREE};
    bool is_ready = true, lends = true;
    int64_t host_bytes = 0;

    for (const struct booking *booking = first; booking < end; booking++) {
        all = preemption_both(all, preemption_both(booking->placement.yield, booking->memory));
        is_ready &=
            booking->placement.yield.kind == PREEMPT_FREE && booking->memory.kind <= PREEMPT_IDLE;
        host_bytes += host_need(room, booking).bytes;
        charge(room, booking, -1, 0);
    }
    /* Fillers come one after another, or there might never be a moment with none. */
    for (size_t i = 0; i < room->victim_count; i++)
        lends &= !room->victims[i].replica->is_backfill;
    bool is_early = all.kind == PREEMPT_LATER;
    struct plan_reason wait = {is_early ? WHY_AWAITING_TURN : WHY_MAKING_WAY,
                               evict_victims(room, claim, is_early, claims->actions)};
    is_ready &= host_bytes <= room->host.now.bytes || !host_bytes;
    /* The claims behind it can drop a parked replica sooner than its victims will leave memory. */
    if (all.kind > PREEMPT_IDLE && room->host.later.bytes > room->host.now.bytes)
        room->host.later.bytes = room->host.now.bytes;

    for (const struct booking *booking = first; booking < end; booking++) {
        struct plan_deployment *deployment = booking->claim.deployment;
        if (is_ready) {
            charge(room, booking, 1, 0);
            come(claims, booking);
        }
        join_line(room, booking, all.delay_ns);
        for (uint64_t mask = is_ready ? 0 : booking->placement.gpu_mask; mask;) {
            struct capacity_pool *pool = capacity_next_gpu(room, &mask);
            pool->empty_ns =
                units_min(pool->is_awaited ? pool->empty_ns : NEVER, lends * all.delay_ns);
            pool->is_awaited = true;
        }
        if (claim->takes_stuck) /* Those replicas may never leave. */
            continue;
        if (!deployment->assured || !deployment->wait.why)
            deployment->wait = is_ready ? (struct plan_reason){WHY_NOTHING} : wait;
        deployment->assured++;
        claims->busy_cpus += plan_has_requests(deployment) ? deployment->resources.cpus : 0;
    }
    claim->deployment->unplaceable_since_ns = 0;
    claims->has_granted = true;
    claims->has_kept |= claim->takes_stuck || !list_empty(&claim->deployment->callees);
    if (claim->deployment->assured <= 1)
        keep_callees(room, claim->deployment, ++room->plan->marks);
    return wait;
}

/* Whether a booking met a hold, and is to wait for it. An update does not wait for state to go. */
static bool awaits_hold(const struct bids *claims)
{
    for (size_t i = 0; i < claims->booking_count; i++) {
        const struct plan_deployment *deployment = claims->bookings[i].claim.deployment;
        struct plan_blocker obstacle = deployment->obstacle;
        bool may_pass =
            obstacle.hold == PROTECTED_STREAM || (obstacle.hold && !obstacle.holder->resources.keeps_state);
        if (obstacle.hold && !obstacle.is_stuck && (may_pass || !deployment->is_canary))
            return true;
        if (deployment->resources.keeps_state && deployment->counts[PLAN_PARKING])
            return true;
    }
    return false;
}

/* For a first replica that found no room. Unless an earlier claim was in its way, it could count on
 * every replica that will ever leave, but for those that are stuck or held. So it never fits, or
 * its own caller is stuck in a circle, or it must put out stuck replicas so as not to starve. */
static struct plan_reason judge_failure(struct bids *claims, struct bid claim,
                                        struct plan_reason failure)
{
    const struct plan_deployment *caller = plan_waiting_caller(claim.deployment);
    const struct capacity *room = &claims->room;
    bool is_overdue = bid_is_overdue(&claim, room->now_ns);
    bool is_unhindered =
        !claims->has_granted ||
        (!claims->has_kept && claims->booking_count == 1 && failure.lack == WHY_NO_SEAT &&
         claims->bookings->placement.yield.kind == PREEMPT_NEVER);
    bool is_final = is_unhindered && !claims->has_guesses &&
                    !(failure.lack == WHY_NO_HOST_MEMORY && claims->has_parking);
    bool may_return = failure.lack == WHY_NO_SEAT && room->silent_mask;
    bool is_held_up = awaits_hold(claims);

    claim.takes_stuck = true;
    if (!claims->has_stuck || book_all(claims, claim, REACH_ALL).why) {
        uint64_t *since_ns = &claim.deployment->unplaceable_since_ns;
        bool has_waited = is_overdue || room->now_ns - claim.since_ns >= PLAN_MAX_WAIT_NS;
        if (is_held_up)
            *since_ns = 0;
        is_final &= !is_held_up;
        if (is_final && *since_ns <= claim.since_ns)
            *since_ns = room->now_ns;
        if (is_final && has_waited && !may_return && room->now_ns - *since_ns >= MISFIT_MIN_NS)
            failure.why = WHY_NEVER_FITS;
        return failure;
    }
    bool is_circle = caller && is_final && (is_overdue || !may_return);
    if (is_overdue && !claim.is_ahead && !is_circle)
        return carry_out(claims, &claim);
    cancel(claims, claims->booking_count);
    return is_circle ? (struct plan_reason){WHY_DEADLOCK, caller} : failure;
}

/* The largest of a family may have taken the only GPU that the rest fit on. */
static bool book_otherwise(struct bids *claims, struct bid claim, enum capacity_reach reach)
{
    const struct capacity *room = &claims->room;

    for (unsigned i = 0; i < room->plan->gpu_count && room->effort < BID_EFFORT_MAX; i++) {
        claim.avoided_mask = 1ULL << i;
        if (!book_all(claims, claim, reach).why)
            return true;
    }
    return false;
}

bool bid_submit(struct bids *claims, struct plan_deployment *deployment, enum bid_tier tier,
                bool is_ahead)
{
    struct bid claim = {deployment, tier, deployment->starved_since_ns, .is_ahead = is_ahead};
    enum capacity_reach reach = claims->efforts[tier] < BID_EFFORT_MAX ? REACH_ALL : REACH_FREE;
    bool is_overdue = bid_is_overdue(&claim, claims->room.now_ns);
    struct plan_reason failure = {tier == BID_GROWTH ? eligibility_check_growth(claims, deployment)
                                                       : WHY_NOTHING};

    claims->room.effort = 0;
    if (claims->overdue && deployment->resources.gpus && !list_empty(&deployment->callees) &&
        !plan_waiting_caller(deployment))
        failure = (struct plan_reason){WHY_AWAITING_TURN, claims->overdue};
    if (!failure.why)
        failure = book_all(claims, claim, reach);
    if (failure.lack == WHY_NO_SEAT && claims->booking_count > 1 && is_overdue &&
        book_otherwise(claims, claim, reach))
        failure = (struct plan_reason){WHY_NOTHING};
    if (!failure.why)
        carry_out(claims, &claim);
    else if (tier == BID_STARVED && !failure.parked_mask && reach == REACH_ALL &&
             plan_awaits_room(failure.lack))
        failure = judge_failure(claims, claim, failure);
    /* The claim has kept no room, and new callers could take that and stick in their turn. */
    if (claims->has_stuck && !claims->overdue && !is_ahead && plan_awaits_room(failure.why) &&
        is_overdue && claims->has_granted)
        claims->overdue = deployment;
    if (!deployment->wait.why && !(is_ahead && tier == BID_GROWTH))
        deployment->wait = failure;
    claims->efforts[tier] += claims->room.effort;
    return !failure.why;
}
