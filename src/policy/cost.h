/* How long it takes a deployment's replicas to come and go: as measured, or else a guess. Pure. */
#pragma once

#include "policy/plan.h"

uint64_t cost_wake_ns(const struct plan_deployment *deployment);

/* Whether its replicas can be parked, and that is quicker than stopping and starting again. */
bool cost_favours_parking(const struct plan_deployment *deployment);

/* To give up a seat once drained; and to do that and later return. */
uint64_t cost_leave_ns(const struct plan_deployment *deployment);
uint64_t cost_swap_ns(const struct plan_deployment *deployment);
