/* Puts the planner's reasons into words. Pure. Each function describes the plan as it is at the
 * call, and a returned string is the caller's to free. */
#pragma once

#include "policy/planner/plan.h"

/* Returns, say, "app1/SD waits for a seat: GPU 0 is held by app2/SD (2 replicas, pinned)". */
char *reason_for_wait(const struct plan_deployment *deployment, struct plan_reason reason);

/* Returns whether reason_for_wait() names a replica that cannot be evicted, and the remedy. */
bool reason_names_blocker(const struct plan_deployment *deployment, struct plan_reason reason);

char *reason_for_action(const struct plan_action *action, uint64_t now_ns);
