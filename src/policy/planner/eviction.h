/* Parks and stops replicas: those that are no longer needed, and the victims of bids. Pure. */
#pragma once

#include "policy/planner/action.h"
#include "policy/planner/capacity.h"

/* Stops the replicas of deployments that are unloading for an import, callers before callees. While
 * a long stream protects any of those replicas, all of the deployments keep serving. */
void evict_unloading(struct plan *plan, uint64_t now_ns, struct plan_actions *actions);

/* Scales the deployment down, expires its parked replicas, and stops all of them if it is
 * closed. */
void evict_unneeded(struct plan_deployment *deployment, uint64_t now_ns,
                    struct plan_actions *actions);

/* Evicts replicas if the host is over its budget, or a replica has run out of GPU memory. */
void evict_excess(struct capacity *capacity, struct plan_actions *actions);

/* Pops all victims, and evicts them unless `is_early` says that some may not be evicted yet.
 * Returns the deployment of the victim that will take longest to leave, or NULL. */
const struct plan_deployment *evict_victims(struct capacity *capacity, const struct bid *bid,
                                            bool is_early, struct plan_actions *actions);

/* Stops the deployment's least recently used parked replica, or else one that is parking. */
void evict_parked(struct capacity *capacity, struct plan_deployment *deployment,
                  struct plan_actions *actions);
