/* How long a deployment's replicas take to start, work and leave: as measured, or else a guess.
 * Pure. The planner compares all of its choices in one unit, the time that requests wait. */
#pragma once

#include "policy/planner/plan.h"

uint64_t cost_start_ns(const struct plan_deployment *deployment);
uint64_t cost_wake_ns(const struct plan_deployment *deployment);

/* Returns whether replicas can be parked, and either keep state or wake faster than they start. */
bool cost_favours_parking(const struct plan_deployment *deployment);

/* Returns whether parking is favoured, and the host has memory for a checkpoint. */
bool cost_expects_parking(const struct plan_deployment *deployment);

/* To "leave" is to park or exit after draining. To "swap" is to leave and come back. */
uint64_t cost_leave_ns(const struct plan_deployment *deployment);
uint64_t cost_swap_ns(const struct plan_deployment *deployment);

/* Returns the time until a starting or waking replica is awake, or until any other could have left.
 * A step that is overdue is expected to take as long again as it is overdue. */
uint64_t cost_remaining_ns(const struct plan_replica *replica, uint64_t now_ns);

/* Returns how long one replica would keep its room in order to serve the waiting requests. */
uint64_t cost_turn_ns(const struct plan_deployment *deployment);

/* Returns the total wait of a deployment's requests, if it had no replica for `span_ns`. */
double cost_absence_ns(const struct plan_deployment *deployment, uint64_t span_ns);
