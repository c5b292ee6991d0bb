/* The half of a plan that makes replicas leave: unneeded ones, and the victims of claims. Pure. */
#pragma once

#include "policy/planner.h"
#include "policy/room.h"

/* Stops what the deployment no longer needs. It runs before the room is counted. */
void release_unneeded(struct plan_deployment *deployment, uint64_t now_ns,
                      struct plan_actions *actions);

/* Relieves the host if it is over its budget, and GPUs that have overflowed. */
void release_excess(struct room *room, struct plan_actions *actions);

/* Counts on the victims of the room's last search, and unless `is_early` makes them leave. With
 * `must_stop` none is parked. Returns the deployment of one of them, or NULL. */
const struct plan_deployment *release_victims(struct room *room, const struct claim *claim,
                                              bool is_early, bool must_stop,
                                              struct plan_actions *actions);

/* Stops the deployment's longest-parked replica, if it has one. */
void release_parked(struct room *room, struct plan_deployment *deployment,
                    struct plan_actions *actions);
