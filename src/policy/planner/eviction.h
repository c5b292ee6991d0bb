/* Parks and stops replicas: those that are no longer needed, and the victims of bids. Pure. */
#pragma once

#include "policy/planner/capacity.h"

/* Stops the replicas of a deployment that is unloading for an import, once its callers have gone.
 * If `must_serve` says that a long stream delays the import, the deployment keeps serving. */
void evict_unloading(struct plan_deployment *deployment, bool must_serve);

/* Scales the deployment down, expires parked replicas, and stops all if it is closed. */
void evict_unneeded(struct plan_deployment *deployment);

/* Evicts replicas if the host is over its budget, or a replica has run out of GPU memory. */
void evict_excess(struct capacity *capacity);

/* Pops all victims, and evicts them unless `is_early` says that some may not be evicted yet.
 * Returns the deployment of the victim that will take longest to leave, or NULL. */
const struct plan_deployment *evict_victims(struct capacity *capacity, const struct bid *bid,
                                            bool is_early);

/* Stops the deployment's least recently used parked replica, or else one that is parking. */
void evict_parked(struct capacity *capacity, struct plan_deployment *deployment);
