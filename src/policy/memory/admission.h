/* Which replicas must wait for host memory before they load or take requests. Pure. Each function
 * but admission_delays_load() is linear.
 *
 * - A constructor often takes far more than it keeps, so only as many run at once as have room.
 * - Until one replica of a deployment has been measured after real work, its growth is unknown. So
 *   only as many are admitted to requests as would fit if each grew a great deal.
 * - While memory is short, growing replicas get no new requests, for a few seconds at most. */
#pragma once

#include "policy/planner/plan.h"

/* Returns whether a new replica must wait to load, until admission_next_to_load() returns it. */
bool admission_delays_load(struct plan_replica *replica);

/* Returns a replica whose constructor may run now, or NULL. Call it until it returns NULL. */
struct plan_replica *admission_next_to_load(struct plan *plan);

/* Admits the replicas that have room to grow within `limit_bytes`. Returns NULL, or a replica that
 * was never admitted and turns out not to fit. The caller stops that one, and calls again. */
struct plan_replica *admission_admit(struct plan *plan, uint64_t limit_bytes);

/* Pauses or resumes growing replicas. `short_since_ns` is 0 while memory is sufficient. */
void admission_pause(struct plan *plan, uint64_t short_since_ns, uint64_t now_ns);

static inline bool admission_is_open(const struct plan_replica *replica)
{
    return replica->footprint.is_admitted && !replica->footprint.is_paused;
}
