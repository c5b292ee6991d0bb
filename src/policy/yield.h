/* Whether a replica must give up its room to a claim, and how readily. Pure.
 *
 * This is where fair shares, lending, pinning and taking turns are decided. */
#pragma once

#include "policy/plan.h"

/* Most deserving first. */
enum claim_tier {
    CLAIM_STARVED, /* It is needed and has no replica. */
    CLAIM_MINIMUM,
    CLAIM_GROWTH,
    CLAIM_NONE,
};

/* A wish for room for one replica. */
struct claim {
    struct plan_deployment *deployment;
    enum claim_tier tier;
    uint64_t since_ns; /* For CLAIM_STARVED. */
    uint64_t family;   /* The `mark` of the deployments that it cannot do without. */
};

/* Best first. */
enum yield_rank {
    YIELD_FREE,    /* No one need go. */
    YIELD_LEAVING, /* It is going anyway, and has drained. */
    YIELD_IDLE,
    YIELD_DRAINING, /* It is going anyway, once its requests end. */
    YIELD_BUSY,
    YIELD_LATER, /* Not yet, but it can be counted on. */
    YIELD_NEVER,
};

struct yield {
    enum yield_rank rank;
    enum plan_why why;
    uint64_t delay_ns; /* Until its room would be free. */
    uint64_t order;    /* Within its rank, lowest first. */
};

/* `for_host` is whether the room in question is host memory, which parking does not free. */
struct yield yield_judge(const struct plan_replica *replica, const struct claim *claim,
                         bool for_host, uint64_t now_ns);

/* What it is worth to keep the replica parked, or to park it. A deployment's only one saves it a
 * load and its ninth does not, so the most numerous are dropped first, and then the longest unused.
 */
uint64_t yield_parked_worth(const struct plan_replica *replica);

/* For one that is parking or stopping already. */
struct yield yield_of_leaver(const struct plan_replica *replica);

/* Until when a holder that is in use, and woke at `began_ns`, may keep the claim waiting. */
uint64_t yield_turn_ends_ns(const struct plan_deployment *holder, uint64_t began_ns,
                            const struct claim *claim);

/* Whether it cannot leave until some deployment that has no replica gets one. */
bool yield_is_stuck(const struct plan_replica *replica);

/* How much of the machine one replica is, in shares: the measure of fairness. */
uint64_t yield_weight(const struct plan_deployment *deployment, bool for_host);

static inline bool yield_is_better(struct yield this, struct yield that)
{
    return this.rank != that.rank ? this.rank < that.rank : this.order < that.order;
}

/* What it comes to if both are needed. */
static inline struct yield yield_both(struct yield this, struct yield that)
{
    struct yield worse = yield_is_better(this, that) ? that : this;
    worse.delay_ns = units_max(this.delay_ns, that.delay_ns);
    return worse;
}
