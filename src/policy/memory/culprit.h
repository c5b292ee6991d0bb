/* Which replica's growth has caused a shortage of host memory. Pure. Each function is linear.
 *
 * Size alone says nothing, since the largest replica may have been that large for a month. Two
 * things count: what a replica has gained since memory was last sufficient, and its part of the
 * most recent growth of all replicas, up to a twentieth of the budget in all. */
#pragma once

#include "policy/planner/plan.h"

/* Replicas are at fault only if together they have grown by this fraction of the budget. */
enum { CULPRIT_GROWTH_PARTS = 100 };

/* Records that memory is sufficient, so that no growth up to now can be held responsible. */
void culprit_reset_baseline(struct plan *plan);

/* Returns the most grown replica of the deployment that caused the shortage, preferring one without
 * state. Returns NULL if no replica has grown, as when another program has taken the memory. */
struct plan_replica *culprit_find(struct plan *plan);

/* Returns the replica that the kernel should kill if memory ran out now, or NULL. Scratch counts
 * too. While an app is being imported, the import should die before any replica with state. */
struct plan_replica *culprit_find_for_oom(struct plan *plan, bool is_importing, uint64_t now_ns);
