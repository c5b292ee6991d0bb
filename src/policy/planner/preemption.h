/* Whether a bid may evict a replica, when, and at what cost. Pure.
 *
 * Fair shares, lending, pinning and taking turns on a GPU are decided here. The "holder" is the
 * deployment of the replica in question. */
#pragma once

#include "policy/planner/plan.h"

/* Highest priority first. */
enum bid_tier {
    BID_STARVED, /* The deployment is needed and has no replica. */
    BID_MINIMUM,
    BID_GROWTH,
    BID_NONE,
};

/* Two kinds of bid get an early try. If that fails, they bid again in the normal pass. */
enum bid_pass {
    PASS_UNBLOCK_DRAIN, /* First: a callee with no replica that a draining caller awaits. */
    PASS_WAKE_FIRST,    /* Growth wakes parked replicas first, since a load idles its seat. */
    PASS_NORMAL,
};

/* A deployment's request for room for one more replica. */
struct bid {
    struct plan_deployment *deployment;
    enum bid_tier tier;
    uint64_t since_ns;     /* When a starved deployment began to wait. */
    uint64_t call_group;   /* The `mark` of the callers and callees that the bidder depends on. */
    uint64_t avoided_mask; /* GPUs that the bid's largest replica must leave to the others. */
    enum bid_pass pass;
    bool takes_stuck; /* Replicas that cannot drain (preemption_is_stuck) may be victims too. */
};

static inline bool bid_is_overdue(const struct bid *bid, uint64_t now_ns)
{
    return now_ns >= units_after(bid->since_ns, bid->deployment->plan->max_wait_ns);
}

/* Returns whether the bidder is a canary, and the replica is of an outgoing version. */
static inline bool bid_replaces(const struct bid *bid, const struct plan_replica *replica)
{
    return bid->deployment->is_canary && replica->deployment->is_outgoing;
}

/* What it takes to get some room, from easiest to hardest. */
enum preemption_kind {
    PREEMPT_FREE,
    PREEMPT_IDLE,   /* An idle replica is evicted. */
    PREEMPT_BUSY,   /* A busy replica is evicted, and must first finish its requests. */
    PREEMPT_LATER,  /* A replica may not be evicted yet, but its turn will end. */
    PREEMPT_QUEUED, /* Earlier bids get the room first. */
    PREEMPT_NEVER,
};

struct preemption {
    enum preemption_kind kind;
    enum plan_why why;
    uint64_t delay_ns; /* The time until the room would be free. */
    double harm_ns;    /* The waiting that it would cause other deployments' requests. */
};

/* Returns what evicting the replica for the bid would take. `for_host` means that the bid wants
 * host memory, which parking does not free. */
struct preemption preemption_evaluate(const struct plan_replica *replica, const struct bid *bid,
                                      bool for_host, uint64_t now_ns);

/* Returns the total waiting that a preemption causes, for the bidder's requests and for others'. */
double preemption_cost_ns(struct preemption cost, const struct bid *bid);

/* Ranks victims, lowest first: by cost, except that any idle replica comes before any busy one. */
double preemption_rank(struct preemption cost, const struct bid *bid);

/* Returns the waiting that is saved by having the replica parked instead of stopped. */
double preemption_parked_worth_ns(const struct plan_replica *replica, uint64_t now_ns);

/* Returns when a busy deployment, awake since `began_ns`, must give up its GPU to the bid. */
uint64_t preemption_turn_ends_ns(const struct plan_deployment *holder, uint64_t began_ns,
                                 const struct bid *bid);

/* Returns whether the replica is the bidder's own, or the last of a deployment that it needs. */
bool preemption_is_needed_by(const struct plan_replica *replica, const struct bid *bid);

/* Returns whether the replica cannot drain until some callee that has no replica gets one. */
bool preemption_is_stuck(const struct plan_replica *replica);

/* Returns one replica's size for fair sharing. PLAN_WHOLE is one GPU, or all host memory. */
uint64_t preemption_weight(const struct plan_deployment *deployment, bool for_host);

/* Combines two preemptions that are both needed. */
static inline struct preemption preemption_both(struct preemption this, struct preemption that)
{
    struct preemption harder = this.kind > that.kind ? this : that;
    return (struct preemption){harder.kind, WHY_NOTHING, units_max(this.delay_ns, that.delay_ns),
                               this.harm_ns + that.harm_ns};
}
