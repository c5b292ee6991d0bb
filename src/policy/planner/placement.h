/* Where one more replica should go, and whether by waking a parked one or starting anew. Pure.
 *
 * Every way to serve a claim has one cost, in the time that requests would wait, and the cheapest
 * is taken. The cost is the sum of the claimant's waiting until the replica is awake, what the
 * replicas that leave lose, and the waiting that comes of sharing each GPU with its residents. */
#pragma once

#include "policy/planner/capacity.h"

#define PLACEMENT_CONTEXT_BYTES MIB(512) /* Nothing can run on a GPU in less. */

/* Where a deployment could also be served without it, harm to others counts this many times, since
 * each replica that is put out may put out another. */
#define PLACEMENT_CAUTION 3

struct placement {
    struct preemption yield; /* Of all its GPUs; PREEMPT_NEVER if there is no way. */
    uint64_t gpu_mask;
    struct plan_replica *parked; /* The one to wake, which may still be parking; or NULL. */
    uint64_t come_ns;            /* To wake or start. */
    uint64_t hold_ns;            /* To do that, have a turn and leave. */
    double sharing_ns;
    bool is_optimistic; /* It has never been measured, and is tried in what is left. */
    bool is_backfill;   /* It uses room that an earlier claim cannot use yet. */
};

struct placement_options {
    bool may_start;   /* A new process is an option. */
    bool is_optimistic; /* If it has never been measured: others need whatever it does not. */
    enum capacity_reach reach;
    uint64_t avoided_mask; /* GPUs that it may not use. */
};

/* Leaves its victims promised. */
struct placement placement_choose(struct capacity *room, const struct bid *claim,
                                  struct placement_options options);

struct amount placement_need(const struct placement *placement, const struct capacity_pool *pool,
                                  const struct plan_deployment *deployment);
