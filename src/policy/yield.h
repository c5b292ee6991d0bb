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

/* How much of the machine one replica is, in shares: the measure of fairness. */
uint64_t yield_weight(const struct plan_deployment *deployment, bool for_host);

static inline bool yield_is_better(struct yield this, struct yield that)
{
    return this.rank != that.rank ? this.rank < that.rank : this.order < that.order;
}
