#include "policy/yield.h"

#include "policy/cost.h"

/* A turn lasts this many swaps, so that most of the time goes on work. */
enum { TURN_SWAPS = 4 };

/* Queues within this factor of each other are all long, and swaps would only waste seats. */
enum { LOPSIDED = 4 };

/* A replica is idle once it has been unused for half a swap, or this long. Less is only the gap
 * between one client's requests. */
#define GRACE_MAX_NS SECONDS(2)

static const struct yield never = {.rank = YIELD_NEVER};

uint64_t yield_weight(const struct plan_deployment *deployment, bool for_host)
{
    const struct plan *plan = deployment->plan;

    if (for_host || !deployment->needs.gpus || !plan->gpu_count)
        return 1 + deployment->host_bytes / (plan->host_budget_bytes / PLAN_WHOLE + 1);
    uint64_t share_bytes = plan->gpus[0].total_bytes / PLAN_WHOLE + 1;
    uint64_t by_bytes = plan_gpu_bytes(deployment, &plan->gpus[0]) / share_bytes;
    return units_max(deployment->needs.share, by_bytes) * deployment->needs.gpus;
}

uint64_t yield_parked_worth(const struct plan_replica *replica)
{
    const uint32_t *counts = replica->deployment->counts;
    uint64_t others = counts[PLAN_PARKED] + counts[PLAN_PARKING] - (replica->state == PLAN_PARKED);

    return units_less(UINT16_MAX, others) << 47 | replica->used_ns / MS(1);
}

static uint64_t drain_ns(const struct plan_replica *replica)
{
    return replica->running ? (uint64_t)replica->deployment->demand.run_ns : 0;
}

struct yield yield_of_leaver(const struct plan_replica *replica)
{
    uint64_t leave_ns = replica->state == PLAN_PARKING ? cost_leave_ns(replica->deployment) : 0;
    return (struct yield){replica->running ? YIELD_DRAINING : YIELD_LEAVING, WHY_NOTHING,
                          drain_ns(replica) + leave_ns, replica->since_ns};
}

static uint64_t grace_ns(const struct plan_deployment *holder, const struct claim *claim)
{
    /* A lender with nothing to do takes back its seat only from a borrower that seems done. */
    if (claim->tier == CLAIM_MINIMUM && !claim->deployment->demand.waiting)
        return TURN_SWAPS * cost_swap_ns(holder);
    return units_min(cost_swap_ns(holder) / 2, GRACE_MAX_NS);
}

/* `max_wait` cuts a turn short, but never to less than the swap that began it was worth. */
uint64_t yield_turn_ends_ns(const struct plan_deployment *holder, uint64_t began_ns,
                            const struct claim *claim)
{
    uint64_t swap_ns = units_max(cost_swap_ns(holder), cost_swap_ns(claim->deployment));
    uint64_t max_wait_ns = holder->plan->max_wait_ns;
    uint64_t ends_ns = began_ns + TURN_SWAPS * swap_ns;

    if (claim->tier != CLAIM_STARVED)
        return ends_ns;
    return units_min(ends_ns, units_max(units_after(claim->since_ns, max_wait_ns),
                                        began_ns + units_min(swap_ns, max_wait_ns)));
}

static struct yield later(const struct plan_deployment *holder, enum plan_why why, uint64_t due_ns,
                          uint64_t now_ns)
{
    uint64_t delay_ns = units_less(due_ns, now_ns) + cost_leave_ns(holder);
    return (struct yield){YIELD_LATER, why, delay_ns, due_ns};
}

/* How long a new request would wait, if it had that many replicas. */
static double backlog_ns(const struct plan_deployment *deployment, uint32_t replicas)
{
    return deployment->demand.waiting * deployment->demand.run_ns / replicas;
}

/* First from whoever would be least loaded without it, and last a last replica. */
static struct yield busy(const struct plan_replica *replica, enum plan_why why)
{
    const struct plan_deployment *holder = replica->deployment;
    uint64_t load = (uint64_t)holder->demand.waiting + holder->demand.running;
    bool is_last = replica->state == PLAN_AWAKE && holder->staying_awake <= 1;
    uint64_t order = (uint64_t)is_last << 63 | (uint64_t)(why == WHY_LENT) << 62 |
                     (load << 8) / units_max(holder->staying - 1, 1) << 1 | (replica->running > 0);

    return (struct yield){YIELD_BUSY, why, drain_ns(replica) + cost_leave_ns(holder), order};
}

static struct yield judge_last_in_use(const struct plan_replica *replica, const struct claim *claim,
                                      uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;
    uint64_t ends_ns = yield_turn_ends_ns(holder, replica->since_ns, claim);

    if (plan_busy_caller(holder, BUSY_RUNNING))
        ends_ns = units_max(ends_ns, units_after(claim->since_ns, holder->plan->max_wait_ns));
    if (now_ns < ends_ns)
        return later(holder, WHY_NOTHING, ends_ns, now_ns);
    /* A caller that holds no such seat is in no one's way while it waits for its callee's turn. */
    if (plan_busy_caller(holder, BUSY_ON_A_SEAT))
        return later(holder, WHY_CALLEE_MUST_GO, ends_ns, now_ns);
    return busy(replica, WHY_TURN_OVER);
}

/* Whether it would still hold as much as the claimant, after giving it one replica. */
static bool is_above_share(const struct plan_deployment *holder, const struct claim *claim,
                           bool for_host)
{
    return claim->tier != CLAIM_GROWTH ||
           (holder->staying - 1) * yield_weight(holder, for_host) >=
               (claim->deployment->assured + 1) * yield_weight(claim->deployment, for_host);
}

static bool is_parked_at(const struct plan_deployment *deployment, uint64_t gpu_mask)
{
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->state == PLAN_PARKED && replica->gpu_mask & gpu_mask)
            return true;
    return false;
}

/* Seats seldom divide evenly. The odd one goes round, or one queue would grow beside short ones. */
static bool is_odd_seat_due(const struct plan_replica *replica, const struct claim *claim,
                            bool for_host)
{
    const struct plan_deployment *holder = replica->deployment, *claimant = claim->deployment;
    uint64_t swap_ns = units_max(cost_swap_ns(holder), cost_swap_ns(claimant));

    return holder->staying * yield_weight(holder, for_host) >=
               (claimant->assured + 1) * yield_weight(claimant, for_host) &&
           backlog_ns(claimant, claimant->assured) >
               LOPSIDED * backlog_ns(holder, holder->staying - 1) + 2 * (double)swap_ns &&
           is_parked_at(claimant, replica->gpu_mask);
}

static struct yield judge_awake(const struct plan_replica *replica, const struct claim *claim,
                                bool for_host, uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;
    bool is_last = holder->staying_awake <= 1;
    bool is_lent = holder->staying <= holder->needs.scaling.min_replicas;

    /* Its requests are held for its successor, but what its callers have begun should end first. */
    if (holder->is_outgoing && claim->deployment->is_on_trial && claim->tier == CLAIM_STARVED) {
        uint64_t due_ns = units_after(claim->since_ns, holder->plan->max_wait_ns);
        if (is_last && plan_busy_caller(holder, BUSY_RUNNING) && now_ns < due_ns)
            return later(holder, WHY_NOTHING, due_ns, now_ns);
        if (!is_last || !plan_busy_caller(holder, BUSY_ON_A_SEAT))
            return (struct yield){YIELD_IDLE, WHY_UPDATED,
                                  drain_ns(replica) + cost_leave_ns(holder), 1};
    }
    if (!replica->running && !holder->demand.waiting &&
        !(is_last && plan_busy_caller(holder, BUSY_AT_ALL)) &&
        now_ns >= replica->used_ns + grace_ns(holder, claim))
        return (struct yield){YIELD_IDLE, is_lent ? WHY_LENT : WHY_IDLE, cost_leave_ns(holder),
                              (uint64_t)is_lent << 63 | replica->used_ns};
    if (claim->tier == CLAIM_STARVED)
        return is_last ? judge_last_in_use(replica, claim, now_ns)
                       : busy(replica, is_lent ? WHY_LENT : WHY_ABOVE_SHARE);

    if (is_last || now_ns < yield_turn_ends_ns(holder, replica->since_ns, claim))
        return never;
    if (is_above_share(holder, claim, for_host))
        return busy(replica, WHY_ABOVE_SHARE);
    return is_odd_seat_due(replica, claim, for_host) ? busy(replica, WHY_TURN_OVER) : never;
}

/* Stopping one that is loading wastes the load, but spares the replicas that are doing the work. */
static struct yield judge_coming(const struct plan_replica *replica, const struct claim *claim,
                                 uint64_t now_ns)
{
    const struct plan_deployment *holder = replica->deployment;
    bool is_starting = replica->state == PLAN_STARTING;

    if (claim->tier != CLAIM_STARVED)
        return never;
    if (is_starting && holder->staying > units_max(plan_minimum(holder), 1))
        return busy(replica, WHY_ABOVE_SHARE);
    uint64_t awake_ns = units_max(
        now_ns, replica->since_ns + (is_starting ? holder->start_ns : cost_wake_ns(holder)));
    return later(holder, WHY_NOTHING,
                 holder->staying > 1 ? awake_ns : yield_turn_ends_ns(holder, awake_ns, claim),
                 now_ns);
}

static bool is_protected(const struct plan_replica *replica, const struct claim *claim)
{
    const struct plan_deployment *holder = replica->deployment;
    uint32_t alike = replica->state == PLAN_AWAKE ? holder->staying_awake : holder->staying;

    if (holder == claim->deployment || (holder->mark == claim->family && alike <= 1))
        return true;
    const struct plan_needs *needs = &claim->deployment->needs;
    bool may_borrow =
        claim->tier == CLAIM_STARVED ||
        (needs->is_pinned && claim->deployment->assured < needs->scaling.min_replicas);
    return holder->staying <= plan_minimum(holder) && !may_borrow;
}

bool yield_is_stuck(const struct plan_replica *replica)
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

/* A new version waits for the old one to drain, rather than put out a neighbour that is idle. */
static struct yield judge_leaver(const struct plan_replica *replica, const struct claim *claim)
{
    struct yield yield = yield_of_leaver(replica);

    if (yield.rank == YIELD_DRAINING && replica->deployment->is_outgoing &&
        claim->deployment->is_on_trial)
        return (struct yield){YIELD_IDLE, WHY_NOTHING, yield.delay_ns};
    return yield;
}

struct yield yield_judge(const struct plan_replica *replica, const struct claim *claim,
                         bool for_host, uint64_t now_ns)
{
    if (replica->promise || yield_is_stuck(replica))
        return never;
    switch (replica->state) {
    case PLAN_STOPPING:
        return judge_leaver(replica, claim);
    case PLAN_PARKING:
        return for_host ? never : judge_leaver(replica, claim);
    case PLAN_PARKED:
        return (struct yield){YIELD_LEAVING, WHY_HOST_MEMORY, 0,
                              1ULL << 63 | yield_parked_worth(replica)};
    case PLAN_AWAKE:
        return is_protected(replica, claim) ? never : judge_awake(replica, claim, for_host, now_ns);
    case PLAN_STARTING:
    case PLAN_WAKING:
    case PLAN_STATES:
        break;
    }
    return is_protected(replica, claim) ? never : judge_coming(replica, claim, now_ns);
}
