/* What can never fit, judged at the start from what deployments declare. Pure. */
#pragma once

#include "policy/planner/plan.h"

/* Every deployment must be able to have one replica, along with one of each that it calls, beside
 * those that are pinned. Returns NULL, or a message for the caller to free. */
char *feasibility_check(const struct plan *plan);
