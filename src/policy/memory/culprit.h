/* Which replica is the one that grew. Pure. Each function is linear.
 *
 * Size says nothing, since the largest replica may have been that large for a month. What counts is
 * a replica's part of the latest growth of all replicas, a twentieth of the budget in all, and what
 * it has gained since memory was last sufficient. */
#pragma once

#include "policy/planner/plan.h"

/* Replicas cause a shortage only by growing, together, by this part of the budget. */
enum { CULPRIT_GROWTH_PARTS = 100 };

/* What replicas keep fits with that much to spare, so no growth up to now has caused a shortage. */
void culprit_reset_baseline(struct plan *plan);

/* It does not fit. Finds the deployment whose growth is the cause, preferring one without state,
 * and returns its most grown replica. Returns NULL if no replica has grown since it did fit, as
 * when another program has taken memory. */
struct plan_replica *culprit_find(struct plan *plan);

/* The replica that the kernel should kill if memory ran out now, or NULL. Scratch counts too.
 * While an app is being imported, that process should go before any replica with state. */
struct plan_replica *culprit_find_for_oom(struct plan *plan, bool is_importing, uint64_t now_ns);
