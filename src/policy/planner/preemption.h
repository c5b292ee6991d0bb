/* Whether a replica must give up its room to a claim, when, and at what cost. Pure.
 *
 * This is where fair shares, lending, pinning and taking turns are decided. */
#pragma once

#include "policy/planner/plan.h"

/* Most deserving first. */
enum bid_tier {
    BID_STARVED, /* It is needed and has no replica. */
    BID_MINIMUM,
    BID_GROWTH,
    BID_NONE,
};

/* A wish for room for one replica. */
struct bid {
    struct plan_deployment *deployment;
    enum bid_tier tier;
    uint64_t since_ns;     /* For BID_STARVED. */
    uint64_t family;       /* The `mark` of the deployments that it cannot do without. */
    uint64_t avoided_mask; /* GPUs that the largest of those leaves to the rest. */
    bool is_ahead;         /* It is heard ahead of its place in line; see planner.h. */
    bool takes_stuck;      /* It counts on stuck replicas too. */
};

static inline bool bid_is_overdue(const struct bid *claim, uint64_t now_ns)
{
    return now_ns >= units_after(claim->since_ns, claim->deployment->plan->max_wait_ns);
}

/* Whether it is an update's claim, and the replica is of a version that the update replaces. */
static inline bool bid_replaces(const struct bid *claim, const struct plan_replica *replica)
{
    return claim->deployment->is_canary && replica->deployment->is_outgoing;
}

/* What it takes to have some room. Each involves more than the one before. */
enum preemption_kind {
    PREEMPT_FREE,
    PREEMPT_IDLE,   /* A replica leaves that is not in use. */
    PREEMPT_BUSY,   /* A replica leaves that is, once its requests end. */
    PREEMPT_LATER,  /* A replica may not be told to leave yet, but can be counted on. */
    PREEMPT_QUEUED, /* Earlier claims have the room first. */
    PREEMPT_NEVER,
};

struct preemption {
    enum preemption_kind kind;
    enum plan_why why;
    uint64_t delay_ns; /* Until the room would be free. */
    double harm_ns;    /* The waiting that it would cause other deployments' requests. */
};

/* `for_host` is whether the room in question is host memory, which parking does not free. */
struct preemption preemption_evaluate(const struct plan_replica *replica, const struct bid *claim,
                         bool for_host, uint64_t now_ns);

/* The waiting of all requests, the claimant's and others', that the yield comes to. */
double preemption_cost_ns(struct preemption yield, const struct bid *claim);

/* For choosing whose room to take, lowest first: the cost, but any idle replica before any other.
 */
double preemption_rank(struct preemption yield, const struct bid *claim);

/* The waiting that is saved by keeping the replica parked, or by parking it. */
double preemption_parked_worth_ns(const struct plan_replica *replica, uint64_t now_ns);

/* Until when a holder that is in use, and woke at `began_ns`, may keep the claim waiting. */
uint64_t preemption_turn_ends_ns(const struct plan_deployment *holder, uint64_t began_ns,
                            const struct bid *claim);

/* Whether it is the claimant's own, or the last of a deployment that the claimant needs. */
bool preemption_is_needed_by(const struct plan_replica *replica, const struct bid *claim);

/* Whether it cannot leave until some deployment that has no replica gets one. */
bool preemption_is_stuck(const struct plan_replica *replica);

/* How much of the machine one replica is, in shares: the measure of fairness. */
uint64_t preemption_weight(const struct plan_deployment *deployment, bool for_host);

/* What it comes to if both are needed. */
static inline struct preemption preemption_both(struct preemption this, struct preemption that)
{
    return (struct preemption){this.kind > that.kind ? this.kind : that.kind, WHY_NOTHING,
                          units_max(this.delay_ns, that.delay_ns), this.harm_ns + that.harm_ns};
}
