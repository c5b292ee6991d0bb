/* Where one more replica should go, and whether to wake a parked one or start a new one. Pure.
 *
 * Each option gets a cost, the time that requests would wait, and the cheapest wins. The cost is
 * the sum of the bidder's wait until the replica is awake, the harm to the victims, and the waiting
 * that comes of taking turns with the other replicas on each GPU. */
#pragma once

#include "policy/planner/capacity.h"

/* Harm to others counts this many times when the bidder could be served without causing it, since
 * each evicted replica may go on to evict another. */
#define PLACEMENT_CAUTION 3

struct placement {
    struct preemption seat; /* What its GPUs take to get. PREEMPT_NEVER if nothing fits. */
    uint64_t gpu_mask;
    struct plan_replica *parked; /* The replica to wake, which may still be parking; or NULL. */
    uint64_t startup_ns;         /* The time to wake or start. */
    uint64_t occupancy_ns;       /* The time to wake or start, have a turn, and leave. */
    double sharing_ns;
    bool is_optimistic; /* Its size is unknown, so it is tried in whatever memory is left. */
    bool is_backfill;   /* It uses room that an earlier bid has reserved and cannot use yet. */
};

struct placement_options {
    bool may_start;     /* A new process is an option. */
    bool is_optimistic; /* If its size is unknown, reserve little, since other bookings follow. */
    enum reach reach;
    uint64_t avoided_mask; /* GPUs that it may not use. */
};

/* Returns the cheapest placement, and leaves its victims on the stack. */
struct placement placement_choose(struct capacity *capacity, const struct bid *bid,
                                  struct placement_options options);

struct amount placement_need(const struct placement *placement, const struct pool *pool,
                             const struct plan_deployment *deployment);
