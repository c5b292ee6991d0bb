/* How long a deployment's replicas take to come, work and go, and what its requests lose while it
 * has none: as measured, or else a guess. Pure. */
#pragma once

#include "policy/planner/plan.h"

uint64_t cost_start_ns(const struct plan_deployment *deployment);
uint64_t cost_wake_ns(const struct plan_deployment *deployment);

/* Whether its replicas can be parked, and either keep state or are quicker to wake than to start;
 * and whether the host has the memory too. If not, it or another will have to load again. */
bool cost_favours_parking(const struct plan_deployment *deployment);
bool cost_expects_parking(const struct plan_deployment *deployment);

/* To give up a seat once drained; and to do that and later return. */
uint64_t cost_leave_ns(const struct plan_deployment *deployment);
uint64_t cost_swap_ns(const struct plan_deployment *deployment);

/* Until a replica that is coming is awake, or any other has left if it takes no more requests.
 * Whatever is overdue is expected to take as long again as it is overdue. */
uint64_t cost_remaining_ns(const struct plan_replica *replica, uint64_t now_ns);

/* How long one replica would keep its room for the requests that are waiting. */
uint64_t cost_turn_ns(const struct plan_deployment *deployment);

/* The waiting, summed over its requests, that comes of having no replica for `span_ns`. */
double cost_absence_ns(const struct plan_deployment *deployment, uint64_t span_ns);
