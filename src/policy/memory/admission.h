/* Which replicas must wait for host memory, to load or to take requests. Pure. Each function but
 * admission_delays_load() is linear.
 *
 * - A constructor often takes far more than it keeps, so only as many run at once as have room.
 * - Until one replica of a deployment has been seen after real work, no one knows what they grow
 *   to. So only as many are admitted to requests as would fit if each grew a great deal.
 * - While memory is short, replicas that are growing are paused, for a few seconds at most. */
#pragma once

#include "policy/planner/plan.h"

/* For a replica that has just been started. Returns whether its constructor must wait, until
 * admission_next_to_load() names it. */
bool admission_delays_load(struct plan_replica *replica);

/* One whose constructor may run now, or NULL. Ask again until there is none. */
struct plan_replica *admission_next_to_load(struct plan *plan);

/* Admits the replicas that have room to grow within `limit_bytes`. Returns NULL; or one that has
 * never been admitted and has turned out to have no room, which the caller stops and asks again. */
struct plan_replica *admission_admit(struct plan *plan, uint64_t limit_bytes);

/* `short_since_ns` is 0 while memory is sufficient. */
void admission_pause(struct plan *plan, uint64_t short_since_ns, uint64_t now_ns);

static inline bool admission_is_open(const struct plan_replica *replica)
{
    return replica->footprint.is_admitted && !replica->footprint.is_paused;
}
