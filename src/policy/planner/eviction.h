/* The half of a plan that makes replicas leave: unneeded ones, and the victims of claims. Pure. */
#pragma once

#include "policy/planner/action.h"
#include "policy/planner/capacity.h"

/* Stops what the deployment no longer needs. It runs before the room is counted. */
void evict_unneeded(struct plan_deployment *deployment, uint64_t now_ns,
                      struct plan_actions *actions);

/* Relieves the host if it is over its budget, and GPUs that have overflowed. */
void evict_excess(struct capacity *room, struct plan_actions *actions);

/* Empties the room's stack of victims, and unless `is_early` makes them leave for the claim.
 * Returns the deployment of the one that it will wait for longest, or NULL. */
const struct plan_deployment *evict_victims(struct capacity *room, const struct bid *claim,
                                              bool is_early, struct plan_actions *actions);

/* Stops the deployment's longest-unused parked replica, or else one that is parking. */
void evict_parked(struct capacity *room, struct plan_deployment *deployment,
                    struct plan_actions *actions);
