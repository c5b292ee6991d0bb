#include "policy/planner/planner.h"

#include "base/alloc.h"
#include "policy/planner/eligibility.h"
#include "policy/planner/cost.h"
#include "policy/planner/eviction.h"
#include "policy/planner/protection.h"
#include "policy/planner/reason.h"

#include <stdlib.h>

/* A deployment whose replicas take seconds to come gains nothing from a plan every tick. */
enum { TICKS_PER_SWAP = 16 };
#define TICK_MAX_NS MS(250)

#define SLOW_TICK_NS SECONDS(1) /* For waits that keep no request waiting. */
#define RETELL_NS SECONDS(30)

#define SECOND_ROUND (1ULL << 63) /* In the order of a claim for growth. */

/* ---- Before the claims ---- */

static void prepare(struct plan_deployment *deployment, uint64_t now_ns,
                    struct plan_actions *actions)
{
    plan_on_demand(deployment, deployment->demand.waiting, deployment->demand.running, now_ns);
    deployment->has_launched |= deployment->counts[PLAN_AWAKE] >= plan_minimum(deployment);
    evict_unneeded(deployment, now_ns, actions);

    /* A constructor that ran out of memory is owed another try, with room made for it. */
    bool is_needed = deployment->demand.waiting || plan_busy_caller(deployment, BUSY_AT_ALL) ||
                     deployment->is_canary ||
                     (deployment->failed_gpu_bytes && !deployment->has_launched);
    deployment->starved_since_ns = is_needed && !plan_present(deployment)
                                       ? units_min(deployment->starved_since_ns, now_ns)
                                       : NEVER;
    deployment->wait = (struct plan_reason){WHY_NOTHING};
    deployment->is_stuck = deployment->is_next_victim = false;
}

/* ---- The line of claimants ---- */

struct claimant {
    struct plan_deployment *deployment;
    uint64_t order;
    enum bid_tier tier;
    uint32_t position; /* Among the deployments, to break ties. */
};

static struct claimant claimant_for(struct plan_deployment *deployment, uint32_t position)
{
    struct claimant claimant = {deployment, 0, eligibility_tier(deployment), position};

    switch (claimant.tier) {
    case BID_STARVED:
        claimant.order = deployment->starved_since_ns;
        break;
    case BID_MINIMUM: /* The pinned; the busy; all firsts before any second; the largest. */
        claimant.order = (uint64_t)!deployment->resources.is_pinned << 63 |
                         (uint64_t)!deployment->demand.waiting << 62 |
                         (uint64_t)deployment->assured << 32 |
                         (UINT32_MAX - deployment->resources.share * deployment->resources.gpus);
        break;
    case BID_GROWTH: /* Whoever holds least; then the longest queue. */
        claimant.order = deployment->assured * preemption_weight(deployment, false) << 32 |
                         (UINT32_MAX - deployment->demand.waiting);
        break;
    case BID_NONE:
        break;
    }
    return claimant;
}

static bool is_before(const struct claimant *a, const struct claimant *b)
{
    if (a->tier != b->tier)
        return a->tier < b->tier;
    return a->order != b->order ? a->order < b->order : a->position < b->position;
}

/* The line is a binary heap. */
static void sift_down(struct claimant *line, size_t count, size_t place)
{
    struct claimant claimant = line[place];

    for (size_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && is_before(&line[child + 1], &line[child]);
        if (is_before(&claimant, &line[child]))
            break;
        line[place] = line[child];
    }
    line[place] = claimant;
}

static void hear_claims(struct bids *claims)
{
    struct plan *plan = claims->room.plan;
    struct claimant *line = alloc_resize(NULL, plan->deployment_count * sizeof *line);
    uint32_t count = 0;

    /* Whoever is in line may be waiting for a replica that cannot leave until these have answered.
     */
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (eligibility_tier(deployment) == BID_STARVED && plan_holds_up_leaver(deployment))
            bid_submit(claims, deployment, BID_STARVED, true);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        line[count] = claimant_for(deployment, count);
        count += line[count].tier != BID_NONE;
    }
    for (size_t place = count / 2; place-- > 0;)
        sift_down(line, count, place);

    while (count) {
        struct plan_deployment *deployment = line->deployment;
        bool is_ahead = line->tier == BID_GROWTH && !(line->order & SECOND_ROUND);

        /* An earlier claim may have taken from it, or claimed for it as a callee. */
        if (eligibility_tier(deployment) != line->tier ||
            bid_submit(claims, deployment, line->tier, is_ahead))
            *line = claimant_for(deployment, line->position);
        else if (is_ahead)
            line->order |= SECOND_ROUND;
        else
            line->tier = BID_NONE;
        if (line->tier == BID_NONE)
            *line = line[--count];
        sift_down(line, count, 0);
    }
    free(line);
}

/* ---- After them ---- */

/* Replicas that wait for calls may hold the room of a callee only until another callee, which is
 * coming, has answered. And where they never would, one refusal is enough to set them free. */
static void reprieve_circles(struct plan *plan)
{
    bool has_way_out = false;

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        has_way_out |= deployment->starved_since_ns != NEVER && plan_waiting_caller(deployment) &&
                       (deployment->assured || deployment->wait.why == WHY_BACKING_OFF);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        if (deployment->wait.why != WHY_DEADLOCK)
            continue;
        if (has_way_out || !deployment->demand.waiting) /* To refuse none would free no one. */
            deployment->wait =
                (struct plan_reason){deployment->resources.gpus ? WHY_NO_SEAT : WHY_NO_HOST_MEMORY};
        else
            has_way_out = true;
    }
}

static void tell_wait(struct plan_deployment *deployment, uint64_t now_ns,
                      struct plan_actions *actions)
{
    enum plan_why why = deployment->wait.why;
    /* The same wait is news again once a hold is behind it. */
    unsigned kind = reason_names_blocker(deployment, deployment->wait) ? WHY_DEADLOCK + 1 : why;

    if (now_ns - deployment->logged_since_ns > RETELL_NS) {
        deployment->logged_waits = 0;
        deployment->logged_since_ns = now_ns;
    }
    if (why >= WHY_NEVER_FITS && deployment->demand.waiting)
        plan_actions_add(actions,
                         (struct plan_action){PLAN_REFUSE, deployment, NULL, deployment->wait});
    /* A wait that keeps no request waiting can last for days, and is told once. */
    if (!plan_has_requests(deployment) && deployment->logged_waits >> kind & 1)
        deployment->logged_since_ns = now_ns;
    if (!(deployment->logged_waits >> kind & 1) && why != WHY_LOADING)
        plan_actions_add(actions,
                         (struct plan_action){PLAN_WAIT, deployment, NULL, deployment->wait});
    deployment->logged_waits |= 1ULL << kind;
}

static uint64_t tick_ns(const struct plan_deployment *deployment)
{
    if (!deployment->is_polled || deployment->wait.why == WHY_AT_MAXIMUM)
        return SLOW_TICK_NS;
    return units_min(units_max(cost_swap_ns(deployment) / TICKS_PER_SWAP, PLANNER_TICK_NS),
                     TICK_MAX_NS);
}

static void conclude(struct plan_deployment *deployment, bool is_room_final, uint64_t now_ns,
                     struct plan_actions *actions)
{
    bool is_needed = plan_has_requests(deployment) || deployment->is_canary ||
                     plan_busy_caller(deployment, BUSY_AT_ALL);

    if (deployment->demand.waiting && !plan_present(deployment)) /* Its turn has just ended. */
        deployment->starved_since_ns = units_min(deployment->starved_since_ns, now_ns);
    if (!deployment->wait.why && deployment->demand.waiting &&
        plan_present(deployment) > deployment->counts[PLAN_AWAKE])
        deployment->wait.why = WHY_LOADING;
    if (!deployment->wait.why && deployment->demand.waiting && deployment->is_suspended)
        deployment->wait.why = WHY_AWAITING_UPDATE;
    enum plan_why why = deployment->wait.why;

    deployment->has_launched |= plan_lacks_room(deployment) && is_room_final;
    deployment->is_polled = is_needed && (why || plan_wants_more(deployment));
    if (why)
        tell_wait(deployment, now_ns, actions);
    if (why == WHY_BACKING_OFF)
        plan_actions_again(actions, deployment->backoff.not_before_ns);
    if (why || deployment->is_polled || plan_present(deployment) < plan_minimum(deployment))
        plan_actions_again(actions, now_ns + tick_ns(deployment));
}

void planner_run(struct plan *plan, uint64_t now_ns, struct plan_actions *actions)
{
    struct bids claims;

    actions->count = 0;
    actions->again_ns = NEVER;
    protection_prepare(plan, now_ns);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        prepare(deployment, now_ns, actions);

    bids_init(&claims, plan, now_ns, actions);
    evict_excess(&claims.room, actions);
    hear_claims(&claims);
    bids_fini(&claims);

    reprieve_circles(plan);
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        protection_review_drains(deployment, now_ns, actions);
    bool is_room_final = !plan_is_anyone_starting(plan); /* No guess is left to be measured. */
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        conclude(deployment, is_room_final, now_ns, actions);
}
