/* The planner's reasons in plain words. Pure. Each describes the plan as it is at the call, and
 * returns a string for the caller to free. */
#pragma once

#include "policy/planner/action.h"

/* Such as "app1/SD waits for a seat: GPU 0 is held by app2/SD (2 replicas, pinned)". */
char *reason_for_wait(const struct plan_deployment *deployment, struct plan_reason reason);

/* Whether those words go on to name a replica that cannot make way, and the remedy. */
bool reason_names_blocker(const struct plan_deployment *deployment, struct plan_reason reason);

char *reason_for_action(const struct plan_action *action, uint64_t now_ns);
