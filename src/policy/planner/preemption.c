#include "policy/planner/preemption.h"

#include "policy/planner/cost.h"

#include <math.h>

/* A turn lasts a few swaps, so that most of the time goes on work; and more for a backlog. */
enum { TURN_SWAPS = 4, BACKLOG_SWAPS = 8 };

/* Queues within this factor of each other are all long, and swaps would only waste seats. */
enum { LOPSIDED = 4 };

#define MEASURING_MAX_NS SECONDS(10)
#define LAST_RESORT_NS 1e13 /* A harm of hours. */

static const struct preemption never = {PREEMPT_NEVER};

uint64_t preemption_weight(const struct plan_deployment *deployment, bool for_host)
{
    const struct plan *plan = deployment->plan;

    if (for_host || !deployment->resources.gpus || !plan->gpu_count)
        return 1 + deployment->host_bytes / (plan->host_budget_bytes / PLAN_WHOLE + 1);
    uint64_t share_bytes = plan->gpus[0].total_bytes / PLAN_WHOLE + 1;
    uint64_t by_bytes = plan_gpu_bytes(deployment, &plan->gpus[0]) / share_bytes;
    return units_max(deployment->resources.share, by_bytes) * deployment->resources.gpus;
}

double preemption_cost_ns(struct preemption yield, const struct bid *claim)
{
    double own_ns = cost_absence_ns(claim->deployment, yield.delay_ns);
    return yield.kind == PREEMPT_NEVER ? INFINITY
                                     : own_ns / (claim->deployment->assured + 1) + yield.harm_ns;
}

double preemption_rank(struct preemption yield, const struct bid *claim)
{
    return preemption_cost_ns(yield, claim) + (yield.kind > PREEMPT_IDLE) * 100 * LAST_RESORT_NS;
}

/* The waiting that an absence of `span_ns` would cause, as far as the deployment is still in use.
 */
static double missed_ns(const struct plan_deployment *deployment, uint64_t span_ns, uint64_t now_ns)
{
    return cost_absence_ns(deployment, span_ns) * demand_liveliness(&deployment->demand, now_ns);
}

/* A deployment's only replica saves it a load, and its ninth hardly does. */
double preemption_parked_worth_ns(const struct plan_replica *replica, uint64_t now_ns)
{
    const struct plan_deployment *deployment = replica->deployment;
    uint64_t saved_ns = units_less(deployment->start_ns, cost_wake_ns(deployment));
    double copies = deployment->counts[PLAN_PARKED] + deployment->counts[PLAN_PARKING] +
                    plan_is_present(replica);

    return missed_ns(deployment, saved_ns, now_ns) / (copies * copies * copies);
}

/* How long a new request would wait, if it had that many replicas. */
static double backlog_ns(const struct plan_deployment *deployment, uint32_t replicas)
{
    return deployment->demand.waiting * deployment->demand.run_ns / fmax(replicas, 1);
}

static uint32_t count_alike(const struct plan_replica *replica)
{
    const struct plan_deployment *holder = replica->deployment;
    return replica->state == PLAN_AWAKE ? holder->staying_awake : holder->staying;
}

/* What its deployment loses with it. A minimum, or one with work, has to be brought back. */
static double harm_ns(const struct plan_replica *replica, uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;
    uint64_t swap_ns = cost_swap_ns(holder);
    uint32_t alike = count_alike(replica);
    bool returns = holder->staying <= holder->resources.scaling.min_replicas || replica->running ||
                   holder->demand.waiting;
    double queued_ns = holder->demand.waiting * backlog_ns(holder, alike) / 2;

    return (missed_ns(holder, swap_ns, now_ns) + queued_ns) / alike + returns * (double)swap_ns;
}

static struct preemption leaves_now(const struct plan_replica *replica, enum plan_why why,
                               uint64_t now_ns)
{
    bool is_idle =
        !replica->deployment->demand.waiting && now_ns >= replica->used_ns + PLAN_IDLE_NS;
    uint64_t delay_ns = replica->state == PLAN_STARTING ? 0 : cost_remaining_ns(replica, now_ns);

    return (struct preemption){is_idle ? PREEMPT_IDLE : PREEMPT_BUSY, why, delay_ns,
                          harm_ns(replica, now_ns)};
}

static struct preemption leaves_later(const struct plan_replica *replica, enum plan_why why,
                                 uint64_t wait_ns, uint64_t now_ns)
{
    return (struct preemption){PREEMPT_LATER, why, wait_ns + cost_remaining_ns(replica, now_ns),
                          harm_ns(replica, now_ns)};
}

/* How long a replica keeps its room after its last request. */
static uint64_t grace_ns(const struct plan_deployment *holder, const struct bid *claim)
{
    uint64_t swap_ns = cost_swap_ns(holder), short_ns = units_min(swap_ns / 8, PLAN_IDLE_NS);

    /* A deployment with no replica waits only for a client that sends again as it is answered. */
    if (claim->tier == BID_STARVED)
        return 2 * holder->demand.gap_ns < (double)short_ns ? short_ns : 0;
    /* A lender with nothing to do takes back its seat only from a borrower that seems done. */
    if (claim->tier == BID_MINIMUM && !claim->deployment->demand.waiting)
        return TURN_SWAPS * swap_ns;
    return units_min(swap_ns / 2, PLAN_IDLE_NS);
}

/* `max_wait` cuts a turn short, but never to less than one swap. Requests that waited for the turn
 * may make it last twice as long as they waited, or their queue could grow for ever. */
uint64_t preemption_turn_ends_ns(const struct plan_deployment *holder, uint64_t began_ns,
                            const struct bid *claim)
{
    uint64_t swap_ns = units_max(cost_swap_ns(holder), cost_swap_ns(claim->deployment));
    uint64_t max_wait_ns = holder->plan->max_wait_ns, turn_ns = TURN_SWAPS * swap_ns;

    if (claim->tier != BID_STARVED)
        return began_ns + swap_ns;
    uint64_t patience_ns = units_less(units_after(claim->since_ns, max_wait_ns), began_ns);
    uint64_t most_ns = units_max(max_wait_ns, (uint64_t)(BACKLOG_SWAPS * holder->plan->come_ns));

    turn_ns = units_min(turn_ns, units_max(patience_ns, units_min(swap_ns, max_wait_ns)));
    if (holder->demand.waiting && holder->backlog > holder->demand.running)
        turn_ns = units_max(turn_ns, units_min(2 * holder->last_wait_ns, most_ns));
    return began_ns + turn_ns;
}

static struct preemption judge_last_in_use(const struct plan_replica *replica, const struct bid *claim,
                                      uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;
    uint64_t ends_ns = preemption_turn_ends_ns(holder, replica->since_ns, claim);
    uint64_t done_ns = cost_turn_ns(holder) + grace_ns(holder, claim);

    if (plan_busy_caller(holder, BUSY_RUNNING))
        ends_ns = units_max(ends_ns, units_after(claim->since_ns, holder->plan->max_wait_ns));
    if (now_ns < ends_ns)
        return leaves_later(replica, WHY_NOTHING, units_min(ends_ns - now_ns, done_ns), now_ns);
    /* A caller that holds no such seat is in no one's way while it waits for its callee's turn. */
    if (plan_busy_caller(holder, BUSY_ON_A_SEAT))
        return leaves_later(replica, WHY_CALLEE_MUST_GO, done_ns, now_ns);
    return leaves_now(replica, WHY_TURN_OVER, now_ns);
}

/* Why a busy holder gives one of its replicas to a claimant that has some too, or WHY_NOTHING.
 * Seats seldom divide evenly. The odd one goes round, or one queue would grow beside short ones. */
static enum plan_why judge_shares(const struct plan_deployment *holder, const struct bid *claim,
                                  bool for_host)
{
    const struct plan_deployment *claimant = claim->deployment;
    uint64_t each = preemption_weight(holder, for_host), held = holder->staying * each;
    uint64_t wanted = (claimant->assured + 1) * preemption_weight(claimant, for_host);
    double swap_ns = (double)units_max(cost_swap_ns(holder), cost_swap_ns(claimant));

    if (claim->tier != BID_GROWTH || held - each >= wanted)
        return WHY_ABOVE_SHARE;
    bool is_due =
        held >= wanted && backlog_ns(claimant, claimant->assured) >
                              LOPSIDED * backlog_ns(holder, holder->staying - 1) + 2 * swap_ns;
    return is_due ? WHY_TURN_OVER : WHY_NOTHING;
}

static struct preemption judge_awake(const struct plan_replica *replica, const struct bid *claim,
                                bool for_host, uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;
    bool is_last = holder->staying_awake <= 1;
    bool is_lent = holder->staying <= holder->resources.scaling.min_replicas;

    /* Its requests are held for its successor, but what its callers have begun should end first. */
    if (holder->is_outgoing && claim->deployment->is_canary && claim->tier == BID_STARVED) {
        uint64_t due_ns = units_after(claim->since_ns, holder->plan->max_wait_ns);
        if (is_last && plan_may_be_called(holder) && now_ns < due_ns)
            return leaves_later(replica, WHY_NOTHING, due_ns - now_ns, now_ns);
        if (!is_last || !plan_busy_caller(holder, BUSY_ON_A_SEAT))
            return leaves_now(replica, WHY_UPDATED, now_ns);
    }
    if (replica->has_background_work) {
        uint64_t due_ns = units_after(replica->background_since_ns, holder->plan->max_wait_ns);
        if (claim->tier != BID_STARVED)
            return never;
        if (now_ns < due_ns)
            return leaves_later(replica, WHY_NOTHING, due_ns - now_ns, now_ns);
    }
    if (!replica->running && !replica->has_background_work && !holder->demand.waiting &&
        !(is_last && plan_busy_caller(holder, BUSY_AT_ALL)) &&
        now_ns >= replica->used_ns + grace_ns(holder, claim))
        return leaves_now(replica, is_lent ? WHY_LENT : WHY_IDLE, now_ns);
    if (claim->tier == BID_STARVED)
        return is_last ? judge_last_in_use(replica, claim, now_ns)
                       : leaves_now(replica, is_lent ? WHY_LENT : WHY_ABOVE_SHARE, now_ns);

    if (is_last || now_ns < preemption_turn_ends_ns(holder, replica->since_ns, claim))
        return never;
    enum plan_why why = judge_shares(holder, claim, for_host);
    return why ? leaves_now(replica, why, now_ns) : never;
}

/* Stopping one that is loading wastes the load, but spares the replicas that are doing the work.
 * For a claimant that has a replica, that is worth it only in the first half of the load. */
static struct preemption judge_coming(const struct plan_replica *replica, const struct bid *claim,
                                 bool for_host, uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;

    bool is_starved = claim->tier == BID_STARVED;
    bool is_young = now_ns - replica->since_ns < holder->start_ns / 2;

    if (replica->state == PLAN_STARTING && holder->staying > units_max(plan_minimum(holder), 1) &&
        (is_starved || (is_young && judge_shares(holder, claim, for_host) == WHY_ABOVE_SHARE)))
        return leaves_now(replica, WHY_ABOVE_SHARE, now_ns);
    if (!is_starved)
        return never;
    uint64_t turn_ns = holder->staying > 1 ? 0 : cost_turn_ns(holder);
    return leaves_later(replica, WHY_NOTHING, turn_ns + cost_leave_ns(holder), now_ns);
}

bool preemption_is_needed_by(const struct plan_replica *replica, const struct bid *claim)
{
    const struct plan_deployment *holder = replica->deployment;

    return holder == claim->deployment ||
           (holder->mark == claim->family && count_alike(replica) <= 1);
}

static bool is_protected(const struct plan_replica *replica, const struct bid *claim)
{
    const struct plan_deployment *holder = replica->deployment;

    if (preemption_is_needed_by(replica, claim))
        return true;
    const struct plan_resources *resources = &claim->deployment->resources;
    bool may_borrow =
        claim->tier == BID_STARVED ||
        (claim->tier == BID_MINIMUM && claim->deployment->has_paused_work) ||
        (resources->is_pinned && claim->deployment->assured < resources->scaling.min_replicas);
    return holder->staying <= plan_minimum(holder) && !may_borrow;
}

bool preemption_is_stuck(const struct plan_replica *replica)
{
    const struct plan_deployment *holder = replica->deployment;

    if (holder->is_stuck && replica->running)
        return true;
    /* A last replica stays for as long as such a caller's requests run. */
    LIST_EACH (call, &holder->callers, struct plan_call, of_callee)
        if (call->is_declared && call->caller->is_stuck &&
            plan_is_busy(call->caller, BUSY_ON_A_SEAT))
            return replica->state == PLAN_AWAKE && holder->staying_awake <= 1;
    return false;
}

struct preemption preemption_evaluate(const struct plan_replica *replica, const struct bid *claim,
                         bool for_host, uint64_t now_ns)
{
    bool is_update = claim->deployment->is_canary;
    bool is_replaced = bid_replaces(claim, replica);

    if (replica->promise || (!claim->takes_stuck && preemption_is_stuck(replica)) ||
        (plan_is_present(replica) ? is_protected(replica, claim)
                                  : for_host && replica->state == PLAN_PARKING))
        return never;
    if (replica->state == PLAN_PARKED)
        return (struct preemption){PREEMPT_IDLE, WHY_HOST_MEMORY, 0,
                              preemption_parked_worth_ns(replica, now_ns)};
    if (!plan_is_present(replica)) {
        uint64_t delay_ns = cost_remaining_ns(replica, now_ns);
        bool is_slow = replica->running && delay_ns > PLAN_IDLE_NS && !is_replaced;
        return (struct preemption){is_slow ? PREEMPT_BUSY : PREEMPT_IDLE, .delay_ns = delay_ns};
    }

    /* Until its GPU memory is known, it could not be parked. */
    bool is_coming =
        replica->state != PLAN_AWAKE || (!for_host && !replica->deployment->is_measured &&
                                         now_ns < replica->since_ns + MEASURING_MAX_NS);
    struct preemption yield = is_coming ? judge_coming(replica, claim, for_host, now_ns)
                                   : judge_awake(replica, claim, for_host, now_ns);
    /* Host memory comes from parked replicas first. No request waits for a new version, so it takes
     * any free room, then the old one's, and last a neighbour's. */
    if (for_host || is_update)
        yield.harm_ns = fmin(yield.harm_ns, LAST_RESORT_NS / 2) +
                        LAST_RESORT_NS * (for_host + 2 * is_update - is_replaced);
    if (is_replaced && yield.kind == PREEMPT_BUSY)
        yield.kind = PREEMPT_IDLE;
    return yield;
}
